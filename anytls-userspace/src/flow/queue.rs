//! Datagrams that wait for their exit, always whole or not at all.

use std::net::{IpAddr, Ipv6Addr};

use super::Datagram;
use super::buffer::Spill;
use crate::memory::{Budget, Held};
use crate::stats::Gauge;

/// Bytes that may wait for one flow, and when memory is short. One datagram always fits.
const MAX_QUEUED: usize = 256 * 1024;
const MIN_QUEUED: usize = 24 * 1024;
/// What an empty queue takes from a device that has used up its share: a packet of any usual link.
const LAST_RESORT: usize = 1500;
/// In front of each datagram: whether it has a peer, the peer's address and port, and its length.
const HEADER: usize = 1 + 16 + 2 + 2;

#[derive(Debug)]
pub struct DatagramQueue {
    bytes: Spill,
    budget: &'static Budget,
    device: IpAddr,
    charges: [Held; 2],
}

impl DatagramQueue {
    pub fn new(waiting: &Gauge, budget: &'static Budget, device: IpAddr) -> Self {
        Self {
            bytes: Spill::new(waiting),
            budget,
            device,
            charges: budget.hold_datagrams(device),
        }
    }

    /// Returns whether there was room.
    #[must_use]
    pub fn push(&mut self, Datagram { peer, data }: Datagram<'_>) -> bool {
        let Ok(length) = u16::try_from(data.len()) else {
            return false;
        };
        let limit = if self.bytes.over_budget() {
            MIN_QUEUED
        } else {
            MAX_QUEUED
        };
        let is_in_share = || self.budget.has_room_for_datagram(self.device, data.len());
        let has_room = if self.is_empty() {
            data.len() <= LAST_RESORT || is_in_share()
        } else {
            self.bytes.len() + data.len() <= limit && is_in_share()
        };
        if !has_room {
            return false;
        }
        let mut header = [0; HEADER];
        if let Some(peer) = peer {
            let ip = match peer.ip() {
                IpAddr::V4(ip) => ip.to_ipv6_mapped(),
                IpAddr::V6(ip) => ip,
            };
            header[0] = 1;
            header[1..17].copy_from_slice(&ip.octets());
            header[17..19].copy_from_slice(&peer.port().to_ne_bytes());
        }
        header[19..].copy_from_slice(&length.to_ne_bytes());
        self.bytes.push(&header);
        self.bytes.push(data);
        self.update_charges();
        true
    }

    /// The first packet is left out, or one device's many flows would use up every share.
    fn update_charges(&mut self) {
        for charge in &mut self.charges {
            charge.set(self.bytes.len().saturating_sub(HEADER + LAST_RESORT));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Gives datagrams to `take`, oldest first, while it returns that it wants more.
    pub fn take(&mut self, mut take: impl FnMut(Datagram<'_>) -> bool) {
        let mut rest = self.bytes.bytes();
        while let Some((&[has_peer, ip @ .., p0, p1, l0, l1], after)) =
            rest.split_first_chunk::<HEADER>()
        {
            let data;
            (data, rest) = after.split_at(u16::from_ne_bytes([l0, l1]).into());
            let (ip, port) = (Ipv6Addr::from(ip), u16::from_ne_bytes([p0, p1]));
            let peer = (has_peer == 1).then(|| (ip.to_canonical(), port).into());
            if !take(Datagram { peer, data }) {
                break;
            }
        }
        self.bytes.consume(self.bytes.len() - rest.len());
        self.update_charges();
    }

    /// Drops everything, and returns how many datagrams that was.
    pub fn discard(&mut self) -> usize {
        let mut count = 0;
        self.take(|_| {
            count += 1;
            true
        });
        count
    }

    pub fn trim(&mut self) {
        self.bytes.trim();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_thousand_stuck_flows_keep_to_their_devices_share() {
        let (waiting, budget) = (Gauge::default(), Budget::for_test(32, 12));
        let queue = |device: u8| DatagramQueue::new(&waiting, budget, [192, 0, 2, device].into());
        let data = &[0; 1200];
        let fill = |queue: &mut DatagramQueue| {
            let pushed = (0..100).filter(|_| queue.push(Datagram { peer: None, data }));
            pushed.count()
        };
        let mut stuck: Vec<_> = (0..2000).map(|_| queue(1)).collect();
        let taken: Vec<_> = stuck.iter_mut().map(fill).collect();
        assert_eq!((taken[0], taken[1999]), (100, 1));
        assert!(waiting.get() < 5 << 20, "{}", waiting.get());
        assert_eq!(fill(&mut queue(2)), 100);
        drop(stuck);
        assert_eq!(fill(&mut queue(1)), 100);
    }

    #[test]
    fn a_full_queue_refuses_whole_datagrams() {
        let mut queue = DatagramQueue::new(
            &Gauge::default(),
            Budget::for_test(32, 12),
            [192, 0, 2, 1].into(),
        );
        let data = &vec![0; 65_507];
        let pushed = (0..10).filter(|_| queue.push(Datagram { peer: None, data }));
        assert_eq!((pushed.count(), queue.discard()), (4, 4));
    }
}
