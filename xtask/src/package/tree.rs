//! A set of files, written out the same way whoever builds it and whenever.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use flate2::Compression;
use flate2::write::GzEncoder;
use tar::{EntryType, Header};

/// The time on every file: 2025-01-01. It lies in the past because a router without a
/// clock battery sets its clock to the newest file under `/etc`.
pub const MTIME: u64 = 1_735_689_600;

/// Files by relative path, with the folders that lead to them.
#[derive(Clone, Default)]
pub struct Tree(BTreeMap<PathBuf, Entry>);

#[derive(Clone)]
enum Entry {
    Folder,
    File { mode: u32, contents: Vec<u8> },
}

impl Tree {
    #[must_use]
    pub fn with(mut self, path: impl AsRef<Path>, mode: u32, contents: impl AsRef<[u8]>) -> Self {
        let path = path.as_ref();
        for folder in path.ancestors().skip(1) {
            self.0.insert(folder.into(), Entry::Folder);
        }
        let contents = contents.as_ref().to_vec();
        self.0.insert(path.into(), Entry::File { mode, contents });
        self
    }

    pub fn files(&self) -> impl Iterator<Item = (&Path, &[u8])> {
        self.0.iter().filter_map(|(path, entry)| match entry {
            Entry::Folder => None,
            Entry::File { contents, .. } => Some((path.as_path(), contents.as_slice())),
        })
    }

    /// A gzipped tar, sorted by name, with every name under `top`.
    pub fn archive(&self, top: &str) -> Result<Vec<u8>> {
        let mut archive = Archive::new();
        for (path, entry) in &self.0 {
            let name = format!("{top}/{}", path.display());
            match entry {
                Entry::Folder => archive.folder(name.trim_end_matches('/'))?,
                Entry::File { mode, contents } => archive.file(&name, *mode, contents)?,
            }
        }
        archive.finish()
    }

    /// Writes the files under `top`, whatever the umask.
    pub fn write(&self, top: &Path) -> Result<()> {
        for (path, entry) in &self.0 {
            let path = top.join(path);
            match entry {
                Entry::Folder => fs::create_dir_all(&path).map(|()| FOLDER_MODE),
                Entry::File { mode, contents } => fs::write(&path, contents).map(|()| *mode),
            }
            .and_then(|mode| fs::set_permissions(&path, Permissions::from_mode(mode)))
            .with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }
}

/// A gzipped tar in the order of the calls: owned by root, and without the pax headers
/// that opkg cannot read.
pub struct Archive(tar::Builder<GzEncoder<Vec<u8>>>);

impl Archive {
    pub fn new() -> Self {
        let gzip = GzEncoder::new(Vec::new(), Compression::best());
        Self(tar::Builder::new(gzip))
    }

    pub fn file(&mut self, name: &str, mode: u32, contents: &[u8]) -> Result<()> {
        self.append(EntryType::Regular, name, mode, contents)
    }

    pub fn finish(self) -> Result<Vec<u8>> {
        Ok(self.0.into_inner()?.finish()?)
    }

    fn folder(&mut self, name: &str) -> Result<()> {
        self.append(EntryType::Directory, &format!("{name}/"), FOLDER_MODE, &[])
    }

    fn append(&mut self, kind: EntryType, name: &str, mode: u32, contents: &[u8]) -> Result<()> {
        let mut header = Header::new_gnu();
        // `set_path` would drop the leading `./` that opkg looks for.
        (header.as_old_mut().name.get_mut(..name.len()))
            .with_context(|| format!("{name} is too long for a tar header"))?
            .copy_from_slice(name.as_bytes());
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(MTIME);
        header.set_size(contents.len() as u64);
        header.set_cksum();
        Ok(self.0.append(&header, contents)?)
    }
}

const FOLDER_MODE: u32 = 0o755;
