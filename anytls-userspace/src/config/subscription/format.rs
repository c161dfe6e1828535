//! Tells a list's format from its content.

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};

use super::collector::{Collector, NodeList};
use super::links::{self, starts_with_scheme};
use super::preparation::Preparation;
use super::{clash, sing_box};
use crate::config::nodes::entry::Origin;
use crate::config::reader::Error;
use crate::text;

impl Preparation {
    /// Reads a list that someone else wrote. It is an error if no node is left.
    pub fn parse(&self, bytes: &[u8]) -> Result<NodeList, Error> {
        let mut collector = Collector::new(self, Origin::Downloaded);
        // A name in another encoding must not cost the whole list.
        let text = text::decode(bytes).text;
        let unwrapped = unwrap_each_link(&text).or_else(|| unwrap_base64(&text));
        read(unwrapped.as_deref().unwrap_or(&text), &mut collector)?;
        let usable = collector.nodes.len();
        let list = collector.finish();
        match (list.nodes.len(), usable, list.describe_skipped()) {
            (0, 0, None) => Err(Error::new("the list is empty")),
            (0, 0, Some(skipped)) => Err(Error::new(format!(
                "the list has no usable node: {skipped}"
            ))),
            (0, ..) => Err(Error::new(format!(
                "the filters leave none of its {usable} nodes"
            ))),
            _ => Ok(list),
        }
    }
}

fn read(text: &str, collector: &mut Collector<'_>) -> Result<(), Error> {
    let text = &text.replace("\r\n", "\n").replace('\r', "\n");
    match text.trim_start().chars().next() {
        None => Ok(()),
        Some('<') => Err(Error::new("this is a web page, not a list of nodes")),
        Some('{' | '/') if text.contains("\"outbounds\"") => sing_box::read(text, collector),
        Some('{') => clash::read(text, collector),
        _ if text.lines().any(clash::is_heading) => clash::read(text, collector),
        _ => links::read(text, collector),
    }
}

/// For lists in which each line is encoded by itself.
fn unwrap_each_link(text: &str) -> Option<String> {
    let links = text.split_whitespace().map(unwrap_base64);
    links
        .map(|link| link.filter(|link| starts_with_scheme(link)))
        .collect()
}

/// Takes either alphabet, with or without padding, in lines or in separately encoded pieces.
fn unwrap_base64(text: &str) -> Option<String> {
    let lenient = GeneralPurposeConfig::new()
        .with_decode_allow_trailing_bits(true)
        .with_decode_padding_mode(DecodePaddingMode::Indifferent);
    let engine = GeneralPurpose::new(&base64::alphabet::STANDARD, lenient);
    let mut symbols = Vec::new();
    for byte in text.bytes() {
        match byte {
            b'-' => symbols.push(b'+'),
            b'_' => symbols.push(b'/'),
            b'+' | b'/' | b'=' => symbols.push(byte),
            _ if byte.is_ascii_alphanumeric() => symbols.push(byte),
            _ if byte.is_ascii_whitespace() => {}
            _ => return None,
        }
    }
    let mut plain = Vec::new();
    for piece in symbols
        .split(|symbol| *symbol == b'=')
        .filter(|piece| !piece.is_empty())
    {
        engine.decode_vec(piece, &mut plain).ok()?;
        plain.push(b'\n');
    }
    Some(text::decode(&plain).text.into_owned())
}
