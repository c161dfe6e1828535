//! The web page's package, made of the folder `luci`.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use super::contents::Package;
use super::lmo;
use super::tree::Tree;

const CHANGED_HOOK: &str = include_str!("../../../configs/openwrt/hooks/luci-changed.sh");
const LANGUAGE_SCRIPT: &str = include_str!("../../../configs/openwrt/luci-language.defaults");
const TRANSLATION: &str = "po/zh_Hans/anytls-gateway.po";

pub fn package(source: &Path, version: &str) -> Result<Package> {
    let translation = (fs::read_to_string(source.join(TRANSLATION)).map_err(Into::into))
        .and_then(|po| lmo::compile(&po))
        .context(TRANSLATION)?;
    let files = Tree::default()
        .with(
            "usr/lib/lua/luci/i18n/anytls-gateway.zh-cn.lmo",
            0o644,
            translation,
        )
        .with(
            "etc/uci-defaults/luci-app-anytls-gateway",
            0o755,
            LANGUAGE_SCRIPT,
        );
    let files = with_folder(files, &source.join("htdocs"), Path::new("www"))?;
    Ok(Package {
        name: "luci-app-anytls-gateway",
        version: version.into(),
        description: "Web page for anytls-gateway",
        section: "luci",
        arch: None,
        depends: &["luci-base"],
        // An older gateway lacks calls that the page makes.
        companion: Some("anytls-gateway"),
        files: with_folder(files, &source.join("root"), Path::new(""))?,
        config: None,
        opkg_hooks: &[("postinst", CHANGED_HOOK), ("postrm", CHANGED_HOOK)],
        apk_hooks: &[
            ("post-install", CHANGED_HOOK),
            ("post-upgrade", CHANGED_HOOK),
            ("post-deinstall", CHANGED_HOOK),
        ],
    })
}

fn with_folder(mut files: Tree, from: &Path, to: &Path) -> Result<Tree> {
    for entry in fs::read_dir(from).with_context(|| format!("cannot read {}", from.display()))? {
        let entry = entry?;
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        files = if from.is_dir() {
            with_folder(files, &from, &to)?
        } else {
            files.with(to, 0o644, fs::read(from)?)
        };
    }
    Ok(files)
}
