use std::time::Duration;

use tokio::time::Instant;

use super::Patience;
use crate::anytls::testing::{
    Client, Connection, DIAL_TIME, HELLO, Mood, Opening, Rig, pass, port,
};
use crate::anytls::transport::Path;
use crate::anytls::wire::frame::Command;
use crate::flow::Error;

fn tasks() -> usize {
    tokio::runtime::Handle::current()
        .metrics()
        .num_alive_tasks()
}

#[tokio::test(start_paused = true)]
async fn a_node_costs_nothing_before_its_use_and_after() {
    let rig = Rig::new(|_| {});
    pass(60_000).await;
    assert_eq!((rig.server.dials(), tasks()), (0, 0));
    rig.warm_up().await;
    pass(9 * 60_000).await;
    assert_eq!(rig.gauges(), (6, 6, 0));
    pass(3 * 60_000).await;
    assert_eq!(
        (rig.gauges(), rig.server.open(), tasks()),
        ((0, 0, 0), 0, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn spares_are_dialled_one_at_a_time_at_uneven_gaps() {
    let rig = Rig::new(|_| {});
    let _client = rig.echoing().await;
    pass(1100).await;
    assert_eq!(rig.gauges(), (7, 6, 1));
    let dials = rig.server.script.lock().dials.clone();
    let gaps = dials[1..]
        .windows(2)
        .map(|pair| (pair[1] - pair[0]).as_millis());
    let gaps: Vec<u128> = gaps.collect();
    assert!(gaps.iter().all(|gap| (20..=201).contains(gap)), "{gaps:?}");
    assert!(gaps.iter().any(|gap| *gap != gaps[0]), "{gaps:?}");
}

#[tokio::test(start_paused = true)]
async fn spares_follow_demand_and_are_replenished() {
    let rig = Rig::new(|_| {});
    rig.warm_up().await;
    let _burst: Vec<_> = (0..12).map(|_| rig.open(port::ECHO)).collect();
    pass(200).await;
    assert_eq!(rig.gauges(), (24, 12, 12));
    pass(180_000).await;
    assert_eq!(rig.gauges(), (18, 6, 12));

    let rig = Rig::new(|options| options.min_idle = Some(2));
    rig.warm_up().await;
    pass(61_000).await;
    rig.server.each(Connection::hang_up);
    pass(1000).await;
    assert_eq!((rig.gauges(), rig.server.dials()), ((2, 2, 0), 4));
}

#[tokio::test(start_paused = true)]
async fn the_newest_idle_session_is_reused_and_the_oldest_expires() {
    let rig = Rig::new(|options| {
        options.min_idle = Some(0);
        options.idle_timeout = Duration::from_secs(20);
        options.idle_check_interval = Duration::from_secs(1);
    });
    for client in [
        rig.echoing().await,
        rig.echoing().await,
        rig.echoing().await,
    ] {
        client.close().await.unwrap();
        pass(3200).await;
    }
    rig.warm_up().await;
    assert_eq!(
        rig.server.map(|connection| connection.count(Command::Syn)),
        [1, 1, 2]
    );
    pass(5000).await;
    assert_eq!(rig.server.map(Connection::is_open), [false, true, true]);
    pass(5000).await;
    assert_eq!(rig.server.map(Connection::is_open), [false, false, true]);
}

#[tokio::test(start_paused = true)]
async fn without_reuse_a_session_carries_one_stream() {
    let rig = Rig::new(|options| (options.reuse, options.max_sessions) = (false, 2));
    let (first, _second, mut third) = (
        rig.echoing().await,
        rig.echoing().await,
        rig.open(port::ECHO),
    );
    pass(1000).await;
    assert_eq!(rig.pool.report().waiting_flows, 1);
    first.close().await.unwrap();
    third.echo(b"ping").await;
    assert_eq!(
        rig.server.map(|connection| connection.count(Command::Syn)),
        [1, 1, 1]
    );
}

#[tokio::test(start_paused = true)]
async fn past_max_sessions_streams_share_evenly() {
    let rig = Rig::lean(3);
    let mut clients: Vec<_> = (0..30).map(|_| rig.open(port::ECHO)).collect();
    pass(1).await;
    assert_eq!(rig.counters.dials_in_flight.get(), 3);
    for (client, fill) in clients.iter_mut().zip(0..) {
        client.echo(&[fill; 5000]).await;
    }
    assert_eq!((rig.gauges(), rig.server.dials()), ((3, 0, 30), 3));
    assert_eq!(
        rig.server.map(|connection| connection.count(Command::Syn)),
        [10, 10, 10]
    );
}

#[tokio::test(start_paused = true)]
async fn failed_dials_back_off_and_recovery_is_prompt() {
    let rig = Rig::new(|_| {});
    rig.server.set(Mood::Unreachable);
    let start = Instant::now();
    while start.elapsed() < Duration::from_mins(1) {
        let asked = Instant::now();
        assert!(matches!(
            rig.open(port::ECHO).failure().await,
            (Error::Connect(..), true)
        ));
        assert!(asked.elapsed() < Duration::from_millis(2100));
    }
    let dials = rig.server.script.lock().dials.clone();
    let gaps: Vec<_> = dials.windows(2).map(|pair| pair[1] - pair[0]).collect();
    assert!(gaps[0] < Duration::from_millis(150) && gaps[6..].iter().all(|gap| gap.as_secs() >= 1));
    assert!(gaps[6..].iter().any(|gap| *gap != gaps[6]), "no jitter");

    rig.server.set(Mood::Well);
    let asked = Instant::now();
    rig.echoing().await;
    assert!(asked.elapsed() < Duration::from_millis(2100));
}

#[tokio::test(start_paused = true)]
async fn a_server_that_refuses_us_sees_no_storm() {
    for (mood, error) in [
        (Mood::WrongPassword, Error::Password),
        (Mood::Alerting, Error::Alert("go\\naway".into())),
    ] {
        let rig = Rig::new(|_| {});
        rig.server.set(mood);
        for client in (0..1000).map(|_| rig.open(port::ECHO)).collect::<Vec<_>>() {
            assert_eq!(client.failure().await, (error.clone(), true));
        }
        pass(60_000).await;
        assert!(rig.server.dials() < 300, "{}", rig.server.dials());
        assert_eq!(rig.gauges(), (0, 0, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn every_waiter_is_answered_by_its_deadline() {
    let rig = Rig::new(|_| {});
    rig.server.set(Mood::BlackHole);
    let mut clients: Vec<_> = (0..200).map(|_| rig.open(port::ECHO)).collect();
    pass(1000).await;
    clients.drain(..50).for_each(|client| client.task.abort());
    pass(1).await;
    assert_eq!(rig.pool.report().waiting_flows, 150);
    pass(9000).await;
    assert!(clients.iter().all(|client| client.task.is_finished()));
    pass(5100).await;
    assert_eq!(rig.counters.dials_in_flight.get(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_flow_with_an_alternative_comes_back_quickly() {
    for (mood, limit) in [(Mood::Unreachable, 330), (Mood::BlackHole, 610)] {
        let rig = Rig::new(|_| {});
        rig.warm_up().await;
        rig.server.each(Connection::drop_silently);
        rig.server.set(mood);
        let (mut client, start) = (
            Client::open(rig.pool.clone(), port::ECHO, Patience::Brief),
            Instant::now(),
        );
        client.send(HELLO).await;
        assert!(client.failure().await.1);
        assert!(
            start.elapsed() <= Duration::from_millis(limit),
            "{:?}",
            start.elapsed()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn one_dead_session_makes_its_siblings_suspect() {
    let rig = Rig::new(|_| {});
    rig.warm_up().await;
    let beats = || {
        rig.server
            .map(|connection| connection.count(Command::HeartRequest))
    };
    assert_eq!(beats(), [0; 6]);
    rig.server.script.lock().connections[0].hang_up();
    pass(1).await;
    assert_eq!(beats(), [0, 1, 1, 1, 1, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_dead_session_makes_room_when_the_pool_is_full() {
    let rig = Rig::lean(1);
    rig.warm_up().await;
    rig.server.each(Connection::drop_silently);
    let start = Instant::now();
    rig.echoing().await;
    assert!(start.elapsed() < Duration::from_millis(310) + DIAL_TIME);
}

#[tokio::test(start_paused = true)]
async fn a_new_route_retires_sessions_and_a_lost_address_cuts_them() {
    let rig = Rig::new(|options| options.min_idle = Some(1));
    let mut client = rig.echoing().await;
    pass(100).await;
    let change = |path| {
        rig.server.script.lock().path = Some(path);
        rig.pool.network_changed();
        pass(100)
    };
    change(Path::Same).await;
    assert_eq!(rig.server.map(Connection::is_open), [true, true]);
    change(Path::Moved).await;
    assert_eq!(rig.server.map(Connection::is_open), [true, false, true]);
    client.echo(b"still here").await;
    change(Path::Lost).await;
    assert_eq!(
        rig.server.map(Connection::is_open),
        [false, false, false, true]
    );
    assert_eq!(client.failure().await, (Error::AddressChanged, false));
}

#[tokio::test(start_paused = true)]
async fn a_retired_pool_drains_and_a_closed_one_leaves_nothing() {
    let rig = Rig::new(|_| {});
    let (mut client, _stalled) = (rig.echoing().await, rig.open(port::FLOOD));
    pass(100).await;
    rig.pool.retire();
    assert_eq!(rig.open(port::ECHO).failure().await, (Error::Retired, true));
    client.echo(b"still here").await;
    assert_eq!(rig.gauges(), (2, 0, 2));

    rig.pool.close().await;
    assert_eq!((rig.gauges(), rig.server.open()), ((0, 0, 0), 0));
    assert_eq!(client.failure().await, (Error::Retired, false));
    pass(1).await;
    assert_eq!((rig.counters.buffered_bytes.get(), tasks()), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn retired_or_stuck_sessions_leave_their_places_and_keep_their_streams() {
    let rig = Rig::lean(2);
    let mut old = [rig.echoing().await, rig.echoing().await];
    rig.server.script.lock().path = Some(Path::Moved);
    rig.pool.network_changed();
    let _new = (rig.echoing().await, rig.echoing().await);
    for client in &mut old {
        client.echo(b"still here").await;
    }

    let rig = Rig::lean(1);
    let mut stuck = rig.open(port::STUCK);
    stuck.send(b"request").await;
    pass(1000).await;
    let start = Instant::now();
    rig.echoing().await;
    assert_eq!(start.elapsed().as_secs(), 6);
    stuck.expect(b"request").await;
}

#[tokio::test(start_paused = true)]
async fn surplus_sessions_are_bounded() {
    let rig = Rig::lean(1);
    rig.server.script.lock().path = Some(Path::Moved);
    let mut clients = Vec::new();
    for _ in 0..5 {
        clients.push(rig.echoing().await);
        rig.pool.network_changed();
    }
    assert_eq!(rig.server.open(), 2);
}

#[tokio::test(start_paused = true)]
async fn one_device_cannot_take_every_session_or_every_place_to_wait() {
    let rig = Rig::lean(64);
    rig.server.set(Mood::BlackHole);
    let flood: Vec<_> = (0..13_000).map(|_| rig.open(port::ECHO)).collect();
    pass(10).await;
    let report = rig.pool.report();
    assert_eq!((report.waiting_flows, report.dials_in_flight), (12_288, 45));
    rig.server.set(Mood::Well);
    pass(100).await;
    let mut other = rig.open_as(Opening {
        device: 2,
        ..Opening::to(port::ECHO)
    });
    other.echo(b"ping").await;
    assert_eq!(rig.gauges(), (46, 0, 45 * 128 + 1));
    rig.pool.close().await;
    drop(flood);
}
