//! Short flows and datagrams, whose cost is not in their bytes.

use std::net::{IpAddr, UdpSocket};
use std::time::Duration;

use anyhow::{Result, ensure};

use super::results::{Measure, Readings, Target};
use super::stage::in_parallel;
use super::{Contender, Stage};
use crate::lab::{ORIGIN, Service, echo_on, udp_echo_on};
use crate::publish::real;

const FLOWS: usize = 5000;
const BURSTS: usize = 2000;
const BURST: usize = 16;
const DATAGRAM: usize = 1200;

pub fn short_flows(stage: &Stage, who: Contender) -> Result<Readings> {
    let gateway = stage.start(who)?;
    let lan = &stage.lab.lan;
    let cost = |flow: &(dyn Fn(IpAddr) -> Result<()> + Sync)| {
        in_parallel(16, FLOWS / 10, flow)?;
        let (cpu, ()) = gateway.cpu_for(|| {
            in_parallel(16, FLOWS, flow)?;
            stage.wait_for_closes();
            Ok(())
        })?;
        anyhow::Ok(cpu * 1e6 / real(FLOWS))
    };
    let client_closes =
        cost(&|origin| echo_on(&mut lan.connect((origin, Service::Echo.port()))?, 64))?;
    let origin_closes = cost(&|origin| lan.download(origin, 64))?;
    Ok(vec![
        (
            Measure::new(
                "Short flows, 16 at a time, CPU µs each",
                Target::Ratio(0.45),
            ),
            client_closes,
        ),
        (
            Measure::plain("Short flows that the origin closes, CPU µs each"),
            origin_closes,
        ),
    ])
}

pub fn datagrams(stage: &Stage, who: Contender) -> Result<Readings> {
    let gateway = stage.start(who)?;
    let socket = stage.lab.lan.udp_for(ORIGIN.v4);
    udp_echo_on(&socket, ORIGIN.v4, DATAGRAM)?;
    socket.connect((ORIGIN.v4, Service::Echo.port()))?;
    socket.set_read_timeout(Some(Duration::from_millis(200)))?;
    let (cpu, echoed) = gateway.cpu_for(|| echo_bursts(&socket))?;
    let title = "UDP echo, 1,200 bytes in bursts of 16, CPU µs per datagram";
    Ok(vec![(
        Measure::new(title, Target::Ratio(0.25)),
        cpu * 1e6 / real(echoed),
    )])
}

/// Returns how many datagrams came back.
fn echo_bursts(socket: &UdpSocket) -> Result<usize> {
    let mut buffer = [0; 2 * DATAGRAM];
    let mut lost = 0;
    for _ in 0..BURSTS {
        for _ in 0..BURST {
            socket.send(&buffer[..DATAGRAM])?;
        }
        let is_whole = |_: &usize| {
            socket
                .recv(&mut buffer)
                .is_ok_and(|length| length == DATAGRAM)
        };
        lost += BURST - (0..BURST).take_while(is_whole).count();
        ensure!(lost < BURSTS * BURST / 200, "{lost} datagrams were lost");
    }
    Ok(BURSTS * BURST - lost)
}
