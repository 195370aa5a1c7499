//! Holding an administrator's token of format 1 to what it was made for.
//!
//! Such a token could change only indexes and sinks, and may have been sent to edges on that basis. Whoever
//! runs one of those must not gain control of members and namespaces by the cores' upgrade.

use foreshore_model::Result;
use foreshore_model::admin::Admin;
use foreshore_protocol::Request;

use crate::{Identity, Node, Service};

impl<N: Node> Service<N> {
    pub(crate) fn check_token_may_send(
        &self,
        identity: &Identity,
        request: &Request,
    ) -> Result<()> {
        match identity {
            Identity::Peer(peer) if takes_a_newer_token(request) => {
                let view = self.node.view();
                let member = view.catalog().members.get(&peer.name);
                member.map_or(Ok(()), |member| member.check_token_is_full(&peer.key))
            }
            _ => Ok(()),
        }
    }
}

fn takes_a_newer_token(request: &Request) -> bool {
    match request {
        Request::Invite(_) => true,
        Request::Admin { change, .. } => !matches!(
            **change,
            Admin::CreateVectorIndex { .. }
                | Admin::CreateFieldIndex { .. }
                | Admin::CreateTextIndex { .. }
                | Admin::DropIndex { .. }
                | Admin::CreateSink { .. }
                | Admin::ReplaySink { .. }
                | Admin::DiscardDeadLetters { .. }
                | Admin::DropSink { .. }
        ),
        _ => false,
    }
}
