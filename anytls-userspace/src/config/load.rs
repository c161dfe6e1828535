//! The whole file: its top-level keys, and the order in which the sections are read.

use std::path::{Path, PathBuf};
use std::time::Duration;

use tracing::level_filters::LevelFilter;

use super::keep_alive::KeepAlive;
use super::on_failure::{self, OnFailure};
use super::overlay::Overlay;
use super::reader::{self, Document, Value};
use super::{
    Controller, Dns, Download, Error, Group, Lan, Mixed, Node, NodeDefaults, ProxyProvider, Rules,
    Warnings, controller, dashboard, dns, exits, foreign, lan, rules,
};
use super::{sniffer, state_dir};

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// The YAML file that it was read from, which UCI's simple mode does without.
    pub file: Option<PathBuf>,
    /// Holds the selections and the downloads.
    pub state_dir: PathBuf,
    pub lan: Option<Lan>,
    pub on_failure: OnFailure,
    pub log_level: LevelFilter,
    /// How long a UDP flow may be silent in both directions.
    pub udp_timeout: Duration,
    /// In MiB. The default depends on the machine.
    pub memory_budget: Option<usize>,
    pub keep_alive: KeepAlive,
    /// Whether fake addresses are kept across a reboot.
    pub store_fake_ip: bool,
    /// Already applied to `nodes`. Its `socket` is also for flows that the daemon sends direct.
    pub defaults: NodeDefaults,
    pub nodes: Vec<Node>,
    pub providers: Vec<ProxyProvider>,
    pub groups: Vec<Group>,
    pub mixed: Mixed,
    pub rules: Rules,
    pub dns: Dns,
    pub controller: Option<Controller>,
    /// Its `path` is the folder to unpack it into.
    pub dashboard: Option<Download>,
}

impl Config {
    pub fn serves_router(&self) -> bool {
        self.lan.as_ref().is_some_and(|lan| lan.router)
    }
}

pub const LOG_LEVELS: [(&str, LevelFilter); 7] = [
    ("silent", LevelFilter::OFF),
    ("error", LevelFilter::ERROR),
    ("warning", LevelFilter::WARN),
    ("warn", LevelFilter::WARN),
    ("info", LevelFilter::INFO),
    ("debug", LevelFilter::DEBUG),
    ("trace", LevelFilter::TRACE),
];

pub fn load(path: &Path, warnings: &mut Warnings) -> Result<Config, Error> {
    let mut config = reader::read_text(path, reader::MAX_BYTES)
        .and_then(|text| from_text(&text, path.parent().unwrap_or(Path::new("")), warnings))
        .map_err(|error| error.in_file(path))?;
    config.file = Some(path.into());
    Ok(config)
}

/// Relative paths in `text` start from `base_dir`.
pub fn from_text(text: &str, base_dir: &Path, warnings: &mut Warnings) -> Result<Config, Error> {
    with_overlay(text, base_dir, &Overlay::default(), warnings)
}

pub(super) fn with_overlay(
    text: &str,
    base_dir: &Path,
    overlay: &Overlay,
    warnings: &mut Warnings,
) -> Result<Config, Error> {
    let document = Document::parse(text)?;
    let (config, unknown_keys) =
        document.read_whole(|root| read(root, base_dir, overlay, warnings))?;
    warnings.append(unknown_keys);
    Ok(config)
}

