//! Runs of writes, and of calls.
//!
//! A *run* is the writes, or the calls, that a stream has delivered one behind another. They have one
//! sender and have all arrived, so they can share whatever does not depend on their content: finding
//! the caller, a deadline, a place in the sequencer's queue and a wake-up. Each is still a commit of its
//! own, and succeeds or fails alone. A call that would keep the others waiting leaves its run.

use foreshore_model::{Call, Op, Result, Write};
use foreshore_protocol::{Access, Context, Reply};
use foreshore_state::Catalog;
use tokio::time::Instant;

use crate::{Attempt, Identity, Lane, Node, RequestContext, Service};

/// The most writes in a run. Its replies leave together, so a longer one would keep its client waiting.
pub const RUN_WRITES: usize = 32;
/// The same for calls, which take longer.
pub(crate) const RUN_CALLS: usize = 16;
/// A heavier write to a namespace with a schema is likely to be checked away from the sequencer.
const QUICKLY_CHECKED_BYTES: usize = 4 << 10;

impl Attempt {
    /// Whether the write may have to wait to be validated, which the rest of a run must not.
    pub(crate) fn is_slow_to_validate(write: &Write, catalog: &Catalog) -> bool {
        let is_heavy = write.weight() > QUICKLY_CHECKED_BYTES;
        let is_slow = |op: &Op| {
            let ns = catalog.find_namespace(op.ns());
            ns.is_some_and(|ns| ns.rules.validator.is_some() || is_heavy && ns.is_validated())
        };
        write.ops.iter().any(is_slow)
    }

    /// Whether the write can be in a run. The others each have a caller or a lane of their own.
    pub fn joins_a_run(write: &Write, context: &Context) -> bool {
        context.via.is_empty() && !write.buffered && write.priority.is_foreground()
    }
}

impl<N: Node> Service<N> {
    /// See [`Node::takes_runs`].
    pub fn takes_runs(&self) -> bool {
        self.node.takes_runs()
    }

    /// Answers each write of a run, in order.
    pub async fn write_all(
        &self,
        identity: &Identity,
        run: Vec<Attempt>,
        deadline: Instant,
        lane: Lane,
    ) -> Vec<Result<Reply>> {
        let node = &self.node;
        let caller = match identity.caller(node.member(), node.view().catalog(), &[]) {
            Ok(caller) => caller,
            // `vec!` would link the code that clones every kind of reply.
            Err(error) => return run.iter().map(|_| Err(error.clone())).collect(),
        };
        let cx = RequestContext { caller, context: Context::default(), deadline, lane };
        let replies = node.write_all(run, cx).await.into_iter();
        replies.map(|reply| self.attribute_denials(reply, identity, &[])).collect()
    }

    /// See [`Node::call_all`]. If the caller may not make one of the calls, it answers none.
    pub(crate) async fn call_all(
        &self,
        identity: &Identity,
        run: &[(Call, Context)],
        deadline: Instant,
        lane: Lane,
    ) -> Vec<Option<Result<Reply>>> {
        let node = &self.node;
        let caller = identity.caller(node.member(), node.view().catalog(), &[]).ok();
        let Some(caller) = caller.filter(|caller| {
            run.iter().all(|(call, _)| caller.authorise(Access::CallerOf(call), identity).is_ok())
        }) else {
            return vec![None; run.len()];
        };
        let cx = RequestContext { caller, context: Context::default(), deadline, lane };
        let replies = node.call_all(run, cx).await.into_iter();
        replies.map(|reply| Some(self.attribute_denials(reply?, identity, &[]))).collect()
    }
}
