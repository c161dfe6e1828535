//! The Clash API, in the shapes that mihomo gives it.

pub mod configs;
pub mod connections;
pub mod live;
pub mod proxies;
pub mod rules;

use std::time::{Duration, SystemTime};

/// Kept within the years that RFC 3339 can spell, whatever the router's clock says.
fn timestamp(time: SystemTime) -> String {
    const YEAR_9999: Duration = Duration::from_hours(70_380_000);
    let since_epoch = time
        .duration_since(SystemTime::UNIX_EPOCH)
        .unwrap_or_default();
    humantime::format_rfc3339_millis(SystemTime::UNIX_EPOCH + since_epoch.min(YEAR_9999))
        .to_string()
}

fn unix_timestamp(seconds: u64) -> String {
    let time = SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds));
    timestamp(time.unwrap_or(SystemTime::UNIX_EPOCH))
}
