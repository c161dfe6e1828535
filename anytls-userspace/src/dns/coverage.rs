//! Notices when the LAN's queries do not reach us, so that its flows have no names.

use crate::config::DnsService;
use crate::route::RuleSet;

/// Flows from the LAN that may pass before its first query. Clients that hold answers from before a
/// restart account for a few.
const FLOWS_WITHOUT_QUERY: u64 = 20;

/// Why names will be missed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Blindness {
    #[error(
        "`dns` is off, so domain rules apply only to web flows, direct ones pass through the \
         daemon, and sites that the resolver lies about open slowly or not at all"
    )]
    Off,
    #[error(
        "queries to the router's own address are not seen, so its clients miss domain rules, and \
         sites that its resolver lies about open slowly or not at all"
    )]
    RouterAnswers,
    #[error(
        "`dns` is on, but the LAN has opened many flows and sent us no query, so domain rules are \
         missed, and sites that its resolver lies about open slowly or not at all"
    )]
    NoQueries,
}

impl Blindness {
    /// What the config alone shows, for a gateway with a LAN.
    pub fn expected(service: Option<&DnsService>, rule_set: &RuleSet) -> Option<Self> {
        match service {
            None => rule_set.has_name_rules().then_some(Self::Off),
            Some(it) => {
                let is_asked = it.intercept_router || it.serves_router || it.listen.is_some();
                (!is_asked).then_some(Self::RouterAnswers)
            }
        }
    }

    pub fn remedy(self) -> &'static str {
        match self {
            Self::Off => "add `dns: {enable: true, enhanced-mode: fake-ip}`",
            Self::RouterAnswers => "set `dns.intercept-router: true` or `lan.router: true`",
            Self::NoQueries => {
                "set `dns.intercept-router: true`, or have the LAN's resolver forward to \
                 `dns.listen`; for clients with encrypted DNS, set `sniff-unknown: true`"
            }
        }
    }
}

/// Compares the LAN's flows with its queries, from the moment that DNS is turned on.
#[derive(Default)]
pub struct Arrivals {
    /// Queries and flows at that moment.
    start: Option<(u64, u64)>,
}

impl Arrivals {
    /// Whether many flows have passed and no query has come. `queries` is `None` while DNS is off.
    pub fn are_missing(&mut self, queries: Option<u64>, count_flows: impl Fn() -> u64) -> bool {
        let Some(queries) = queries else {
            self.start = None;
            return false;
        };
        let start = *self.start.get_or_insert_with(|| (queries, count_flows()));
        queries == start.0 && count_flows() >= start.1 + FLOWS_WITHOUT_QUERY
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_flows_since_dns_came_on_count_and_one_query_settles_it() {
        let mut arrivals = Arrivals::default();
        for (queries, flows, expected) in [
            (None, 0, false),
            (Some(0), 100, false),
            (Some(0), 119, false),
            (Some(0), 120, true),
            (Some(1), 900, false),
            (None, 1000, false),
            (Some(1), 2000, false),
            (Some(1), 2020, true),
        ] {
            assert_eq!(arrivals.are_missing(queries, || flows), expected, "{flows}");
        }
    }
}
