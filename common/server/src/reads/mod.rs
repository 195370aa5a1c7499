//! The read path: gets, scans, aggregates, searches, snapshots, watches and live queries.
//!
//! A read is first confined to the caller's grant. It is then answered from a view that is fresh
//! enough and holds the data, or else forwarded upstream. A node that can do neither fails: it never
//! reports data that it does not hold as absent.

mod aggregate;
pub(crate) mod freshness;
pub(crate) mod get;
mod live_budget;
pub(crate) mod live_query;
pub(crate) mod live_subscription;
pub(crate) mod live_watch;
mod optional;
pub(crate) mod ordered;
mod search;
pub(crate) mod snapshot;
pub(crate) mod watch;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use foreshore_model::{Error, Get, Grant, Query, Result, Scope, limits};
use foreshore_protocol::{ChunkId, ItemReply, Reply, Request};
use foreshore_runtime::time::{Instant, StdInstant, into_std, timeout_at};
use foreshore_state::{Reader, Snapshot, View, keys};
use tokio::sync::Semaphore;

use self::freshness::{Subject, after_pending_writes, fresh_view, knows_namespace, upstream_error};
use self::get::get_item;
use self::live_budget::LiveBudget;
use self::optional::{RunAggregate, RunSearch};
pub(crate) use self::search::without_text_indexes;
use crate::node::boxed;
use crate::{Node, RequestContext, blocking, forward};

/// Scans run in short slices, a few at once, so that they cannot crowd out gets and writes.
const CONCURRENT_SCANS: usize = 4;
/// How long one page may search.
const SCAN_SLICE: Duration = Duration::from_millis(50);
/// The lookup of an index range cannot be resumed, so it may run on past its slice, up to this long.
const LOOKUP_TIME: Duration = Duration::from_secs(1);

/// Answers a node's reads, and limits how many of the costly ones run at once.
pub(crate) struct Reads<N: Node> {
    node: Arc<N>,
    scans: Arc<Semaphore>,
    /// For aggregates with groups, which keep their memory from one slice to the next.
    groupings: Semaphore,
    /// One for each processor. More would finish no sooner, and would slow everything else.
    searches: Arc<Semaphore>,
    /// For watches that are behind. They get half the processors, and read a page each in rotation.
    watches: Arc<Semaphore>,
    live_budget: Arc<LiveBudget>,
    aggregate: OnceLock<RunAggregate<N>>,
    search: OnceLock<RunSearch<N>>,
}

impl<N: Node> Reads<N> {
    /// `live_bytes` bounds what all live queries together hold.
    pub(crate) fn new(node: Arc<N>, live_bytes: u64) -> Self {
        let processors = crate::processors();
        let [scans, searches, watches] = [CONCURRENT_SCANS, processors, processors.div_ceil(2)]
            .map(|it| Arc::new(Semaphore::new(it)));
        let (groupings, live_budget) =
            (Semaphore::new(CONCURRENT_SCANS), LiveBudget::new(live_bytes));
        let (aggregate, search) = (OnceLock::new(), OnceLock::new());
        Self { node, scans, groupings, searches, watches, live_budget, aggregate, search }
    }

    pub(crate) async fn read(&self, mut request: Request, cx: RequestContext) -> Result<Reply> {
        let grant = &cx.caller.member.grant;
        let subject = confine(&mut request, grant)?;
        let subject = subject.as_ref();
        let needed = subject.map(|scope| match &request {
            Request::Get(get) => Subject::Item(get),
            Request::Query(query) => Subject::Matches(scope, query),
            Request::Aggregate(asked) => Subject::Matches(scope, &asked.query),
            Request::GetChunk(_) => Subject::Chunks(scope),
            _ => Subject::Readable(scope),
        });
        let view = match (fresh_view(&*self.node, needed, &cx).await?, &request) {
            (Some(view), Request::Namespace(name))
                if !knows_namespace(&*self.node, &view, name) =>
            {
                None
            }
            (view, _) => view,
        };
        let Some(view) = view else {
            return self.read_upstream(request, subject, cx).await;
        };
        let catalog = view.catalog();
        Ok(match request {
            Request::Get(get) => {
                Get::check(&get.ns, &get.id, &get.key)?;
                let (ns, now) = (catalog.namespace(&get.ns)?, || self.node.now());
                let item = get_item((&*view, grant), now, ns, &get.id, &get.key)?;
                Reply::Item(ItemReply { item, position: view.position() })
            }
            Request::Query(query) if query.order_by.is_some() => {
                Reply::Page(boxed(self.ordered_page(view, query, &cx)).await?)
            }
            Request::Query(query) => return self.page(view, query, &cx).await,
            Request::Aggregate(asked) => {
                Reply::Aggregated(self.aggregate(view, *asked, &cx).await?)
            }
            Request::GetChunk(ChunkId { ns, id, upload, index }) => {
                let upload = keys::upload(&keys::item(catalog.namespace(&ns)?, &id, &[]), upload);
                Reply::Chunk(blocking(move || view.get(&keys::chunk(&upload, index))).await?)
            }
            Request::Namespace(name) => Reply::Namespace(catalog.namespace(&name)?.clone().into()),
            Request::Namespaces => {
                let granted = catalog.namespaces.values().filter(|ns| grant.touches(&ns.name));
                Reply::Namespaces(Vec::from_iter(granted.map(|ns| (**ns).clone())).into())
            }
            Request::Plugins => {
                let granted =
                    catalog.plugins.values().filter(|plugin| grant.may_call(&plugin.name));
                Reply::Plugins(Vec::from_iter(granted.map(|plugin| (**plugin).clone())).into())
            }
            _ => return Err(not_a_single_read()),
        })
    }

