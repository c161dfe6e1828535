//! The rule set as the kernel holds it.

/// The most prefixes in one rule set.
pub const MAX_PREFIXES: usize = 1 << 20;

/// What becomes of a flow.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The kernel forwards it.
    Direct,
    /// The daemon gets it.
    Proxy,
    /// The client gets a TCP reset or an ICMP error.
    Reject,
    /// The client gets no answer.
    Drop,
}

impl Verdict {
    /// The inverse of `as u32`. The daemon decides whatever the kernel does not know.
    #[inline]
    pub const fn from_code(code: u32) -> Self {
        match code {
            0 => Self::Direct,
            2 => Self::Reject,
            3 => Self::Drop,
            _ => Self::Proxy,
        }
    }
}
