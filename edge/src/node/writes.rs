//! Writes on an edge: timestamp writes and queued patches go to the outbox, and the rest to the core.

use std::sync::Arc;

use foreshore_engine::is_queueable;
use foreshore_model::{
    Decided, Error, ErrorKind, Grant, Op, Outcome, Position, Result, Scope, Write,
};
use foreshore_protocol::{Reply, Request};
use foreshore_runtime::time::{Instant, timeout_at};
use foreshore_server::{Node, RequestContext, forward, wait_for, wait_for_position};
use foreshore_state::{View, keys};

use super::{EdgeNode, OFFLINE_TIMEOUT};
use crate::storage::EdgeSnapshot;

impl EdgeNode {
    /// Whether the outbox may be used. An ephemeral edge may disappear with its outbox, and an
    /// ephemeral author's membership may lapse before delivery, as another user's token may expire.
    pub fn may_queue_for(&self, cx: &RequestContext) -> bool {
        !self.member().is_ephemeral()
            && !cx.caller.member.is_ephemeral()
            && !cx.caller.is_remote_user()
    }

    pub async fn queue_or_forward(&self, write: Write, cx: RequestContext) -> Result<Reply> {
        write.validate()?;
        let is_unknown = |op: &Op| self.view().catalog().find_namespace(op.ns()).is_none();
        if write.ops.iter().any(is_unknown)
            && let Err(offline) = self.refresh_catalog(&cx).await
        {
            // Offline, the grant is the only thing that the edge can be sure of.
            let grant = &cx.caller.member.grant;
            write.ops.iter().try_for_each(|op| grant.check_writes_some(op.ns(), op.id()))?;
            return Err(offline.context("this edge has not heard of the namespace"));
        }
        let queues = write.stamps.is_empty()
            && self.may_queue_for(&cx)
            && is_queueable(self.view().catalog(), &write)
            && !self.could_hide_anothers(&write, &cx.caller.member.grant);
        if !queues {
            // `wait` stops a relay on the way from answering out of its own outbox.
            return self.forward_after_outbox(Request::Write(write.wait()), cx).await;
        }
        if write.has_patches() {
            // It would hold up the outbox until that node is upgraded.
            self.client.session().map_or(Ok(()), |upstream| upstream.check_takes_patches())?;
        }
        let write = Arc::new(write);
        let mut refusals = Arc::default();
        if self.must_validate(&write) {
            let made = (write.clone(), cx.caller.member.grant.clone());
            refusals = Box::pin(self.refusals(made, &cx)).await;
        }
        let enqueue = || {
            self.writer.enqueue_validated(cx.caller.clone(), write.clone(), Arc::clone(&refusals))
        };
        let queued = self.enqueue_when_room(&cx, enqueue).await?;
        let Some(entry) = queued.entry.filter(|_| write.wait) else {
            return Ok(Reply::Receipt(queued));
        };
        let Decided::Write(mut decided) = self.decision(entry, &cx).await? else {
            return Err(Error::internal("a write was decided as a call"));
        };
        // The core never saw the operations that the edge itself rejected.
        let mut by_core = decided.outcomes.into_iter();
        let merge =
            |outcome| if let Outcome::Queued(_) = outcome { by_core.next() } else { Some(outcome) };
        decided.outcomes = queued.outcomes.into_iter().filter_map(merge).collect();
        Ok(Reply::Receipt(decided))
    }

    /// While a range delete is pending, it hides every item in its range. Under a row filter that is
    /// right only if the edge holds none that are hidden from the author.
    fn could_hide_anothers(&self, write: &Write, grant: &Grant) -> bool {
        let is_filtered = |op: &&Op| {
            matches!(op, Op::DeleteRange(_))
                && grant.write_where.reaches(op.ns(), op.id())
                && !grant.write.covers(op.ns(), op.id())
        };
        write.ops.iter().filter(is_filtered).any(|op| {
            let view = self.view();
            let own = view.catalog().members.get(&self.member().name).unwrap_or(self.member());
            let held = own.grant.readable().within(&Scope::around(op.ns(), op.id()));
            !grant.readable().contains(&held)
        })
    }

