//! One query over UDP, from a port of its own.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::task::{Context, Poll};

use socket2::Type;
use tokio::io::Interest;
use tokio::net::UdpSocket;
use tokio::sync::mpsc;

use super::error::Error;
use super::path::Path;
use crate::config::Remote;
use crate::dns::message::{Answer, BadAnswer, Question};
use crate::flow::buffer::with_plain;
use crate::flow::{Datagram, DatagramEndpoint, Flow, Sharing};
use crate::net::Address;
use crate::net::socket::{self, SocketOptions};
use crate::outbound::{Affinity, Outbounds};

/// Replies that may wait to be read; only a stray one comes before the answer.
const MAX_WAITING: usize = 4;

pub async fn ask(
    remote: &Remote,
    question: &Question,
    device: IpAddr,
    path: Path<'_>,
) -> Result<Answer, Error> {
    let ip = match (remote.ip(), path) {
        (None, Path::Direct(_, names)) => names.resolve(&remote.host).await?.first().copied(),
        (ip, _) => ip,
    };
    let ip = ip.ok_or_else(|| io::Error::other("its name has no address"))?;
    let server = SocketAddr::new(ip, remote.port);
    match path {
        Path::Direct(options, _) => directly(server, question, options).await,
        Path::Through(outbounds, exit) => {
            through(server, question, device, outbounds, exit.name()).await
        }
    }
}

async fn directly(
    server: SocketAddr,
    question: &Question,
    options: &SocketOptions,
) -> Result<Answer, Error> {
    let id = new_id()?;
    let socket = socket::outgoing(server, Type::DGRAM, options)?;
    socket.connect(&server.into())?;
    socket.send(&question.encode(id))?;
    let socket = UdpSocket::from_std(socket.into())?;
    let receive = || {
        // A refusal comes as an error on the socket, with nothing to read.
        socket.take_error()?.map_or(Ok(()), Err)?;
        with_plain(|space| {
            let length = socket.try_recv(space)?;
            Ok(Answer::parse(question, id, &space[..length]))
        })
    };
    loop {
        match socket
            .async_io(Interest::READABLE | Interest::ERROR, receive)
            .await?
        {
            Err(BadAnswer::Unrelated) => {}
            outcome => return Ok(outcome?),
        }
    }
}

/// A stream for each query, so that the pool can repeat it elsewhere if its session is dead.
async fn through(
    server: SocketAddr,
    question: &Question,
    device: IpAddr,
    outbounds: &Outbounds,
    exit: &str,
) -> Result<Answer, Error> {
    let id = new_id()?;
    let (replies, mut received) = mpsc::channel(MAX_WAITING);
    let endpoint = Exchange {
        server,
        query: Some(question.encode(id)),
        replies,
    };
    let flow = Flow::udp(endpoint, Address::Ip(server), Sharing::Small);
    // The stream counts against the share of the device that asked.
    let affinity = Affinity {
        source: Some(device),
        ..Affinity::default()
    };
    let answered = async {
        loop {
            match Answer::parse(question, id, &received.recv().await?) {
                Err(BadAnswer::Unrelated) => {}
                outcome => return Some(outcome),
            }
        }
    };
    tokio::select! {
        biased;
        Some(outcome) = answered => Ok(outcome?),
        ended = outbounds.relay(exit, flow, affinity, outbounds) => Err(match ended {
            Ok(()) => io::Error::other("the node ended the stream").into(),
            Err(failure) => io::Error::other(failure.error).into(),
        }),
    }
}

/// The local end of a flow of one query.
struct Exchange {
    server: SocketAddr,
    query: Option<Vec<u8>>,
    replies: mpsc::Sender<Vec<u8>>,
}

impl DatagramEndpoint for Exchange {
    fn poll_take(
        &mut self,
        _: &mut Context<'_>,
        take: &mut dyn FnMut(Datagram<'_>) -> bool,
    ) -> Poll<()> {
        let Some(data) = &self.query.take() else {
            return Poll::Pending;
        };
        take(Datagram { peer: None, data });
        Poll::Ready(())
    }

    fn deliver(&mut self, source: Option<SocketAddr>, replies: &[&[u8]]) {
        for reply in replies.iter().filter(|_| source == Some(self.server)) {
            let _ = self.replies.try_send(reply.to_vec());
        }
    }

    fn is_repeatable(&self, _: u16, _: &[u8]) -> bool {
        true
    }
}

/// An id that no one else can predict.
fn new_id() -> io::Result<u16> {
    let random = ring::rand::generate(&ring::rand::SystemRandom::new());
    let random = random.map_err(|_| io::Error::other("the system has no randomness"))?;
    Ok(u16::from_be_bytes(random.expose()))
}
