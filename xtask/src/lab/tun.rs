//! A link with no Ethernet header, as a VPN has.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;

use super::Host;

/// Deletes both ends when dropped.
pub struct Tun([(Host, String); 2]);

impl Host {
    /// Joins two hosts with a tun device each, both named `name`.
    pub fn tun(&self, name: &str, other: &Host, mtu: u32) -> Tun {
        let [near, far] = [self, other].map(|host| {
            let device = host.run(|| open(name));
            host.ip(&format!("link set {name} mtu {mtu} up"));
            device
        });
        for (from, to) in [(&near, &far), (&far, &near)] {
            let [mut from, mut to] = [from, to].map(|it| it.try_clone().expect("a descriptor"));
            std::thread::spawn(move || {
                let mut packet = vec![0; 1 << 16];
                while let Ok(length) = from.read(&mut packet) {
                    let _ = to.write(&packet[..length]);
                }
            });
        }
        Tun([self, other].map(|host| (host.clone(), name.to_owned())))
    }
}

impl Drop for Tun {
    fn drop(&mut self) {
        for (host, name) in &self.0 {
            let _ = host.try_sh(&format!("ip link delete {name}"));
        }
    }
}

#[expect(unsafe_code, reason = "a tun device is made by an ioctl")]
fn open(name: &str) -> File {
    let device = File::options().read(true).write(true).open("/dev/net/tun");
    let device = device.expect("a kernel with tun devices");
    let mut request = [0_u8; size_of::<libc::ifreq>()];
    request[..name.len()].copy_from_slice(name.as_bytes());
    let flags = u16::try_from(libc::IFF_TUN | libc::IFF_NO_PI).expect("16 bits of flags");
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&flags.to_ne_bytes());
    // SAFETY: the kernel reads and writes one `ifreq`, which is the size of `request`.
    let result = unsafe { libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) };
    nix::errno::Errno::result(result).expect("a new tun device");
    device
}
