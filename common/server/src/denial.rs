//! Naming the grant that caused a denial, when a request has passed through edges.

use foreshore_model::Error;

use crate::{Caller, Node};

impl Caller {
    /// A request has only what its author and each edge on its way may all do. If `error` is a
    /// denial for want of an edge's grant, this names that edge. Other errors pass unchanged.
    pub fn explain_denial(&self, error: Error, node: &impl Node) -> Error {
        let Some(access) = error.refused() else { return error };
        let (view, own) = (node.view(), &node.member().name);
        let lacks = |name: &&String| {
            view.catalog().members.get(name).is_some_and(|member| !member.grant.allows(access))
        };
        // An edge sees each grant intersected with its own, so its own is checked first.
        let edge = match Some(own).filter(|own| lacks(own)) {
            Some(own) => own,
            None => match self.chain.iter().find(lacks) {
                Some(hop) if *hop != self.member.name => hop,
                _ => return error,
            },
        };
        match node.relay().filter(|_| edge == own) {
            Some(relay) => Error::denied(format!(
                "edge {edge:?} has only what its own grant and that of {relay} both allow, and \
                 one of them does not allow {access}; `member list` at a core shows them"
            )),
            None if self.chain.is_empty() => error,
            None => Error::denied(format!(
                "the grant of edge {edge:?}, which the request came through, does not allow \
                 {access}; a request needs that grant as well as its author's"
            )),
        }
    }
}
