//! The interface between the server and a core or an edge.
//!
//! The server never asks which kind of node it serves. Where the two differ, [`Node`] has a method.
//! The defaults are right for a node that holds part of the data and may be offline.

use std::any::Any;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use foreshore_index::Indexes;
use foreshore_model::catalog::Member;
use foreshore_model::feed::Members;
use foreshore_model::{Call, Error, Position, ReadLevel, Result, Timestamp, Write};
use foreshore_net::{Client, FrameReader, FrameWriter, Peer};
use foreshore_protocol::{Context, Enrol, Enrolled, Notice, Reply, Request, Topic};
use foreshore_runtime::task::{JoinError, JoinHandle};
use foreshore_runtime::time::{Instant, timeout_at};
use foreshore_state::{KeyRange, Snapshot, View};
use futures::future::BoxFuture;
use futures::future::join_all;
use tokio::sync::watch;

use crate::{Caller, Dispatcher, Lane, Presence};

pub trait Node: Send + Sync + 'static {
    type Snapshot: Snapshot + Send + Sync + 'static;

    /// For a read that names no level.
    const DEFAULT_READ_LEVEL: ReadLevel = ReadLevel::Local;

    /// The node itself, as it enrolled.
    fn member(&self) -> &Arc<Member>;

    fn views(&self) -> &watch::Receiver<Arc<View<Self::Snapshot>>>;

    /// Changes after each view that has a new catalog, or holds other scopes.
    fn catalog_changes(&self) -> watch::Receiver<()>;

    /// It follows [`Self::views`].
    fn dispatcher(&self) -> &Arc<Dispatcher<Self::Snapshot>>;

    /// The core's time, as well as this node knows it.
    fn now(&self) -> Timestamp;

    /// A view taken after this call holds all that the core had committed by the time returned.
    fn fresh_as_of(&self) -> Option<Timestamp>;

    /// Tells a node whose own feed may be quiet what is needed of that feed.
    fn note_need(&self, _need: Need) {}

    /// Says that the node has opened a feed for an edge, or has closed one.
    fn note_feed(&self, _edge: &str, _is_open: bool) {}

    /// Says for how long a quiet feed has been behind or unacknowledged, which its edge's last report
    /// cannot show. None says that this is over.
    fn note_owed(&self, _edge: &str, _age: Option<Duration>) {}

    /// Whether every view is the latest without asking another node, as for a lone core.
    fn is_always_current(&self) -> bool;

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

    /// Waits until the view has all that is committed now. Returns false at once on a node that
    /// serves offline, and so must not wait for that.
    fn catch_up_with_leader(
        &self,
        _deadline: Instant,
    ) -> impl Future<Output = Result<bool>> + Send {
        std::future::ready(Ok(false))
    }

    /// How much longer than over short links [`Node::catch_up_with_leader`] may take.
    fn time_to_reach_leader(&self) -> Duration {
        Duration::ZERO
    }

    /// Fails as history lost if the node can tell that it will never reach `position`.
    fn check_history(
        &self,
        _position: Position,
        _deadline: Instant,
    ) -> impl Future<Output = Result<()>> + Send {
        std::future::ready(Ok(()))
    }

    /// Whether a namespace or an index that `view` lacks does not exist. If not, it may be new or
    /// outside the node's grant, and the upstream is asked.
    fn has_whole_catalog(&self, _view: &View<Self::Snapshot>) -> bool {
        false
    }

    /// Adds to an upstream's transient error why this node could not answer by itself.
    fn explain_miss(&self, error: Error) -> Error {
        match self.view().held {
            Some(_) => error.context("this edge does not hold what was asked for"),
            None => error.context("this edge has not finished its first copy"),
        }
    }

    /// A client of the node that this one forwards to. Fails fast if there is none.
    fn upstream(&self, deadline: Instant) -> impl Future<Output = Result<Client>> + Send;

    /// The caller's grant is checked where the write is evaluated.
    fn write(
        self: &Arc<Self>,
        write: Write,
        cx: RequestContext,
    ) -> impl Future<Output = Result<Reply>> + Send;

    /// Whether the node decides writes itself, so that those which arrive together can be answered
    /// together. Elsewhere one may wait long for an upstream, and must not hold up the others.
    fn takes_runs(&self) -> bool {
        false
    }

    /// As [`Self::write`] for each write of a run. The replies are in the same order.
    fn write_all(
        self: &Arc<Self>,
        run: Vec<Attempt>,
        cx: RequestContext,
    ) -> impl Future<Output = Vec<Result<Reply>>> + Send {
        join_all(run.into_iter().map(|attempt| {
            let cx = cx.of_attempt(&attempt);
            self.write(attempt.write, cx)
        }))
    }

    /// Answers those calls of a run that are short, in the same order. None is for a call that has had
    /// no effect, and is to be made alone. Their access rules have been applied.
    fn call_all(
        self: &Arc<Self>,
        run: &[(Call, Context)],
        _: RequestContext,
    ) -> impl Future<Output = Vec<Option<Result<Reply>>>> + Send {
        std::future::ready(vec![None; run.len()])
    }

    /// Answers what is neither a read nor a write. The request's access rule has been applied.
    fn handle(
        self: &Arc<Self>,
        request: Request,
        cx: RequestContext,
    ) -> impl Future<Output = Result<Reply>> + Send;

    /// For a peer that the catalog does not cover: has the upstream vouch for it, and asks for its
    /// entry. Nothing has checked a token's name and key yet.
    fn introduce(
        &self,
        _peer: &Peer,
        _deadline: Instant,
    ) -> impl Future<Output = Result<()>> + Send {
        std::future::ready(Ok(()))
    }

    /// Asks for the issuers' entries, and keeps them from now on. Fails if there is nobody to ask.
    fn serve_users(&self, _deadline: Instant) -> impl Future<Output = Result<()>> + Send {
        std::future::ready(Ok(()))
    }

    /// Keeps a member that has been let in covered from now on.
    fn serve(&self, _peer: &Peer) {}

    /// The same for the members that a following edge serves.
    fn serve_through(&self, _edge: &str, _members: &Members) {}

    fn enrol(&self, enrol: Enrol) -> impl Future<Output = Result<Enrolled>> + Send;

    /// Serves a channel that the caller has been authorised to open. Each frame sent is a `Result`.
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

    /// How much more its disk can take before it refuses writes. None if it cannot tell.
    fn spare_disk(&self) -> Option<u64> {
        foreshore_storage::free_bytes(self.dir())
    }

    /// Roughly what the store holds in these ranges, if it can tell without reading them.
    fn approximate_bytes(&self, _ranges: &[KeyRange]) -> Option<u64> {
        None
    }

    fn presence(&self) -> &Presence;

    fn indexes(&self) -> &Arc<Indexes<Self::Snapshot>>;

    fn view(&self) -> Arc<View<Self::Snapshot>> {
        self.views().borrow().clone()
    }
}

