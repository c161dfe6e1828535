//! A server in memory. Like the public ones it has one reader, which a slow target holds up,
//! and it closes a session on which it cannot write an echo within 5 s.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::sync::mpsc::{Sender, channel};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep, timeout};

use super::pipe::Pipe;
use super::wire::{self, Link, Wire};
use crate::anytls::transport::{Connector, Path, SocketId, Transport};
use crate::anytls::wire::frame::{self, Command};
use crate::anytls::wire::uot;
use crate::flow::Error;
use crate::net::BoxFuture;

/// What a stream's target does, chosen by its port.
pub mod port {
    pub const ECHO: u16 = 1;
    /// Echoes, but takes 4 s to dial.
    pub const SLOW_DIAL: u16 = 2;
    pub const REFUSED: u16 = 3;
    /// Fails its dial as mihomo does.
    pub const BARE_FIN: u16 = 4;
    /// Sends 4 MiB and closes.
    pub const FLOOD: u16 = 5;
    /// Echoes 12 s later.
    pub const LATE: u16 = 6;
    pub const SINK: u16 = 7;
    /// Reads 16 KiB a second.
    pub const TRICKLE: u16 = 8;
    /// Reads nothing for two minutes, then echoes.
    pub const STUCK: u16 = 9;
    /// Early data waits 5 s for a dial that fails.
    pub const DEAD_PEER: u16 = 10;
    /// Sends datagrams without end.
    pub const ENDLESS: u16 = 11;
    /// Echoes, then does so again 3 s later, and closes.
    pub const PAUSING: u16 = 12;
    /// Greets, and answers every command with `SINK` as the data port.
    pub const FTP: u16 = 21;
}

pub const FLOOD_BYTES: usize = 4 << 20;
const ECHO_LIMIT: Duration = Duration::from_secs(5);
/// On top of two round trips.
pub const DIAL_TIME: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mood {
    #[default]
    Well,
    V1,
    Unreachable,
    /// Dials time out.
    BlackHole,
    WrongPassword,
    Alerting,
    /// Takes connections and reads nothing.
    Frozen,
    /// Answers heartbeats with stream id 0.
    EchoesIdZero,
    /// Claims version 2, and answers no heartbeat.
    NeverEchoes,
}

#[derive(Default)]
pub struct Server {
    pub script: Mutex<Script>,
    pub wire: Arc<Mutex<Wire>>,
}

#[derive(Default)]
pub struct Script {
    pub mood: Mood,
    pub path: Option<Path>,
    pub scheme: Option<&'static str>,
    /// Connections past this many are refused.
    pub limit: Option<usize>,
    pub dials: Vec<Instant>,
    pub connections: Vec<Connection>,
}

pub struct Connection {
    pub link: Arc<Mutex<Link>>,
    pub frames: Arc<Mutex<Vec<Frame>>>,
    task: AbortHandle,
}

#[derive(Clone, Debug)]
pub struct Frame {
    pub command: Command,
    pub payload: Vec<u8>,
}

impl Connection {
    pub fn is_open(&self) -> bool {
        !self.link.lock().closed
    }

    pub fn drop_silently(&self) {
        self.link.lock().dropped = true;
    }

    pub fn hang_up(&self) {
        self.task.abort();
    }

    pub fn count(&self, command: Command) -> usize {
        self.frames
            .lock()
            .iter()
            .filter(|frame| frame.command == command)
            .count()
    }
}

impl Server {
    async fn dial(&self) -> Result<(), Error> {
        let address = ([192, 0, 2, 1], 443).into();
        let round_trip = self.wire.lock().round_trip;
        sleep(DIAL_TIME).await;
        let mut tries = 0;
        while self.script.lock().mood == Mood::BlackHole || self.wire.lock().down {
            if tries == 5 {
                return Err(Error::Unreachable(address, "timed out".into()));
            }
            tries += 1;
            sleep(Duration::from_secs(1)).await;
        }
        if !round_trip.is_zero() {
            sleep(round_trip * 2).await;
        }
        let (mood, limit) = {
            let script = self.script.lock();
            (script.mood, script.limit)
        };
        if mood == Mood::Unreachable || limit.is_some_and(|limit| self.open() >= limit) {
            return Err(Error::Connect(address, "refused".into()));
        }
        Ok(())
    }

