//! A long path to the internet, for kernels with or without netem.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::time::Duration;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::{Host, Lab, WAN};

impl Lab {
    /// From now on, IPv4 between the router and far addresses takes `round_trip`.
    pub fn delay(&self, round_trip: Duration) {
        let [near, far] = [&self.router, &self.internet].map(open_tun);
        let wan = WAN.v4;
        self.router.ip(&format!(
            "link set {DEVICE} up\nroute add 203.0.113.0/24 dev {DEVICE} src {wan}"
        ));
        self.internet.ip(&format!(
            "link set {DEVICE} up\nroute add {wan}/32 dev {DEVICE}"
        ));
        for ends in [[&near, &far], [&far, &near]] {
            let [from, to] = ends.map(|end| end.try_clone().expect("a spare descriptor"));
            self.runtime.spawn(carry(from, to, round_trip / 2));
        }
    }
}

#[expect(unsafe_code, reason = "tokio has no safe way to poll a device")]
async fn carry(from: File, mut to: File, delay: Duration) -> io::Result<()> {
    let (line, mut in_flight) = mpsc::channel::<(Instant, Vec<u8>)>(PACKETS_IN_FLIGHT);
    tokio::spawn(async move {
        while let Some((due, packet)) = in_flight.recv().await {
            sleep_until(due).await;
            // A packet that the other end has no room for is lost, as on any network.
            let _ = to.write(&packet);
        }
    });
    // SAFETY: a `File` keeps its one descriptor open until it is dropped.
    let from = unsafe { AsyncFd::register(from) }?;
    let mut packet = [0; 2048];
    loop {
        let reading = from.async_io(Interest::READABLE, |mut tun| tun.read(&mut packet));
        let length = reading.await?;
        let _ = line.try_send((Instant::now() + delay, packet[..length].to_vec()));
    }
}

#[expect(unsafe_code, reason = "a tun device is made by an ioctl")]
fn open_tun(host: &Host) -> File {
    let mut options = File::options();
    options
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK);
    let tun = host.run(|| options.open("/dev/net/tun"));
    let tun = tun.expect("a kernel with tun devices");

    // A `struct ifreq`: the name, then the flags.
    let mut request = [0; size_of::<libc::ifreq>()];
    let flags = i16::try_from(libc::IFF_TUN | libc::IFF_NO_PI).expect("short flags");
    request[..DEVICE.len()].copy_from_slice(DEVICE.as_bytes());
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&flags.to_ne_bytes());
    // SAFETY: the kernel reads and writes one `ifreq`, which is the size of `request`.
    let result = unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) };
    nix::errno::Errno::result(result).expect("a new tun device");
    tun
}

const DEVICE: &str = "far0";
const PACKETS_IN_FLIGHT: usize = 16_384;
