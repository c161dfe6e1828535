//! One query over UDP, from a port of its own.

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use socket2::Type;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::UdpSocket;
use tokio::sync::mpsc;

use super::{Error, Way, new_id};
use crate::anytls::DatagramSink;
use crate::anytls::wire::uot;
use crate::config::Remote;
use crate::dns::message::{Answer, BadAnswer, Question};
use crate::flow::buffer::with_plain;
use crate::flow::{Destination, Endpoint, Flow, Sharing};
use crate::net::socket::{self, SocketOptions};
use crate::outbound::{Affinity, Outbounds};
use crate::stats::Gauge;

/// Replies that may wait to be read; only a stray one comes before the answer.
const MAX_WAITING: usize = 4;

pub async fn ask(remote: &Remote, question: &Question, way: Way<'_>) -> Result<Answer, Error> {
    let ip = match (remote.ip(), way) {
        (None, Way::Direct(_, hosts)) => hosts.resolve(&remote.host).await?.first().copied(),
        (ip, _) => ip,
    };
    let ip = ip.ok_or_else(|| io::Error::other("its name has no address"))?;
    let server = SocketAddr::new(ip, remote.port);
    match way {
        Way::Direct(options, _) => directly(server, question, options).await,
        Way::Through(outbounds, exit) => through(server, question, outbounds, exit.name()).await,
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
    outbounds: &Arc<Outbounds>,
    exit: &str,
) -> Result<Answer, Error> {
    let id = new_id()?;
    let query = question.encode(id);
    let header = uot::Header::new(server, query.len().try_into().map_err(io::Error::other)?);
    let (replies, mut received) = mpsc::channel(MAX_WAITING);
    let flow = Flow {
        endpoint: Box::new(Listener {
            server,
            sink: DatagramSink::new(&Gauge::default()),
            replies,
        }),
        destination: Destination::Udp(server),
        sharing: Sharing::Small,
        first: [header.bytes(), &query].concat(),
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
        ended = outbounds.relay(exit, flow, Affinity::default()) => Err(match ended {
            Ok(()) => io::Error::other("the node ended the stream").into(),
            Err(failure) => io::Error::other(failure.error).into(),
        }),
    }
}

/// The local end of a stream whose only datagram has been sent.
struct Listener {
    server: SocketAddr,
    sink: DatagramSink,
    replies: mpsc::Sender<Vec<u8>>,
}

impl Endpoint for Listener {
    fn is_repeatable(&self, _: &[u8]) -> bool {
        true
    }
}

impl AsyncRead for Listener {
    fn poll_read(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        _: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Poll::Pending
    }
}

impl AsyncWrite for Listener {
    fn poll_write(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let Self {
            server,
            sink,
            replies,
        } = self.get_mut();
        let fed = sink.feed(&[IoSlice::new(bytes)], |source, run| {
            for reply in run.iter().filter(|_| source == Some(*server)) {
                let _ = replies.try_send(reply.to_vec());
            }
        });
        Poll::Ready(fed.map(|()| bytes.len()).map_err(io::Error::other))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// Fails, so that nobody waits for input that never comes.
    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into()))
    }
}
