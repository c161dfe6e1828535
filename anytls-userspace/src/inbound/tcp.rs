//! TCP flows that the datapath has steered to us.

use std::io::{self, Read};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;
use tracing::debug;

use super::acceptor::{Accepted, Acceptor};
use super::choice::affinity;
use super::client::{ClientSocket, FIRST_READ};
use super::{Inbound, dns, sniffing};
use crate::config::Network;
use crate::flow::{Endpoint, Error, Failure, Flow, InboundKind, Metadata};
use crate::net::Address;

/// A client's first bytes follow its handshake closely, and are worth this wait: they share one
/// write with the stream's opening. A server that speaks first is heard that much later.
const FIRST_WAIT: Duration = Duration::from_millis(1);
const RELOAD_GAP: Duration = Duration::from_millis(50);

pub async fn serve(inbound: Arc<Inbound>, mut acceptor: Acceptor) {
    loop {
        let Accepted {
            stream,
            source,
            permit,
        } = acceptor.next(&inbound).await;
        let shared = inbound.clone();
        inbound.spawn(async move {
            let _permit = permit;
            let (mut client, destination, mut first) = match open(stream) {
                Ok(opened) => opened,
                Err(error) => return debug!("tcp from {source}: {error}"),
            };
            if first.is_empty()
                && let Ok(Err(error)) = timeout(FIRST_WAIT, client.read_first(&mut first)).await
            {
                return debug!("tcp from {source}: {error}");
            }
            if destination.port() == dns::PORT {
                match Box::pin(shared.intercept_stream(client, source, first)).await {
                    Some(back) => (client, first) = back,
                    None => return,
                }
            }
            let destination = Address::Ip(destination);
            (shared.carry_tcp(InboundKind::Lan, client, source, destination, first)).await;
        });
    }
}

/// Returns the client, where it was going, and the bytes that it has sent already.
fn open(mut stream: std::net::TcpStream) -> io::Result<(ClientSocket, SocketAddr, Vec<u8>)> {
    let local = stream.local_addr()?;
    // Before tokio has the socket, which would not try until the next turn of its loop.
    let mut first = [0; FIRST_READ];
    let length = match stream.read(&mut first) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0,
        read => read?,
    };
    let client = ClientSocket::new(tokio::net::TcpStream::from_std(stream)?);
    Ok((
        client,
        SocketAddr::new(local.ip().to_canonical(), local.port()),
        first[..length].to_vec(),
    ))
}

impl Inbound {
    /// Decides where a flow goes and carries it there. `first` has been read from `client`.
    pub(super) async fn carry_tcp(
        &self,
        inbound_kind: InboundKind,
        mut client: impl Endpoint,
        source: SocketAddr,
        destination: Address,
        mut first: Vec<u8>,
    ) {
        let mut metadata = self.describe(inbound_kind, Network::Tcp, source, &destination);
        if let Address::Name(name, _) = &destination
            && self.router.rule_set().needs_address(&metadata)
        {
            let found = Box::pin(self.resolve(name.as_str())).await;
            metadata.address = found.unwrap_or_default().first().copied();
        } else if metadata.name.is_none() && self.wants_name(&metadata) {
            match Box::pin(sniffing::name(&mut client, metadata.port, &mut first)).await {
                Ok(name) => metadata.name = name,
                Err(error) => return debug!("tcp {source} -> {destination}: {error}"),
            }
        }
        let listed = self.list(&metadata, self.decide(&metadata));
        let client = listed.meter(client, &first);
        let flow = Flow::tcp(client, destination.clone(), first);
        let exit = &listed.record().exit;
        let outcome = tokio::select! {
            biased;
            outcome = self.outbounds.relay(exit, flow, affinity(&metadata), &*self.dns) => outcome,
            () = listed.closed() => return,
        };
        let outcome = match outcome {
            Err(Failure {
                error: Error::NoExit,
                undelivered: Some(flow),
            }) => tokio::select! {
                outcome = Box::pin(self.reroute(&metadata, flow)) => outcome,
                () = listed.closed() => return,
            },
            outcome => outcome,
        };
        match outcome {
            Ok(()) => debug!("tcp {source} -> {destination} via {exit}: closed"),
            Err(Failure { error, .. }) => {
                debug!("tcp {source} -> {destination} via {exit}: {error}");
            }
        }
    }

    /// For a flow whose exit a reload has removed, just before bringing rules that do without it.
    async fn reroute(&self, metadata: &Metadata, flow: Flow) -> Result<(), Failure> {
        tokio::time::sleep(RELOAD_GAP).await;
        let target = self.decide(metadata).target;
        self.outbounds
            .relay(target.name(), flow, affinity(metadata), &*self.dns)
            .await
    }
}
