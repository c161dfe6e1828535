//! The rules in the form that the kernel can walk: matchers become a diagram, and that an array.

pub mod compile;
mod diagram;
mod generation;
mod layout;
mod named;

pub use generation::Generation;
pub use named::Named;
