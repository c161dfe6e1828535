//! What a node's pool and its health checks learn of its server, and share.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::wire::padding::Scheme;
use crate::flow::Error;
use crate::net::tls::Concessions;

/// The server may change, and the refusal that led to them may have been forged.
const CONCESSION_TIME: Duration = Duration::from_hours(1);
const ECH_LIST_TIME: Duration = Duration::from_mins(10);

#[derive(Default)]
pub struct Remembered {
    /// The padding scheme that the server has sent.
    pub(super) scheme: Mutex<Option<Arc<Scheme>>>,
    concessions: Mutex<Option<(Concessions, Instant)>>,
    /// From DNS, and until when it is fresh. Held during a lookup, which a burst of dials shares.
    ech_list: tokio::sync::Mutex<Option<(Arc<[u8]>, Instant)>>,
}

impl Remembered {
    pub(super) fn concessions(&self) -> Concessions {
        let made = *self.concessions.lock();
        let fresh = made.filter(|(_, at)| at.elapsed() < CONCESSION_TIME);
        fresh.map(|(made, _)| made).unwrap_or_default()
    }

    /// Returns whether they are others than last time.
    pub(super) fn concede(&self, new: Concessions) -> bool {
        let old = self.concessions.lock().replace((new, Instant::now()));
        old.is_none_or(|(old, _)| old != new)
    }

    /// The last list serves on if `look_up` fails.
    pub(super) async fn ech_list(
        &self,
        look_up: impl Future<Output = Result<Vec<u8>, Error>>,
    ) -> Result<Arc<[u8]>, Error> {
        let mut known = self.ech_list.lock().await;
        let list = match &*known {
            Some((list, until)) if Instant::now() < *until => return Ok(list.clone()),
            Some((list, _)) => look_up.await.map_or_else(|_| list.clone(), Arc::from),
            None => look_up.await?.into(),
        };
        *known = Some((list.clone(), Instant::now() + ECH_LIST_TIME));
        Ok(list)
    }

    pub(super) async fn expire_ech_list(&self) {
        if let Some((_, until)) = &mut *self.ech_list.lock().await {
            *until = Instant::now();
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn concessions_lapse_and_are_news_only_once() {
        let remembered = Remembered::default();
        let made = Concessions {
            no_alpn: true,
            ..Concessions::default()
        };
        assert!(remembered.concede(made));
        assert_eq!(remembered.concessions(), made);
        advance(CONCESSION_TIME).await;
        assert_eq!(remembered.concessions(), Concessions::default());
        assert!(!remembered.concede(made));
    }

    #[tokio::test(start_paused = true)]
    async fn an_ech_list_is_renewed_when_old_or_refused_and_outlasts_dns() {
        let remembered = Remembered::default();
        let get = async |answer: Option<u8>| {
            let look_up = async { answer.map(|it| vec![it]).ok_or(Error::Timeout) };
            remembered.ech_list(look_up).await.ok().map(|list| list[0])
        };
        assert_eq!(get(None).await, None);
        assert_eq!(get(Some(1)).await, Some(1));
        assert_eq!(get(Some(2)).await, Some(1));
        advance(ECH_LIST_TIME).await;
        assert_eq!(get(None).await, Some(1));
        remembered.expire_ech_list().await;
        assert_eq!(get(Some(3)).await, Some(3));
    }
}
