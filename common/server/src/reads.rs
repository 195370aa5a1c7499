//! Reads: answered from a view that is fresh enough and holds the data, or else by the upstream.
//! A node that can do neither fails; it never takes what it lacks for absent.

use std::sync::Arc;
use std::time::Duration;

use foreshore_model::{Error, Get, Grant, Item, Position, Query, Result, Scope};
use foreshore_protocol::{ChunkId, Reply, Request};
use foreshore_state::{Snapshot, Table, View, keys};
use tokio::time::{Instant, timeout_at};

use crate::freshness::{Freshness, required};
use crate::{Node, RequestContext, Service, blocking, forward, wait_for};

/// How long an edge waits for its feed to bring a position, before it asks its upstream instead.
const CATCH_UP_PATIENCE: Duration = Duration::from_secs(1);
/// How long one page may search.
const SCAN_SLICE: Duration = Duration::from_millis(50);

impl<N: Node> Service<N> {
    pub(crate) async fn read(&self, mut request: Request, cx: RequestContext) -> Result<Reply> {
        let grant = &cx.caller.member.grant;
        let subject = confine(&mut request, grant)?;
        let subject = subject.as_ref();
        let view = match (self.fresh_view(subject, &cx).await?, &request) {
            (Some(view), Request::Namespace(name)) if !self.knows(&view, name) => None,
            (view, _) => view,
        };
        let Some(view) = view else {
            return self.read_upstream(request, subject, cx).await;
        };
        let catalog = view.catalog();
        Ok(match request {
            Request::Get(get) => Reply::Item(foreshore_protocol::ItemReply {
                item: self.get(&view, &get)?,
                position: view.position(),
            }),
            Request::Query(query) => return self.page(view, query, &cx).await,
            Request::Aggregate(asked) => {
                Reply::Aggregated(Box::pin(self.aggregate(view, *asked, &cx)).await?)
            }
            Request::GetChunk(ChunkId { ns, id, upload, index }) => {
                let upload = keys::upload(&keys::item(catalog.namespace(&ns)?, &id, &[]), upload);
                Reply::Chunk(blocking(move || view.get(&keys::chunk(&upload, index))).await?)
            }
            Request::Namespace(name) => Reply::Namespace(catalog.namespace(&name)?.clone()),
            Request::Namespaces => {
                let granted = catalog.namespaces.values().filter(|ns| grant.touches(&ns.name));
                Reply::Namespaces(granted.map(|ns| (**ns).clone()).collect())
            }
            _ => {
                let granted =
                    catalog.plugins.values().filter(|plugin| grant.may_call(&plugin.name));
                Reply::Plugins(granted.map(|plugin| (**plugin).clone()).collect())
            }
        })
    }

    pub(crate) async fn read_upstream(
        &self,
        request: Request,
        subject: Option<&Scope>,
        cx: RequestContext,
    ) -> Result<Reply> {
        let cx = self.after_pending_writes(subject, cx).await?;
        forward(&*self.node, request, &cx).await.map_err(|error| not_here(error, &*self.node))
    }

    fn get(&self, view: &View<N::Snapshot>, get: &Get) -> Result<Option<Item>> {
        get.validate()?;
        view.reader(self.node.now()).get(view.catalog().namespace(&get.ns)?, &get.id, &get.key)
    }

    async fn page(
        &self,
        view: Arc<View<N::Snapshot>>,
        query: Box<Query>,
        cx: &RequestContext,
    ) -> Result<Reply> {
        let (now, caller) = (self.node.now(), cx.caller.member.clone());
        let page = move |stop| {
            let reader = view.reader_for(&caller.grant.read, query.scope.ns(), now);
            reader.page(&query, || Instant::now() >= stop)
        };
        self.scan_slice(cx.deadline, page).await.map(Reply::Page)
    }

