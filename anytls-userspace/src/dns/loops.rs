//! Finds out whether a server forwards queries back to us.
//!
//! The query itself proves nothing: forwarders drop EDNS options, and hold back a question that
//! they are already asking. So a server that is slow to answer is asked for a name that only we
//! can have made up, below the slow one so that it takes the same way.

use std::collections::HashMap;

use domain::base::iana::Rtype;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::message::Question;

pub struct LoopChecks {
    /// Tells our probes from another gateway's.
    prefix: String,
    open: Mutex<HashMap<u64, oneshot::Sender<()>>>,
}

pub struct LoopCheck<'a> {
    pub question: Question,
    pub returned: oneshot::Receiver<()>,
    probes: &'a LoopChecks,
    id: u64,
}

impl Default for LoopChecks {
    fn default() -> Self {
        Self {
            prefix: format!("loop-{:08x}-", fastrand::u32(..)),
            open: Mutex::default(),
        }
    }
}

impl LoopChecks {
    pub fn open(&self, below: &str) -> Option<LoopCheck<'_>> {
        let id = fastrand::u64(..);
        let question = Question::new(&format!("{}{id:x}.{below}", self.prefix), Rtype::A)?;
        let (sender, returned) = oneshot::channel();
        self.open.lock().insert(id, sender);
        Some(LoopCheck {
            question,
            returned,
            probes: self,
            id,
        })
    }

    /// Whether `name` is a probe of ours, which has then come back.
    pub fn catch(&self, name: &str) -> bool {
        let Some(rest) = name.strip_prefix(&self.prefix) else {
            return false;
        };
        let id = rest.split('.').next().unwrap_or_default();
        if let Ok(id) = u64::from_str_radix(id, 16)
            && let Some(sender) = self.open.lock().remove(&id)
        {
            let _ = sender.send(());
        }
        true
    }
}

impl Drop for LoopCheck<'_> {
    fn drop(&mut self) {
        self.probes.open.lock().remove(&self.id);
    }
}
