//! The fixed limits that follow from the budget.

pub const KIB: usize = 1024;
pub const MIB: usize = 1024 * KIB;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The whole budget, in bytes.
    pub budget: usize,
}

impl Limits {
    /// Bytes that wait in the daemon for slow peers. Past it, sessions move little at a time.
    pub fn waiting_bytes(self) -> usize {
        (self.budget / 32).min(8 * MIB)
    }

    /// Whether a very fast upload may have larger buffers, in the daemon and in the kernel.
    pub fn allows_fast_batches(self) -> bool {
        self.budget >= 256 * MIB
    }

    /// Bytes of datagrams that wait for their exits.
    pub fn datagram_bytes(self) -> usize {
        self.budget / 16
    }

    /// Bytes of the HTTP API's answers that clients have not taken.
    pub fn answer_bytes(self) -> usize {
        (self.budget / 8).min(16 * MIB)
    }

    /// Sessions to one node, whatever `max-sessions` allows.
    pub fn sessions(self) -> usize {
        self.budget / (64 * KIB)
    }

    /// Entries in each of the kernel's two flow tables, up to the size that they are declared with.
    pub fn flow_entries(self) -> usize {
        self.budget / (2 * KIB)
    }

    /// Connections that wait for a listener to accept them.
    pub fn backlog(self) -> i32 {
        i32::try_from(self.budget / (32 * KIB)).map_or(4096, |backlog| backlog.min(4096))
    }

    /// What to ask for as the buffer of a UDP socket that all devices share. The kernel doubles it.
    pub fn udp_buffer_bytes(self) -> usize {
        (self.budget / 64).min(2 * MIB)
    }

    /// Whether clients' sockets start with a small receive buffer. A client can fill it before its
    /// connection is even accepted.
    pub fn clients_start_small(self) -> bool {
        self.budget < 128 * MIB
    }
}
