//! TCP flows that the datapath has steered to us.

use std::io::{self, Read};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tracing::debug;

use super::Inbound;
use super::acceptor::{Accepted, Acceptor};
use super::choice::Request;
use super::client::Client;
use crate::anytls::wire::address::Address;
use crate::anytls::{Error, Failure, Flow};
use crate::config::Network;

/// Holds a post-quantum ClientHello.
const FIRST_READ: usize = 4096;
const ATTEMPTS: usize = 3;
const RELOAD_GAP: Duration = Duration::from_millis(20);

pub async fn serve(inbound: Arc<Inbound>, mut acceptor: Acceptor) {
    loop {
        let Accepted {
            stream,
            source,
            pass,
        } = acceptor.next(&inbound).await;
        let shared = inbound.clone();
        inbound.spawn(async move {
            let _pass = pass;
            match open(stream) {
                Ok((client, destination, first)) => {
                    let destination = Address::Ip(destination);
                    shared.carry_tcp(client, source, destination, first).await;
                }
                Err(error) => debug!("tcp from {source}: {error}"),
            }
        });
    }
}

/// Returns the client, where it was going, and the bytes that it has sent already.
fn open(mut stream: std::net::TcpStream) -> io::Result<(Client, SocketAddr, Vec<u8>)> {
    let local = stream.local_addr()?;
    // Bytes that are here now can share one write with the stream's opening.
    let mut first = [0; FIRST_READ];
    let length = match stream.read(&mut first) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0,
        read => read?,
    };
    let client = Client::new(tokio::net::TcpStream::from_std(stream)?);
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
        client: Client,
        source: SocketAddr,
        destination: Address,
        first: Vec<u8>,
    ) {
        let mut request = Request::new(Network::Tcp, source, &destination);
        if let Address::Name(name, _) = &destination
            && self.ask(&request, |router, flow| router.needs_address(&flow))
        {
            let found = Box::pin(self.resolve(name.as_str())).await;
            request.address = found.unwrap_or_default().first().copied();
        }
        let mut flow = Flow {
            first,
            ..Flow::tcp(client, destination.clone())
        };
        for _ in 0..ATTEMPTS {
            let choice = self.decide(&request);
            let exit = choice.target.name();
            match self.outbounds.relay(exit, flow).await {
                Ok(()) => return debug!("tcp {source} -> {destination} via {exit}: closed"),
                // A reload has removed the exit, and is about to bring the rules that do without it.
                Err(Failure {
                    error: Error::Retired,
                    undelivered: Some(back),
                }) => flow = back,
                Err(Failure { error, .. }) => {
                    return debug!("tcp {source} -> {destination} via {exit}: {error}");
                }
            }
            Box::pin(tokio::time::sleep(RELOAD_GAP)).await;
        }
        debug!("tcp {source} -> {destination}: its rule has just changed");
    }
}
