//! What the packages hold and say about themselves, whatever their format.

use super::Arch;
use super::tree::Tree;

pub const LICENSE: &str = env!("CARGO_PKG_LICENSE");

const CONFIG_PATH: &str = "etc/anytls-gateway/config.yaml";
const CONFIG: &str = include_str!("../../../configs/openwrt/config.yaml");

const INSTALLED_HOOK: &str = include_str!("../../../configs/openwrt/hooks/installed.sh");
const UPGRADED_HOOK: &str = include_str!("../../../configs/openwrt/hooks/upgraded.sh");
const REMOVING_HOOK: &str = include_str!("../../../configs/openwrt/hooks/removing.sh");

/// Scripts, each under its package manager's name for the event.
type Hooks = &'static [(&'static str, &'static str)];

pub struct Package {
    pub name: &'static str,
    pub version: String,
    pub description: &'static str,
    pub section: &'static str,
    /// `None` if it suits all.
    pub arch: Option<Arch>,
    pub depends: &'static [&'static str],
    /// One more dependency, which must be at least of this package's version.
    pub companion: Option<&'static str>,
    pub files: Tree,
    /// The path and the text of the file whose edits outlast an upgrade.
    pub config: Option<(&'static str, &'static str)>,
    pub opkg_hooks: Hooks,
    pub apk_hooks: Hooks,
}

impl Package {
    /// As opkg has it.
    pub fn arch_name(&self) -> &'static str {
        self.arch.map_or("all", Arch::name)
    }

    /// `at_least` writes a name and its lowest version as the package manager wants them.
    pub fn dependencies(&self, at_least: fn(&str, &str) -> String) -> Vec<String> {
        let companion = self.companion.map(|name| at_least(name, &self.version));
        let plain = self.depends.iter().map(ToString::to_string);
        plain.chain(companion).collect()
    }

    pub fn stem(&self) -> String {
        format!("{}_{}_{}", self.name, self.version, self.arch_name())
    }
}

/// Cargo's version in the form that opkg and apk both accept: `1.2.3-rc.1` as release 2
/// is `1.2.3_rc1-r2`.
pub fn version(cargo: &str, release: u32) -> String {
    match cargo.split_once('-') {
        Some((number, stage)) => format!("{number}_{}-r{release}", stage.replace('.', "")),
        None => format!("{cargo}-r{release}"),
    }
}

pub fn gateway(binary: &[u8], arch: Arch, version: &str) -> Package {
    Package {
        name: "anytls-gateway",
        version: version.into(),
        description: "eBPF-assisted transparent AnyTLS proxy",
        section: "net",
        arch: Some(arch),
        depends: &["kmod-veth", "ca-bundle"],
        companion: None,
        files: installed(binary),
        config: Some((CONFIG_PATH, CONFIG)),
        opkg_hooks: &[("postinst", INSTALLED_HOOK), ("prerm", REMOVING_HOOK)],
        apk_hooks: &[
            ("post-install", INSTALLED_HOOK),
            ("post-upgrade", UPGRADED_HOOK),
            ("pre-deinstall", REMOVING_HOOK),
        ],
    }
}

/// The files of the gateway's OpenWrt package.
pub fn installed(binary: &[u8]) -> Tree {
    Tree::default()
        .with("usr/bin/anytls-gateway", 0o755, binary)
        .with("usr/libexec/rpcd/anytls-gateway", 0o755, RPCD_PLUGIN)
        .with(CONFIG_PATH, 0o600, CONFIG)
        .with("etc/init.d/anytls-gateway", 0o755, INIT_SCRIPT)
        .with("etc/uci-defaults/anytls-gateway", 0o755, MIGRATION)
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
const MIGRATION: &str = include_str!("../../../configs/openwrt/anytls-gateway.defaults");
const RPCD_PLUGIN: &str = include_str!("../../../configs/openwrt/anytls-gateway.rpcd");
const KEEP_LIST: &str = include_str!("../../../configs/openwrt/anytls-gateway.keep");
const SYSTEMD_UNIT: &str = include_str!("../../../configs/systemd/anytls-gateway.service");
const LICENSE_MIT: &str = include_str!("../../../LICENSE-MIT");
const LICENSE_APACHE: &str = include_str!("../../../LICENSE-APACHE");
