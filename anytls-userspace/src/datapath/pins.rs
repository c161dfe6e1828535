//! The maps' names in bpffs. They are for people: the daemon never reads them back.

use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};

use super::programs::Object;

const BPFFS: &str = "/sys/fs/bpf";
const FOLDER: &str = "/sys/fs/bpf/anytls";
const MAPS: [&str; 10] = [
    "anytls_stats",
    "anytls_sessions",
    "anytls_nodes",
    "anytls_datapath",
    "anytls_traffic",
    "anytls_local",
    "anytls_fake",
    "anytls_servers",
    "anytls_tcp",
    "anytls_udp",
];

pub fn pin(object: &Object) -> Result<()> {
    if !is_mounted() {
        let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
        mount(Some("bpf"), BPFFS, Some("bpf"), flags, Some("mode=0700"))
            .with_context(|| format!("cannot mount bpffs on {BPFFS}"))?;
    }
    remove()?;
    fs::create_dir(FOLDER).context(FOLDER)?;
    for name in MAPS {
        object.map(name)?.pin(Path::new(FOLDER).join(name))?;
    }
    Ok(())
}

/// Returns whether there were any.
pub fn remove() -> Result<bool> {
    match fs::remove_dir_all(FOLDER) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        removed => removed
            .map(|()| true)
            .with_context(|| format!("cannot remove {FOLDER}")),
    }
}

fn is_mounted() -> bool {
    statfs(BPFFS).is_ok_and(|found| found.filesystem_type() == BPF_FS_MAGIC)
}
