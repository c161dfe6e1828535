//! Failures that the user can do something about.

use std::error::Error;
use std::io;

#[derive(Clone, Debug, thiserror::Error, serde::Serialize)]
#[error("{cause}; {remedy}")]
pub struct Problem {
    pub cause: String,
    pub remedy: String,
}

const PRIVILEGES: &str = "run as root, or with CAP_SYS_ADMIN, CAP_NET_ADMIN and CAP_NET_RAW";
/// Their bits in a capability set.
const CAPABILITIES: [(u32, &str); 3] = [
    (21, "CAP_SYS_ADMIN"),
    (12, "CAP_NET_ADMIN"),
    (13, "CAP_NET_RAW"),
];

impl Problem {
    pub(super) fn require_privileges() -> Result<(), Self> {
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let held = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
        // Where we cannot tell, the kernel will.
        let held = held.and_then(|set| u64::from_str_radix(set.trim(), 16).ok());
        let lacking = CAPABILITIES
            .iter()
            .filter(|(bit, _)| held.unwrap_or(!0) >> bit & 1 == 0);
        let lacking: Vec<_> = lacking.map(|(_, name)| *name).collect();
        if lacking.is_empty() {
            return Ok(());
        }
        Err(Self::new(
            format!("this process lacks {}", lacking.join(", ")),
            PRIVILEGES,
        ))
    }

    pub(super) fn new(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        let (cause, remedy) = (cause.into(), remedy.into());
        Self { cause, remedy }
    }

    /// The kernel refused to do `what`. Unless that was for want of privileges, `remedy` applies.
    pub(super) fn refused(what: &str, error: &(dyn Error + 'static), remedy: &str) -> Self {
        let root = std::iter::successors(Some(error), |&error| error.source()).last();
        let root = root.unwrap_or(error);
        let code = root.downcast_ref().and_then(io::Error::raw_os_error);
        let remedy = if code == Some(libc::EPERM) {
            PRIVILEGES
        } else {
            remedy
        };
        Self::new(format!("cannot {what}: {root}"), remedy)
    }
}
