//! Finds out whether a server forwards queries back to us.
//!
//! Seeing the same question arrive proves nothing, since a client may be asking it too, and
//! forwarders drop any EDNS option that would mark it as ours. So a server that is slow to answer
//! is asked for a random name below the slow one, which it forwards in the same way. If that name
//! reaches us, there is a loop.

use std::collections::HashMap;

use domain::base::iana::Rtype;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::message::Question;

pub struct LoopChecks {
    /// Tells our checks from another gateway's.
    prefix: String,
    open: Mutex<HashMap<u64, oneshot::Sender<()>>>,
}

pub struct LoopCheck<'a> {
    pub question: Question,
    pub returned: oneshot::Receiver<()>,
    checks: &'a LoopChecks,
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
            checks: self,
            id,
        })
    }

    /// Whether `name` is a check of ours, which has then come back.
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
        self.checks.open.lock().remove(&self.id);
    }
}
