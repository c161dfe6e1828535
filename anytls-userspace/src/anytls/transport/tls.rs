//! TLS through rustls's unbuffered API, so that records pass through borrowed buffers: one large
//! read or write covers many of them, and a quiet connection holds none.

use std::io;
use std::ops::RangeInclusive;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustls::client::{ClientConnectionData, UnbufferedClientConnection};
use rustls::unbuffered::{ConnectionState, EncryptError, WriteTraffic};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::interface::{Delivery, SocketId, Transport};
use crate::flow::Error;
use crate::flow::buffer::{self, Spill};
use crate::net::socket::{self, BudgetedStream};
use crate::net::tls::{MAX_UNFINISHED, Secured};
use crate::stats::Gauge;

/// Records are read this far into the buffer, so that the plaintext gathered at its front never
/// catches up with them.
const MAX_RECORD_PLAINTEXT: usize = 16 * 1024;
/// Seconds of silence before a TCP keepalive. Middleboxes are known to forget a connection after
/// 30 s, and the kernel's timer may be 2 s late.
const KEEPALIVE_AFTER: RangeInclusive<u64> = 24..=26;
/// Three minutes of unanswered keepalives end the connection, so it outlasts an outage of two.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_interval(Duration::from_secs(3))
    .with_retries(60);

pub struct TlsTransport {
    tls: UnbufferedClientConnection,
    wire: Wire,
    /// The start of a record or handshake message whose end has not arrived.
    unfinished: Spill,
    /// How the connection ended, held back until the plaintext before it has been handed over.
    end: Option<Error>,
    id: SocketId,
}

/// The socket, and the records that it has not taken yet.
struct Wire {
    stream: BudgetedStream,
    unsent: Spill,
    written: u64,
}

impl TlsTransport {
    pub fn new(stream: BudgetedStream, secured: Secured, budget: &Gauge) -> Result<Self, Error> {
        let after = Duration::from_secs(fastrand::u64(KEEPALIVE_AFTER));
        SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE.with_time(after))?;
        let mut unfinished = Spill::new(budget);
        unfinished.push(&secured.unfinished);
        Ok(Self {
            id: SocketId {
                local: stream.local_addr()?,
                remote: stream.peer_addr()?,
                cookie: SockRef::from(&stream).cookie()?,
            },
            tls: secured.tls,
            wire: Wire {
                stream,
                unsent: Spill::new(budget),
                written: 0,
            },
            unfinished,
            end: None,
        })
    }

    /// Reads into `scratch`, leaving room in front for the unfinished bytes.
    fn poll_records(
        &mut self,
        cx: &mut Context<'_>,
        scratch: &mut [u8],
        limit: usize,
    ) -> Poll<Result<usize, Error>> {
        if self.unfinished.len() > MAX_UNFINISHED {
            return Poll::Ready(Err(Error::Broken("a TLS message is too large".into())));
        }
        let start = MAX_RECORD_PLAINTEXT + self.unfinished.len();
        let mut space = ReadBuf::new(&mut scratch[start..start + limit]);
        let read = ready!(Pin::new(&mut self.wire.stream).poll_read(cx, &mut space));
        read.map_err(|error| match error.kind() {
            io::ErrorKind::TimedOut => Error::Silent,
            _ => error.into(),
        })?;
        Poll::Ready(match space.filled().len() {
            0 => Err(Error::Closed),
            received => Ok(received),
        })
    }

    /// Runs what [`Self::poll_records`] read through rustls; returns the plaintext's length.
    fn process(&mut self, scratch: &mut [u8], received: usize) -> usize {
        let mut start = MAX_RECORD_PLAINTEXT;
        let end = start + self.unfinished.len() + received;
        scratch[start..][..self.unfinished.len()].copy_from_slice(self.unfinished.bytes());
        self.unfinished.clear();

        let mut plain = 0;
        let mut more = true;
        while more && self.end.is_none() {
            let (front, records) = scratch[..end].split_at_mut(start);
            let status = self.tls.process_tls_records(records);
            start += status.discard;
            match status.state {
                Ok(ConnectionState::ReadTraffic(mut traffic)) => {
                    if let Some(Ok(record)) = traffic.next_record() {
                        front[plain..][..record.payload.len()].copy_from_slice(record.payload);
                        plain += record.payload.len();
                    }
                }
                Ok(ConnectionState::WriteTraffic(_) | ConnectionState::BlockedHandshake) => {
                    more = false;
                }
                other => {
                    self.end = other
                        .map_err(Error::from)
                        .and_then(|state| self.wire.serve(state))
                        .err();
                }
            }
        }
        self.unfinished.push(&scratch[start..end]);
        plain
    }

    fn write_with(
        &mut self,
        cx: &mut Context<'_>,
        encrypt: impl FnOnce(
            &mut WriteTraffic<'_, ClientConnectionData>,
            &mut [u8],
        ) -> Result<usize, EncryptError>,
    ) -> Result<(), Error> {
        loop {
            let status = self.tls.process_tls_records(self.unfinished.bytes_mut());
            match status.state? {
                ConnectionState::WriteTraffic(mut traffic) => {
                    return buffer::with_cipher(|records| {
                        let length = encrypt(&mut traffic, records)
                            .map_err(|error| Error::Broken(error.to_string()))?;
                        self.wire.write(cx, &records[..length])
                    });
                }
                other => self.wire.serve(other)?,
            }
        }
    }
}

