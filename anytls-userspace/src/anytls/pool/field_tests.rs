//! Bad paths and busy homes, on a paused clock.

use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::Instant;

use super::Patience;
use crate::anytls::testing::{Client, Connection, HELLO, Mood, Opening, Rig, pass, port};
use crate::anytls::wire::frame::Command;
use crate::flow::{Error, Sharing};

const MEGABIT: u32 = 125_000;

fn limit_rate(rig: &Rig, megabits: u32) {
    let wire = &mut *rig.server.wire.lock();
    (wire.rate, wire.queue) = (Some(megabits * MEGABIT), Duration::from_millis(20));
}

fn udp(port: u16, sharing: Sharing) -> Opening {
    Opening {
        udp: Some(sharing),
        ..Opening::to(port)
    }
}

/// Opens flows all at once, and has each exchange `first`. Returns them and the time that took.
async fn burst(
    rig: &Rig,
    count: usize,
    opening: Opening,
    first: &'static [u8],
) -> (Vec<Client>, Duration) {
    let start = Instant::now();
    let flows = (0..count).map(|_| {
        let mut client = rig.open_as(opening);
        async move {
            client.echo(first).await;
            client
        }
    });
    (
        flows.collect::<JoinSet<_>>().join_all().await,
        start.elapsed(),
    )
}

async fn idle_flows(rig: &Rig, count: usize, device: u8) -> Vec<Client> {
    burst(
        rig,
        count,
        Opening {
            device,
            ..Opening::to(port::ECHO)
        },
        b"ping",
    )
    .await
    .0
}

/// Opens a flow every `gap` milliseconds, and lets each go after `life`.
fn keep_opening(rig: &Rig, opening: Opening, gap: u64, life: u64) -> JoinHandle<()> {
    let pool = rig.pool.clone();
    tokio::spawn(async move {
        loop {
            let mut client = Client::open_as(pool.clone(), opening);
            tokio::spawn(async move {
                client.send(b"handshake").await;
                pass(life).await;
                client.task.abort();
            });
            pass(gap).await;
        }
    })
}

fn frames(rig: &Rig, command: Command) -> usize {
    rig.server
        .map(|connection| connection.count(command))
        .into_iter()
        .sum()
}

#[tokio::test(start_paused = true)]
async fn downloads_survive_blips_and_outages_while_new_flows_fail_around_them() {
    for outages in [&[3000, 3000][..], &[15_000], &[120_000]] {
        let rig = Rig::far(200);
        limit_rate(&rig, 10);
        let downloads: JoinSet<_> = (0..10)
            .map(|_| rig.open(port::FLOOD).expect_flood())
            .collect();
        pass(1000).await;
        let browsing = keep_opening(&rig, Opening::to(port::ECHO), 500, 2000);
        for outage in outages {
            pass(5000).await;
            rig.outage(*outage).await;
        }
        browsing.abort();
        downloads.join_all().await;
    }
}

