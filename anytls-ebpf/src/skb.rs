//! Safe access to a packet buffer.

use core::mem::MaybeUninit;

use aya_ebpf::bindings::{__sk_buff, TC_ACT_OK, TC_ACT_SHOT, TC_ACT_UNSPEC};
use aya_ebpf::helpers::{bpf_redirect, bpf_skb_load_bytes};
use aya_ebpf::programs::TcContext;

/// Leaves the packet to the next TC program, and then to the kernel.
pub const NEXT: i32 = TC_ACT_UNSPEC;
/// Leaves the packet to the kernel, past any other TC program.
pub const PASS: i32 = TC_ACT_OK;
pub const DROP: i32 = TC_ACT_SHOT;

/// Lengths of the link header.
pub const ETHERNET: u32 = 14;
pub const RAW_IP: u32 = 0;

/// Frame types, in network byte order.
pub const IPV4: u16 = 0x0800_u16.to_be();
pub const IPV6: u16 = 0x86dd_u16.to_be();

/// Reads a field of the buffer's metadata. Volatile, since the verifier refuses the narrowed and
/// computed accesses that the optimiser would make.
macro_rules! field {
    ($ctx:expr, $name:ident) => {
        // SAFETY: the kernel passes a valid context.
        unsafe { (&raw const (*$crate::skb::raw($ctx)).$name).read_volatile() }
    };
}
pub(crate) use field;

macro_rules! set_field {
    ($ctx:expr, $name:ident, $value:expr) => {{
        let value: u32 = $value;
        // SAFETY: the kernel passes a valid context, and the verifier knows what may be written.
        unsafe { (&raw mut (*$crate::skb::raw($ctx)).$name).write_volatile(value) }
    }};
}
pub(crate) use set_field;

#[inline(always)]
pub fn raw(ctx: &TcContext) -> *mut __sk_buff {
    ctx.skb.skb
}

#[inline(always)]
pub fn frame_type(ctx: &TcContext) -> u16 {
    (field!(ctx, protocol) & 0xffff) as u16
}

/// A tagged frame belongs to a VLAN device, which has programs of its own if it is a LAN.
#[inline(always)]
pub fn is_tagged(ctx: &TcContext) -> bool {
    field!(ctx, vlan_present) != 0 && field!(ctx, vlan_tci) & 0xfff != 0
}

/// How many packets on the wire this buffer stands for.
#[inline(always)]
pub fn segments(ctx: &TcContext) -> u64 {
    field!(ctx, gso_segs).max(1).into()
}

/// Integers and arrays of them.
pub trait Plain: Copy {}
impl Plain for u8 {}
impl Plain for u16 {}
impl Plain for u32 {}
impl<T: Plain, const N: usize> Plain for [T; N] {}

#[inline(always)]
#[expect(clippy::cast_possible_truncation, reason = "the stack holds 512 bytes")]
pub fn load<T: Plain>(ctx: &TcContext, offset: u32) -> Option<T> {
    let mut value = MaybeUninit::<T>::uninit();
    let size = size_of::<T>() as u32;
    // SAFETY: the helper fills all of `value` when it succeeds, and any bytes are a valid `T`.
    unsafe {
        let failed = bpf_skb_load_bytes(raw(ctx).cast(), offset, value.as_mut_ptr().cast(), size);
        (failed == 0).then(|| value.assume_init())
    }
}

#[inline(always)]
pub fn store<T: Plain>(ctx: &TcContext, offset: u32, value: &T) -> Option<()> {
    ctx.store(offset as usize, value, 0).ok()
}

/// Sends the packet out of an interface, or into it with `BPF_F_INGRESS`.
#[inline(always)]
#[expect(clippy::cast_possible_truncation, reason = "the result is a TC action")]
pub fn redirect(ifindex: u32, flags: u32) -> i32 {
    // SAFETY: the helper takes no pointer.
    unsafe { bpf_redirect(ifindex, flags.into()) as i32 }
}

/// Zeros on an interface with no link header.
#[inline(always)]
pub fn macs<const LINK: u32>(ctx: &TcContext) -> [u16; 6] {
    if LINK == ETHERNET {
        load(ctx, 0).unwrap_or_default()
    } else {
        [0; 6]
    }
}

/// The two MAC addresses of a frame that answers one with these.
#[inline(always)]
pub fn swapped(macs: &[u16; 6]) -> [u16; 6] {
    [macs[3], macs[4], macs[5], macs[0], macs[1], macs[2]]
}
