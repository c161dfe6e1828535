//! `/etc/config/anytls-gateway`, and the config that it makes with or without the YAML file.

use std::path::{Path, PathBuf};

use super::options::{PACKAGE, SectionReader};
use super::router;
use super::simple::{DOMAIN_LISTS, Simple};
use super::syntax::{self, Section};
use crate::config::exits::NO_NODE;
use crate::config::load::{Config, with_overlay};
use crate::config::overlay::Overlay;
use crate::config::reader::{self, Error, Warnings, closest, quote};

const KINDS: [&str; 4] = ["gateway", "node", "subscription", "device"];
const MODES: [(&str, UciMode); 2] = [("simple", UciMode::Simple), ("file", UciMode::File)];

/// Where the files are, and what stands in for them while a change is checked before it is saved.
#[derive(Clone, Debug)]
pub struct Uci {
    /// Holds OpenWrt's own files.
    pub folder: PathBuf,
    pub settings: PathBuf,
    pub yaml: PathBuf,
    pub draft_settings: Option<Vec<Section>>,
    /// It is read in file mode, whatever the settings say.
    pub draft_yaml: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UciMode {
    Simple,
    File,
}

/// The sections, not yet checked.
pub struct Settings(Vec<Section>);

impl Settings {
    pub fn is_enabled(&self) -> bool {
        self.main().and_then(|main| main.flag("enabled")) != Some(false)
    }

    pub fn chosen_mode(&self) -> Option<UciMode> {
        let word = self.main()?.get("mode")?.trim();
        let found = MODES
            .iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(word));
        found.map(|(_, mode)| *mode)
    }

    pub fn mode(&self) -> UciMode {
        let has_any = (self.0.iter()).any(|it| matches!(&*it.kind, "node" | "subscription"));
        let usual = if has_any {
            UciMode::Simple
        } else {
            UciMode::File
        };
        self.chosen_mode().unwrap_or(usual)
    }

    /// Whether it is in simple mode with nothing to proxy through.
    pub fn lacks_nodes(&self) -> bool {
        self.mode() == UciMode::Simple
            && self.enabled("node").is_empty()
            && self.enabled("subscription").is_empty()
    }

    pub(super) fn main(&self) -> Option<&Section> {
        self.0.iter().find(|it| it.kind == "gateway")
    }

    fn enabled(&self, kind: &str) -> Vec<&Section> {
        let is_on = |it: &&Section| it.kind == kind && it.flag("enabled") != Some(false);
        self.0.iter().filter(is_on).collect()
    }

    fn check_kinds(&self, reader: &mut SectionReader<'_>) {
        let mains = self.0.iter().filter(|it| it.kind == "gateway");
        for section in mains.skip(1) {
            let error = Error::new("this is a second `gateway` section").fix("join the two");
            reader.refuse(section, "", error);
        }
        for section in self.0.iter().filter(|it| !KINDS.contains(&&*it.kind)) {
            match closest(&section.kind, KINDS) {
                Some(kind) => {
                    let error = Error::new(format!("unknown type {}", quote(&section.kind)));
                    reader.refuse(section, "", error.fix(format!("did you mean `{kind}`?")));
                }
                None => {
                    (reader.warnings)
                        .about(&section.kind, "these types of UCI section are unknown");
                }
            }
        }
    }

    fn warn_of_unused(&self, main: &Section, warnings: &mut Warnings) {
        let kinds = ["node", "subscription"].into_iter();
        let lists = DOMAIN_LISTS.iter().map(|(option, _)| *option);
        let unused = (kinds.filter(|kind| !self.enabled(kind).is_empty()))
            .chain(lists.filter(|option| main.get(option).is_some()));
        for subject in unused {
            warnings.about(subject, "these UCI settings count only in simple mode");
        }
    }
}

impl Uci {
    /// `etc` is `/etc`.
    pub fn under(etc: &Path) -> Self {
        Self {
            folder: etc.join("config"),
            settings: etc.join("config").join(PACKAGE),
            yaml: etc.join(PACKAGE).join("config.yaml"),
            draft_settings: None,
            draft_yaml: None,
        }
    }

    /// A file that is absent sets nothing.
    pub fn read_settings(&self) -> Result<Settings, Error> {
        if self.draft_settings.is_some() || !self.settings.exists() {
            return Ok(Settings(self.draft_settings.clone().unwrap_or_default()));
        }
        reader::read_text(&self.settings, syntax::MAX_BYTES)
            .and_then(|text| syntax::parse(&text).map(Settings))
            .map_err(|error| error.in_file(&self.settings))
    }

    pub(in crate::config) fn load(&self, warnings: &mut Warnings) -> Result<Config, Error> {
        let settings = self.read_settings()?;
        let forced = self.draft_yaml.as_ref().map(|_| UciMode::File);
        let mode = forced.unwrap_or(settings.mode());
        let absent = Section {
            name: "main".into(),
            ..Section::default()
        };
        let main = settings.main().unwrap_or(&absent);
        let mut reader = SectionReader {
            errors: Vec::new(),
            warnings,
        };
        settings.check_kinds(&mut reader);
        let read = reader.read(main, |table| {
            table.read("mode", |value| value.choice(&MODES))?;
            let simple = Simple::read_main(main, table)?;
            Ok((router::read_main(table)?, simple))
        });
        let (mut overlay, mut simple) = read.unwrap_or_default();
        overlay.devices = router::devices(&settings.enabled("device"), &mut reader);
        if mode == UciMode::Simple || main.get("network").is_some() {
            match router::interfaces(main, &self.folder, reader.warnings) {
                Ok(interfaces) => overlay.interfaces = Some(interfaces),
                Err(error) => reader.refuse(main, "network", error),
            }
        } else if forced.or(settings.chosen_mode()).is_some() {
            let usual = router::interfaces(main, &self.folder, &mut Warnings::default());
            overlay.usual_interfaces = usual.ok();
        }
        match mode {
            UciMode::Simple => {
                let [nodes, subscriptions] =
                    ["node", "subscription"].map(|it| settings.enabled(it));
                simple.add_nodes(&nodes, &subscriptions, &mut reader);
            }
            UciMode::File => settings.warn_of_unused(main, reader.warnings),
        }
        if let Some(error) = Error::join(reader.errors) {
            return Err(error);
        }
        match mode {
            UciMode::Simple => self.load_simple(&simple, &overlay, warnings),
            UciMode::File => self.load_file(&overlay, warnings),
        }
    }

    fn load_simple(
        &self,
        simple: &Simple,
        overlay: &Overlay,
        warnings: &mut Warnings,
    ) -> Result<Config, Error> {
        with_overlay(&simple.text(), self.base_dir(), overlay, warnings).map_err(|error| {
            if error.cause() == NO_NODE {
                return error.fix("add a link or a subscription");
            }
            let errors = error.clone().split().map(|it| simple.blame(it));
            Error::join(errors.collect()).unwrap_or(error)
        })
    }

    fn load_file(&self, overlay: &Overlay, warnings: &mut Warnings) -> Result<Config, Error> {
        let read = || reader::read_text(&self.yaml, reader::MAX_BYTES);
        let mut config = (self.draft_yaml.clone().map_or_else(read, Ok))
            .and_then(|text| with_overlay(&text, self.base_dir(), overlay, warnings))
            .map_err(|error| error.in_file(&self.yaml))?;
        config.file = Some(self.yaml.clone());
        Ok(config)
    }

    fn base_dir(&self) -> &Path {
        self.yaml.parent().unwrap_or(Path::new(""))
    }
}
