//! The end of a flow whose stream has finished: its last bytes reach the client, then its end.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncWriteExt, ReadBuf};
use tokio::time::{Instant, sleep, timeout};

use super::session::STALL_LIMIT;
use crate::flow::buffer::{self, Spill};
use crate::flow::{Endpoint, Error};

/// How long a client that has received everything gets to close its own side.
const GRACE: Duration = Duration::from_secs(2);

pub async fn finish(
    mut endpoint: Box<dyn Endpoint>,
    mut rest: Spill,
    client_done: bool,
    complete: bool,
) -> Result<(), Error> {
    let gone = |error: io::Error| Error::Client(error.kind());
    while !rest.is_empty() {
        // Boxed, so that every open flow does not carry the room for these timers.
        let written = Box::pin(timeout(STALL_LIMIT, endpoint.write(rest.bytes()))).await;
        match written.map_err(|_| Error::Stalled)?.map_err(gone)? {
            0 => return Err(Error::Client(io::ErrorKind::WriteZero)),
            count => rest.consume(count),
        }
    }
    drop(rest);
    if !complete {
        // Dropping the endpoint resets it, so a reply that we cut short cannot pass for a whole one.
        if !endpoint.is_drained() {
            Box::pin(wait_until_drained(endpoint)).await;
        }
        return Ok(());
    }
    endpoint.ended_cleanly();
    if !client_done {
        endpoint.shutdown().await.map_err(gone)?;
        Box::pin(discard_input(endpoint)).await;
    }
    Ok(())
}

/// A reset would destroy the bytes that the client has yet to receive.
async fn wait_until_drained(mut endpoint: Box<dyn Endpoint>) {
    let give_up = Instant::now() + STALL_LIMIT;
    while endpoint.check().is_ok() && !endpoint.is_drained() && Instant::now() < give_up {
        sleep(GRACE).await;
    }
}

/// Input that meets a closed socket draws a reset, which would destroy the reply's tail.
async fn discard_input(mut endpoint: Box<dyn Endpoint>) {
    let give_up = Instant::now() + STALL_LIMIT;
    loop {
        let to_end = poll_fn(|cx| {
            buffer::with_plain(|scratch| {
                loop {
                    let mut space = ReadBuf::new(scratch);
                    if ready!(Pin::new(&mut *endpoint).poll_read(cx, &mut space)).is_err()
                        || space.filled().is_empty()
                    {
                        return Poll::Ready(());
                    }
                }
            })
        });
        if timeout(GRACE, to_end).await.is_ok()
            || endpoint.is_drained()
            || Instant::now() >= give_up
        {
            return;
        }
    }
}
