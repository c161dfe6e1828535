//! TCP straight to its destination.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncWriteExt, copy_bidirectional};
use tokio::time::timeout;

use super::splice;
use crate::flow::{Error, Failure, Flow, TcpFlow};
use crate::net::dial::{CONNECT_LIMIT, connect_to_any};
use crate::net::socket::{self, BudgetedStream, SocketOptions};
use crate::net::{Address, DirectResolver};

const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_mins(5))
    .with_interval(Duration::from_secs(15));

pub async fn relay(
    mut flow: TcpFlow,
    client: Option<IpAddr>,
    names: &dyn DirectResolver,
    options: &SocketOptions,
) -> Result<(), Failure> {
    let connected = connect(&flow.destination, names, options);
    let connected = Box::pin(timeout(CONNECT_LIMIT, connected)).await;
    let mut remote = match connected.unwrap_or_else(|late| Err(late.into())) {
        Ok(remote) => remote,
        Err(error) => {
            let error = Error::Direct(error.to_string());
            return Err(Failure::undelivered(error, Flow::Tcp(flow)));
        }
    };
    // Services on loopback, our own controller among them, trust whoever reaches them. Judged by
    // the connection, since names and 0.0.0.0 lead there too.
    let is_loopback = |ip: IpAddr| ip.to_canonical().is_loopback();
    if client.is_some_and(|client| !is_loopback(client))
        && !remote.peer_addr().is_ok_and(|peer| !is_loopback(peer.ip()))
    {
        return Err(Error::Rejected.into());
    }
    if let Err(error) = carry(&mut flow, &mut remote).await {
        // Neither end may take a broken flow for a whole one.
        let _ = remote.set_zero_linger();
        return Err(error.into());
    }
    flow.endpoint.ended_cleanly();
    Ok(())
}

async fn carry(flow: &mut TcpFlow, remote: &mut BudgetedStream) -> Result<(), Error> {
    let failed = |error: io::Error| Error::Direct(error.to_string());
    (SockRef::from(&*remote).set_tcp_keepalive(&KEEPALIVE)).map_err(failed)?;
    (remote.write_all(&std::mem::take(&mut flow.first)).await).map_err(failed)?;
    if let Some(client) = flow.endpoint.spliced() {
        return splice::both_ways(client, remote).await;
    }
    let copied = copy_bidirectional(&mut flow.endpoint, remote).await;
    copied.map(drop).map_err(failed)
}

pub async fn connect(
    to: &Address,
    names: &dyn DirectResolver,
    options: &SocketOptions,
) -> io::Result<BudgetedStream> {
    let (name, port) = match to {
        Address::Ip(address) => return socket::connect(*address, options).await,
        Address::Name(name, port) => (name.as_str(), *port),
    };
    connect_to_any(&names.resolve(name).await?, port, options).await
}
