//! Boots the guest, wires it into a lab, and types on its console.

use std::io::{self, PipeWriter, Write};
use std::path::Path;
use std::time::{Duration, SystemTime};
use std::{fmt, fs};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::lab::{Dual, ISP, Lab, Node, Process, ROUTER, Server, WAN, far, wait_within};
use crate::vm::job::with_gateway;
use crate::vm::machine::{self, Machine};

/// The firewall refuses to forward to it.
pub const BARRED: Dual = far(13);
const STEP_LIMIT: Duration = Duration::from_mins(10);

pub struct Router {
    machine: Machine,
    folder: TempDir,
    course: Course,
}

/// What the guest is put through.
#[derive(Clone, Copy)]
pub struct Course {
    pub config: fn(Node) -> String,
    pub run: fn(&mut Session<'_>) -> Result<()>,
}

/// A guest that runs `router.sh`.
pub struct Session<'a> {
    name: &'a str,
    pub lab: &'a Lab,
    pub server: &'a Server,
    qemu: Process,
    keyboard: PipeWriter,
    asked: usize,
    passed: usize,
}

impl Router {
    pub fn new(machine: Machine, gateway: Option<&Path>, course: Course) -> Result<Self> {
        ensure!(
            nix::unistd::geteuid().is_root(),
            "this guest joins a lab, whose namespaces need root"
        );
        Ok(Self {
            folder: with_gateway(machine.cpu.arch(), gateway)?,
            machine,
            course,
        })
    }

    /// Returns how many checks passed. Each line of output is shown after `name`.
    pub fn run(&self, name: &str) -> Result<usize> {
        let lab = Lab::new();
        let server = lab.server();
        lab.watch_for_leaks();
        self.write_job(&lab, &server)?;
        let emulator = self.machine.qemu(lab.dir(), self.folder.path())?;
        let mut qemu = lab.router.command(emulator.get_program());
        qemu.args(emulator.get_args());
        // The lab's own router becomes two cables. The MIPS board has interrupts for few slots.
        for (side, slot) in [("lan", "0xb"), ("wan", "0xc")] {
            lab.router.ip(&format!(
                "address flush dev {side}0
                 tuntap add {side}-tap mode tap
                 link add {side}-cable up type bridge
                 link set {side}0 master {side}-cable
                 link set {side}-tap up master {side}-cable"
            ));
            let tap = format!("tap,id={side},ifname={side}-tap,script=no,downscript=no");
            let card = format!("virtio-net-pci,netdev={side},addr={slot},romfile=");
            qemu.args(["-netdev", &tap, "-device", &card]);
        }
        let (input, keyboard) = io::pipe()?;
        let mut session = Session {
            name,
            lab: &lab,
            server: &server,
            qemu: Process::spawn_with_input(qemu, input.into()),
            keyboard,
            asked: 0,
            passed: 0,
        };
        let outcome = session.follow(self.course);
        let console = session.qemu.log().replace('\r', "");
        for line in console.lines() {
            println!("[{name}] {line}");
        }
        outcome.and_then(|()| machine::judge(&console))?;
        Ok(session.passed)
    }

    fn write_job(&self, lab: &Lab, server: &Server) -> Result<()> {
        let file = |name: &str| self.folder.path().join(name);
        fs::copy(lab.ca.path(), file("ca.pem"))?;
        let node = server.node().set("ca-file", "/tmp/job/ca.pem");
        fs::write(file("config.yaml"), (self.course.config)(node))?;
        let firewall = format!(
            "table inet fw4 {{
                chain forward {{
                    type filter hook forward priority filter
                    ip daddr {} reject with tcp reset
                    ip6 daddr {} reject with tcp reset
                }}
                chain srcnat {{
                    type nat hook postrouting priority srcnat
                    oifname wan0 masquerade
                }}
            }}\n",
            BARRED.v4, BARRED.v6
        );
        fs::write(file("firewall.nft"), firewall)?;
        let addresses = [("LAN", ROUTER), ("WAN", WAN), ("ISP", ISP)]
            .map(|(name, Dual { v4, v6 })| format!("{name}4={v4} {name}6={v6}"));
        let script = format!(
            "{} NOW={}\n{}",
            addresses.join(" "),
            SystemTime::UNIX_EPOCH.elapsed()?.as_secs(),
            include_str!("router.sh")
        );
        Ok(fs::write(file("run"), script)?)
    }
}

impl Session<'_> {
    fn follow(&mut self, course: Course) -> Result<()> {
        self.wait_for("gateway is ready")?;
        (course.run)(self)?;
        writeln!(self.keyboard, "exit 0")?;
        self.wait_for("guest: exit status")?;
        self.qemu.wait_exit();
        Ok(())
    }

    /// Runs a line in the guest's shell, where `$gateway` is the process, and returns what the
    /// console showed meanwhile. If it fails, the guest ends.
    pub fn ask(&mut self, line: &str) -> Result<String> {
        let earlier = self.qemu.log().len();
        writeln!(self.keyboard, "{line}")?;
        self.asked += 1;
        self.wait_for(&format!("router: line {} is done", self.asked))?;
        Ok(self.qemu.log()[earlier..].replace('\r', ""))
    }

    pub fn check<T: fmt::Debug + PartialEq + Copy>(
        &mut self,
        what: &str,
        got: T,
        due: T,
    ) -> Result<()> {
        ensure!(got == due, "{what}: {got:?}, and not {due:?}");
        self.pass(&format!("{what}: {got:?}"));
        Ok(())
    }

    pub fn pass(&mut self, what: &str) {
        println!("[{}] ok: {what}", self.name);
        self.passed += 1;
    }

    /// Returns the console's first line with `text`.
    pub fn wait_for(&self, text: &str) -> Result<String> {
        let line = |text| self.qemu.log_lines(text).into_iter().next();
        wait_within(STEP_LIMIT, text, || {
            // The gateway starts its last line with `error: ` when it gives up.
            line(text).or(line("error: ")).is_some() || self.qemu.exit_status().is_some()
        });
        line(text).with_context(|| format!("the guest never said `{text}`"))
    }
}
