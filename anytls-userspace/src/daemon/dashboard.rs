//! Unpacks a dashboard's archive. Only plain files are made, and only inside a fresh folder.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use flate2::read::MultiGzDecoder;
use parking_lot::Mutex;

use crate::config::{Download, quote};
use crate::control::{Dashboard, Receipt};
use crate::file::Spool;
use crate::memory::download::Watched;

const MAX_ENTRIES: usize = 4096;
const MAX_BYTES: u64 = 64 << 20;
const MAX_DEPTH: usize = 16;
const NO_ARCHIVE: &str = "it is damaged, or is not a zip or tar.gz archive";

/// A download that a reload has given up may still be unpacking.
static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

/// Replaces the folder at the download's `path` with what the archive holds. It blocks.
pub fn install(download: &Download, input: &mut dyn BufRead) -> Result<()> {
    let _turn = ONE_AT_A_TIME.lock();
    // The folder may be a link to a roomier disk.
    let folder = (download.path.canonicalize()).unwrap_or_else(|_| download.path.clone());
    let name = folder.file_name().context("the folder has no name")?;
    let beside = |ending| folder.with_file_name(format!(".{}.{ending}", name.display()));
    let mut staging = Staging {
        folder: beside("new"),
        entries: 0,
        bytes: 0,
        page: None,
    };
    let _ = fs::remove_dir_all(&staging.folder);
    fs::create_dir_all(&staging.folder)
        .with_context(|| format!("cannot write beside {}", folder.display()))?;
    staging.unpack(input, beside("zip"))?;

    // Archives from GitHub wrap everything in one folder.
    let page = staging.page.as_ref().context("it holds no index.html")?;
    let root = staging.folder.join(page.parent().unwrap_or(page));
    let receipt = Receipt {
        version: Receipt::VERSION,
        source: download.url_digest(),
        bytes: staging.bytes,
    };
    crate::file::replace(&root.join(Receipt::FILE), &serde_json::to_vec(&receipt)?)?;
    let is_own = matches!(Dashboard::inspect(&folder), Dashboard::Own);
    ensure!(!is_own, "{} holds files of your own", folder.display());
    let old = beside("old");
    let _ = fs::remove_dir_all(&old);
    let _ = fs::rename(&folder, &old);
    if let Err(error) = fs::rename(root, &folder) {
        let _ = fs::rename(&old, &folder);
        bail!("cannot replace {}: {error}", folder.display());
    }
    let _ = fs::remove_dir_all(&old);
    Ok(())
}

struct Staging {
    folder: PathBuf,
    entries: usize,
    bytes: u64,
    /// The `index.html` nearest to the top.
    page: Option<PathBuf>,
}

impl Staging {
    fn unpack(&mut self, input: &mut dyn BufRead, spool: PathBuf) -> Result<()> {
        let mut start = Vec::new();
        input.take(2).read_to_end(&mut start)?;
        let mut input = start.as_slice().chain(input);
        match start[..] {
            [b'P', b'K'] => self.unzip(&mut input, Spool::new(spool)),
            // The download has removed one layer of gzip, but a server may add its own.
            [0x1f, 0x8b] => self.untar(&mut MultiGzDecoder::new(input)),
            _ => self.untar(&mut input),
        }
    }

    fn unzip(&mut self, input: &mut dyn BufRead, mut spool: Spool) -> Result<()> {
        while let piece @ [_, ..] = input.fill_buf()? {
            spool.append(piece);
            let count = piece.len();
            input.consume(count);
        }
        let mut file = spool.into_file().context("cannot store the archive")?;
        file.rewind()?;
        // The library lists every entry in memory before any can be counted.
        let file = BufReader::new(Watched(file));
        let mut archive = zip::ZipArchive::new(file).context(NO_ARCHIVE)?;
        for index in 0..archive.len() {
            let mut entry = archive.by_index(index).context(NO_ARCHIVE)?;
            let name = String::from_utf8_lossy(entry.name_raw()).replace('\\', "/");
            let is_file = entry.is_file() && !name.ends_with('/');
            self.add(Path::new(&name), is_file, &mut entry)?;
        }
        Ok(())
    }

    fn untar(&mut self, input: &mut dyn Read) -> Result<()> {
        // Also bounds the headers, which the library holds in memory.
        let mut archive = tar::Archive::new(Watched(input).take(MAX_BYTES));
        for entry in archive.entries()? {
            // Its own errors quote the bytes that it has found.
            let mut entry = entry.ok().context(NO_ARCHIVE)?;
            let name = entry.path()?.into_owned();
            let (is_file, before) = (entry.header().entry_type().is_file(), self.bytes);
            let is_written = self.add(&name, is_file, &mut entry)?;
            ensure!(
                !is_written || self.bytes - before == entry.size(),
                NO_ARCHIVE
            );
        }
        // A download that is cut short, or has a bad checksum, fails only at its end.
        let mut rest = archive.into_inner();
        io::copy(&mut rest, &mut io::sink())?;
        ensure!(rest.limit() > 0, too_large());
        Ok(())
    }

