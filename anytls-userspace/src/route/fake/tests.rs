use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::time::Duration;

use anytls_common::rules::MAX_FAKE_ADDRESSES;
use tokio::time::advance;

use super::FakeAddresses;
use super::table::{CROWDED_LIFETIME, LIFETIME};
use crate::route::Asker;

fn within(ranges: &[&str]) -> FakeAddresses {
    let fake = FakeAddresses::default();
    fake.set_ranges(ranges.iter().map(|it| it.parse().unwrap()).collect());
    fake
}

/// Each query comes from another address, as a device with IPv6 could arrange.
fn ask(fake: &FakeAddresses, device: u8, name: &str) -> Option<IpAddr> {
    let asker = Asker {
        address: fastrand::u128(..).to_be_bytes().into(),
        mac: Some([device; 6]),
        interface: None,
    };
    fake.address(name, false, Some(&asker))
}

/// Asks for new names until one is refused.
fn flood(fake: &FakeAddresses, device: u8, zone: &str) -> Vec<IpAddr> {
    (0..100_000)
        .map_while(|n| ask(fake, device, &format!("{n}.{zone}")))
        .collect()
}

#[test]
fn an_address_follows_from_the_name_alone() {
    let fake = within(&["198.18.0.0/16", "fc00::/18"]);
    let both = [false, true].map(|ipv6| fake.address("WWW.example.org.", ipv6, None).unwrap());
    assert_eq!(
        both.map(|it| it.to_string()),
        ["198.18.216.56", "fc00:30a3:cae:ff0f:2ca1:340e:cc08:d838"]
    );
    assert_eq!(fake.name(both[1]).as_deref(), Some("www.example.org"));
    assert!(fake.could_stand_for(both[0], "www.example.org"));
    assert!(!fake.could_stand_for(both[0], "example.org"));
    assert_eq!(fake.address("a b.example", false, None), None);
    assert_eq!(
        within(&["28.0.0.0/8"]).address("a.example", true, None),
        None
    );
}

#[tokio::test(start_paused = true)]
async fn a_flood_takes_only_its_own_share_and_its_own_idle_addresses() {
    let fake = within(&["198.18.0.0/16"]);
    let own = ask(&fake, 1, "own.example").unwrap();
    let common = ask(&fake, 2, "common.example").unwrap();
    assert_eq!(ask(&fake, 1, "common.example"), Some(common));
    let flooded = flood(&fake, 2, "flood.example");
    assert_eq!(flooded.len(), MAX_FAKE_ADDRESSES * 3 / 4 - 1);
    assert_eq!(flooded.iter().collect::<HashSet<_>>().len(), flooded.len());
    assert!(ask(&fake, 1, "new.example").is_some());

    advance(CROWDED_LIFETIME).await;
    assert!(fake.name(flooded[0]).is_some());
    assert!(flood(&fake, 2, "again.example").len() > MAX_FAKE_ADDRESSES / 2);
    let names = [own, common, flooded[0]].map(|it| fake.name(it).unwrap().to_string());
    assert_eq!(names, ["own.example", "common.example", "0.flood.example"]);
    assert_eq!(fake.counts().1, 2);
}

#[tokio::test(start_paused = true)]
async fn no_address_changes_its_name_within_an_hour_of_its_use() {
    let (fake, mut random) = (within(&["198.18.0.0/26"]), fastrand::Rng::with_seed(11));
    let (mut last, mut reused) = (HashMap::new(), 0);
    for minute in 0..3000 {
        advance(Duration::from_mins(1)).await;
        fake.expire();
        let name = format!("{}.example", random.u8(..));
        if let Some(address) = ask(&fake, random.u8(..3), &name)
            && let Some((earlier, then)) = last.insert(address, (name.clone(), minute))
            && earlier != name
        {
            assert!(minute - then >= 60, "{address}");
            reused += 1;
        }
    }
    assert!(reused > 100, "{reused}");
}

#[tokio::test(start_paused = true)]
async fn addresses_of_an_earlier_range_work_until_they_expire() {
    let fake = within(&["198.18.0.0/16"]);
    let [used, idle] = ["a.example", "b.example"].map(|name| ask(&fake, 1, name).unwrap());
    fake.set_ranges(Vec::new());
    assert_eq!(ask(&fake, 1, "a.example"), None);
    assert!(fake.contains(idle) && !fake.contains([198, 18, 0, 1].into()));
    advance(LIFETIME / 2).await;
    assert!(fake.name(used).is_some());
    advance(LIFETIME / 2).await;
    fake.expire();
    assert!(fake.contains(used) && !fake.contains(idle));
}

#[test]
fn a_file_that_is_cut_anywhere_gives_no_wrong_name() {
    let dir = tempfile::tempdir().unwrap();
    let (path, before) = (dir.path().join("fake"), within(&["198.18.0.0/16"]));
    before.restore(&path).unwrap();
    let names = ["a.example.org", "b.example.org"];
    let addresses = names.map(|name| {
        let address = ask(&before, 1, name).unwrap();
        before.save_new(&path).unwrap();
        address
    });
    let (whole, mut restored) = (std::fs::read(&path).unwrap(), Vec::new());
    for length in 0..=whole.len() {
        std::fs::write(&path, &whole[..length]).unwrap();
        let after = FakeAddresses::default();
        restored.push(after.restore(&path).ok().map(|()| after.counts().0));
        for (address, name) in addresses.into_iter().zip(names) {
            assert!(after.name(address).is_none_or(|found| &*found == name));
        }
    }
    restored.dedup();
    assert_eq!(restored, [None, Some(0), Some(1), Some(2)]);
}
