//! Just enough DER to find the key in a certificate that rustls will not read.

const INTEGER: u8 = 0x02;
const BIT_STRING: u8 = 0x03;
const SEQUENCE: u8 = 0x30;
const VERSION: u8 = 0xa0;

/// How the `AlgorithmIdentifier` of each kind of key begins or ends.
const RSA: &[u8] = b"\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x01\x01";
const P256: &[u8] = b"\x06\x08\x2a\x86\x48\xce\x3d\x03\x01\x07";
const P384: &[u8] = b"\x06\x05\x2b\x81\x04\x00\x22";
const P521: &[u8] = b"\x06\x05\x2b\x81\x04\x00\x23";
const ED25519: &[u8] = b"\x06\x03\x2b\x65\x70";

/// The contents of a certificate's `SubjectPublicKeyInfo`.
pub fn public_key(mut certificate: &[u8]) -> Option<&[u8]> {
    let mut signed = take(&mut certificate, SEQUENCE)?;
    let mut fields = take(&mut signed, SEQUENCE)?;
    if fields.first() == Some(&VERSION) {
        take(&mut fields, VERSION)?;
    }
    // The serial number, signature algorithm, issuer, validity and subject.
    for tag in [INTEGER, SEQUENCE, SEQUENCE, SEQUENCE, SEQUENCE] {
        take(&mut fields, tag)?;
    }
    take(&mut fields, SEQUENCE)
}

/// The 32 bytes of `key`, if it is an Ed25519 one.
pub fn ed25519(key: &[u8]) -> Option<&[u8]> {
    let (algorithm, bits) = split(key)?;
    (algorithm == ED25519 && bits.len() == 32).then_some(bits)
}

/// Describes `key` if ring cannot check signatures with it.
pub fn unusable(key: &[u8]) -> Option<String> {
    let (algorithm, mut bits) = split(key)?;
    if algorithm.starts_with(RSA) {
        let modulus = take(&mut take(&mut bits, SEQUENCE)?, INTEGER)?;
        let size = 8 * modulus.strip_prefix(&[0]).unwrap_or(modulus).len();
        return (!(2048..=8192).contains(&size)).then(|| format!("an RSA key of {size} bits"));
    }
    if algorithm.ends_with(P521) {
        return Some("a P-521 key".into());
    }
    let is_known = [P256, P384, ED25519]
        .iter()
        .any(|it| algorithm.ends_with(it));
    (!is_known).then(|| "a key of an unusual kind".into())
}

/// A version 3 certificate that holds `key` and nothing else. Nobody has signed it.
pub fn wrap(key: &[u8]) -> Vec<u8> {
    let empty: &[u8] = &[SEQUENCE, 0];
    let version_and_serial: &[u8] = &[VERSION, 3, INTEGER, 1, 2, INTEGER, 1, 1];
    let fields = sequence(&[version_and_serial, &empty.repeat(4), &sequence(&[key])]);
    sequence(&[&fields, empty, &[BIT_STRING, 1, 0]])
}

fn split(mut key: &[u8]) -> Option<(&[u8], &[u8])> {
    let algorithm = take(&mut key, SEQUENCE)?;
    Some((algorithm, take(&mut key, BIT_STRING)?.strip_prefix(&[0])?))
}

/// The contents of the next element, which must have this tag.
fn take<'a>(input: &mut &'a [u8], tag: u8) -> Option<&'a [u8]> {
    let (length, rest) = match input.strip_prefix(&[tag])? {
        [short @ 0..=0x7f, rest @ ..] | [0x81, short, rest @ ..] => (u16::from(*short), rest),
        [0x82, high, low, rest @ ..] => (u16::from_be_bytes([*high, *low]), rest),
        _ => return None,
    };
    *input = rest;
    input.split_off(..usize::from(length))
}

fn sequence(parts: &[&[u8]]) -> Vec<u8> {
    let contents = parts.concat();
    let header = match contents.len().to_be_bytes() {
        [.., 0, short @ ..0x80] => vec![SEQUENCE, short],
        [.., 0, low] => vec![SEQUENCE, 0x81, low],
        [.., high, low] => vec![SEQUENCE, 0x82, high, low],
    };
    [header, contents].concat()
}
