//! Cipher suites whose transcript hash reads our hellos as they were on the wire.
//!
//! Both sides hash every handshake message, and the keys and signatures depend on that hash. So a
//! rewritten hello would end in "cannot decrypt", unless rustls hashes it in place of its own.
//! rustls has no hook for that, but a suite brings its own hash function, and here is one that
//! makes the swap.
//!
//! This is the only code that leans on how rustls works inside, and why its version is pinned. It
//! assumes that, up to the `ServerHello`,
//! - each `update` holds whole handshake messages, starting with the transcript's first;
//! - except when a binder is made, where the last message is a ClientHello that is cut short;
//! - and the hash is fed during the calls that [`shaper::lend`] wraps.
//!
//! If one of these stops being true, the two sides' hashes differ and every handshake in this
//! folder's tests fails. Nothing that the server sent is ever replaced.
//!
//! REALITY also needs rustls not to compare the session id that a `ServerHello` echoes with its
//! own, since the server echoes our token. The hash covers both, and the lab's REALITY tests would
//! fail.

use std::sync::LazyLock;

use rustls::crypto::CipherSuiteCommon;
use rustls::crypto::hash::{Context, Hash, HashAlgorithm, Output};
use rustls::crypto::ring::ALL_CIPHER_SUITES;
use rustls::{SupportedCipherSuite as Suite, Tls12CipherSuite, Tls13CipherSuite};

use super::hello::{CLIENT_HELLO, MESSAGE_HEADER, number};
use super::shaper;

const SERVER_HELLO: u8 = 2;
/// The random that makes a `ServerHello` a `HelloRetryRequest` (RFC 8446, section 4.1.3).
const RETRY_RANDOM: &[u8] = b"\xcf\x21\xad\x74\xe5\x9a\x61\x11\xbe\x1d\x8c\x02\x1e\x65\xb8\x91\
                              \xc2\xa2\x11\x16\x7a\xbb\x8c\x5e\x07\x9e\x09\xe2\xc8\xa8\x33\x9c";

/// ring's suites, each with its hash wrapped. rustls wants them `&'static`, so they leak, once.
pub static SUITES: LazyLock<Vec<Suite>> = LazyLock::new(|| {
    let wrap = |base: &CipherSuiteCommon| CipherSuiteCommon {
        hash_provider: Box::leak(Box::new(SwappingHash(base.hash_provider))),
        ..*base
    };
    let suites = ALL_CIPHER_SUITES.iter().map(|suite| match *suite {
        Suite::Tls13(base) => Suite::Tls13(Box::leak(Box::new(Tls13CipherSuite {
            common: wrap(&base.common),
            ..*base
        }))),
        Suite::Tls12(base) => Suite::Tls12(Box::leak(Box::new(Tls12CipherSuite {
            common: wrap(&base.common),
            ..*base
        }))),
    });
    suites.collect()
});

struct SwappingHash(&'static dyn Hash);

impl Hash for SwappingHash {
    fn start(&self) -> Box<dyn Context> {
        Box::new(Transcript {
            hash: self.0.start(),
            is_past_hellos: false,
        })
    }

    fn hash(&self, data: &[u8]) -> Output {
        self.0.hash(data)
    }

    fn output_len(&self) -> usize {
        self.0.output_len()
    }

    fn algorithm(&self) -> HashAlgorithm {
        self.0.algorithm()
    }
}

struct Transcript {
    hash: Box<dyn Context>,
    is_past_hellos: bool,
}

impl Context for Transcript {
    fn update(&mut self, mut data: &[u8]) {
        while !self.is_past_hellos
            && let Some((&kind, mut rest)) = data.split_first()
            && let Some(length) = number(&mut rest, 3)
        {
            let message;
            (message, data) = data.split_at(data.len().min(MESSAGE_HEADER + length));
            let mut swapped = None;
            if kind == CLIENT_HELLO {
                swapped = shaper::with(|it| it.as_the_server_has_it(message)).flatten();
            } else if kind == SERVER_HELLO && message.get(6..38) != Some(RETRY_RANDOM) {
                self.is_past_hellos = true;
                shaper::with(|it| it.is_answered = true);
            }
            self.hash.update(swapped.as_deref().unwrap_or(message));
        }
        self.hash.update(data);
    }

    fn fork(&self) -> Box<dyn Context> {
        Box::new(Self {
            hash: self.hash.fork(),
            is_past_hellos: self.is_past_hellos,
        })
    }

    fn fork_finish(&self) -> Output {
        self.hash.fork_finish()
    }

    fn finish(self: Box<Self>) -> Output {
        self.hash.finish()
    }
}
