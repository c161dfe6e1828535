//! Stored state that a crash or a power cut leaves either old or new.

use std::fs::{self, DirBuilder, File};
use std::io::{self, BufReader, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use parking_lot::Mutex;

/// The temporary file has a fixed name, so that crashes cannot pile them up.
static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

/// Replaces the file in one step, making its folder if need be. Only our user may read it.
pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let _turn = ONE_AT_A_TIME.lock();
    make_folder_for(path)?;
    let temporary = path.with_added_extension("new");
    let _ = fs::remove_file(&temporary);
    let mut file = File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(&temporary)?;
    (file.write_all(bytes))
        .and_then(|()| file.sync_all())
        .and_then(|()| fs::rename(&temporary, path))
        .inspect_err(|_| _ = fs::remove_file(&temporary))
}

/// Marks a copy as checked now. If that fails, the next run only checks it again too early.
pub fn touch(path: &Path) {
    let _ = File::open(path).and_then(|file| file.set_modified(SystemTime::now()));
}

pub fn make_folder_for(path: &Path) -> io::Result<()> {
    let folder = path.parent().unwrap_or(Path::new(""));
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// Differs once a file has been written to or replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    inode: u64,
    pub bytes: u64,
    pub modified: SystemTime,
}

impl Stamp {
    pub fn of(path: &Path) -> Option<Self> {
        let metadata = path.metadata().ok()?;
        Some(Self {
            inode: metadata.ino(),
            bytes: metadata.len(),
            modified: metadata.modified().ok()?,
        })
    }
}

/// Up to here a spool stays in memory, so a small file that has not changed costs no write.
const MAX_SPOOLED_IN_MEMORY: usize = 128 << 10;

/// Collects a file's next content beside it. A write that fails is reported only at the end, so
/// that whoever reads the same bytes can go on.
pub struct Spool {
    path: PathBuf,
    start: Vec<u8>,
    overflow: Option<io::Result<Part>>,
}

/// A temporary file, which is removed unless it has been renamed.
struct Part {
    file: File,
    path: Option<PathBuf>,
}

impl Spool {
    pub fn new(path: PathBuf) -> Self {
        Self {
            path,
            start: Vec::new(),
            overflow: None,
        }
    }

    pub fn append(&mut self, bytes: &[u8]) {
        if self.overflow.is_none() && self.start.len() + bytes.len() <= MAX_SPOOLED_IN_MEMORY {
            return self.start.extend_from_slice(bytes);
        }
        let part = self.take_part();
        self.overflow = Some(part.and_then(|mut part| part.file.write_all(bytes).map(|()| part)));
    }

    /// The whole content, if it is short.
    pub fn in_memory(&self) -> Option<&[u8]> {
        self.overflow.is_none().then_some(&self.start)
    }

    /// Whether the file holds this content already.
    pub fn is_unchanged(&self) -> bool {
        let same = |new: &mut dyn Read| {
            let mut old = BufReader::new(File::open(&self.path).ok()?).bytes();
            for byte in BufReader::new(new).bytes() {
                (byte.ok()? == old.next()?.ok()?).then_some(())?;
            }
            old.next().is_none().then_some(())
        };
        match &self.overflow {
            None => same(&mut &self.start[..]).is_some(),
            Some(Ok(Part {
                path: Some(path), ..
            })) => File::open(path).is_ok_and(|mut new| same(&mut new).is_some()),
            Some(_) => false,
        }
    }

    /// Replaces the file in one step.
    pub fn save(mut self) -> io::Result<()> {
        let mut part = self.take_part()?;
        part.file.sync_all()?;
        if let Some(path) = &part.path {
            fs::rename(path, &self.path)?;
        }
        part.path = None;
        Ok(())
    }

    /// The content as a file with no name, for a reader that must seek.
    pub fn into_file(mut self) -> io::Result<File> {
        self.take_part()?.file.try_clone()
    }

    fn take_part(&mut self) -> io::Result<Part> {
        self.overflow.take().unwrap_or_else(|| {
            let mut part = Part::create(self.path.with_added_extension("part"))?;
            part.file.write_all(&std::mem::take(&mut self.start))?;
            Ok(part)
        })
    }
}

impl Part {
    /// Its name is fixed, so that crashes cannot pile them up. A lock keeps a second writer out.
    fn create(path: PathBuf) -> io::Result<Self> {
        make_folder_for(&path)?;
        let mut options = File::options();
        options.read(true).write(true).create(true).truncate(false);
        let file = (options.mode(0o600).custom_flags(libc::O_NOFOLLOW)).open(&path)?;
        let inode = file.metadata()?.ino();
        if file.try_lock().is_err() || Stamp::of(&path).is_none_or(|it| it.inode != inode) {
            return Err(io::Error::other("another download is writing it"));
        }
        file.set_len(0)?;
        let path = Some(path);
        Ok(Self { file, path })
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        if let Some(path) = &self.path {
            let _ = fs::remove_file(path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spool_replaces_the_file_whole_or_leaves_no_trace() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("lists/a");
        let spool = |pieces: usize, byte: u8| {
            let mut spool = Spool::new(path.clone());
            (0..pieces).for_each(|_| spool.append(&[byte; 10_000]));
            spool
        };
        for pieces in [1, 20] {
            assert!(!spool(pieces, 1).is_unchanged());
            spool(pieces, 1).save().unwrap();
            assert!(spool(pieces, 1).is_unchanged());
            assert!(!spool(pieces, 2).is_unchanged() && !spool(pieces - 1, 1).is_unchanged());
            assert_eq!(fs::read(&path).unwrap(), vec![1; pieces * 10_000]);
            assert_eq!(fs::read_dir(dir.path().join("lists")).unwrap().count(), 1);
        }
        let (first, second) = (spool(20, 3), spool(20, 4));
        assert!(second.save().is_err());
        first.save().unwrap();
        assert_eq!(fs::read(&path).unwrap(), vec![3; 200_000]);
    }
}
