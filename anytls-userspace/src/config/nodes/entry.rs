//! Reads one entry of a `proxies` list, in the user's file or in a subscription.

use std::net::IpAddr;
use std::path::Path;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};

use super::defaults::NodeDefaults;
use super::node::{Node, Secret};
use super::{disguise, link};
use crate::config::reader::{self, Error, Rank, Table, Value, Warning, Warnings, quote};
use crate::net::tls::{EchSource, TlsOptions, Trust};
use crate::text;

/// Reads nodes from the user's file or from a subscription.
pub struct NodeReader<'a> {
    pub defaults: &'a NodeDefaults,
    pub origin: Origin<'a>,
    pub warnings: &'a mut Warnings,
}

#[derive(Clone, Copy)]
pub enum Origin<'a> {
    /// The user wrote it: paths start from this folder, and unknown keys are reported.
    Local(&'a Path),
    /// A provider wrote it: it may name no file, and unknown keys are ignored.
    Downloaded,
}

impl NodeReader<'_> {
    /// One entry of a `proxies` list: a table or a link.
    pub fn entry(&mut self, entry: Value<'_>) -> Result<Node, Error> {
        if entry.is_table() {
            return self.table(entry.table()?);
        }
        self.link(entry.text()?).map_err(|error| entry.place(error))
    }

    pub fn link(&mut self, link: &str) -> Result<Node, Error> {
        let document = link::to_document(link)?;
        self.table(document.root().table()?).map_err(|error| {
            let prefix = match error.key() {
                "" => String::new(),
                key => format!("the link's {key}: "),
            };
            error.prefixed(&prefix).at(None, String::new())
        })
    }

    pub fn table(&mut self, mut table: Table<'_>) -> Result<Node, Error> {
        refuse_unsupported(&mut table)?;
        // Every key is read before the first error ends this, so that all errors are noted.
        let server = table.require("server").and_then(host);
        let port = table.require("port").and_then(|it| it.number(1..=u16::MAX));
        let password = password(&mut table);
        let name = table.get_verbatim("name").map(Value::text).transpose();
        let sni = filled(&mut table, "sni").or(filled(&mut table, "servername"));
        let sni = sni.map(host).transpose();
        let trust = self.trust(&mut table);
        let ech = self.ech(&mut table, trust.as_ref().ok());
        let errors = [
            server.as_ref().err(),
            port.as_ref().err(),
            password.as_ref().err(),
            sni.as_ref().err(),
            trust.as_ref().err(),
            ech.as_ref().err(),
        ];
        for error in errors.into_iter().flatten() {
            table.note(error.clone())?;
        }
        let udp = table.read("udp", Value::boolean)?.unwrap_or(true);
        let settings = self.defaults.overridden(&mut table)?;
        let alpn = table.read("alpn", alpn)?.unwrap_or_default();
        note_ignored(&mut table, self.warnings)?;
        if self.is_local() {
            table.finish()?;
        }
        let (server, port, password) = (server?, port?, password?);
        let name = match name?.map(str::trim) {
            Some(name) if !name.is_empty() => name.to_owned(),
            _ => format!("{}:{port}", server.to_str()),
        };
        let tls = TlsOptions {
            server_name: sni?.unwrap_or_else(|| server.clone()),
            alpn,
            trust: trust?,
        };
        Ok(Node {
            name: name.into(),
            server: server.to_str().into_owned(),
            port,
            password,
            udp,
            client_metadata: settings.client_metadata,
            ip_version: settings.ip_version,
            tls,
            browser: settings.browser,
            ech: ech?,
            pool: settings.pool,
            socket: settings.socket,
        })
    }

    fn is_local(&self) -> bool {
        matches!(self.origin, Origin::Local(_))
    }

    fn ech(
        &self,
        table: &mut Table<'_>,
        trust: Option<&Trust>,
    ) -> Result<Option<EchSource>, Error> {
        let Some(value) = filled(table, "ech-opts") else {
            return Ok(None);
        };
        let source = disguise::ech(value, self.is_local())?;
        if source.is_some() && matches!(trust, Some(Trust::Reality(_))) {
            return Err(value.error("a REALITY node cannot use ECH"));
        }
        Ok(source)
    }

    fn trust(&self, table: &mut Table<'_>) -> Result<Trust, Error> {
        let skip = table.read("skip-cert-verify", Value::boolean)? == Some(true);
        let named = (filled(table, "fingerprint"), filled(table, "ca-file"));
        if let Some(value) = filled(table, "reality-opts")
            && let Some(key) = disguise::reality(value, self.is_local())?
        {
            return Ok(Trust::Reality(key.into()));
        }
        match named {
            (Some(_), Some(file)) => Err(file
                .error("`fingerprint` already says which certificate to accept")
                .fix("remove one of the two")),
            // Providers pair a pin with `skip-cert-verify`, and the pin is what they mean.
            (Some(value), None) => pin(value),
            (None, _) if skip => Ok(Trust::Anything),
            (None, Some(file)) => match self.origin {
                Origin::Local(folder) => roots(file, folder),
                Origin::Downloaded => Err(file.error("a subscription may not name a local file")),
            },
            (None, None) => Ok(Trust::SystemRoots),
        }
    }
}

