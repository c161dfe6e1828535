//! One connection: the handshake, the password, then frames.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use md5::{Digest, Md5};
use rustls::HandshakeKind;
use rustls::server::Acceptor;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_rustls::LazyConfigAcceptor;
use tokio_rustls::server::TlsStream;

use super::stream::Stream;
use super::tap::Tap;
use super::{Context, Greeting, Refusal};
use crate::lab::payload;

const WASTE: u8 = 0;
const SYN: u8 = 1;
pub const PSH: u8 = 2;
pub const FIN: u8 = 3;
const SETTINGS: u8 = 4;
const ALERT: u8 = 5;
const UPDATE_PADDING: u8 = 6;
pub const SYNACK: u8 = 7;
const HEART_REQUEST: u8 = 8;
const HEART_RESPONSE: u8 = 9;
const SERVER_SETTINGS: u8 = 10;

/// The way to the session's writer.
#[derive(Clone)]
pub struct Outbox(mpsc::Sender<Vec<u8>>);

impl Outbox {
    pub async fn send(&self, command: u8, id: u32, body: &[u8]) -> io::Result<()> {
        let length = u16::try_from(body.len()).map_err(io::Error::other)?;
        let frame = [
            &[command][..],
            &id.to_be_bytes(),
            &length.to_be_bytes(),
            body,
        ]
        .concat();
        self.0.send(frame).await.map_err(io::Error::other)
    }
}

pub async fn serve(mut tap: Tap, context: Context) -> io::Result<()> {
    let greetings = &context.behaviour().greetings;
    let greeting = greetings[context.index % greetings.len()];
    if greeting == Greeting::StallHandshake {
        return tokio::io::copy(&mut tap, &mut tokio::io::sink())
            .await
            .map(drop);
    }
    let mut tls = handshake(tap, &context).await?;
    authenticate(&mut tls, &context).await?;
    if greeting == Greeting::CloseAfterAuth {
        return Ok(());
    }

    let (reader, writer) = tokio::io::split(tls);
    let (outbox, frames) = mpsc::channel(2);
    let session = Session {
        context,
        outbox: Outbox(outbox),
        version: None,
        last_id: 0,
        inboxes: HashMap::new(),
        tasks: JoinSet::new(),
    };
    let mut writing = std::pin::pin!(write_frames(writer, frames));
    tokio::select! {
        result = &mut writing => result,
        () = session.run(reader) => tokio::time::timeout(LAST_WORDS, writing).await?,
    }
}

async fn handshake(tap: Tap, context: &Context) -> io::Result<TlsStream<Tap>> {
    let mut admitted = None;
    if let Some(reality) = context.behaviour().reality {
        let hello = tap.peek_hello().await?;
        admitted = reality.admit(&hello, &context.shared.state().tls);
    }
    let start = LazyConfigAcceptor::new(Acceptor::default(), tap).await?;
    let hello = start.client_hello();
    context.record(|it| {
        it.sni = hello.server_name().map(str::to_owned);
        let offers = hello.alpn().into_iter().flatten();
        it.alpn = offers
            .map(|it| String::from_utf8_lossy(it).into())
            .collect();
    });
    let config = admitted.map_or_else(|| Arc::clone(&context.shared.state().tls), Arc::new);
    let tls = start.into_stream(config).await?;
    let resumed = tls.get_ref().1.handshake_kind() == Some(HandshakeKind::Resumed);
    context.record(|it| it.resumed = resumed);
    Ok(tls)
}

async fn authenticate(tls: &mut TlsStream<Tap>, context: &Context) -> io::Result<()> {
    let mut hash = [0; 32];
    tls.read_exact(&mut hash).await?;
    read_sized(tls).await?;
    if hash[..] != payload::sha256(context.behaviour().password.as_bytes()) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    context.record(|it| it.authenticated = true);
    Ok(())
}

async fn write_frames(
    mut writer: impl AsyncWrite + Unpin,
    mut frames: mpsc::Receiver<Vec<u8>>,
) -> io::Result<()> {
    while let Some(frame) = frames.recv().await {
        writer.write_all(&frame).await?;
        writer.flush().await?;
    }
    Ok(())
}

/// Reads a `u16` length, and that many bytes.
async fn read_sized(reader: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut body = vec![0; reader.read_u16().await?.into()];
    reader.read_exact(&mut body).await?;
    Ok(body)
}

