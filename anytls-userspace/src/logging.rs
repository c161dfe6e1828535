//! The log: one line for each event, on standard output or to syslog. Writing it never holds up
//! the relay.

use std::fmt::{self, Write as _};
use std::io::Write as _;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use tokio::sync::broadcast;
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Metadata, Subscriber, span};
use tracing_log::AsLog;

use crate::text::Printable;

/// Lines that may wait for a slow reader; more are dropped and counted.
const QUEUE: usize = 1024;
/// A warning or error that repeats within this time is counted instead of printed.
const FOLD: Duration = Duration::from_mins(1);
const MAX_FOLDED: usize = 64;
/// Lines that may wait for a slow [`Listener`], which then misses the oldest.
const LISTENER_QUEUE: usize = 256;

static LEVELS: RwLock<Levels> = RwLock::new(Levels {
    printed: LevelFilter::INFO,
    listeners: Vec::new(),
});
static LISTENERS: OnceLock<broadcast::Sender<(Level, Arc<str>)>> = OnceLock::new();
static WRITER: OnceLock<SyncSender<Message>> = OnceLock::new();
static DROPPED: AtomicUsize = AtomicUsize::new(0);

struct Levels {
    printed: LevelFilter,
    listeners: Vec<LevelFilter>,
}

enum Message {
    Line(Level, String),
    Flush(SyncSender<()>),
}

pub fn start() -> std::io::Result<()> {
    let (sender, receiver) = sync_channel(QUEUE);
    std::thread::Builder::new()
        .name("log".into())
        .spawn(move || write_lines(&receiver))?;
    WRITER.get_or_init(|| sender);
    tracing::subscriber::set_global_default(Lines).map_err(std::io::Error::other)?;
    // aya and aya-log speak through the `log` crate.
    tracing_log::LogTracer::init_with_filter(wanted().as_log()).map_err(std::io::Error::other)
}

pub fn set_level(level: LevelFilter) {
    change_levels(|levels| levels.printed = level);
}

/// The level of what is printed.
pub fn level() -> LevelFilter {
    LEVELS.read().printed
}

/// The most detail that anyone wants. Nothing beyond it is even formatted.
fn wanted() -> LevelFilter {
    let levels = LEVELS.read();
    levels
        .listeners
        .iter()
        .copied()
        .fold(levels.printed, Ord::max)
}

fn change_levels(change: impl FnOnce(&mut Levels)) {
    // One at a time, or an earlier change could be the last to reach the caches.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    change(&mut LEVELS.write());
    log::set_max_level(wanted().as_log());
    tracing::callsite::rebuild_interest_cache();
}

/// Follows the log at a level of its own, unfolded, without changing what is printed.
pub struct Listener {
    level: LevelFilter,
    lines: broadcast::Receiver<(Level, Arc<str>)>,
}

impl Listener {
    pub fn new(level: LevelFilter) -> Self {
        let lines = LISTENERS
            .get_or_init(|| broadcast::Sender::new(LISTENER_QUEUE))
            .subscribe();
        change_levels(|levels| levels.listeners.push(level));
        Self { level, lines }
    }

