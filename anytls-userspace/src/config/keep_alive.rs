//! mihomo's keys for TCP keepalive, which apply to the connections of clients.

use std::time::Duration;

use super::reader::{Error, Table, Value};

/// The longest that Linux takes.
const LONGEST: Duration = Duration::from_secs(32_767);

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
    if value.text()?.trim().parse().is_ok_and(|it: i64| it <= 0) {
        return Ok(None);
    }
    let time = value.seconds(0..=u32::MAX.into())?;
    Ok(Some(time.min(LONGEST)).filter(|time| !time.is_zero()))
}
