//! Opens connections to one server, and words its HTTP requests.

use std::io;
use std::sync::{Arc, OnceLock};

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use hyper::body::Bytes;
use hyper::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HOST};
use hyper::{Request, Version};
use rustls::ClientConfig;
use rustls::pki_types::ServerName;

use super::error::Error;
use super::path::Connect;
use crate::config::{Protocol, Remote};
use crate::dns::message::Question;
use crate::net::http::{self, Io};
use crate::net::tls::{TlsOptions, Trust, client_config};

const MEDIA_TYPE: &str = "application/dns-message";

pub struct Handshaker {
    pub remote: Arc<Remote>,
    /// Holds the tickets that make later handshakes cheap.
    tls: OnceLock<Arc<ClientConfig>>,
}

impl Handshaker {
    pub fn new(remote: Arc<Remote>) -> Self {
        Self {
            remote,
            tls: OnceLock::new(),
        }
    }

    /// The stream, under TLS if the protocol has it, and whether the server chose HTTP/2.
    pub async fn open(&self, path: &dyn Connect) -> Result<(Box<dyn Io>, bool), Error> {
        let stream = path.connect(&self.remote).await?;
        if !matches!(self.remote.protocol, Protocol::Tls | Protocol::Https) {
            return Ok((stream, false));
        }
        let name = ServerName::try_from(self.remote.host.to_string()).map_err(io::Error::other)?;
        let connector = tokio_rustls::TlsConnector::from(self.tls_config(&name)?);
        let secured = connector.connect(name, stream).await;
        let secured = secured.map_err(http::explain_handshake)?;
        let is_http2 = secured.get_ref().1.alpn_protocol() == Some(b"h2");
        Ok((Box::new(secured), is_http2))
    }

    pub fn request(&self, question: &Question, version: Version) -> Result<Request<Bytes>, Error> {
        let (authority, path) = (self.remote.authority(), &*self.remote.path);
        let is_secure = self.remote.protocol == Protocol::Https;
        let host = authority.strip_suffix(if is_secure { ":443" } else { ":80" });
        let host = host.unwrap_or(&authority);
        let mut request = match version {
            Version::HTTP_2 => Request::post(format!("https://{host}{path}")),
            _ => Request::post(path).header(HOST, host),
        };
        if let Some(credentials) = &self.remote.credentials {
            let encoded = STANDARD.encode(credentials.as_bytes());
            request = request.header(AUTHORIZATION, format!("Basic {encoded}"));
        }
        let request = (request.header(CONTENT_TYPE, MEDIA_TYPE)).header(ACCEPT, MEDIA_TYPE);
        let request = request.body(question.encode(0).into());
        Ok(request.map_err(|_| http::Error::Url)?)
    }

    fn tls_config(&self, name: &ServerName<'static>) -> io::Result<Arc<ClientConfig>> {
        if let Some(config) = self.tls.get() {
            return Ok(config.clone());
        }
        let options = TlsOptions {
            server_name: name.clone(),
            alpn: match self.remote.protocol {
                Protocol::Https => vec!["h2".into(), "http/1.1".into()],
                _ => Vec::new(),
            },
            trust: if self.remote.verify {
                Trust::SystemRoots
            } else {
                Trust::Anything
            },
        };
        let config = client_config(&options).map_err(io::Error::other)?;
        Ok(self.tls.get_or_init(|| config).clone())
    }
}
