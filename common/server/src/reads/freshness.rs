//! Choosing where a read is answered: from one of this node's views, or upstream.

use std::sync::Arc;
use std::time::Duration;

use foreshore_model::{Error, Get, Grant, Position, Query, ReadLevel, Result, Scope, Timestamp};
use foreshore_protocol::Context;

use foreshore_runtime::time::Instant;
use foreshore_state::{Snapshot, Table, View, keys};

use crate::{Need, Node, RequestContext, wait_for};

/// How long an edge waits for its feed to bring a position, before it asks its upstream instead.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(1);

/// What is known of every view that a node takes from now on.
pub(crate) struct Freshness<'a, N> {
    node: &'a N,
    is_always_current: bool,
    is_recovering: bool,
    as_of: Option<Timestamp>,
}

impl<'a, N: Node> Freshness<'a, N> {
    pub fn of(node: &'a N) -> Self {
        Self::new(node, true)
    }

    /// As [`Freshness::of`], for one read. It spares most reads the lock on the node's status.
    pub fn for_read(node: &'a N, context: &Context) -> Self {
        let level = context.level.unwrap_or(N::DEFAULT_READ_LEVEL);
        Self::new(node, matches!(level, ReadLevel::MaxStale(_)))
    }

    fn new(node: &'a N, needs_age: bool) -> Self {
        let is_always_current = node.is_always_current();
        let as_of = (needs_age && !is_always_current).then(|| node.fresh_as_of()).flatten();
        Self { node, is_always_current, is_recovering: node.is_recovering(), as_of }
    }

    /// Whether that is as fresh as `context` asks. If not, the core has to be asked for its newest position.
    pub fn meets(&self, context: &Context, now: impl FnOnce() -> Timestamp) -> bool {
        match context.level.unwrap_or(N::DEFAULT_READ_LEVEL) {
            ReadLevel::Local | ReadLevel::AtLeast(_) => !self.is_recovering,
            ReadLevel::MaxStale(age) => {
                self.node.note_need(Need::MaxStale(age));
                self.is_always_current || self.as_of >= Some(now() - age)
            }
            ReadLevel::Latest => self.is_always_current,
        }
    }
}

/// The positions that a read must not be behind.
pub(crate) fn required(context: &Context) -> impl Iterator<Item = Position> {
    let asked =
        if let Some(ReadLevel::AtLeast(position)) = context.level { Some(position) } else { None };
    context.seen.into_iter().chain(asked)
}

/// Whether `view` can say if the namespace exists.
pub(crate) fn knows_namespace<N: Node>(node: &N, view: &View<N::Snapshot>, ns: &str) -> bool {
    node.has_whole_catalog(view) || view.catalog().find_namespace(ns).is_some()
}

/// The data that a read needs. Each scope contains all that it reads.
#[derive(Clone, Copy)]
pub(crate) enum Subject<'a> {
    Item(&'a Get),
    /// The chunks of a record's large values.
    Chunks(&'a Scope),
    /// What a query that has been confined could return.
    Matches(&'a Scope, &'a Query),
    /// All of the scope that the caller may read.
    Readable(&'a Scope),
}

impl<'a> Subject<'a> {
    fn ns(self) -> &'a str {
        match self {
            Self::Item(get) => &get.ns,
            Self::Chunks(scope) | Self::Matches(scope, _) | Self::Readable(scope) => scope.ns(),
        }
    }

    fn is_held<S: Snapshot>(self, view: &View<S>, grant: &Grant) -> bool {
        match self {
            Self::Item(get) => view.holds_item(grant, &get.ns, &get.id, &get.key),
            Self::Chunks(record) => view.holds_chunks(record.ns(), record.prefix()),
            Self::Matches(scope, query) => view.can_answer(scope, query),
            Self::Readable(scope) => {
                view.holds_all(scope)
                    || view.partial.is_some()
                        && view.holds_rows(&grant.readable().within(scope), None)
            }
        }
    }
}

/// A view that is as fresh as asked and holds `subject`. None if the upstream has to answer.
pub(crate) async fn fresh_view<N: Node>(
    node: &N,
    subject: Option<Subject<'_>>,
    cx: &RequestContext,
) -> Result<Option<Arc<View<N::Snapshot>>>> {
    let grant = &cx.caller.member.grant;
    let holds = |view: &View<N::Snapshot>| {
        view.held.is_some()
            && subject
                .is_none_or(|it| it.is_held(view, grant) && knows_namespace(node, view, it.ns()))
    };
    if !holds(&node.view()) {
        return Ok(None);
    }
    let mut positions: Vec<_> = required(&cx.context).collect();
    if !Freshness::for_read(node, &cx.context).meets(&cx.context, || node.now()) {
        positions.push(node.head(None, cx.deadline).await?);
    }
    for position in &positions {
        if !node.view().replica.has_reached(*position) {
            node.check_history(*position, cx.deadline).await?;
            node.note_need(Need::Position(*position));
        }
    }
    let deadline = Instant::now() + CATCH_UP_TIMEOUT.min(cx.time_left() / 2);
    let reached = |view: &View<_>| positions.iter().all(|it| view.replica.has_reached(*it));
    Ok(wait_for(node, deadline, reached).await.filter(|view| holds(view)))
}

/// An edge may answer a call that only reads, if it is as fresh as a read would have to be.
/// Otherwise this raises the call's level to the latest, which sends it to the core.
pub async fn freshen_for_call<N: Node>(node: &N, cx: &mut RequestContext) -> Result<()> {
    let is_for_core = cx.context.level == Some(ReadLevel::Latest);
    if !is_for_core && fresh_view(node, None, cx).await?.is_none() {
        cx.context.level = Some(ReadLevel::Latest);
    }
    Ok(())
}

/// The upstream cannot show writes that are still in this edge's outbox, so they go first.
pub(crate) async fn after_pending_writes<N: Node>(
    node: &N,
    subject: Option<&Scope>,
    mut cx: RequestContext,
) -> Result<RequestContext> {
    let view = node.view();
    let items = subject.and_then(|scope| {
        let ns = view.catalog().find_namespace(scope.ns())?;
        Some(keys::scope(Table::Item, ns, scope.prefix()))
    });
    let Some(entries) =
        view.pending.span().filter(|_| items.is_some_and(|it| view.pending.touches(it)))
    else {
        return Ok(cx);
    };
    drop(view);
    node.upstream(cx.deadline).await.map_err(|error| upstream_error(node, error))?;
    let sent = |view: &View<_>| view.pending.span().is_none_or(|left| left.start() > entries.end());
    let view = wait_for(node, cx.deadline, sent).await.ok_or_else(|| {
        Error::unavailable(
            "this read has to go upstream, and the edge's own writes have yet to get there",
        )
    })?;
    cx.context.seen = cx.context.seen.into_iter().chain([view.position()]).max_by_key(|at| at.seq);
    Ok(cx)
}

/// The error for a read that failed upstream, and could not be answered here either.
pub(crate) fn upstream_error(node: &impl Node, error: Error) -> Error {
    if error.is_transient() { node.explain_miss(error) } else { error }
}
