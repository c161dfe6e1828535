use std::io::{Cursor, Read, Write};

use flate2::Compression;
use flate2::read::ZlibDecoder;
use flate2::write::ZlibEncoder;
use ruzstd::decoding::StreamingDecoder;

use super::extract::{self, Extract};
use super::*;
use crate::config::GeoKind;

/// `mihomo convert-ruleset` and `sing-box rule-set compile` made the binary lists from the text
/// beside them, and Python's `mmdb_writer` made the databases.
pub mod samples {
    pub const DOMAIN_TEXT: &[u8] = include_bytes!("samples/domain.txt");
    pub const DOMAIN_MRS: &[u8] = include_bytes!("samples/domain.mrs");
    pub const IPCIDR_TEXT: &[u8] = include_bytes!("samples/ipcidr.txt");
    pub const IPCIDR_MRS: &[u8] = include_bytes!("samples/ipcidr.mrs");
    pub const RULES_JSON: &[u8] = include_bytes!("samples/rules.json");
    pub const RULES_V1: &[u8] = include_bytes!("samples/rules-v1.srs");
    pub const RULES_V2: &[u8] = include_bytes!("samples/rules-v2.srs");
    /// In these three, `xa` is 203.0.113.0/25 and `2001:db8:f::/48`, and `xb` is 203.0.113.128/25.
    pub const COUNTRY: &[u8] = include_bytes!("samples/country.mmdb");
    pub const METADB: &[u8] = include_bytes!("samples/geoip.metadb");
    pub const SING_DB: &[u8] = include_bytes!("samples/geoip.db");
    /// 64496 is 192.0.2.0/24, and 64497 is 198.51.100.0/24.
    pub const ASN: &[u8] = include_bytes!("samples/asn.mmdb");
}

fn message(number: u8, parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    let [low, high] = u16::try_from(body.len() << 1).unwrap().to_le_bytes();
    [&[number << 3 | 2, low >> 1 | 0x80, high][..], &body].concat()
}

/// `geosite.dat` with the categories `ads` and `shop`.
pub fn geosite() -> Vec<u8> {
    let domain = |kind: u8, value: &str, attribute: &str| {
        let attribute = message(3, &[&message(1, &[attribute.as_bytes()]), &[0x10, 1]]);
        message(
            2,
            &[&[8, kind], &message(2, &[value.as_bytes()]), &attribute],
        )
    };
    let ads = [domain(0, "banner", "x"), domain(1, r"^ad\d\.", "x")].concat();
    let shop = [domain(2, "Shop.example", "cn"), domain(3, "b.example", "x")].concat();
    let category = |code: &[u8], entries| message(1, &[&message(1, &[code]), entries]);
    [category(b"ADS", &ads), category(b"SHOP", &shop)].concat()
}

/// `geoip.dat` with the category `near`, and `far` for every other address.
pub fn geoip() -> Vec<u8> {
    let prefix = |octets: &[u8], bits| message(2, &[&message(1, &[octets]), &[0x10, bits]]);
    let v6 = 0x2001_0db8_000f_u128 << 80;
    let near = [prefix(&[203, 0, 113, 0], 25), prefix(&v6.to_be_bytes(), 48)].concat();
    let far = message(1, &[&message(1, &[b"FAR"]), &near, &[0x18, 1]]);
    [message(1, &[&message(1, &[b"NEAR"]), &near]), far].concat()
}

fn all(mut input: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    input.read_to_end(&mut bytes).unwrap();
    bytes
}

fn mutate(originals: &[&[u8]], rounds: usize, check: fn(&[u8])) {
    let mut random = fastrand::Rng::with_seed(11);
    for _ in 0..rounds {
        let mut bytes = originals[random.usize(..originals.len())].to_vec();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..bytes.len());
            match random.u8(..8) {
                0 => bytes.truncate(at + 1),
                1 => bytes.insert(at, random.u8(..)),
                2 => bytes[at] = random.u8(..),
                3 => bytes[at] = b"\0\xff\r\n"[random.usize(..4)],
                _ => bytes[at] ^= 1 << random.u8(..8),
            }
        }
        check(&bytes);
    }
}

#[test]
fn damaged_text_lists_read_the_same_in_any_pieces() {
    let utf16 = "\u{feff}payload:\r\n- 'DOMAIN,a.example'\r\n- GEOIP,cn\r".encode_utf16();
    let utf16: Vec<_> = utf16.flat_map(u16::to_le_bytes).collect();
    let (domain, ipcidr) = (samples::DOMAIN_TEXT, samples::IPCIDR_TEXT);
    let originals = [domain, ipcidr, samples::RULES_JSON, &utf16];
    mutate(&originals, 300, checks::text_list);
}

