//! A list with one link on each line.

use super::collector::Collector;
use crate::config::reader::Error;
use crate::net::UrlParts;

pub fn read(text: &str, collector: &mut Collector<'_>) -> Result<(), Error> {
    let lines = || text.lines().map(str::trim);
    if !lines().any(starts_with_scheme) {
        return Err(Error::new(
            "this is neither Clash YAML, sing-box JSON nor a list of links",
        ));
    }
    // Shadowrocket's format puts the provider's name and quota in front.
    let remarks = ["#", "//", "REMARKS=", "STATUS="];
    for line in lines().filter(|line| !line.is_empty()) {
        if starts_with_scheme(line) {
            let node = collector.reader().link(line);
            collector.add(node);
        } else if !remarks.iter().any(|start| line.starts_with(start)) {
            collector.skip("the line is no link".into());
        }
    }
    Ok(())
}

pub fn starts_with_scheme(line: &str) -> bool {
    !UrlParts::of(line).scheme.is_empty()
}
