//! The gateway's kernel side: see `docs/datapath.md`. `cargo xtask build` compiles it.
//!
//! It must pass Linux 5.15's verifier without kernel BTF. Every function is inlined and nothing
//! is atomic, because the JITs of 32-bit routers leave any other program to the interpreter.

#![cfg(target_arch = "bpf")]
#![no_std]
#![expect(unsafe_code, reason = "BPF helpers and map values are raw pointers")]
#![expect(clippy::inline_always, reason = "32-bit JITs cannot compile calls")]
#![expect(
    clippy::needless_pass_by_value,
    reason = "aya fixes the programs' signatures"
)]

mod destinations;
mod devices;
mod firewall;
mod flows;
mod fragments;
mod from_daemon;
mod from_lan;
mod from_router;
mod handshakes;
mod leaving;
mod packet;
mod published;
mod reject;
mod rule_set;
mod rules;
mod skb;
mod state;
mod to_daemon;
mod to_lan;
mod to_router;

use anytls_common::datapath::slot;
use anytls_common::flow::TCP;
use aya_ebpf::bindings::sk_action::{SK_DROP, SK_PASS};
use aya_ebpf::macros::{classifier, sk_lookup};
use aya_ebpf::programs::{SkLookupContext, TcContext};

use crate::skb::{ETHERNET, RAW_IP};

const AF_INET6: u32 = 10;

#[classifier]
#[inline(always)]
fn anytls_in(ctx: TcContext) -> i32 {
    from_lan::handle::<ETHERNET>(&ctx)
}

#[classifier]
#[inline(always)]
fn anytls_in_ip(ctx: TcContext) -> i32 {
    from_lan::handle::<RAW_IP>(&ctx)
}

#[classifier]
fn anytls_out(ctx: TcContext) -> i32 {
    to_lan::observe::<ETHERNET>(&ctx);
    skb::NEXT
}

#[classifier]
fn anytls_out_ip(ctx: TcContext) -> i32 {
    to_lan::observe::<RAW_IP>(&ctx);
    skb::NEXT
}

#[classifier]
fn anytls_enter(ctx: TcContext) -> i32 {
    to_router::observe::<ETHERNET>(&ctx);
    skb::NEXT
}

#[classifier]
fn anytls_enter_ip(ctx: TcContext) -> i32 {
    to_router::observe::<RAW_IP>(&ctx);
    skb::NEXT
}

#[classifier]
#[inline(always)]
fn anytls_leave(ctx: TcContext) -> i32 {
    leaving::handle::<ETHERNET>(&ctx)
}

#[classifier]
#[inline(always)]
fn anytls_leave_ip(ctx: TcContext) -> i32 {
    leaving::handle::<RAW_IP>(&ctx)
}

#[classifier]
fn anytls_reply(ctx: TcContext) -> i32 {
    from_daemon::deliver(&ctx)
}

#[classifier]
fn anytls_port(ctx: TcContext) -> i32 {
    from_daemon::set_source_port(&ctx)
}

/// Hands whatever enters the private namespace to a listener, whatever its destination.
#[sk_lookup]
fn anytls_lookup(ctx: SkLookupContext) -> u32 {
    // SAFETY: the kernel passes a valid context.
    let (protocol, family) = unsafe { ((*ctx.lookup).protocol, (*ctx.lookup).family) };
    let mut slot = if protocol == TCP {
        slot::TCP
    } else {
        slot::UDP
    };
    if family == AF_INET6 {
        slot += slot::IPV6;
    }
    match state::SOCKETS.redirect_sk_lookup(&ctx, slot, 0) {
        Ok(()) => SK_PASS,
        Err(_) => SK_DROP,
    }
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// The verifier refuses a program that can reach this.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
