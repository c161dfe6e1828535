//! Temporary folders that are removed even if this process is killed.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use tempfile::TempDir;

pub fn dir() -> TempDir {
    TempDir::with_prefix_in("", &TOP.0).expect("a temporary folder")
}

/// The folder, and a janitor whose input ends when we do, however we end.
static TOP: LazyLock<(PathBuf, Child)> = LazyLock::new(|| {
    let top = TempDir::with_prefix("anytls-lab-")
        .expect("a writable temporary folder")
        .keep();
    let janitor = Command::new("sh")
        .args(["-c", r#"read -r line; rm -rf -- "$0""#])
        .arg(&top)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        // Out of the reach of Ctrl-C.
        .process_group(0)
        .spawn()
        .expect("a shell");
    (top, janitor)
});
