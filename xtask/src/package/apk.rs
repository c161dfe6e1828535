//! apk's format, for OpenWrt from 25.12. Only apk-tools 3 can write it.

use std::fs;
use std::process::Command;

use anyhow::Result;

use super::contents::{
    CONFIG, CONFIG_PATH, DEPENDS, DESCRIPTION, INSTALLED_HOOK, LICENSE, NAME, REMOVING_HOOK,
    UPGRADED_HOOK,
};
use super::tree::{MTIME, Tree};
use super::{Arch, sha256};
use crate::shell;

pub fn tool_is_installed() -> bool {
    shell::read(Command::new("apk").arg("--version"))
        .is_ok_and(|version| version.starts_with("apk-tools 3"))
}

pub fn build(files: &Tree, arch: Arch, version: &str) -> Result<Vec<u8>> {
    // apk records each file's owner as it finds it.
    shell::require(&[("fakeroot", "fakeroot")])?;
    let work = tempfile::tempdir()?;
    with_lists(files).write(&work.path().join("files"))?;

    let mut mkpkg = Command::new("fakeroot");
    mkpkg
        .args(["apk", "mkpkg", "--files", "files", "--output", "out.apk"])
        .env("SOURCE_DATE_EPOCH", MTIME.to_string())
        .current_dir(&work);
    for (key, value) in [
        ("name", NAME),
        ("version", version),
        ("description", DESCRIPTION),
        ("arch", arch.name()),
        ("license", LICENSE),
        ("origin", NAME),
        ("depends", &DEPENDS.join(" ")),
    ] {
        mkpkg.args(["--info", &format!("{key}:{value}")]);
    }
    for (event, script) in [
        ("post-install", INSTALLED_HOOK),
        ("post-upgrade", UPGRADED_HOOK),
        ("pre-deinstall", REMOVING_HOOK),
    ] {
        fs::write(work.path().join(event), script)?;
        mkpkg.args(["--script", &format!("{event}:{event}")]);
    }
    shell::run(&mut mkpkg)?;
    Ok(fs::read(work.path().join("out.apk"))?)
}

/// Adds the lists through which OpenWrt finds a package's services and configuration.
pub(super) fn with_lists(files: &Tree) -> Tree {
    let paths: Vec<String> = files
        .files()
        .map(|(path, _)| format!("/{}\n", path.display()))
        .collect();
    let list = |kind| format!("lib/apk/packages/{NAME}.{kind}");
    let shipped_config = format!("/{CONFIG_PATH} {}\n", sha256(CONFIG.as_bytes()));
    files
        .clone()
        .with(list("list"), 0o644, paths.concat())
        .with(list("conffiles"), 0o644, format!("/{CONFIG_PATH}\n"))
        .with(list("conffiles_static"), 0o644, shipped_config)
}
