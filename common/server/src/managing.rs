//! Keeping the power over members, issuers and namespaces from the tokens that edges are sent.
//!
//! Whoever runs an edge can read each bearer token that it receives, and send it to a core. So that power
//! comes only with a token that *manages*. No edge is given its member's entry, so none accepts it, and
//! nobody has a reason to send it to one.

use foreshore_model::admin::Admin;
use foreshore_model::{Error, Result};
use foreshore_protocol::Request;

use crate::{Identity, Node, Service};

impl<N: Node> Service<N> {
    pub(crate) fn check_token_may_send(
        &self,
        identity: &Identity,
        request: &Request,
    ) -> Result<()> {
        if !is_management(request) {
            return Ok(());
        }
        let member = self.member(identity)?;
        // Anyone else is left to the check of the role.
        if member.is_bearer() && member.role.administers() && !member.manages {
            return Err(Error::denied(format!(
                "the token of {:?} administers only indexes and sinks, since edges accept it too; \
                 this takes one from `token NAME --role admin --manage`, at a core",
                member.name
            )));
        }
        Ok(())
    }
}

fn is_management(request: &Request) -> bool {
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
