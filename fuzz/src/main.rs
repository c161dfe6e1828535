//! Feeds the parser that `FUZZ_TARGET` names; `cargo xtask fuzz` runs it under libFuzzer.
//!
//! The parsers are compiled in from the daemon's source, which keeps them out of its public API and
//! the rest of the daemon out of this build.

#![cfg_attr(feature = "engine", no_main)]
#![expect(dead_code, reason = "only the parsing half of each module is used")]

#[path = "../../anytls-userspace/src/dns"]
mod dns {
    pub mod checks;
    #[expect(unused_imports, reason = "the rest of the resolver is left out")]
    mod message;
}
#[path = "../../anytls-userspace/src/net"]
mod net {
    mod address;
    pub use address::Address;
}
#[path = "../../anytls-userspace/src/sniff/mod.rs"]
mod sniff;
#[path = "../../anytls-userspace/src/anytls/wire/mod.rs"]
mod wire;

use std::sync::LazyLock;

static TARGET: LazyLock<fn(&[u8])> =
    LazyLock::new(|| match std::env::var("FUZZ_TARGET").as_deref() {
        Ok("frames") => wire::checks::frames,
        Ok("padding") => wire::checks::padding,
        Ok("datagrams") => wire::checks::datagrams,
        Ok("sniff-stream") => sniff::checks::stream,
        Ok("sniff-quic") => sniff::checks::quic,
        Ok("dns") => dns::checks::message,
        other => panic!("FUZZ_TARGET names no parser: {other:?}"),
    });

#[cfg(feature = "engine")]
libfuzzer_sys::fuzz_target!(|input: &[u8]| TARGET(input));

/// Without the engine, replays the given files, such as a crash that it has saved.
#[cfg(not(feature = "engine"))]
fn main() -> std::io::Result<()> {
    std::env::args_os()
        .skip(1)
        .try_for_each(|path| std::fs::read(path).map(|input| TARGET(&input)))
}
