//! What a sniffer returns, and which bytes count as a name.

use std::net::IpAddr;
use std::sync::Arc;

/// Past this many bytes, a flow has no name.
pub const MAX_BYTES: usize = 16 * 1024;
/// What encrypted hellos show in place of the name, for every site behind one provider.
const COVER_NAME: &str = "cloudflare-ech.com";

pub type Sniffed = Result<Arc<str>, Miss>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Miss {
    /// More bytes may hold a name.
    Incomplete,
    Nameless,
}

/// Whether `text` is labels of letters, digits, `-` and `_`, with dots between, and no address.
pub fn is_host_name(text: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    let is_label = |label: &str| (1..=63).contains(&label.len()) && label.bytes().all(is_allowed);
    text.len() <= 253 && text.split('.').all(is_label) && text.parse::<IpAddr>().is_err()
}

/// In lower case, and safe to print. An address is no name.
pub fn host_name(bytes: &[u8]) -> Sniffed {
    let bytes = bytes.strip_suffix(b".").unwrap_or(bytes);
    let is_allowed = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_.".contains(byte);
    if !(1..=253).contains(&bytes.len()) || !bytes.iter().all(is_allowed) {
        return Err(Miss::Nameless);
    }
    let name = String::from_utf8_lossy(bytes).to_ascii_lowercase();
    if name == COVER_NAME || name.parse::<IpAddr>().is_ok() {
        return Err(Miss::Nameless);
    }
    Ok(name.into())
}
