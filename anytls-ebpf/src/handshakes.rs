//! Limits the unfinished handshakes of each device, so that a SYN flood cannot fill the table of
//! TCP flows. The daemon answers a SYN at once, so an honest client has few.
//!
//! The counts are approximate: devices may share one, and CPUs may race for it.

use anytls_common::address::Address;
use anytls_common::flow::Hop;
use aya_ebpf::btf_maps::Array;
use aya_ebpf::macros::btf_map;

const MAX_PER_ADDRESS: u32 = 2048;
/// For a device that makes its addresses up.
const MAX_PER_MAC: u32 = 6144;
/// Counts start afresh after 64 ticks, as the daemon removes such flows at about that pace.
const PERIOD_BITS: u32 = 6;
const HASH_BITS: u32 = 9;

#[repr(C)]
struct Tally {
    period: u32,
    count: u32,
}

/// By address, and then by MAC address.
#[btf_map(name = "anytls_opening")]
static TALLIES: Array<Tally, { 2 << HASH_BITS }> = Array::new();

/// `None` if the device has too many.
#[inline(always)]
pub fn begin(client: &Address, hop: &Hop, now: u32) -> Option<()> {
    let (by_address, by_mac) = (of_address(client)?, of_mac(hop)?);
    let period = now >> PERIOD_BITS;
    if by_address.current(period) >= MAX_PER_ADDRESS || by_mac.current(period) >= MAX_PER_MAC {
        return None;
    }
    by_address.count += 1;
    by_mac.count += 1;
    Some(())
}

#[inline(always)]
pub fn end(client: &Address, hop: &Hop) {
    if let Some(tally) = of_address(client) {
        tally.count = tally.count.saturating_sub(1);
    }
    if let Some(tally) = of_mac(hop) {
        tally.count = tally.count.saturating_sub(1);
    }
}

impl Tally {
    #[inline(always)]
    fn current(&mut self, period: u32) -> u32 {
        if self.period != period {
            *self = Self { period, count: 0 };
        }
        self.count
    }
}

#[inline(always)]
fn of_address(client: &Address) -> Option<&'static mut Tally> {
    let [a, b, c, d] = client.words;
    tally(hash(u32::from_be(a ^ b ^ c ^ d)))
}

#[inline(always)]
fn of_mac(hop: &Hop) -> Option<&'static mut Tally> {
    let mac = u32::from(hop.macs[4]) << 16 | u32::from(hop.macs[5]);
    tally(1 << HASH_BITS | hash(mac ^ hop.ifindex))
}

#[inline(always)]
fn hash(value: u32) -> u32 {
    value.wrapping_mul(0x9e37_79b1) >> (32 - HASH_BITS)
}

#[inline(always)]
fn tally(index: u32) -> Option<&'static mut Tally> {
    // SAFETY: map values outlive the program's run, and a racing write only miscounts.
    TALLIES.get_ptr_mut(index).map(|it| unsafe { &mut *it })
}
