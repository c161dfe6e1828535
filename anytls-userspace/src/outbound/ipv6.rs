//! Whether a node can reach IPv6 addresses, as the ends of its flows show.

use std::time::Duration;

use tokio::time::Instant;

use crate::flow::Error;

/// One failure may be the site's.
const FAILURES_NEEDED: u8 = 2;
/// How long a flow that worked outweighs those that fail, and how long a first finding lasts.
const MEMORY: Duration = Duration::from_mins(10);
const LONGEST_FINDING: Duration = Duration::from_hours(6);

#[derive(Default)]
pub struct Ipv6Record {
    last_success: Option<Instant>,
    /// Since the last success.
    failures: u8,
    /// Whether any other flow has worked since the first of those failures, if any has ended.
    others_work: Option<bool>,
    /// When IPv6 was last found missing, and for how long that holds.
    finding: Option<(Instant, Duration)>,
}

impl Ipv6Record {
    pub fn is_missing(&self) -> bool {
        (self.finding).is_some_and(|(since, lasts)| since.elapsed() < lasts)
    }

    /// Takes the end of a TCP flow, which went to an IPv6 address or elsewhere. Returns whether
    /// IPv6 has just been found missing.
    pub fn note(&mut self, to_ipv6: bool, error: Option<&Error>) -> bool {
        let has_reached = match error {
            None => true,
            Some(error @ Error::Refused(_)) => !error.is_unreached(),
            Some(_) => return false,
        };
        if !to_ipv6 {
            if self.failures > 0 {
                self.others_work = Some(has_reached || self.others_work == Some(true));
            }
            return false;
        }
        if has_reached {
            *self = Self {
                last_success: Some(Instant::now()),
                ..Self::default()
            };
            return false;
        }
        if self.is_missing() || self.last_success.is_some_and(|at| at.elapsed() < MEMORY) {
            return false;
        }
        self.failures = self.failures.saturating_add(1);
        if self.failures < FAILURES_NEEDED || self.others_work == Some(false) {
            return false;
        }
        let lasts = self.finding.map_or(MEMORY, |(_, before)| 2 * before);
        self.finding = Some((Instant::now(), lasts.min(LONGEST_FINDING)));
        true
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    fn fail(record: &mut Ipv6Record, to_ipv6: bool) -> bool {
        let error = Error::Refused("network is unreachable".into());
        record.note(to_ipv6, Some(&error))
    }

    #[tokio::test(start_paused = true)]
    async fn a_finding_ends_and_one_failure_renews_it_for_longer() {
        let mut record = Ipv6Record::default();
        assert!(!fail(&mut record, true));
        for minutes in [10, 20, 40, 80, 160, 320, 360, 360] {
            assert!(fail(&mut record, true) && !fail(&mut record, true));
            advance(Duration::from_mins(minutes - 1)).await;
            assert!(record.is_missing());
            advance(Duration::from_mins(1)).await;
            assert!(!record.is_missing());
        }
    }

    #[tokio::test(start_paused = true)]
    async fn dead_sites_and_a_node_that_reaches_nothing_prove_nothing() {
        let mut record = Ipv6Record::default();
        let refused = Error::Refused("connect: Connection refused".into());
        for error in [Some(&refused), None] {
            record.note(true, error);
            assert!((0..5).all(|_| !fail(&mut record, true)));
            advance(MEMORY).await;
        }
        assert!((0..5).all(|_| !record.note(true, Some(&Error::Silent))));
        assert!((0..5).all(|_| !fail(&mut record, true) && !fail(&mut record, false)));
        record.note(false, None);
        assert!(fail(&mut record, true));
    }
}
