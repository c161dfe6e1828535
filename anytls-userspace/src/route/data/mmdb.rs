//! `.mmdb` databases of countries or autonomous systems, in the flavours that proxies use.

use std::collections::HashMap;
use std::io::{self, Read};
use std::net::Ipv6Addr;

use ipnet::{IpNet, Ipv6Subnets};
use maxminddb::PathElement::{Index, Key};
use maxminddb::{LookupResult, Reader, WithinOptions};

use super::binary::{Limited, damaged};
use crate::config::GeoKind;

/// The format needs random access, so the file is in memory while it is read.
const MAX_BYTES: usize = 32 << 20;
/// Nodes can be shared, so a small file may describe any number of networks.
const MAX_NETWORKS: usize = 1 << 23;
const MAX_CODES_OF_A_NETWORK: usize = 16;
const MAX_REMEMBERED_RECORDS: usize = 4096;

/// All of IPv6 but the ranges where databases repeat IPv4: `::/80`, Teredo and 6to4.
const IPV6: [(u128, u128); 3] = [
    (1 << 48, (0x2001_0000 << 96) - 1),
    (0x2001_0001 << 96, (0x2002 << 112) - 1),
    (0x2003 << 112, u128::MAX),
];

/// Hands `add` each network of one of the `codes`, with that code's index. One pass serves all.
pub fn select(
    input: &mut dyn Read,
    kind: GeoKind,
    codes: &[&str],
    mut add: impl FnMut(usize, IpNet) -> io::Result<()>,
) -> io::Result<()> {
    let mut bytes = Vec::new();
    // Pages that are never written cost nothing, while a buffer that grows may be copied.
    let _ = bytes.try_reserve_exact(MAX_BYTES);
    Limited::new(input, MAX_BYTES as u64).read_to_end(&mut bytes)?;
    let database = Reader::from_source(bytes).map_err(|_| damaged())?;
    let indices: HashMap<_, _> = codes.iter().copied().zip(0..).collect();
    let mut records: HashMap<usize, Vec<usize>> = HashMap::new();
    let (mut visited, mut has_codes) = (0, false);
    for scope in scopes(database.metadata().ip_version == 6) {
        // With nothing skipped, each step of the iterator is short.
        let options = WithinOptions::default().include_aliased_networks();
        let options = options.include_networks_without_data();
        let within = scope.to_string().parse().map_err(|_| damaged())?;
        for found in database.within(within, options).map_err(|_| damaged())? {
            visited += 1;
            if visited > MAX_NETWORKS {
                let cause = format!("it holds more than {MAX_NETWORKS} networks");
                return Err(io::Error::other(cause));
            }
            let found = found.map_err(|_| damaged())?;
            let Some(offset) = found.offset() else {
                continue;
            };
            if records.len() == MAX_REMEMBERED_RECORDS {
                records.clear();
            }
            let selected = records.entry(offset).or_insert_with(|| {
                let codes = codes_of(&found, kind);
                has_codes |= !codes.is_empty();
                let index = |code: &String| indices.get(code.as_str()).copied();
                codes.iter().filter_map(index).collect()
            });
            for index in selected {
                let network = found.network().map_err(|_| damaged())?;
                let network = IpNet::new(network.ip(), network.prefix()).map_err(|_| damaged())?;
                let is_inside = scope.contains(&network);
                add(*index, if is_inside { network } else { scope })?;
            }
        }
    }
    if has_codes { Ok(()) } else { Err(damaged()) }
}

fn scopes(has_ipv6: bool) -> impl Iterator<Item = IpNet> {
    let ipv6 = IPV6.into_iter().filter(move |_| has_ipv6);
    let subnets = |(first, last): (u128, u128)| {
        Ipv6Subnets::new(Ipv6Addr::from(first), Ipv6Addr::from(last), 0)
    };
    // The default is 0.0.0.0/0.
    std::iter::once(IpNet::default()).chain(ipv6.flat_map(subnets).map(IpNet::V6))
}

/// In lower case. A record of another shape has none.
fn codes_of(record: &LookupResult<'_, Vec<u8>>, kind: GeoKind) -> Vec<String> {
    let text = |path: &[_]| {
        let text = record.decode_path::<&str>(path).ok().flatten();
        text.filter(|text| text.len() <= 64)
            .map(str::to_ascii_lowercase)
    };
    if kind == GeoKind::Asn {
        let number = record.decode_path::<u32>(&[Key("autonomous_system_number")]);
        let number = number.ok().flatten().map(|number| number.to_string());
        let ipinfo = || Some(text(&[Key("asn")])?.strip_prefix("as")?.to_owned());
        return number.or_else(ipinfo).into_iter().collect();
    }
    // Country.mmdb, the flat databases, and sing-box's geoip.db. A geoip.metadb also has lists.
    let only = text(&[Key("country"), Key("iso_code")])
        .or_else(|| text(&[Key("country_code")]))
        .or_else(|| text(&[]));
    let several = (0..MAX_CODES_OF_A_NETWORK).map_while(|index| text(&[Index(index)]));
    only.map_or_else(|| several.collect(), |only| vec![only])
}
