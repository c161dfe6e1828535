//! The embedded eBPF object: its programs, its maps and its log.

use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Context, Result, bail};
use anytls_common::flow::MAX_FLOWS;
use aya::maps::{Map, MapData, MapError};
use aya::programs::{Program as Loaded, ProgramError, SkLookup};
use aya::{Ebpf, EbpfLoader};
use aya_log::EbpfLogger;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::resource::{RLIM_INFINITY, Resource, setrlimit};
use tracing::{debug, warn};

use super::Problem;
use super::namespace::{Namespace, on_own_thread};
use crate::memory::budget;

static OBJECT: &[u8] = aya::include_bytes_aligned!("programs.bpf.o");

/// The name of every program and map starts with this, which is how a later run knows ours.
pub const NAME_PREFIX: &str = "anytls_";
const LOG_BYTES: u32 = 16 * 1024;
const KERNEL: &str = "use Linux 5.15 or later, built with CONFIG_BPF_SYSCALL";
/// Loaded only for a config that needs them.
const FOR_ROUTED_LINKS: [&str; 4] = [
    "anytls_enter",
    "anytls_enter_ip",
    "anytls_leave",
    "anytls_leave_ip",
];
const VERIFIER_LINES: usize = 12;

pub type Logger = EbpfLogger<&'static dyn log::Log>;

/// A loaded TC program.
#[derive(Clone, Copy)]
pub struct Program<'a> {
    pub name: &'static str,
    pub id: u32,
    pub fd: BorrowedFd<'a>,
}

pub struct Object(Ebpf);

impl Object {
    /// Creates the maps and loads the programs that every config needs.
    pub fn load() -> Result<Self, Problem> {
        // Only kernels without memory cgroups charge maps to this limit.
        let _ = setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY);
        let flows = u32::try_from(flow_entries()).unwrap_or(u32::MAX);
        let ebpf = loader()
            .map_max_entries("AYA_LOGS", LOG_BYTES)
            .map_max_entries("anytls_tcp", flows)
            .map_max_entries("anytls_udp", flows)
            .load(OBJECT)
            .map_err(|error| Problem::refused("create BPF maps", &error, KERNEL))?;
        let mut object = Self(ebpf);
        object.load_programs(|name| !FOR_ROUTED_LINKS.contains(&name))?;
        Ok(object)
    }

    /// Programs refer to maps by descriptor, so every map that was taken must still be open.
    pub fn load_for_routed_links(&mut self) -> Result<(), Problem> {
        self.load_programs(|name| FOR_ROUTED_LINKS.contains(&name))
    }

    fn load_programs(&mut self, is_wanted: fn(&str) -> bool) -> Result<(), Problem> {
        for (name, program) in self.0.programs_mut() {
            match program {
                _ if !is_wanted(name) || program.fd().is_ok() => Ok(()),
                Loaded::SchedClassifier(program) => program.load(),
                Loaded::SkLookup(program) => program.load(),
                _ => Err(ProgramError::UnexpectedProgramType),
            }
            .map_err(|error| load_failure(name, &error))?;
        }
        Ok(())
    }

    pub fn program(&self, name: &'static str) -> Result<Program<'_>> {
        let program = self.0.program(name).with_context(|| missing(name))?;
        let (id, fd) = (program.info()?.id(), program.fd()?.as_fd());
        Ok(Program { name, id, fd })
    }

    pub fn map(&self, name: &str) -> Result<&Map> {
        self.0.map(name).with_context(|| missing(name))
    }

    pub fn map_mut(&mut self, name: &str) -> Result<&mut Map> {
        self.0.map_mut(name).with_context(|| missing(name))
    }

    pub fn take_map<M: TryFrom<Map, Error = MapError>>(&mut self, name: &str) -> Result<M> {
        let map = self.0.take_map(name).with_context(|| missing(name))?;
        M::try_from(map).with_context(|| format!("map {name}"))
    }

    /// A second handle on a prefix trie, which stays to be taken.
    pub fn share_trie<M: TryFrom<Map, Error = MapError>>(&self, name: &str) -> Result<M> {
        let Map::LpmTrie(map) = self.map(name)? else {
            bail!("map {name} is no trie");
        };
        let map = MapData::from_fd(map.fd().as_fd().try_clone_to_owned()?)?;
        M::try_from(Map::LpmTrie(map)).with_context(|| format!("map {name}"))
    }

    #[cfg(test)]
    pub fn run_once(&self, name: &str, frame: &[u8]) -> Result<()> {
        use aya::programs::{SchedClassifier, TestRun, TestRunOptions};

        let program = self.0.program(name).with_context(|| missing(name))?;
        <&SchedClassifier>::try_from(program)?.test_run(TestRunOptions {
            data_in: Some(frame),
            ..TestRunOptions::default()
        })?;
        Ok(())
    }

    /// Makes every flow that enters the namespace find a listener, for as long as `self` lives.
    pub fn steer_sockets_of(&mut self, namespace: &Namespace) -> Result<()> {
        let name = "anytls_lookup";
        let program = self.0.program_mut(name).with_context(|| missing(name))?;
        <&mut SkLookup>::try_from(program)?
            .attach(namespace)
            .map_err(|error| Problem::refused("attach sk_lookup", &error, KERNEL))?;
        Ok(())
    }

    /// The programs run just as well with nobody reading their log.
    pub fn logger(&mut self) -> Option<Logger> {
        EbpfLogger::init(&mut self.0)
            .inspect_err(|error| warn!("messages from the BPF programs will be lost: {error}"))
            .ok()
    }
}

/// The size of each of the two flow tables that never evict.
pub fn flow_entries() -> usize {
    budget().limits().flow_entries().min(MAX_FLOWS)
}

/// A new loader parses the kernel's BTF, at a cost of tens of megabytes, although our programs
/// need none. So it is made on a thread that cannot see the file.
fn loader() -> EbpfLoader<'static> {
    let hidden = on_own_thread(|| {
        let none = None::<&str>;
        unshare(CloneFlags::CLONE_NEWNS)?;
        mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none)?;
        let tmpfs = Some("tmpfs");
        mount(tmpfs, "/sys/kernel/btf", tmpfs, MsFlags::MS_RDONLY, none)?;
        Ok::<_, std::io::Error>(EbpfLoader::new())
    });
    hidden.unwrap_or_default()
}

fn load_failure(name: &str, error: &ProgramError) -> Problem {
    let mut problem = Problem::refused(&format!("load the BPF program {name}"), error, KERNEL);
    if let ProgramError::LoadError { verifier_log, .. } = error {
        let log = verifier_log.to_string();
        debug!("the verifier's log:\n{log}");
        let lines: Vec<_> = log.lines().collect();
        let last = lines[lines.len().saturating_sub(VERIFIER_LINES)..].join(" | ");
        if !last.is_empty() {
            problem.cause = format!("{}; the verifier ends with: {last}", problem.cause);
        }
    }
    problem
}

fn missing(name: &str) -> String {
    format!("the eBPF object has no {name}")
}

#[cfg(test)]
mod tests {
    /// The JITs of 32-bit routers cannot compile a call, and one multiplies the verifier's work.
    #[test]
    fn every_function_is_inlined() {
        let mangled = |name: &&[u8]| name.starts_with(b"_RN") || name.starts_with(b"_ZN");
        let left = super::OBJECT.split(|byte| *byte == 0).find(mangled);
        assert_eq!(left.map(String::from_utf8_lossy), None);
    }
}
