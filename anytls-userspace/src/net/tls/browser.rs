//! What each browser's ClientHello holds. `cargo xtask hellos` compares it with the real ones.

use Body::{Bytes, List, PerConnection};

use super::hello::kind;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Browser {
    Chrome,
    Firefox,
}

#[derive(Debug)]
pub struct Profile {
    pub ciphers: &'static [u16],
    /// On a CPU that has no AES instructions.
    pub ciphers_without_aes: &'static [u16],
    pub extensions: &'static [(u16, Body)],
    /// Each connection has its own order, between an extension of GREASE at either end.
    pub shuffles: bool,
    /// How many of the leading groups get a key share, GREASE aside.
    pub shares: usize,
    /// The X25519 share repeats the key in the X25519MLKEM768 one.
    pub repeats_key: bool,
    /// A hello that resumes TLS 1.3 still has the extension for TLS 1.2's tickets.
    pub always_asks_for_ticket: bool,
    /// The ciphers that the decoy ECH extension picks from.
    pub ech_ciphers: &'static [u8],
    pub ech_ciphers_without_aes: &'static [u8],
    pub ech_length: EchLength,
}

/// Of the decoy ECH extension's payload.
#[derive(Debug)]
pub enum EchLength {
    OneOf(&'static [usize]),
    /// That of an inner hello: `fixed` bytes and any ticket, padded to a multiple of 32, and `more`.
    Padded {
        fixed: usize,
        more: usize,
    },
}

#[derive(Debug)]
pub enum Body {
    Bytes(&'static [u8]),
    /// 16-bit values, behind a length of this many bytes.
    List(usize, &'static [u16]),
    PerConnection,
}

/// Stands for a value that each connection draws afresh.
pub const GREASE: u16 = 0x0a0a;
pub const ALPN: [&str; 2] = ["h2", "http/1.1"];

impl Browser {
    pub(super) fn profile(self) -> &'static Profile {
        match self {
            Self::Chrome => &CHROME,
            Self::Firefox => &FIREFOX,
        }
    }
}

/// Chromium 156.
#[rustfmt::skip]
static CHROME: Profile = Profile {
    ciphers: &[
        GREASE, 0x1301, 0x1302, 0x1303, 0xc02b, 0xc02f, 0xc02c, 0xc030, 0xcca9, 0xcca8, 0xc013,
        0xc014, 0x009c, 0x009d, 0x002f, 0x0035,
    ],
    ciphers_without_aes: &[
        GREASE, 0x1303, 0x1301, 0x1302, 0xcca9, 0xcca8, 0xc02b, 0xc02f, 0xc02c, 0xc030, 0xc013,
        0xc014, 0x009c, 0x009d, 0x002f, 0x0035,
    ],
    extensions: &[
        (kind::SERVER_NAME, PerConnection),
        (kind::STATUS_REQUEST, Bytes(&[1, 0, 0, 0, 0])),
        (kind::GROUPS, List(2, &[GREASE, 0x11ec, 0x001d, 0x0017, 0x0018])),
        (kind::POINT_FORMATS, Bytes(&[1, 0])),
        (kind::SIGNATURES, List(2, &[
            GREASE, 0x0904, 0x0905, 0x0906, 0x0403, 0x0804, 0x0401, 0x0503, 0x0805, 0x0501, 0x0806,
            0x0601,
        ])),
        (kind::ALPN, PerConnection),
        (kind::CERTIFICATE_TIMESTAMPS, Bytes(&[])),
        (kind::EXTENDED_MASTER_SECRET, Bytes(&[])),
        (kind::CERTIFICATE_COMPRESSION, List(1, &[2])),
        (kind::SESSION_TICKET, PerConnection),
        (kind::VERSIONS, List(1, &[GREASE, 0x0304, 0x0303])),
        (kind::PSK_MODES, Bytes(&[1, 1])),
        (kind::KEY_SHARES, PerConnection),
        (kind::APPLICATION_SETTINGS, Bytes(b"\0\x03\x02h2")),
        (kind::TRUST_ANCHORS, Bytes(
            b"\x00\xb8\x05\x82\xdf\x13\x02\x01\x05\x82\xdf\x13\x02\x06\x05\x82\xdf\x13\x02\x0d\
              \x05\x82\xdf\x13\x02\x0e\x05\x82\xdf\x13\x02\x0f\x05\x82\xdf\x13\x02\x12\x05\x82\
              \xdf\x13\x02\x13\x05\x82\xdf\x13\x02\x14\x08\x83\x9a\x64\x8c\x9b\x2d\x01\x07\x08\
              \x83\x9a\x64\x8c\x9b\x2d\x01\x08\x08\x83\x9a\x64\x8c\x9b\x2d\x01\x09\x08\x83\x9a\
              \x64\x8c\x9b\x2d\x01\x0a\x08\x83\x9a\x64\x8c\x9b\x2d\x01\x0b\x08\x83\x9a\x64\x8c\
              \x9b\x2d\x01\x0c\x08\x83\x9a\x64\x8c\x9b\x2d\x01\x0d\x08\x83\x9a\x64\x8c\x9b\x2d\
              \x01\x12\x08\x83\x9a\x64\x8c\x9b\x2d\x01\x13\x04\xd6\x79\x09\x01\x04\xd6\x79\x09\
              \x04\x04\xd6\x79\x09\x05\x04\xd6\x79\x09\x06\x04\xd6\x79\x09\x07\x04\xd6\x79\x09\
              \x08\x04\xd6\x79\x09\x0a\x04\xd6\x79\x09\x0b\x04\xd6\x79\x09\x0c\x04\xd6\x79\x09\
              \x0d\x04\xd6\x79\x09\x0f",
        )),
        (kind::ECH, PerConnection),
        (kind::RENEGOTIATION, Bytes(&[0])),
    ],
    shuffles: true,
    shares: 2,
    repeats_key: false,
    always_asks_for_ticket: true,
    ech_ciphers: &[1],
    ech_ciphers_without_aes: &[3],
    ech_length: EchLength::OneOf(&[144, 176, 208, 240]),
};

#[rustfmt::skip]
const FIREFOX_CIPHERS: &[u16] = &[
    0x1301, 0x1303, 0x1302, 0xc02b, 0xc02f, 0xcca9, 0xcca8, 0xc02c, 0xc030, 0xc00a, 0xc013, 0xc014,
    0x009c, 0x009d, 0x002f, 0x0035,
];

/// Firefox 153 ESR.
#[rustfmt::skip]
static FIREFOX: Profile = Profile {
    ciphers: FIREFOX_CIPHERS,
    ciphers_without_aes: FIREFOX_CIPHERS,
    extensions: &[
        (kind::SERVER_NAME, PerConnection),
        (kind::EXTENDED_MASTER_SECRET, Bytes(&[])),
        (kind::RENEGOTIATION, Bytes(&[0])),
        (kind::GROUPS, List(2, &[0x11ec, 0x001d, 0x0017, 0x0018, 0x0019, 0x0100, 0x0101])),
        (kind::POINT_FORMATS, Bytes(&[1, 0])),
        (kind::SESSION_TICKET, PerConnection),
        (kind::ALPN, PerConnection),
        (kind::STATUS_REQUEST, Bytes(&[1, 0, 0, 0, 0])),
        (kind::DELEGATED_CREDENTIALS, List(2, &[0x0403, 0x0503, 0x0603, 0x0203])),
        (kind::CERTIFICATE_TIMESTAMPS, Bytes(&[])),
        (kind::KEY_SHARES, PerConnection),
        (kind::VERSIONS, List(1, &[0x0304, 0x0303])),
        (kind::SIGNATURES, List(2, &[
            0x0403, 0x0503, 0x0603, 0x0804, 0x0805, 0x0806, 0x0401, 0x0501, 0x0601, 0x0203, 0x0201,
        ])),
        (kind::PSK_MODES, Bytes(&[1, 1])),
        (kind::RECORD_SIZE_LIMIT, Bytes(&[0x40, 0x01])),
        (kind::CERTIFICATE_COMPRESSION, List(1, &[1, 2, 3])),
        (kind::ECH, PerConnection),
    ],
    shuffles: false,
    shares: 3,
    repeats_key: true,
    always_asks_for_ticket: false,
    ech_ciphers: &[1, 3],
    ech_ciphers_without_aes: &[1, 3],
    ech_length: EchLength::Padded { fixed: 220, more: 15 },
};
