//! The formats of the files that rules refer to.

mod binary;
#[cfg(any(test, fuzzing))]
pub mod checks;
pub mod dat;
pub mod extract;
pub mod mmdb;
pub mod mrs;
mod protobuf;
mod sing_box;
pub mod srs;
mod tally;
#[cfg(test)]
pub mod tests;
pub mod text;
mod trie;

pub use binary::explain;
pub use tally::Tally;
