//! What each emulated machine is made of.

use std::fs;
use std::os::unix::fs::symlink;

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
            &[("qemu-system-x86_64", "qemu-system-x86"), CPIO, WIREGUARD],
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
    let root = cached("root-arm64", |root| {
        let mut packages = vec![
            "busybox-static",
            "coreutils",
            "dash",
            "grep",
            "mount",
            "netbase",
            "util-linux",
        ];
        packages.extend(
            PROGRAMS
                .iter()
                .chain([&WIREGUARD])
                .map(|(_, package)| package),
        );
        Archive::open("arm64")?.unpack_with_dependencies(&packages, root)?;
        for folder in ["dev", "proc", "run", "sys", "tmp", "var"] {
            fs::create_dir_all(root.join(folder))?;
        }
        Ok(symlink("../run", root.join("var/run"))?)
    })?;
    Ok(Machine {
        cpu: Cpu::Aarch64,
        kernel: Kernel::debian("6.12", "arm64")?,
        memory_mb: 1024,
        busybox: root.join("bin/busybox"),
        root,
    })
}

/// For the tests that only guests can run.
const WIREGUARD: (&str, &str) = ("wg", "wireguard-tools");
const CPIO: (&str, &str) = ("cpio", "cpio");
