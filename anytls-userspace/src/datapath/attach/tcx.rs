//! tcx, from Linux 6.6. aya attaches only through links, which would die with the daemon.

#![expect(unsafe_code, reason = "two bpf(2) commands that aya does not offer")]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use anyhow::Result;
use aya::maps::MapInfo;
use aya::programs::{ProgramInfo, SchedClassifier, TcAttachType};

use super::hook::{HOOKS, Hook};
use crate::datapath::netlink::tolerate;
use crate::datapath::network::Link;
use crate::datapath::programs::{NAME_PREFIX, Program};

const BPF_PROG_ATTACH: libc::c_int = 8;
const BPF_PROG_DETACH: libc::c_int = 9;
const BPF_TCX_INGRESS: u32 = 46;
const BPF_TCX_EGRESS: u32 = 47;
const BPF_F_REPLACE: u32 = 1 << 2;
const BPF_F_BEFORE: u32 = 1 << 3;

/// The start of `union bpf_attr` for both commands.
#[repr(C, align(8))]
struct Request {
    ifindex: u32,
    program: i32,
    attach_type: u32,
    flags: u32,
    replaced: i32,
    relative: i32,
}

impl Request {
    fn new(link: &Link, hook: Hook, program: BorrowedFd<'_>) -> Self {
        Self {
            ifindex: link.index,
            program: program.as_raw_fd(),
            attach_type: match hook {
                Hook::Ingress => BPF_TCX_INGRESS,
                Hook::Egress => BPF_TCX_EGRESS,
            },
            flags: 0,
            replaced: 0,
            relative: 0,
        }
    }

    fn send(&self, command: libc::c_int) -> io::Result<()> {
        let request = std::ptr::from_ref(self);
        // SAFETY: the kernel reads only the bytes of `self`, which hold no pointer.
        let result = unsafe { libc::syscall(libc::SYS_bpf, command, request, size_of::<Self>()) };
        nix::errno::Errno::result(result)?;
        Ok(())
    }
}

pub fn is_supported() -> bool {
    SchedClassifier::query_tcx("lo", TcAttachType::Ingress).is_ok()
}

pub fn attach(link: &Link, hook: Hook, program: Program<'_>) -> Result<bool> {
    let earlier = match ours(link, hook)?.first() {
        Some(info) if info.id() == program.id => return Ok(false),
        found => found.map(ProgramInfo::fd).transpose()?,
    };
    let mut request = Request::new(link, hook, program.fd);
    (request.flags, request.replaced) = match &earlier {
        Some(earlier) => (BPF_F_REPLACE, earlier.as_fd().as_raw_fd()),
        None => (BPF_F_BEFORE, 0),
    };
    request.send(BPF_PROG_ATTACH)?;
    Ok(true)
}

pub fn detach(link: &Link) -> Result<usize> {
    let mut count = 0;
    for hook in HOOKS {
        let found = match ours(link, hook) {
            Err(_) if nix::net::if_::if_nametoindex(link.name.as_str()).is_err() => break,
            found => found?,
        };
        for info in found {
            let program = info.fd()?;
            let detached = Request::new(link, hook, program.as_fd()).send(BPF_PROG_DETACH);
            tolerate(detached, &[libc::ENODEV, libc::ENOENT])?;
            count += 1;
        }
    }
    Ok(count)
}

pub fn attached(link: &Link) -> Option<u32> {
    ours(link, Hook::Ingress).ok()?.first().map(ProgramInfo::id)
}

fn ours(link: &Link, hook: Hook) -> Result<Vec<ProgramInfo>> {
    let hook = match hook {
        Hook::Ingress => TcAttachType::Ingress,
        Hook::Egress => TcAttachType::Egress,
    };
    let (_, programs) = SchedClassifier::query_tcx(&link.name, hook)?;
    let mut found = Vec::new();
    for program in programs {
        if is_ours(&program)? {
            found.push(program);
        }
    }
    Ok(found)
}

/// aya names programs only if it can load a tracepoint, which stock OpenWrt's kernel cannot.
/// There, our programs are known by their maps, which always have names.
fn is_ours(program: &ProgramInfo) -> Result<bool> {
    let prefix = NAME_PREFIX.as_bytes();
    if !program.name().is_empty() {
        return Ok(program.name().starts_with(prefix));
    }
    for id in program.map_ids()?.unwrap_or_default() {
        if MapInfo::from_id(id)?.name().starts_with(prefix) {
            return Ok(true);
        }
    }
    Ok(false)
}
