//! Streams and health, through a pool on a paused clock.

use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::time::Instant;

use crate::anytls::testing::{Connection, HELLO, Mood, Rig, pass, port};
use crate::anytls::wire::frame::Command;
use crate::flow::Error;
use crate::flow::buffer::BUDGET;

fn seconds_since(start: Instant) -> u64 {
    start.elapsed().as_secs()
}

#[tokio::test(start_paused = true)]
async fn a_heartbeat_goes_just_before_syn_in_the_same_write() {
    let rig = Rig::lean(1);
    rig.server.0.lock().scheme = Some("stop=0");
    rig.warm_up().await;
    let (frames, link) = rig
        .server
        .map(|connection| (connection.frames.clone(), connection.link.clone()))
        .remove(0);
    frames.lock().clear();
    link.lock().records.clear();

    let mut client = rig.open(port::ECHO);
    client.echo(HELLO).await;
    let commands: Vec<_> = frames.lock().iter().map(|frame| frame.command).collect();
    assert_eq!(
        commands,
        [
            Command::HeartRequest,
            Command::Syn,
            Command::Psh,
            Command::Psh
        ]
    );
    assert_eq!(link.lock().records.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_new_padding_scheme_shapes_later_sessions() {
    let rig = Rig::lean(2);
    rig.server.0.lock().scheme = Some("stop=3\n0=11-11\n1=300-300\n2=50-50,20-20");
    let _clients = (rig.echoing().await, rig.echoing().await);
    let records = rig
        .server
        .map(|connection| connection.link.lock().records.clone());
    assert_eq!(records[0][0], 64);
    assert_eq!(records[1], [45, 300, 50, 27]);
}

#[tokio::test(start_paused = true)]
async fn a_half_closed_client_gets_a_late_reply() {
    let rig = Rig::lean(1);
    let mut client = rig.open(port::LATE);
    client.send(b"request").await;
    client.io.shutdown().await.unwrap();
    client.expect(b"request").await;
    assert_eq!(client.close().await, Ok(()));
}

#[tokio::test(start_paused = true)]
async fn a_reply_that_never_comes_ends_in_a_reset() {
    let rig = Rig::lean(1);
    let (mut client, start) = (rig.open(port::SINK), Instant::now());
    client.send(b"request").await;
    assert_eq!(client.close().await, Err(Error::NoReply));
    assert_eq!(seconds_since(start), 31);
}

#[tokio::test(start_paused = true)]
async fn an_ordinary_close_frees_the_session_at_once_and_the_stream_within_two_seconds() {
    let rig = Rig::lean(1);
    let client = rig.echoing().await;
    drop(client.io);
    pass(1).await;
    assert_eq!(rig.gauges(), (1, 1, 0));
    pass(1990).await;
    assert_eq!(
        rig.server.map(|connection| connection.count(Command::Fin)),
        [1]
    );
    assert_eq!(client.task.await.unwrap(), Ok(()));
}

#[tokio::test(start_paused = true)]
async fn a_refused_dial_fails_its_stream_alone() {
    let rig = Rig::lean(1);
    let mut neighbour = rig.echoing().await;
    for (port, reason) in [
        (port::BARE_FIN, "it gave no reason"),
        (port::REFUSED, "no route"),
    ] {
        assert_eq!(
            rig.open(port).failure().await,
            (Error::Refused(reason.into()), false)
        );
    }
    neighbour.echo(b"still here").await;
    assert_eq!(rig.server.dials(), 1);
}

#[tokio::test(start_paused = true)]
async fn slow_targets_leave_a_session_alone() {
    for port in [port::SLOW_DIAL, port::STUCK] {
        let rig = Rig::lean(4);
        rig.warm_up().await;
        rig.open(port).echo(b"request").await;
        assert_eq!((rig.server.dials(), rig.server.open()), (1, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_thin_uplink_leaves_a_session_alone() {
    let rig = Rig::lean(4);
    let (mut client, start) = (rig.open(port::TRICKLE), Instant::now());
    client.send(&vec![0; 2 << 20]).await;
    assert!(seconds_since(start) > 100);
    assert_eq!((rig.server.dials(), rig.gauges()), (1, (1, 0, 1)));
}

#[tokio::test(start_paused = true)]
async fn a_paused_reader_holds_little_hears_no_heartbeat_and_resumes_intact() {
    let rig = Rig::lean(4);
    let client = rig.open(port::FLOOD);
    pass(600_000).await;
    assert!(rig.counters.buffered_bytes.get() <= 64 * 1024);
    assert_eq!(
        rig.server
            .map(|connection| connection.count(Command::HeartRequest)),
        [0]
    );
    client.expect_flood().await;
}

#[tokio::test(start_paused = true)]
async fn a_reader_that_never_resumes_is_cut_at_last() {
    let (rig, start) = (Rig::lean(4), Instant::now());
    assert_eq!(
        rig.open(port::FLOOD).failure().await,
        (Error::Stalled, false)
    );
    assert_eq!(seconds_since(start), 15 * 60);
}

#[tokio::test(start_paused = true)]
async fn on_a_shared_session_a_stalled_reader_is_cut_and_its_neighbour_is_not() {
    let rig = Rig::lean(1);
    let mut neighbour = rig.echoing().await;
    let (stalled, start) = (rig.open(port::FLOOD), Instant::now());
    assert_eq!(stalled.failure().await, (Error::Stalled, false));
    assert_eq!(seconds_since(start), 3);
    neighbour.echo(b"still here").await;
    assert_eq!(rig.server.dials(), 1);
}

#[tokio::test(start_paused = true)]
async fn stalled_readers_together_keep_to_the_budget() {
    let rig = Rig::lean(2);
    let _clients: Vec<_> = (0..100).map(|_| rig.open(port::FLOOD)).collect();
    pass(1000).await;
    assert!((BUDGET / 2..BUDGET + (1 << 20)).contains(&rig.counters.buffered_bytes.get()));
}

#[tokio::test(start_paused = true)]
async fn a_bulk_upload_does_not_starve_its_neighbour() {
    let rig = Rig::lean(1);
    let mut neighbour = rig.echoing().await;
    let mut bulk = rig.open(port::TRICKLE);
    tokio::spawn(async move { bulk.send(&vec![0; 8 << 20]).await });
    pass(20_000).await;
    let start = Instant::now();
    neighbour.echo(b"my turn").await;
    // It waits for what the pipe held already, not for the eight minutes of upload.
    assert!(seconds_since(start) < 15);
}

#[tokio::test(start_paused = true)]
async fn idle_sessions_are_kept_alive_with_jitter() {
    let rig = Rig::new(|_| {});
    rig.warm_up().await;
    pass(120_000).await;
    let mut gaps = rig
        .server
        .map(|connection| {
            let frames = connection.frames.lock();
            let beats: Vec<_> = frames
                .iter()
                .filter(|frame| frame.command == Command::HeartRequest)
                .map(|frame| frame.at)
                .collect();
            beats
                .windows(2)
                .map(|pair| pair[1] - pair[0])
                .collect::<Vec<_>>()
        })
        .concat();
    gaps.sort();
    assert!(gaps.len() > 40 && gaps[0] >= Duration::from_secs(8));
    assert!((Duration::from_secs(12)..Duration::from_secs(15)).contains(gaps.last().unwrap()));
    assert!(gaps[0] < Duration::from_secs(10));
}

#[tokio::test(start_paused = true)]
async fn dropped_sessions_cost_a_flow_little_and_repeat_no_request() {
    for mood in [Mood::Well, Mood::V1] {
        for first in [HELLO, b"POST /pay"] {
            let rig = Rig::new(|_| {});
            rig.server.set(mood);
            rig.warm_up().await;
            rig.server.each(Connection::drop_silently);
            for _ in 0..8 {
                let start = Instant::now();
                rig.open(port::ECHO).echo(first).await;
                assert!(start.elapsed() < Duration::from_millis(500), "{mood:?}");
            }
            assert_eq!(rig.server.times_received(first), 8);
            assert_eq!(
                rig.counters.stream_retries.get(),
                1,
                "one loss makes the siblings suspect"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_hello_moves_on_when_its_session_dies_but_a_request_does_not() {
    let rig = Rig::lean(4);
    let (mut hello, mut request) = (rig.open(port::LATE), rig.open(port::LATE));
    hello.send(HELLO).await;
    request.send(b"POST /pay").await;
    pass(1000).await;
    rig.server.each(Connection::hang_up);
    assert_eq!(request.failure().await, (Error::Closed, false));
    hello.expect(HELLO).await;
    assert_eq!(rig.server.times_received(b"POST /pay"), 1);
}

#[tokio::test(start_paused = true)]
async fn a_quiet_stream_on_a_dead_session_is_cut() {
    for mood in [Mood::Well, Mood::V1] {
        let rig = Rig::lean(1);
        rig.server.set(mood);
        let client = rig.echoing().await;
        rig.server.each(Connection::drop_silently);
        let start = Instant::now();
        assert_eq!(client.failure().await, (Error::Silent, false));
        assert!((19..=22).contains(&seconds_since(start)));
    }
}

#[tokio::test(start_paused = true)]
async fn version_1_sessions_are_reused_and_get_no_heartbeat() {
    let rig = Rig::lean(4);
    rig.server.set(Mood::V1);
    for _ in 0..5 {
        rig.warm_up().await;
        pass(15_000).await;
    }
    assert_eq!(
        rig.server
            .map(|connection| connection.count(Command::HeartRequest)),
        [0]
    );
}

#[tokio::test(start_paused = true)]
async fn an_unanswered_authentication_is_bounded() {
    let rig = Rig::lean(64);
    let _holder = rig.echoing().await;
    rig.server.set(Mood::Frozen);
    let mut client = rig.open(port::ECHO);
    client.send(b"POST /pay").await;
    let start = Instant::now();
    assert!(client.failure().await.1, "the request was held back");
    assert!(seconds_since(start) <= 15);
    pass(6000).await;
    assert_eq!(rig.gauges(), (1, 0, 1));
    assert_eq!(
        rig.pool.report().last_failure.unwrap().1,
        Error::AuthenticationTimeout
    );
}

#[tokio::test(start_paused = true)]
async fn a_half_closed_client_on_a_dead_session_gets_no_clean_end() {
    let rig = Rig::lean(1);
    let mut client = rig.echoing().await;
    client.io.shutdown().await.unwrap();
    pass(1).await;
    rig.server.each(Connection::drop_silently);
    assert_eq!(client.failure().await, (Error::NoReply, false));
}
