//! The one way in for requests, whether they come over the network or from the embedding application.

use std::sync::Arc;
use std::time::Duration;

use foreshore_model::catalog::Member;
use foreshore_model::{Error, ReadLevel, Result, Role, Timestamp, Write, cluster};
use foreshore_protocol::{Context, Reply, Request};
use foreshore_state::View;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use crate::buffer::Buffer;
use crate::node::catch_up;
use crate::{
    Caller, Identity, Lane, LogRangeCache, Meters, Node, RequestContext, blocking, disk, wait_for,
};

/// Scans take turns in slices, so that many of them cannot crowd out point reads and writes.
const CONCURRENT_SCANS: usize = 4;
/// How long a node waits to hear of a member that it does not know, who may have just enrolled.
const NEW_MEMBER_PATIENCE: Duration = Duration::from_secs(2);

pub struct Service<N> {
    pub node: Arc<N>,
    pub(crate) scans: Arc<Semaphore>,
    /// One for each processor. More would finish no sooner, and would slow everything else.
    pub(crate) searches: Arc<Semaphore>,
    pub(crate) log_ranges: LogRangeCache,
    pub(crate) meters: Arc<Meters>,
    pub(crate) buffer: Arc<Buffer>,
}

impl<N: Node> Service<N> {
    pub fn new(node: Arc<N>) -> Arc<Self> {
        let processors = std::thread::available_parallelism().map_or(1, usize::from);
        let [scans, searches] =
            [CONCURRENT_SCANS, processors].map(|turns| Arc::new(Semaphore::new(turns)));
        let (log_ranges, meters, buffer) = Default::default();
        Arc::new(Self { node, scans, searches, log_ranges, meters, buffer })
    }

    /// Request ids are judged by commit time, which a clock set back leaves ahead.
    pub(crate) fn request_time(&self) -> Timestamp {
        self.node.now().max(self.node.view().replica.time)
    }

    /// Passes a member that this node serves.
    pub(crate) async fn identify(&self, identity: Identity) -> Result<Identity> {
        let node = &*self.node;
        let member = |view: &View<_>| identity.member(node.member(), view.catalog());
        let deadline = Instant::now() + NEW_MEMBER_PATIENCE;
        // Other cores are let in, since it takes them to recover.
        if node.is_recovering() && matches!(&identity, Identity::Peer(it) if it.role != Role::Core)
        {
            catch_up(node, deadline).await?;
        }
        if !node.is_core() {
            wait_for(node, deadline, |view| member(view).is_ok()).await;
        } else if member(&node.view()).is_err_and(|error| error != cluster::shut_out()) {
            catch_up(node, deadline).await?;
        }
        self.member(&identity).map(|_| identity)
    }

    pub(crate) fn member(&self, identity: &Identity) -> Result<Arc<Member>> {
        let view = self.node.view();
        identity.member(self.node.member(), view.catalog()).map_err(|error| match view.held {
            Some(_) => error,
            None => Error::unavailable("this edge has not finished its first copy"),
        })
    }

    pub(crate) async fn request_context(
        &self,
        identity: &Identity,
        context: Context,
        deadline: Instant,
        lane: Lane,
    ) -> Result<RequestContext> {
        let node = &*self.node;
        let identify = || identity.caller(node.member(), node.view().catalog(), &context.via);
        let caller = match identify() {
            // The author may be newer than this core's view.
            Err(_) if node.is_core() && !context.via.is_empty() => {
                Box::pin(catch_up(node, deadline)).await?;
                identify()?
            }
            caller => caller?,
        };
        Ok(RequestContext { caller, context, deadline, lane })
    }

    /// As [`Service::answer`], in a fraction of the memory.
    pub(crate) async fn write(
        &self,
        identity: &Identity,
        write: Write,
        context: Context,
        deadline: Instant,
        lane: Lane,
    ) -> Result<Reply> {
        let lane = if write.priority.is_foreground() { lane } else { Lane::Background };
        let cx = self.request_context(identity, context, deadline, lane).await?;
        let relayed = self.if_relayed(&cx);
        self.attributed(self.take_write(write, cx).await, relayed)
    }

