//! One HTTP/1.1 connection, which carries a request at a time.

use std::error::Error as _;
use std::io;
use std::time::Duration;

use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::http1;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::error::Error;

/// How long a server may be silent before its answer and within it.
const SILENCE_LIMIT: Duration = Duration::from_secs(30);
/// Also the limit on an answer's headers.
const BUFFER_BYTES: usize = 64 * 1024;

/// Dropping it closes the connection.
pub struct Connection {
    sender: http1::SendRequest<Full<Bytes>>,
    _driver: AbortOnDropHandle<hyper::Result<()>>,
}

impl Connection {
    pub async fn open(stream: impl Io) -> Result<Self, Error> {
        // Boxed, so that the binary holds one copy of hyper's client.
        let stream: Box<dyn Io> = Box::new(stream);
        let (sender, driver) = http1::Builder::new()
            .max_buf_size(BUFFER_BYTES)
            .title_case_headers(true)
            .handshake(TokioIo::new(stream))
            .await?;
        Ok(Self {
            sender,
            _driver: AbortOnDropHandle::new(tokio::spawn(driver)),
        })
    }

    /// The request needs a `Host` header, and only a path for its URI. The answer's body may have
    /// `limit` bytes.
    pub async fn send(
        &mut self,
        request: Request<Bytes>,
        limit: usize,
    ) -> Result<Response<Vec<u8>>, Error> {
        let (head, body) = self.start(request).await?.into_parts();
        Ok(Response::from_parts(head, read_body(body, limit).await?))
    }

    /// Returns as soon as the answer's headers have come.
    pub async fn start(&mut self, request: Request<Bytes>) -> Result<Response<Incoming>, Error> {
        let exchange = async {
            self.sender.ready().await?;
            self.sender.send_request(request.map(Full::new)).await
        };
        Ok(timeout(SILENCE_LIMIT, exchange).await??)
    }
}

pub async fn read_body(mut body: Incoming, limit: usize) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    while let Some(data) = next_piece(&mut body).await? {
        if data.len() > limit - bytes.len() {
            return Err(Error::TooLarge(limit));
        }
        bytes.extend_from_slice(&data);
    }
    Ok(bytes)
}

pub(super) async fn next_piece(body: &mut Incoming) -> Result<Option<Bytes>, Error> {
    let frame = timeout(SILENCE_LIMIT, body.frame()).await?.transpose()?;
    Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
}

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Io for T {}

impl From<hyper::Error> for Error {
    fn from(error: hyper::Error) -> Self {
        // hyper's own words only say that the connection failed.
        let causes = std::iter::successors(error.source(), |&cause| cause.source());
        let cause = causes.last().map(ToString::to_string);
        Self::Io(io::Error::other(cause.unwrap_or_else(|| error.to_string())))
    }
}
