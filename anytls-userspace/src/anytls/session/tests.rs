//! Streams and health, through a pool on a paused clock.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::Instant;

use crate::anytls::testing::{Client, Connection, HELLO, Mood, Opening, Rig, pass, port};
use crate::anytls::wire::frame::Command;
use crate::flow::{Error, Sharing};
use crate::memory::budget;

fn seconds_since(start: Instant) -> u64 {
    start.elapsed().as_secs()
}

#[tokio::test(start_paused = true)]
async fn a_heartbeat_goes_just_before_syn_in_the_same_write() {
    let rig = Rig::lean(1);
    rig.server.script.lock().scheme = Some("stop=0");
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
    rig.server.script.lock().scheme = Some("stop=3\n0=11-11\n1=300-300\n2=50-50,20-20");
    let _clients = (rig.echoing().await, rig.echoing().await);
    let records = rig
        .server
        .map(|connection| connection.link.lock().records.clone());
    assert_eq!(records[0][0], 64);
    assert_eq!(records[1], [45, 300, 50, 27]);
}

#[tokio::test(start_paused = true)]
async fn the_first_payload_gets_line_two_on_a_new_session_and_on_an_old_spare() {
    let mut payload = HELLO.to_vec();
    payload.resize(1800, 0);
    // The first flow dials its own session, and the others find a spare, with data or without.
    let rig = Rig::new(|_| {});
    let mut clients = Vec::new();
    for (age, silence) in [(0, 0), (100_000, 0), (100_000, 500)] {
        pass(age).await;
        let mut client = rig.open(port::ECHO);
        if silence > 0 {
            pass(silence).await;
        }
        client.echo(&payload).await;
        clients.push(client);
    }
    let mut used = rig.server.map(|connection| {
        let records = connection.link.lock().records.clone();
        (connection.count(Command::Syn) > 0).then_some(records)
    });
    used.retain(Option::is_some);
    assert_eq!(used.len(), 3);
    for records in used.into_iter().flatten() {
        let first = records.iter().position(|size| *size >= 400).unwrap();
        assert!(first >= 2 && records[first] < 500, "{records:?}");
        let rest = &records[first + 1..];
        let fits = |size: &usize| (500 - 7..1000).contains(size);
        assert!(rest.len() >= 2 && rest.iter().all(fits), "{records:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn what_an_empty_session_sends_has_no_fixed_size() {
    let rig = Rig::lean(1);
    rig.server.script.lock().scheme = Some("stop=0");
    let mut sizes = std::collections::BTreeSet::new();
    for _ in 0..12 {
        rig.warm_up().await;
        pass(10_000).await;
        sizes.extend(rig.server.map(|it| it.link.lock().records.last().copied()));
    }
    assert!(sizes.len() > 6, "{sizes:?}");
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

/// A client that has read the first megabyte of a download, and all that has come so far.
async fn downloading(round_trip: u64) -> (Rig, Client) {
    let rig: Rig = Rig::lean(4);
    {
        let wire = &mut *rig.server.wire.lock();
        (wire.round_trip, wire.rate) = (Duration::from_millis(round_trip), Some(4 << 20));
    }
    let mut client: Client = rig.open(port::FLOOD);
    client.io.read_exact(&mut vec![0; 1 << 20]).await.unwrap();
    (rig, client)
}

#[tokio::test(start_paused = true)]
async fn a_download_that_is_given_up_closes_its_session_if_much_more_is_coming() {
    for (round_trip, is_kept) in [(10, true), (200, false)] {
        let (rig, client): (Rig, Client) = downloading(round_trip).await;
        client.task.abort();
        pass(1000).await;
        assert_eq!(rig.server.map(Connection::is_open), [is_kept]);
        assert_eq!(rig.counters.dead_sessions.get(), 0);
        rig.echoing().await;
    }
}

#[tokio::test(start_paused = true)]
async fn no_flow_queues_behind_a_download_whose_client_has_just_closed() {
    let (rig, mut client): (Rig, Client) = downloading(200).await;
    client.io.shutdown().await.unwrap();
    // The session sees the end of input, and no more of the download.
    for _ in 0..10 {
        tokio::task::yield_now().await;
    }
    let _next: Client = rig.echoing().await;
    assert_eq!(rig.server.map(|it| it.count(Command::Syn)), [1, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_session_is_free_soon_after_a_finished_download() {
    let rig: Rig = Rig::lean(4);
    let mut client: Client = rig.open(port::ECHO);
    for _ in 0..40 {
        client.echo(&[0; 8192]).await;
    }
    client.io.shutdown().await.unwrap();
    pass(150).await;
    rig.echoing().await;
    assert_eq!(rig.server.dials(), 1);
    assert_eq!(client.close().await, Ok(()));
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
async fn on_a_shared_session_a_stalled_reader_is_cut_once_it_keeps_a_neighbour_waiting() {
    let rig = Rig::lean(1);
    let mut neighbour = rig.echoing().await;
    pass(1000).await;
    let stalled = rig.open(port::FLOOD);
    pass(60_000).await;
    assert!(!stalled.task.is_finished());
    let start = Instant::now();
    neighbour.echo(b"still here").await;
    assert_eq!(seconds_since(start), 3);
    assert_eq!(stalled.failure().await, (Error::Stalled, false));
    assert_eq!(rig.server.dials(), 1);
}

#[tokio::test(start_paused = true)]
async fn stalled_readers_together_keep_to_the_budget() {
    let rig = Rig::lean(2);
    let _clients: Vec<_> = (0..100).map(|_| rig.open(port::FLOOD)).collect();
    pass(1000).await;
    let limit = budget().limits().waiting_bytes();
    assert!((limit / 2..limit + (1 << 20)).contains(&rig.counters.buffered_bytes.get()));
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
async fn dead_spares_are_replaced_before_a_flow_needs_them() {
    let rig = Rig::new(|_| {});
    rig.warm_up().await;
    pass(60_000).await;
    rig.server.each(Connection::drop_silently);
    pass(40_000).await;
    let start = Instant::now();
    rig.echoing().await;
    assert_eq!(start.elapsed(), Duration::ZERO);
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
async fn streams_on_a_session_that_is_really_gone_are_cut() {
    for mood in [Mood::Well, Mood::V1] {
        let rig = Rig::lean(2);
        rig.server.set(mood);
        let (quiet, mut talking) = (rig.echoing().await, rig.echoing().await);
        rig.server.each(Connection::drop_silently);
        let start = Instant::now();
        talking.send(b"hello?").await;
        assert_eq!(quiet.failure().await, (Error::Silent, false));
        assert!((180..=210).contains(&seconds_since(start)));
        assert_eq!(talking.failure().await, (Error::Silent, false));
        assert!((300..=310).contains(&seconds_since(start)));
        assert_eq!(rig.gauges(), (0, 0, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_udp_stream_leaves_a_dead_session_early() {
    let rig = Rig::lean(1);
    let mut call = rig.open_as(Opening {
        udp: Some(Sharing::Alone),
        ..Opening::to(port::ECHO)
    });
    call.echo(b"voice").await;
    rig.server.each(Connection::drop_silently);
    let start = Instant::now();
    call.send(b"voice").await;
    assert_eq!(call.failure().await, (Error::Silent, false));
    assert_eq!(seconds_since(start), 20);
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
