//! One machine of the lab: a network namespace, with a mount namespace of its own.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use nix::sys::socket::{setsockopt, sockopt};
use tempfile::TempDir;

use super::{Dual, Process, RESOLVER, patience, scratch, wait_until};
use crate::shell;

/// Has its own `/sys`, bpffs, `/run`, `/etc/hosts` and `/etc/resolv.conf`.
#[derive(Clone)]
pub struct Host(Arc<Namespaces>);

struct Namespaces {
    net: File,
    mounts: File,
    _etc: TempDir,
}

impl Host {
    /// A host with nothing but loopback.
    #[expect(clippy::new_without_default, reason = "a host is no plain value")]
    pub fn new() -> Self {
        let etc = scratch::dir();
        let namespaces = on_own_thread(|| Namespaces::create(etc))
            .expect("the lab needs root, to make namespaces: run `cargo xtask test`");
        let host = Self(Arc::new(namespaces));
        for scope in ["all", "default"] {
            host.sysctl(&format!("net.ipv6.conf.{scope}.accept_dad"), "0");
            // A new namespace inherits the machine's IPv4 settings.
            host.sysctl(&format!("net.ipv4.conf.{scope}.rp_filter"), "0");
        }
        host.sysctl("net.ipv4.ip_forward", "0");
        host.ip("link set lo up");
        host
    }

    /// Joins two hosts with a veth pair, and waits until it carries packets.
    pub fn link(&self, name: &str, other: &Host, other_name: &str) {
        // The kernel reports a carrier up to a second late if both ends have the same index.
        static INDEX: AtomicU32 = AtomicU32::new(1000);
        let index = INDEX.fetch_add(100, Ordering::Relaxed);
        self.ip(&format!(
            "link add {name} index {index} type veth peer name {other_name} index {} netns {}
             link set {name} up",
            index + 50,
            other.net_path()
        ));
        other.ip(&format!("link set {other_name} up"));
        for (host, name) in [(self, name), (other, other_name)] {
            wait_until("a link-local address", || {
                let table = host.run(|| fs::read_to_string("/proc/thread-self/net/if_inet6"));
                table.is_ok_and(|table| table.split_whitespace().any(|word| word == name))
            });
        }
    }

    /// Adds both addresses, as a /24 and a /64.
    pub fn add_address(&self, interface: &str, Dual { v4, v6 }: Dual) {
        self.ip(&format!(
            "address add {v4}/24 dev {interface}\naddress add {v6}/64 dev {interface} nodad"
        ));
    }

    pub fn default_route(&self, Dual { v4, v6 }: Dual) {
        self.ip(&format!(
            "route replace 0.0.0.0/0 via {v4}\nroute replace ::/0 via {v6}"
        ));
    }

    /// Names the network namespace to `ip ... netns` and `nsenter --net=`.
    pub fn net_path(&self) -> String {
        descriptor_path(&self.0.net)
    }

    /// Names the mount namespace to `nsenter --mount=`.
    pub fn mount_path(&self) -> String {
        descriptor_path(&self.0.mounts)
    }

    /// Runs `work` on this host's network. Sockets and threads that it makes stay there.
    pub fn run<T>(&self, work: impl FnOnce() -> T) -> T {
        struct Return(File);
        impl Drop for Return {
            fn drop(&mut self) {
                setns(&self.0, CloneFlags::CLONE_NEWNET).expect("the way back");
            }
        }
        let _return = Return(File::open(OWN_NET).expect("our network namespace"));
        self.enter();
        work()
    }

