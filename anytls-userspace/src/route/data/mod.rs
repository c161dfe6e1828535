//! The files that rules refer to.

mod geo;
mod list;
mod protobuf;

pub use geo::GeoFile;
pub use list::{Tally, read_list};
