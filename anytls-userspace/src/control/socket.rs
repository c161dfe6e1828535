//! The control socket: one line of JSON each way, for the daemon's own user only.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tracing::debug;

use super::{Request, View};

const SYSTEM_SOCKET: &str = "/var/run/anytls-gateway/control.sock";
const MAX_CLIENTS: usize = 16;
const MAX_REQUEST: u64 = 64 * 1024;
/// For a client to send its request, and to take the answer.
const CLIENT_LIMIT: Duration = Duration::from_secs(5);
/// A reload with large lists takes a slow router this long at most.
const ANSWER_LIMIT: Duration = Duration::from_mins(2);

/// Where the socket is when no one says. Users other than root have a place of their own, which
/// their commands use while a daemon of theirs is there.
pub fn default_socket(for_daemon: bool) -> Result<PathBuf> {
    let user = nix::unistd::geteuid();
    let runtime = std::env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from);
    let is_mine = |found: &fs::Metadata| found.is_dir() && found.uid() == user.as_raw();
    let runtime = runtime.filter(|folder| folder.metadata().is_ok_and(|found| is_mine(&found)));
    let folder = runtime
        .unwrap_or_else(std::env::temp_dir)
        .join(format!("anytls-gateway-{user}"));
    let socket = folder.join("control.sock");
    if user.is_root() || !(for_daemon || socket.exists()) {
        return Ok(SYSTEM_SOCKET.into());
    }
    // Anyone can make a folder of this name in /tmp, so it counts only if it is ours.
    let _ = DirBuilder::new().mode(0o700).create(&folder);
    if !folder
        .symlink_metadata()
        .is_ok_and(|found| is_mine(&found) && found.mode() & 0o022 == 0)
    {
        bail!(
            "{} is not a folder of your own; choose a place with --socket",
            folder.display()
        );
    }
    Ok(socket)
}

/// Proof that no other daemon runs. The kernel releases it however the process ends.
pub struct InstanceLock {
    _file: File,
}

impl InstanceLock {
    pub fn take(socket: &Path) -> Result<Self> {
        let path = socket.with_extension("lock");
        let open = || {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(path.parent().unwrap_or(Path::new("")))?;
            File::options()
                .create(true)
                .truncate(false)
                .write(true)
                .mode(0o600)
                .open(&path)
        };
        let mut file = open().map_err(|error| {
            anyhow!(
                "cannot create {}: {error}; run as root, or choose a place with --socket",
                path.display()
            )
        })?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                let pid = fs::read_to_string(&path).unwrap_or_default();
                bail!(
                    "another anytls-gateway is already running (pid {}); stop it first",
                    pid.trim()
                );
            }
            Err(TryLockError::Error(error)) => bail!("cannot lock {}: {error}", path.display()),
        }
        // The pid only improves the message above, so a full disk must not stop us.
        let _ = file
            .set_len(0)
            .and_then(|()| writeln!(file, "{}", std::process::id()));
        Ok(Self { _file: file })
    }
}

/// Binds the socket, in place of one that a crash has left.
pub fn listen(path: &Path, _: &InstanceLock) -> Result<UnixListener> {
    let bind = || {
        if fs::symlink_metadata(path).is_ok_and(|found| found.file_type().is_socket()) {
            fs::remove_file(path)?;
        }
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, Permissions::from_mode(0o600))?;
        io::Result::Ok(listener)
    };
    bind().with_context(|| format!("cannot listen on {}", path.display()))
}

pub async fn serve(listener: UnixListener, view: Arc<View>) {
    let mut clients = JoinSet::new();
    loop {
        tokio::select! {
            Some(_) = clients.join_next() => {}
            accepted = listener.accept(), if clients.len() < MAX_CLIENTS => {
                let Ok((stream, _)) = accepted else {
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    continue;
                };
                let view = view.clone();
                clients.spawn(async move {
                    if let Err(error) = attend(stream, &view).await {
                        debug!("control socket: {error}");
                    }
                });
            }
        }
    }
}

async fn attend(mut stream: UnixStream, view: &Arc<View>) -> Result<()> {
    // The file's mode says the same, but only from a moment after it was made.
    if ![0, nix::unistd::geteuid().as_raw()].contains(&stream.peer_cred()?.uid()) {
        bail!("refused another user");
    }
    let mut line = String::new();
    timeout(
        CLIENT_LIMIT,
        BufReader::new((&mut stream).take(MAX_REQUEST)).read_line(&mut line),
    )
    .await??;
    let answer = match serde_json::from_str(&line) {
        Ok(request) => Request::answer(request, view).await,
        Err(_) => Err("the daemon does not know this request; is it an older version?".into()),
    };
    let answer = answer.or_else(|error| serde_json::to_vec(&Err::<(), _>(error)))?;
    Ok(timeout(CLIENT_LIMIT, stream.write_all(&answer)).await??)
}

/// A daemon that only refuses this user is not stopped.
pub fn is_stopped(path: &Path) -> bool {
    std::os::unix::net::UnixStream::connect(path)
        .is_err_and(|error| error.kind() != ErrorKind::PermissionDenied)
}

/// Puts a request to the running daemon.
pub fn ask<T: DeserializeOwned>(path: &Path, request: &Request) -> Result<T> {
    let mut stream =
        std::os::unix::net::UnixStream::connect(path).map_err(|error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => anyhow!(
                "anytls-gateway is not running (nothing listens on {})",
                path.display()
            ),
            ErrorKind::PermissionDenied => anyhow!(
                "cannot open {}: only the daemon's user may; run as root",
                path.display()
            ),
            _ => anyhow!("cannot open {}: {error}", path.display()),
        })?;
    stream.set_read_timeout(Some(ANSWER_LIMIT))?;
    writeln!(stream, "{}", serde_json::to_string(request)?)?;
    let answer: Result<T, String> =
        serde_json::from_reader(io::BufReader::new(stream)).context("the daemon gave no answer")?;
    answer.map_err(anyhow::Error::msg)
}