pub fn warn_of_unverified(nodes: &[Node], warnings: &mut Warnings) {
    for node in nodes.iter().filter(|it| it.tls.trust == Trust::Anything) {
        warnings.add(unverified(&node.name));
    }
}

pub fn unverified(subject: &str) -> Warning {
    let message = "`skip-cert-verify` lets anyone on the path pose as these nodes and read their \
                   traffic (`fingerprint` or `ca-file` would not)";
    Warning::new(Rank::Security, message).about(subject)
}

/// Keys of a node or of an `override` that we have no use for.
pub fn note_ignored(table: &mut Table<'_>, warnings: &mut Warnings) -> Result<(), Error> {
    disguise::check_browser(table, "client-fingerprint", warnings)?;
    for key in ["tfo", "mptcp"] {
        if table.read(key, Value::boolean)? == Some(true) {
            warnings.lacking(key, "nodes are reached over ordinary TCP");
        }
    }
    Ok(())
}

/// Options without which the node cannot be reached, or would be reached less safely than asked.
fn refuse_unsupported(table: &mut Table<'_>) -> Result<(), Error> {
    if let Some(value) = table.get("type")
        && !value.word()?.eq_ignore_ascii_case("anytls")
    {
        let error = value.error(format!(
            "the type {} is not supported",
            quote(value.word()?)
        ));
        return Err(error.fix("only `anytls` is").unsupported());
    }
    for (key, feature) in [
        ("shadow-tls-opts", "ShadowTLS"),
        ("restls-opts", "Restls"),
        ("jls-opts", "JLS"),
        ("smux", "`smux`"),
        ("certificate", "a client certificate"),
        ("private-key", "a client certificate"),
        ("name-cert-verify", "`name-cert-verify`"),
        ("dialer-proxy", "`dialer-proxy`"),
    ] {
        let Some(value) = filled(table, key) else {
            continue;
        };
        if value.is_table() {
            let mut options = value.table()?;
            let switch = options.get("enable").or(options.get("enabled"));
            let enabled = switch.map(Value::boolean).transpose()?;
            if enabled == Some(false) || options.entries().next().is_none() {
                continue;
            }
        }
        let error = value.error(format!("{feature} is not supported"));
        return Err(error.fix("use a node that does not need it").unsupported());
    }
    Ok(())
}

/// Generated files write `""` for an option that is not set.
fn filled<'a>(table: &mut Table<'a>, key: &'static str) -> Option<Value<'a>> {
    let is_blank = |value: &Value<'_>| value.text().is_ok_and(|text| text.trim().is_empty());
    table.get(key).filter(|value| !is_blank(value))
}

fn password(table: &mut Table<'_>) -> Result<Secret, Error> {
    let value = table.get_verbatim("password");
    let value = value.ok_or_else(|| table.missing("password"))?;
    match value.text()? {
        "" => Err(value
            .error("is empty")
            .fix("put the password in quotes if it starts with `#` or `&`")),
        text => Ok(Secret::new(text)),
    }
}

pub fn host(value: Value<'_>) -> Result<ServerName<'static>, Error> {
    let text = value.word()?;
    let bare = text.strip_prefix('[').and_then(|t| t.strip_suffix(']'));
    if let Ok(address) = bare.unwrap_or(text).parse::<IpAddr>() {
        return Ok(address.into());
    }
    ServerName::try_from(text.to_owned()).map_err(|_| {
        let error = value.error("expected a host name or an IP address");
        error.fix("leave out any scheme, port or path, and write other alphabets as `xn--` names")
    })
}

fn alpn(value: Value<'_>) -> Result<Vec<String>, Error> {
    let mut protocols = Vec::new();
    for entry in value.list()? {
        let names = entry.text()?.split(',').map(str::trim);
        protocols.extend(names.filter(|name| !name.is_empty()).map(String::from));
    }
    if protocols.len() > 16 || protocols.iter().any(|name| name.len() > 255) {
        return Err(value.error("expected at most 16 names of at most 255 bytes"));
    }
    Ok(protocols)
}

pub fn pin(value: Value<'_>) -> Result<Trust, Error> {
    let pins = disguise::pins(value.word()?).ok_or_else(|| {
        value
            .error("expected the certificate's SHA-256, as 64 hexadecimal digits")
            .fix("a browser's name belongs in `client-fingerprint`")
    })?;
    Ok(Trust::Pin(pins.into()))
}

pub fn roots(value: Value<'_>, folder: &Path) -> Result<Trust, Error> {
    let path = folder.join(value.word()?);
    let name = quote(&path.to_string_lossy());
    let pem = reader::read_file(&path, MAX_CA_BYTES)
        .map_err(|error| value.place(error.prefixed(&format!("{name}: "))))?;
    let pem = text::decode(&pem).text;
    let roots: Vec<_> = CertificateDer::pem_slice_iter(pem.as_bytes())
        .collect::<Result<_, _>>()
        .unwrap_or_default();
    let (usable, _) = rustls::RootCertStore::empty().add_parsable_certificates(roots.clone());
    if usable == 0 {
        let error = value.error(format!("{name} holds no valid certificate"));
        return Err(error.fix("it must be PEM text with a `BEGIN CERTIFICATE` line"));
    }
    Ok(Trust::Roots(roots.into()))
}

const MAX_CA_BYTES: usize = 1 << 20;
