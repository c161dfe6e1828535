//! The ways in which a test can bend the server.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Reality;
use crate::lab::{Dual, PASSWORD};

/// The scheme that every client starts with.
pub const DEFAULT_PADDING: &str = "stop=8\n0=30-30\n1=100-400\n\
    2=400-500,c,500-1000,c,500-1000,c,500-1000,c,500-1000\n3=9-9,500-1000\n\
    4=500-1000\n5=500-1000\n6=500-1000\n7=500-1000";

#[derive(Clone, Debug)]
pub struct Behaviour {
    /// Version 1 sends no ServerSettings, SYNACK or heartbeat echo.
    pub version: u8,
    pub password: String,
    pub reality: Option<Reality>,
    /// Pushed to clients that announce another.
    pub padding: String,
    /// What new connections meet, in rotation.
    pub greetings: Vec<Greeting>,
    /// Connections past this many are closed at once.
    pub max_sessions: usize,
    /// `client` values to turn away.
    pub refused_clients: BTreeMap<String, Refusal>,
    /// How long a dial to each of these ports takes. Its session stalls on early data meanwhile.
    pub slow_ports: BTreeMap<u16, Duration>,
    /// Ends every stream but a session's first at once, unserved.
    pub break_reuse: bool,
    /// Answers each SYN with stray frames for the session's closed streams first.
    pub late_frames: bool,
    /// A longer datagram from the client ends its stream.
    pub udp_limit: usize,
    /// Ends a UDP stream that has been quiet for this long.
    pub udp_idle: Duration,
    /// What names resolve to. Any other stands for `ORIGIN`.
    pub hosts: BTreeMap<String, Dual>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Greeting {
    Serve,
    /// Accepts the connection and never answers the ClientHello.
    StallHandshake,
    CloseAfterAuth,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    Alert(String),
    Close,
}

impl Default for Behaviour {
    fn default() -> Self {
        Self {
            version: 2,
            password: PASSWORD.to_owned(),
            reality: None,
            padding: DEFAULT_PADDING.to_owned(),
            greetings: vec![Greeting::Serve],
            max_sessions: usize::MAX,
            refused_clients: BTreeMap::new(),
            slow_ports: BTreeMap::new(),
            break_reuse: false,
            late_frames: false,
            udp_limit: 65_535,
            udp_idle: Duration::from_hours(1),
            hosts: BTreeMap::new(),
        }
    }
}
