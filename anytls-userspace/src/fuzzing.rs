//! Every parser of input from strangers, with what must hold for it. Only tests and
//! `cargo xtask fuzz` compile this.

use crate::{anytls, config, dns, inbound, net, route, sniff};

pub struct FuzzTarget {
    pub name: &'static str,
    /// Panics if the input shows a fault.
    pub check: fn(&[u8]),
    /// Inputs that get past the first checks.
    pub seeds: &'static [&'static [u8]],
}

const fn target(
    name: &'static str,
    check: fn(&[u8]),
    seeds: &'static [&'static [u8]],
) -> FuzzTarget {
    FuzzTarget { name, check, seeds }
}

#[rustfmt::skip]
pub const FUZZ_TARGETS: &[FuzzTarget] = &[
    target("frames", anytls::checks::frames, &[b"\x0a\0\0\0\0\0\x03v=2\x02\0\0\0\x01\0\x02ab"]),
    target("padding", anytls::checks::padding, &[
        b"stop=8\n0=30-30\n1=100-400\n2=400-500,c,500-1000\n3=9-9",
    ]),
    target("datagrams", anytls::checks::datagrams, &[
        b"\0\xcb\0\x71\x01\0\x35\0\x02ab\x02\x01a\0\x35\0\0",
    ]),
    target("sniff-stream", sniff::checks::stream, &[
        b"GET / HTTP/1.1\r\nHost: example.com:80\r\n\r\n",
        b"\x16\x03\x01\0\x3b\x01\0\0\x37\x03\x0301234567890123456789012345678901\0\0\x02\x13\x01\
          \x01\0\0\x0c\0\0\0\x08\0\x06\0\0\x03a.b",
    ]),
    target("sniff-quic", sniff::checks::quic, &[
        include_bytes!("sniff/samples/aioquic-v1.bin"),
        b"\x06\0\x3b\x01\0\0\x37\x03\x0301234567890123456789012345678901\0\0\x02\x13\x01\x01\0\
          \0\x0c\0\0\0\x08\0\x06\0\0\x03a.b",
    ]),
    target("tls-hello", net::tls::checks::hello, &[
        include_bytes!("net/tls/samples/chromium-resumed.bin"),
        include_bytes!("net/tls/samples/firefox.bin"),
    ]),
    target("tls-reply", net::tls::checks::reply, net::tls::checks::REPLIES),
    target("tls-records", net::tls::checks::records, &[
        b"\0\x17\x02ab\x16\x06\x04\0\0\x0e\0\0\x16\x0c\0\x09\0\0\0\0\0\0\x01t\0\0\x17\x01c\
          \x16\x05\x18\0\0\x01\x01\0\x03\x03\0\x01a",
        b"\x04\x16\x04\0\0\0\0\x15\x02\x01\x64\x17\0\x17\x02ab\x15\x02\x01\0",
    ]),
    target("certificate", net::tls::checks::certificate, &[
        b"\x30\x1e\x30\x1c\x02\x01\x01\x30\0\x30\0\x30\0\x30\0\x30\x0f\x30\x05\x06\x03\x2b\x65\x70\
          \x03\x06\0\x30\x03\x02\x01\x01",
        b"\x1f\x4f\x00\x78\x24\xe8\xfa\x10\x60\x84\x71\x46\x62\x81\xa1\xac\x81\x0d\x1f\x62\x08",
        b"\x28\xb5\x2f\xfd\x20\x02\x11\0\0ab",
    ]),
    target("dns", dns::checks::message, &[
        b"\0\x07\x81\x80\0\x01\0\x01\0\0\0\0\x01a\x01b\0\0\x01\0\x01\
          \xc0\x0c\0\x01\0\x01\0\0\0\x3c\0\x04\xcb\0\x71\x01",
    ]),
    target("socks", inbound::checks::socks, &[
        b"\x05\x01\0\x05\x01\0\x03\x03a.b\x01\xbb",
        b"\x05\x01\x02\x01\x01u\x01p\x05\x03\0\x01\xcb\0\x71\x01\0\x35",
        b"\x04\x20\x01\x0d\xb8\0\0\0\0\0\0\0\0\0\0\0\x01\0\x35data",
    ]),
    target("subscription", config::checks::subscription, &[
        include_bytes!("config/subscription/samples/links.txt"),
        include_bytes!("config/subscription/samples/clash.yaml"),
        include_bytes!("config/subscription/samples/sing-box.json"),
        b"YW55dGxzOi8vcEBoLmV4YW1wbGUjYQ==",
    ]),
    target("regex", config::checks::regex, &[
        b"(?i)^(?=.*(hk|\\x41))((?![a-c\\d]{2,3}).)*?(?<!x)\\b$\nHK 01",
    ]),
    target("rule-list", route::checks::text_list, &[
        include_bytes!("route/data/samples/domain.txt"),
        include_bytes!("route/data/samples/ipcidr.txt"),
        include_bytes!("route/data/samples/rules.json"),
        b"payload:\n  - 'AND,((DOMAIN-REGEX,^a+),(DST-PORT,1-2/3))'\n  - IP-ASN,1,no-resolve\n",
    ]),
    target("mrs", route::checks::mrs, &[
        include_bytes!("route/data/samples/domain.mrs"),
        include_bytes!("route/data/samples/ipcidr.mrs"),
    ]),
    target("srs", route::checks::srs, &[
        include_bytes!("route/data/samples/rules-v1.srs"),
        include_bytes!("route/data/samples/rules-v2.srs"),
    ]),
    target("mmdb", route::checks::mmdb, &[
        include_bytes!("route/data/samples/country.mmdb"),
        include_bytes!("route/data/samples/asn.mmdb"),
        include_bytes!("route/data/samples/geoip.metadb"),
    ]),
    target("geodata", route::checks::dat, &[
        b"\x0a\x14\x0a\x03ADS\x12\x0d\x08\x02\x12\x09a.example",
        b"\x0a\x10\x0a\x04NEAR\x12\x08\x0a\x04\xcb\0\x71\0\x10\x18",
    ]),
];

#[cfg(test)]
mod tests {
    use super::*;

    /// The assertions are in the targets.
    #[test]
    fn each_target_holds_for_its_seeds_and_for_damaged_ones() {
        let mut random = fastrand::Rng::with_seed(3);
        for FuzzTarget { name, check, seeds } in FUZZ_TARGETS {
            for (seed, _) in seeds.iter().cycle().zip(0..120) {
                let mut input = seed.to_vec();
                for _ in 0..random.usize(..4) {
                    let [at, from] = [(); 2].map(|()| random.usize(..seed.len()));
                    input[at] = if random.bool() {
                        seed[from]
                    } else {
                        random.u8(..)
                    };
                }
                let outcome = std::panic::catch_unwind(|| check(&input));
                assert!(outcome.is_ok(), "{name}: {}", input.escape_ascii());
            }
        }
    }
}
