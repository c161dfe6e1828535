//! `on-failure`.

use super::reader::{Error, Value};

/// What happens to LAN traffic while the daemon is not running.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OnFailure {
    #[default]
    Direct,
    Block,
}

pub(super) fn read(value: Value<'_>) -> Result<OnFailure, Error> {
    value.choice(&[("direct", OnFailure::Direct), ("block", OnFailure::Block)])
}
