//! mihomo's keys for TCP keepalive, which apply to the connections of clients.

use std::time::Duration;

use super::reader::{Error, Table, Value};

/// The longest that Linux takes.
const MAX_SECONDS: i64 = 32_767;

/// What is `None` stays as the listener has it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct KeepAlive {
    pub is_disabled: bool,
    pub idle: Option<Duration>,
    pub interval: Option<Duration>,
}

impl KeepAlive {
    pub(super) fn read(top: &mut Table<'_>) -> Result<Self, Error> {
        Ok(Self {
            is_disabled: top.read("disable-keep-alive", Value::boolean)? == Some(true),
            idle: top.read("keep-alive-idle", seconds)?.flatten(),
            interval: top.read("keep-alive-interval", seconds)?.flatten(),
        })
    }
}

/// Zero and below ask for the default.
fn seconds(value: Value<'_>) -> Result<Option<Duration>, Error> {
    let seconds = value.number(i64::MIN..=i64::MAX)?.min(MAX_SECONDS);
    Ok((seconds > 0).then(|| Duration::from_secs(seconds.unsigned_abs())))
}
