//! opkg's format, for OpenWrt up to 24.10: a gzipped tar that holds two more.

use anyhow::Result;

use super::Arch;
use super::contents::{
    CONFIG_PATH, DEPENDS, DESCRIPTION, INSTALLED_HOOK, LICENSE, NAME, REMOVING_HOOK,
};
use super::tree::{Archive, Tree};

pub fn build(files: &Tree, arch: Arch, version: &str) -> Result<Vec<u8>> {
    let size: usize = files.files().map(|(_, contents)| contents.len()).sum();
    let fields = format!(
        "Package: {NAME}\n\
         Version: {version}\n\
         Depends: {depends}\n\
         License: {LICENSE}\n\
         Section: net\n\
         Architecture: {arch}\n\
         Installed-Size: {size}\n\
         Description: {DESCRIPTION}\n",
        depends = DEPENDS.join(", "),
        arch = arch.name(),
    );
    let control = Tree::default()
        .with("control", 0o644, fields)
        .with("conffiles", 0o644, format!("/{CONFIG_PATH}\n"))
        .with("postinst", 0o755, INSTALLED_HOOK)
        .with("prerm", 0o755, REMOVING_HOOK);

    let mut package = Archive::new();
    package.file("./debian-binary", 0o644, b"2.0\n")?;
    package.file("./data.tar.gz", 0o644, &files.archive(".")?)?;
    package.file("./control.tar.gz", 0o644, &control.archive(".")?)?;
    package.finish()
}
