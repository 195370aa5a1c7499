//! The entry point for requests, whether they come over the network or from an embedding application.
//!
//! It works out who the caller is, applies the request's access rule, and hands the request to the
//! read path, the write buffer or the node.
//!
//! An `async fn` is compiled again for each place that awaits it, with all that it awaits in turn.
//! So the entry points that have several callers return boxed futures.

use std::sync::Arc;
use std::time::Duration;

use foreshore_model::catalog::Member;
use foreshore_model::feed::Members;
use foreshore_model::{
    Error, ErrorKind, Query, Result, Role, Timestamp, Watch, Write, cluster, limits,
};
use foreshore_net::Peer;
use foreshore_protocol::{Context, Reply, Request, Route};
use foreshore_runtime::time::Instant;
use foreshore_state::{View, replication};
use futures::FutureExt;
use futures::future::BoxFuture;

use crate::buffer::Buffer;
use crate::caller::unknown;
#[cfg(not(target_arch = "wasm32"))]
use crate::feed::{FeedScheduler, OpenFeeds, SpoolDisk};
use crate::node::boxed;
use crate::reads::Reads;
use crate::users::Users;
use crate::{
    GetView, Identity, Lane, Meters, Node, Pages, RequestContext, Updates, WatchStream, blocking,
    disk, wait_for,
};

/// How long a node waits to hear of a member that it does not know, who may have just enrolled.
const NEW_MEMBER_TIMEOUT: Duration = Duration::from_secs(2);
/// How long an edge waits for the entry of a member that it has to ask for, through any relays.
const INTRODUCTION_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Service<N: Node> {
    pub node: Arc<N>,
    #[cfg(not(target_arch = "wasm32"))]
    pub(crate) feeds: Arc<FeedScheduler<N::Snapshot>>,
    #[cfg(not(target_arch = "wasm32"))]
    pub(crate) open_feeds: OpenFeeds,
    pub(crate) meters: Arc<Meters>,
    pub(crate) users: Users,
    reads: Arc<Reads<N>>,
    buffer: Arc<Buffer<N>>,
}

impl<N: Node> Service<N> {
    /// `feed_bytes` bounds what all feeds together have sent and not had acknowledged, beyond a small
    /// allowance for each. Live queries may hold twice as much.
    pub fn new(node: Arc<N>, feed_bytes: u64) -> Arc<Self> {
        let meters = Arc::<Meters>::default();
        Arc::new(Self {
            #[cfg(not(target_arch = "wasm32"))]
            feeds: {
                let (dir, owner) = (node.dir().into(), node.clone());
                let disk = SpoolDisk { dir, spare_bytes: Box::new(move || owner.spare_disk()) };
                FeedScheduler::new(node.dispatcher().clone(), feed_bytes, disk)
            },
            #[cfg(not(target_arch = "wasm32"))]
            open_feeds: OpenFeeds::default(),
            reads: Arc::new(Reads::new(node.clone(), feed_bytes.saturating_mul(2))),
            buffer: Arc::new(Buffer::new(node.clone(), meters.clone())),
            users: Users::default(),
            meters,
            node,
        })
    }

    /// Has [`Service::answer`] take aggregates. A program that never calls this links none of them.
    pub fn enable_aggregates(&self) {
        self.reads.enable_aggregates();
    }

    /// As [`Service::enable_aggregates`], for searches.
    pub fn enable_searches(&self) {
        self.reads.enable_searches();
    }