struct Session {
    context: Context,
    outbox: Outbox,
    /// The version in use, once Settings has come.
    version: Option<u8>,
    last_id: u32,
    inboxes: HashMap<u32, mpsc::Sender<Vec<u8>>>,
    tasks: JoinSet<io::Result<()>>,
}

impl Session {
    async fn run(mut self, mut reader: impl AsyncRead + Unpin) {
        while self.handle_frame(&mut reader).await.is_ok() {}
        // What came before the end still goes to its target.
        self.inboxes.clear();
        let _ = tokio::time::timeout(LAST_WORDS, self.tasks.join_all()).await;
    }

    async fn handle_frame(&mut self, reader: &mut (impl AsyncRead + Unpin)) -> io::Result<()> {
        let (command, id) = (reader.read_u8().await?, reader.read_u32().await?);
        let body = read_sized(reader).await?;
        if matches!(command, SYN | FIN | HEART_REQUEST) && !body.is_empty() {
            return Err(self.violation(format!("command {command} has a payload")));
        }
        match command {
            WASTE | HEART_RESPONSE => {}
            SETTINGS => self.settle(&body).await?,
            SYN => self.open(id).await?,
            PSH => {
                if let Some(inbox) = self.inboxes.get(&id) {
                    let _ = inbox.send(body).await;
                }
            }
            FIN => drop(self.inboxes.remove(&id)),
            HEART_REQUEST => {
                self.context.record(|it| it.heartbeats += 1);
                if self.context.behaviour().version >= 2 {
                    self.outbox.send(HEART_RESPONSE, id, &[]).await?;
                }
            }
            _ => return Err(self.violation(format!("command {command} is not a client's"))),
        }
        Ok(())
    }

    async fn settle(&mut self, body: &[u8]) -> io::Result<()> {
        let settings: BTreeMap<String, String> = String::from_utf8_lossy(body)
            .split('\n')
            .filter_map(|line| line.split_once('='))
            .map(|(key, value)| (key.to_owned(), value.to_owned()))
            .collect();
        self.context.record(|it| it.settings.clone_from(&settings));
        let setting = |key: &str| settings.get(key).map_or("", String::as_str);
        let behaviour = self.context.behaviour();

        if let Some(refusal) = behaviour.refused_clients.get(setting("client")) {
            if let Refusal::Alert(text) = refusal {
                self.outbox.send(ALERT, 0, text.as_bytes()).await?;
            }
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        let scheme = behaviour.padding.as_bytes();
        if setting("padding-md5") != payload::hex(&Md5::digest(scheme)) {
            self.outbox.send(UPDATE_PADDING, 0, scheme).await?;
        }
        let version = behaviour.version.min(setting("v").parse().unwrap_or(1));
        if version >= 2 {
            self.outbox.send(SERVER_SETTINGS, 0, b"v=2").await?;
        }
        self.version = Some(version);
        Ok(())
    }

    async fn open(&mut self, id: u32) -> io::Result<()> {
        let Some(version) = self.version else {
            return Err(self.violation("SYN came before Settings".to_owned()));
        };
        if id <= self.last_id {
            return Err(self.violation(format!("stream {id} came after {}", self.last_id)));
        }
        let previous = std::mem::replace(&mut self.last_id, id);
        self.context.record(|it| it.streams += 1);
        self.inboxes.retain(|_, inbox| !inbox.is_closed());
        while self.tasks.try_join_next().is_some() {}

        let behaviour = self.context.behaviour();
        if behaviour.late_frames && previous > 0 && !self.inboxes.contains_key(&previous) {
            self.outbox.send(PSH, previous, b"late bytes").await?;
            self.outbox.send(SYNACK, previous, b"late error").await?;
            self.outbox.send(FIN, previous, &[]).await?;
        }
        if behaviour.break_reuse && previous > 0 {
            return self.outbox.send(FIN, id, &[]).await;
        }
        let (sender, inbox) = mpsc::channel(1);
        self.inboxes.insert(id, sender);
        let stream = Stream {
            id,
            acknowledges: version >= 2,
            outbox: self.outbox.clone(),
            context: self.context.clone(),
        };
        self.tasks.spawn(stream.serve(inbox));
        Ok(())
    }

    fn violation(&self, what: String) -> io::Error {
        self.context.record(|it| it.violations.push(what));
        io::ErrorKind::InvalidData.into()
    }
}

/// How long an ending session may take to pass on what it holds.
const LAST_WORDS: Duration = Duration::from_secs(2);