    /// Runs `work` in a scan's turn, and tells it when to stop.
    pub(crate) async fn scan_slice<T: Send + 'static>(
        &self,
        deadline: Instant,
        work: impl FnOnce(Instant) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        // A scan that gets no turn in half its time runs all the same, for the shortest slice.
        let halfway = Instant::now() + deadline.saturating_duration_since(Instant::now()) / 2;
        let turn = timeout_at(halfway, self.scans.clone().acquire_owned()).await;
        blocking(move || {
            let _turn = turn;
            work(halfway.min(Instant::now() + SCAN_SLICE))
        })
        .await
    }

    /// A namespace that an edge has not heard of may have been created a moment ago.
    fn knows(&self, view: &View<N::Snapshot>, ns: &str) -> bool {
        self.node.is_core() && view.position() != Position::ORIGIN
            || view.catalog().find_namespace(ns).is_some()
    }

    fn can_answer(&self, view: &View<N::Snapshot>, subject: &Scope) -> bool {
        (self.node.is_core() || view.holds_all(subject)) && self.knows(view, subject.ns())
    }

    /// A view that is as fresh as asked and holds `subject`. None if the upstream has to answer.
    pub(crate) async fn fresh_view(
        &self,
        subject: Option<&Scope>,
        cx: &RequestContext,
    ) -> Result<Option<Arc<View<N::Snapshot>>>> {
        let node = &*self.node;
        let holds = |view: &View<_>| {
            view.held.is_some() && subject.is_none_or(|it| self.can_answer(view, it))
        };
        if !holds(&node.view()) {
            return Ok(None);
        }
        let mut positions: Vec<_> = required(&cx.context).collect();
        if !Freshness::of(node).meets(&cx.context, node.now()) {
            positions.push(node.head(None, cx.deadline).await?);
        }
        if node.is_core() {
            for position in &positions {
                if !node.view().replica.has_reached(*position) {
                    node.head(Some(*position), cx.deadline).await?;
                }
            }
        }
        let patience = Instant::now() + CATCH_UP_PATIENCE.min(cx.time_left() / 2);
        let reached =
            |view: &View<_>| positions.iter().all(|position| view.replica.has_reached(*position));
        Ok(wait_for(node, patience, reached).await.filter(|view| holds(view)))
    }

    /// The upstream cannot show writes that are still in this edge's outbox, so they go first.
    pub(crate) async fn after_pending_writes(
        &self,
        subject: Option<&Scope>,
        mut cx: RequestContext,
    ) -> Result<RequestContext> {
        let view = self.node.view();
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
        self.node.upstream(cx.deadline).await.map_err(|error| not_here(error, &*self.node))?;
        let sent =
            |view: &View<_>| view.pending.span().is_none_or(|left| left.start() > entries.end());
        let view = wait_for(&*self.node, cx.deadline, sent).await.ok_or_else(|| {
            Error::unavailable(
                "this read has to go upstream, and the edge's own writes have yet to get there",
            )
        })?;
        cx.context.seen =
            cx.context.seen.into_iter().chain([view.position()]).max_by_key(|at| at.seq);
        Ok(cx)
    }
}

/// Holds a read to the limits and the grant, and returns what data it needs.
fn confine(request: &mut Request, grant: &Grant) -> Result<Option<Scope>> {
    let subject = match request {
        Request::Get(get) => {
            get.validate().and_then(|()| grant.confine(&Scope::around(&get.ns, &get.id)))
        }
        Request::Query(query) => grant.confine_query(query),
        Request::Aggregate(asked) => {
            asked.validate().and_then(|()| grant.confine_query(&mut asked.query))
        }
        Request::GetChunk(chunk) => grant.confine(&Scope::around(&chunk.ns, &chunk.id)),
        Request::Namespace(name) if !grant.touches(name) => grant.confine(&Scope::new(&*name, "")),
        _ => return Ok(None),
    };
    subject.map(Some)
}

/// Says why a read that failed upstream could not be served here either.
pub(crate) fn not_here<N: Node>(error: Error, node: &N) -> Error {
    match node.view().held {
        _ if !error.is_transient() || node.is_core() => error,
        Some(_) => error.context("this edge does not hold what was asked for"),
        None => error.context("this edge has not finished its first copy"),
    }
}