/// A reason for an edge to hear more from its upstream than the commits that concern it.
#[derive(Clone, Copy, Debug)]
pub enum Need {
    /// Something waits for this position.
    Position(Position),
    /// A read has allowed this much staleness.
    MaxStale(Duration),
    /// The node has begun to feed an edge, which learns of positions and times only through it.
    FeedOpened,
    FeedClosed,
}

/// A write, with what its request's [`Context`] says of earlier attempts.
#[derive(Debug)]
pub struct Attempt {
    pub write: Write,
    pub heard: Option<u32>,
    pub is_repeat: bool,
}

impl Attempt {
    pub fn new(write: Write, context: &Context) -> Self {
        Self { write, heard: context.heard, is_repeat: context.repeat }
    }
}

/// Who made a request, how fresh its reads must be, its deadline and its priority.
#[derive(Clone, Debug)]
pub struct RequestContext {
    pub caller: Caller,
    pub context: Context,
    pub deadline: Instant,
    pub lane: Lane,
}

impl RequestContext {
    /// For a request that the node makes of its own accord.
    pub fn own(node: &impl Node, deadline: Instant) -> Self {
        let caller = Caller { member: node.member().clone(), chain: Vec::new() };
        Self { caller, context: Context::default(), deadline, lane: Lane::Light }
    }

    /// The context of one write of a run, given that of the run.
    pub fn of_attempt(&self, attempt: &Attempt) -> Self {
        let mut cx = self.clone();
        (cx.context.heard, cx.context.repeat) = (attempt.heard, attempt.is_repeat);
        cx
    }

    pub fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    /// The context to forward with, which names the author and every hop so far, and has a user's token.
    pub fn onward(&self) -> Context {
        let user = self.caller.member.user.as_ref().filter(|_| self.caller.is_remote_user());
        let token = user.and_then(|user| user.token.clone());
        Context { via: self.caller.chain.clone(), token, ..self.context.clone() }
    }
}

/// Has the upstream answer on the caller's behalf.
pub fn forward<'a, N: Node>(
    node: &'a N,
    request: Request,
    cx: &'a RequestContext,
) -> BoxFuture<'a, Result<Reply>> {
    Box::pin(async move {
        node.upstream(cx.deadline).await?.request(request, cx.onward(), cx.time_left()).await
    })
}

/// Boxes a large future that is seldom needed. A plain `Box::pin` would keep its type, and so have
/// it compiled apart from its caller, with another copy of the code that drops what it holds.
#[inline]
pub(crate) fn boxed<'a, F: Future + Send + 'a>(future: F) -> BoxFuture<'a, F::Output> {
    Box::pin(future)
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

/// As [`wait_for`] a view that has reached `position`, which a quiet feed brings only if it is asked.
pub async fn wait_for_position<N: Node>(
    node: &N,
    deadline: Instant,
    position: Position,
) -> Option<Arc<View<N::Snapshot>>> {
    if !node.view().replica.has_reached(position) {
        node.note_need(Need::Position(position));
    }
    wait_for(node, deadline, |view| view.replica.has_reached(position)).await
}

/// Runs disk or CPU work away from the threads that serve the network.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let output = spawn_blocking(Box::new(|| Box::new(work()))).await.map_err(unfinished)?;
    *output.downcast().expect("it is what the work returned")
}

type Output = Box<dyn Any + Send>;

/// The types are erased, or the runtime's code would be compiled again for each kind of work.
fn spawn_blocking(work: Box<dyn FnOnce() -> Output + Send>) -> JoinHandle<Output> {
    foreshore_runtime::task::spawn_blocking(work)
}

fn unfinished(stopped: JoinError) -> Error {
    match stopped.is_panic() {
        true => Error::internal(format!("the request failed on a bug: {stopped}")),
        false => stopping(),
    }
}

pub fn stopping() -> Error {
    Error::unavailable("the node is stopping")
}
