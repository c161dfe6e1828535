//! What must hold for any subscription, and for any regular expression.

use super::nodes::defaults::NodeDefaults;
use super::regex::Regex;
use super::subscription::Preparation;

/// A provider has no say about the router, and its names and faults are fit for one line of a log.
pub fn subscription(input: &[u8]) {
    let is_one_line = |text: &str| !text.contains(char::is_control);
    let list = match Preparation::default().parse(input) {
        Ok(list) => list,
        Err(error) => return assert!(is_one_line(&error.to_string())),
    };
    assert!(!list.nodes.is_empty());
    assert!(list.describe_skipped().is_none_or(|it| is_one_line(&it)));
    let defaults = NodeDefaults::default();
    for node in &list.nodes {
        assert!(is_one_line(&node.name) && node.port != 0);
        assert!(!node.password.expose().is_empty());
        assert_eq!(node.socket, defaults.socket);
        assert_eq!(node.pool.max_sessions, defaults.pool.max_sessions);
    }
}

/// Takes the first line for an expression, and the rest for a name.
pub fn regex(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let (pattern, name) = text.split_once('\n').unwrap_or((&text, ""));
    let name = &name[..name.floor_char_boundary(100)];
    let Ok(regex) = Regex::new(pattern, false) else {
        return;
    };
    assert_eq!(regex.replace_all(name, "$0"), name);
    assert_eq!(
        regex.replace_all(name, "<$0>") != name,
        regex.is_match(name)
    );
}
