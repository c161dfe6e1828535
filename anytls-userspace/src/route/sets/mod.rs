//! Large sets of names and addresses, in a few bytes an entry.

mod addresses;
mod names;
mod pattern;

pub use addresses::AddressSet;
pub use names::NameSet;
