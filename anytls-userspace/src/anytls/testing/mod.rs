//! A pool, its server and its clients, all in memory, for tests on a paused clock.

mod client;
mod mirror;
mod pipe;
mod rig;
mod server;
mod wire;

pub use client::{Client, Opening};
pub use mirror::Mirror;
pub use rig::{HELLO, Rig, node, pass};
pub use server::{Connection, DIAL_TIME, Mood, Server, port};
