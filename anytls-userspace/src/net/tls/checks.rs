//! What must hold for any input to the rewriter, and for any certificate. The property tests and
//! the fuzzers share these.

use super::browser::Browser;
use super::hello::{Hello, kind};
use super::shaper::Shaper;
use super::template::Template;
use super::{compression, x509};

/// Takes `input` for a record of rustls's, and then for a second hello.
pub fn hello(input: &[u8]) {
    for browser in [Browser::Chrome, Browser::Firefox] {
        let template = Template::draw(browser.profile(), input.len().is_multiple_of(2));
        let mut shaper = Shaper::new(template.expect("randomness"));
        let message = input.get(5..).unwrap_or_default();
        shaper.as_the_server_has_it(message);
        // A ticket's binder of 32 bytes is made over all but the last 35.
        let binder_input =
            shaper.as_the_server_has_it(&message[..message.len().saturating_sub(35)]);
        let Some(record) = shaper.outgoing(input) else {
            continue;
        };
        if input[0] != 22 {
            assert_eq!(record, input);
            continue;
        }
        let wire = &record[5..];
        assert_eq!(
            usize::from(u16::from_be_bytes([record[3], record[4]])),
            wire.len()
        );
        assert_eq!(shaper.as_the_server_has_it(message).as_deref(), Some(wire));
        assert_eq!(shaper.outgoing(input).as_ref(), Some(&record));

        let (own, sent) = (Hello::parse(message), Hello::parse(wire));
        let (own, sent) = (own.expect("a hello"), sent.expect("a hello"));
        assert_eq!(sent.message(), wire);
        assert_eq!(
            (own.random, &own.session_id),
            (sent.random, &sent.session_id)
        );
        for kind in [
            kind::SERVER_NAME,
            kind::ALPN,
            kind::COOKIE,
            kind::PRE_SHARED_KEY,
        ] {
            assert_eq!(own.get(kind), sent.get(kind));
        }
        let mut kinds: Vec<u16> = sent.extensions.iter().map(|entry| entry.0).collect();
        if let Some(ticket) = own.get(kind::PRE_SHARED_KEY) {
            assert_eq!(kinds.last(), Some(&kind::PRE_SHARED_KEY));
            if ticket.len() >= 35 && message.ends_with(ticket) && own.message() == message {
                assert!(binder_input.is_none_or(|it| it.len() + 35 == wire.len()));
            }
        }
        kinds.sort_unstable();
        assert!(kinds.windows(2).all(|pair| pair[0] != pair[1]));
    }
}

/// Takes `input` for a certificate, plain and compressed.
pub fn certificate(input: &[u8]) {
    if let Some(key) = x509::public_key(input).filter(|key| key.len() < 60_000) {
        assert_eq!(x509::public_key(&x509::wrap(key)), Some(key));
        assert!(x509::ed25519(key).is_none() || x509::unusable(key).is_none());
    }
    for decompressor in compression::ALL {
        // Only a panic or a hang would be a fault.
        let _ = decompressor.decompress(input, &mut [0; 600]);
    }
}
