//! A counter on the WAN, for packets that should have gone through a node.

use super::{Lab, ORIGIN};

impl Lab {
    /// Counts the packets for `ORIGIN` that come in from the router, and so not through the tunnel.
    pub fn watch_for_leaks(&self) {
        self.internet.nft(&format!(
            "table inet watch {{
                counter leaked {{}}
                chain leaks {{
                    type filter hook prerouting priority -500
                    iifname != lo ip daddr {} counter name leaked
                    iifname != lo ip6 daddr {} counter name leaked
                }}
            }}",
            ORIGIN.v4, ORIGIN.v6
        ));
    }

    pub fn leaks(&self) -> u64 {
        let listed = self.internet.sh("nft list counter inet watch leaked");
        let mut words = listed.split_whitespace().skip_while(|it| *it != "packets");
        let packets = words.nth(1).and_then(|count| count.parse().ok());
        packets.expect("a counter")
    }
}