    pub async fn next(&mut self) -> Option<(Level, Arc<str>)> {
        loop {
            match self.lines.recv().await {
                Ok(line) if line.0 <= self.level => return Some(line),
                Err(broadcast::error::RecvError::Closed) => return None,
                _ => {}
            }
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        change_levels(|Levels { listeners, .. }| {
            if let Some(ours) = listeners.iter().position(|level| *level == self.level) {
                listeners.swap_remove(ours);
            }
        });
    }
}

/// Gives the waiting lines a moment to get out.
pub fn flush() {
    let (done, wait) = sync_channel(1);
    if WRITER
        .get()
        .is_some_and(|writer| writer.try_send(Message::Flush(done)).is_ok())
    {
        let _ = wait.recv_timeout(Duration::from_millis(300));
    }
}

fn write_lines(messages: &Receiver<Message>) {
    let mut repeats = Repeats::default();
    // With no one reading the log, the gateway still has to work.
    let syslog = std::env::var_os("ANYTLS_GATEWAY_SYSLOG");
    let mut print = |level: Level, text: &str| {
        if syslog
            .as_ref()
            .is_none_or(|path| to_syslog(path.as_ref(), level, text).is_err())
        {
            let _ = writeln!(std::io::stdout(), "{level} {text}");
        }
    };
    loop {
        let message = match repeats.deadline() {
            Some(deadline) => {
                messages.recv_timeout(deadline.saturating_duration_since(Instant::now()))
            }
            None => messages.recv().map_err(RecvTimeoutError::from),
        };
        repeats.release(Instant::now(), &mut print);
        match message {
            Ok(Message::Line(level, text)) if repeats.admit(Instant::now(), level, &text) => {
                print(level, &text);
            }
            Ok(Message::Flush(done)) => drop(done),
            Err(RecvTimeoutError::Disconnected) => return,
            _ => {}
        }
        if let dropped @ 1.. = DROPPED.swap(0, Relaxed) {
            print(
                Level::WARN,
                &format!("{dropped} log lines were dropped: they came faster than they were read"),
            );
        }
    }
}

/// procd and systemd would give every line of the standard output the same level.
fn to_syslog(socket: &Path, level: Level, text: &str) -> std::io::Result<()> {
    const DAEMON: u8 = 3 << 3;
    let severity = match level {
        Level::ERROR => 3,
        Level::WARN => 4,
        Level::INFO => 6,
        _ => 7,
    };
    let (priority, pid) = (DAEMON | severity, std::process::id());
    let line = format!("<{priority}>anytls-gateway[{pid}]: {level} {text}");
    UnixDatagram::unbound()?
        .send_to(line.as_bytes(), socket)
        .map(drop)
}

/// The warnings and errors that were printed lately, oldest first.
#[derive(Default)]
struct Repeats(Vec<Repeat>);

struct Repeat {
    level: Level,
    text: String,
    until: Instant,
    count: u64,
}

impl Repeats {
    /// Whether to print the line.
    fn admit(&mut self, now: Instant, level: Level, text: &str) -> bool {
        if let Some(repeat) = self.0.iter_mut().find(|repeat| repeat.text == text) {
            repeat.count += 1;
            return false;
        }
        if level <= Level::WARN && self.0.len() < MAX_FOLDED {
            self.0.push(Repeat {
                level,
                text: text.into(),
                until: now + FOLD,
                count: 0,
            });
        }
        true
    }

    fn deadline(&self) -> Option<Instant> {
        self.0.first().map(|repeat| repeat.until)
    }

    fn release(&mut self, now: Instant, print: &mut impl FnMut(Level, &str)) {
        let due = self.0.partition_point(|repeat| repeat.until <= now);
        for Repeat {
            level, text, count, ..
        } in self.0.drain(..due).filter(|repeat| repeat.count > 0)
        {
            print(level, &format!("{text} ({count} more in the last minute)"));
        }
    }
}

struct Lines;

impl Subscriber for Lines {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        // Libraries' details would drown ours, and could repeat what they were given.
        let is_welcome =
            metadata.target().starts_with("anytls") || *metadata.level() <= Level::WARN;
        metadata.is_event() && is_welcome && *metadata.level() <= wanted()
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(wanted())
    }

    fn event(&self, event: &Event<'_>) {
        let mut text = Text::default();
        event.record(&mut text);
        let (severity, text) = (*event.metadata().level(), Printable(&text.0).to_string());
        if let Some(listeners) = LISTENERS.get().filter(|it| it.receiver_count() > 0) {
            let _ = listeners.send((severity, text.as_str().into()));
        }
        let line = Message::Line(severity, text);
        if severity <= level()
            && WRITER
                .get()
                .is_some_and(|writer| writer.try_send(line).is_err())
        {
            DROPPED.fetch_add(1, Relaxed);
        }
    }

    // Spans are never enabled.
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

#[derive(Default)]
struct Text(String);

impl Visit for Text {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        // Writing to a string cannot fail.
        let _ = match field.name() {
            "message" => write!(self.0, "{value:?}"),
            name if name.starts_with("log.") => Ok(()),
            name => write!(self.0, " {name}={value:?}"),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_is_formatted_only_while_someone_wants_its_level() {
        let formatted = std::cell::Cell::new(0);
        let log = || tracing::trace!("{}", formatted.replace(formatted.get() + 1));
        tracing::subscriber::with_default(Lines, || {
            log();
            let listener = Listener::new(LevelFilter::TRACE);
            log();
            drop(listener);
            log();
        });
        assert_eq!(formatted.get(), 1);
    }

    #[test]
    fn repeated_warnings_are_counted_and_summed_up() {
        let (mut repeats, start) = (Repeats::default(), Instant::now());
        let printed = (0..100)
            .filter(|_| repeats.admit(start, Level::WARN, "full"))
            .count();
        assert_eq!(printed, 1);
        assert!(repeats.admit(start, Level::WARN, "other"));
        assert!(
            repeats.admit(start, Level::INFO, "reloaded")
                && repeats.admit(start, Level::INFO, "reloaded")
        );

        let mut lines = Vec::new();
        repeats.release(start + FOLD, &mut |_, text| lines.push(text.to_owned()));
        assert_eq!(lines, ["full (99 more in the last minute)"]);
        assert!(repeats.admit(start + FOLD, Level::WARN, "full"));
    }
}