    /// Catches up with the core, for a name that may have been created a moment ago.
    pub async fn refresh_catalog(&self, cx: &RequestContext) -> Result<()> {
        let head = self.head(None, cx.deadline).await?;
        self.catch_up(head, cx).await;
        Ok(())
    }

    /// Repeats `enqueue`, which returns None if the outbox is full, for as long as the outbox
    /// drains.
    pub async fn enqueue_when_room<T, F: Future<Output = Result<Option<T>>>>(
        &self,
        cx: &RequestContext,
        enqueue: impl Fn() -> F,
    ) -> Result<T> {
        let oldest = |view: &View<_>| view.pending.span().map(|entries| *entries.start());
        loop {
            let before = oldest(&self.view());
            if let Some(answer) = enqueue().await? {
                return Ok(answer);
            }
            let status = self.status();
            if !status.connected
                || status.pending == 0 && before.is_none()
                || wait_for(self, cx.deadline, |view| oldest(view) != before).await.is_none()
            {
                return Err(Error::unavailable(format!(
                    "the outbox is full ({} pending, {} rejected); reconnect, discard rejected \
                     entries, or raise outbox-limit",
                    status.pending, status.rejected
                )));
            }
        }
    }

    pub async fn decision(&self, entry: u64, cx: &RequestContext) -> Result<Decided> {
        timeout_at(cx.deadline, self.writer.decision(entry)).await.unwrap_or_else(|_| {
            Err(Error::outcome_unknown(format!(
                "it is safe in the outbox as entry {entry}, and the core has yet to decide it"
            )))
        })
    }

    /// Sends a write or a call to the core, after whatever in the outbox it could depend on. Holds
    /// the answer until the edge shows the effects, so that its next reader sees them.
    pub async fn forward_after_outbox(
        &self,
        request: Request,
        mut cx: RequestContext,
    ) -> Result<Reply> {
        let why = match request.has_patches() {
            true => "this needs the core, unless the patch is queued",
            false => "this needs the core",
        };
        let needs_core = |error: Error| match error.kind() {
            ErrorKind::Unavailable => error.context(why),
            _ => error,
        };
        let last = last_entry_before(&request, &self.view());
        if let Some(last) = last {
            self.upstream(cx.deadline).await.map_err(needs_core)?;
            let view = self.wait_for_outbox(last, cx.deadline).await.ok_or_else(|| {
                needs_core(Error::unavailable("what was queued before it has yet to get there"))
            })?;
            cx.context.seen =
                cx.context.seen.into_iter().chain([view.position()]).max_by_key(|at| at.seq);
        }
        let reply = forward(self, request, &cx).await.map_err(needs_core)?;
        match &reply {
            Reply::Receipt(receipt) => self.catch_up(receipt.position, &cx).await,
            Reply::Called(result) => self.catch_up(result.position, &cx).await,
            _ => {}
        }
        Ok(reply)
    }

    /// The first view in which all entries up to `last` have been decided.
    pub async fn wait_for_outbox(
        &self,
        last: u64,
        deadline: Instant,
    ) -> Option<Arc<View<EdgeSnapshot>>> {
        wait_for(self, deadline, |view| view.pending.span().is_none_or(|left| *left.start() > last))
            .await
    }

    async fn catch_up(&self, position: Position, cx: &RequestContext) {
        let deadline = Instant::now() + OFFLINE_TIMEOUT.min(cx.time_left() / 2);
        wait_for_position(self, deadline, position).await;
    }
}

/// The outbox entry that must be decided before `request` is forwarded. A function may read
/// anything, whereas a write depends only on pending writes to its own records.
fn last_entry_before(request: &Request, view: &View<EdgeSnapshot>) -> Option<u64> {
    let last = *view.pending.span()?.end();
    let Request::Write(write) = request else { return Some(last) };
    let is_pending = |op: &Op| {
        let ns = view.catalog().find_namespace(op.ns());
        ns.is_some_and(|ns| view.pending.touches(keys::items(ns, op.id(), &[], None)))
    };
    write.ops.iter().any(is_pending).then_some(last)
}
