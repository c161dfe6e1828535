//! Waits, no longer than it must, for the bytes that name a TCP flow's destination.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::time::{Instant, timeout_at};

use crate::config::SniffKind;
use crate::sniff::{self, Miss};

/// For a client that should be speaking: long enough for a lost segment to come again.
const PATIENT: Duration = Duration::from_secs(1);
/// For a client that may be waiting for the server.
const BRIEF: Duration = Duration::from_millis(100);
const READ_BYTES: usize = 2048;

/// Adds what it reads to `first`.
pub async fn name(
    client: &mut (impl AsyncRead + Unpin),
    port: u16,
    first: &mut Vec<u8>,
) -> io::Result<Option<Arc<str>>> {
    let start = Instant::now();
    loop {
        match sniff::stream(first) {
            Err(Miss::Incomplete) => {}
            found => return Ok(found.ok()),
        }
        let Some(limit) = first.first().map_or(wait_on(port), |_| Some(PATIENT)) else {
            return Ok(None);
        };
        first.reserve(READ_BYTES);
        let read = timeout_at(start + limit, client.read_buf(first)).await;
        if read.unwrap_or(Ok(0))? == 0 {
            first.shrink_to_fit();
            return Ok(None);
        }
    }
}

/// Of first bytes that hold a name.
pub fn kind(first: &[u8]) -> SniffKind {
    if first.first().is_some_and(u8::is_ascii_alphabetic) {
        SniffKind::Http
    } else {
        SniffKind::Tls
    }
}

/// How long to wait for a first byte; `None` where the server speaks first.
fn wait_on(port: u16) -> Option<Duration> {
    match port {
        80 | 443 => Some(PATIENT),
        // FTP, SSH, Telnet, SMTP, POP3, NNTP, IMAP, rsync, MySQL, ManageSieve and VNC.
        21..=23 | 25 | 110 | 119 | 143 | 587 | 873 | 2222 | 2525 | 3306 | 4190 | 5900..=5909 => {
            None
        }
        _ => Some(BRIEF),
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;
    use tokio::time::sleep;

    use super::*;

    /// Sends each piece 60 ms after the last. Returns the name, and the milliseconds that it took.
    async fn run(port: u16, pieces: &'static [&str]) -> (Option<String>, u128) {
        let (mut ours, mut theirs) = tokio::io::duplex(256);
        let _client = tokio::spawn(async move {
            for piece in pieces {
                theirs.write_all(piece.as_bytes()).await.unwrap();
                sleep(Duration::from_millis(60)).await;
            }
            theirs
        });
        let (start, mut first) = (Instant::now(), Vec::new());
        let found = name(&mut ours, port, &mut first).await.unwrap();
        assert!(pieces.concat().as_bytes().starts_with(&first));
        (
            found.as_deref().map(String::from),
            start.elapsed().as_millis(),
        )
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_promising_start_is_waited_for() {
        for port in [22, 25, 3306] {
            assert_eq!(run(port, &[]).await, (None, 0));
        }
        assert_eq!(run(1883, &["\x10\x0c\0\x04MQTT"]).await, (None, 0));
        assert_eq!(run(443, &["SSH-2.0-"]).await, (None, 0));
        assert_eq!(run(7000, &[]).await, (None, 100));
        assert_eq!(run(7000, &["GET / HTTP/1.1\r\n"]).await, (None, 1000));
        let pieces = &["GE", "T / HTTP/1.1\r\nHost: a.exam", "ple\r\n"];
        assert_eq!(run(7000, pieces).await, (Some("a.example".into()), 120));
    }
}