    /// Like [`Self::run`], and `work` also sees this host's files, such as its `/run`.
    pub fn run_with_files<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        on_own_thread(|| {
            unshare(CloneFlags::CLONE_FS).expect("a root folder of our own");
            self.0.join().expect("the host's namespaces");
            work()
        })
    }

    /// Moves the calling thread to this host's network for good.
    pub fn enter(&self) {
        setns(&self.0.net, CloneFlags::CLONE_NEWNET).expect("the host's network namespace");
    }

    /// A command that runs on this host, in `/`.
    #[expect(unsafe_code, reason = "a child can only change namespaces before exec")]
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        let path = std::env::var("PATH").unwrap_or_default();
        command.env("PATH", format!("{path}:/usr/sbin:/sbin"));
        for proxy in ["http_proxy", "https_proxy", "all_proxy", "no_proxy"] {
            command.env_remove(proxy).env_remove(proxy.to_uppercase());
        }
        let namespaces = Arc::clone(&self.0);
        let prepare = move || {
            namespaces.join()?;
            Ok(set_pdeathsig(Signal::SIGKILL)?)
        };
        // SAFETY: the closure makes three system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(prepare) };
        command
    }

    /// Runs a shell script that must succeed, and returns what it printed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.try_sh(script).expect("a script to succeed")
    }

    pub fn try_sh(&self, script: &str) -> Result<String> {
        shell::read(self.command("sh").args(["-ec", script]))
    }

    /// Runs `ip` commands, one a line.
    #[track_caller]
    pub fn ip(&self, lines: &str) {
        self.sh(&format!("exec ip -batch - <<'END'\n{lines}\nEND"));
    }

    /// Loads nftables rules.
    #[track_caller]
    pub fn nft(&self, rules: &str) {
        self.sh(&format!("exec nft -f - <<'END'\n{rules}\nEND"));
    }

    /// Sets a `net.*` value.
    #[track_caller]
    pub fn sysctl(&self, name: &str, value: &str) {
        let path = format!("/proc/sys/{}", name.replace('.', "/"));
        let written = self.run(|| fs::write(&path, value));
        written.context(path).expect("a writable sysctl");
    }

    /// Starts a program in the background; dropping the result kills it.
    pub fn spawn(&self, program: impl AsRef<OsStr>, args: &[&str]) -> Process {
        let mut command = self.command(program);
        command.args(args);
        Process::spawn(command)
    }

    /// Opens a TCP connection whose reads and writes give up after [`patience`].
    pub fn connect(&self, to: impl Into<SocketAddr>) -> io::Result<TcpStream> {
        let stream = self.run(|| TcpStream::connect_timeout(&to.into(), patience()))?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(patience()))?;
        stream.set_write_timeout(Some(patience()))?;
        Ok(stream)
    }

    #[track_caller]
    pub fn listen(&self, on: impl Into<SocketAddr>) -> TcpListener {
        self.try_listen(on.into()).expect("a free TCP port")
    }

    pub(super) fn try_listen(&self, on: SocketAddr) -> io::Result<TcpListener> {
        let listener = self.run(|| TcpListener::bind(on))?;
        socket2::SockRef::from(&listener).listen(4096)?;
        Ok(listener)
    }

    /// Binds a UDP socket whose reads give up after [`patience`].
    #[track_caller]
    pub fn bind_udp(&self, on: impl Into<SocketAddr>) -> UdpSocket {
        let bound = self.run(|| UdpSocket::bind(on.into()));
        let socket = bound.expect("a free UDP port");
        let timeout = socket.set_read_timeout(Some(patience()));
        timeout.expect("a read timeout");
        setsockopt(&socket, sockopt::RcvBufForce, &(4 << 20)).expect("a large buffer");
        socket
    }

    /// An unconnected UDP socket that can reach `address`.
    #[track_caller]
    pub fn udp_for(&self, address: IpAddr) -> UdpSocket {
        match address {
            IpAddr::V4(_) => self.bind_udp((Ipv4Addr::UNSPECIFIED, 0)),
            IpAddr::V6(_) => self.bind_udp((Ipv6Addr::UNSPECIFIED, 0)),
        }
    }
}

impl Namespaces {
    /// Takes over the calling thread.
    fn create(etc: TempDir) -> Result<Self> {
        const NONE: Option<&str> = None;
        unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS).context("unshare")?;
        let private = MsFlags::MS_REC | MsFlags::MS_PRIVATE;
        mount(NONE, "/", NONE, private, NONE).context("making mounts private")?;
        for (kind, place) in [("sysfs", "/sys"), ("bpf", "/sys/fs/bpf"), ("tmpfs", "/run")] {
            mount(Some(kind), place, Some(kind), MsFlags::empty(), NONE).context(place)?;
        }
        for (name, text) in [
            ("hosts", "127.0.0.1 localhost\n::1 localhost\n".to_owned()),
            ("resolv.conf", format!("nameserver {}\n", RESOLVER.v4)),
        ] {
            let (ours, place) = (etc.path().join(name), Path::new("/etc").join(name));
            fs::write(&ours, text)?;
            if place.exists() {
                mount(Some(&ours), &place, NONE, MsFlags::MS_BIND, NONE).context(name)?;
            }
        }
        Ok(Self {
            net: File::open(OWN_NET)?,
            mounts: File::open("/proc/thread-self/ns/mnt")?,
            _etc: etc,
        })
    }

    fn join(&self) -> nix::Result<()> {
        setns(&self.net, CloneFlags::CLONE_NEWNET)?;
        setns(&self.mounts, CloneFlags::CLONE_NEWNS)
    }
}

fn on_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn descriptor_path(file: &File) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd())
}

const OWN_NET: &str = "/proc/thread-self/ns/net";
