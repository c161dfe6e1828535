//! Datagrams into and out of a UDP stream, always whole or not at all.

use std::io::IoSlice;
use std::net::SocketAddr;

use tokio::io::ReadBuf;

use super::wire::uot::{self, BadAddressType, Parsed};
use crate::flow::buffer::Spill;
use crate::stats::Gauge;

/// Bytes that may wait for one stream, and when memory is short. One datagram always fits.
const MAX_QUEUED: usize = 256 * 1024;
const MIN_QUEUED: usize = 24 * 1024;
/// Datagrams from one source that are handed over together.
const MAX_RUN: usize = 64;

/// Encoded datagrams that wait for their session to read them.
#[derive(Debug)]
pub struct DatagramQueue {
    bytes: Spill,
    /// What is left of the datagram that the last read cut.
    cut: usize,
}

impl DatagramQueue {
    pub fn new(budget: &Gauge) -> Self {
        Self {
            bytes: Spill::new(budget),
            cut: 0,
        }
    }

    /// Returns whether there was room.
    #[must_use]
    pub fn push(&mut self, to: SocketAddr, data: &[u8]) -> bool {
        let Ok(length) = u16::try_from(data.len()) else {
            return false;
        };
        let limit = if self.bytes.over_budget() {
            MIN_QUEUED
        } else {
            MAX_QUEUED
        };
        if !self.is_empty() && self.bytes.len() + data.len() > limit {
            return false;
        }
        self.bytes.push(uot::Header::new(to, length).bytes());
        self.bytes.push(data);
        true
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    pub fn read(&mut self, into: &mut ReadBuf<'_>) {
        let waiting = self.bytes.bytes();
        let count = waiting.len().min(into.remaining());
        into.put_slice(&waiting[..count]);
        let mut boundary = if count == waiting.len() {
            count
        } else {
            self.cut
        };
        while boundary < count
            && let Ok(Parsed::Datagram { size, .. }) = uot::parse(&waiting[boundary..])
        {
            boundary += size;
        }
        self.cut = boundary.saturating_sub(count);
        self.bytes.consume(count);
    }

    /// Prepares for a new stream, which must not start inside a datagram. Returns whether one was
    /// dropped for that.
    pub fn restart(&mut self) -> bool {
        let cut = std::mem::take(&mut self.cut);
        self.bytes.consume(cut);
        cut > 0
    }

    /// Drops everything, and returns how many datagrams that was.
    pub fn discard(&mut self) -> usize {
        let count = usize::from(self.restart()) + uot::datagrams(self.bytes.bytes()).count();
        self.bytes.clear();
        count
    }

    pub fn trim(&mut self) {
        self.bytes.trim();
    }
}

/// Finds the datagrams in a stream's bytes, however those are cut.
#[derive(Debug)]
pub struct DatagramSink {
    unfinished: Spill,
}

impl DatagramSink {
    pub fn new(budget: &Gauge) -> Self {
        Self {
            unfinished: Spill::new(budget),
        }
    }

    /// Calls `deliver` with each run of datagrams from one source, which is `None` if the server
    /// gave a name for it.
    pub fn feed(
        &mut self,
        pieces: &[IoSlice<'_>],
        mut deliver: impl FnMut(Option<SocketAddr>, &[&[u8]]),
    ) -> Result<(), BadAddressType> {
        let mut run: [&[u8]; MAX_RUN] = [&[]; MAX_RUN];
        let (mut source, mut count) = (None, 0);
        for piece in pieces {
            let mut input: &[u8] = piece;
            while !input.is_empty() {
                let whole = match uot::parse(input) {
                    Ok(Parsed::Datagram { peer, data, size }) if self.unfinished.is_empty() => {
                        Some((peer, data, size))
                    }
                    _ => None,
                };
                if count == MAX_RUN || (count > 0 && whole.is_none_or(|(peer, ..)| peer != source))
                {
                    deliver(source, &run[..std::mem::take(&mut count)]);
                }
                if let Some((peer, data, size)) = whole {
                    (source, run[count], input) = (peer, data, &input[size..]);
                    count += 1;
                } else {
                    self.gather(&mut input, &mut deliver)?;
                }
            }
        }
        if count > 0 {
            deliver(source, &run[..count]);
        }
        Ok(())
    }

    /// Copies input until the unfinished datagram is whole, or the input is used up.
    fn gather(
        &mut self,
        input: &mut &[u8],
        deliver: &mut impl FnMut(Option<SocketAddr>, &[&[u8]]),
    ) -> Result<(), BadAddressType> {
        loop {
            match uot::parse(self.unfinished.bytes())? {
                Parsed::Datagram { peer, data, .. } => {
                    deliver(peer, &[data]);
                    self.unfinished.clear();
                    return Ok(());
                }
                Parsed::Needs(_) if input.is_empty() => return Ok(()),
                Parsed::Needs(more) => {
                    let (part, rest) = input.split_at(more.min(input.len()));
                    self.unfinished.push(part);
                    *input = rest;
                }
            }
        }
    }

    pub fn trim(&mut self) {
        self.unfinished.trim();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn peer(port: u16) -> SocketAddr {
        (std::net::Ipv4Addr::new(203, 0, 113, 1), port).into()
    }

    fn read(queue: &mut DatagramQueue, most: usize) -> Vec<u8> {
        let mut space = vec![0; most];
        let mut space = ReadBuf::new(&mut space);
        queue.read(&mut space);
        space.filled().to_vec()
    }

    #[test]
    fn datagrams_survive_any_cuts() {
        let mut rng = fastrand::Rng::with_seed(3);
        let budget = Gauge::default();
        for _ in 0..200 {
            let (mut queue, mut sink) = (DatagramQueue::new(&budget), DatagramSink::new(&budget));
            let sent: Vec<_> = (0..100)
                .map(|index| {
                    (
                        Some(peer(rng.u16(1..3))),
                        vec![index; rng.usize(..4) * rng.usize(..90)],
                    )
                })
                .collect();
            for (to, data) in &sent {
                assert!(queue.push(to.unwrap(), data));
            }
            let mut received = Vec::new();
            while !queue.is_empty() {
                let pieces = [1, 40, 900].map(|most| read(&mut queue, rng.usize(1..=most)));
                let pieces = pieces.each_ref().map(|piece| IoSlice::new(piece));
                sink.feed(&pieces, |from, run| {
                    received.extend(run.iter().map(|data| (from, data.to_vec())));
                })
                .unwrap();
            }
            assert_eq!(received, sent);
        }
        assert_eq!(budget.get(), 0);
    }

    #[test]
    fn a_new_stream_never_starts_inside_a_datagram() {
        for first_read in 1..40 {
            let mut queue = DatagramQueue::new(&Gauge::default());
            for fill in 0..4 {
                assert!(queue.push(peer(1), &[fill; 11]));
            }
            read(&mut queue, first_read);
            assert_eq!(queue.restart(), first_read != 20);
            let rest = read(&mut queue, 100);
            let fills: Vec<u8> = uot::datagrams(&rest).map(|(_, data)| data[0]).collect();
            assert_eq!(
                fills,
                if first_read <= 20 {
                    &[1, 2, 3][..]
                } else {
                    &[2, 3]
                }
            );
        }
    }

    #[test]
    fn a_full_queue_refuses_whole_datagrams() {
        let mut queue = DatagramQueue::new(&Gauge::default());
        let taken = (0..10)
            .filter(|_| queue.push(peer(1), &vec![0; 65_507]))
            .count();
        assert_eq!((taken, queue.discard()), (4, 4));
    }
}
