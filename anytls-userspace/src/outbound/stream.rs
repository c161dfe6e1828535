//! The daemon's own flows, through any target that a rule could name.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use tokio::time::timeout;
use tokio_util::either::Either;

use super::built_in;
use super::group::Affinity;
use super::relay::Outbounds;
use super::tunnel::Tunnel;
use crate::config::Target;
use crate::flow::{Error, Failure, Flow};
use crate::net::dial::CONNECT_LIMIT;
use crate::net::socket::BudgetedStream;
use crate::net::{Address, BoxFuture, DirectResolver};

pub type Stream = Either<BudgetedStream, Tunnel>;

impl Outbounds {
    pub async fn connect(self: &Arc<Self>, via: &Target, to: Address) -> io::Result<Stream> {
        match self.resolve(via.clone()) {
            Target::Proxy(exit) => {
                let outbounds = self.clone();
                Ok(Either::Right(Tunnel::open(|far| async move {
                    let flow = Flow::tcp(far, to, Vec::new());
                    let relayed = outbounds.relay_own(&exit, flow).await;
                    relayed.map_err(|failure| failure.error)
                })))
            }
            Target::Direct => Ok(Either::Left(
                timeout(
                    CONNECT_LIMIT,
                    built_in::connect(&to, &**self, &self.built_in.options()),
                )
                .await??,
            )),
            Target::Reject | Target::RejectDrop | Target::Pass(_) => {
                Err(io::Error::other(Error::Rejected))
            }
        }
    }

    /// Carries a flow of the daemon's own through the exit called `name`.
    pub async fn relay_own(&self, name: &str, flow: Flow) -> Result<(), Failure> {
        self.relay(name, flow, Affinity::default(), self).await
    }
}

/// The daemon's own flows look names up as for nodes, which works while there is no node yet.
impl DirectResolver for Outbounds {
    fn resolve<'a>(&'a self, name: &'a str) -> BoxFuture<'a, io::Result<Vec<IpAddr>>> {
        Box::pin(async move { self.resolver.resolve(name, &self.built_in.options()).await })
    }
}
