//! What several topics share.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use xtask::lab::*;

/// A lab whose gateway sends everything through the lab's own server.
pub fn tunnel() -> (Lab, Server, Gateway) {
    tunnel_with(|node| node)
}

pub fn tunnel_with(adjust: impl FnOnce(Node) -> Node) -> (Lab, Server, Gateway) {
    let lab = Lab::new();
    let server = lab.server();
    let gateway = lab.gateway_to(adjust(server.node()));
    (lab, server, gateway)
}

/// Opens flows to the echo origin, each checked once.
pub fn open_flows(lab: &Lab, count: usize) -> Vec<TcpStream> {
    let flows = (0..count).map(|_| lab.lan.echo(ORIGIN.v4).unwrap());
    flows.collect()
}

/// What a pool keeps by default.
pub const USUAL_SPARES: u64 = 6;

/// Uses the node, and waits until its pool holds nothing but spares.
pub fn warm_up(lab: &Lab, gateway: &Gateway) {
    lab.lan.download(ORIGIN.v4, 1).unwrap();
    wait_for_spares(gateway, 4, 0);
}

/// Spares are dialled one at a time, so more may follow unless `spares` is all that the pool keeps.
pub fn wait_for_spares(gateway: &Gateway, spares: u64, streams: u64) {
    wait_until("the spares", || {
        let status = gateway.status();
        let quiet = status["active_streams"] == streams && status["dials_in_flight"] == 0;
        quiet && status["idle_sessions"].as_u64() >= Some(spares)
    });
}

/// Sends `request` to the recording origin, and expects its answer.
pub fn ask_recorder(lab: &Lab, request: &[u8]) {
    let recorder = (ORIGIN.v4, Service::Recorder.port());
    let mut stream = lab.lan.connect(recorder).unwrap();
    stream.write_all(request).unwrap();
    let mut answer = [0; 3];
    stream.read_exact(&mut answer).unwrap();
    assert_eq!(&answer, b"ok\n");
}

/// Reads on until the flow ends, which must be by a reset.
#[track_caller]
pub fn assert_reset(stream: &mut TcpStream) {
    let ending = std::io::copy(stream, &mut std::io::sink()).map_err(|error| error.kind());
    assert_eq!(ending, Err(ErrorKind::ConnectionReset));
}

/// Runs `work` for each index on a thread of its own, all at once.
pub fn at_once<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = (0..count).map(|n| scope.spawn(move || work(n))).collect();
        threads.into_iter().map(|it| it.join().unwrap()).collect()
    })
}

/// A new flow must end by a reset, which may come before `connect` returns.
#[track_caller]
pub fn assert_turned_away(lab: &Lab, to: impl Into<SocketAddr>) {
    match lab.lan.connect(to) {
        Ok(mut stream) => assert_reset(&mut stream),
        Err(error) => assert_eq!(error.kind(), ErrorKind::ConnectionReset),
    }
}

/// Takes the next connection, and gives up after [`patience`].
pub fn accept(listener: &TcpListener) -> TcpStream {
    listener.set_nonblocking(true).unwrap();
    let (stream, _) = wait_for("a connection", || listener.accept().ok());
    stream.set_read_timeout(Some(patience())).unwrap();
    stream
}

/// Closes with a reset.
pub fn abort(stream: TcpStream) {
    let socket = socket2::Socket::from(stream);
    socket.set_linger(Some(Duration::ZERO)).unwrap();
}

/// Turns the HTTP API on where [`local_api`] looks for it.
pub const CONTROLLER: &str = "external-controller: 127.0.0.1:9090\n";

pub fn local_api(lab: &Lab) -> Api {
    Api::new(&lab.router, ([127, 0, 0, 1], 9090))
}