#[tokio::test(start_paused = true)]
async fn idle_and_active_flows_survive_outages_and_resume_with_tcp() {
    for (seconds, max_sessions) in [
        (5, 512),
        (10, 512),
        (15, 512),
        (30, 512),
        (120, 512),
        (120, 4),
    ] {
        let rig = Rig::new(|options| options.max_sessions = max_sessions);
        rig.server.wire.lock().round_trip = Duration::from_millis(200);
        let (mut idle, active) = (idle_flows(&rig, 40, 1).await, idle_flows(&rig, 10, 1).await);
        let talks = active.into_iter().map(|mut client| async move {
            for _ in 0..10 {
                client.echo(b"tick").await;
                pass(500).await;
            }
        });
        let talks: JoinSet<_> = talks.collect();
        let browsing = keep_opening(&rig, Opening::to(port::ECHO), 500, 20_000);
        pass(1000).await;
        rig.outage(seconds * 1000).await;
        browsing.abort();
        for client in &mut idle {
            let start = Instant::now();
            client.echo(b"still here").await;
            // Nothing of ours has been backing off on a session that had nothing to say.
            assert!(
                max_sessions == 4 || start.elapsed() < Duration::from_millis(250),
                "{seconds} s"
            );
        }
        talks.join_all().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_half_closed_download_survives_outages() {
    for seconds in [20, 28, 45, 120] {
        let rig = Rig::far(400);
        limit_rate(&rig, 2);
        let mut client = rig.open(port::FLOOD);
        client.send(b"request").await;
        client.io.shutdown().await.unwrap();
        let download = tokio::spawn(client.expect_flood());
        pass(4000).await;
        rig.outage(seconds * 1000).await;
        download.await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_half_closed_client_gets_a_reply_that_pauses() {
    let rig = Rig::far(200);
    let mut client = rig.open(port::PAUSING);
    client.send(b"half").await;
    client.io.shutdown().await.unwrap();
    client.expect(b"halfhalf").await;
    client.close().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn loss_and_jitter_cost_no_flow_and_repeat_no_request() {
    let rig = Rig::far(250);
    {
        let wire = &mut *rig.server.wire.lock();
        (wire.loss, wire.jitter) = (0.1, Duration::from_millis(50));
    }
    for _ in 0..20 {
        burst(&rig, 10, Opening::to(port::ECHO), b"POST /pay").await;
        pass(1500).await;
    }
    assert_eq!(rig.server.times_received(b"POST /pay"), 200);
    assert!(rig.server.dials() < 100, "{} dials", rig.server.dials());
}

#[tokio::test(start_paused = true)]
async fn the_first_byte_after_a_quiet_spell_takes_one_round_trip() {
    let rig = Rig::far(200);
    rig.warm_up().await;
    pass(300_000).await;
    let (_, time) = burst(&rig, 6, Opening::to(port::ECHO), HELLO).await;
    assert!(time < Duration::from_millis(210), "{time:?}");
}

#[tokio::test(start_paused = true)]
async fn a_burst_of_a_hundred_is_served_within_four_round_trips() {
    for (first, warm) in [(HELLO, false), (b"GET /", false), (b"GET /", true)] {
        let rig = Rig::far(300);
        if warm {
            rig.warm_up().await;
            pass(5000).await;
        }
        let (_, time) = burst(&rig, 100, Opening::to(port::ECHO), first).await;
        assert!(time < Duration::from_secs(1), "{time:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn our_own_queue_sends_no_flow_to_another_node() {
    for count in [300, 1000] {
        let rig = Rig::far(300);
        rig.pool.expect_round_trip(Duration::from_millis(300));
        let opening = Opening {
            patience: Patience::Brief,
            ..Opening::to(port::ECHO)
        };
        burst(&rig, count, opening, b"GET /").await;
        assert_eq!(rig.counters.stream_failures.get(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn at_a_servers_limit_spares_give_way_and_flows_share() {
    let opening = Opening {
        patience: Patience::Brief,
        ..Opening::to(port::ECHO)
    };
    for needed in [9, 30] {
        let rig = Rig::far(100);
        rig.pool.expect_round_trip(Duration::from_millis(100));
        rig.server.script.lock().limit = Some(12);
        let _flows = burst(&rig, needed, opening, b"GET /").await;
        pass(5000).await;
        assert!(needed > 12 || rig.server.open() == needed + 1);
        let dials = rig.server.dials();
        pass(600_000).await;
        assert!(
            rig.server.dials() - dials < 150,
            "{} dials",
            rig.server.dials() - dials
        );
        burst(&rig, 30, opening, b"GET /").await;
        assert!(!rig.pool.report().down);

        rig.server.script.lock().limit = None;
        pass(61_000).await;
        let _more = burst(&rig, 30, opening, b"GET /").await;
        assert!(rig.server.open() > 30);
    }
}

#[tokio::test(start_paused = true)]
async fn games_and_lookups_do_not_queue_behind_bulk() {
    for (idle, devices) in [(130, 1), (40, 20)] {
        let rig = Rig::far(100);
        let mut held = Vec::new();
        for device in 1..=devices {
            held.extend(idle_flows(&rig, idle, device).await);
        }
        limit_rate(&rig, 20);
        let mut download = rig.open_as(udp(port::ENDLESS, Sharing::Alone));
        download.send(b"start").await;
        pass(3000).await;
        for sharing in [Sharing::Alone, Sharing::Small] {
            let mut client = burst(&rig, 1, udp(port::ECHO, sharing), b"join")
                .await
                .0
                .remove(0);
            let start = Instant::now();
            client.echo(b"move").await;
            assert!(
                start.elapsed() < Duration::from_millis(140),
                "{:?}",
                start.elapsed()
            );
            held.push(client);
        }
        assert!(rig.pool.report().bytes_down > 5_000_000);
    }
}

#[tokio::test(start_paused = true)]
async fn paused_videos_survive_among_two_thousand_connections() {
    for devices in [1, 20] {
        let rig = Rig::far(50);
        let mut held = Vec::new();
        for device in 1..=devices {
            held.extend(idle_flows(&rig, 2000 / usize::from(devices), device).await);
        }
        let videos: Vec<_> = (0..5).map(|_| rig.open(port::FLOOD)).collect();
        pass(8000).await;
        held.extend(idle_flows(&rig, 20, 1).await);
        pass(60_000).await;
        for video in videos {
            video.expect_flood().await;
        }
        assert!(held.iter().all(|client| !client.task.is_finished()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_noisy_device_leaves_pages_and_keystrokes_within_twice_their_delay() {
    let noises = [
        (Opening::to(port::DEAD_PEER), 10, 10_000),
        (Opening::to(port::DEAD_PEER), 10, 2000),
        (Opening::to(port::SINK), 5, 10_000),
        (udp(port::SINK, Sharing::Small), 2, 10_000),
    ];
    for (noise, gap, life) in noises {
        let rig = Rig::far(200);
        let mut terminal = rig.echoing().await;
        pass(2000).await;
        let mut measure = async || {
            let (mut page, mut load) = burst(&rig, 6, Opening::to(port::ECHO), HELLO).await;
            let start = Instant::now();
            page[0].echo(b"GET /").await;
            load += start.elapsed();
            let start = Instant::now();
            terminal.echo(b"k").await;
            (load, start.elapsed())
        };
        let quiet = measure().await;
        let noisy = keep_opening(&rig, Opening { device: 2, ..noise }, gap, life);
        for second in 0..15 {
            pass(1000).await;
            let (page, key) = measure().await;
            assert!(
                page <= quiet.0 * 2 && key <= quiet.1 * 2,
                "{page:?} and {key:?} at {second}"
            );
        }
        noisy.abort();
    }
}

#[tokio::test(start_paused = true)]
async fn lookups_on_a_cold_pool_share_a_session() {
    let rig = Rig::far(100);
    burst(&rig, 30, udp(port::ECHO, Sharing::Small), b"query").await;
    let mut streams = rig.server.map(|connection| connection.count(Command::Syn));
    assert_eq!(streams.remove(0), 30);
    assert!(rig.server.dials() <= 1 + 6, "more than the fewest spares");
}

#[tokio::test(start_paused = true)]
async fn silent_connections_send_nothing_and_do_not_wake() {
    let rig = Rig::far(100);
    let mut flows = idle_flows(&rig, 300, 1).await;
    pass(300_000).await;
    let cost = || {
        let each = rig.server.map(|connection| {
            let link = connection.link.lock();
            (link.records.len(), link.reads)
        });
        each.iter()
            .fold((0, 0), |sum, one| (sum.0 + one.0, sum.1 + one.1))
    };
    let before = cost();
    pass(100_000).await;
    assert_eq!(cost().0, before.0);
    assert!(
        cost().1 - before.1 < 200,
        "{} reads in 100 s",
        cost().1 - before.1
    );
    flows[0].echo(b"still here").await;
}

#[tokio::test(start_paused = true)]
async fn a_server_that_hangs_up_on_every_session_causes_no_dial_storm() {
    for life in [100, 1000, 6000] {
        let rig = Rig::far(100);
        rig.warm_up().await;
        let before = rig.server.dials();
        for _ in 0..120_000 / life {
            pass(life).await;
            rig.server.each(Connection::hang_up);
        }
        let dials = rig.server.dials() - before;
        assert!(dials <= 150, "{dials} dials in 2 minutes, {life} ms");
    }
}

#[tokio::test(start_paused = true)]
async fn an_ftp_upload_ends_at_once_and_other_half_closes_are_kept() {
    let rig = Rig::far(200);
    let mut control = rig.open(port::FTP);
    control.expect(b"220 ready\r\n").await;
    control.send(b"EPSV\r\n").await;
    control.expect(b"229 (|||7|)\r\n").await;

    let upload = async |opening| {
        let (mut client, start) = (rig.open_as(opening), Instant::now());
        client.send(&vec![0; 20_000]).await;
        (client.close().await, start.elapsed().as_secs())
    };
    assert_eq!(upload(Opening::to(port::SINK)).await, (Ok(()), 0));
    pass(200).await;
    assert_eq!(frames(&rig, Command::Fin), 1);
    let (outcome, seconds) = upload(Opening {
        device: 2,
        ..Opening::to(port::SINK)
    })
    .await;
    assert!(outcome == Err(Error::NoReply) && seconds >= 30);
}

#[tokio::test(start_paused = true)]
async fn odd_answers_to_heartbeats_cause_no_dials() {
    for (mood, first) in [
        (Mood::EchoesIdZero, HELLO),
        (Mood::NeverEchoes, HELLO),
        (Mood::NeverEchoes, b"GET /"),
    ] {
        let rig = Rig::far(100);
        rig.server.set(mood);
        for _ in 0..45 {
            let (flows, time) = burst(&rig, 1, Opening::to(port::ECHO), first).await;
            assert!(time < Duration::from_millis(500));
            flows[0].task.abort();
            pass(1000).await;
        }
        // One for the flows and six spares, and as many again if none of them will answer.
        let most = if mood == Mood::NeverEchoes { 14 } else { 8 };
        assert!(
            rig.server.dials() <= most,
            "{} dials, {mood:?}",
            rig.server.dials()
        );
        // Only a flow on a settled session shows that no echo will come. The first flow's session
        // is new, and the second's may be a spare that has just been dialled.
        let lost: u64 = if mood == Mood::NeverEchoes { 2 } else { 0 };
        assert!(rig.counters.dead_sessions.get() <= lost, "{mood:?}");
    }
}
