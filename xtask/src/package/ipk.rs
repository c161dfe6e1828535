//! opkg's format, for OpenWrt up to 24.10: a gzipped tar that holds two more.

use anyhow::Result;

use super::contents::{LICENSE, Package};
use super::sha256;
use super::tree::{Archive, Tree};

pub fn build(package: &Package) -> Result<Vec<u8>> {
    let mut control = Tree::default().with("control", 0o644, fields(package, ""));
    if let Some((path, _)) = package.config {
        control = control.with("conffiles", 0o644, format!("/{path}\n"));
    }
    for (name, script) in package.opkg_hooks {
        control = control.with(name, 0o755, script);
    }

    let mut ipk = Archive::new();
    ipk.file("./debian-binary", 0o644, b"2.0\n")?;
    ipk.file("./data.tar.gz", 0o644, &package.files.archive(".")?)?;
    ipk.file("./control.tar.gz", 0o644, &control.archive(".")?)?;
    ipk.finish()
}

/// The package's paragraph in a feed's index.
pub fn index_entry(package: &Package, ipk: &[u8]) -> String {
    let (name, size, hash) = (package.stem(), ipk.len(), sha256(ipk));
    let download = format!("Filename: {name}.ipk\nSize: {size}\nSHA256sum: {hash}\n");
    fields(package, &download) + "\n"
}

/// `Description` must come last, so `more` goes before it.
fn fields(package: &Package, more: &str) -> String {
    let Package {
        name,
        version,
        section,
        description,
        ..
    } = package;
    let size: usize = package.files.files().map(|(_, it)| it.len()).sum();
    let depends = package.dependencies(|name, version| format!("{name} (>= {version})"));
    format!(
        "Package: {name}\n\
         Version: {version}\n\
         Depends: {depends}\n\
         License: {LICENSE}\n\
         Section: {section}\n\
         Architecture: {arch}\n\
         Installed-Size: {size}\n\
         {more}Description: {description}\n",
        depends = depends.join(", "),
        arch = package.arch_name(),
    )
}