    pub fn set(&self, mood: Mood) {
        self.script.lock().mood = mood;
    }

    pub fn each(&self, act: impl FnMut(&Connection)) {
        self.script.lock().connections.iter().for_each(act);
    }

    pub fn map<T>(&self, see: impl FnMut(&Connection) -> T) -> Vec<T> {
        self.script.lock().connections.iter().map(see).collect()
    }

    pub fn dials(&self) -> usize {
        self.script.lock().dials.len()
    }

    pub fn open(&self) -> usize {
        self.map(Connection::is_open)
            .into_iter()
            .filter(|open| *open)
            .count()
    }

    /// How often these bytes have arrived as a frame of a stream.
    pub fn times_received(&self, bytes: &[u8]) -> usize {
        let count = |connection: &Connection| {
            connection
                .frames
                .lock()
                .iter()
                .filter(|frame| frame.payload == bytes)
                .count()
        };
        self.map(count).into_iter().sum()
    }
}

impl Connector for Server {
    fn connect(&self) -> BoxFuture<'_, Result<Box<dyn Transport>, Error>> {
        Box::pin(async {
            self.script.lock().dials.push(Instant::now());
            self.dial().await?;
            let mood = self.script.lock().mood;
            let mut script = self.script.lock();

            let (link, frames) = (
                Arc::<Mutex<Link>>::default(),
                Arc::<Mutex<Vec<Frame>>>::default(),
            );
            let (near, far) = wire::connect(self.wire.clone(), link.clone());
            let task = tokio::spawn(serve(far, mood, script.scheme, frames.clone())).abort_handle();
            let pipe = Pipe::new(near, link.clone(), script.connections.len() as u64);
            script.connections.push(Connection { link, frames, task });
            Ok(Box::new(pipe) as _)
        })
    }

    fn check_path(&self, _: &SocketId) -> Path {
        self.script.lock().path.unwrap_or(Path::Same)
    }
}

async fn say(out: &Sender<Vec<u8>>, command: Command, id: u32, payload: &[u8]) {
    let mut bytes = Vec::new();
    frame::encode(&mut bytes, command, id, payload);
    let _ = out.send(bytes).await;
}

async fn serve(
    stream: DuplexStream,
    mood: Mood,
    scheme: Option<&str>,
    frames: Arc<Mutex<Vec<Frame>>>,
) -> std::io::Result<()> {
    let (mut reader, mut writer) = tokio::io::split(stream);
    let (out, mut outgoing) = channel::<Vec<u8>>(4);
    let mut tasks = JoinSet::new();
    tasks.spawn(async move {
        while let Some(bytes) = outgoing.recv().await
            && writer.write_all(&bytes).await.is_ok()
        {}
    });
    reader.read_exact(&mut [0; 32]).await?;
    let pad = reader.read_u16().await?;
    reader.read_exact(&mut vec![0; pad.into()]).await?;
    match mood {
        Mood::WrongPassword => return Ok(()),
        Mood::Frozen => sleep(Duration::from_hours(1)).await,
        Mood::Alerting => say(&out, Command::Alert, 0, b"go\naway").await,
        _ => {}
    }

    let mut targets: HashMap<u32, (u16, Option<AbortHandle>)> = HashMap::new();
    loop {
        let command = Command::from_code(reader.read_u8().await?).expect("a known command");
        let id = reader.read_u32().await?;
        let mut payload = vec![0; reader.read_u16().await?.into()];
        reader.read_exact(&mut payload).await?;
        frames.lock().push(Frame {
            command,
            payload: payload.clone(),
        });
        let out = out.clone();
        match (command, targets.get_mut(&id)) {
            (Command::Settings, _) => {
                if let Some(scheme) = scheme {
                    say(&out, Command::UpdatePaddingScheme, 0, scheme.as_bytes()).await;
                }
                if mood != Mood::V1 {
                    say(&out, Command::ServerSettings, 0, b"v=2").await;
                }
            }
            (Command::HeartRequest, _) if !matches!(mood, Mood::V1 | Mood::NeverEchoes) => {
                let id = if mood == Mood::EchoesIdZero { 0 } else { id };
                timeout(ECHO_LIMIT, say(&out, Command::HeartResponse, id, &[])).await?;
            }
            (Command::Syn, _) => drop(targets.insert(id, (0, None))),
            (Command::Fin, _) => targets
                .remove(&id)
                .and_then(|(_, task)| task)
                .iter()
                .for_each(AbortHandle::abort),
            (Command::Psh, Some((port @ 0, task))) => {
                *port = u16::from_be_bytes(*payload.last_chunk().expect("an address"));
                *task = open_target(*port, id, out, mood, &mut tasks).await;
            }
            (Command::Psh, Some((port, _))) => {
                feed_target(*port, id, payload, out, &mut tasks).await;
            }
            _ => {}
        }
    }
}