fn read(
    root: Value<'_>,
    base_dir: &Path,
    overlay: &Overlay,
    warnings: &mut Warnings,
) -> Result<Config, Error> {
    let mut top = root.table()?;
    let has_tun = lan::enables_tun(&top);
    let lan = top.read("lan", |section| {
        lan::read(section, has_tun, overlay.interfaces.as_deref())
    })?;
    let lan = overlay.lan(lan, has_tun);
    let on_failure = top.read("on-failure", on_failure::read)?;
    let state_dir = top.read("state-dir", |value| Ok(base_dir.join(value.word()?)))?;
    let state_dir = overlay.state_dir.clone().or(state_dir);
    let log_level = top.read("log-level", |value| value.choice(&LOG_LEVELS))?;
    let udp_timeout = top.read("udp-timeout", |value| value.seconds(1..=86_400))?;
    let keep_alive = KeepAlive::read(&mut top)?;
    let store_fake_ip = top.read("profile", profile)? == Some(true);
    let sniffer = top.get("sniffer");
    let memory_budget = top.read("memory-budget", |value| value.number(16..=1 << 20))?;
    let mut defaults = NodeDefaults::default();
    defaults.read_browser(&mut top, "global-client-fingerprint")?;
    let defaults = defaults.overridden(&mut top)?;
    for key in ["global-client-fingerprint", "client-fingerprint"] {
        super::nodes::disguise::check_browser(&mut top, key, warnings)?;
    }
    let controller = root.recover(controller::read(&mut top, base_dir, warnings))?;
    let controller = overlay.controller(controller.flatten(), state_dir.as_deref());
    let served = controller.as_ref().and_then(|it| it.ui.as_deref());
    let dashboard = root.recover(dashboard::read(&mut top, served))?;
    let dns = dns::Sections::take(&mut top)?;
    let mixed = Mixed::read(&mut top, warnings)?;
    let exits = exits::Sections::take(root, &mut top);
    let rules = rules::Sections::take(&mut top, base_dir)?;
    // Every section has been asked for by now. A misspelt one explains what would fail below.
    foreign::check(&top, warnings)?;

    let mut exits = exits.read(&defaults, base_dir, warnings)?;
    let mut rules = rules.read(&exits.names, lan.as_ref(), base_dir, warnings)?;
    exits.note_targets(rules.list.iter().map(|rule| &rule.target));
    let mut dns = root.recover(dns.read(&exits.names, &rules.providers, warnings))?;
    if let Some(service) = dns.as_mut().and_then(|dns| dns.service.as_mut()) {
        service.serves_router = lan.as_ref().is_some_and(|lan| lan.router);
    }
    if let Some(section) = sniffer {
        let is_enhanced = dns.as_ref().is_some_and(Dns::is_enhanced);
        let read = sniffer::read(section, is_enhanced, &rules.providers);
        rules.sniffer = root.recover(read)?.flatten();
        // Only the daemon can sniff, so the kernel must hand those flows over.
        if is_enhanced && rules.sniffer.as_ref().is_some_and(|it| it.for_unnamed) {
            rules.sniff_unknown.get_or_insert(true);
        }
    }
    if lan.is_none() && mixed.listen.is_empty() && !root.has_errors() {
        return Err(Error::new("`lan` is missing, so there is nothing to serve").fix(lan::EXAMPLE));
    }

    overlay.add_devices(&mut rules, &mut exits, warnings);
    if let Some(state_dir) = &state_dir {
        state_dir::move_downloads(&mut exits.providers, &mut rules, base_dir, state_dir);
    }

    Ok(Config {
        file: None,
        state_dir: state_dir.unwrap_or_else(|| base_dir.into()),
        lan,
        on_failure: overlay.on_failure.or(on_failure).unwrap_or_default(),
        log_level: overlay.log_level.or(log_level).unwrap_or(LevelFilter::INFO),
        udp_timeout: udp_timeout.unwrap_or(Duration::from_mins(5)),
        keep_alive,
        store_fake_ip,
        memory_budget,
        defaults,
        nodes: exits.nodes,
        providers: exits.providers,
        groups: exits.groups,
        mixed,
        rules,
        dns: dns.unwrap_or_default(),
        controller,
        dashboard: dashboard.flatten(),
    })
}

/// Returns `store-fake-ip`.
fn profile(section: Value<'_>) -> Result<bool, Error> {
    let mut table = section.table()?;
    let store_fake_ip = table.read("store-fake-ip", Value::boolean)?;
    // Selections are always saved, so only `false` is worth a warning.
    let is_usual =
        |name, value: Value<'_>| name == "store-selected" && matches!(value.boolean(), Ok(true));
    if table.entries().any(|(name, value)| is_usual(name, value)) {
        table.get("store-selected");
    }
    table.unknown().for_each(|key| key.ignore());
    Ok(store_fake_ip == Some(true))
}

#[cfg(test)]
#[derive(Debug)]
pub struct Loaded {
    pub config: Config,
    pub warnings: Vec<String>,
}

#[cfg(test)]
pub fn parse(text: &str, base_dir: &Path) -> Result<Loaded, Error> {
    let mut warnings = Warnings::default();
    let config = from_text(text, base_dir, &mut warnings)?;
    let warnings = warnings.lines();
    Ok(Loaded { config, warnings })
}
