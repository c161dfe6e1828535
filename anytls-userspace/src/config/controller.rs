//! `external-controller`, and the other top-level keys of the HTTP API.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use super::nodes::node::Secret;
use super::reader::{Error, Rank, Table, Value, Warning, Warnings};
use crate::net::UrlParts;

#[derive(Clone, Debug, PartialEq)]
pub struct Controller {
    pub address: SocketAddr,
    /// Absent only on a loopback address.
    pub secret: Option<Secret>,
    /// The folder that is served under `/ui/`.
    pub ui: Option<PathBuf>,
    /// Other sites whose pages may use the API, in lower case. `*` comes only with a secret.
    pub origins: Vec<String>,
}

const MAX_ORIGINS: usize = 64;

pub(super) fn read(
    top: &mut Table<'_>,
    base_dir: &Path,
    warnings: &mut Warnings,
) -> Result<Option<Controller>, Error> {
    let mut filled = |key| top.get(key).filter(|value| value.text() != Ok(""));
    let (listen, secret) = (filled("external-controller"), filled("secret"));
    let (ui, cors) = (filled("external-ui"), filled("external-controller-cors"));
    let Some(listen) = listen else {
        return Ok(None);
    };
    let address = address(listen)?;
    let secret = secret.map(read_secret).transpose()?;
    if secret.is_none() && !address.ip().to_canonical().is_loopback() {
        let message = "the API and its dashboard are off, since without a `secret` any machine could \
                       use `external-controller`; set one, or listen on 127.0.0.1";
        warnings.add(Warning::new(Rank::Security, message));
        return Ok(None);
    }
    let origins = cors.map(|cors| origins(cors, secret.is_some(), warnings));
    Ok(Some(Controller {
        address,
        secret,
        ui: ui.map(|ui| folder(ui, base_dir)).transpose()?,
        origins: origins.transpose()?.unwrap_or_default(),
    }))
}

fn address(value: Value<'_>) -> Result<SocketAddr, Error> {
    let address = match value.word()?.rsplit_once(':') {
        Some(("" | "*", port)) => format!("0.0.0.0:{port}").parse(),
        Some(("localhost", port)) => format!("127.0.0.1:{port}").parse(),
        _ => value.word()?.parse(),
    };
    let address = address.ok().filter(|it: &SocketAddr| it.port() != 0);
    address.ok_or_else(|| value.error("expected an address and a port, such as 127.0.0.1:9090"))
}

pub(super) fn read_secret(value: Value<'_>) -> Result<Secret, Error> {
    let text = value.text()?;
    if text != text.trim() || text.contains(char::is_control) {
        return Err(value.error("a header cannot carry control codes, or spaces at either end"));
    }
    Ok(Secret::new(text))
}

fn folder(value: Value<'_>, base_dir: &Path) -> Result<PathBuf, Error> {
    let folder = base_dir.join(value.word()?);
    let Ok(real) = folder.canonicalize() else {
        return Ok(folder);
    };
    let config_dir = base_dir.join(".").canonicalize();
    if config_dir.is_ok_and(|config_dir| config_dir.starts_with(real)) {
        let error = value.error("holds this config, and is served without the secret");
        return Err(error.fix("give the dashboard a folder of its own, such as `ui`"));
    }
    Ok(folder)
}

fn origins(
    cors: Value<'_>,
    has_secret: bool,
    warnings: &mut Warnings,
) -> Result<Vec<String>, Error> {
    let mut table = cors.table()?;
    let list = table.get("allow-origins");
    // Browsers ask this only on top of the origin, which is what decides here.
    table.read("allow-private-network", Value::boolean)?;
    table.finish()?;
    let mut origins = Vec::new();
    for entry in list.map(Value::list).transpose()?.into_iter().flatten() {
        let origin = entry.word()?.trim_end_matches('/').to_ascii_lowercase();
        let url = UrlParts::of(&origin);
        let is_site = !url.scheme.is_empty() && url.path.is_empty() && !origin.contains('*');
        if origin == "*" && !has_secret {
            warnings.push("`allow-origins: *` is ignored without a `secret`");
        } else if origin != "*" && !is_site {
            return Err(entry.error("expected an origin such as https://board.example.org"));
        } else if origins.len() == MAX_ORIGINS {
            return Err(entry.error(format!("more than {MAX_ORIGINS} origins")));
        } else {
            origins.push(origin);
        }
    }
    Ok(origins)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::reader::Document;

    fn parse(text: &str) -> Result<Option<Controller>, String> {
        let document = Document::parse(text).unwrap();
        let (mut top, base_dir) = (document.root().table().unwrap(), Path::new("src/config"));
        read(&mut top, base_dir, &mut Warnings::default()).map_err(|error| error.to_string())
    }

    #[test]
    fn only_loopback_may_go_without_a_secret() {
        for address in ["127.0.0.1:9090", "localhost:9090", "[::1]:9090"] {
            assert!(
                parse(&format!("external-controller: '{address}'"))
                    .unwrap()
                    .is_some()
            );
        }
        for address in [":9090", "0.0.0.0:9090", "[::]:9090", "192.0.2.1:9090"] {
            let open = format!("external-controller: '{address}'\n");
            for no_secret in ["", "secret: ''", "secret:"] {
                assert_eq!(parse(&(open.clone() + no_secret)), Ok(None));
            }
            assert!(parse(&(open + "secret: s")).unwrap().is_some());
        }
        assert_eq!(parse("external-controller: ''\nsecret: s"), Ok(None));
    }

    #[test]
    fn bad_values_are_named() {
        for (rest, words) in [
            ("external-ui: .", "holds this config"),
            ("external-ui: /", "holds this config"),
            ("secret: ' s'", "spaces"),
            (
                "external-controller-cors: {allow-origins: [example.org]}",
                "an origin",
            ),
        ] {
            let error = parse(&format!("external-controller: 127.0.0.1:1\n{rest}")).unwrap_err();
            assert!(error.contains(words), "{error}");
        }
        assert!(
            parse("external-controller: 9090")
                .unwrap_err()
                .contains("a port")
        );
    }

    #[test]
    fn every_origin_is_allowed_only_with_a_secret() {
        let text =
            "external-controller: 127.0.0.1:1\nexternal-controller-cors: {allow-origins: ['*']}";
        assert!(parse(text).unwrap().unwrap().origins.is_empty());
        assert_eq!(
            parse(&format!("{text}\nsecret: s"))
                .unwrap()
                .unwrap()
                .origins,
            ["*"]
        );
    }
}