impl Wire {
    /// Queues the records that rustls itself wants sent. Any other state is the connection's end.
    fn serve(&mut self, state: ConnectionState<'_, '_, ClientConnectionData>) -> Result<(), Error> {
        match state {
            ConnectionState::EncodeTlsData(mut message) => buffer::with_cipher(|records| {
                let length = message
                    .encode(records)
                    .map_err(|error| Error::Broken(error.to_string()))?;
                self.unsent.push(&records[..length]);
                Ok(())
            }),
            ConnectionState::TransmitTlsData(transmit) => {
                transmit.done();
                Ok(())
            }
            _ => Err(Error::Closed),
        }
    }

    fn write(&mut self, cx: &mut Context<'_>, mut records: &[u8]) -> Result<(), Error> {
        if self.unsent.is_empty()
            && let Poll::Ready(count) = Pin::new(&mut self.stream).poll_write(cx, records)?
        {
            self.written += count as u64;
            records = &records[count..];
        }
        self.unsent.push(records);
        Ok(())
    }
}

impl Transport for TlsTransport {
    fn poll_receive(
        &mut self,
        cx: &mut Context<'_>,
        scratch: &mut [u8],
        limit: usize,
    ) -> Poll<Result<usize, Error>> {
        loop {
            if let Some(end) = &self.end {
                return Poll::Ready(Err(end.clone()));
            }
            let received = ready!(self.poll_records(cx, scratch, limit))?;
            let plain = self.process(scratch, received);
            if plain > 0 {
                return Poll::Ready(Ok(plain));
            }
        }
    }

    fn send(&mut self, cx: &mut Context<'_>, plain: &[u8]) -> Result<(), Error> {
        self.write_with(cx, |traffic, records| traffic.encrypt(plain, records))
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let Wire {
            stream,
            unsent,
            written,
        } = &mut self.wire;
        while !unsent.is_empty() {
            let count = ready!(Pin::new(&mut *stream).poll_write(cx, unsent.bytes()))?;
            *written += count as u64;
            unsent.consume(count);
        }
        Poll::Ready(Ok(()))
    }

    fn close(&mut self, cx: &mut Context<'_>) {
        // The socket closes next, whether or not this goes out.
        let _ = self.write_with(cx, |traffic, out| {
            WriteTraffic::queue_close_notify(traffic, out)
        });
    }

    fn sent(&self) -> u64 {
        self.wire.written + self.wire.unsent.len() as u64
    }

    fn delivery(&self) -> Delivery {
        let Wire {
            stream, written, ..
        } = &self.wire;
        Delivery {
            acknowledged: socket::unacknowledged(stream)
                .map_or(0, |queued| written.saturating_sub(queued)),
            ignored_for: socket::ignored_for(stream).unwrap_or(None),
        }
    }

    fn follow_task(&mut self) {
        self.wire.stream.register_here();
    }

    fn trim(&mut self) {
        self.unfinished.trim();
        self.wire.unsent.trim();
    }

    fn socket(&self) -> SocketId {
        self.id
    }
}

