//! Attempts that start one after another, of which the first success counts.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::BoxFuture;

/// Starts the next attempt after `head_start`, or as soon as one fails. Returns the winner's
/// index and result, or the first error; `None` if there was nothing to try.
pub async fn race<'a, T, E>(
    count: usize,
    head_start: Duration,
    mut start: impl FnMut(usize) -> BoxFuture<'a, Result<T, E>>,
) -> Option<Result<(usize, T), E>> {
    let mut waiting = 0..count;
    let mut running = Vec::new();
    let mut first_error = None;
    let mut timer = pin!(sleep(head_start));
    let mut is_due = true;
    poll_fn(|cx| {
        loop {
            if std::mem::take(&mut is_due) {
                running.extend(waiting.next().map(|index| (index, start(index))));
                timer.as_mut().reset(Instant::now() + head_start);
            }
            let mut place = 0;
            while let Some((index, attempt)) = running.get_mut(place) {
                match attempt.as_mut().poll(cx) {
                    Poll::Ready(Ok(value)) => return Poll::Ready(Some(Ok((*index, value)))),
                    Poll::Ready(Err(error)) => {
                        first_error.get_or_insert(error);
                        drop(running.remove(place));
                        is_due = true;
                    }
                    Poll::Pending => place += 1,
                }
            }
            match waiting.clone().next() {
                None if running.is_empty() => return Poll::Ready(first_error.take().map(Err)),
                Some(_) if is_due || timer.as_mut().poll(cx).is_ready() => is_due = true,
                _ => return Poll::Pending,
            }
        }
    })
    .await
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each attempt takes so many milliseconds, and then succeeds or fails.
    async fn run(attempts: &[(u64, bool)]) -> (Result<usize, u64>, u128) {
        let start = Instant::now();
        let outcome = race(attempts.len(), Duration::from_millis(100), |index| {
            let (time, succeeds) = attempts[index];
            Box::pin(async move {
                sleep(Duration::from_millis(time)).await;
                if succeeds { Ok(()) } else { Err(time) }
            })
        });
        let outcome = outcome.await.unwrap();
        (
            outcome.map(|(index, ())| index),
            start.elapsed().as_millis(),
        )
    }

    #[tokio::test(start_paused = true)]
    async fn the_next_attempt_starts_on_failure_or_delay() {
        assert_eq!(run(&[(50, true), (1, true)]).await, (Ok(0), 50));
        assert_eq!(run(&[(900, true), (10, true)]).await, (Ok(1), 110));
        assert_eq!(run(&[(150, true), (90, true)]).await, (Ok(0), 150));
        assert_eq!(run(&[(5, false), (10, true)]).await, (Ok(1), 15));
        assert_eq!(run(&[(300, true), (10, false)]).await, (Ok(0), 300));
        assert_eq!(run(&[(5, false), (7, false)]).await, (Err(5), 12));
    }
}
