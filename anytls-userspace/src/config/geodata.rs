//! Where geodata comes from: `geodata`, and mihomo's `geox-url` with the keys around it.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::reader::{Table, Value};
use super::source::{self, Download};
use super::{Error, Secret};

/// Where mihomo downloads from unless it is told otherwise.
const DEFAULT_SOURCE: &str = "https://github.com/MetaCubeX/meta-rules-dat/releases/download/latest";
/// Where OpenWrt's packages put the files.
const PACKAGE_FOLDER: &str = "/usr/share/v2ray";
const MMDB_NAMES: [&str; 3] = ["country.mmdb", "geoip.metadb", "geoip.db"];
const MAX_BYTES: usize = 128 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum GeoKind {
    Site,
    Ip,
    Asn,
}

impl GeoKind {
    pub const ALL: [Self; 3] = [Self::Site, Self::Ip, Self::Asn];

    pub fn name(self) -> &'static str {
        match self {
            Self::Site => "geosite",
            Self::Ip => "geoip",
            Self::Asn => "asn",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Geodata([GeoSource; 3]);

#[derive(Clone, Debug, PartialEq)]
pub struct GeoSource {
    /// The user's own file, which is only ever read.
    pub file: Option<PathBuf>,
    /// For the categories that the file lacks. With an interval, for all of them.
    pub download: Download,
}

impl Geodata {
    pub fn source(&self, kind: GeoKind) -> &GeoSource {
        &self.0[kind as usize]
    }

    pub(super) fn download_paths(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        self.0.iter_mut().map(|source| &mut source.download.path)
    }

    pub(super) fn read(top: &mut Table<'_>, base_dir: &Path) -> Result<Self, Error> {
        let prefers_dat = top.read("geodata-mode", Value::boolean)?;
        let hours = top.read("geo-update-interval", |value| value.number(0..=24 * 365))?;
        let hours = hours.filter(|hours| *hours > 0).unwrap_or(24);
        let is_updated = top.read("geo-auto-update", Value::boolean)? == Some(true);
        // These trade mihomo's memory for its speed, and change no verdict.
        top.get("geodata-loader");
        top.get("geosite-matcher");

        let mut urls = top.read("geox-url", Value::table)?;
        let mut url = |key| {
            let value = urls.as_mut().and_then(|urls| urls.get(key));
            let value = value.filter(|value| value.text() != Ok(""));
            value.map(source::url).transpose()
        };
        let (site, dat, mmdb, asn) = (url("geosite")?, url("geoip")?, url("mmdb")?, url("asn")?);
        urls.map(Table::finish).transpose()?;
        let ip = if prefers_dat.unwrap_or(dat.is_some() && mmdb.is_none()) {
            (dat, "geoip.dat")
        } else {
            (mmdb, "geoip.metadb")
        };

        let mut files = top.read("geodata", Value::table)?;
        let mut source = |kind: GeoKind, (url, default): (Option<Secret>, &str)| {
            let named = files.as_mut().and_then(|files| files.get(kind.name()));
            let file = match named {
                Some(value) => Some(base_dir.join(value.word()?)),
                None => find(kind, prefers_dat, base_dir),
            };
            let url = url.unwrap_or_else(|| Secret::new(format!("{DEFAULT_SOURCE}/{default}")));
            let path = base_dir.join(format!("geodata/{}.extract", kind.name()));
            let download = Download {
                interval: is_updated.then(|| Duration::from_hours(hours)),
                ..Download::once(url, path, MAX_BYTES)
            };
            Ok::<_, Error>(GeoSource { file, download })
        };
        let sources = [
            source(GeoKind::Site, (site, "geosite.dat"))?,
            source(GeoKind::Ip, ip)?,
            source(GeoKind::Asn, (asn, "GeoLite2-ASN.mmdb"))?,
        ];
        files.map(Table::finish).transpose()?;
        Ok(Self(sources))
    }
}

/// Looks beside the config, and then where a package would have put it.
fn find(kind: GeoKind, prefers_dat: Option<bool>, base_dir: &Path) -> Option<PathBuf> {
    let beside = |names: &[&str]| names.iter().find_map(|name| in_any_case(base_dir, name));
    let dat = |name: &str| beside(&[name]).or_else(|| in_any_case(Path::new(PACKAGE_FOLDER), name));
    match kind {
        GeoKind::Site => dat("geosite.dat"),
        GeoKind::Ip if prefers_dat == Some(false) => {
            beside(&MMDB_NAMES).or_else(|| dat("geoip.dat"))
        }
        GeoKind::Ip => dat("geoip.dat").or_else(|| beside(&MMDB_NAMES)),
        GeoKind::Asn => beside(&["asn.mmdb", "geolite2-asn.mmdb"]),
    }
}

/// Of several spellings, the one in lower case wins.
fn in_any_case(folder: &Path, name: &str) -> Option<PathBuf> {
    let entries = fs::read_dir(folder.join(".")).ok()?.flatten();
    let spellings = entries.map(|entry| entry.file_name());
    let found = spellings.filter(|it| it.eq_ignore_ascii_case(name)).max()?;
    Some(folder.join(found))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::reader::Document;

    fn read(text: &str, base_dir: &Path) -> Geodata {
        let document = Document::parse(text).unwrap();
        Geodata::read(&mut document.root().table().unwrap(), base_dir).unwrap()
    }

    #[test]
    fn the_mode_chooses_the_source_of_geoip() {
        let both = "geox-url: {geoip: 'http://a.example/dat', mmdb: 'http://a.example/mmdb'}";
        for (text, end) in [
            ("{}".into(), "/latest/geoip.metadb"),
            ("geodata-mode: true".into(), "/latest/geoip.dat"),
            (both.into(), "/mmdb"),
            (format!("{both}\ngeodata-mode: true"), "/dat"),
            ("geox-url: {geoip: 'http://a.example/dat'}".into(), "/dat"),
        ] {
            let geodata = read(&text, Path::new("/nonexistent"));
            let download = &geodata.source(GeoKind::Ip).download;
            assert!(download.url.expose().ends_with(end), "{text}");
            assert_eq!(download.interval, None);
        }
        let text = "{geo-auto-update: true, geo-update-interval: 48}";
        let geodata = read(text, Path::new("/nonexistent"));
        let interval = geodata.source(GeoKind::Site).download.interval;
        assert_eq!(interval, Some(Duration::from_hours(48)));
    }

    #[test]
    fn files_are_found_whatever_their_case() {
        let dir = tempfile::tempdir().unwrap();
        for name in ["GeoSite.dat", "GeoIP.dat", "Country.mmdb", "ASN.mmdb"] {
            fs::write(dir.path().join(name), "").unwrap();
        }
        for (text, kind, name) in [
            ("{}", GeoKind::Site, "GeoSite.dat"),
            ("{}", GeoKind::Ip, "GeoIP.dat"),
            ("geodata-mode: false", GeoKind::Ip, "Country.mmdb"),
            ("{}", GeoKind::Asn, "ASN.mmdb"),
            ("geodata: {asn: mine}", GeoKind::Asn, "mine"),
        ] {
            let geodata = read(text, dir.path());
            assert_eq!(geodata.source(kind).file, Some(dir.path().join(name)));
        }
    }
}
