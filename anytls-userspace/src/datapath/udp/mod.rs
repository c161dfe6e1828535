//! Datagrams from and to the LAN, in batches and without allocating.

#![expect(unsafe_code, reason = "the safe wrappers of these calls allocate")]

mod control;
mod ingress;
mod replier;
mod unreachable;

pub use ingress::UdpIngress;
pub use replier::Replier;
pub(super) use replier::ReplySockets;

const UDP_SEGMENT: libc::c_int = 103;
const UDP_GRO: libc::c_int = 104;

/// Converts a small length to or from a C field, whose type differs between C libraries.
fn c_length<T: TryInto<U>, U: Default>(length: T) -> U {
    length.try_into().unwrap_or_default()
}