#[test]
fn damaged_binary_lists_hold_their_invariants() {
    let [domain, ipcidr] = [samples::DOMAIN_MRS, samples::IPCIDR_MRS];
    let inside = [domain, ipcidr].map(|it| all(StreamingDecoder::new(it).unwrap()));
    mutate(&[domain, ipcidr, &inside[0], &inside[1]], 2000, checks::mrs);
    let inside = all(ZlibDecoder::new(&samples::RULES_V2[4..]));
    mutate(&[samples::RULES_V1, &inside], 2000, checks::srs);
}

#[test]
fn damaged_geodata_holds_its_invariants() {
    mutate(&[&geosite(), &geoip()], 200, checks::dat);
    let originals = [samples::COUNTRY, samples::METADB, samples::ASN];
    mutate(&originals, 100, checks::mmdb);
}

#[test]
fn a_binary_list_that_is_cut_or_altered_is_refused() {
    let (mrs, srs) = (samples::DOMAIN_MRS, samples::RULES_V2);
    assert!((0..mrs.len()).all(|end| mrs::read(&mut &mrs[..end]).is_err()));
    assert!((0..srs.len()).all(|end| srs::read(&mut &srs[..end]).is_err()));
    let altered = |file: &[u8]| [&file[..file.len() - 1], &[!file[file.len() - 1]]].concat();
    assert!(mrs::read(&mut &altered(mrs)[..]).is_err());
    assert!(srs::read(&mut &altered(srs)[..]).is_err());
}

#[test]
fn bombs_are_refused_by_their_size() {
    // A frame with a header that reserves 2^48 bytes, and then runs of 128 KiB.
    let header = b"MRS\x01\0\0\0\0\0\0\0\0\0\0\x01\0\0\0\0\0\0";
    let runs = [0x02, 0, 0x10, 0].repeat(300);
    let bomb = [mrs::MAGIC, &[0, 0x38, 21 << 3, 0, 0], header, &runs].concat();
    let error = mrs::read(&mut &bomb[..]).unwrap_err().to_string();
    assert_eq!(error, "it holds more than 32 MiB");

    let srs = |inside: &[u8]| {
        let mut file = ZlibEncoder::new(b"SRS\x02".to_vec(), Compression::fast());
        file.write_all(inside).unwrap();
        let error = srs::read(&mut &file.finish().unwrap()[..]).unwrap_err();
        error.to_string()
    };
    assert!(srs(&[1, 1, 0].repeat(100_000)).contains("16 deep"));
    let empty_rules = [&[0xff, 0xff, 0x7f], &[0, 0xff, 0].repeat(20_000)[..]].concat();
    assert_eq!(srs(&empty_rules), "more than 16384 rules");
}

#[test]
fn an_extract_holds_only_what_was_asked_for() {
    let open = |file: &[u8], kind, codes: &[&str]| {
        let file = extract::build(&mut &*file, kind, codes, "url".into())?;
        Extract::open(Box::new(Cursor::new(file)))
    };
    let mut sites = open(&geosite(), GeoKind::Site, &["shop", "adz"]).unwrap();
    let (names, _) = dat::names(&mut sites.entries("shop").unwrap().unwrap(), &[]).unwrap();
    assert!(names.contains("x.shop.example"));
    assert!(sites.entries("ads").unwrap().is_none() && !sites.lacks("ads"));
    assert_eq!(sites.closest("adz"), Some("ads"));

    for (file, code) in [(&geoip()[..], "near"), (samples::METADB, "cloud")] {
        let mut extract = open(file, GeoKind::Ip, &[code]).unwrap();
        let (set, _) = dat::addresses(&mut extract.entries(code).unwrap().unwrap()).unwrap();
        assert_eq!(set.v4, [(0xcb00_7100, 0xcb00_717f)]);
        assert_eq!(set.v6.len(), 1);
    }
    let whole = geosite();
    for (file, kind) in [
        (&whole[..whole.len() - 1], GeoKind::Site),
        (&whole, GeoKind::Ip),
        (&geoip(), GeoKind::Site),
        (samples::COUNTRY, GeoKind::Asn),
        (b"\n<html>", GeoKind::Ip),
        (b"", GeoKind::Ip),
    ] {
        assert!(open(file, kind, &["ads"]).is_err());
    }
}
