//! Accounts and their ledger, on real sockets.

use std::io::{ErrorKind, Read};
use std::net::{IpAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use socket2::{Domain, SockRef, Socket, Type};
use tokio::io::AsyncWrite;

use super::account::KERNEL_COST;
use super::budgeted::BudgetedStream;
use super::buffers::{Direction, inspect, tune};
use super::ledger::Ledger;
use crate::memory::{Budget, Claim, MIB};

/// A connection from `device`, on which we have written all that a client which never reads takes.
async fn stalled(ledger: &Ledger, device: u8) -> (BudgetedStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    SockRef::from(&listener).set_tcp_mss(1400).unwrap();
    // With a larger window, our queue would go on draining after the last write.
    let client = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    client.set_recv_buffer_size(2048).unwrap();
    (client.connect(&listener.local_addr().unwrap().into())).unwrap();
    let (ours, _) = listener.accept().unwrap();
    ours.set_nonblocking(true).unwrap();
    let limit = SockRef::from(&ours).set_tcp_notsent_lowat(super::UNSENT_LIMIT);
    limit.unwrap();
    // As the kernel tunes it on a real LAN.
    SockRef::from(&ours).set_send_buffer_size(200_000).unwrap();
    tune(ours.as_fd(), [false; 2]).unwrap();
    let ours = tokio::net::TcpStream::from_std(ours).unwrap();
    let mut ours = BudgetedStream::accepted(ledger, ours, [192, 0, 2, device].into());
    ours.writable().await.unwrap();
    let (cx, bytes) = (&mut Context::from_waker(Waker::noop()), vec![0; 16 * 1024]);
    while let Poll::Ready(written) = Pin::new(&mut ours).poll_write(cx, &bytes) {
        written.unwrap();
        // Tokio refuses to go on for long without a yield.
        tokio::task::yield_now().await;
    }
    (ours, client.into())
}

fn unsent(stream: &BudgetedStream) -> usize {
    inspect(stream.as_fd()).unwrap()[Direction::Send as usize].queued
}

#[tokio::test]
async fn stalled_sockets_keep_to_a_small_budget_and_are_left_alone_under_a_large_one() {
    for (mib, each) in [(32, 1..64 * 1024), (4096, 200 * 1024..MIB)] {
        let budget = Budget::for_test(mib, 12);
        let ledger = Ledger::new(budget);
        let mut all = Vec::new();
        for _ in 0..100 {
            all.push(stalled(&ledger, 1).await);
        }
        let queued: usize = all.iter().map(|(ours, _)| unsent(ours)).sum();
        assert!(each.contains(&(queued / 100)), "{mib} MiB: {queued}");
        assert!(ledger.audit().is_empty());
        let counted = budget.usage().sockets - 100 * KERNEL_COST;
        assert!(counted.abs_diff(queued) < queued / 4, "{counted}, {queued}");
        drop(all);
        assert_eq!(budget.usage().total, 12 * MIB);
    }
}

#[tokio::test]
async fn a_higher_unsent_limit_is_granted_before_it_fills() {
    let budget: &Budget = Budget::for_test(4096, 12);
    let (ours, _client): (BudgetedStream, TcpStream) = stalled(&Ledger::new(budget), 1).await;
    let left_to_others = || budget.unproven_allowance(Claim::default());
    ours.set_unsent_limit(super::UNSENT_LIMIT as usize);
    let before: usize = left_to_others();
    ours.set_unsent_limit(MIB);
    assert!(left_to_others() < before);
    assert_eq!(SockRef::from(&ours).tcp_notsent_lowat().unwrap(), 1 << 20);
}

#[tokio::test]
async fn far_past_the_budget_only_the_device_with_many_stalled_transfers_loses_some() {
    let budget = Budget::for_test(32, 12);
    let ledger = Ledger::new(budget);
    let mut all = Vec::new();
    for device in [[2; 3].as_slice(), &[1; 20]].concat() {
        all.push(stalled(&ledger, device).await);
    }
    let audit = || (0..3).flat_map(|_| ledger.audit()).collect::<Vec<_>>();
    assert!(audit().is_empty());

    let _others = budget.hold_heap(40 * MIB);
    assert_eq!(audit(), [IpAddr::from([192, 0, 2, 1]); 12]);
    let is_reset = |(ours, client): &mut (BudgetedStream, TcpStream)| {
        let is_reset = ours.take_error().unwrap().is_some();
        if is_reset {
            let ending = client.read_to_end(&mut Vec::new()).unwrap_err();
            assert_eq!(
                (ending.kind(), unsent(ours)),
                (ErrorKind::ConnectionReset, 0)
            );
        }
        is_reset
    };
    let reset: Vec<_> = all.iter_mut().map(is_reset).collect();
    assert_eq!(reset[..3], [false; 3]);
    assert_eq!(reset.iter().filter(|it| **it).count(), 12);
}
