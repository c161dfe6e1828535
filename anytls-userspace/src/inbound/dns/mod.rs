//! Takes DNS queries from clients: those meant for outside resolvers, and those to `dns.listen`.

mod listener;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tracing::warn;

pub use listener::DnsListener;

use super::Inbound;
use super::client::ClientSocket;
use crate::dns::{self, Carrier, Entrance, Query};
use crate::flow::Endpoint;
use crate::route;

pub const PORT: u16 = 53;
const MAX_QUERY_BYTES: u16 = 4096;
/// Queries that may wait for their answers on one connection.
const MAX_PIPELINED: usize = 64;
/// How long a connection may be silent, or leave a reply unread.
const IDLE_LIMIT: Duration = Duration::from_secs(10);

impl Inbound {
    /// The query in a LAN client's message to port 53, if it is ours to answer.
    pub(super) fn intercept(
        &self,
        client: IpAddr,
        server: IpAddr,
        message: &[u8],
    ) -> Option<Query> {
        let message = self.dns.intercepts(client, server).then_some(message)?;
        Query::parse(message).filter(|query| self.dns.takes(client, query))
    }

    /// Answers in the background, unless too many are waiting.
    pub(super) fn answer(
        self: &Arc<Self>,
        query: Query,
        (client, entrance, carrier): (IpAddr, Entrance, Carrier),
        send: impl FnOnce(Vec<u8>) + Send + 'static,
    ) {
        let Some(permit) = self.dns_admission.admit(client) else {
            warn!("refusing DNS queries from {client}: too many are waiting");
            return send(query.failure());
        };
        let inbound = self.clone();
        self.spawn(async move {
            let _permit = permit;
            let device = inbound.datapath.as_ref().and_then(|it| it.client(client));
            let asker = route::Asker {
                address: client,
                mac: device.as_ref().and_then(|device| device.mac),
                interface: device.as_ref().map(|device| &*device.interface),
            };
            // A forwarder on the router asks for devices that we cannot tell apart.
            let is_router = inbound.dns.is_router(client);
            let asker = (!client.is_loopback() && !is_router).then_some(&asker);
            let entrance = if is_router {
                Entrance::Listener
            } else {
                entrance
            };
            send(inbound.dns.answer(&query, asker, entrance, carrier).await);
        });
    }

    /// Serves a connection to an outside port 53, or returns it with all that was read from it.
    pub(super) async fn intercept_stream(
        self: &Arc<Self>,
        mut client: ClientSocket,
        source: SocketAddr,
        server: IpAddr,
        mut first: Vec<u8>,
    ) -> Option<(ClientSocket, Vec<u8>)> {
        if !self.dns.intercepts(source.ip(), server) {
            return Some((client, first));
        }
        let read = timeout(IDLE_LIMIT, read_first(&mut client, &mut first)).await;
        match read.unwrap_or(Ok(None)).ok()? {
            Some(end)
                if self
                    .intercept(source.ip(), server, &first[2..end])
                    .is_some() =>
            {
                (self.converse(client, source.ip(), &first, Entrance::Intercepted)).await;
                None
            }
            _ => Some((client, first)),
        }
    }

    /// Answers a connection's queries as their answers come, in any order.
    async fn converse(
        self: &Arc<Self>,
        mut client: ClientSocket,
        source: IpAddr,
        first: &[u8],
        entrance: Entrance,
    ) {
        client.ended_cleanly();
        let (reader, mut writer) = tokio::io::split(client);
        let mut reader = first.chain(reader);
        let (replies, mut ready) = mpsc::channel(MAX_PIPELINED);
        let read = async move {
            while let Ok(slot) = replies.clone().reserve_owned().await
                && let Ok(Ok(message)) =
                    timeout(IDLE_LIMIT, dns::read_framed(&mut reader, MAX_QUERY_BYTES)).await
            {
                let send = move |reply| drop(slot.send(reply));
                match Query::parse(&message) {
                    Some(query) => self.answer(query, (source, entrance, Carrier::Stream), send),
                    None => dns::refusal(&message).map_or((), send),
                }
            }
            Ok(())
        };
        let write = async {
            while let Some(reply) = ready.recv().await {
                timeout(IDLE_LIMIT, writer.write_all(&dns::framed(&reply))).await??;
            }
            io::Result::Ok(())
        };
        let _ = tokio::try_join!(read, write);
    }
}

/// Reads until `bytes` hold a whole message, and returns its end; `None` if they never will.
async fn read_first(client: &mut ClientSocket, bytes: &mut Vec<u8>) -> io::Result<Option<usize>> {
    loop {
        match bytes.first_chunk().copied().map(u16::from_be_bytes) {
            Some(length) if length > MAX_QUERY_BYTES => return Ok(None),
            Some(length) if bytes.len() >= 2 + usize::from(length) => {
                return Ok(Some(2 + usize::from(length)));
            }
            _ if client.read_buf(bytes).await? == 0 => return Ok(None),
            _ => {}
        }
    }
}
