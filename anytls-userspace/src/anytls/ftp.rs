//! Recognises FTP's data connections.
//!
//! An FTP upload ends when its client closes, and no reply follows. Without this, that close would
//! look like a half-close, and the target would hear of it only when the wait for a reply is over.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

use tokio::time::Instant;

/// Clients connect as soon as they are told the port.
const VALID_FOR: Duration = Duration::from_secs(30);
const MAX_PORTS: usize = 64;

/// The ports that FTP servers have just told devices to connect to.
#[derive(Default)]
pub struct DataPorts(VecDeque<(Instant, Option<IpAddr>, u16)>);

impl DataPorts {
    pub fn add(&mut self, now: Instant, device: Option<IpAddr>, port: u16) {
        if self.0.len() == MAX_PORTS {
            self.0.pop_front();
        }
        self.0.push_back((now, device, port));
    }

    pub fn contains(&self, now: Instant, device: Option<IpAddr>, port: u16) -> bool {
        let recent = self.0.iter().rev();
        recent
            .take_while(|(at, ..)| now - *at < VALID_FOR)
            .any(|&(_, told, announced)| (told, announced) == (device, port))
    }
}

/// Whether a target's first bytes could be an FTP server's greeting.
pub fn is_greeting(bytes: &[u8]) -> bool {
    bytes.starts_with(b"220")
}

/// The port in a reply to `PASV` or `EPSV`, if `replies` holds one.
pub fn data_port(replies: &[u8]) -> Option<u16> {
    replies.split(|byte| *byte == b'\n').find_map(|line| {
        let (code, text) = line.split_at_checked(4)?;
        let mut numbers = text
            .rsplit(|byte| !byte.is_ascii_digit())
            .filter_map(|digits| str::from_utf8(digits).ok()?.parse::<u16>().ok());
        match code {
            b"227 " => {
                let (low, high) = (numbers.next()?, numbers.next()?);
                high.checked_mul(256)?.checked_add(low)
            }
            b"229 " => numbers.next(),
            _ => None,
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_port_is_read_from_either_reply() {
        for (reply, port) in [
            (
                "227 Entering Passive Mode (203,0,113,1,195,80).\r\n",
                Some(50_000),
            ),
            ("200 Ok\r\n227 =10,0,0,1,4,1\r\n", Some(1025)),
            (
                "229 Entering Extended Passive Mode (|||6446|)\r\n",
                Some(6446),
            ),
            ("227 (1,2,3,4,999,1)\r\n", None),
            ("226 Sent 20000 bytes\r\n", None),
            ("229 ", None),
        ] {
            assert_eq!(data_port(reply.as_bytes()), port, "{reply}");
        }
    }

    #[test]
    fn any_bytes_are_safe_and_every_port_survives() {
        let mut rng = fastrand::Rng::with_seed(21);
        for _ in 0..2000 {
            let noise = (0..rng.usize(..40)).map(|_| rng.choice(*b"0279,|( \n\xff").unwrap());
            let mut replies: Vec<u8> = b"227 ".iter().copied().chain(noise).collect();
            let (found, port) = (data_port(&replies), rng.u16(..));
            replies.extend(format!("\n227 (1,2,3,4,{},{})", port / 256, port % 256).bytes());
            assert_eq!(data_port(&replies), found.or(Some(port)));
        }
    }
}
