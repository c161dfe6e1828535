//! `explain`, with what only the running daemon knows.

use std::sync::Arc;

use tokio::time::timeout;

use super::View;
use crate::config::Network;
use crate::route::{ExplainRequest, Explanation};

impl View {
    pub(super) async fn explain(
        self: &Arc<Self>,
        mut question: ExplainRequest,
    ) -> Result<Explanation, String> {
        let first = question.clone();
        let explanation = self.aside(|it| it.explain_as_asked(first)).await?;
        let Some(name) = question.name.as_ref().filter(|_| explanation.needs_address) else {
            return Ok(explanation);
        };
        let Ok(Ok(addresses)) =
            timeout(ExplainRequest::RESOLVE_LIMIT, self.dns.addresses(name)).await
        else {
            return Ok(explanation);
        };
        question.choose_address(addresses);
        self.aside(|it| it.explain_as_asked(question)).await
    }

    fn explain_as_asked(&self, mut question: ExplainRequest) -> Explanation {
        let datapath = self.datapath.as_deref();
        if let Some(datapath) = datapath {
            let device = question.from.and_then(|from| datapath.client(from));
            let first = || Some(datapath.interfaces().into_iter().next()?.name);
            question.mac = question.mac.or(device.as_ref().and_then(|it| it.mac));
            question.interface = (question.interface)
                .or(device.map(|device| device.interface.to_string()))
                .or_else(first);
        }
        let may_be_node = question.network == Network::Tcp && question.name.is_none();
        let is_local =
            |to| datapath.is_some_and(|datapath| datapath.is_always_direct(to, may_be_node));
        let mut explanation = self.router.explain(&question, is_local);

        let groups = self.exits.overview().groups;
        let member = |name: &str| groups.iter().find(|it| it.name == name)?.now.clone();
        while let Some(member) = member(&explanation.exit) {
            explanation.exit = member;
        }
        explanation
    }
}
