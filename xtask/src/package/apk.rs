//! apk's format, for OpenWrt from 25.12. Only apk-tools 3 can write it.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::contents::{LICENSE, Package};
use super::tree::{MTIME, Tree};
use super::{Arch, sha256};
use crate::shell;

pub fn tool_is_installed() -> bool {
    shell::read(Command::new("apk").arg("--version"))
        .is_ok_and(|version| version.starts_with("apk-tools 3"))
}

pub fn build(package: &Package) -> Result<Vec<u8>> {
    // apk records each file's owner as it finds it.
    shell::require(&[("fakeroot", "fakeroot")])?;
    let work = tempfile::tempdir()?;
    with_lists(package).write(&work.path().join("files"))?;

    let mut mkpkg = Command::new("fakeroot");
    mkpkg
        .args(["apk", "mkpkg", "--files", "files", "--output", "out.apk"])
        .env("SOURCE_DATE_EPOCH", MTIME.to_string())
        .current_dir(&work);
    let depends = package.dependencies(|name, version| format!("{name}>={version}"));
    for (key, value) in [
        ("name", package.name),
        ("version", &package.version),
        ("description", package.description),
        ("arch", package.arch.map_or("noarch", Arch::name)),
        ("license", LICENSE),
        ("origin", package.name),
        ("depends", &depends.join(" ")),
    ] {
        mkpkg.args(["--info", &format!("{key}:{value}")]);
    }
    for (event, script) in package.apk_hooks {
        fs::write(work.path().join(event), script)?;
        mkpkg.args(["--script", &format!("{event}:{event}")]);
    }
    shell::run(&mut mkpkg)?;
    Ok(fs::read(work.path().join("out.apk"))?)
}

/// Writes the packages under the names that apk expects, and an index signed with `key`.
pub fn write_feed(folder: &Path, packages: &[&Package], key: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    let mut mkndx = Command::new("apk");
    // The index vouches for the packages, which have no signatures of their own.
    mkndx.args(["mkndx", "--allow-untrusted", "--output", "packages.adb"]);
    mkndx.arg("--sign-key").arg(key).current_dir(folder);
    for package in packages {
        let name = format!("{}-{}.apk", package.name, package.version);
        fs::write(folder.join(&name), build(package)?)?;
        mkndx.arg(name);
    }
    shell::run(&mut mkndx)
}

/// Adds the lists through which OpenWrt finds a package's services and configuration.
pub(super) fn with_lists(package: &Package) -> Tree {
    let paths = package.files.files();
    let paths: Vec<String> = paths
        .map(|(path, _)| format!("/{}\n", path.display()))
        .collect();
    let list = |kind| format!("lib/apk/packages/{}.{kind}", package.name);
    let files = (package.files.clone()).with(list("list"), 0o644, paths.concat());
    let Some((path, text)) = package.config else {
        return files;
    };
    let shipped = format!("/{path} {}\n", sha256(text.as_bytes()));
    files
        .with(list("conffiles"), 0o644, format!("/{path}\n"))
        .with(list("conffiles_static"), 0o644, shipped)
}
