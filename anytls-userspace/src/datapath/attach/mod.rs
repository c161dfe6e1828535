//! Puts programs on an interface's TC hooks, and finds them there again.
//!
//! By either method a program stays when the daemon dies, with no help from bpffs. That is what
//! upholds `on-failure: block`.

mod clsact;
mod hook;
mod tcx;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::netlink::Netlink;
use super::network::Link;
use super::programs::Program;

pub use clsact::lacks_egress;
pub use hook::Hook;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Method {
    Tcx,
    Clsact,
}

impl Method {
    pub fn detect() -> Self {
        let forced = std::env::var_os("ANYTLS_GATEWAY_ATTACH").is_some_and(|name| name == "clsact");
        if !forced && tcx::is_supported() {
            Self::Tcx
        } else {
            Self::Clsact
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Tcx => "tcx",
            Self::Clsact => "clsact",
        }
    }

    /// Puts `program` ahead of other software's, in place of an earlier one of ours. Returns
    /// whether it was not there yet.
    pub fn attach(
        self,
        netlink: &mut Netlink,
        link: &Link,
        hook: Hook,
        program: Program<'_>,
    ) -> Result<bool> {
        match self {
            Self::Tcx => tcx::attach(link, hook, program),
            Self::Clsact => clsact::attach(netlink, link, hook, program),
        }
        .with_context(|| format!("cannot attach {} through {}", program.name, self.name()))
    }

    /// Takes our programs off a link, and returns how many there were.
    pub fn detach(self, netlink: &mut Netlink, link: &Link) -> Result<usize> {
        match self {
            Self::Tcx => tcx::detach(link),
            Self::Clsact => clsact::detach(netlink, link),
        }
        .with_context(|| format!("cannot detach from {}", link.name))
    }

    /// The id of our ingress program on a link.
    pub fn attached(self, netlink: &mut Netlink, link: &Link) -> Option<u32> {
        match self {
            Self::Tcx => tcx::attached(link),
            Self::Clsact => clsact::attached(netlink, link),
        }
    }

    /// The methods that an earlier run may have used.
    pub fn all() -> impl Iterator<Item = Self> {
        tcx::is_supported()
            .then_some(Self::Tcx)
            .into_iter()
            .chain([Self::Clsact])
    }
}
