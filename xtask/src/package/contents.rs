//! What the packages hold and say about themselves, whatever their format.

use super::tree::Tree;

pub const NAME: &str = "anytls-gateway";
pub const DESCRIPTION: &str = "eBPF-assisted transparent AnyTLS proxy";
pub const LICENSE: &str = env!("CARGO_PKG_LICENSE");
pub const DEPENDS: [&str; 2] = ["kmod-veth", "ca-bundle"];

pub const CONFIG_PATH: &str = "etc/anytls-gateway/config.yaml";
pub const CONFIG: &str = include_str!("../../../configs/openwrt/config.yaml");

pub const INSTALLED_HOOK: &str = include_str!("../../../configs/openwrt/hooks/installed.sh");
pub const UPGRADED_HOOK: &str = include_str!("../../../configs/openwrt/hooks/upgraded.sh");
pub const REMOVING_HOOK: &str = include_str!("../../../configs/openwrt/hooks/removing.sh");

/// Cargo's version in the form that opkg and apk both accept: `1.2.3-rc.1` as release 2
/// is `1.2.3_rc1-r2`.
pub fn version(cargo: &str, release: u32) -> String {
    match cargo.split_once('-') {
        Some((number, stage)) => format!("{number}_{}-r{release}", stage.replace('.', "")),
        None => format!("{cargo}-r{release}"),
    }
}

/// The files of an OpenWrt package.
pub fn installed(binary: &[u8]) -> Tree {
    Tree::default()
        .with("usr/bin/anytls-gateway", 0o755, binary)
        .with(CONFIG_PATH, 0o600, CONFIG)
        .with("etc/init.d/anytls-gateway", 0o755, INIT_SCRIPT)
        .with("lib/upgrade/keep.d/anytls-gateway", 0o644, KEEP_LIST)
}

/// The files of the tarball, for installing by hand.
pub fn loose(binary: &[u8]) -> Tree {
    Tree::default()
        .with("anytls-gateway", 0o755, binary)
        .with("config.yaml", 0o600, CONFIG)
        .with("anytls-gateway.init", 0o755, INIT_SCRIPT)
        .with("anytls-gateway.service", 0o644, SYSTEMD_UNIT)
        .with("LICENSE-MIT", 0o644, LICENSE_MIT)
        .with("LICENSE-APACHE", 0o644, LICENSE_APACHE)
}

const INIT_SCRIPT: &str = include_str!("../../../configs/openwrt/anytls-gateway.init");
const KEEP_LIST: &str = include_str!("../../../configs/openwrt/anytls-gateway.keep");
const SYSTEMD_UNIT: &str = include_str!("../../../configs/systemd/anytls-gateway.service");
const LICENSE_MIT: &str = include_str!("../../../LICENSE-MIT");
const LICENSE_APACHE: &str = include_str!("../../../LICENSE-APACHE");
