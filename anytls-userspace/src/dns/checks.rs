//! What must hold for any DNS message. The property tests and the fuzzers share this.

use std::net::IpAddr;
use std::time::Duration;

use super::message::{Answer, Carrier, Query, refusal};

/// Takes `input` for a client's query, and also for a server's answer to it.
pub fn message(input: &[u8]) {
    let mut asked = input.to_vec();
    if let Some(header) = asked.get_mut(2..12) {
        header[0] &= 0x7f;
        header[4..].fill(0);
    }
    for wire in [input, &asked] {
        let Some(query) = Query::parse(wire) else {
            assert!(refusal(wire).is_none_or(|reply| reply.len() <= wire.len()));
            continue;
        };
        let question = &query.question;
        assert!(question.name().bytes().all(|byte| byte.is_ascii_graphic()));
        assert_eq!(
            &Query::parse(&question.encode(7)).unwrap().question,
            question
        );

        let id = u16::from_be_bytes([wire[0], wire[1]]);
        let Ok(answer) = Answer::parse(question, id, input) else {
            continue;
        };
        assert!(
            query
                .reply(&answer, Duration::ZERO, Carrier::Datagram)
                .len()
                <= 512
        );
        let reply = query.reply(&answer, Duration::from_secs(1), Carrier::Stream);
        assert!(reply.starts_with(&id.to_be_bytes()));
        let again = Answer::parse(question, id, &reply).expect("our own reply");
        assert_eq!(again.addresses, answer.addresses);
        assert!(again.ttl <= answer.ttl);
        assert!(
            answer
                .without_ipv6(question)
                .addresses
                .iter()
                .all(IpAddr::is_ipv4)
        );
    }
}
