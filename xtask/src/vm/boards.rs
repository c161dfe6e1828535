//! What each emulated machine is made of.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::debian::{Archive, cached};
use super::kernel::Kernel;
use super::machine::{Cpu, Machine};
use crate::lab::tools::PROGRAMS;
use crate::shell;

/// An x86-64 guest, which borrows this machine's programs.
pub fn pc(kernel: Kernel, memory_mb: u32) -> Result<Machine> {
    ensure!(
        cfg!(target_arch = "x86_64"),
        "this guest needs an x86-64 host"
    );
    shell::require(
        &[
            PROGRAMS,
            &[("qemu-system-x86_64", "qemu-system-x86"), CPIO],
            &GUEST_PROGRAMS,
        ]
        .concat(),
    )?;
    let busybox = cached("busybox-amd64", |root| {
        Archive::open("amd64")?.unpack("busybox-static", root)
    })?;
    Ok(Machine {
        cpu: Cpu::X86_64,
        kernel,
        memory_mb,
        root: "/".into(),
        busybox: busybox.join("bin/busybox"),
    })
}

/// An aarch64 guest, with the lab's tools from Debian's arm64 packages.
pub fn arm() -> Result<Machine> {
    shell::require(&[("qemu-system-aarch64", "qemu-system-arm"), CPIO])?;
    let mut packages = vec!["coreutils", "grep", "mount", "netbase", "util-linux"];
    let programs = PROGRAMS.iter().chain(&GUEST_PROGRAMS);
    packages.extend(programs.map(|(_, package)| package));
    // Every root has the static busybox, which conflicts with this one.
    packages.retain(|package| *package != "busybox");
    let root = root("arm64", &packages)?;
    Ok(Machine {
        cpu: Cpu::Aarch64,
        kernel: Kernel::debian("6.12", "arm64")?,
        memory_mb: 1024,
        busybox: root.join("bin/busybox"),
        root,
    })
}

/// A 32-bit ARM router.
pub fn armv7() -> Result<Machine> {
    shell::require(&[("qemu-system-arm", "qemu-system-arm")])?;
    router(Cpu::Armv7, "6.12", "armhf")
}

/// A 32-bit MIPS router. Debian has no later kernel for it.
pub fn mipsel() -> Result<Machine> {
    shell::require(&[("qemu-system-mipsel", "qemu-system-mips")])?;
    router(Cpu::Mipsel, "6.1", "mipsel")
}

fn router(cpu: Cpu, series: &str, architecture: &'static str) -> Result<Machine> {
    shell::require(&[PROGRAMS, &[CPIO]].concat())?;
    let root = root(architecture, &["nftables"])?;
    Ok(Machine {
        cpu,
        kernel: Kernel::debian(series, architecture)?,
        memory_mb: 256,
        busybox: root.join("bin/busybox"),
        root,
    })
}

/// A root folder with busybox, a shell and these packages.
fn root(architecture: &'static str, packages: &[&str]) -> Result<PathBuf> {
    cached(&format!("root-{architecture}"), |root| {
        let packages = [packages, &["busybox-static", "dash"]].concat();
        Archive::open(architecture)?.unpack_with_dependencies(&packages, root)?;
        for folder in ["dev", "proc", "run", "sys", "tmp", "var"] {
            fs::create_dir_all(root.join(folder))?;
        }
        Ok(symlink("../run", root.join("var/run"))?)
    })
}

/// For the tests that only guests can run.
const GUEST_PROGRAMS: [(&str, &str); 2] = [("pppd", "ppp"), ("wg", "wireguard-tools")];
const CPIO: (&str, &str) = ("cpio", "cpio");
