//! A provider's list of nodes, in whichever format it comes. One bad entry never fails the list.

mod clash;
mod collector;
mod format;
mod links;
mod overrides;
mod preparation;
mod sing_box;
#[cfg(test)]
mod tests;

pub use collector::{Collector, NodeList};
pub use overrides::Overrides;
pub use preparation::Preparation;
