//! A background program: its log, its signals and what it costs.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{Sender, channel};
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

use super::wait::poll;
use super::{patience, scratch, wait_for};

/// Killed when dropped. The end of its log is shown if a test is failing then.
pub struct Process {
    name: String,
    pid: u32,
    child: Mutex<Child>,
    dir: TempDir,
}

impl Process {
    /// Starts a command from [`Host::command`](super::Host::command), with its output as the log.
    pub fn spawn(command: Command) -> Self {
        Self::spawn_with_input(command, Stdio::null())
    }

    pub fn spawn_with_input(mut command: Command, input: Stdio) -> Self {
        let name = command.get_program().display().to_string();
        let dir = scratch::dir();
        let log = File::create(dir.path().join("log")).expect("a log file");
        command
            .stdin(input)
            .stderr(log.try_clone().expect("a spare descriptor"))
            .stdout(log);
        let child = spawn_on_lasting_thread(command)
            .unwrap_or_else(|error| panic!("cannot start {name}: {error}"));
        Self {
            name,
            pid: child.id(),
            child: Mutex::new(child),
            dir,
        }
    }

    pub fn pid(&self) -> u32 {
        self.pid
    }

    pub fn log_path(&self) -> PathBuf {
        self.dir.path().join("log")
    }

    /// Everything printed so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log_path()).unwrap_or_default()).into_owned()
    }

    /// The lines printed so far that contain `text`.
    pub fn log_lines(&self, text: &str) -> Vec<String> {
        let log = self.log();
        let lines = log.lines().filter(|line| line.contains(text));
        lines.map(str::to_owned).collect()
    }

    /// Waits for a line that contains `text`, and returns the first.
    #[track_caller]
    pub fn wait_log(&self, text: &str) -> String {
        let outcome = poll(patience(), || {
            let ended = self.exit_status();
            let line = self.log_lines(text).into_iter().next();
            line.map(Ok).or(ended.map(Err))
        });
        match outcome {
            Some(Ok(line)) => line,
            Some(Err(status)) => panic!("{} ended ({status}) before logging {text:?}", self.name),
            None => panic!("{} never logged {text:?}", self.name),
        }
    }

    /// Does nothing once the program has ended, as its id may be another's by then.
    pub fn signal(&self, signal: Signal) {
        let mut child = self.child.lock().expect("an unpoisoned lock");
        if matches!(child.try_wait(), Ok(None)) {
            kill(Pid::from_raw(self.pid.cast_signed()), signal).expect("our own child");
        }
    }

    /// `None` while it runs.
    pub fn exit_status(&self) -> Option<ExitStatus> {
        let mut child = self.child.lock().expect("an unpoisoned lock");
        child.try_wait().expect("our own child")
    }

    pub fn wait_exit(&self) -> ExitStatus {
        wait_for(&format!("{} to end", self.name), || self.exit_status())
    }

    /// Sends SIGTERM and waits.
    pub fn stop(&self) -> ExitStatus {
        self.signal(Signal::SIGTERM);
        self.wait_exit()
    }

    /// Sends SIGKILL and waits.
    pub fn kill(&self) {
        self.signal(Signal::SIGKILL);
        self.wait_exit();
    }

    /// Resident memory, in KiB.
    pub fn rss_kib(&self) -> u64 {
        self.status_field("VmRSS:")
    }

    /// The most resident memory so far, in KiB.
    pub fn peak_rss_kib(&self) -> u64 {
        self.status_field("VmHWM:")
    }

    pub fn descriptors(&self) -> usize {
        let entries = fs::read_dir(format!("/proc/{}/fd", self.pid));
        entries.expect("a running process").count()
    }

    /// User plus kernel time, of all threads.
    pub fn cpu_time(&self) -> Duration {
        nix::time::clock_getcpuclockid(Pid::from_raw(self.pid.cast_signed()))
            .and_then(nix::time::clock_gettime)
            .expect("a running process")
            .into()
    }

    fn status_field(&self, name: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid)).unwrap_or_default();
        let mut words = status.split_whitespace().skip_while(|word| *word != name);
        let value = words.nth(1).and_then(|value| value.parse().ok());
        value.expect("a running process")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Ok(child) = self.child.get_mut() {
            let _ = child.kill();
            let _ = child.wait();
        }
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<&str> = log.lines().collect();
            let tail = &lines[lines.len().saturating_sub(SHOWN_LINES)..];
            eprintln!("---- log of {} ----\n{}", self.name, tail.join("\n"));
        }
    }
}

/// The parent-death signal fires when the spawning *thread* ends, so one that never ends does it.
fn spawn_on_lasting_thread(command: Command) -> io::Result<Child> {
    type Order = (Command, Sender<io::Result<Child>>);
    static ORDERS: LazyLock<Sender<Order>> = LazyLock::new(|| {
        let (orders, inbox) = channel::<Order>();
        std::thread::spawn(move || {
            for (mut command, reply) in inbox {
                let _ = reply.send(command.spawn());
            }
        });
        orders
    });
    let (reply, answer) = channel();
    ORDERS.send((command, reply)).map_err(io::Error::other)?;
    answer.recv().map_err(io::Error::other)?
}

const SHOWN_LINES: usize = 200;
