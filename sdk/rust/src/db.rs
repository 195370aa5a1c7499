//! The handle, and its reads and writes.

#[cfg(not(target_arch = "wasm32"))]
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

#[cfg(feature = "edge")]
use foreshore_edge::{Edge, EdgeOptions, LocalView};
use foreshore_model::{
    Aggregate, Aggregated, Call, CallResult, ErrorKind, Found, Get, Item, Op, Page, Position,
    Query, ReadLevel, Receipt, RequestId, Result, Status, Timestamp, Write,
};
use foreshore_net::{Client, Sent};
use foreshore_protocol::{
    Context, GetRef, ItemRef, ItemReply, Reply, Request, TypedRequest, requests,
};
use futures::FutureExt;
use futures::future::BoxFuture;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use parking_lot::Mutex;

use crate::remote::{HEDGE_AFTER, Remote};
use crate::sessions::Sessions;

pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const COMPILING_POLL: Duration = Duration::from_millis(20);

/// A handle on a node. Clones are cheap and share one connection, on which requests are pipelined.
///
/// A handle and its clones read their own writes, and never an older state than they have seen.
/// Requests are retried until their timeout, and a retried write takes effect at most once.
#[derive(Clone)]
pub struct Db {
    pub(crate) shared: Arc<Shared>,
    pub(crate) timeout: Duration,
    level: Option<ReadLevel>,
    is_repeating: bool,
}

/// What a handle and its clones share: a connection or an embedded edge, or both after this process
/// has taken over a shared folder.
#[derive(Default)]
pub(crate) struct Shared {
    pub remote: Option<Remote>,
    #[cfg(feature = "edge")]
    pub edge: std::sync::OnceLock<Edge>,
    #[cfg(feature = "edge")]
    pub standby: Mutex<Option<foreshore_runtime::task::AbortOnDropHandle<()>>>,
    /// The newest position that any reply has shown.
    seen: Mutex<Option<Position>>,
    sessions: Sessions,
}

