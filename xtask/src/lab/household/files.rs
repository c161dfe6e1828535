//! The rule sets and the geodata that the template refers to.

use std::net::IpAddr;

use super::censor::HOME_HOSTS;
use crate::lab::{Lab, Website, far, tools};
use crate::shell;

pub fn publish(lab: &Lab, site: &Website) {
    for (file, behavior, text) in [
        ("ads.mrs", "domain", "+.ads.example\n"),
        (
            "blocked.mrs",
            "domain",
            "+.blocked.example\nfiles.example\n",
        ),
        ("video.mrs", "domain", "+.video.example\n"),
        ("private-ip.mrs", "ipcidr", "10.0.0.0/8\nfc00::/7\n"),
    ] {
        site.put(file, mrs(lab, behavior, text));
    }
    site.put("geosite.dat", geosite());
    site.put("geoip.dat", geoip());
}

/// Has mihomo compile a list.
fn mrs(lab: &Lab, behavior: &str, text: &str) -> Vec<u8> {
    let folder = tempfile::tempdir_in(lab.dir()).expect("a writable lab folder");
    let [from, to] = ["list.txt", "list.mrs"].map(|name| folder.path().join(name));
    std::fs::write(&from, text).expect("a writable lab folder");
    let mut mihomo = lab.internet.command(tools::mihomo());
    mihomo.args(["convert-ruleset", behavior, "text"]);
    shell::read(mihomo.arg(from).arg(&to)).expect("a valid list");
    std::fs::read(to).expect("a compiled list")
}

/// `cn` is `home.example` and the names below it.
fn geosite() -> Vec<u8> {
    const SUFFIX: [u8; 2] = [0x08, 2];
    let domain = field(2, &[&SUFFIX, &field(2, &[b"home.example"])]);
    field(1, &[&field(1, &[b"CN"]), &domain])
}

/// `cn` is the addresses of the home sites.
fn geoip() -> Vec<u8> {
    let prefix = |address| {
        let (octets, length) = match address {
            IpAddr::V4(address) => (address.octets().to_vec(), 28),
            IpAddr::V6(address) => (address.octets().to_vec(), 124),
        };
        field(2, &[&field(1, &[&octets]), &[0x10, length]])
    };
    let home = far(HOME_HOSTS);
    field(
        1,
        &[&field(1, &[b"CN"]), &prefix(home.v4), &prefix(home.v6)],
    )
}

/// A protobuf field that is short enough for its length to take one byte.
fn field(number: u8, parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    let length = i8::try_from(body.len()).expect("a short field");
    [&[number << 3 | 2, length.cast_unsigned()], &body[..]].concat()
}
