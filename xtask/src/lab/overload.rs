//! Loads that would take a gateway far past its memory budget. All come from [`CLIENT`].
//!
//! [`CLIENT`]: super::CLIENT

use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream, UdpSocket};
use std::thread::{scope, sleep, spawn};
use std::time::Duration;

use anyhow::Result;
use socket2::{Domain, Socket, Type};

use super::{Dual, Lab, ORIGIN, Service, echo_on, far, on_lan, patience};

const NEIGHBOUR: Dual = on_lan(3);
/// More than all buffers on the way can hold.
pub const ENDLESS: u64 = 1 << 30;

/// Another device on the LAN, which asks for little.
pub struct Neighbour<'a>(&'a Lab);

impl Neighbour<'_> {
    pub fn connect(&self, service: Service) -> io::Result<TcpStream> {
        let socket = (self.0.lan).run(|| Socket::new(Domain::IPV4, Type::STREAM, None))?;
        socket.bind(&SocketAddr::new(NEIGHBOUR.v4, 0).into())?;
        let origin = SocketAddr::new(ORIGIN.v4, service.port());
        socket.connect_timeout(&origin.into(), patience())?;
        socket.set_read_timeout(Some(patience()))?;
        Ok(socket.into())
    }

    /// Opens six flows, and has each echo something.
    pub fn load_page(&self) -> Result<()> {
        let flows = (0..6).map(|_| self.connect(Service::Echo));
        let mut flows = flows.collect::<io::Result<Vec<_>>>()?;
        flows.iter_mut().try_for_each(|flow| echo_on(flow, 20_000))
    }

    pub fn udp(&self) -> UdpSocket {
        self.0.lan.bind_udp((NEIGHBOUR.v4, 0))
    }
}

impl Lab {
    pub fn neighbour(&self) -> Neighbour<'_> {
        let address = NEIGHBOUR.v4;
        (self.lan).ip(&format!("address replace {address}/24 dev eth0"));
        Neighbour(self)
    }

    /// Keeps the origins and servers from buffering gigabytes for stalled downloads.
    pub fn limit_far_buffers(&self) {
        for buffer in ["net.ipv4.tcp_rmem", "net.ipv4.tcp_wmem"] {
            self.internet.sysctl(buffer, "4096 65536 65536");
        }
    }

    /// Asks for [`ENDLESS`] downloads with seed 0, and reads none. Those that are refused are left out.
    pub fn stall_downloads(&self, count: usize) -> Vec<TcpStream> {
        let start = |_| self.lan.start_download(ORIGIN.v4, 0, ENDLESS).ok();
        (0..count).filter_map(start).collect()
    }

    /// Tries to open `count` flows to the echo origin, and returns those that were served.
    pub fn flood_flows(&self, count: usize) -> Vec<TcpStream> {
        // The origins vary, so that the client does not run out of ports.
        let origins: Vec<_> = (10..50).cycle().take(count).map(|it| far(it).v4).collect();
        scope(|scope| {
            let open = |share: &[IpAddr]| -> Vec<TcpStream> {
                share
                    .iter()
                    .filter_map(|to| self.lan.echo(*to).ok())
                    .collect()
            };
            let shares = origins.chunks(count.div_ceil(16));
            let threads: Vec<_> = shares.map(|it| scope.spawn(move || open(it))).collect();
            let opened = threads.into_iter().map(|it| it.join().expect("no panic"));
            opened.flatten().collect()
        })
    }

    /// Sends `rounds` datagrams of 1,200 bytes from each of `count` sockets, 10,000 a second.
    pub fn flood_datagrams(&self, count: usize, rounds: usize) -> Vec<UdpSocket> {
        let sockets: Vec<_> = (0..count).map(|_| self.lan.udp_for(ORIGIN.v4)).collect();
        for batch in (0..rounds).flat_map(|_| sockets.chunks(50)) {
            for socket in batch {
                let sent = socket.send_to(&[0; 1200], (ORIGIN.v4, Service::Echo.port()));
                sent.expect("a way to the router");
            }
            sleep(Duration::from_millis(5));
        }
        sockets
    }

    /// A URL that answers once, with a list that it makes up as it sends it: `line(0)`, `line(1)`
    /// and so on, in no more than `bytes`.
    pub fn serve_list(&self, bytes: usize, line: fn(u32) -> String) -> String {
        let listener = self.internet.listen((ORIGIN.v4, 0));
        let address = listener.local_addr().expect("a bound listener");
        spawn(move || {
            let (stream, _) = listener.accept()?;
            drop(listener);
            let request = BufReader::new(&stream).lines().map_while(Result::ok);
            request.take_while(|line| !line.is_empty()).for_each(drop);
            let (mut answer, mut room) = (BufWriter::new(&stream), bytes);
            answer.write_all(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n")?;
            for line in (0..).map(line) {
                let Some(left) = room.checked_sub(line.len() + 1) else {
                    break;
                };
                room = left;
                writeln!(answer, "{line}")?;
            }
            answer.flush()
        });
        format!("http://{address}/list")
    }
}

/// Lines for [`Lab::serve_list`]: names of 12 bytes, names of 240, prefixes that do not merge, and
/// expressions that grow ten thousand times when they are compiled.
pub mod lines {
    use super::Ipv4Addr;

    pub fn short_name(index: u32) -> String {
        format!("n{index:06x}.test")
    }

    pub fn long_name(index: u32) -> String {
        format!(
            "{}n{index:06x}.test",
            format!("{}.", "x".repeat(56)).repeat(4)
        )
    }

    pub fn expression(index: u32) -> String {
        format!("DOMAIN-REGEX,(?:a{{80}}){{80}}{index}")
    }

    pub fn prefix(index: u32) -> String {
        format!("{}/32", Ipv4Addr::from(0x0b00_0000 + 2 * index))
    }
}
