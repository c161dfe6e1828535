use std::net::IpAddr;
use std::time::Duration;

use domain::base::iana::{Rcode, Rtype};
use tokio::time::advance;

use super::cache::{Cache, Dated, Key, Scope};
use super::checks;
use super::message::{Answer, BadAnswer, Carrier, Query, Question, refusal};
use crate::config::Target;

const ID: u16 = 0x1234;
/// For 1,400 bytes, with the DO bit and a client's subnet.
const OPT: &[u8] = b"\0\0\x29\x05\x78\0\0\x80\0\0\x0b\0\x08\0\x07\0\x01\x18\0\xc0\0\x02";

fn query_wire(opt: &[u8]) -> Vec<u8> {
    let header = [
        0x12,
        0x34,
        1,
        0,
        0,
        1,
        0,
        0,
        0,
        0,
        0,
        (!opt.is_empty()).into(),
    ];
    [&header, &b"\x03WwW\x07eXample\0\0\x01\0\x01"[..], opt].concat()
}

fn query(opt: &[u8]) -> Query {
    Query::parse(&query_wire(opt)).unwrap()
}

fn record(kind: Rtype, ttl: u32, data: &[u8]) -> Vec<u8> {
    let length = u16::try_from(data.len()).unwrap().to_be_bytes();
    let kind = kind.to_int().to_be_bytes();
    [
        &[0xc0, 12][..],
        &kind,
        &[0, 1],
        &ttl.to_be_bytes(),
        &length,
        data,
    ]
    .concat()
}

fn a(ttl: u32, host: u8) -> Vec<u8> {
    record(Rtype::A, ttl, &[203, 0, 113, host])
}

fn answer_wire(code: u8, answers: &[Vec<u8>], authority: &[Vec<u8>]) -> Vec<u8> {
    let mut wire = query_wire(&[]).to_ascii_lowercase();
    let count = |section: &[_]| u8::try_from(section.len()).unwrap();
    wire[2..12].copy_from_slice(&[
        0x81,
        code,
        0,
        1,
        0,
        count(answers),
        0,
        count(authority),
        0,
        1,
    ]);
    [wire, answers.concat(), authority.concat(), OPT.into()].concat()
}

fn parse(wire: &[u8]) -> Result<Answer, BadAnswer> {
    Answer::parse(&query(&[]).question, ID, wire)
}

fn key(name: &str, exit: Target) -> Key {
    Key {
        question: Question::new(name, Rtype::A).unwrap(),
        exit,
        scope: Scope::Usual,
    }
}

#[test]
fn a_reply_has_the_clients_spelling_and_aged_ttls() {
    let answer = parse(&answer_wire(0, &[a(60, 1), a(300, 2)], &[])).unwrap();
    assert_eq!(answer.ttl.as_secs(), 60);
    let mut expected = [query_wire(&[]), a(50, 1), a(290, 2)].concat();
    expected[2..8].copy_from_slice(&[0x81, 0x80, 0, 1, 0, 2]);
    let reply = query(&[]).reply(&answer, Duration::from_secs(10), Carrier::Datagram);
    assert_eq!(reply, expected);
}

#[test]
fn a_server_learns_only_the_question_and_the_do_bit() {
    let sent = query(OPT).question.encode(7);
    let question = b"\x03www\x07example\0\0\x01\0\x01";
    let opt = b"\0\0\x29\x04\xd0\0\0\x80\0\0\0";
    assert_eq!(
        sent,
        [&[0, 7, 1, 0x20, 0, 1, 0, 0, 0, 0, 0, 1][..], question, opt].concat()
    );
}

#[test]
fn an_answer_is_truncated_only_past_what_the_client_takes() {
    for (records, opt, carrier, is_truncated) in [
        (30, &[][..], Carrier::Datagram, false),
        (31, &[], Carrier::Datagram, true),
        (85, OPT, Carrier::Datagram, false),
        (86, OPT, Carrier::Datagram, true),
        (255, &[], Carrier::Stream, false),
    ] {
        let answer = parse(&answer_wire(0, &vec![a(9, 1); records], &[])).unwrap();
        let reply = query(opt).reply(&answer, Duration::ZERO, carrier);
        let count = parse(&reply).map(|answer| answer.addresses.len());
        let expected = if is_truncated {
            Err(BadAnswer::Truncated)
        } else {
            Ok(records)
        };
        assert_eq!(count, expected);
        assert_eq!(
            reply[11],
            u8::from(!opt.is_empty()),
            "EDNS only for those who speak it"
        );
    }
}

#[test]
fn a_small_client_gets_names_compressed_and_as_many_addresses_as_fit() {
    let alias = b"\x04edge\x0da-long-region\x03cdn\x07example\0";
    let spelled_out = |host: u8| [&alias[..], &a(9, host)[2..]].concat();
    let reply = |addresses: u8, authority: &[Vec<u8>]| {
        let mut records = vec![record(Rtype::CNAME, 9, alias)];
        records.extend((0..addresses).map(spelled_out));
        let answer = parse(&answer_wire(0, &records, authority)).unwrap();
        let mut reply = query(&[]).reply(&answer, Duration::ZERO, Carrier::Datagram);
        assert!(reply.len() <= 512);
        let is_truncated = reply[2] & 2 != 0;
        reply[2] &= !2;
        let again = parse(&reply).unwrap();
        assert_eq!(*again.aliases, ["edge.a-long-region.cdn.example"]);
        (again.addresses.len(), is_truncated)
    };
    // The server's own form has over a thousand bytes.
    assert_eq!(reply(27, &[]), (27, false));
    assert_eq!(
        reply(27, &vec![record(Rtype::NS, 9, alias); 13]),
        (27, false)
    );
    assert_eq!(reply(60, &[]), (27, true));
}

