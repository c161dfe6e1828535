//! The `key=value` text of settings and padding schemes.

/// Lines split at their first `=`, with nothing trimmed.
pub fn pairs(text: &[u8]) -> impl Iterator<Item = (&str, &str)> {
    text.split(|byte| *byte == b'\n')
        .filter_map(|line| str::from_utf8(line).ok()?.split_once('='))
}
