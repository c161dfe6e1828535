//! Reads YAML into values that know their place, and says what is wrong with them. It knows nothing
//! of what the keys mean.

mod document;
mod error;
mod file;
mod nesting;
mod table;
mod warnings;
mod words;
mod yaml;

pub use document::{Document, Value};
pub use error::Error;
pub use file::{read_file, read_text};
pub use table::Table;
pub use warnings::{Rank, Warning, Warnings};
pub use words::{closest, quote};
pub use yaml::{MAX_BYTES, PARSING_FACTOR};