pub(crate) enum Backend<'a> {
    Remote(&'a Remote),
    #[cfg(feature = "edge")]
    Embedded(&'a Edge),
}

impl Db {
    fn new(shared: Shared) -> Self {
        Self {
            shared: Arc::new(shared),
            timeout: DEFAULT_TIMEOUT,
            level: None,
            is_repeating: false,
        }
    }

    pub(crate) fn remote(client: Client) -> Self {
        Self::new(Shared { remote: Some(Remote::new(client)), ..Shared::default() })
    }

    #[cfg(feature = "edge")]
    pub(crate) fn embedded(edge: Edge) -> Self {
        Self::new(Shared { edge: edge.into(), ..Shared::default() })
    }

    pub(crate) fn backend(&self) -> Backend<'_> {
        #[cfg(feature = "edge")]
        if let Some(edge) = self.shared.edge.get() {
            return Backend::Embedded(edge);
        }
        Backend::Remote(self.shared.remote.as_ref().expect("it has one or the other"))
    }

    /// Connects as the member that `dir` holds: a profile from [`Db::login`], or a running node's
    /// data folder. It needs a tokio runtime.
    #[cfg(not(target_arch = "wasm32"))]
    pub async fn connect(dir: impl AsRef<Path>) -> Result<Self> {
        Self::connect_within(dir, DEFAULT_TIMEOUT).await
    }

    /// As [`Db::connect`], with a timeout for connecting and for each request.
    #[cfg(not(target_arch = "wasm32"))]
    pub async fn connect_within(dir: impl AsRef<Path>, timeout: Duration) -> Result<Self> {
        let client = Client::for_folder(dir)?;
        client.connect(timeout).await?;
        Ok(Self::remote(client).with_timeout(timeout))
    }

    /// Redeems a ticket into the profile folder `dir`, and connects. With `address`, the profile
    /// talks to that node, such as a nearby edge, in place of the core that the ticket names.
    #[cfg(not(target_arch = "wasm32"))]
    pub async fn login(ticket: &str, dir: impl AsRef<Path>, address: Option<&str>) -> Result<Self> {
        let (dir, ticket) = (dir.as_ref(), ticket.parse()?);
        let enrol = async |addresses| {
            foreshore_net::Profile::enrol(dir, &ticket, addresses, None, DEFAULT_TIMEOUT).await
        };
        let addresses = Vec::from_iter(address.map(String::from));
        if let Err(error) = enrol(&addresses).await {
            // Only a core redeems tickets. Once it has, the address is merely saved.
            if address.is_none() || error.kind() != ErrorKind::Denied {
                return Err(error);
            }
            enrol(&[]).await?;
            enrol(&addresses).await?;
        }
        Self::connect(dir).await
    }

    /// Starts an edge inside this process. It has threads of its own, so any executor will do.
    #[cfg(feature = "edge")]
    pub async fn open(options: EdgeOptions) -> Result<Self> {
        Edge::start(options).await.map(Self::embedded)
    }

    /// Ends the connection, or stops the embedded edge and releases its folder.
    pub async fn close(&self) {
        #[cfg(all(feature = "edge", not(target_arch = "wasm32")))]
        self.stop_standing_by().await;
        if let Some(remote) = &self.shared.remote {
            remote.client.close_for_good().await;
        }
        #[cfg(feature = "edge")]
        if let Some(edge) = self.shared.edge.get() {
            // All that was acknowledged is on disk already, so a failure here loses nothing.
            edge.shutdown().await.ok();
        }
    }

    /// A clone whose requests, retries included, get this long each. The default is 10 seconds.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout: timeout.min(Duration::from_millis(u32::MAX.into())), ..self.clone() }
    }

    /// A clone whose reads are this fresh.
    #[must_use]
    pub fn with_read_level(&self, level: ReadLevel) -> Self {
        Self { level: Some(level), ..self.clone() }
    }

    /// A clone for a host that repeats a write or a call whose earlier attempt had no answer. Only
    /// the core has that outcome, so an edge must not run the call anew, as one that reads.
    #[doc(hidden)]
    #[must_use]
    pub fn repeating(&self) -> Self {
        Self { level: Some(ReadLevel::Latest), is_repeating: true, ..self.clone() }
    }

    /// The newest position that this handle has seen. Another process that reads with
    /// [`ReadLevel::AtLeast`] this sees all that it has, apart from writes still queued.
    pub fn position(&self) -> Option<Position> {
        let seen = *self.shared.seen.lock();
        #[cfg(feature = "edge")]
        let seen = seen
            .into_iter()
            .chain(self.local().map(|view| view.position()))
            .max_by_key(|at| at.seq);
        seen
    }

    /// For an embedded edge: what it shows now, for synchronous reads at one position.
    #[cfg(feature = "edge")]
    pub fn local(&self) -> Option<LocalView> {
        self.shared.edge.get().map(Edge::view)
    }

    /// The embedded edge, for a host that watches over it.
    #[doc(hidden)]
    #[cfg(feature = "edge")]
    pub fn edge(&self) -> Option<&Edge> {
        self.shared.edge.get()
    }

    /// Reads one item. Most records have only the item with the empty key, `""`.
    pub async fn get(&self, ns: &str, id: &str, key: impl AsRef<[u8]>) -> Result<Option<Item>> {
        let get = GetRef { ns, id, key: key.as_ref() };
        // All but the usual cases are boxed, so that those need no allocation, and little state.
        let rest = match self.get_now(ns, id, get.key) {
            Some(Ok(Some(item))) if item.large.is_some() => self.with_large_value(ns, item),
            Some(answer) => return answer,
            None => return self.get_from_node(get).await,
        };
        rest.await
    }

    async fn get_from_node(&self, get: GetRef<'_>) -> Result<Option<Item>> {
        Get::check(get.ns, get.id, get.key)?;
        let context = self.context();
        let mut first = match self.backend() {
            Backend::Remote(remote) => remote.client.send_get(get, &context, self.timeout),
            #[cfg(feature = "edge")]
            Backend::Embedded(_) => None,
        };
        if let Some(sent) = &mut first
            && sent.ends_within(HEDGE_AFTER).await
            && let Some((item, position)) = sent.body().and_then(ItemRef::parse_reply)
        {
            self.saw(Some(position));
            return Ok(item.as_ref().map(ItemRef::to_item));
        }
        self.finish_get(first, get, context).await
    }

    fn finish_get<'a>(
        &'a self,
        first: Option<Sent>,
        get: GetRef<'a>,
        context: Context,
    ) -> BoxFuture<'a, Result<Option<Item>>> {
        Box::pin(async move {
            match self.request(first, Request::Get(get.into()), context, None).await? {
                Reply::Item(ItemReply { item: Some(item), .. }) if item.large.is_some() => {
                    self.with_large_value(get.ns, item).await
                }
                Reply::Item(ItemReply { item, .. }) => Ok(item),
                other => Err(other.unexpected()),
            }
        })
    }

    fn with_large_value<'a>(
        &'a self,
        ns: &'a str,
        mut item: Item,
    ) -> BoxFuture<'a, Result<Option<Item>>> {
        Box::pin(async move { self.fetch(ns, &mut item).await.map(|()| Some(item)) })
    }

    /// What an embedded edge can say on the calling thread. A large value has yet to be fetched.
    #[doc(hidden)]
    #[cfg(feature = "edge")]
    pub fn get_now(&self, ns: &str, id: &str, key: &[u8]) -> Option<Result<Option<Item>>> {
        self.shared.edge.get()?.get_now(ns, id, key, &self.context())
    }

    #[cfg(not(feature = "edge"))]
    fn get_now(&self, _: &str, _: &str, _: &[u8]) -> Option<Result<Option<Item>>> {
        None
    }

    /// Reads one page of a query. It may have fewer items than the limit, and still a next page.
    pub async fn page(&self, query: Query) -> Result<Page> {
        #[cfg(feature = "edge")]
        if let Some(edge) = self.shared.edge.get()
            && let Some(page) = edge.page_now(&query, &self.context())
        {
            self.saw(Some(page.position));
            return Ok(page);
        }
        query.validate()?;
        let ns = query.scope.ns().to_owned();
        let mut page = self.send(requests::Query(Box::new(query))).await?;
        for item in &mut page.items {
            self.fetch(&ns, item).await?;
        }
        Ok(page)
    }

    /// Reads all that a query matches, a page at a time, and at any pace. Later pages may see
    /// later commits; [`Db::snapshot`] reads at one position.
    pub fn scan(&self, query: Query) -> BoxStream<'static, Result<Item>> {
        let pages = stream::try_unfold((self.clone(), Some(query)), async |(db, query)| {
            let Some(query) = query else { return Ok::<_, crate::Error>(None) };
            let page = db.page(query.clone()).await?;
            let limit = query.limit.map(|limit| limit.saturating_sub(page.items.len() as u64));
            let rest = page
                .next
                .filter(|_| limit != Some(0))
                .map(|token| Query { limit, ..query }.resume(token));
            Ok(Some((stream::iter(page.items).map(Ok), (db, rest))))
        });
        pages.try_flatten().boxed()
    }

    /// Works out counts, sums and the like on the node, over all that a query matches or for each
    /// group of it.
    pub async fn aggregate(&self, aggregate: Aggregate) -> Result<Aggregated> {
        aggregate.validate()?;
        #[cfg(feature = "edge")]
        if let Some(edge) = self.shared.edge.get() {
            edge.enable_aggregates();
        }
        let done = self.send(requests::Aggregate(aggregate.into())).await?;
        match done.skipped {
            0 => Ok(done),
            count => Err(crate::Error::invalid(format!(
                "{count} items have a value of the wrong type; upgrade the node to be told which"
            ))),
        }
    }

    /// Makes a put, a delete, a [`Patch`](crate::Patch), an [`Append`](crate::Append), or a
    /// [`Write`] of many. Large values are uploaded first, in chunks.
    pub async fn write(&self, write: impl Into<Write>) -> Result<Receipt> {
        let mut write: Write = write.into();
        write.validate()?;
        if !write.independent {
            write.ops.iter().try_for_each(Op::validate)?;
        }
        let rejected = match Self::has_large_values(&write) {
            true => Box::pin(self.upload_large_values(&mut write)).await?,
            false => Vec::new(),
        };
        let mut receipt = if write.ops.is_empty() {
            Receipt {
                position: self.position().unwrap_or_default(),
                version: None,
                outcomes: Vec::new(),
                entry: None,
            }
        } else {
            let numbered = self.number(&mut write.request).await?;
            self.send_numbered(requests::Write(write), numbered).await?
        };
        for (index, outcome) in rejected {
            receipt.outcomes.insert(index.min(receipt.outcomes.len()), outcome);
        }
        Ok(receipt)
    }

    /// Runs a plugin's function as one transaction. One that only reads is as fresh as this handle's
    /// reads, so an edge that has the data answers it, online or not.
    pub async fn call(&self, mut call: Call) -> Result<CallResult> {
        call.validate()?;
        let numbered = self.number(&mut call.request).await?;
        self.send_numbered(requests::Call(call), numbered).await
    }

    /// The node's position, lag, outbox and any problem.
    pub async fn status(&self) -> Result<Status> {
        let mut status = *self.send(requests::Status).await?;
        let session = self.shared.remote.as_ref().and_then(|remote| remote.client.session());
        status.client_transport = session.map(|session| session.transport());
        Ok(status)
    }

    /// On an edge, waits until the writes queued so far are decided, and it has reached the position
    /// that the core then has. [`Db::rejected`] lists those that the core refused.
    pub async fn sync(&self) -> Result<Position> {
        self.send(requests::Sync).await
    }

    /// Waits until the node can answer reads by itself: on an edge, until its first copy is
    /// complete and it can run its plugins. An edge that has been ready once is ready as soon as it
    /// starts, online or not. This fails only if the copy makes no progress for a whole timeout.
    pub async fn ready(&self) -> Result<()> {
        let rows = |status: &Status| status.copy.map(|copy| copy.rows);
        let mut status = self.status().await?;
        while status.position.is_none() {
            let Err(error) = self.sync().await else { break };
            let before = std::mem::replace(&mut status, self.status().await?);
            if !error.is_transient() || status.position.is_none() && rows(&status) <= rows(&before)
            {
                return Err(error);
            }
        }
        while self.status().await?.is_compiling {
            self.pause(COMPILING_POLL).await;
        }
        Ok(())
    }

    /// The core's time.
    async fn now(&self) -> Result<Timestamp> {
        match self.backend() {
            Backend::Remote(remote) => remote.now(self.timeout).await,
            #[cfg(feature = "edge")]
            Backend::Embedded(edge) => Ok(edge.now()),
        }
    }

    /// An id outside any session, for the rarer requests.
    pub(crate) async fn new_request_id(&self) -> Result<RequestId> {
        Ok(RequestId::Generated { created: self.now().await?, nonce: rand::random() })
    }

    /// Gives a request that has no id the next of the session. Returns that, and its `heard`.
    async fn number(&self, request: &mut Option<RequestId>) -> Result<Option<(RequestId, u32)>> {
        if request.is_some() {
            return Ok(None);
        }
        let (id, heard) = self.shared.sessions.next(self.now().await?);
        *request = Some(id.clone());
        Ok(Some((id, heard)))
    }

    /// Sleeps. A program that embeds an edge may have no tokio timers, so that uses the edge's.
    pub(crate) async fn pause(&self, duration: Duration) {
        match self.backend() {
            Backend::Remote(_) => foreshore_runtime::time::sleep(duration).await,
            #[cfg(feature = "edge")]
            Backend::Embedded(edge) => edge.pause(duration).await,
        }
    }

    pub(crate) fn context(&self) -> Context {
        Context { level: self.level, seen: *self.shared.seen.lock(), ..Context::default() }
    }

    pub(crate) async fn send<R: TypedRequest>(&self, request: R) -> Result<R::Output> {
        R::output(self.send_any(request.into()).await?)
    }

    /// Boxed, or the application would have a copy of all this for each method that it calls.
    fn send_any(&self, request: Request) -> BoxFuture<'_, Result<Reply>> {
        let context = self.context_for(&request);
        Box::pin(self.request(None, request, context, None))
    }

    #[inline]
    fn context_for(&self, request: &Request) -> Context {
        let reads = !request.writes() || matches!(request, Request::Call(_));
        let mut context = if reads { self.context() } else { Context::default() };
        context.repeat = self.is_repeating;
        context
    }

    fn send_numbered<R: TypedRequest>(
        &self,
        request: R,
        numbered: Option<(RequestId, u32)>,
    ) -> impl Future<Output = Result<R::Output>> {
        let request = request.into();
        let mut context = self.context_for(&request);
        context.heard = numbered.as_ref().map(|(_, heard)| *heard);
        let id = numbered.map(|(id, _)| id);
        self.request(None, request, context, id).map(|reply| R::output(reply?))
    }

    /// `first` is the request's first attempt, if that has been made, and `id` is its id in the session.
    #[expect(clippy::manual_async_fn, reason = "that future would hold its arguments twice")]
    fn request(
        &self,
        first: Option<Sent>,
        request: Request,
        mut context: Context,
        id: Option<RequestId>,
    ) -> impl Future<Output = Result<Reply>> {
        async move {
            let reply = match self.backend() {
                Backend::Remote(remote) => {
                    remote.request(first, &request, &mut context, self.timeout).await
                }
                #[cfg(feature = "edge")]
                Backend::Embedded(edge) => {
                    edge.request(request, context.clone(), self.timeout).await
                }
            };
            let is_in_doubt = context.repeat
                || reply.as_ref().is_err_and(|it| it.kind() == ErrorKind::OutcomeUnknown);
            if let Some(id) = id.filter(|_| !is_in_doubt) {
                self.shared.sessions.hear(&id);
            }
            match &reply {
                Ok(reply) => self.saw(position_in(reply)),
                // The core lost the position that this handle saw. Forget it, or every later read fails too.
                Err(error) if error.kind() == ErrorKind::HistoryLost => {
                    self.shared.seen.lock().take_if(|now| Some(*now) == context.seen);
                }
                Err(_) => {}
            }
            reply
        }
    }

    /// Has later reads show nothing older than `position`.
    #[doc(hidden)]
    pub fn saw(&self, position: Option<Position>) {
        let mut seen = self.shared.seen.lock();
        *seen = position.into_iter().chain(*seen).max_by_key(|at| at.seq);
    }
}

fn position_in(reply: &Reply) -> Option<Position> {
    match reply {
        Reply::Item(ItemReply { position, .. })
        | Reply::Page(Page { position, .. })
        | Reply::Aggregated(Aggregated { position, .. })
        | Reply::Found(Found { position, .. })
        | Reply::Receipt(Receipt { position, .. })
        | Reply::Called(CallResult { position, .. })
        | Reply::Position(position) => Some(*position),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Its caller holds it, and moves it, for a read of an embedded edge too.
    #[test]
    fn the_state_of_a_get_is_small() {
        let db = Db::new(Shared::default());
        let bytes = size_of_val(&db.get("", "", b""));
        assert!(bytes <= 900, "{bytes}");
    }
}
