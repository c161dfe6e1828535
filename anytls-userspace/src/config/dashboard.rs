//! `external-ui-url` and `external-ui-name`: the dashboard to download, and where it goes.

use std::path::{Component, Path};

use super::reader::{Table, Value};
use super::source::{self, Download};
use super::{Error, Secret};

/// What mihomo downloads unless it is told otherwise.
const DEFAULT_SOURCE: &str =
    "https://github.com/MetaCubeX/metacubexd/archive/refs/heads/gh-pages.zip";
const MAX_ARCHIVE_BYTES: usize = 32 << 20;

/// `served` is the folder `external-ui`. The download's `path` is the folder to unpack into.
pub(super) fn read(top: &mut Table<'_>, served: Option<&Path>) -> Result<Option<Download>, Error> {
    let mut filled = |key| top.get(key).filter(|value| value.text() != Ok(""));
    let url = filled("external-ui-url").map(source::url).transpose()?;
    let name = filled("external-ui-name").map(subfolder).transpose()?;
    Ok(served.map(|served| {
        let url = url.unwrap_or_else(|| Secret::new(DEFAULT_SOURCE));
        let folder = served.join(name.unwrap_or_default());
        Download::once(url, folder.components().collect(), MAX_ARCHIVE_BYTES)
    }))
}

fn subfolder(value: Value<'_>) -> Result<&str, Error> {
    let name = value.word()?;
    let mut parts = Path::new(name).components();
    if !parts.all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(value.error("expected the name of a folder inside `external-ui`"));
    }
    Ok(name)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::reader::Document;

    #[test]
    fn the_name_stays_inside_the_served_folder() {
        let folder = |name: &str| {
            let document = Document::parse(&format!("external-ui-name: '{name}'")).unwrap();
            let download = read(&mut document.root().table().unwrap(), Some(Path::new("ui")));
            download.ok().map(|download| download.unwrap().path)
        };
        assert_eq!(folder(""), Some("ui".into()));
        assert_eq!(folder("./board/"), Some("ui/board".into()));
        assert_eq!((folder("../board"), folder("/etc")), (None, None));
    }
}
