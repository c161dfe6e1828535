//! A reader who follows `docs/architecture.md` finds each name in the file that it gives.

use std::fs;
use std::path::Path;

#[test]
fn each_name_in_the_walks_is_defined_in_its_file() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let page = fs::read_to_string(root.join("docs/architecture.md")).unwrap();
    // Code and prose alternate, so "`Name` (`path`)" is three pieces in a row.
    let pieces: Vec<&str> = page.split('`').collect();
    let mut checked = 0;
    for three in pieces.windows(3) {
        let (item, between, path) = (three[0], three[1], three[2]);
        if between.trim() != "(" || Path::new(path).extension().is_none_or(|it| it != "rs") {
            continue;
        }
        let folders = [root.join("anytls-userspace/src"), root.clone()];
        let mut sources = folders.iter().map(|it| fs::read_to_string(it.join(path)));
        let source = sources.find_map(Result::ok);
        let source = source.unwrap_or_else(|| panic!("{path} is gone"));
        let words: Vec<&str> = source
            .split(|it: char| !it.is_alphanumeric() && it != '_')
            .collect();
        let name = item.rsplit("::").next().unwrap();
        let defines = |pair: &[&str]| {
            matches!(pair[0], "fn" | "struct" | "enum" | "trait" | "type") && pair[1] == name
        };
        assert!(words.windows(2).any(defines), "{path} lacks {item}");
        checked += 1;
    }
    assert!(checked > 50, "only {checked} names were found");
}
