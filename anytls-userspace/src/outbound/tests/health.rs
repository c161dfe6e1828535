use std::time::Duration;

use tokio::time::Instant;

use crate::config::HealthCheck;
use crate::outbound::Check;
use crate::outbound::health::{Health, Miss, Tier};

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

/// The seconds until a working node that misses once a second is down. Others answer from the
/// second `wan_back` on.
fn seconds_until_down(wan_back: u32, miss: impl Fn(Instant) -> Miss) -> Option<u32> {
    let mut node = Node::new();
    node.tick(true, true);
    (0..60).find(|second| {
        node.now += SECOND;
        let wan_seen = (*second >= wan_back).then_some(node.now);
        node.health.miss(
            node.now,
            String::new(),
            Miss {
                wan_seen,
                ..miss(node.now)
            },
        );
        node.health.standing(None).tier == Tier::Down
    })
}

#[test]
fn silence_counts_against_a_node_once_the_wan_is_known_to_be_up() {
    let down = [1, 8, 60].map(|wan_back| seconds_until_down(wan_back, |_| Miss::default()));
    assert_eq!(down, [Some(3), Some(10), Some(15)]);
}

#[test]
fn flows_that_get_through_clear_a_node_unless_its_dials_fail() {
    let down = [false, true].map(|was_dial| {
        seconds_until_down(1, |now| Miss {
            last_success: Some(now),
            was_dial,
            wan_seen: None,
        })
    });
    assert_eq!(down, [None, Some(3)]);
}

#[test]
fn a_miss_brings_a_check_and_its_answer_leaves_no_mark() {
    let mut node = Node::new();
    for _ in 0..40 {
        node.tick(true, true);
        assert!(node.health.miss(node.now, String::new(), Miss::default()));
        assert_eq!(node.health.standing(None).tier, Tier::Good);
    }
    assert_eq!(node.checks, 40);
}
