//! Function calls on an edge: answered here if they only read, queued on request, or sent to the core.

use std::sync::Arc;

use bytes::Bytes;
use foreshore_engine::Once;
use foreshore_model::{
    Call, CallResult, Error, ErrorKind, Made, QueuedCall, ReadLevel, RequestId, Result, Write,
};
use foreshore_serve::{Ask, Node};
use foreshore_wire::{Reply, Request};
use tokio::time::timeout_at;

use crate::node::EdgeNode;

impl EdgeNode {
    pub async fn call(self: &Arc<Self>, mut call: Call, mut ask: Ask) -> Result<Reply> {
        if call.queue && self.may_queue_for(&ask) {
            return self.queue_call(call, &ask).await.map(Reply::Called);
        }
        // Only the core knows whether a named call has been made before.
        let is_for_core = std::mem::take(&mut call.queue)
            || ask.context.level == Some(ReadLevel::Latest)
            || matches!(call.request, Some(RequestId::Named(_)));
        let rehearsed = match is_for_core {
            true => None,
            false => self.rehearse(&ask.caller.member, &call, self.now()).await,
        };
        if is_for_core || rehearsed.is_some() {
            ask.context.level = Some(ReadLevel::Latest);
        }
        // A failure here may only be down to stale data, so it stands if the core cannot be asked.
        let failure = match rehearsed.filter(|(_, write)| write.ops.is_empty()) {
            Some((Ok(value), _)) => {
                let position = self.view().position();
                return Ok(Reply::Called(CallResult { position, value, entry: None }));
            }
            Some((Err(failure), _)) => Some(failure),
            None => None,
        };
        let answer = self.forward_in_turn(Request::Call(call), ask).await;
        answer.map_err(|error| {
            failure.filter(|_| error.kind() == ErrorKind::Unavailable).unwrap_or(error)
        })
    }

    async fn queue_call(self: &Arc<Self>, call: Call, ask: &Ask) -> Result<CallResult> {
        if !self.view().catalog().plugins.contains_key(&call.plugin) {
            let learned = self.learn_news(ask).await;
            learned.map_err(|offline| offline.context("this edge has not heard of the plugin"))?;
        }
        // One at a time, so that each sees the tentative effects of all before it.
        let _turn = timeout_at(ask.deadline, self.queueing_call.lock()).await.map_err(|_| {
            Error::unavailable("the call did not get its turn in time; nothing was queued")
        })?;
        let (view, caller) = (self.view(), &ask.caller.member);
        // A repeat must not run again: its own first effects could make it fail.
        if let Some(once) = Once::for_call(&caller.name, &call)
            && let Some(first) = once.recall(&view.snapshot, self.now())?
        {
            return first.into_result();
        }
        let made = Made {
            at: self.now().max(view.replica.time.next()),
            hash: view.catalog().plugin(&call.plugin)?.hash.clone(),
            nonce: rand::random(),
        };
        drop(view);
        let (value, write) = match self.rehearse(caller, &call, made.at).await {
            Some((value, write)) => (value?, write),
            None => (Bytes::new(), Write::new()),
        };
        let queued = Arc::new((QueuedCall { call, made }, write, value));
        self.once_there_is_room(ask, || {
            self.writer.enqueue_call(ask.caller.clone(), queued.clone())
        })
        .await
    }

    #[cfg(not(feature = "plugins"))]
    async fn rehearse(
        &self,
        _: &foreshore_model::catalog::Member,
        _: &Call,
        _: foreshore_model::Timestamp,
    ) -> Option<(Result<Bytes>, Write)> {
        None
    }
}
