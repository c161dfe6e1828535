//! The first datagrams of QUIC flows, held until their hello has shown its name.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::net::Address;
use crate::sniff::{Miss, Quic};

/// A client sends a hello's datagrams back to back; this leaves time for a lost one to come again.
const WAIT: Duration = Duration::from_millis(400);
const MAX_FLOWS: usize = 64;
const MAX_DATAGRAMS: usize = 16;
const MAX_BYTES: usize = 32 * 1024;

/// A client, and a destination as the client knows it.
pub type Pair = (SocketAddr, Address);

/// Oldest first.
#[derive(Default)]
pub struct Held(Vec<Opening>);

pub struct Opening {
    pub pair: Pair,
    pub name: Option<Arc<str>>,
    pub datagrams: Vec<Box<[u8]>>,
    sniffer: Quic,
    due: Instant,
}

impl Held {
    pub fn holds(&self, pair: &Pair) -> bool {
        self.0.iter().any(|opening| opening.pair == *pair)
    }

    /// Takes a datagram, and returns a flow that is to wait no longer.
    pub fn push(&mut self, now: Instant, pair: Pair, data: &[u8]) -> Option<Opening> {
        let place = self.0.iter().position(|opening| opening.pair == pair);
        let place = place.unwrap_or_else(|| {
            self.0.push(Opening {
                pair,
                name: None,
                datagrams: Vec::new(),
                sniffer: Quic::default(),
                due: now + WAIT,
            });
            self.0.len() - 1
        });
        let opening = &mut self.0[place];
        opening.datagrams.push(data.into());
        let bytes: usize = opening.datagrams.iter().map(|it| it.len()).sum();
        match opening.sniffer.feed(data) {
            Err(Miss::Incomplete)
                if opening.datagrams.len() < MAX_DATAGRAMS && bytes < MAX_BYTES =>
            {
                (self.0.len() > MAX_FLOWS).then(|| self.0.remove(0))
            }
            found => {
                opening.name = found.ok();
                Some(self.0.remove(place))
            }
        }
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.0.first().map(|opening| opening.due)
    }

    pub fn pop_due(&mut self, now: Instant) -> Option<Opening> {
        (self.next_due()? <= now).then(|| self.0.remove(0))
    }
}