    /// Answers any request that has one reply.
    #[inline(never)]
    pub fn answer<'a>(
        &'a self,
        identity: &'a Identity,
        request: Request,
        context: Context,
        deadline: Instant,
        lane: Lane,
    ) -> BoxFuture<'a, Result<Reply>> {
        Box::pin(async move {
            let lane = if request.is_bulk() { Lane::Background } else { lane };
            let via = context.via.clone();
            let cx = self.request_context(identity, context, deadline, lane).await?;
            self.attribute_denials(self.dispatch(identity, request, cx).await, identity, &via)
        })
    }

    /// As [`Service::answer`] for a write. Its future is far smaller, and many wait at once.
    pub(crate) fn write<'a>(
        &'a self,
        identity: &'a Identity,
        write: Write,
        context: Context,
        deadline: Instant,
        lane: Lane,
    ) -> impl Future<Output = Result<Reply>> {
        let (node, via) = (&self.node, &context.via);
        let caller = identity.caller(node.member(), node.view().catalog(), via);
        let Some(caller) = caller.ok().filter(|_| !write.buffered) else {
            let answer = self.answer(identity, Request::Write(write), context, deadline, lane);
            return answer.right_future();
        };
        let lane = if write.priority.is_foreground() { lane } else { Lane::Background };
        let via = via.clone();
        let reply = node.write(write, RequestContext { caller, context, deadline, lane });
        reply.map(move |reply| self.attribute_denials(reply, identity, &via)).left_future()
    }

    pub fn get_view(&self, identity: &Identity) -> GetView<'_, N> {
        GetView::new(&*self.node, identity)
    }

    #[inline(never)]
    pub fn watch<'a>(
        &'a self,
        identity: &'a Identity,
        watch: Watch,
        context: Context,
        deadline: Instant,
    ) -> BoxFuture<'a, Result<WatchStream<N>>> {
        Box::pin(async move {
            let cx = self.request_context(identity, context, deadline, Lane::Light).await?;
            self.reads.watch(identity, watch, cx).await
        })
    }

    #[inline(never)]
    pub fn live<'a>(
        &'a self,
        identity: &'a Identity,
        query: Query,
        context: Context,
        deadline: Instant,
    ) -> BoxFuture<'a, Result<Updates>> {
        Box::pin(async move {
            let cx = self.request_context(identity, context, deadline, Lane::Light).await?;
            self.reads.live(identity, query, cx).await
        })
    }

    #[inline(never)]
    pub fn snapshot<'a>(
        &'a self,
        identity: &'a Identity,
        query: Query,
        context: Context,
        deadline: Instant,
    ) -> BoxFuture<'a, Result<Pages>> {
        Box::pin(async move {
            let cx = self.request_context(identity, context, deadline, Lane::Background).await?;
            self.reads.snapshot(identity, query, cx).await
        })
    }

    /// Waits until all that has been buffered so far has been written or refused.
    pub async fn flush_buffer(&self, deadline: Instant) -> Result<()> {
        self.buffer.wait_until_empty(deadline).await
    }

    /// Writes out what is buffered, for a node that is about to stop.
    pub async fn close_buffer(&self) {
        self.buffer.close().await;
    }

    /// The time that clients put in request ids. Their age is measured against commit time, which
    /// is ahead of a clock that has been set back.
    pub(crate) fn request_time(&self) -> Timestamp {
        self.node.now().max(self.node.view().replica.time)
    }

    /// Checks that a peer which has just connected is a member that this node serves.
    pub(crate) async fn identify(&self, identity: Identity) -> Result<Identity> {
        self.identify_by(identity, Instant::now() + INTRODUCTION_TIMEOUT).await
    }

    /// `introduced_by` is the deadline for a peer that the upstream must be asked about.
    async fn identify_by(&self, identity: Identity, introduced_by: Instant) -> Result<Identity> {
        let node = &*self.node;
        let member = |view: &View<_>| identity.member(node.member(), view.catalog());
        let mut deadline = Instant::now() + NEW_MEMBER_TIMEOUT + node.time_to_reach_leader();
        let is_covered =
            |peer: &Peer| node.view().catalog().coverage.members.contains(&peer.name, peer.role);
        if let Identity::Peer(peer) = &identity
            && !is_covered(peer)
        {
            deadline = introduced_by;
            match boxed(node.introduce(peer, deadline)).await {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::Denied => {
                    return Err(unknown(&peer.name, node.member()));
                }
                // The entry has not been asked for, so there is nothing to wait for.
                Err(_) => deadline = Instant::now(),
            }
        }
        // Other cores are let in at once, since recovery needs them.
        if node.is_recovering() && matches!(&identity, Identity::Peer(it) if it.role != Role::Core)
        {
            node.catch_up_with_leader(deadline).await?;
        }
        let may_be_new =
            member(&node.view()).is_err_and(|error| error != cluster::core_removed_error());
        if may_be_new && !node.catch_up_with_leader(deadline).await? {
            wait_for(node, deadline, |view| member(view).is_ok()).await;
        }
        self.member(&identity)?;
        self.token_time_left(&identity)?;
        if let Identity::Peer(peer) = &identity {
            node.serve(peer);
        }
        Ok(identity)
    }

    /// Tells an edge whether it may serve a peer. Every refusal is the same, so a guess at a name
    /// reveals nothing.
    async fn vouch(&self, peer: Peer, cx: RequestContext) -> Result<Reply> {
        // The asker's deadline ends the question even if relays follow each other in a circle.
        let deadline = cx.deadline.min(Instant::now() + INTRODUCTION_TIMEOUT);
        let edge = &cx.caller.member;
        limits::check_name("member", &peer.name)?;
        let refusal = unknown(&peer.name, edge);
        let peer = Identity::Peer(Arc::new(peer));
        match self.identify_by(peer, deadline).await.and_then(|peer| self.member(&peer)) {
            Ok(member) if replication::member_for(&edge.grant, &member).is_some() => {
                Ok(Reply::Done)
            }
            Err(error) if error.kind() != ErrorKind::Denied => Err(error),
            _ => Err(refusal),
        }
    }

    /// Has the catalog cover the members that an edge is about to be fed, and gives that a moment.
    /// Whatever is still wrong afterwards, the feed refuses.
    pub(crate) async fn cover(&self, edge: &Identity, members: &Members) {
        let Ok(edge) = self.member(edge) else { return };
        if edge.role == Role::Edge && edge.user.is_none() && members.validate().is_ok() {
            self.node.serve_through(&edge.name, members);
            let covers = |view: &View<_>| view.catalog().coverage.members.contains_all(members);
            wait_for(&*self.node, Instant::now() + NEW_MEMBER_TIMEOUT, covers).await;
        }
    }

    pub(crate) fn member(&self, identity: &Identity) -> Result<Arc<Member>> {
        let view = self.node.view();
        identity.member(self.node.member(), view.catalog()).map_err(|error| match view.held {
            Some(_) => error,
            None => Error::unavailable("this edge has not finished its first copy"),
        })
    }

    async fn request_context(
        &self,
        identity: &Identity,
        context: Context,
        deadline: Instant,
        lane: Lane,
    ) -> Result<RequestContext> {
        let node = &*self.node;
        let identify = || identity.caller(node.member(), node.view().catalog(), &context.via);
        let caller = match identify() {
            // The author may be newer than this node's view.
            Err(_) if !context.via.is_empty() => {
                if !Box::pin(node.catch_up_with_leader(deadline)).await? {
                    // An edge that has just moved to this relay is asking for its members too.
                    let is_settled = |view: &View<_>| {
                        let caller = identity.caller(node.member(), view.catalog(), &context.via);
                        !caller.is_err_and(|error| error.is_transient())
                    };
                    let deadline = deadline.min(Instant::now() + NEW_MEMBER_TIMEOUT);
                    boxed(wait_for(node, deadline, is_settled)).await;
                }
                identify()?
            }
            caller => caller?,
        };
        Ok(RequestContext { caller, context, deadline, lane })
    }

    async fn dispatch(
        &self,
        identity: &Identity,
        request: Request,
        cx: RequestContext,
    ) -> Result<Reply> {
        cx.caller.authorise(request.rules().access, identity)?;
        match request {
            Request::Write(write) => self.buffer_or_write(write, cx).await,
            Request::Search(search) => self.reads.search(search, cx).await,
            // Boxed, or every request would move futures of their size.
            Request::Indexes => boxed(self.reads.index_statuses(cx)).await,
            Request::Status => boxed(self.status(cx)).await,
            Request::Introduce { name, key, is_edge } => {
                // Never a core, which another core lets in without an entry.
                let role = if is_edge { Role::Edge } else { Role::Client };
                boxed(self.vouch(Peer { name, role, key }, cx)).await
            }
            // Its connection has passed it to the feed.
            Request::Prompt(_) => Ok(Reply::Done),
            Request::RenewToken(_) => Err(Error::invalid("only a connection has a token to renew")),
            Request::Head { within } => {
                self.node.head(within, cx.deadline).await.map(Reply::Position)
            }
            Request::Disk => {
                let node = self.node.clone();
                blocking(move || Ok(Reply::Disk(disk::usage(&*node).into()))).await
            }
            Request::Sync => {
                self.buffer.sync(&cx).await?;
                boxed(self.node.handle(request, cx)).await
            }
            _ if request.rules().route == Route::Replica => self.reads.read(request, cx).await,
            _ => self.node.handle(request, cx).await,
        }
    }

    async fn buffer_or_write(&self, write: Write, cx: RequestContext) -> Result<Reply> {
        match self.buffer.accepts(&write) && !cx.caller.is_remote_user() {
            true => boxed(self.buffer.push(write, cx)).await.map(Reply::Receipt),
            false => self.node.write(Write { buffered: false, ..write }, cx).await,
        }
    }

    /// Has each denial in a reply name the grant that caused it.
    pub(crate) fn attribute_denials(
        &self,
        reply: Result<Reply>,
        identity: &Identity,
        via: &[String],
    ) -> Result<Reply> {
        let node = &*self.node;
        let attribute = |error: Error| match error.refused() {
            Some(_) => match identity.caller(node.member(), node.view().catalog(), via) {
                Ok(caller) => caller.explain_denial(error, node),
                Err(_) => error,
            },
            None => error,
        };
        let mut reply = reply.map_err(attribute)?;
        if let Reply::Receipt(receipt) = &mut reply {
            receipt.map_rejections(attribute);
        }
        Ok(reply)
    }

    /// The node's status, without the scopes that the caller may not read.
    async fn status(&self, cx: RequestContext) -> Result<Reply> {
        let caller = cx.caller.clone();
        let mut reply = self.node.handle(Request::Status, cx).await?;
        if let Reply::Status(status) = &mut reply {
            status.problem = status.problem.as_deref().map(|problem| caller.redact(problem));
            if !caller.chain.is_empty() {
                status.scopes =
                    status.scopes.intersection(&caller.member.grant.readable().bounds());
            }
        }
        Ok(reply)
    }
}
