//! Compiles a gettext `.po` file into the web interface's `.lmo`.
//!
//! That is the translations, each padded to four bytes; then an index, sorted by the hash of the
//! original; then the index's offset. All numbers have 32 bits, and are big-endian.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};

/// The index has the formula for plurals under this key.
const PLURAL_FORMS: u32 = 0;

/// One entry's keywords, such as `msgid` and `msgstr[0]`, with their texts.
type Message = Vec<(String, String)>;

pub fn compile(po: &str) -> Result<Vec<u8>> {
    let mut translations = BTreeMap::new();
    for message in parse(po)? {
        for (key, text) in translations_of(&message) {
            let known = translations.insert(key, text.to_owned());
            ensure!(
                known.is_none(),
                "an original comes twice, or shares its hash: {message:?}"
            );
        }
    }
    let (mut texts, mut index) = (Vec::new(), Vec::new());
    for (key, text) in translations {
        // The second number is not used in a look-up, but the formula's must be 0.
        let count = u32::from(key != PLURAL_FORMS);
        index.extend([key, count, texts.len().try_into()?, text.len().try_into()?]);
        texts.extend(text.as_bytes());
        texts.resize(texts.len().next_multiple_of(4), 0);
    }
    index.push(texts.len().try_into()?);
    texts.extend(index.into_iter().flat_map(u32::to_be_bytes));
    Ok(texts)
}

fn translations_of(message: &Message) -> Vec<(u32, &str)> {
    let field = |name: &str| {
        message
            .iter()
            .find(|(it, _)| it == name)
            .map(|(_, text)| &**text)
    };
    // LuCI looks a text up with its white space folded.
    let folded = |text: &str| text.split_ascii_whitespace().collect::<Vec<_>>().join(" ");
    let original = folded(field("msgid").unwrap_or_default());
    if original.is_empty() {
        let header = field("msgstr").unwrap_or_default().lines();
        let formulas = header.filter_map(|line| line.strip_prefix("Plural-Forms: "));
        return formulas.map(|formula| (PLURAL_FORMS, formula)).collect();
    }
    let context = field("msgctxt")
        .map(|it| folded(it) + "\x01")
        .unwrap_or_default();
    let filled = message.iter().filter(|(_, text)| !text.is_empty());
    let keyed = filled.filter_map(|(keyword, text)| {
        let form = keyword
            .strip_prefix("msgstr")?
            .replace('[', "\x02")
            .replace(']', "");
        Some((
            hash(format!("{context}{original}{form}").as_bytes()),
            &**text,
        ))
    });
    keyed.collect()
}

fn parse(po: &str) -> Result<Vec<Message>> {
    let mut messages: Vec<Message> = Vec::new();
    for (number, line) in (1..).zip(po.trim_start_matches('\u{feff}').lines()) {
        let line = line.trim();
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let (keyword, quoted) = line.split_at(line.find('"').unwrap_or(0));
        // The escapes that translators use are JSON's too.
        let text: String =
            serde_json::from_str(quoted).with_context(|| format!("line {number}"))?;
        let last = messages.last_mut().and_then(|it| it.last_mut());
        match (keyword.trim(), last) {
            ("", Some((_, so_far))) => so_far.push_str(&text),
            (keyword @ ("msgctxt" | "msgid"), last)
                if last.as_ref().is_none_or(|it| it.0 != "msgctxt") =>
            {
                messages.push(vec![(keyword.into(), text)]);
            }
            (keyword, Some(_)) if keyword.starts_with("msg") => {
                let index = messages.len() - 1;
                messages[index].push((keyword.into(), text));
            }
            _ => bail!("line {number} belongs to no entry"),
        }
    }
    Ok(messages)
}

/// Paul Hsieh's "super fast hash", started from the length.
fn hash(bytes: &[u8]) -> u32 {
    let pair = |low, high| u32::from(u16::from_le_bytes([low, high]));
    let signed = |byte: u8| i32::from(byte.cast_signed()).cast_unsigned();
    let stir = |it: u32, left: u32, right: u32| {
        let it = it ^ (it << left);
        it.wrapping_add(it >> right)
    };
    let (blocks, tail) = bytes.as_chunks();
    let start = u32::try_from(bytes.len()).unwrap_or(u32::MAX);
    let sum = blocks.iter().fold(start, |sum, &[b0, b1, b2, b3]| {
        let sum = sum.wrapping_add(pair(b0, b1));
        let sum = sum ^ (sum << 16) ^ (pair(b2, b3) << 11);
        sum.wrapping_add(sum >> 11)
    });
    let sum = match *tail {
        [b0] => stir(sum.wrapping_add(signed(b0)), 10, 1),
        [b0, b1] => stir(sum.wrapping_add(pair(b0, b1)), 11, 17),
        [b0, b1, b2] => {
            let sum = sum.wrapping_add(pair(b0, b1));
            let sum = sum ^ (sum << 16) ^ (signed(b2) << 18);
            sum.wrapping_add(sum >> 11)
        }
        _ => sum,
    };
    stir(stir(stir(sum, 3, 5), 4, 17), 25, 6)
}