    /// Returns whether it has written the entry. Links, devices and hidden files are left out.
    fn add(&mut self, name: &Path, is_file: bool, content: &mut dyn Read) -> Result<bool> {
        self.entries += 1;
        ensure!(
            self.entries <= MAX_ENTRIES,
            "it holds more than {MAX_ENTRIES} entries"
        );
        let shown = quote(&name.to_string_lossy());
        let mut inside = PathBuf::new();
        for part in name.components() {
            match part {
                Component::Normal(part) => inside.push(part),
                Component::CurDir => {}
                _ => bail!("its entry {shown} would lie outside the folder"),
            }
        }
        let depth = |path: &Path| path.iter().count();
        ensure!(depth(&inside) <= MAX_DEPTH, "{shown} is nested too deeply");
        let mut parts = inside.iter();
        if !is_file || parts.any(|part| part.as_encoded_bytes().starts_with(b".")) {
            return Ok(false);
        }
        let path = self.folder.join(&inside);
        let room = MAX_BYTES - self.bytes;
        let mut write = || {
            fs::create_dir_all(path.parent().unwrap_or(&path))?;
            let mut file = File::create(&path)?;
            let count = io::copy(&mut content.take(room + 1), &mut file)?;
            file.sync_all().map(|()| count)
        };
        self.bytes += write().with_context(|| format!("cannot unpack {shown}"))?;
        ensure!(self.bytes <= MAX_BYTES, too_large());
        let is_higher = (self.page.as_deref()).is_none_or(|page| depth(&inside) < depth(page));
        if inside.ends_with("index.html") && is_higher {
            self.page = Some(inside);
        }
        Ok(true)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.folder);
    }
}

fn too_large() -> String {
    format!("it unpacks to more than {} MiB", MAX_BYTES >> 20)
}

#[cfg(test)]
mod tests {
    use std::io::{Cursor, Write};

    use tar::{EntryType, Header};
    use zip::write::SimpleFileOptions;

    use super::*;
    use crate::config::Secret;

    fn zip(names: &[&str]) -> Vec<u8> {
        let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
        for name in names {
            let options = SimpleFileOptions::default();
            if let Some((link, target)) = name.split_once(" -> ") {
                archive.add_symlink(link, target, options).unwrap();
            } else {
                archive.start_file(name, options).unwrap();
                archive.write_all(name.as_bytes()).unwrap();
            }
        }
        archive.finish().unwrap().into_inner()
    }

    fn tar(names: &[&str]) -> Vec<u8> {
        let mut archive = tar::Builder::new(Vec::new());
        for name in names {
            let (name, target) = name.split_once(" -> ").unwrap_or((name, ""));
            let mut header = Header::new_gnu();
            // The library's own setter refuses the names that are under test.
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            if !target.is_empty() {
                header.set_entry_type(EntryType::Symlink);
                header.set_link_name(target).unwrap();
            }
            header.set_size(name.len() as u64);
            header.set_cksum();
            archive.append(&header, name.as_bytes()).unwrap();
        }
        archive.into_inner().unwrap()
    }

    fn install_in(dir: &Path, archive: &[u8]) -> Result<(), String> {
        let download = Download::once(Secret::new("url"), dir.join("ui"), 0);
        install(&download, &mut &*archive).map_err(|error| format!("{error:#}"))
    }

    fn listing(dir: &Path) -> Vec<String> {
        let entries = fs::read_dir(dir).unwrap().map(Result::unwrap);
        let mut names: Vec<_> = entries
            .map(|it| it.file_name().into_string().unwrap())
            .collect();
        names.sort();
        names
    }

    #[test]
    fn an_archive_replaces_only_the_folder_and_only_if_it_is_good() {
        for pack in [zip, tar] {
            let dir = tempfile::tempdir().unwrap();
            let (dir, ui) = (dir.path(), dir.path().join("ui"));
            install_in(dir, &pack(&["index.html", "old.js"])).unwrap();
            let good = ["d/a/index.html", "d/index.html", "d/up -> ../..", "d/up/x"];
            install_in(dir, &pack(&good)).unwrap();

            let absolute = dir.join("x").display().to_string();
            let whole = pack(&["index.html", "b.js"]);
            for (archive, fault) in [
                (pack(&["index.html", "../x"]), "outside the folder"),
                (pack(&["index.html", "a/../../x"]), "outside the folder"),
                (pack(&["index.html", &absolute]), "outside the folder"),
                (pack(&["main.js"]), "no index.html"),
                (whole[..whole.len().min(1600) - 62].to_vec(), "damaged"),
                (b"<html>".to_vec(), "not a zip"),
            ] {
                let error = install_in(dir, &archive).unwrap_err();
                assert!(error.contains(fault), "{error}");
            }
            assert_eq!(listing(dir), ["ui"]);
            assert_eq!(listing(&ui), [Receipt::FILE, "a", "index.html", "up"]);
            assert_eq!(fs::read(ui.join("index.html")).unwrap(), b"d/index.html");

            fs::remove_file(ui.join(Receipt::FILE)).unwrap();
            assert!(install_in(dir, &whole).unwrap_err().contains("your own"));
            assert!(ui.join("a").exists());
        }
    }

    #[test]
    fn an_archive_is_bounded() {
        let dir = tempfile::tempdir().unwrap();
        let error = install_in(dir.path(), &tar(&vec!["a -> b"; MAX_ENTRIES + 1])).unwrap_err();
        assert_eq!(error, "it holds more than 4096 entries");
        let mut staging = Staging {
            folder: dir.path().join("new"),
            entries: 0,
            bytes: MAX_BYTES - 10,
            page: None,
        };
        let endless = staging.add(Path::new("a"), true, &mut io::repeat(0));
        assert_eq!(endless.unwrap_err().to_string(), too_large());
    }
}