impl Drop for TlsTransport {
    fn drop(&mut self) {
        // Left alone, the kernel would retransmit to a dead peer for minutes, and might deliver a
        // request long after its client was told that it failed.
        if self.delivery().ignored_for.is_some() {
            let _ = self.wire.stream.set_zero_linger();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::sync::Arc;

    use rustls::pki_types::{PrivateKeyDer, ServerName};
    use rustls::{ServerConfig, ServerConnection};

    use super::*;
    use crate::net::tls::{Client, Concessions, TlsOptions, Trust, client_config};

    /// A transport and its server, past their handshake. No later byte goes through the socket.
    async fn pair() -> (TlsTransport, ServerConnection) {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let mut stream = socket::connect(
            listener.local_addr().unwrap(),
            &socket::SocketOptions::default(),
        )
        .await
        .unwrap();
        let server_name = ServerName::try_from("node.test").unwrap();
        let options = TlsOptions {
            server_name,
            alpn: Vec::new(),
            trust: Trust::Anything,
        };
        let config = client_config(&options).unwrap();
        let identity = rcgen::generate_simple_self_signed(["node.test".into()]).unwrap();
        let key = PrivateKeyDer::Pkcs8(identity.signing_key.serialize_der().into());
        let server = ServerConfig::builder_with_provider(config.crypto_provider().clone())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![identity.cert.der().clone()], key);
        let mut server = ServerConnection::new(Arc::new(server.unwrap())).unwrap();
        server.set_buffer_limit(None);
        let serving = std::thread::spawn(move || {
            let (mut socket, _) = listener.accept().unwrap();
            while server.is_handshaking() {
                socket.write_all(&records(&mut server)).unwrap();
                server.read_tls(&mut socket).unwrap();
                server.process_new_packets().unwrap();
            }
            server
        });
        let client = Client::new(&options, None, None, Concessions::default()).unwrap();
        let secured = client.handshake(&mut stream).await.unwrap();
        let transport = TlsTransport::new(stream, secured, &Gauge::default());
        (transport.unwrap(), serving.join().unwrap())
    }

    fn records(server: &mut ServerConnection) -> Vec<u8> {
        let mut records = Vec::new();
        while server.wants_write() {
            server.write_tls(&mut records).unwrap();
        }
        records
    }

    /// Puts `records` where a read would, and returns their plaintext.
    fn feed(client: &mut TlsTransport, records: &[u8]) -> Vec<u8> {
        buffer::with_plain(|scratch| {
            let start = MAX_RECORD_PLAINTEXT + client.unfinished.len();
            scratch[start..][..records.len()].copy_from_slice(records);
            let length = client.process(scratch, records.len());
            scratch[..length].to_vec()
        })
    }

    #[tokio::test]
    async fn plaintext_survives_any_records_cuts_and_key_updates() {
        let mut rng = fastrand::Rng::with_seed(5);
        let (mut client, mut server) = pair().await;
        for _ in 0..20 {
            let mut sent = Vec::new();
            for _ in 0..12 {
                let length = rng.choice([1, 7, 1400, 16_384, 16_385, 40_000]).unwrap();
                let mut bytes = vec![0; length];
                rng.fill(&mut bytes);
                server.writer().write_all(&bytes).unwrap();
                sent.extend(bytes);
            }
            server.refresh_traffic_keys().unwrap();
            let (records, mut received) = (records(&mut server), Vec::new());
            let mut rest = &records[..];
            while !rest.is_empty() {
                let most = rng.choice([4, 20_000, buffer::MAX_BATCH]).unwrap();
                let piece = rest
                    .split_off(..rng.usize(1..=most).min(rest.len()))
                    .unwrap();
                received.extend(feed(&mut client, piece));
            }
            assert!(received == sent && client.unfinished.is_empty());
            assert_eq!(client.end, None);
        }
    }

    #[tokio::test]
    async fn the_plaintext_before_a_close_or_a_bad_record_is_kept() {
        for corrupt in [false, true] {
            let (mut client, mut server) = pair().await;
            server.writer().write_all(b"last words").unwrap();
            server.send_close_notify();
            let mut records = records(&mut server);
            *records.last_mut().unwrap() ^= u8::from(corrupt);
            assert_eq!(feed(&mut client, &records), b"last words");
            match client.end.take() {
                Some(Error::Broken(_)) => assert!(corrupt),
                end => assert_eq!((end, corrupt), (Some(Error::Closed), false)),
            }
        }
    }
}
