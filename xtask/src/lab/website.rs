//! A site on the internet, over HTTP and HTTPS, that knows who asked for what.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, TcpListener};
use std::sync::{Arc, Mutex, MutexGuard};

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio_rustls::TlsAcceptor;

use super::{Dual, Lab, Route};

/// Serves ports 80 and 443. `/` names the address that it sees, and `/generate_204` is empty.
#[derive(Clone)]
pub struct Website {
    address: Dual,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    files: HashMap<String, Arc<[u8]>>,
    requests: Vec<(String, Route)>,
}

impl Lab {
    /// Its certificate is for `name`, which no name server knows until a test says so.
    pub fn website(&self, name: &str, address: Dual) -> Website {
        self.website_with(self.ca.issue(&[name]).server_config(), address)
    }

    pub fn website_with(&self, tls: rustls::ServerConfig, address: Dual) -> Website {
        let state = Arc::default();
        let site = Website { address, state };
        let tls = TlsAcceptor::from(Arc::new(tls));
        for ip in address {
            for (port, tls) in [(80, None), (443, Some(tls.clone()))] {
                let listener = self.internet.listen((ip, port));
                self.runtime.spawn(site.clone().serve(listener, tls));
            }
        }
        site
    }
}

impl Website {
    pub fn address(&self) -> Dual {
        self.address
    }

    /// Serves `contents` at every path that ends in `/file`, whatever its query.
    pub fn put(&self, file: &str, contents: impl AsRef<[u8]>) {
        let contents = contents.as_ref().into();
        self.state().files.insert(file.into(), contents);
    }

    /// The way that each request for `file` came.
    pub fn routes(&self, file: &str) -> Vec<Route> {
        let state = self.state();
        let requests = state.requests.iter().filter(|(asked, _)| asked == file);
        requests.map(|(_, route)| *route).collect()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("an unpoisoned lock")
    }

    async fn serve(self, listener: TcpListener, tls: Option<TlsAcceptor>) -> io::Result<()> {
        listener.set_nonblocking(true)?;
        let listener = tokio::net::TcpListener::from_std(listener)?;
        loop {
            let (stream, peer) = listener.accept().await?;
            let (site, tls) = (self.clone(), tls.clone());
            tokio::spawn(async move {
                match tls {
                    Some(tls) => site.answer(tls.accept(stream).await?, peer.ip()).await,
                    None => site.answer(stream, peer.ip()).await,
                }
            });
        }
    }

    async fn answer(
        self,
        stream: impl AsyncRead + AsyncWrite + Unpin,
        peer: IpAddr,
    ) -> io::Result<()> {
        let (mut stream, mut request) = (BufReader::new(stream), String::new());
        while !request.ends_with("\r\n\r\n") {
            if stream.read_line(&mut request).await? == 0 {
                return Ok(());
            }
        }
        let path = request.split([' ', '?']).nth(1).unwrap_or_default();
        let file = path.rsplit('/').next().unwrap_or_default();
        let contents = {
            let mut state = self.state();
            state.requests.push((file.into(), Route::of(peer)));
            state.files.get(file).cloned()
        };
        let (status, body) = match (contents, file) {
            (Some(contents), _) => ("200 OK", contents),
            (None, "") => ("200 OK", format!("hello, {peer}\n").as_bytes().into()),
            (None, "generate_204") => ("204 No Content", Arc::default()),
            (None, _) => ("404 Not Found", Arc::default()),
        };
        let is_page = file.rsplit('.').next() == Some("html");
        let kind = if is_page { "html" } else { "plain" };
        let head = format!(
            "HTTP/1.1 {status}\r\nContent-Type: text/{kind}\r\nContent-Length: {}\r\n\
             Cache-Control: no-store\r\nConnection: close\r\n\r\n",
            body.len()
        );
        stream.write_all(head.as_bytes()).await?;
        stream.write_all(&body).await?;
        stream.shutdown().await
    }
}
