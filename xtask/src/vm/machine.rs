//! One boot of a QEMU guest. It has no network card of its own, and sees the host's files read-only.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use super::kernel::Kernel;
use crate::package::Arch;
use crate::shell;

pub struct Machine {
    pub cpu: Cpu,
    pub kernel: Kernel,
    pub memory_mb: u32,
    /// The guest's root folder.
    pub root: PathBuf,
    /// A static busybox for the guest's processor.
    pub busybox: PathBuf,
}

#[derive(Clone, Copy)]
pub enum Cpu {
    X86_64,
    Aarch64,
    Armv7,
    Mipsel,
}

impl Cpu {
    pub fn arch(self) -> Arch {
        match self {
            Self::X86_64 => Arch::X86_64,
            Self::Aarch64 => Arch::Aarch64Generic,
            Self::Armv7 => Arch::ArmCortexA7,
            Self::Mipsel => Arch::Mipsel24kc,
        }
    }
}

impl Machine {
    /// The command that boots the guest and runs the shell script `run` of the folder `job`,
    /// which the guest sees as `/tmp/job`. The folder `work` must outlive the guest.
    pub fn qemu(&self, work: &Path, job: &Path) -> Result<Command> {
        let (program, board, cpu, console) = match self.cpu {
            Cpu::X86_64 => ("qemu-system-x86_64", "pc", "Westmere", "ttyS0"),
            Cpu::Aarch64 => ("qemu-system-aarch64", "virt", "cortex-a53", "ttyAMA0"),
            // Debian's kernel cannot address a PCI bus above 4 GiB.
            Cpu::Armv7 => (
                "qemu-system-arm",
                "virt,highmem=off",
                "cortex-a7",
                "ttyAMA0",
            ),
            Cpu::Mipsel => ("qemu-system-mipsel", "malta", "24Kc", "ttyS0"),
        };
        let mut qemu = Command::new(program);
        qemu.args(["-accel", "tcg", "-machine", board, "-cpu", cpu])
            .args(["-m", &self.memory_mb.to_string()])
            .args(["-nodefaults", "-nic", "none", "-display", "none"])
            .args(["-serial", "stdio", "-no-reboot", "-kernel"])
            .arg(&self.kernel.image)
            .arg("-initrd")
            .arg(self.initramfs(work)?)
            .args(["-append", &format!("console={console} {KERNEL_FLAGS}")]);

        let modules = (self.kernel.modules.as_ref()).map(|found| found.root.join("lib/modules"));
        let shares = [("root", &*self.root), ("job", job)];
        for (tag, folder) in (shares.into_iter()).chain(modules.as_deref().map(|m| ("modules", m)))
        {
            let folder = folder.display().to_string().replace(',', ",,");
            qemu.args([
                "-virtfs",
                &format!("local,path={folder},mount_tag={tag},{SHARE}"),
            ]);
        }
        Ok(qemu)
    }

    fn initramfs(&self, work: &Path) -> Result<PathBuf> {
        let tree = work.join("tree");
        fs::create_dir_all(tree.join("bin"))?;
        fs::copy(&self.busybox, tree.join("bin/busybox"))?;
        fs::write(tree.join("init"), include_str!("init.sh"))?;
        fs::set_permissions(tree.join("init"), fs::Permissions::from_mode(0o755))?;
        if let Some(modules) = &self.kernel.modules {
            fs::create_dir(tree.join("boot-modules"))?;
            // What the shares need, and those that nothing would make the kernel ask for.
            let shares = ["virtio_pci", "9pnet_virtio", "9p"];
            let unasked = ["br_netfilter", "pppoe", "tun", "virtio_net"];
            let files = modules.files(&[&shares[..], &unasked].concat())?;
            for (order, file) in files.iter().enumerate() {
                let name = file.file_name().unwrap_or_default().display();
                fs::copy(file, tree.join(format!("boot-modules/{order:02}-{name}")))?;
            }
        }
        let pack = "find . | cpio --quiet -o -H newc -R 0:0 > ../initramfs";
        shell::run(Command::new("sh").args(["-c", pack]).current_dir(tree))?;
        Ok(work.join("initramfs"))
    }
}

/// QEMU exits with 0 whatever happened inside, so the console has to tell.
pub fn judge(console: &str) -> Result<()> {
    let troubled = |line: &&str| KERNEL_TROUBLE.iter().any(|sign| line.contains(sign));
    if let Some(line) = console.lines().find(troubled) {
        bail!("the guest's kernel reported: {line}");
    }
    let (_, rest) = (console.rsplit_once("guest: exit status "))
        .context("the guest ended before its job did")?;
    ensure!(rest.starts_with("0\n"), "the guest's job failed");
    Ok(())
}

const KERNEL_TROUBLE: [&str; 4] = ["Kernel panic", "BUG: ", "WARNING: CPU", "Out of memory: "];
/// Level 5 shows warnings. Self-tests and mitigations only slow an emulated guest down.
/// The timer check panics when the host is busy.
const KERNEL_FLAGS: &str = "loglevel=5 panic=-1 mitigations=off cryptomgr.notests no_timer_check";
const SHARE: &str = "security_model=none,readonly=on,multidevs=remap";

#[cfg(test)]
mod tests {
    use super::judge;

    #[test]
    fn only_a_finished_job_on_a_healthy_kernel_passes() {
        judge("guest: exit status 0\nreboot: Restarting system\n").unwrap();
        for console in [
            "guest: exit status 101\n",
            "mount: no such device\n",
            "WARNING: CPU: 0 PID: 1 at net/core/dev.c\nguest: exit status 0\n",
            "Out of memory: Killed process 80\nguest: exit status 0\n",
        ] {
            assert!(judge(console).is_err(), "{console}");
        }
    }
}
