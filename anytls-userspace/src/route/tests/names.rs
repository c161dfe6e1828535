use std::net::IpAddr;
use std::time::Duration;

use anytls_common::rules::MAX_NAMED_ADDRESSES;

use super::*;
use crate::route::learned::MARGIN;

const TTL: Duration = Duration::from_mins(1);

#[tokio::test(start_paused = true)]
async fn the_latest_name_stands_for_an_address_until_well_past_its_ttl() {
    let router = Router::new(rule_set(&[]));
    let address = IpAddr::from([203, 0, 113, 1]);
    router.learn("A.example.", &[address], 2 * TTL, None);
    router.learn("b.example", &[address], TTL, None);
    router.learn("a.example", &[address], Duration::ZERO, None);
    router.install(&rule_set(&["MATCH,b"])).unwrap();

    tokio::time::advance(MARGIN + TTL).await;
    router.expire();
    assert_eq!(router.name_of(address).as_deref(), Some("a.example"));
    tokio::time::advance(TTL).await;
    router.expire();
    assert_eq!(router.name_of(address), None);
}

#[test]
fn a_flood_of_long_names_levels_off() {
    let router = Router::new(rule_set(&[]));
    let name = "x".repeat(250);
    let host = |n: u32| IpAddr::from((0xc612_0000 + n).to_be_bytes());
    (0..20_000).for_each(|n| router.learn(&name, &[host(n)], TTL, None));
    let kept = router.names.lock().learned.iter().count();
    assert!((5000..MAX_NAMED_ADDRESSES / 2).contains(&kept));
    assert!(router.name_of(host(0)).is_none() && router.name_of(host(19_999)).is_some());
}

#[tokio::test(start_paused = true)]
async fn names_come_back_from_a_file_with_the_time_that_they_had_left() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("names");
    let [before, after] = [(); 2].map(|()| Router::new(rule_set(&[])));
    let address = "2001:db8::1".parse().unwrap();
    before.learn("a.example", &[address], TTL, None);
    tokio::time::advance(MARGIN).await;
    before.save_names(&path).unwrap();

    after.restore_names(&path).unwrap();
    assert_eq!(after.name_of(address).as_deref(), Some("a.example"));
    tokio::time::advance(TTL).await;
    after.expire();
    assert_eq!(after.name_of(address), None);

    fs::write(&path, "{\"version\": 1").unwrap();
    assert!(after.restore_names(&path).is_err());
}

#[test]
fn one_device_cannot_flush_the_names_of_another() {
    let router = Router::new(rule_set(&[]));
    let host = |n: u32| IpAddr::from((0xc612_0000 + n).to_be_bytes());
    let learn = |device: u8, n: u32, ttl| {
        let asker = Asker {
            address: host(n),
            mac: Some([device; 6]),
            interface: None,
        };
        router.learn(&format!("{n}.example"), &[host(n)], ttl, Some(&asker));
    };
    (0..100).for_each(|n| learn(1, n, TTL));
    (50..20_000).for_each(|n| learn(2, n, 100 * TTL));
    assert!((0..100).all(|n| router.name_of(host(n)).is_some()));
    assert!(router.name_of(host(100)).is_none() && router.name_of(host(19_999)).is_some());
}
