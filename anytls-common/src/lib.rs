//! Map keys and values, defined once for the eBPF programs and the daemon.
//!
//! Names and fields that bpftool shows are a stable interface: fields are only ever appended.

#![no_std]

/// Lets the daemon store these types in maps.
macro_rules! map_types {
    ($($name:ty),+) => {$(
        #[cfg(feature = "user")]
        #[expect(unsafe_code, reason = "maps hold plain bytes")]
        // SAFETY: each is `repr(C)`, made of integers, and has no implicit padding.
        unsafe impl aya::Pod for $name {}
    )+};
}

pub mod address;
pub mod datapath;
pub mod flow;
pub mod rules;
pub mod stats;
