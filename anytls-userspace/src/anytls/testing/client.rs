//! The local end of a flow, as a test holds it.

use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, ReadBuf};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::server::{FLOOD_BYTES, flood_byte};
use crate::anytls::{Patience, Pool};
use crate::flow::{Datagram, DatagramEndpoint, Error, Failure, Flow, Sharing};
use crate::net::Address;

/// What kind of flow to open, and from where.
#[derive(Clone, Copy)]
pub struct Opening {
    pub port: u16,
    pub patience: Patience,
    /// The last part of the client's address.
    pub device: u8,
    /// `None` for TCP.
    pub udp: Option<Sharing>,
}

impl Opening {
    pub fn to(port: u16) -> Self {
        Self {
            port,
            patience: Patience::Full,
            device: 1,
            udp: None,
        }
    }
}

pub struct Client {
    pub io: DuplexStream,
    /// On failure, also whether the flow could have gone elsewhere.
    pub task: JoinHandle<Result<(), (Error, bool)>>,
}

impl Client {
    pub fn open(pool: Arc<Pool>, port: u16, patience: Patience) -> Self {
        Self::open_as(
            pool,
            Opening {
                patience,
                ..Opening::to(port)
            },
        )
    }

    pub fn open_as(pool: Arc<Pool>, opening: Opening) -> Self {
        Self::open_through(opening, move |flow, device| async move {
            pool.relay(flow, opening.patience, device).await.map(drop)
        })
    }

    /// `relay` is given the flow and its device.
    pub fn open_through<F>(opening: Opening, relay: impl FnOnce(Flow, Option<IpAddr>) -> F) -> Self
    where
        F: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        let (io, pipe) = tokio::io::duplex(16 * 1024);
        let to = Address::Ip(([203, 0, 113, 1], opening.port).into());
        let closed = CancellationToken::new();
        let flow = match opening.udp {
            Some(sharing) => Flow::udp(
                Datagrams {
                    pipe,
                    closed: closed.clone(),
                },
                to,
                sharing,
            ),
            None => Flow::tcp(pipe, to, Vec::new()),
        };
        let device = IpAddr::from([192, 168, 1, opening.device]);
        let relay = relay(flow, Some(device));
        let relay = async move {
            let outcome = closed.run_until_cancelled(relay).await.unwrap_or(Ok(()));
            outcome.map_err(|failure| (failure.error, failure.undelivered.is_some()))
        };
        Self {
            io,
            task: tokio::spawn(relay),
        }
    }

    pub async fn send(&mut self, bytes: &[u8]) {
        self.io.write_all(bytes).await.unwrap();
    }

    pub async fn expect(&mut self, bytes: &[u8]) {
        let mut received = vec![0; bytes.len()];
        timeout(Duration::from_mins(5), self.io.read_exact(&mut received))
            .await
            .unwrap()
            .unwrap();
        assert_eq!(received, bytes);
    }

    pub async fn echo(&mut self, bytes: &[u8]) {
        self.send(bytes).await;
        self.expect(bytes).await;
    }

    pub async fn expect_flood(mut self) {
        let mut received = Vec::new();
        self.io.read_to_end(&mut received).await.unwrap();
        assert_eq!(received.len(), FLOOD_BYTES);
        assert!(
            received
                .chunks(1 << 14)
                .enumerate()
                .all(|(index, chunk)| chunk == vec![flood_byte(index << 14); 1 << 14])
        );
        self.close().await.unwrap();
    }

    pub async fn close(self) -> Result<(), Error> {
        drop(self.io);
        self.task.await.unwrap().map_err(|(error, _)| error)
    }

    /// Waits, with the client still open, for the flow to fail.
    pub async fn failure(self) -> (Error, bool) {
        timeout(Duration::from_hours(1), self.task)
            .await
            .unwrap()
            .unwrap()
            .unwrap_err()
    }
}

/// Takes each read of a pipe for a datagram.
struct Datagrams {
    pipe: DuplexStream,
    closed: CancellationToken,
}

impl DatagramEndpoint for Datagrams {
    fn poll_take(
        &mut self,
        cx: &mut Context<'_>,
        take: &mut dyn FnMut(Datagram<'_>) -> bool,
    ) -> Poll<()> {
        let mut space = [0; 1400];
        let mut space = ReadBuf::new(&mut space);
        ready!(Pin::new(&mut self.pipe).poll_read(cx, &mut space)).unwrap();
        if space.filled().is_empty() {
            self.closed.cancel();
            return Poll::Pending;
        }
        take(Datagram {
            peer: None,
            data: space.filled(),
        });
        Poll::Ready(())
    }

    fn deliver(&mut self, _: Option<SocketAddr>, replies: &[&[u8]]) {
        for reply in replies {
            let _ =
                Pin::new(&mut self.pipe).poll_write(&mut Context::from_waker(Waker::noop()), reply);
        }
    }
}
