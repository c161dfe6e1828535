//! Developer commands, one module each, and the test lab. None of this ships.

pub mod bench;
pub mod build;
pub mod dashboard;
pub mod demo;
pub mod fuzz;
pub mod hellos;
pub mod lab;
pub mod package;
mod publish;
pub mod shell;
pub mod soak;
mod subject;
pub mod test;
pub mod vm;
