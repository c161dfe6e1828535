//! A TCP connection whose buffers count against the memory budget.

#![expect(unsafe_code, reason = "its account knows the socket by its number")]

use std::io::{self, ErrorKind, IoSlice};
use std::net::{IpAddr, SocketAddr};
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use socket2::{SockRef, Socket};
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::{TcpSocket, TcpStream};

use super::account::Account;
use super::buffers::{self, Direction};
use super::ledger::Ledger;

pub struct BudgetedStream {
    /// Declared first, so that it closes before the socket does.
    account: OpenAccount,
    stream: TcpStream,
}

struct OpenAccount(Arc<Account>);

impl Drop for OpenAccount {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl BudgetedStream {
    pub fn accepted(ledger: &Ledger, stream: TcpStream, device: IpAddr) -> Self {
        Self::new(OpenAccount(ledger.open(Some(device))), stream)
    }

    pub async fn connect(ledger: &Ledger, socket: Socket, to: SocketAddr) -> io::Result<Self> {
        let account = OpenAccount(ledger.open(None));
        if !account.0.grant_usual_buffer() {
            buffers::start_small(&socket)?;
        }
        let connecting = TcpSocket::from_std_stream(socket.into()).connect(to);
        Ok(Self::new(account, connecting.await?))
    }

    fn new(account: OpenAccount, stream: TcpStream) -> Self {
        // SAFETY: the account closes first, and only `register_here` replaces the stream.
        unsafe { account.0.attach(stream.as_raw_fd()) };
        Self { account, stream }
    }

    /// Has the current runtime watch the socket. If that fails, the one that did so far goes on.
    pub fn register_here(&mut self) {
        let copy = self.stream.as_fd().try_clone_to_owned();
        if let Ok(registered) = copy.and_then(|copy| TcpStream::from_std(copy.into())) {
            // SAFETY: as in `new`. The old descriptor is open until the next line.
            unsafe { self.account.0.attach(registered.as_raw_fd()) };
            self.stream = registered;
        }
    }

    /// In place of [`super::UNSENT_LIMIT`]. A failure only costs speed.
    pub fn set_unsent_limit(&self, bytes: usize) {
        if let Ok(limit) = u32::try_from(bytes)
            && SockRef::from(&self.stream)
                .set_tcp_notsent_lowat(limit)
                .is_ok()
        {
            self.account.0.set_unsent_limit(bytes);
        }
    }

    /// For bytes that have moved by other means than reading and writing this.
    pub fn record(&self, direction: Direction, bytes: usize) {
        self.account.0.record(direction, bytes);
    }

    /// Writes a packet that later writes cannot add to.
    #[cold]
    fn poll_write_apart(
        &self,
        cx: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let flags = libc::MSG_EOR | libc::MSG_NOSIGNAL;
        loop {
            ready!(self.stream.poll_write_ready(cx))?;
            let send = || SockRef::from(&self.stream).send_vectored_with_flags(pieces, flags);
            match self.stream.try_io(Interest::WRITABLE, send) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                outcome => return Poll::Ready(outcome),
            }
        }
    }
}

impl Deref for BudgetedStream {
    type Target = TcpStream;

    fn deref(&self) -> &TcpStream {
        &self.stream
    }
}

impl AsFd for BudgetedStream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

impl AsyncRead for BudgetedStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = into.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, into))?;
        self.record(Direction::Receive, into.filled().len() - before);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for BudgetedStream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let length = || pieces.iter().map(|piece| piece.len()).sum();
        let written = ready!(match pieces {
            _ if self.account.0.prepare_write(length) => self.poll_write_apart(cx, pieces),
            // `send` takes a shorter way through the kernel than `writev`.
            [only] => Pin::new(&mut self.stream).poll_write(cx, only),
            _ => Pin::new(&mut self.stream).poll_write_vectored(cx, pieces),
        })?;
        self.record(Direction::Send, written);
        Poll::Ready(Ok(written))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
