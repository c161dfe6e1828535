//! Map keys and values, defined once for the eBPF programs and the daemon.
//!
//! Names and fields that bpftool shows are a stable interface: fields are only ever appended.

#![no_std]

pub mod stats;
