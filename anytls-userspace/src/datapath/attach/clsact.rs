//! BPF filters on a clsact qdisc, for kernels without tcx.

use std::io;
use std::os::fd::AsRawFd;

use anyhow::{Result, bail};
use netlink_packet_core::Emitable;
use netlink_packet_route::tc::{
    TcAttribute, TcBpfFlags, TcFilterBpfOption, TcHandle, TcHeader, TcMessage, TcOption,
};

use super::hook::{HOOKS, Hook};
use crate::datapath::Problem;
use crate::datapath::netlink::{
    CREATE, CREATE_OR_REPLACE, EXISTING, Netlink, attribute, number, text, tolerate,
};
use crate::datapath::network::Link;
use crate::datapath::programs::{NAME_PREFIX, Program};

const TCA_BPF_NAME: u16 = 7;
const TCA_BPF_ID: u16 = 11;
const ALL_PROTOCOLS: u16 = 3_u16.to_be();
/// A priority holds one kind of filter, so the first few may be taken.
const PRIORITIES: std::ops::RangeInclusive<u32> = 1..=64;
/// A filter's handle tells a later run whose the qdisc is.
const ON_OUR_QDISC: u32 = 0xa715;
const ON_THEIR_QDISC: u32 = 0xa716;
const MODULES: &str = "install kmod-sched-core and kmod-sched-bpf \
                       (CONFIG_NET_SCH_INGRESS and CONFIG_NET_CLS_BPF)";

struct Filter {
    header: TcHeader,
    /// The program's id, if it is one of ours.
    ours: Option<u32>,
}

pub fn attach(
    netlink: &mut Netlink,
    link: &Link,
    hook: Hook,
    program: Program<'_>,
) -> Result<bool> {
    let earlier = filters(netlink, link, hook)?
        .into_iter()
        .find(|filter| filter.ours.is_some());
    if let Some(earlier) = earlier {
        let is_new = earlier.ours != Some(program.id);
        if is_new {
            let filter = filter(earlier.header, program);
            netlink.change(libc::RTM_NEWTFILTER, CREATE_OR_REPLACE, &filter)?;
        }
        return Ok(is_new);
    }

    let refused = |what, error: io::Error| match error.raw_os_error() {
        Some(libc::ENODEV) => anyhow::Error::new(error),
        _ => Problem::refused(what, &error, MODULES).into(),
    };
    let handle = match netlink.change(libc::RTM_NEWQDISC, CREATE, &qdisc(link)) {
        Ok(()) => ON_OUR_QDISC,
        Err(error) if error.raw_os_error() == Some(libc::EEXIST) => ON_THEIR_QDISC,
        Err(error) => return Err(refused("add a clsact qdisc", error)),
    };
    for priority in PRIORITIES {
        let mut header = header(link, hook);
        header.handle = handle.into();
        header.info = priority << 16 | u32::from(ALL_PROTOCOLS);
        match netlink.change(libc::RTM_NEWTFILTER, CREATE, &filter(header, program)) {
            Ok(()) => return Ok(true),
            Err(error) if matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EEXIST)) => {}
            Err(error) => return Err(refused("add a BPF filter", error)),
        }
    }
    bail!("no filter priority in {PRIORITIES:?} is free")
}

pub fn detach(netlink: &mut Netlink, link: &Link) -> Result<usize> {
    let gone = [libc::ENODEV, libc::ENOENT];
    let (mut count, mut is_our_qdisc, mut is_shared) = (0, false, false);
    for hook in HOOKS {
        for filter in filters(netlink, link, hook)? {
            if filter.ours.is_none() {
                is_shared = true;
                continue;
            }
            is_our_qdisc |= u32::from(filter.header.handle) == ON_OUR_QDISC;
            tolerate(
                netlink.change(libc::RTM_DELTFILTER, EXISTING, &filter.header),
                &gone,
            )?;
            count += 1;
        }
    }
    if is_our_qdisc && !is_shared {
        tolerate(
            netlink.change(libc::RTM_DELQDISC, EXISTING, &qdisc(link)),
            &gone,
        )?;
    }
    Ok(count)
}

pub fn attached(netlink: &mut Netlink, link: &Link) -> Option<u32> {
    filters(netlink, link, Hook::Ingress)
        .ok()?
        .iter()
        .find_map(|filter| filter.ours)
}

/// Whether an `ingress` qdisc, as SQM adds, has clsact's place. It would take an egress filter
/// without complaint, and run it on ingress.
pub fn lacks_egress(netlink: &mut Netlink, link: &Link) -> io::Result<bool> {
    let found = netlink.dump(libc::RTM_GETQDISC, &TcHeader::default(), |message| {
        let (header, attributes) = split(message)?;
        let kind = text(attribute(attributes, libc::TCA_KIND)?)?;
        (header.index == link.index.cast_signed() && kind == "ingress").then_some(())
    })?;
    Ok(!found.is_empty())
}

fn filters(netlink: &mut Netlink, link: &Link, hook: Hook) -> io::Result<Vec<Filter>> {
    netlink.dump(libc::RTM_GETTFILTER, &header(link, hook), |message| {
        let (header, attributes) = split(message)?;
        // Each priority is announced by an entry with no handle.
        let is_filter = header.handle != TcHandle::UNSPEC;
        is_filter.then(|| Filter {
            header,
            ours: our_program(attributes),
        })
    })
}

fn our_program(attributes: &[u8]) -> Option<u32> {
    let options = attribute(attributes, libc::TCA_OPTIONS)?;
    let is_ours = text(attribute(attributes, libc::TCA_KIND)?)? == "bpf"
        && text(attribute(options, TCA_BPF_NAME)?)?.starts_with(NAME_PREFIX);
    number(attribute(options, TCA_BPF_ID)?).filter(|_| is_ours)
}

fn split(message: &[u8]) -> Option<(TcHeader, &[u8])> {
    let header = TcHeader::parse(message).ok()?;
    let attributes = message.get(header.buffer_len()..)?;
    Some((header, attributes))
}

fn header(link: &Link, hook: Hook) -> TcHeader {
    let minor = match hook {
        Hook::Ingress => TcHandle::MIN_INGRESS,
        Hook::Egress => TcHandle::MIN_EGRESS,
    };
    TcHeader {
        index: link.index.cast_signed(),
        parent: TcHandle {
            minor,
            ..TcHandle::CLSACT
        },
        ..TcHeader::default()
    }
}

fn qdisc(link: &Link) -> TcMessage {
    let mut qdisc = TcMessage::with_index(link.index.cast_signed());
    qdisc.header.parent = TcHandle::CLSACT;
    qdisc.header.handle = TcHandle {
        minor: 0,
        ..TcHandle::CLSACT
    };
    qdisc.attributes.push(TcAttribute::Kind("clsact".into()));
    qdisc
}

fn filter(header: TcHeader, program: Program<'_>) -> TcMessage {
    let options = [
        TcFilterBpfOption::ProgFd(program.fd.as_raw_fd().cast_unsigned()),
        TcFilterBpfOption::ProgName(program.name.into()),
        TcFilterBpfOption::Flags(TcBpfFlags::DirectAction),
    ];
    let options = TcAttribute::Options(options.map(TcOption::Bpf).into());
    TcMessage::from_parts(header, vec![TcAttribute::Kind("bpf".into()), options])
}
