//! A waiting room for fragments that overtook their first one, since eBPF cannot hold a packet.
//! Each is sent back after a pause, and returns here until the programs know its verdict.

use std::io::{self, Read};
use std::time::Duration;

use anytls_common::datapath::HELD_FRAGMENT_TYPE;
use socket2::{Domain, Socket, Type};

const PAUSE: Duration = Duration::from_millis(5);
/// The kernel drops what does not fit.
const ROOM_BYTES: usize = 256 * 1024;
const MAX_PER_ROUND: usize = 256;
const MAX_FRAME_BYTES: usize = 16 * 1024;
const ROUND: usize = 5;
const IP_HEADER: usize = 14;

/// Opens the socket, in the calling thread's namespace.
pub fn socket() -> io::Result<Socket> {
    let protocol = i32::from(HELD_FRAGMENT_TYPE.to_be());
    let socket = Socket::new(
        Domain::PACKET,
        Type::RAW.nonblocking(),
        Some(protocol.into()),
    )?;
    socket.set_recv_buffer_size(ROOM_BYTES)?;
    Ok(socket)
}

pub async fn return_held(socket: Socket) {
    let Ok(socket) = super::readiness::readable(socket) else {
        return;
    };
    while let Ok(mut ready) = socket.readable().await {
        tokio::time::sleep(PAUSE).await;
        if return_once(socket.get_ref()) < MAX_PER_ROUND {
            ready.clear_ready();
        }
    }
}

/// Reads all before it sends any, as a frame can be back before `send_to` returns.
fn return_once(mut socket: &Socket) -> usize {
    let Ok(veth) = socket.peek_sender() else {
        return 0;
    };
    let mut buffer = vec![0; MAX_FRAME_BYTES];
    let next = || {
        socket
            .read(&mut buffer)
            .ok()
            .map(|length| buffer[..length].to_vec())
    };
    let mut frames: Vec<_> = std::iter::from_fn(next).take(MAX_PER_ROUND).collect();
    for frame in frames.iter_mut().filter(|frame| frame.len() > IP_HEADER) {
        let frame_type: u16 = if frame[IP_HEADER] >> 4 == 6 {
            0x86dd
        } else {
            0x0800
        };
        frame[IP_HEADER - 2..IP_HEADER].copy_from_slice(&frame_type.to_be_bytes());
        frame[ROUND] = frame[ROUND].saturating_add(1);
        let _ = socket.send_to(frame, &veth);
    }
    frames.len()
}
