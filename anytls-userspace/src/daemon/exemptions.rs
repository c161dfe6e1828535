//! Keeps the nodes' own addresses direct, so that a device with a client of its own is not
//! tunnelled twice. Whoever writes a subscription chooses those addresses, so each must earn it.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout_at};
use tracing::warn;

use crate::config::{Condition, Network};
use crate::cores::on_the_second;
use crate::datapath::Datapath;
use crate::flow::{InboundKind, Metadata};
use crate::net::Address;
use crate::outbound::Exits;
use crate::route::{Router, RuleSet};

/// The shortest and the longest time between two looks.
const PAUSE: Duration = Duration::from_millis(100);
const PERIOD: Duration = Duration::from_secs(2);

pub async fn exempt_nodes(exits: Arc<Exits>, router: Arc<Router>, datapath: Arc<Datapath>) {
    let (mut proved, mut written) = (BTreeSet::new(), Vec::new());
    loop {
        let next = on_the_second(Instant::now() + PERIOD);
        let has_changed = timeout_at(next, exits.endpoints_changed()).await.is_ok();
        let current = exits.endpoints();
        proved.retain(|endpoint| current.contains(endpoint));
        if proved.len() < current.len() {
            let sessions = exits.pools().into_iter().flat_map(|pool| pool.sessions());
            // Only an AnyTLS server sends a stream's data.
            let served = sessions.filter(|session| session.bytes_down > 0);
            proved.extend(
                served
                    .map(|it| it.socket.remote)
                    .filter(|it| current.contains(it)),
            );
        }
        let rule_set = router.rule_set();
        let wanted = proved
            .iter()
            .copied()
            .filter(|it| !is_named(&rule_set, *it));
        let wanted: Vec<_> = wanted.collect();
        if wanted != written {
            let datapath = datapath.clone();
            let write = move || datapath.set_node_endpoints(&wanted).map(|()| wanted);
            match spawn_blocking(write).await {
                Ok(Ok(now)) => written = now,
                Ok(Err(error)) => {
                    warn!("cannot exempt the nodes' addresses from proxying: {error:#}");
                }
                Err(_) => return,
            }
        }
        if has_changed {
            sleep(PAUSE).await;
        }
    }
}

/// Whether a rule other than `MATCH` has, or after sniffing could have, a say about flows to it.
fn is_named(rule_set: &RuleSet, endpoint: SocketAddr) -> bool {
    let anyone = (Ipv4Addr::UNSPECIFIED, 0).into();
    let flow = Metadata::new(
        InboundKind::Lan,
        Network::Tcp,
        anyone,
        &Address::Ip(endpoint),
    );
    let rule = rule_set.decide(&flow).rule;
    rule.is_some_and(|index| rule_set.rules()[index].condition != Condition::ALWAYS)
        || (rule_set.sniffs_unknown() && rule_set.depends_on_name(&flow))
}
