//! A client for the HTTP API, the gateway's or mihomo's.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};

use serde_json::Value;

use super::Host;
use crate::shell;

#[derive(Clone)]
pub struct Api {
    host: Host,
    address: SocketAddr,
    headers: Vec<String>,
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    /// In lower case.
    pub head: String,
    pub body: String,
}

pub struct WebSocket(BufReader<TcpStream>);

impl Api {
    /// The API at `address`, as `host` reaches it.
    pub fn new(host: &Host, address: impl Into<SocketAddr>) -> Self {
        Self {
            host: host.clone(),
            address: address.into(),
            headers: Vec::new(),
        }
    }

    /// The same, sending one more header, such as `Origin: null`.
    #[must_use]
    pub fn with(&self, header: &str) -> Self {
        let mut api = self.clone();
        api.headers.push(header.into());
        api
    }

    /// Sends `path` exactly as it is.
    #[track_caller]
    pub fn call(&self, method: &str, path: &str, body: &str) -> Answer {
        let mut curl = self.host.command("curl");
        curl.args(["-sSig", "--path-as-is", "--max-time", "60", "-X", method]);
        curl.args(self.headers.iter().flat_map(|header| ["-H", header]));
        if !body.is_empty() {
            curl.args(["--data-raw", body]);
        }
        let text = shell::read(curl.arg(format!("http://{}{path}", self.address)));
        let text = text.expect("an answer");
        let (head, body) = text.split_once("\r\n\r\n").expect("an HTTP answer");
        let status = head[9..12].parse().expect("a status code");
        Answer {
            status,
            head: head.to_lowercase(),
            body: body.into(),
        }
    }

    #[track_caller]
    pub fn status(&self, method: &str, path: &str, body: &str) -> u16 {
        self.call(method, path, body).status
    }

    /// A GET that must succeed.
    #[track_caller]
    pub fn json(&self, path: &str) -> Value {
        let answer = self.call("GET", path, "");
        assert_eq!(answer.status, 200, "{path}: {answer:?}");
        serde_json::from_str(&answer.body).expect("JSON")
    }

    /// Fails with the status code of a refusal.
    #[track_caller]
    pub fn websocket(&self, path: &str) -> Result<WebSocket, u16> {
        // The key and its proof are the example in RFC 6455.
        let mut lines = vec![
            format!("GET {path} HTTP/1.1\r\nHost: {}", self.address),
            "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13".into(),
            "Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==".into(),
        ];
        lines.extend_from_slice(&self.headers);
        let mut stream = self.host.connect(self.address).expect("a listening API");
        let request = lines.join("\r\n") + "\r\n\r\n";
        stream
            .write_all(request.as_bytes())
            .expect("an open connection");
        let (mut stream, mut head) = (BufReader::new(stream), String::new());
        while stream.read_line(&mut head).expect("an answer") > 2 {}
        match head[9..12].parse().expect("a status code") {
            101 => assert!(head.contains("s3pPLMBiTxaQ9kYGzzhZRbK+xOo="), "{head}"),
            refusal => return Err(refusal),
        }
        Ok(WebSocket(stream))
    }
}

impl Iterator for WebSocket {
    type Item = Value;

    /// Ends with the connection, and panics if nothing comes in time.
    fn next(&mut self) -> Option<Value> {
        if self.0.fill_buf().expect("a message in time").is_empty() {
            return None;
        }
        let mut text = Vec::new();
        loop {
            let (flags, length) = (self.number(1), self.number(1));
            let length = match length {
                126 => self.number(2),
                127 => self.number(8),
                short => short,
            };
            (&mut self.0)
                .take(length)
                .read_to_end(&mut text)
                .expect("a whole frame");
            if flags & 0x80 != 0 {
                return Some(serde_json::from_slice(&text).expect("JSON"));
            }
        }
    }
}

impl WebSocket {
    fn number(&mut self, bytes: usize) -> u64 {
        let mut number = [0; 8];
        self.0
            .read_exact(&mut number[8 - bytes..])
            .expect("a whole frame");
        u64::from_be_bytes(number)
    }
}
