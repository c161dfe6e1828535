//! The members that the user has selected, which survive restarts.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::config::reader;
use crate::file;

const VERSION: u32 = 1;

#[derive(Default)]
pub struct Selections {
    by_group: Mutex<BTreeMap<String, String>>,
    /// Held while saving.
    file: Mutex<Option<StateFile>>,
}

struct StateFile {
    path: PathBuf,
    /// `None` if it is damaged or from a later version.
    holds: Option<State>,
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
struct State {
    version: u32,
    selections: BTreeMap<String, String>,
}

impl Selections {
    /// Reads the file, and saves to it from now on.
    pub fn restore(&self, path: PathBuf) {
        let read = || {
            let bytes =
                reader::read_file(&path, reader::MAX_BYTES).map_err(|error| error.to_string())?;
            let state: serde_json::Value =
                serde_json::from_slice(&bytes).map_err(|_| "it is damaged")?;
            if state["version"] != VERSION {
                return Err(format!("it is not of version {VERSION}"));
            }
            State::deserialize(state).map_err(|_| "it is damaged".to_owned())
        };
        let holds = if path.exists() {
            read()
        } else {
            Ok(State::default())
        };
        match &holds {
            Ok(state) => self.by_group.lock().clone_from(&state.selections),
            Err(cause) => warn!(
                "groups start without the selections in {}: {cause}",
                path.display()
            ),
        }
        *self.file.lock() = Some(StateFile {
            path,
            holds: holds.ok(),
        });
    }

    pub fn get(&self, group: &str) -> Option<String> {
        self.by_group.lock().get(group).cloned()
    }

    pub fn set(&self, group: &str, member: Option<&str>) {
        match member {
            Some(member) => self.by_group.lock().insert(group.into(), member.into()),
            None => self.by_group.lock().remove(group),
        };
    }

    /// Blocks. Writes nothing if nothing has changed.
    pub fn save(&self) -> io::Result<()> {
        let Some(StateFile { path, holds }) = &mut *self.file.lock() else {
            return Ok(());
        };
        let state = State {
            version: VERSION,
            selections: self.by_group.lock().clone(),
        };
        if holds.as_ref() == Some(&state) {
            return Ok(());
        }
        if holds.is_none() && path.exists() {
            std::fs::rename(&*path, path.with_added_extension("unreadable"))?;
        }
        file::replace(path, &serde_json::to_vec_pretty(&state)?)?;
        *holds = Some(state);
        Ok(())
    }
}
