//! `explain`, with what only the running daemon knows.

use super::Gateway;
use crate::route::{Explanation, Question};

impl Gateway {
    pub(super) fn explain(&self, mut question: Question) -> Explanation {
        let datapath = self.datapath.as_deref();
        if let Some(datapath) = datapath {
            let device = question.from.and_then(|from| datapath.client(from));
            let first = || Some(datapath.interfaces().into_iter().next()?.name);
            question.mac = question.mac.or(device.as_ref().and_then(|it| it.mac));
            question.interface = (question.interface)
                .or(device.map(|device| device.interface.to_string()))
                .or_else(first);
        }
        let is_local = |to| datapath.is_some_and(|datapath| datapath.is_always_direct(to));
        self.routing.explain(&question, is_local)
    }
}
