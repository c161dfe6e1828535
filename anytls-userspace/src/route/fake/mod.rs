//! Fake addresses, each of which stands for a name that the node is to be given. See `docs/names.md`.

mod addresses;
mod derive;
mod stored;
mod table;
#[cfg(test)]
mod tests;

pub use addresses::FakeAddresses;
