//! What must hold for any file in each format. The property tests and the fuzzers share this.

use std::io::{self, BufReader, Cursor};

use super::extract::{self, Extract};
use super::{Tally, dat, mrs, srs, text};
use crate::config::{Behavior, GeoKind};
use crate::route::matcher::Matcher;
use crate::route::sets::AddressSet;

/// The outcome does not depend on how the bytes arrive.
pub fn text_list(input: &[u8]) {
    for behavior in [Behavior::Domain, Behavior::IpCidr, Behavior::Classical] {
        let read = |piece: usize| {
            let mut entries = Vec::new();
            let mut input = BufReader::with_capacity(piece, input);
            let outcome = text::read(&mut input, behavior, |entry| {
                entries.push(entry);
                Ok(())
            });
            let outcome = outcome.map(|(rules, tally)| {
                assert!(rules.is_some() || tally.entries == entries.len());
                tally
            });
            (outcome, entries)
        };
        assert_eq!(read(1), read(4096));
    }
}

/// Takes `input` for a file, and also for what is inside its compression.
pub fn mrs(input: &[u8]) {
    list(mrs::read(&mut &*input));
    list(mrs::unpacked(&mut &*input));
}

/// Takes `input` for a file, and also for what is inside its compression.
pub fn srs(input: &[u8]) {
    list(srs::read(&mut &*input));
    list(srs::unpacked(&mut &*input));
}

pub fn dat(input: &[u8]) {
    download(input, GeoKind::Site, &["ads", "shop"]);
    download(input, GeoKind::Ip, &["near", "far"]);
}

pub fn mmdb(input: &[u8]) {
    download(input, GeoKind::Ip, &["xa", "xb"]);
    download(input, GeoKind::Asn, &["64496"]);
}

fn list(outcome: io::Result<(Matcher, Tally)>) {
    let Ok((matcher, tally)) = outcome else {
        return;
    };
    assert_eq!(tally.skipped > 0, tally.first_skipped.is_some());
    matcher.for_each_test(&mut |test| match test {
        Matcher::Addresses(_, set) => is_ordered(set),
        Matcher::Names(names) => assert!(names.len() == 0 || tally.entries > 0),
        _ => {}
    });
}

/// Whatever is accepted can be opened again, and accounts for each code that was asked for.
fn download(input: &[u8], kind: GeoKind, codes: &[&str]) {
    let Ok(file) = extract::build(&mut &*input, kind, codes, String::new()) else {
        return;
    };
    let mut extract = Extract::open(Box::new(Cursor::new(file))).unwrap();
    for code in codes {
        let is_absent = extract.lacks(code);
        let Some(mut entries) = extract.entries(code).unwrap() else {
            assert!(is_absent);
            continue;
        };
        assert!(!is_absent);
        if kind == GeoKind::Site {
            let _ = dat::names(&mut entries, &["cn"]);
            continue;
        }
        match dat::addresses(&mut entries) {
            Ok((set, _)) => is_ordered(&set),
            Err(_) => assert!(dat::is_dat(input, kind), "we wrote these entries"),
        }
    }
}

fn is_ordered(set: &AddressSet) {
    fn ascends<T: Copy + Ord>(ranges: &[(T, T)]) -> bool {
        ranges.iter().all(|(first, last)| first <= last)
            && ranges.windows(2).all(|pair| pair[0].1 < pair[1].0)
    }
    assert!(ascends(&set.v4) && ascends(&set.v6));
}
