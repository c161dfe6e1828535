//! One direction's key, which seals or opens a record where it lies.

use ring::aead::{self, Aad, LessSafeKey, Nonce, Tag, UnboundKey};
use rustls::{ConnectionTrafficSecrets as Secrets, Error, PeerMisbehaved};

pub const HEADER: usize = 5;
pub const MAX_PLAINTEXT: usize = 16 * 1024;
/// TLS 1.3 allows 256 bytes beyond the plaintext, and our TLS 1.2 suites add fewer.
pub const MAX_RECORD: usize = HEADER + MAX_PLAINTEXT + 256;
pub const APPLICATION_DATA: u8 = 23;
const TAG: usize = 16;
/// The end of the nonce, which TLS 1.2 sends before the ciphertext under AES.
const EXPLICIT_NONCE: usize = 8;

pub struct Cipher {
    key: LessSafeKey,
    iv: [u8; aead::NONCE_LEN],
    /// How many records the key has been used for.
    pub sequence: u64,
    pub is_tls13: bool,
    explicit_nonce: usize,
}

impl Cipher {
    pub fn new((sequence, secrets): (u64, Secrets), is_tls13: bool) -> Result<Self, Error> {
        let unknown = || Error::General("the cipher is not one of ours".into());
        let (algorithm, key, iv) = match &secrets {
            Secrets::Aes128Gcm { key, iv } => (&aead::AES_128_GCM, key, iv),
            Secrets::Aes256Gcm { key, iv } => (&aead::AES_256_GCM, key, iv),
            Secrets::Chacha20Poly1305 { key, iv } => (&aead::CHACHA20_POLY1305, key, iv),
            _ => return Err(unknown()),
        };
        let is_explicit = !is_tls13 && algorithm != &aead::CHACHA20_POLY1305;
        Ok(Self {
            key: LessSafeKey::new(UnboundKey::new(algorithm, key.as_ref()).map_err(|_| unknown())?),
            iv: iv.as_ref().try_into().map_err(|_| unknown())?,
            sequence,
            is_tls13,
            explicit_nonce: if is_explicit { EXPLICIT_NONCE } else { 0 },
        })
    }

    /// Where a record's plaintext starts.
    pub fn lead(&self) -> usize {
        HEADER + self.explicit_nonce
    }

    /// Makes a record at the front of `out`, around the `length` bytes that lie at [`Self::lead`].
    /// Returns the record's length.
    pub fn seal(&mut self, kind: u8, length: usize, out: &mut [u8]) -> Result<usize, Error> {
        let (lead, rest) = out.split_at_mut(self.lead());
        let (sealed, tag): (usize, Tag) = self.seal_apart(kind, lead, &mut rest[..=length])?;
        rest[sealed..][..TAG].copy_from_slice(tag.as_ref());
        Ok(lead.len() + sealed + TAG)
    }

    /// Fills `lead`, and seals the plaintext in `body`, whose last byte is spare. Returns the
    /// length of the ciphertext there, and the tag that ends the record.
    pub fn seal_apart(
        &mut self,
        kind: u8,
        lead: &mut [u8],
        body: &mut [u8],
    ) -> Result<(usize, Tag), Error> {
        let length: usize = body.len() - 1;
        // TLS 1.3 hides the kind behind the plaintext.
        body[length] = kind;
        let sealed: &mut [u8] = &mut body[..length + usize::from(self.is_tls13)];
        let shown = if self.is_tls13 {
            APPLICATION_DATA
        } else {
            kind
        };
        let header = header(shown, self.explicit_nonce + sealed.len() + TAG);
        let (nonce, tls12_aad) = (self.nonce(), self.tls12_aad(kind, length));
        lead[..HEADER].copy_from_slice(&header);
        lead[HEADER..].copy_from_slice(&nonce[nonce.len() - self.explicit_nonce..]);
        let aad = Aad::from(if self.is_tls13 {
            &header[..]
        } else {
            &tls12_aad
        });
        let tag = (self.key)
            .seal_in_place_separate_tag(Nonce::assume_unique_for_key(nonce), aad, sealed)
            .map_err(|_| Error::EncryptError)?;
        self.sequence += 1;
        Ok((sealed.len(), tag))
    }

    /// Opens the whole record that is `buffer[start..]`, and leaves its plaintext at the front of
    /// `buffer`. Returns its kind and that plaintext's length.
    pub fn open(&mut self, buffer: &mut [u8], start: usize) -> Result<(u8, usize), Error> {
        let (record, body) = (&buffer[start..], start + self.lead());
        let length = (record.len().checked_sub(self.lead() + TAG)).ok_or(Error::DecryptError)?;
        let header: [u8; HEADER] = *record.first_chunk().ok_or(Error::DecryptError)?;
        let (mut nonce, tls12_aad) = (self.nonce(), self.tls12_aad(header[0], length));
        nonce[aead::NONCE_LEN - self.explicit_nonce..]
            .copy_from_slice(&record[HEADER..self.lead()]);
        let aad = Aad::from(if self.is_tls13 {
            &header[..]
        } else {
            &tls12_aad
        });
        let plain = (self.key)
            .open_within(Nonce::assume_unique_for_key(nonce), aad, buffer, body..)
            .map_err(|_| Error::DecryptError)?;
        self.sequence += 1;
        if length > MAX_PLAINTEXT + usize::from(self.is_tls13) {
            return Err(Error::PeerSentOversizedRecord);
        }
        if !self.is_tls13 {
            return Ok((header[0], length));
        }
        // The kind is the last byte that is not padding.
        let end = plain.iter().rposition(|byte| *byte != 0);
        let end = end.filter(|_| header[0] == APPLICATION_DATA);
        let end = end.ok_or(PeerMisbehaved::IllegalTlsInnerPlaintext)?;
        Ok((plain[end], end))
    }

    fn nonce(&self) -> [u8; aead::NONCE_LEN] {
        let mut nonce = self.iv;
        for (byte, count) in nonce[4..].iter_mut().zip(self.sequence.to_be_bytes()) {
            *byte ^= count;
        }
        nonce
    }

    fn tls12_aad(&self, kind: u8, length: usize) -> [u8; 8 + HEADER] {
        let mut aad = [0; 8 + HEADER];
        aad[..8].copy_from_slice(&self.sequence.to_be_bytes());
        aad[8..].copy_from_slice(&header(kind, length));
        aad
    }
}

fn header(kind: u8, length: usize) -> [u8; HEADER] {
    let [.., high, low] = length.to_be_bytes();
    [kind, 3, 3, high, low]
}

/// The length of the record that `bytes` start with, once its header is there.
pub fn record_length(bytes: &[u8]) -> Option<usize> {
    let [_, _, _, high, low] = *bytes.first_chunk()?;
    Some(HEADER + usize::from(u16::from_be_bytes([high, low])))
}
