//! A guest as the lab's router. The clients and the servers run on this machine, so only the
//! gateway has to be built for the guest's processor.

use std::io::{self, PipeWriter, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::time::{Duration, SystemTime};
use std::{fmt, fs};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::job::with_gateway;
use super::machine::{self, Machine};
use crate::lab::{
    Dual, ISP, Lab, ORIGIN, ORIGIN_B, ORIGIN_C, Process, ROUTER, Route, Server, Service, WAN,
    config, far, wait_within,
};

/// The firewall refuses to forward to it.
const BARRED: Dual = far(13);
const STEP_LIMIT: Duration = Duration::from_mins(10);

pub struct Router {
    machine: Machine,
    folder: TempDir,
}

/// A guest that runs `router.sh`.
struct Session<'a> {
    name: &'a str,
    lab: &'a Lab,
    qemu: Process,
    keyboard: PipeWriter,
    passed: usize,
}

impl Router {
    pub fn new(machine: Machine, gateway: Option<&Path>) -> Result<Self> {
        ensure!(
            nix::unistd::geteuid().is_root(),
            "this guest joins a lab, whose namespaces need root"
        );
        Ok(Self {
            folder: with_gateway(machine.cpu.arch(), gateway)?,
            machine,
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
        // The lab's own router becomes two cables.
        for side in ["lan", "wan"] {
            lab.router.ip(&format!(
                "address flush dev {side}0
                 tuntap add {side}-tap mode tap
                 link add {side}-cable up type bridge
                 link set {side}0 master {side}-cable
                 link set {side}-tap up master {side}-cable"
            ));
            let tap = format!("tap,id={side},ifname={side}-tap,script=no,downscript=no");
            let card = format!("virtio-net-pci,netdev={side},romfile=");
            qemu.args(["-netdev", &tap, "-device", &card]);
        }
        let (input, keyboard) = io::pipe()?;
        let mut session = Session {
            name,
            lab: &lab,
            qemu: Process::spawn_with_input(qemu, input.into()),
            keyboard,
            passed: 0,
        };
        let outcome = session.follow();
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
        let rules = format!(
            "on-failure: block\nrules: ['IP-CIDR,{}/32,DIRECT', 'IP-CIDR6,{}/128,DIRECT', \
             'IP-CIDR,{}/32,REJECT', 'IP-CIDR6,{}/128,REJECT', 'MATCH,node']",
            ORIGIN_B.v4, ORIGIN_B.v6, ORIGIN_C.v4, ORIGIN_C.v6
        );
        let yaml = config(&[server.node().set("ca-file", "/tmp/job/ca.pem")], &rules);
        let lan = "lan:\n  firewall: obey\n  router: true\n";
        fs::write(file("config.yaml"), yaml.replace("lan:\n", lan))?;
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
            "{} ORIGIN={} PEER_PORT={} NOW={}\n{}",
            addresses.join(" "),
            ORIGIN.v4,
            Service::Peer.port(),
            SystemTime::UNIX_EPOCH.elapsed()?.as_secs(),
            include_str!("router.sh")
        );
        Ok(fs::write(file("run"), script)?)
    }
}

impl Session<'_> {
    fn follow(&mut self) -> Result<()> {
        let lab = self.lab;
        self.wait_for("gateway is ready")?;
        self.check_traffic()?;
        self.go_on_to("router: killed")?;
        let own = self.wait_for("own flow from ")?;
        let own: SocketAddr = own.rsplit(' ').next().unwrap_or_default().parse()?;
        self.check("the router's own flow", Route::of(own.ip()), Route::Tunnel)?;
        let compiled = self.qemu.log_lines("prog_jited");
        let is_all = !compiled.is_empty() && compiled.iter().all(|it| it.ends_with('1'));
        self.check("the JIT has compiled every program", is_all, true)?;

        let to = (ORIGIN.v4, Service::Echo.port()).into();
        let attempt = (lab.lan).run(|| TcpStream::connect_timeout(&to, Duration::from_secs(2)));
        let failure = attempt.err().map(|error| error.kind());
        self.check("after a crash", failure, Some(io::ErrorKind::TimedOut))?;
        let direct = lab.lan.route(ORIGIN_B.v4)?;
        self.check("a direct flow after a crash", direct, Route::Router)?;
        self.check("packets that leaked", lab.leaks(), 0)?;

        self.go_on_to("router: cleaned")?;
        self.check("after `cleanup`", lab.lan.route(ORIGIN.v4)?, Route::Router)?;
        self.go_on_to("guest: exit status")?;
        self.qemu.wait_exit();
        Ok(())
    }

    fn check_traffic(&mut self) -> Result<()> {
        let lan = &self.lab.lan;
        for (origins, expected) in [(ORIGIN, Route::Tunnel), (ORIGIN_B, Route::Router)] {
            for origin in origins {
                let route = lan.route(origin).context(origin)?;
                self.check(&format!("TCP to {origin}"), route, expected)?;
                let route = lan.udp_route(origin).context(origin)?;
                self.check(&format!("UDP to {origin}"), route, expected)?;
            }
        }
        for origin in ORIGIN_C.into_iter().chain(BARRED) {
            let failure = lan.connect((origin, Service::Echo.port())).err();
            let refused = Some(io::ErrorKind::ConnectionRefused);
            let failure = failure.map(|error| error.kind());
            self.check(&format!("TCP to {origin}"), failure, refused)?;
        }
        for origin in ORIGIN {
            lan.download(origin, 2 << 20)?;
            lan.upload(origin, 2 << 20)?;
            lan.udp_echo(origin, 8000)?;
            self.pass(&format!("2 MiB each way, and fragments, with {origin}"));
        }
        Ok(())
    }

    fn check<T: fmt::Debug + PartialEq + Copy>(
        &mut self,
        what: &str,
        got: T,
        due: T,
    ) -> Result<()> {
        ensure!(got == due, "{what}: {got:?}, and not {due:?}");
        self.pass(&format!("{what}: {got:?}"));
        Ok(())
    }

    fn pass(&mut self, what: &str) {
        println!("[{}] ok: {what}", self.name);
        self.passed += 1;
    }

    fn go_on_to(&mut self, text: &str) -> Result<()> {
        writeln!(self.keyboard)?;
        self.wait_for(text).map(drop)
    }

    /// Returns the console's first line with `text`.
    fn wait_for(&self, text: &str) -> Result<String> {
        let line = |text| self.qemu.log_lines(text).into_iter().next();
        wait_within(STEP_LIMIT, text, || {
            // The gateway starts its last line with `error: ` when it gives up.
            line(text).or(line("error: ")).is_some() || self.qemu.exit_status().is_some()
        });
        line(text).with_context(|| format!("the guest never said `{text}`"))
    }
}
