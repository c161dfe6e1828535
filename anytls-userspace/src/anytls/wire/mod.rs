//! The bytes of the protocol. Nothing here does I/O or reads a clock.

pub mod frame;
pub mod padding;
mod pairs;
pub mod settings;
pub mod uot;

#[cfg(any(test, fuzzing))]
pub mod checks;
#[cfg(test)]
mod tests;
