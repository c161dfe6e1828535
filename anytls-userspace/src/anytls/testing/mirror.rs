//! A connection that sends every frame back and allocates nothing. Stream bytes return as an echo,
//! and a heartbeat as a request, whose answer then returns as the answer to it.

use std::task::{Context, Poll};

use crate::anytls::transport::{Connector, Delivery, Path, SocketId, Transport};
use crate::anytls::wire::frame::{self, Command};
use crate::flow::Error;
use crate::net::BoxFuture;

pub struct Mirror;

struct Reflection {
    bytes: Vec<u8>,
    /// The first writes hold the authentication, and Settings with the stream's opening.
    writes: usize,
}

impl Connector for Mirror {
    fn connect(&self) -> BoxFuture<'_, Result<Box<dyn Transport>, Error>> {
        let mut bytes = Vec::with_capacity(1 << 20);
        frame::encode(&mut bytes, Command::UpdatePaddingScheme, 0, b"stop=0");
        frame::encode(&mut bytes, Command::ServerSettings, 0, b"v=2");
        Box::pin(async { Ok(Box::new(Reflection { bytes, writes: 0 }) as _) })
    }

    fn check_path(&self, _: &SocketId) -> Path {
        Path::Same
    }
}

/// The session reads again after each write, so nothing here has to wake it.
impl Transport for Reflection {
    fn poll_receive(
        &mut self,
        _: &mut Context<'_>,
        scratch: &mut [u8],
        limit: usize,
    ) -> Poll<Result<usize, Error>> {
        let length = self.bytes.len().min(limit);
        scratch[..length].copy_from_slice(&self.bytes[..length]);
        self.bytes.drain(..length);
        if length == 0 {
            Poll::Pending
        } else {
            Poll::Ready(Ok(length))
        }
    }

    fn send(&mut self, _: &mut Context<'_>, plain: &[u8]) -> Result<(), Error> {
        self.writes += 1;
        if self.writes > 2 {
            self.bytes.extend(plain);
        }
        Ok(())
    }

    fn poll_flush(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn close(&mut self, _: &mut Context<'_>) {}

    fn sent(&self) -> u64 {
        0
    }

    fn delivery(&self) -> Delivery {
        Delivery::default()
    }

    fn trim(&mut self) {}

    fn socket(&self) -> SocketId {
        let address = ([192, 0, 2, 1], 443).into();
        SocketId {
            local: address,
            remote: address,
            cookie: 0,
        }
    }
}
