use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::advance;

use super::{Flows, Listed};
use crate::config::Network;
use crate::flow::{Error, InboundKind, Metadata};
use crate::net::Address;

fn flows() -> Arc<Flows> {
    Arc::new(Flows::new(Arc::default()))
}

/// A flow from 10.0.0.0 plus `device`. With no name, each port stands for another peer.
fn open(flows: &Arc<Flows>, device: u32, name: Option<&str>, port: u16) -> Listed {
    let source = ((0x0a00_0000 + device).to_be_bytes(), 50_000).into();
    let to = Address::Ip(([203, 0, 113, 1], port).into());
    let mut metadata = Metadata::new(InboundKind::Lan, Network::Tcp, source, &to);
    metadata.name = name.map(Into::into);
    flows.open(metadata, None, "node".into())
}

fn fail(flows: &Arc<Flows>, device: u32, name: &str) {
    open(flows, device, Some(name), 443).fail(&Error::Timeout);
}

fn has(flows: &Flows, name: &str) -> bool {
    (flows.failed().iter()).any(|it| it.record.name() == Some(name))
}

#[test]
fn a_flow_has_failed_if_we_cut_it_or_it_asked_and_got_nothing() {
    let gone = Error::Client(ErrorKind::ConnectionReset);
    for (up, down, error, expected) in [
        (0, 0, None, None),
        (9, 9, None, None),
        (9, 0, None, Some("no_reply")),
        (0, 0, Some(&gone), None),
        (9, 9, Some(&gone), None),
        (9, 0, Some(&gone), Some("no_reply")),
        (9, 0, Some(&Error::Timeout), Some("timeout")),
        (9, 9, Some(&Error::Closed), Some("closed")),
    ] {
        let flows = flows();
        let flow = open(&flows, 1, None, 443);
        flow.record().bytes_up.add(up);
        flow.record().bytes_down.add(down);
        error.inspect(|error| flow.fail(error));
        drop(flow);
        let failed = flows.failed();
        let found: Vec<_> = failed.iter().map(|it| (it.cause(), it.count)).collect();
        let expected = expected.map(|cause| (cause, 1));
        assert_eq!(found, expected.as_slice(), "{up} {down} {error:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn retries_are_one_entry_which_lasts_a_day_after_the_last() {
    let flows = flows();
    fail(&flows, 1, "other.example");
    for _ in 0..1000 {
        fail(&flows, 1, "site.example");
        advance(Duration::from_secs(1)).await;
    }
    let [retried, other] = &flows.failed()[..] else {
        panic!("expected two entries");
    };
    assert_eq!((retried.count, other.count), (1000, 1));
    assert_eq!((retried.failed - retried.first_failed).as_secs(), 999);

    advance(Duration::from_hours(24).saturating_sub(Duration::from_secs(2))).await;
    assert!(has(&flows, "site.example") && !has(&flows, "other.example"));
    fail(&flows, 1, "other.example");
    assert_eq!(flows.failed()[0].count, 1);
}

#[test]
fn made_up_names_dead_peers_and_advertisements_leave_the_devices_other_entries() {
    let flows = flows();
    fail(&flows, 1, "bank.example");
    for n in 0..1000 {
        fail(&flows, 1, &format!("r{n}.video.example"));
        open(&flows, 1, None, n).fail(&Error::Timeout);
        open(&flows, 1, Some(&format!("ad{n}.example")), 443).fail(&Error::Rejected);
    }
    assert!(has(&flows, "bank.example") && has(&flows, "r999.video.example"));
    assert_eq!(flows.failed().len(), 1 + 3 * 16);
}

#[test]
fn one_device_cannot_push_out_anothers_entries() {
    let flows = flows();
    let quiet: Vec<String> = (0..100).map(|n| format!("quiet{n}.example")).collect();
    for name in &quiet {
        fail(&flows, 1, name);
    }
    for n in 0..1000 {
        fail(&flows, 2, &format!("noisy{n}.example"));
    }
    assert!(quiet.iter().all(|name| has(&flows, name)));
    assert!(has(&flows, "noisy999.example"));
    assert_eq!(flows.failed().len(), 256);
}

#[test]
fn among_more_devices_than_entries_the_newest_stay() {
    let flows = flows();
    for device in 0..1000 {
        fail(&flows, device, &format!("site{device}.example"));
    }
    assert_eq!(flows.failed().len(), 256);
    assert!(has(&flows, "site744.example") && !has(&flows, "site743.example"));
}
