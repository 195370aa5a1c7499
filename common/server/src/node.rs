//! The seam between what all nodes share and what a core or an edge does its own way.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use foreshore_index::Indexes;
use foreshore_model::catalog::Member;
use foreshore_model::{Error, Position, Result, Role, Timestamp, Write};
use foreshore_net::{Client, FrameReader, FrameWriter};
use foreshore_protocol::{Context, Enrol, Enrolled, Notice, Reply, Request, Topic};
use foreshore_state::{KeyRange, Snapshot, View};
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use crate::{Caller, Presence};

pub trait Node: Send + Sync + 'static {
    type Snapshot: Snapshot + Send + Sync + 'static;

    /// The node itself, as it enrolled.
    fn member(&self) -> &Arc<Member>;

    fn views(&self) -> &watch::Receiver<Arc<View<Self::Snapshot>>>;

    /// The core's time, as well as this node knows it.
    fn now(&self) -> Timestamp;

    /// A view taken after this call holds all that the core had committed by the time returned.
    fn fresh_as_of(&self) -> Option<Timestamp>;

    /// Whether every view is the latest, with no one to ask.
    fn is_latest(&self) -> bool;

    /// Whether the view may be older than one that the node showed before it last stopped. Until it
    /// has caught up, the node may neither answer nor authorise from it.
    fn is_recovering(&self) -> bool {
        false
    }

    /// The core's newest position. Fails as history lost if `within` is not in the core's history.
    fn head(
        &self,
        within: Option<Position>,
        deadline: Instant,
    ) -> impl Future<Output = Result<Position>> + Send;

    /// The way to a node that knows more. Fails fast if there is none.
    fn upstream(&self, deadline: Instant) -> impl Future<Output = Result<Client>> + Send;

    /// The caller's grant is checked where the write is evaluated.
    fn write(
        self: &Arc<Self>,
        write: Write,
        cx: RequestContext,
    ) -> impl Future<Output = Result<Reply>> + Send;

    /// Answers what is neither a read nor a write. The caller's grant has been checked as far as the request tells.
    fn handle(
        self: &Arc<Self>,
        request: Request,
        cx: RequestContext,
    ) -> impl Future<Output = Result<Reply>> + Send;

    fn enrol(&self, enrol: Enrol) -> impl Future<Output = Result<Enrolled>> + Send;

    /// Carries on a conversation that the caller may have. Each frame that it sends is a `Result`.
    fn open_channel(
        self: &Arc<Self>,
        _topic: Topic,
        _reader: &mut FrameReader,
        _writer: &mut FrameWriter,
    ) -> impl Future<Output = Result<()>> + Send {
        std::future::ready(Err(Error::invalid("this is for a core, and the node is an edge")))
    }

    /// What callers are to be told of other nodes, if this one knows of any.
    fn notices(&self) -> Option<watch::Receiver<Notice>> {
        None
    }

    /// How a message names the relay that feeds this node, if one does or may.
    fn relay(&self) -> Option<String> {
        None
    }

    fn dir(&self) -> &Path;

    /// Roughly what the store holds in these ranges, or zero if it cannot tell without reading them.
    fn approximate_bytes(&self, _ranges: &[KeyRange]) -> u64 {
        0
    }

    fn presence(&self) -> &Presence;

    fn indexes(&self) -> &Arc<Indexes<Self::Snapshot>>;

    fn view(&self) -> Arc<View<Self::Snapshot>> {
        self.views().borrow().clone()
    }

    fn is_core(&self) -> bool {
        self.member().role == Role::Core
    }
}

/// The circumstances of one request.
#[derive(Clone, Debug)]
pub struct RequestContext {
    pub caller: Caller,
    pub context: Context,
    pub deadline: Instant,
    pub lane: Lane,
}

/// Where a request stands in the queue for the sequencer, soonest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// From a client that has little else in flight.
    Light,
    Heavy,
    Background,
}

impl RequestContext {
    /// For a request that the node makes of its own accord.
    pub fn own(node: &impl Node, deadline: Instant) -> Self {
        let caller = Caller { member: node.member().clone(), chain: Vec::new() };
        Self { caller, context: Context::default(), deadline, lane: Lane::Light }
    }

    pub fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    /// The context to forward with, which names the author and every hop so far.
    pub fn onward(&self) -> Context {
        Context { via: self.caller.chain.clone(), ..self.context.clone() }
    }
}

/// Has the upstream answer on the caller's behalf.
pub async fn forward<N: Node>(node: &N, request: Request, cx: &RequestContext) -> Result<Reply> {
    node.upstream(cx.deadline).await?.request(request, cx.onward(), cx.time_left()).await
}

/// The first view that passes `test`, unless the deadline comes first or the node stops.
pub async fn wait_for<N: Node>(
    node: &N,
    deadline: Instant,
    mut test: impl FnMut(&View<N::Snapshot>) -> bool + Send,
) -> Option<Arc<View<N::Snapshot>>> {
    let mut views = node.views().clone();
    let passed = timeout_at(deadline, views.wait_for(|view| test(view))).await;
    Some(passed.ok()?.ok()?.clone())
}

/// Waits until a core shows all that is committed now.
pub(crate) async fn catch_up<N: Node>(node: &N, deadline: Instant) -> Result<()> {
    let head = node.head(None, deadline).await?;
    let caught_up = wait_for(node, deadline, |view| view.replica.has_reached(head)).await;
    caught_up.map(drop).ok_or_else(|| Error::unavailable("this core is still catching up"))
}

/// Runs disk or CPU work away from the threads that serve the network.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|stopped| match stopped.is_panic() {
        true => Err(Error::internal(format!("the request failed on a bug: {stopped}"))),
        false => Err(stopping()),
    })
}

pub fn stopping() -> Error {
    Error::unavailable("the node is stopping")
}