    /// The caller, if an edge's grant bounds the request besides the author's.
    fn if_relayed(&self, cx: &RequestContext) -> Option<Caller> {
        (!self.node.is_core() || cx.caller.chain.len() > 1).then(|| cx.caller.clone())
    }

    /// Has each denial in a reply name the grant that caused it.
    fn attributed(&self, reply: Result<Reply>, relayed: Option<Caller>) -> Result<Reply> {
        let Some(caller) = relayed else { return reply };
        let attribute = |error| caller.attribute(error, &*self.node);
        let mut reply = reply.map_err(attribute)?;
        if let Reply::Receipt(receipt) = &mut reply {
            receipt.map_rejections(attribute);
        }
        Ok(reply)
    }

    async fn take_write(&self, write: Write, cx: RequestContext) -> Result<Reply> {
        match self.can_buffer(&write) {
            true => Box::pin(self.buffer(write, cx)).await.map(Reply::Receipt),
            false => self.node.write(Write { buffered: false, ..write }, cx).await,
        }
    }

    pub async fn answer(
        &self,
        identity: &Identity,
        request: Request,
        context: Context,
        deadline: Instant,
        lane: Lane,
    ) -> Result<Reply> {
        let lane = if request.is_bulk() { Lane::Background } else { lane };
        let cx = self.request_context(identity, context, deadline, lane).await?;
        let relayed = self.if_relayed(&cx);
        self.attributed(self.dispatch(identity, request, cx).await, relayed)
    }

    async fn dispatch(
        &self,
        identity: &Identity,
        request: Request,
        mut cx: RequestContext,
    ) -> Result<Reply> {
        cx.caller.authorise(request.rules().access, identity)?;
        match request {
            Request::Get(_)
            | Request::Query(_)
            | Request::Aggregate(_)
            | Request::GetChunk(_)
            | Request::Namespace(_)
            | Request::Namespaces
            | Request::Plugins => self.read(request, cx).await,
            Request::Write(write) => self.take_write(write, cx).await,
            // Boxed, or every request would move futures of their size.
            Request::Search(search) => Box::pin(self.search(search, cx)).await,
            Request::Indexes => Box::pin(self.index_statuses(cx)).await,
            Request::Head { within } => {
                self.node.head(within, cx.deadline).await.map(Reply::Position)
            }
            request => {
                if matches!(request, Request::Disk) {
                    let node = self.node.clone();
                    return blocking(move || Ok(Reply::Disk(disk::usage(&*node)))).await;
                }
                if matches!(request, Request::Sync) {
                    self.sync_buffer(&cx).await?;
                }
                if matches!(request, Request::Status) {
                    return Box::pin(self.status(cx)).await;
                }
                if matches!(&request, Request::Call(call) if !call.queue && !self.node.is_core()) {
                    Box::pin(self.freshen_for_call(&mut cx)).await?;
                }
                self.node.handle(request, cx).await
            }
        }
    }

    /// The node's status, without the scopes that the caller may not read.
    async fn status(&self, cx: RequestContext) -> Result<Reply> {
        let caller = cx.caller.clone();
        let mut reply = self.node.handle(Request::Status, cx).await?;
        if let Reply::Status(status) = &mut reply {
            status.problem = status.problem.as_deref().map(|problem| caller.redact(problem));
            if !caller.chain.is_empty() {
                status.scopes = status.scopes.intersection(&caller.member.grant.read);
            }
        }
        Ok(reply)
    }

    /// An edge may answer a call that only reads, if it is as fresh as a read would have to be.
    /// Otherwise the call is marked as the core's.
    async fn freshen_for_call(&self, cx: &mut RequestContext) -> Result<()> {
        let is_for_core = cx.context.level == Some(ReadLevel::Latest);
        if !is_for_core && self.fresh_view(None, cx).await?.is_none() {
            cx.context.level = Some(ReadLevel::Latest);
        }
        Ok(())
    }
}
