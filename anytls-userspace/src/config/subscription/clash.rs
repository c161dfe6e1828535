//! The `proxies` list of a Clash or mihomo file.

use super::collector::{Collector, MAX_ENTRIES, too_many_entries};
use crate::config::reader::{Document, Error, Value};

pub fn is_heading(line: &str) -> bool {
    let key = line
        .split_once(':')
        .map(|(key, _)| key.trim().trim_matches(['"', '\'']));
    key == Some("proxies")
}

/// Parses each entry by itself where it can. That needs a fraction of the memory, since most of
/// such a file is groups and rules, and a syntax error then costs one node.
pub fn read(text: &str, collector: &mut Collector<'_>) -> Result<(), Error> {
    let entries = split(text);
    if entries.len() > MAX_ENTRIES {
        return Err(too_many_entries());
    }
    let lone = || entries.iter().map(|entry| Document::parse(entry));
    let needs_whole =
        |(entry, parsed): (&&str, Result<Document, Error>)| parsed.is_err() && entry.contains('*');
    // An entry may be an alias of something outside it.
    let has_aliases = text.contains('&') && entries.iter().zip(lone()).any(needs_whole);
    if entries.is_empty() || has_aliases {
        match Document::parse(text) {
            Ok(document) => {
                let proxies = document.root().table()?.get_verbatim("proxies");
                return add_all(
                    proxies.ok_or_else(|| Error::new("the document has no `proxies`"))?,
                    collector,
                );
            }
            Err(error) if entries.is_empty() => return Err(error),
            Err(_) => {}
        }
    }
    for parsed in lone() {
        match parsed {
            Ok(document) => add_all(document.root(), collector)?,
            Err(error) => collector.add(Err(error)),
        }
    }
    Ok(())
}

fn add_all(list: Value<'_>, collector: &mut Collector<'_>) -> Result<(), Error> {
    for entry in list.list()? {
        let node = collector.reader().entry(entry);
        collector.add(node);
    }
    Ok(())
}

/// The lines of each `- ` entry under a top-level `proxies:`.
fn split(text: &str) -> Vec<&str> {
    let (mut starts, mut end) = (Vec::new(), 0);
    let (mut inside, mut indent) = (false, None);
    for line in text.split_inclusive('\n') {
        let content = line.trim_start_matches(' ');
        let depth = line.len() - content.len();
        let is_entry = content
            .strip_prefix('-')
            .is_some_and(|rest| rest.starts_with(char::is_whitespace));
        if !inside {
            inside = depth == 0 && is_heading(line);
        } else if is_entry && *indent.get_or_insert(depth) >= depth {
            starts.push(end);
        } else if !content.trim().is_empty()
            && !content.starts_with('#')
            && (!line.starts_with([' ', '\t']) || starts.is_empty())
        {
            break;
        }
        end += line.len();
        if starts.len() > MAX_ENTRIES {
            break;
        }
    }
    starts.push(end);
    starts
        .windows(2)
        .map(|pair| &text[pair[0]..pair[1]])
        .collect()
}
