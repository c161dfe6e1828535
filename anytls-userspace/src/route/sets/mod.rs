//! Large sets of names and addresses, in a few bytes an entry.

mod addresses;
mod names;
mod pattern;

pub use addresses::{AddressSet, MAX_PREFIXES};
pub use names::{MAX_KEYWORDS, MAX_NAMES, MAX_PATTERNS, NameSet};
