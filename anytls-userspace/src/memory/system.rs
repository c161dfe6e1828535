//! What the kernel says of the machine's memory, and of this process's.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use super::limits::{KIB, MIB};

/// The least that the default may be, as for the key itself.
const MIN_DEFAULT: usize = 16 * MIB;

/// `memory-budget` in bytes, given the key's value.
pub fn budget_bytes(mib: Option<usize>) -> usize {
    mib.map_or_else(
        || default_budget(Path::new("/")),
        |mib| mib.saturating_mul(MIB),
    )
}

/// A quarter of RAM, or of the lowest limit on our control groups.
fn default_budget(root: &Path) -> usize {
    let read = |path: &Path| fs::read_to_string(root.join(path)).unwrap_or_default();
    let ram = number_after("MemTotal:", &read("proc/meminfo".as_ref()));
    let groups = read("proc/self/cgroup".as_ref());
    let files = groups.lines().flat_map(limit_files);
    // No limit reads as `max`, or as a huge number.
    let limits = files.filter_map(|file| read(&file).trim().parse::<usize>().ok());
    let least = limits.chain(ram.map(|kib| kib.saturating_mul(KIB))).min();
    (least.unwrap_or(usize::MAX) / 4 / MIB * MIB).max(MIN_DEFAULT)
}

/// For a line of `/proc/self/cgroup`: where its group and those above it state their limit.
fn limit_files(line: &str) -> Vec<PathBuf> {
    let (folder, file, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
        [_, "", group] => ("sys/fs/cgroup", "memory.max", group),
        [_, "memory", group] => ("sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
        _ => return Vec::new(),
    };
    let groups = Path::new(group.trim_start_matches('/')).ancestors();
    groups
        .map(|group| Path::new(folder).join(group).join(file))
        .collect()
}

/// `None` when descriptors have run out.
pub fn resident_bytes() -> Option<usize> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    Some(number_after("VmRSS:", &status)? * KIB)
}

/// The BPF maps and programs that this process holds, as paths under `/proc/self/fdinfo`.
#[derive(Default)]
pub struct BpfObjects(Option<Vec<PathBuf>>);

impl BpfObjects {
    pub fn bytes(&mut self) -> Option<usize> {
        // A search reads every descriptor, so it is repeated only when a map has been replaced.
        self.sum().or_else(|| {
            self.0 = search();
            self.sum()
        })
    }

    fn sum(&self) -> Option<usize> {
        let mut objects = BTreeMap::new();
        for path in self.0.as_ref()? {
            let info = fs::read_to_string(path).ok()?;
            let id = ["map_id:", "prog_id:"].map(|key| number_after(key, &info));
            objects.insert(id, number_after("memlock:", &info)?);
        }
        Some(objects.values().sum())
    }
}

fn search() -> Option<Vec<PathBuf>> {
    let is_bpf = |entry: &fs::DirEntry| {
        let kinds = ["anon_inode:bpf-map", "anon_inode:bpf-prog"].map(Path::new);
        fs::read_link(entry.path()).is_ok_and(|target| kinds.contains(&&*target))
    };
    let found = fs::read_dir("/proc/self/fd").ok()?.flatten().filter(is_bpf);
    let info = |entry: fs::DirEntry| Path::new("/proc/self/fdinfo").join(entry.file_name());
    Some(found.map(info).collect())
}

fn number_after(key: &str, text: &str) -> Option<usize> {
    let mut words = text.split_whitespace().skip_while(|word| *word != key);
    words.nth(1)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_is_a_quarter_of_ram_or_of_the_lowest_group_limit() {
        let root = tempfile::tempdir().unwrap();
        let default_with = |path: &str, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
            default_budget(root.path()) / MIB
        };
        let v1 = "sys/fs/cgroup/memory/jail/memory.limit_in_bytes";
        for (path, text, mib) in [
            ("proc/meminfo", "MemTotal: 1048576 kB\nMemFree: 9 kB\n", 256),
            (
                "proc/self/cgroup",
                "4:memory:/jail\n1:cpu:/\n0::/a/b\n",
                256,
            ),
            ("sys/fs/cgroup/a/b/memory.max", "max\n", 256),
            (v1, "9223372036854771712\n", 256),
            ("sys/fs/cgroup/a/memory.max", "536870912\n", 128),
            (v1, "134217728\n", 32),
            ("proc/meminfo", "MemTotal: 28000 kB\n", 16),
        ] {
            assert_eq!(default_with(path, text), mib, "{path}");
        }
    }
}
