use std::time::Duration;

use tokio::time::Instant;

use crate::config::HealthCheck;
use crate::outbound::Check;
use crate::outbound::health::{Health, Tier};

const SECOND: Duration = Duration::from_secs(1);

struct Node {
    health: Health,
    now: Instant,
    checks: usize,
}

impl Node {
    fn new() -> Self {
        Self {
            health: Health::default(),
            now: Instant::now(),
            checks: 0,
        }
    }

    /// One second, with a check if one is due.
    fn tick(&mut self, works: bool, active: bool) {
        self.now += SECOND;
        if self
            .health
            .due(self.now, &HealthCheck::default(), active, 1)
            .is_some()
        {
            if works {
                self.health.answer(self.now, SECOND);
            } else {
                self.health.fail(self.now, String::new(), None);
            }
            self.health.record(
                self.now,
                Check {
                    time: 0,
                    latency_ms: None,
                },
            );
            self.checks += 1;
        }
    }

    fn seconds_until_trusted(&mut self) -> usize {
        let is_trusted = |_: &usize| {
            self.tick(true, true);
            self.health.standing(None).tier == Tier::Good
        };
        (1..1000).find(is_trusted).unwrap()
    }
}

#[test]
fn each_relapse_doubles_the_wait_until_a_long_calm() {
    let mut node = Node::new();
    let mut relapse = |calm| {
        (0..calm).for_each(|_| node.tick(true, true));
        node.health.fail(node.now, String::new(), None);
        node.seconds_until_trusted()
    };
    assert_eq!(
        [1, 1, 1, 1, 1, 1, 1, 900].map(&mut relapse),
        [6, 11, 21, 41, 81, 161, 161, 6]
    );
}

#[test]
fn a_dead_node_is_checked_ever_more_rarely_and_still_comes_back() {
    let mut node = Node::new();
    (0..3600).for_each(|_| node.tick(false, true));
    assert!((60..120).contains(&node.checks), "{}", node.checks);
    assert!(node.seconds_until_trusted() <= 65);
}

#[test]
fn an_idle_lazy_group_checks_once_and_a_busy_one_at_its_interval() {
    for (active, expected) in [(false, 1), (true, 12)] {
        let mut node = Node::new();
        (0..3600).for_each(|_| node.tick(true, active));
        assert_eq!(node.checks, expected);
    }
}
