//! The HTTP API: `/metrics`, the Clash API and a dashboard's files. Nothing runs while it is off.

mod call;
mod clash;
mod feed;
mod guard;
mod metrics;
mod reply;
mod routes;
mod ui;

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use socket2::{SockRef, TcpKeepalive, Type};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::View;
use crate::config::{self, Config};
use crate::inbound::{Admission, Permit};
use crate::net::listen::{Absent, bind, until_open};
use guard::Guard;

/// One address gets three quarters of them. A dashboard's tab takes about ten.
const MAX_CLIENTS: usize = 64;
const MAX_HEAD: usize = 16 * 1024;
/// For a client to send a request, or to take some of an answer.
const CLIENT_LIMIT: Duration = Duration::from_secs(10);
/// For requests in progress when the settings change, such as the reload that changed them.
const GRACE: Duration = Duration::from_secs(1);

/// Follows the config: starts, changes and stops the server.
pub struct Controller {
    view: Arc<View>,
    running: tokio::sync::Mutex<Option<(Arc<Api>, JoinHandle<()>)>>,
}

/// The server under one set of settings.
struct Api {
    view: Arc<View>,
    settings: config::Controller,
    guard: Guard,
    /// Where `mixed-port` listens, which dashboards show.
    mixed: Mutex<Option<SocketAddr>>,
    /// Cancelled when the settings change, since its clients may no longer be welcome.
    retired: CancellationToken,
}

impl Controller {
    pub fn new(view: Arc<View>) -> Self {
        let running = tokio::sync::Mutex::default();
        Self { view, running }
    }

    /// Returns a warning if the address is not free. The LAN must not wait for that, so it is
    /// tried again in the background.
    pub async fn apply(&self, config: &Config) -> Option<String> {
        let mixed = config.mixed.listen.first().copied();
        if let Some((api, _)) = &*self.running.lock().await
            && Some(&api.settings) == config.controller.as_ref()
        {
            *api.mixed.lock() = mixed;
            return None;
        }
        self.stop().await;
        let settings = config.controller.clone()?;
        let (address, listener) = (settings.address, listen(settings.address));
        let warning = listener.as_ref().err().map(|error| {
            format!("external-controller cannot listen on {address} yet, and keeps trying: {error}")
        });
        let api = Arc::new(Api {
            view: self.view.clone(),
            guard: Guard::new(&settings),
            settings,
            mixed: Mutex::new(mixed),
            retired: CancellationToken::new(),
        });
        let task = tokio::spawn(api.clone().serve(listener.ok()));
        *self.running.lock().await = Some((api, task));
        warning
    }

    /// On return, the port is free.
    pub async fn stop(&self) {
        if let Some((api, task)) = self.running.lock().await.take() {
            api.retired.cancel();
            task.abort();
            let _ = task.await;
        }
    }
}

impl Api {
    async fn serve(self: Arc<Self>, bound: Option<TcpListener>) {
        let listener = until_open(bound, || listen(self.settings.address)).await;
        info!("the HTTP API listens on {}", self.settings.address);
        let admission = Admission::new(MAX_CLIENTS);
        loop {
            let Ok((stream, from)) = listener.accept().await else {
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            if let Some(permit) = admission.admit(from.ip()) {
                tokio::spawn(self.clone().attend(stream, Arc::new(permit)));
            } else {
                warn!(
                    "the HTTP API refuses {}: too many connections are open",
                    from.ip()
                );
                let _ = stream.set_zero_linger();
            }
        }
    }

    /// A WebSocket outlives this, and takes `permit` along.
    async fn attend(self: Arc<Self>, stream: TcpStream, permit: Arc<Permit>) {
        if limit_stalls(&stream).is_err() {
            return;
        }
        let service = service_fn(|request| async {
            Ok::<_, Infallible>(self.answer(request, permit.clone()).await)
        });
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(CLIENT_LIMIT)
            .max_buf_size(MAX_HEAD)
            .serve_connection(TokioIo::new(stream), service)
            .with_upgrades();
        tokio::pin!(connection);
        if self
            .retired
            .run_until_cancelled(&mut connection)
            .await
            .is_none()
        {
            connection.as_mut().graceful_shutdown();
            let _ = timeout(GRACE, connection).await;
        }
    }
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = bind(address, Type::STREAM, Absent::Bind)?;
    socket.listen(128)?;
    TcpListener::from_std(socket.into())
}

/// Has the kernel end a connection whose client is gone or has stopped reading.
fn limit_stalls(stream: &TcpStream) -> io::Result<()> {
    let socket = SockRef::from(stream);
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_notsent_lowat(crate::net::socket::UNSENT_LIMIT)?;
    socket.set_tcp_user_timeout(Some(CLIENT_LIMIT))?;
    let probes = TcpKeepalive::new().with_time(CLIENT_LIMIT * 3);
    socket.set_tcp_keepalive(&probes.with_interval(CLIENT_LIMIT))
}