#[test]
fn a_servers_subnet_is_sent_without_its_host_bits() {
    let question = query(&[])
        .question
        .with_subnet("192.0.2.77/23".parse().unwrap());
    assert!(
        question
            .encode(7)
            .ends_with(b"\0\x0b\0\x08\0\x07\0\x01\x17\0\xc0\0\x02")
    );
}

#[test]
fn an_absence_lasts_as_long_as_its_soa_says() {
    let soa = record(Rtype::SOA, 900, &[&[0; 21][..], &[45]].concat());
    assert_eq!(
        parse(&answer_wire(3, &[], &[soa])).unwrap().ttl.as_secs(),
        45
    );
    assert_eq!(parse(&answer_wire(3, &[], &[])).unwrap().ttl.as_secs(), 0);
    let failure = parse(&answer_wire(2, &[], &[])).unwrap_err();
    assert_eq!(failure, BadAnswer::Failure(Rcode::SERVFAIL));
}

#[test]
fn hints_count_as_addresses_but_glue_does_not() {
    let https = record(
        Rtype::HTTPS,
        9,
        b"\0\x01\0\0\x01\0\x03\x02h2\0\x04\0\x04\xcb\0\x71\x07",
    );
    let answer = parse(&answer_wire(0, &[https], &[a(9, 8)])).unwrap();
    assert_eq!(*answer.addresses, [IpAddr::from([203, 0, 113, 7])]);
}

#[test]
fn an_answer_must_match_the_id_name_and_type() {
    for changed in [1, 14, 26] {
        let mut wire = answer_wire(0, &[a(9, 1)], &[]);
        wire[changed] ^= 2;
        assert_eq!(parse(&wire).unwrap_err(), BadAnswer::Unrelated);
    }
}

#[test]
fn what_is_no_query_gets_an_error_or_silence() {
    let code = |wire: &[u8]| refusal(wire).map(|reply| reply[3] & 0xf);
    let mut update = query_wire(&[]);
    update[2] = 5 << 3;
    let (cut, answer) = (&query_wire(&[])[..20], answer_wire(0, &[], &[]));
    for (wire, expected) in [
        (&update[..], Some(4)),
        (cut, Some(1)),
        (&answer, None),
        (&[], None),
    ] {
        assert!(Query::parse(wire).is_none());
        assert_eq!(code(wire), expected);
    }
}

#[test]
fn damaged_messages_break_nothing() {
    let mut rng = fastrand::Rng::with_seed(53);
    let https = record(Rtype::HTTPS, 9, b"\0\x01\0\0\x04\0\x04\xcb\0\x71\x07");
    let soa = record(
        Rtype::SOA,
        900,
        &[&b"\xc0\x0c\x01x\xc0\x10"[..], &[7; 20]].concat(),
    );
    let alias = record(Rtype::CNAME, 9, b"\x03cdn\xc0\x10");
    let samples = [
        query_wire(OPT),
        answer_wire(0, &[alias, a(60, 1), https], &[soa]),
    ];
    for round in 0..20_000 {
        let mut wire = samples[round % 2].clone();
        for _ in 0..rng.usize(..4) {
            let at = rng.usize(..wire.len());
            wire[at] = [0, 1, 12, 0xc0, rng.u8(..)][rng.usize(..5)];
        }
        wire.truncate(rng.usize(..wire.len() * 4));
        checks::message(&wire);
    }
}

#[tokio::test(start_paused = true)]
async fn the_cache_honours_ttls_and_keeps_exits_apart() {
    let mut cache = Cache::new(16);
    let direct = key("www.example", Target::Direct);
    let answer = parse(&answer_wire(0, &[a(60, 1)], &[])).unwrap();
    cache.insert(direct.clone(), Dated::now(answer));
    advance(Duration::from_secs(59)).await;
    assert_eq!(cache.get(&direct).unwrap().age().as_secs(), 59);
    assert!(
        cache
            .get(&key("www.example", Target::Proxy("tokyo".into())))
            .is_none()
    );
    advance(Duration::from_secs(1)).await;
    assert!(cache.get(&direct).is_none());
    cache.sweep();
    assert_eq!(cache.len(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_names_stays_in_bounds_and_spares_those_in_use() {
    for (records, most) in [(1, 1024), (200, 52)] {
        let mut cache = Cache::new(1024);
        let dated = Dated::now(parse(&answer_wire(0, &vec![a(60, 1); records], &[])).unwrap());
        let favourite = key("www.example", Target::Direct);
        cache.insert(favourite.clone(), dated.clone());
        for index in 0..20_000 {
            cache.insert(
                key(&format!("{index}.example"), Target::Direct),
                dated.clone(),
            );
            assert!(cache.len() <= most);
            assert!(index % 10 != 0 || cache.get(&favourite).is_some());
        }
    }
}
