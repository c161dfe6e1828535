//! Slow calls. Each runs in a process of its own, which holds a lock and leaves its outcome in a file.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Command, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use clap::ValueEnum;
use serde_json::{Value, json};

use crate::file;

const TIME_LIMIT: Duration = Duration::from_mins(5);
/// A call to `job` holds the lock for a moment too.
const LOCK_TRIES: usize = 10;
const LOCK_GAP: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, ValueEnum)]
pub enum Job {
    Doctor,
    Test,
    Update,
    Reload,
    Restart,
}

impl Job {
    pub fn named(name: &str) -> Result<Self> {
        Self::from_str(name, false).map_err(|_| anyhow!("there is no such job"))
    }

    /// `name` is what the job is about.
    pub fn start(self, socket: &Path, name: Option<String>) -> Result<Value> {
        let lock = self.open_lock(socket)?;
        let is_taken = |_: &usize| {
            lock.try_lock()
                .inspect_err(|_| thread::sleep(LOCK_GAP))
                .is_ok()
        };
        if (0..LOCK_TRIES).find(is_taken).is_none() {
            bail!("the job `{}` is still running", self.name());
        }
        self.save(socket, Err(anyhow!("the job was interrupted")))?;
        // The lock goes with the file, and rpcd waits for whoever has its pipes.
        Command::new(std::env::current_exe()?)
            .arg("--socket")
            .arg(socket)
            .args(["rpc", "work", "--", self.name()])
            .args(name)
            .stdin(lock)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .context("cannot start the job")?;
        Ok(json!({"job": self.name()}))
    }

    pub fn work(self, socket: &Path, work: impl FnOnce() -> Result<Value>) -> Result<()> {
        let place = socket.to_owned();
        thread::spawn(move || {
            thread::sleep(TIME_LIMIT);
            let _ = self.save(&place, Err(anyhow!("the job took too long")));
            process::exit(1);
        });
        self.save(socket, work())
    }

    pub fn state(self, socket: &Path) -> Result<Value> {
        let lock = self.open_lock(socket)?;
        let running = matches!(lock.try_lock_shared(), Err(TryLockError::WouldBlock));
        let nothing = json!({"running": running, "result": null, "error": null});
        match fs::read(self.path(socket, "json")) {
            Ok(outcome) if !running => Ok(serde_json::from_slice(&outcome)?),
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
            _ => Ok(nothing),
        }
    }

    fn save(self, socket: &Path, outcome: Result<Value>) -> Result<()> {
        let error = outcome.as_ref().err().map(|error| format!("{error:#}"));
        let state = json!({"running": false, "result": outcome.ok(), "error": error});
        Ok(file::replace(
            &self.path(socket, "json"),
            state.to_string().as_bytes(),
        )?)
    }

    fn open_lock(self, socket: &Path) -> io::Result<File> {
        let path = self.path(socket, "lock");
        file::make_folder_for(&path)?;
        File::options().create(true).append(true).open(path)
    }

    /// Beside the control socket, which on a router is in memory.
    fn path(self, socket: &Path, extension: &str) -> PathBuf {
        let folder = socket.with_file_name("jobs");
        folder.join(self.name()).with_extension(extension)
    }

    fn name(self) -> &'static str {
        match self {
            Self::Doctor => "doctor",
            Self::Test => "test",
            Self::Update => "update",
            Self::Reload => "reload",
            Self::Restart => "restart",
        }
    }
}
