//! Takes flows from clients, and gives each to the exit that the rules name.

mod acceptor;
mod arrival;
mod choice;
mod client;
mod dns;
mod lan;
mod mixed;
mod retry;
mod sniffing;
mod state;
#[cfg(test)]
mod steady_state;
mod tcp;
mod udp;

pub use crate::net::{Admission, Permit};
pub use dns::DnsListener;
pub use mixed::MixedPorts;
#[cfg(any(test, fuzzing))]
pub use mixed::checks;
pub use state::Inbound;
