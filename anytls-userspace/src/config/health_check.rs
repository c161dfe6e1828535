//! How the members of a group are checked.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::nodes::node::Secret;
use super::reader::{Error, Table, Value};
use super::source;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HealthCheck {
    /// Asked for through each node, besides the heartbeat.
    pub page: Option<Page>,
    pub interval: Duration,
    pub timeout: Duration,
    /// Pauses while the group carries no flows.
    pub lazy: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Page {
    pub url: Secret,
    /// Any status will do if there is none.
    pub expected: Vec<RangeInclusive<u16>>,
}

impl Default for HealthCheck {
    fn default() -> Self {
        Self {
            page: None,
            interval: Duration::from_mins(5),
            timeout: Duration::from_secs(5),
            lazy: true,
        }
    }
}

impl HealthCheck {
    /// `inherited` with the keys of `table` applied. `None` if neither asks for checks.
    pub(super) fn read(
        table: &mut Table<'_>,
        inherited: Option<&Self>,
    ) -> Result<Option<Self>, Error> {
        let url = table
            .get("url")
            .filter(|url| url.word().is_ok() || url.text().is_err());
        let url = url.map(source::url).transpose()?;
        let expected = table.read("expected-status", statuses)?.unwrap_or_default();
        let interval = table.read("interval", |value| value.seconds(0..=365 * 86_400))?;
        let interval = interval.filter(|interval| !interval.is_zero());
        let timeout = table.read("timeout", |value| value.number(0..=600_000))?;
        let timeout = timeout.filter(|ms| *ms > 0).map(Duration::from_millis);
        let lazy = table.read("lazy", Value::boolean)?;
        if inherited.is_none()
            && url.is_none()
            && interval.is_none()
            && timeout.is_none()
            && lazy.is_none()
        {
            return Ok(None);
        }
        let base = inherited.cloned().unwrap_or_default();
        Ok(Some(Self {
            page: url.map(|url| Page { url, expected }).or(base.page),
            interval: interval.unwrap_or(base.interval),
            timeout: timeout.unwrap_or(base.timeout),
            lazy: lazy.unwrap_or(base.lazy),
        }))
    }
}

impl Page {
    pub fn accepts(&self, status: u16) -> bool {
        self.expected.is_empty() || self.expected.iter().any(|range| range.contains(&status))
    }
}

fn statuses(value: Value<'_>) -> Result<Vec<RangeInclusive<u16>>, Error> {
    let parts = value.text()?.split(['/', ',']).map(str::trim);
    let range = |part: &str| {
        let (low, high) = part.split_once('-').unwrap_or((part, part));
        Some(low.trim().parse().ok()?..=high.trim().parse().ok()?)
    };
    let ranges: Option<_> = parts
        .filter(|part| !matches!(*part, "" | "*"))
        .map(range)
        .collect();
    ranges.ok_or_else(|| value.error("expected HTTP statuses, such as `204` or `200/300-399`"))
}