/// Returns the task of a target that sends by itself.
async fn open_target(
    port: u16,
    id: u32,
    out: Sender<Vec<u8>>,
    mood: Mood,
    tasks: &mut JoinSet<()>,
) -> Option<AbortHandle> {
    match port {
        port::SLOW_DIAL => sleep(Duration::from_secs(4)).await,
        port::STUCK => sleep(Duration::from_mins(2)).await,
        port::REFUSED => refuse(&out, id, b"no route").await,
        port::BARE_FIN => refuse(&out, id, b"").await,
        port::FLOOD => return Some(tasks.spawn(flood(out, id))),
        port::ENDLESS => return Some(tasks.spawn(send_datagrams(out, id))),
        port::FTP => say(&out, Command::Psh, id, b"220 ready\r\n").await,
        _ if mood == Mood::NeverEchoes => say(&out, Command::SynAck, id, b"").await,
        _ => {}
    }
    None
}

async fn feed_target(
    port: u16,
    id: u32,
    bytes: Vec<u8>,
    out: Sender<Vec<u8>>,
    tasks: &mut JoinSet<()>,
) {
    match port {
        port::ECHO | port::SLOW_DIAL | port::STUCK => say(&out, Command::Psh, id, &bytes).await,
        port::LATE => drop(tasks.spawn(async move {
            sleep(Duration::from_secs(12)).await;
            say(&out, Command::Psh, id, &bytes).await;
            say(&out, Command::Fin, id, &[]).await;
        })),
        port::PAUSING => drop(tasks.spawn(async move {
            say(&out, Command::Psh, id, &bytes).await;
            sleep(Duration::from_secs(3)).await;
            say(&out, Command::Psh, id, &bytes).await;
            say(&out, Command::Fin, id, &[]).await;
        })),
        port::TRICKLE => sleep(Duration::from_millis(bytes.len() as u64 / 16)).await,
        port::DEAD_PEER => {
            sleep(Duration::from_secs(5)).await;
            refuse(&out, id, b"timed out").await;
        }
        port::FTP => say(&out, Command::Psh, id, b"229 (|||7|)\r\n").await,
        _ => {}
    }
}

async fn refuse(out: &Sender<Vec<u8>>, id: u32, reason: &[u8]) {
    say(out, Command::SynAck, id, reason).await;
    say(out, Command::Fin, id, &[]).await;
}

async fn send_datagrams(out: Sender<Vec<u8>>, id: u32) {
    let header = uot::Header::new(Some(([203, 0, 113, 1], port::ENDLESS).into()), 1400);
    let datagrams = [header.bytes(), &[0; 1400]].concat().repeat(11);
    while !out.is_closed() {
        say(&out, Command::Psh, id, &datagrams).await;
    }
}

pub fn flood_byte(offset: usize) -> u8 {
    (offset >> 14).to_le_bytes()[0]
}

async fn flood(out: Sender<Vec<u8>>, id: u32) {
    for offset in (0..FLOOD_BYTES).step_by(1 << 14) {
        say(&out, Command::Psh, id, &vec![flood_byte(offset); 1 << 14]).await;
    }
    say(&out, Command::Fin, id, &[]).await;
}
