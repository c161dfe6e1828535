//! Hands an answer's body to code that reads from a blocking stream, a piece at a time.

use std::io::{self, BufRead, BufReader, Read};

use flate2::bufread::MultiGzDecoder;
use hyper::body::{Buf, Bytes, Incoming};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

use super::connection::next_piece;
use super::error::Error;
use crate::memory::download;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// Runs `read` on another thread. `limit` holds before and after gzip. A body that is cut short or
/// too large is an error, whatever `read` has made of it.
pub async fn consume<T: Send + 'static>(
    mut body: Incoming,
    limit: usize,
    read: impl FnOnce(&mut dyn BufRead) -> T + Send + 'static,
) -> Result<T, Error> {
    let (sender, receiver) = mpsc::channel(2);
    let reading = spawn_blocking(move || {
        let pieces = Pieces {
            receiver,
            current: Some(Bytes::new()),
        };
        download::watch(|| inflate(pieces, limit, read))?
    });
    let feed = async move {
        let mut room = limit;
        loop {
            let piece = tokio::select! {
                piece = next_piece(&mut body) => piece?,
                () = sender.closed() => return Ok(()),
            };
            let size = piece.as_ref().map_or(0, Bytes::len);
            room = room.checked_sub(size).ok_or(Error::TooLarge(limit))?;
            let is_end = piece.is_none();
            if sender.send(piece).await.is_err() || is_end {
                return Ok(());
            }
        }
    };
    let transfer: Result<(), Error> = feed.await;
    let outcome = reading.await.map_err(io::Error::from)?;
    transfer.and(outcome)
}

/// The end is a `None`, so that a sender which gives up cannot pass for one.
struct Pieces {
    receiver: mpsc::Receiver<Option<Bytes>>,
    current: Option<Bytes>,
}

impl Read for Pieces {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current.as_ref().is_some_and(Bytes::is_empty) {
            let next = self.receiver.blocking_recv();
            self.current = next.ok_or(io::ErrorKind::ConnectionAborted)?;
        }
        let count = match &mut self.current {
            Some(piece) => piece.reader().read(buffer)?,
            None => 0,
        };
        download::progress(count)?;
        Ok(count)
    }
}

/// Goes by the content: servers send gzip unannounced, and announce it without sending it.
fn inflate<T>(
    mut input: impl Read,
    limit: usize,
    read: impl FnOnce(&mut dyn BufRead) -> T,
) -> Result<T, Error> {
    let mut start = Vec::new();
    input.by_ref().take(2).read_to_end(&mut start)?;
    let mut input = BufReader::new(Read::chain(start.as_slice(), input));
    if start != GZIP_MAGIC {
        return Ok(read(&mut input));
    }
    let mut plain = BufReader::new(Inflated {
        decoder: MultiGzDecoder::new(input),
        limit,
        count: 0,
        fault: None,
    });
    let outcome = read(&mut plain);
    plain.into_inner().fault.map_or(Ok(outcome), Err)
}

struct Inflated<R> {
    decoder: MultiGzDecoder<R>,
    limit: usize,
    count: usize,
    fault: Option<Error>,
}

impl<R: BufRead> Read for Inflated<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.fault.is_none() {
            match self.decoder.read(buffer) {
                Ok(count) if count <= self.limit - self.count => {
                    self.count += count;
                    download::progress(count)?;
                    return Ok(count);
                }
                Ok(_) => self.fault = Some(Error::TooLarge(self.limit)),
                Err(_) => self.fault = Some(Error::Gzip),
            }
        }
        Err(io::ErrorKind::InvalidData.into())
    }
}
