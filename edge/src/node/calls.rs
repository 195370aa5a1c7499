//! Function calls on an edge: answered here if they only read, queued on request, or sent to the core.

use std::sync::Arc;

use bytes::Bytes;
use foreshore_edge_replica::CallToQueue;
use foreshore_engine::IdempotencyKey;
use foreshore_model::{
    Call, CallOrigin, CallResult, ErrorKind, Grant, QueuedCall, ReadLevel, RequestId, Result, Write,
};
use foreshore_protocol::{Reply, Request};
use foreshore_runtime::time::timeout_at;
use foreshore_server::{CallLimiter, Node, RequestContext};
use foreshore_state::View;

use super::EdgeNode;
use crate::storage::EdgeSnapshot;

/// The result of running a call on the edge before queueing it.
enum Prepared {
    /// The call has been queued before, and this was its result.
    Repeat(CallResult),
    New(Arc<CallToQueue>),
}

impl EdgeNode {
    pub async fn call(&self, mut call: Call, mut cx: RequestContext) -> Result<Reply> {
        if call.queue && self.may_queue_for(&cx) {
            return self.queue_call(call, &cx).await.map(Reply::Called);
        }
        // Only the core knows whether a named call has been made before.
        let mut is_for_core = std::mem::take(&mut call.queue)
            || cx.context.level == Some(ReadLevel::Latest)
            || matches!(call.request, Some(RequestId::Named(_)));
        let (view, mut speculated) = (self.view(), None);
        if !is_for_core && let Some(current) = view.catalog().plugins.get(&call.plugin) {
            let plugin = self.functions.ready_version(current).await;
            // The core has the new version compiled already.
            is_for_core = plugin.hash != current.hash && self.client.session().is_some();
            if !is_for_core {
                let run = (plugin, &call, self.now());
                speculated = self.functions.run_speculatively(view.clone(), run, &cx).await?;
            }
        }
        drop(view);
        if is_for_core || speculated.is_some() {
            cx.context.level = Some(ReadLevel::Latest);
        }
        // A local failure may be caused by stale data, so it is returned only if the core is
        // unreachable.
        let failure = match speculated.filter(|(_, write)| write.ops.is_empty()) {
            Some((Ok(value), _)) => {
                let position = self.view().position();
                return Ok(Reply::Called(CallResult { position, value, entry: None }));
            }
            Some((Err(failure), _)) => Some(failure),
            None => None,
        };
        let answer = self.forward_after_outbox(Request::Call(call), cx).await;
        answer.map_err(|error| {
            failure.filter(|_| error.kind() == ErrorKind::Unavailable).unwrap_or(error)
        })
    }

    async fn queue_call(&self, call: Call, cx: &RequestContext) -> Result<CallResult> {
        if !self.view().catalog().plugins.contains_key(&call.plugin) {
            let learned = self.refresh_catalog(cx).await;
            learned.map_err(|offline| offline.context("this edge has not heard of the plugin"))?;
        }
        let newest = |view: &View<_>| view.pending.span().map(|entries| *entries.end());
        let view = self.view();
        let seen = newest(&view);
        let mut prepared = self.prepare_call(&call, view, cx).await?;
        // Each queued call must see the effects of all earlier ones. The first run is outside the
        // lock, so that a slow function does not block other callers.
        let lock = timeout_at(cx.deadline, self.queueing_call.lock()).await;
        let _lock = lock.map_err(|_| CallLimiter::missed())?;
        if newest(&self.view()) != seen {
            prepared = self.prepare_call(&call, self.view(), cx).await?;
        }
        match prepared {
            Prepared::Repeat(first) => Ok(first),
            Prepared::New(call) => {
                let enqueue = || self.writer.enqueue_call(cx.caller.clone(), call.clone());
                self.enqueue_when_room(cx, enqueue).await
            }
        }
    }

    async fn prepare_call(
        &self,
        call: &Call,
        view: Arc<View<EdgeSnapshot>>,
        cx: &RequestContext,
    ) -> Result<Prepared> {
        // A repeat must not run again: its own first effects could make it fail.
        if let Some(key) = IdempotencyKey::for_call(&cx.caller.member.name, call)
            && let Some(first) = key.recall(&view.snapshot, self.now())?
        {
            return first.into_result().map(Prepared::Repeat);
        }
        let plugin = self.functions.ready_version(view.catalog().plugin(&call.plugin)?).await;
        let time = self.now().max(view.replica.time.next());
        let origin = CallOrigin::new(time, plugin.hash.clone(), rand::random());
        let (value, write) =
            match self.functions.run_speculatively(view, (plugin, call, time), cx).await? {
                Some((value, write)) => (value?, write),
                None => (Bytes::new(), Write::new()),
            };
        if self.must_validate(&write) {
            // The function's own permissions have been checked.
            let made = (Arc::new(write.clone()), Grant::everything());
            let refusals = Box::pin(self.refusals(made, cx)).await;
            refusals.iter().flatten().next().cloned().map_or(Ok(()), Err)?;
        }
        let queued = QueuedCall { call: call.clone(), origin };
        Ok(Prepared::New(Arc::new(CallToQueue { queued, write, value })))
    }
}
