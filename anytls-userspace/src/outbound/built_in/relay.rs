//! Carries a flow directly, or refuses it.

use std::future::poll_fn;
use std::net::IpAddr;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{copy, sink};
use tokio::time::timeout;

use super::{tcp, udp};
use crate::config::Target;
use crate::flow::{Error, Failure, Flow};
use crate::net::socket::SocketOptions;
use crate::net::{BoxFuture, DirectResolver};
use crate::stats::Counters;

/// How long `REJECT-DROP` keeps a client waiting, unless it gives up first.
const DROP_LIMIT: Duration = Duration::from_mins(1);

pub struct BuiltIn {
    counters: Arc<Counters>,
    options: Mutex<Arc<SocketOptions>>,
}

impl BuiltIn {
    pub fn new(counters: Arc<Counters>) -> Self {
        Self {
            counters,
            options: Mutex::default(),
        }
    }

    pub fn apply(&self, options: &SocketOptions) {
        *self.options.lock() = Arc::new(options.clone());
    }

    pub fn options(&self) -> Arc<SocketOptions> {
        self.options.lock().clone()
    }

    /// Boxed, so that proxied flows do not hold room for it.
    pub fn relay<'a>(
        &'a self,
        target: &Target,
        flow: Flow,
        client: Option<IpAddr>,
        names: &'a dyn DirectResolver,
    ) -> BoxFuture<'a, Result<(), Failure>> {
        let options = self.options();
        match (target, flow) {
            (Target::Direct, Flow::Tcp(flow)) => {
                Box::pin(async move { tcp::relay(flow, client, names, &options).await })
            }
            (Target::Direct, Flow::Udp(flow)) => {
                Box::pin(async move { udp::relay(flow, names, &options, &self.counters).await })
            }
            (Target::RejectDrop, flow) => Box::pin(async {
                let _ = timeout(DROP_LIMIT, discard(flow)).await;
                Err(Error::Rejected.into())
            }),
            // Dropping the endpoint resets it.
            _ => Box::pin(async { Err(Error::Rejected.into()) }),
        }
    }
}

async fn discard(flow: Flow) {
    match flow {
        Flow::Tcp(mut flow) => drop(copy(&mut flow.endpoint, &mut sink()).await),
        Flow::Udp(mut flow) => {
            poll_fn(|cx| {
                while flow.endpoint.poll_take(cx, &mut |_| true).is_ready() {}
                Poll::<()>::Pending
            })
            .await;
        }
    }
}
