//! Developer commands, one module each, and the test lab. None of this ships.

pub mod build;
pub mod lab;
pub mod package;
pub mod shell;
pub mod vm;