    pub(crate) async fn read_upstream(
        &self,
        request: Request,
        subject: Option<&Scope>,
        cx: RequestContext,
    ) -> Result<Reply> {
        let cx = after_pending_writes(&*self.node, subject, cx).await?;
        forward(&*self.node, request, &cx).await.map_err(|error| upstream_error(&*self.node, error))
    }

    async fn page(
        &self,
        view: Arc<View<N::Snapshot>>,
        mut query: Box<Query>,
        cx: &RequestContext,
    ) -> Result<Reply> {
        let (now, deadline) = (self.node.now(), cx.deadline);
        let too_late = deadline.min(Instant::now() + limits::VIEW_AGE);
        loop {
            let (view, caller) = (view.clone(), cx.caller.member.clone());
            let slice = move |stop| {
                let reader = view.reader_for(&caller.grant.read, query.scope.ns(), now);
                let reader = Reader { lookup_deadline: Some(lookup_deadline(deadline)), ..reader };
                Ok((reader.page_slice(&mut query, &mut || Instant::now() >= stop)?, query))
            };
            match self.scan_slice(deadline, slice).await? {
                (Some(page), _) => return Ok(Reply::Page(page)),
                (None, rest) => query = rest,
            }
            if Instant::now() >= too_late {
                return Err(Error::unavailable(
                    "no item was found in time among those that the grant's row filters hide; \
                     index the filters' fields, or give the scan a longer timeout",
                ));
            }
        }
    }

    /// Runs `work` on a blocking thread once a scan's permit is free, and tells it when to stop.
    pub(crate) async fn scan_slice<T: Send + 'static>(
        &self,
        deadline: Instant,
        work: impl FnOnce(Instant) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        // A scan that gets no permit in half its time runs all the same, for the shortest slice.
        let halfway = Instant::now() + deadline.saturating_duration_since(Instant::now()) / 2;
        let permit = timeout_at(halfway, self.scans.clone().acquire_owned()).await;
        blocking(move || {
            let _permit = permit;
            work(halfway.min(Instant::now() + SCAN_SLICE))
        })
        .await
    }
}

/// For a slice that starts now. It leaves the request the time to scan instead.
fn lookup_deadline(request: Instant) -> StdInstant {
    let now = Instant::now();
    into_std(now + LOOKUP_TIME.min(request.saturating_duration_since(now) / 2))
}

fn not_a_single_read() -> Error {
    Error::invalid("this request cannot be answered as a single read")
}

/// Checks a read against the limits, confines it to the grant, and returns the scope that it needs.
fn confine(request: &mut Request, grant: &Grant) -> Result<Option<Scope>> {
    let subject = match request {
        Request::Get(get) => {
            get.validate().and_then(|()| grant.confine_filtered(&Scope::around(&get.ns, &get.id)))
        }
        Request::Query(query) => grant.confine_query(query),
        Request::Aggregate(asked) => {
            asked.validate().and_then(|()| grant.confine_query(&mut asked.query))
        }
        // A large value matches no row filter.
        Request::GetChunk(chunk) => grant.confine(&Scope::around(&chunk.ns, &chunk.id)),
        Request::Namespace(name) if !grant.touches(name) => grant.confine(&Scope::new(&*name, "")),
        Request::Namespace(_) | Request::Namespaces | Request::Plugins => return Ok(None),
        // So that a new kind of read cannot pass without a check of the grant.
        _ => return Err(not_a_single_read()),
    };
    subject.map(Some)
}
