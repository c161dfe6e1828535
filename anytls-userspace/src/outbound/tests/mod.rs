mod blame;
mod groups;
mod health;
mod loading;

use std::path::Path;

use super::context::Context;
use super::group::Exit;
use super::table::{ExitTable, Sources};
use super::*;
use crate::config::{self, Target, Warnings};

/// The exits of a file, and its warnings.
fn load(text: &str) -> Result<(ExitTable, Vec<String>), config::Error> {
    let mut warnings = Warnings::default();
    let config = config::from_text(text, Path::new(""), &mut warnings)?;
    let lists = Providers::load(&config, &mut warnings)?;
    warnings.append(lists.list_warnings());
    Ok((
        ExitTable::build(&Sources::new(&config, lists.0), &ExitTable::default()),
        warnings.lines(),
    ))
}

/// A file with the nodes `a` to `d`, of which `c` carries no UDP.
fn file(groups: &str) -> String {
    let nodes = "['anytls://p@h#a', 'anytls://p@h#b', 'anytls://p@h?udp=0#c', 'anytls://p@h#d']";
    format!("mixed-port: 1\nproxies: {nodes}\nproxy-groups: [{groups}]\n")
}

fn members(table: &ExitTable, group: &str) -> String {
    let names: Vec<_> = table
        .group(group)
        .unwrap()
        .members
        .iter()
        .map(Exit::name)
        .collect();
    names.join(",")
}
