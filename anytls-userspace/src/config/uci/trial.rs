//! Tries the port and the folder that a draft names. The daemon runs on without either, so such a
//! mistake would otherwise show only in the log.

use std::fs;
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::process;

use super::options::place;
use super::router::DEFAULT_PORT;
use super::settings::{Settings, Uci};
use crate::config::reader::{Error, Warnings};

impl Uci {
    /// Only what differs from the saved settings: the port may be our own, and a disk that is
    /// unplugged must not stand in the way of other changes.
    pub fn try_draft(&self) -> Result<(), Error> {
        let draft = self.read_settings()?;
        let Some(main) = draft.main() else {
            return Ok(());
        };
        let saved = Self {
            draft_settings: None,
            ..self.clone()
        };
        let before = saved.read_settings().ok();
        let is_ours = |port: &u16| {
            let config = saved.load(&mut Warnings::default()).ok();
            let controller = config.and_then(|it| it.controller);
            before.as_ref().and_then(dashboard_port) == Some(*port)
                || controller.is_some_and(|it| it.address.port() == *port)
        };
        let mut errors = Vec::new();
        if let Some(port) = dashboard_port(&draft).filter(|port| !is_ours(port))
            && TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).is_err()
        {
            let error = Error::new(format!("port {port} is in use")).fix("choose another");
            errors.push(error.at(None, place(main, "dashboard_port")));
        }
        let is_new = |folder: &&Path| before.as_ref().and_then(state_dir) != Some(folder);
        if let Some(Err(cause)) = state_dir(&draft).filter(is_new).map(try_writing) {
            let error = Error::new(format!("nothing can be stored there: {cause}"));
            errors.push(error.at(None, place(main, "state_dir")));
        }
        Error::join(errors).map_or(Ok(()), Err)
    }
}

fn dashboard_port(settings: &Settings) -> Option<u16> {
    let main = (settings.main()).filter(|main| main.flag("dashboard") == Some(true))?;
    (main.get("dashboard_port")).map_or(Some(DEFAULT_PORT), |port| port.trim().parse().ok())
}

fn state_dir(settings: &Settings) -> Option<&Path> {
    Some(Path::new(settings.main()?.get("state_dir")?.trim()))
}

/// In the nearest folder that exists, so that a check leaves nothing behind.
fn try_writing(folder: &Path) -> io::Result<()> {
    let nearest = folder.ancestors().find(|it| it.exists()).unwrap_or(folder);
    let trial = nearest.join(format!(".anytls-gateway-{}", process::id()));
    fs::create_dir(&trial)?;
    fs::remove_dir(trial)
}
