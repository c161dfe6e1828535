//! OpenWrt's settings. `docs/uci.md` lists the options.

pub mod networks;
mod options;
mod router;
mod settings;
mod simple;
pub(super) mod syntax;
#[cfg(test)]
mod tests;
mod trial;

pub use options::option_of;
pub use settings::{Settings, Uci, UciMode};
pub use syntax::Section;
