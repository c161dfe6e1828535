//! TCP flows that the datapath has steered to us.

use std::io::{self, Read};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;
use tracing::debug;

use super::acceptor::{Accepted, Acceptor};
use super::arrival::{Arrival, is_domain};
use super::client::{ClientSocket, FIRST_READ};
use super::retry::Returnable;
use super::{Inbound, dns, sniffing};
use crate::config::Network;
use crate::flow::{Endpoint, Failure, Flow, InboundKind};
use crate::net::Address;

/// A client's first bytes follow its handshake closely, and are worth this wait: they share one
/// write with the stream's opening. A server that speaks first is heard that much later.
const FIRST_WAIT: Duration = Duration::from_millis(1);
/// Some servers end a stream alike when a site hangs up and when a dial times out. Only the latter
/// takes this long.
const SLOW_FAILURE: Duration = Duration::from_secs(2);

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
            let (mut client, destination, mut first) = match open(stream, source) {
                Ok(opened) => opened,
                Err(error) => return debug!("tcp from {source}: {error}"),
            };
            if first.is_empty()
                && let Ok(Err(error)) = timeout(FIRST_WAIT, client.read_first(&mut first)).await
            {
                return debug!("tcp from {source}: {error}");
            }
            if destination.port() == dns::PORT {
                match Box::pin(shared.intercept_stream(client, source, destination.ip(), first))
                    .await
                {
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
fn open(
    mut stream: std::net::TcpStream,
    source: SocketAddr,
) -> io::Result<(ClientSocket, SocketAddr, Vec<u8>)> {
    let local = stream.local_addr()?;
    // Before tokio has the socket, which would not try until the next turn of its loop.
    let mut first = [0; FIRST_READ];
    let length = match stream.read(&mut first) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0,
        read => read?,
    };
    let client = ClientSocket::new(tokio::net::TcpStream::from_std(stream)?, source.ip());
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
        let mut arrival = self.arrive(inbound_kind, Network::Tcp, source, destination);
        if self.wants_sniffing(&arrival) {
            let port = arrival.metadata.port;
            match Box::pin(sniffing::name(&mut client, port, &mut first)).await {
                Ok(Some(name)) => self.take_sniffed(&mut arrival, name, sniffing::kind(&first)),
                Ok(None) => {}
                Err(error) => return debug!("tcp {source} -> {}: {error}", arrival.asked),
            }
        }
        if self.needs_lookup(&arrival) {
            Box::pin(self.look_up(&mut arrival)).await;
        }
        loop {
            let choice = self.decide(&arrival);
            let destination = choice.destination.clone();
            let mut endpoint = Returnable::new(client);
            let returned = (destination == arrival.asked && self.may_retry_by_name(&arrival))
                .then(|| endpoint.ask_back(&first));
            let listed = self.list(&arrival, choice);
            let exit = &listed.record().exit;
            let flow = Flow::tcp(listed.meter(endpoint, &first), destination.clone(), first);
            let outcome = tokio::select! {
                biased;
                outcome = self.relay_tcp(&arrival, exit, flow) => outcome.map_err(|it| it.error),
                () = listed.closed() => return,
            };
            let Err(error) = outcome else {
                return debug!("tcp {source} -> {destination} via {exit}: closed");
            };
            debug!("tcp {source} -> {destination} via {exit}: {error}");
            listed.fail(&error);
            let is_slow = listed.record().opened.elapsed() >= SLOW_FAILURE;
            // A node without IPv6 fails at once.
            let is_ipv6 = arrival.metadata.address.is_some_and(|it| it.is_ipv6());
            let is_unreached =
                error.is_unreached() && (error.is_failed_dial() || is_slow || is_ipv6);
            let Some(returned) = returned.filter(|_| is_unreached) else {
                return;
            };
            let Ok(unanswered) = returned.await else {
                return;
            };
            (client, first) = unanswered;
            let is_safe_twice =
                error.is_failed_dial() || first.is_empty() || client.is_repeatable(&first);
            // A near node can fail before the client has said where it is going.
            let port = arrival.metadata.port;
            let name = Box::pin(sniffing::name(&mut client, port, &mut first)).await;
            if !(self.switch_to_name(&mut arrival, name.unwrap_or_default()) && is_safe_twice) {
                return;
            }
        }
    }

    /// Has this flow, and the next ones to its address, go by name. Returns whether it has one.
    fn switch_to_name(&self, arrival: &mut Arrival, sniffed: Option<Arc<str>>) -> bool {
        let name = sniffed.filter(|name| is_domain(name));
        let Some((name, address)) = name.zip(arrival.metadata.address) else {
            return false;
        };
        self.unreached.insert(address);
        arrival.metadata.name = Some(name.clone());
        arrival.name_for_node = Some(name);
        true
    }

    /// If a reload removes the exit before the flow has started, the new rules choose another.
    async fn relay_tcp(&self, arrival: &Arrival, exit: &str, flow: Flow) -> Result<(), Failure> {
        // Boxed, so that the flows that need no second try hold no room for one.
        let next = match self.relay(arrival, exit, flow).await {
            Ok(()) => return Ok(()),
            Err(failure) => Box::pin(self.reroute(arrival, exit.into(), failure)),
        };
        next.await
    }

    async fn reroute(
        &self,
        arrival: &Arrival,
        mut exit: String,
        mut failure: Failure,
    ) -> Result<(), Failure> {
        while let Some(target) = self.successor(arrival, &exit, &failure.error)
            && let Some(flow) = failure.undelivered.take()
        {
            exit = target.name().into();
            match self.relay(arrival, &exit, flow).await {
                Ok(()) => return Ok(()),
                Err(next) => failure = next,
            }
        }
        Err(failure)
    }
}
