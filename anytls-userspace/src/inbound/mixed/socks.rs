//! SOCKS5 (RFC 1928), with user and password (RFC 1929).

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;

use super::address::{address_length, split_address};
use super::connection::{Connection, HANDSHAKE_LIMIT};
use super::datagrams;
use crate::flow::InboundKind;
use crate::inbound::client::ClientSocket;
use crate::net::Address;

pub const VERSION: u8 = 5;

const NO_PASSWORD: u8 = 0;
const PASSWORD: u8 = 2;
const NO_METHOD: u8 = 0xff;

const CONNECT: u8 = 1;
const UDP_ASSOCIATE: u8 = 3;

const SUCCEEDED: u8 = 0;
const UNKNOWN_COMMAND: u8 = 7;
const BAD_ADDRESS: u8 = 8;

const NOWHERE: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0);

pub async fn serve(connection: &Connection, mut stream: TcpStream) -> io::Result<()> {
    let knows = |credentials: &[u8]| connection.knows(credentials);
    let handshake = handshake(&mut stream, connection.needs_password(), knows);
    let request = Box::pin(timeout(HANDSHAKE_LIMIT, handshake)).await??;
    match request {
        // Success is claimed at once, so that the client's first bytes can open the stream.
        (CONNECT, Some(to)) => {
            reply(&mut stream, SUCCEEDED, NOWHERE).await?;
            let client = ClientSocket::new(stream, connection.source.ip());
            connection
                .inbound
                .carry_tcp(
                    InboundKind::Socks,
                    client,
                    connection.source,
                    to,
                    Vec::new(),
                )
                .await;
            Ok(())
        }
        (CONNECT, None) => reply(&mut stream, BAD_ADDRESS, NOWHERE).await,
        // The address in the request is often one from before a NAT, or none.
        (UDP_ASSOCIATE, _) => {
            let socket = UdpSocket::bind((stream.local_addr()?.ip().to_canonical(), 0)).await?;
            reply(&mut stream, SUCCEEDED, socket.local_addr()?).await?;
            Box::pin(datagrams::serve(connection, stream, socket)).await
        }
        _ => reply(&mut stream, UNKNOWN_COMMAND, NOWHERE).await,
    }
}

/// Returns the request. `knows` judges a `user:password`.
pub async fn handshake(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    needs_password: bool,
    knows: impl Fn(&[u8]) -> bool,
) -> io::Result<(u8, Option<Address>)> {
    stream.read_u8().await?;
    let offered = read_counted(stream).await?;
    let method = match needs_password {
        false if offered.contains(&NO_PASSWORD) => NO_PASSWORD,
        _ if offered.contains(&PASSWORD) => PASSWORD,
        _ => NO_METHOD,
    };
    stream.write_all(&[VERSION, method]).await?;
    let mut accepted = method == NO_PASSWORD;
    if method == PASSWORD {
        stream.read_u8().await?;
        let credentials = [read_counted(stream).await?, read_counted(stream).await?].join(&b':');
        accepted = !needs_password || knows(&credentials);
        stream.write_all(&[1, (!accepted).into()]).await?;
    }
    if !accepted {
        return Err(io::Error::other("the client gave no valid password"));
    }
    read_request(stream).await
}

/// Returns the command, and its address if that is valid.
async fn read_request(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<(u8, Option<Address>)> {
    let mut request = vec![0; 5];
    stream.read_exact(&mut request).await?;
    if request[0] != VERSION {
        return Err(io::Error::other("the request is not SOCKS5"));
    }
    if let Some(length) = address_length(&request[3..]) {
        request.resize(3 + length, 0);
        stream.read_exact(&mut request[5..]).await?;
    }
    Ok((
        request[1],
        split_address(&request[3..]).map(|(address, _)| address),
    ))
}

async fn read_counted(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; stream.read_u8().await?.into()];
    stream.read_exact(&mut bytes).await?;
    Ok(bytes)
}

async fn reply(stream: &mut TcpStream, code: u8, address: SocketAddr) -> io::Result<()> {
    let mut reply = vec![VERSION, code, 0];
    Address::Ip(address).encode(&mut reply);
    stream.write_all(&reply).await
}
