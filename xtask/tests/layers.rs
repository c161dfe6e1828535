//! The daemon's imports point one way. `docs/architecture.md` shows the same layers.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use syn::visit::{self, Visit};
use syn::{Attribute, Item, ItemMod, ItemUse, UseTree, Visibility};

/// A module imports only from those after it.
const LAYERS: [&str; 20] = [
    "cli", "daemon", "control", "inbound", "dns", "outbound", "route", "flows", "anytls", "flow",
    "datapath", "config", "sniff", "cores", "net", "memory", "stats", "file", "logging", "text",
];

/// The segments of a path from the crate's root.
type Name = Vec<String>;

/// Each file, under its module's name. Test code is left out.
#[derive(Default)]
struct Tree(BTreeMap<Name, File>);

#[derive(Default)]
struct File {
    children: Vec<String>,
    /// The paths that it imports or spells out, as written.
    paths: Vec<Name>,
    /// What each imported or re-exported name stands for, as written.
    aliases: BTreeMap<String, Name>,
}

#[test]
fn the_daemon_keeps_to_its_layers_and_no_two_files_import_each_other() {
    let faults = Tree::read(&xtask::shell::root().join("anytls-userspace/src")).faults();
    assert!(faults.is_empty(), "\n{}", faults.join("\n"));
}

#[test]
fn each_kind_of_fault_is_found() {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in [
        ("lib.rs", "mod anytls; mod dns; mod net; mod stray;"),
        ("anytls.rs", "#[cfg(test)] use crate::dns::A;"),
        ("stray.rs", "use crate::net::N;"),
        ("net.rs", "fn f() { crate::dns::A::new(); }"),
        ("dns/mod.rs", "mod a; mod b; pub use a::A; pub use b::B;"),
        ("dns/a.rs", "use super::B; use crate::anytls::{self, Pool};"),
        ("dns/b.rs", "use crate::dns::{a::A as Other};"),
    ] {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    let expected = [
        "dns::a and dns::b import each other",
        "dns::a imports anytls, which only outbound may",
        "net imports dns, which is above it",
        "stray is in no layer",
    ];
    assert_eq!(Tree::read(folder.path()).faults(), expected);
}

impl Tree {
    fn read(source: &Path) -> Self {
        let mut tree = Self::default();
        let mut waiting = vec![Name::new()];
        while let Some(module) = waiting.pop() {
            let base = source.join(module.join("/"));
            let places = [
                base.join("lib.rs"),
                base.join("mod.rs"),
                base.with_extension("rs"),
            ];
            let text = places.iter().find_map(|it| fs::read_to_string(it).ok());
            let mut file = File::default();
            file.visit_file(&syn::parse_file(&text.expect("a module's file")).unwrap());
            waiting.extend(file.children.iter().map(|it| joined(&module, it)));
            tree.0.insert(module, file);
        }
        tree
    }

    fn faults(&self) -> Vec<String> {
        let mut faults = BTreeSet::new();
        let mut imports = BTreeSet::new();
        for (module, file) in self.0.iter().filter(|(module, _)| !module.is_empty()) {
            let Some(layer) = LAYERS.iter().position(|it| *it == module[0]) else {
                faults.insert(format!("{} is in no layer", module[0]));
                continue;
            };
            for path in &file.paths {
                let Some((named, owner)) = self.resolve(module, path) else {
                    continue;
                };
                let (from, to) = (module.join("::"), named.first().map_or("", |it| it));
                if LAYERS[..layer].contains(&to) {
                    faults.insert(format!("{from} imports {to}, which is above it"));
                } else if to == "anytls" && !["anytls", "outbound"].contains(&&*module[0]) {
                    faults.insert(format!("{from} imports anytls, which only outbound may"));
                }
                imports.insert((from, owner.join("::")));
            }
        }
        for (from, to) in &imports {
            if from < to && imports.contains(&(to.clone(), from.clone())) {
                faults.insert(format!("{from} and {to} import each other"));
            }
        }
        faults.into_iter().collect()
    }

    /// The module that a path in `from` names, and the one that defines its item. `None` for a
    /// path into another crate, or to an item of the same file.
    fn resolve(&self, from: &Name, path: &[String]) -> Option<(Name, Name)> {
        let mut module = from.clone();
        for (index, segment) in path.iter().enumerate() {
            match &**segment {
                "crate" => module.clear(),
                "super" => drop(module.pop()),
                "self" => {}
                child if self.0[&module].children.contains(segment) => module.push(child.into()),
                _ if index == 0 => return None,
                item => {
                    let alias = self.0[&module].aliases.get(item);
                    let further = alias.and_then(|alias| self.resolve(&module, alias));
                    let owner = further.map_or_else(|| module.clone(), |(_, owner)| owner);
                    return Some((module, owner));
                }
            }
        }
        Some((module.clone(), module))
    }
}

impl File {
    fn add(&mut self, prefix: &Name, tree: &UseTree, is_export: bool) {
        let (item, alias) = match tree {
            UseTree::Path(it) => {
                return self.add(&joined(prefix, &it.ident.to_string()), &it.tree, is_export);
            }
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.add(prefix, tree, is_export);
                }
                return;
            }
            UseTree::Glob(_) => return self.paths.push(prefix.clone()),
            UseTree::Name(it) => (&it.ident, &it.ident),
            UseTree::Rename(it) => (&it.ident, &it.rename),
        };
        let path = joined(prefix, &item.to_string());
        // Passing on a child's item is no use of it: whoever imports it depends on the child.
        if !is_export || ["crate", "super"].contains(&&*path[0]) {
            self.paths.push(path.clone());
        }
        self.aliases.insert(alias.to_string(), path);
    }
}

impl Visit<'_> for File {
    fn visit_item(&mut self, item: &Item) {
        match item {
            Item::Mod(ItemMod { attrs, .. }) | Item::Use(ItemUse { attrs, .. })
                if attrs.iter().any(is_for_tests) => {}
            Item::Mod(module) if module.content.is_none() => {
                self.children.push(module.ident.to_string());
            }
            Item::Use(import) => {
                let is_export = !matches!(import.vis, Visibility::Inherited);
                self.add(&Name::new(), &import.tree, is_export);
            }
            other => visit::visit_item(self, other),
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            let segments = path.segments.iter().map(|it| it.ident.to_string());
            self.paths.push(segments.collect());
        }
        visit::visit_path(self, path);
    }

    /// `pub(in crate::a)` imports nothing.
    fn visit_visibility(&mut self, _: &Visibility) {}
}

fn is_for_tests(attribute: &Attribute) -> bool {
    let condition = attribute
        .meta
        .require_list()
        .map(|it| it.tokens.to_string());
    attribute.path().is_ident("cfg")
        && condition.is_ok_and(|it| it.contains("test") || it.contains("fuzzing"))
}

fn joined(prefix: &Name, last: &str) -> Name {
    prefix.iter().cloned().chain([last.to_owned()]).collect()
}
