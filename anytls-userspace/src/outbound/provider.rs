//! A provider's current list, and how it is read from disk.

use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;

use super::Quota;
use crate::config::{Download, NodeList, NodeSource, ProxyProvider, reader};
use crate::file::Stamp;

pub struct Provider {
    pub config: ProxyProvider,
    pub state: Mutex<State>,
}

#[derive(Clone, Default)]
pub struct State {
    pub list: Arc<NodeList>,
    /// Whether the file holds `list`.
    pub on_disk: bool,
    pub updated: Option<SystemTime>,
    pub quota: Option<Quota>,
    pub error: Option<String>,
    /// Why `list` is only in memory.
    pub save_error: Option<String>,
    /// Of the file when it was last read.
    pub stamp: Option<Stamp>,
}

impl Provider {
    pub(super) fn load(config: ProxyProvider) -> Self {
        let mut state = State::default();
        match &config.source {
            NodeSource::Inline(list) => state.list = Arc::new(list.clone()),
            NodeSource::Http(subscription) if !subscription.path.exists() => {}
            NodeSource::Http(Download { path, .. }) | NodeSource::File { path, .. } => {
                state.stamp = Stamp::of(path);
                match read(&config, path) {
                    Ok(list) => {
                        (state.list, state.on_disk) = (Arc::new(list), true);
                        state.updated = state.stamp.map(|stamp| stamp.modified);
                    }
                    Err(error) => state.error = Some(error),
                }
            }
        }
        Self {
            config,
            state: Mutex::new(state),
        }
    }

    pub fn list(&self) -> Arc<NodeList> {
        self.state.lock().list.clone()
    }

    /// Whether it has no list yet, but can expect one.
    pub fn is_awaited(&self) -> bool {
        matches!(self.config.source, NodeSource::Http(_)) && self.list().nodes.is_empty()
    }

    /// What serves after a reload that has read `self`, when `old` had its name before.
    pub fn succeed(self: Arc<Self>, old: &Arc<Self>) -> Arc<Self> {
        let is_download = matches!(self.config.source, NodeSource::Http(_));
        if is_download && self.config == old.config {
            return old.clone();
        }
        if let (NodeSource::Http(new), NodeSource::Http(old)) =
            (&self.config.source, &old.config.source)
        {
            // A copy that came from another URL must not pass for this one's.
            self.state.lock().on_disk &= new.url == old.url;
        }
        // Nodes that may still work are better than none, unless the user has since filtered them.
        let is_inline = matches!(self.config.source, NodeSource::Inline(_));
        if !is_inline
            && self.list().nodes.is_empty()
            && self.config.preparation == old.config.preparation
        {
            self.state.lock().list = old.list();
        }
        self
    }
}

pub fn read(config: &ProxyProvider, path: &Path) -> Result<NodeList, String> {
    let list = reader::read_file(path, reader::MAX_BYTES)
        .and_then(|bytes| config.preparation.parse(&bytes));
    list.map_err(|error| error.in_file(path).to_string())
}
