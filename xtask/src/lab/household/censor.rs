//! What the ISP does to the household's packets.

use crate::lab::{Dual, Lab, RESOLVER, far};

/// The first of the 16 far hosts that are blocked.
pub const BLOCKED_HOSTS: u8 = 16;
/// The first of the 16 far hosts that are in the household's own country.
pub const HOME_HOSTS: u8 = 32;
/// What the household's resolvers give for a blocked name. Nothing answers there, for anyone.
pub const FALSE_ADDRESS: Dual = far(99);
pub const HONEST_RESOLVER: Dual = far(54);

/// Plain DNS to any address is answered by the ISP's resolver. The honest resolver's other ports
/// are blocked, like the blocked sites.
pub fn install(lab: &Lab) {
    let blocked = far(BLOCKED_HOSTS);
    lab.internet.nft(&format!(
        "table inet censor {{
            counter dropped {{}}
            chain lie {{
                type nat hook prerouting priority dstnat
                iifname eth0 meta l4proto {{ tcp, udp }} th dport 53 dnat ip to {}
                iifname eth0 meta l4proto {{ tcp, udp }} th dport 53 dnat ip6 to {}
            }}
            chain block {{
                type filter hook prerouting priority filter
                iifname eth0 ip daddr {{ {}/28, {} }} counter name dropped drop
                iifname eth0 ip6 daddr {{ {}/124, {} }} counter name dropped drop
                ip daddr {} counter name dropped drop
                ip6 daddr {} counter name dropped drop
            }}
        }}",
        RESOLVER.v4,
        RESOLVER.v6,
        blocked.v4,
        HONEST_RESOLVER.v4,
        blocked.v6,
        HONEST_RESOLVER.v6,
        FALSE_ADDRESS.v4,
        FALSE_ADDRESS.v6,
    ));
}

pub fn dropped(lab: &Lab) -> u64 {
    let listed = lab.internet.sh("nft list counter inet censor dropped");
    let mut words = listed.split_whitespace().skip_while(|it| *it != "packets");
    let packets = words.nth(1).and_then(|count| count.parse().ok());
    packets.expect("a counter")
}
