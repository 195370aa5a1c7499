//! A member's or a user's connection to a node, made when it is needed and again when it is lost.
//!
//! A request gets one attempt. Whether to repeat it is the caller's choice, so the error says which
//! side of the wire it failed on: `Unavailable` if nothing can have been written, else
//! `OutcomeUnknown`.
//!
//! An `async fn` is compiled again into each crate that awaits it, with all that it awaits in turn.
//! So the methods that are not on every request's path return boxed futures.

mod failover;
mod pipeline;
mod principal;
mod renewal;
mod schedule;
mod sent;
mod session;
mod subscription;
mod switching;
mod target;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use foreshore_model::cluster::NodeUrls;
use foreshore_model::{Error, Result, Timestamp};
use foreshore_protocol::{Context, GetRef, Reply, Request, Topic};
use foreshore_runtime::task::AbortOnDropHandle;
use foreshore_runtime::time::{Instant, sleep_until, timeout, timeout_at};
use foreshore_storage::folder;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::watch;

use failover::Failover;
pub use failover::Roaming;
pub use principal::Principal;
pub use renewal::renewal_delay;
use schedule::Schedule;
pub use sent::Sent;
pub use session::Session;
use session::{NodeVerifier, WeakSession};
pub use subscription::{Channel, Subscription};
use target::Target;

use crate::dial::{Dialler, Sockets, UDP_HEAD_START, no_answer};
use crate::fallbacks::Fallbacks;
use crate::transport;
use crate::trust::{Peer, Profile};
use crate::user::{User, UserFolder, is_refusal};

/// How long an attempt to connect goes on by itself. It outlives its callers, so that even those
/// with short timeouts find a connection in the end.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The longest timeout that a request can carry.
const FOREVER: Duration = Duration::from_millis(u32::MAX as u64);

/// Clones share one connection. Its methods need a tokio runtime.
#[derive(Clone, Debug)]
pub struct Client(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    link: Mutex<Link>,
    failover: Arc<Failover>,
    verifier: Mutex<NodeVerifier>,
    sockets: Mutex<Option<Sockets>>,
    /// Locked after `link`.
    schedule: Mutex<Schedule>,
    /// Whether the last session fell back to a WebSocket. If so, UDP has no head start for the next.
    has_fallen_back: AtomicBool,
    /// All that it has used. One that it has left lasts for as long as a subscription on it does.
    sessions: Mutex<Vec<WeakSession>>,
}

impl Shared {
    fn dialler(&self) -> Dialler {
        let (mut config, schedule) =
            (self.failover.principal.client_config(), self.schedule.lock());
        let (spacing, is_edge) = (schedule.spacing(), schedule.is_edge);
        config.transport_config(transport::for_client(schedule.mtu(), is_edge));
        if let Some(mark) = schedule.mark() {
            mark.apply(&mut config);
        }
        // A node that sheds a fleet's handshakes is silent too, and WebSockets would cost it more.
        let has_fallen_back = self.has_fallen_back.load(Ordering::Relaxed);
        let head_start = if has_fallen_back { Duration::ZERO } else { UDP_HEAD_START + spacing };
        let fallbacks = self.usable_fallbacks().unwrap_or_default();
        let sockets = self.sockets.lock().clone();
        Dialler { config, sockets, spacing, is_edge, user: None, fallbacks, head_start }
    }

    fn usable_fallbacks(&self) -> Option<Arc<Fallbacks>> {
        let may_fall_back = self.failover.may_fall_back && self.sockets.lock().is_none();
        may_fall_back.then(|| self.failover.fallbacks.clone())
    }

    /// The future does not keep the client alive.
    fn open_spare(
        &self,
        mut dialler: Dialler,
        address: &str,
        wait: Duration,
    ) -> BoxFuture<'static, Result<Session>> {
        let (verifier, user) = (self.verifier.lock().clone(), self.user().cloned());
        let address = address.to_owned();
        Box::pin(async move {
            if let Some(user) = user {
                let token = user.token().await?;
                dialler.user = Some((user, token));
            }
            let opened = timeout(wait, Session::open(&dialler, &verifier, &address)).await;
            opened.unwrap_or_else(|_| Err(no_answer(std::slice::from_ref(&address))))
        })
    }

    fn user(&self) -> Option<&User> {
        match &self.failover.principal {
            Principal::Member(_) => None,
            Principal::User(user) => Some(user),
        }
    }

    /// Has the client listen to a new session's notices, and leave it if it falls silent.
    fn start_failover(&self, session: &Session) {
        let (notice, handle) = (session.welcome().notice.as_ref(), session.handle());
        self.has_fallen_back.store(handle.has_fallen_back(), Ordering::Relaxed);
        self.failover.fallbacks.welcomed(&handle.dialled, session.welcome());
        let deferred = notice.and_then(|notice| self.failover.apply_first_notice(notice, handle));
        let failover = Arc::downgrade(&self.failover);
        crate::spawn(failover::run_failover(failover, handle.clone(), deferred));
    }

    /// Makes `session` the one that requests use, and moves it between UDP and a WebSocket as need be.
    fn use_session(self: &Arc<Self>, link: &mut Link, session: Session) {
        let (handle, mut schedule) = (session.handle().clone(), self.schedule.lock());
        schedule.welcomed(session.turn());
        let mut sessions = self.sessions.lock();
        sessions.retain(|it| !it.is_gone());
        sessions.push(session.downgrade());
        *link = Link::Up(session);
        let has_urls = self.usable_fallbacks().is_some_and(|it| !it.of(&handle.dialled).is_empty());
        if has_urls || handle.has_fallen_back() {
            crate::spawn(switching::run(Arc::downgrade(self), handle, schedule.is_edge));
        }
    }

    /// For the task that has dialled. `result` is None if nobody answered.
    fn finish_dial(self: &Arc<Self>, result: Option<Result<Session>>) {
        if let Some(Ok(session)) = &result {
            self.start_failover(session);
        }
        let mut link = self.link.lock();
        // The client may have been closed, and even be dialling anew, since this task last waited.
        if let Link::Dialling { outcome, task } = &*link
            && foreshore_runtime::task::is_current(task)
        {
            let session = match &result {
                Some(Ok(session)) => Some(session.clone()),
                Some(Err(cause)) => {
                    self.schedule.lock().failed(cause, Instant::now());
                    None
                }
                None => {
                    let cause = self.failover.no_answer();
                    self.schedule.lock().unanswered(cause, Instant::now());
                    None
                }
            };
            outcome.send_replace(result);
            match session {
                Some(session) => self.use_session(&mut link, session),
                None => *link = Link::Down,
            }
        }
    }
}

#[derive(Debug)]
enum Link {
    Down,
    /// The channel closes without an outcome if nobody answered.
    Dialling {
        outcome: watch::Sender<Option<Result<Session>>>,
        task: AbortOnDropHandle<()>,
    },
    Up(Session),
}

impl Client {
    /// A client of whichever of `addresses` (`HOST:PORT`, or a WebSocket URL) answers, preferring the earlier.
    pub fn new(principal: impl Into<Principal>, addresses: Vec<String>) -> Self {
        Self::roaming(principal, addresses, Roaming::Never)
    }

    pub fn roaming(
        principal: impl Into<Principal>,
        addresses: Vec<String>,
        roaming: Roaming,
    ) -> Self {
        Self::with_target(principal.into(), Target::Addresses(addresses), roaming)
    }

    /// As [`Self::roaming`], for an edge, of which thousands may follow one node. Once it has
    /// lost a connection, it makes the next only in its turn, whoever asks for it. It also lets other
    /// clients' handshakes go first, and its feeds may become [quiet](Session::set_quiet).
    pub fn for_edge(
        principal: impl Into<Principal>,
        addresses: Vec<String>,
        roaming: Roaming,
    ) -> Self {
        let client = Self::roaming(principal, addresses, roaming);
        *client.0.schedule.lock() = Schedule::for_edge();
        client
    }

    /// For a node's data folder, a client of the node that runs in it, with that node's identity.
    /// For a profile's folder, a client of the profile's addresses.
    pub fn for_folder(dir: impl AsRef<Path>) -> Result<Self> {
        let dir = dir.as_ref();
        if !folder::belongs_to_node(dir) {
            let profile = Profile::load(dir)?;
            return Ok(Self::roaming(&profile, profile.known_addresses(), Roaming::ToLeader));
        }
        Self::for_node_folder(dir)
    }

    /// As [`Self::for_folder`], for a folder that a node has locked and may not have labelled yet.
    pub fn for_node_folder(dir: &Path) -> Result<Self> {
        let is_users = folder::belongs_to_user(dir);
        let profile = if is_users { UserFolder::local(dir) } else { dir.into() };
        if !Profile::exists(&profile) {
            return Err(Error::unavailable(format!(
                "the node in {} has not finished its first start, or takes no connections",
                dir.display()
            )));
        }
        let principal = Principal::Member(Profile::load(profile)?);
        Ok(Self::with_target(principal, Target::Folder(dir.into()), Roaming::Never))
    }

    fn with_target(principal: Principal, target: Target, roaming: Roaming) -> Self {
        let failover = Arc::new(Failover::new(principal, target, roaming));
        Self(Arc::new(Shared {
            link: Mutex::new(Link::Down),
            failover,
            verifier: Mutex::default(),
            sockets: Mutex::default(),
            schedule: Mutex::default(),
            has_fallen_back: AtomicBool::new(false),
            sessions: Mutex::default(),
        }))
    }

    /// From now on, a node whose certificate fails `check` is told nothing and not believed.
    pub fn verify_nodes_with(&self, check: impl Fn(&Peer) -> Result<()> + Send + Sync + 'static) {
        *self.0.verifier.lock() = NodeVerifier(Some(Arc::new(check)));
    }

    /// Makes its further connections on `sockets`. This is for a process with very many clients,
    /// since each socket takes a file, and megabytes of address space for receiving. For the same
    /// reason it does not fall back to WebSockets.
    pub fn share_sockets(&self, sockets: &Sockets) {
        *self.0.sockets.lock() = Some(sockets.clone());
    }

    pub fn principal(&self) -> &Principal {
        &self.0.failover.principal
    }

    /// None for a user.
    pub fn profile(&self) -> Option<&Profile> {
        match self.principal() {
            Principal::Member(profile) => Some(profile),
            Principal::User(_) => None,
        }
    }

    /// None for a member.
    pub fn user(&self) -> Option<&User> {
        self.0.user()
    }

    /// Asks a user's callback for a token at once, and has the node go by it. It connects if need be.
    pub fn renew_token(&self, wait: Duration) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let no_user = || Error::invalid("no user has signed in on this handle");
            let (user, deadline) = (self.user().ok_or_else(no_user)?, deadline(wait));
            timeout_at(deadline, user.fetch_anew()).await.map_err(|_| User::late())??;
            let session = self.session_by(deadline).await?;
            let renewed = session.presented().ok_or_else(no_user)?.renew(&session).await;
            user.note_renewal(renewed.clone().err());
            renewed
        })
    }

    /// Changes where to connect. A live session stays until it is lost or closed.
    pub fn set_addresses(&self, addresses: Vec<String>) {
        self.0.failover.set_addresses(addresses);
    }

    /// How long an [edge](Self::for_edge) waits before it replaces a connection. Zero for any other.
    pub fn turn(&self) -> Duration {
        self.0.schedule.lock().turn()
    }

    /// The live session, if there is one.
    pub fn session(&self) -> Option<Session> {
        match &*self.0.link.lock() {
            Link::Up(session) if session.is_open() => Some(session.clone()),
            _ => None,
        }
    }

    /// The live session, or a new one. A refusal comes back at once; silence, after `timeout`. If the
    /// last refusal said when to come back, this waits until then.
    pub async fn connect(&self, timeout: Duration) -> Result<Session> {
        match self.session() {
            Some(session) => Ok(session),
            None => self.session_by(deadline(timeout)).await,
        }
    }

    /// A second connection, to `address`. The client's requests do not use it unless it is
    /// [adopted](Self::adopt).
    pub fn open_spare<'a>(
        &'a self,
        address: &'a str,
        wait: Duration,
    ) -> BoxFuture<'a, Result<Session>> {
        self.0.open_spare(self.0.dialler(), address, wait)
    }

    /// For an edge whose `session` has fallen back to a WebSocket: a spare one to the same node, once UDP
    /// works again. For any other session it never resolves. Other clients go back by themselves.
    pub fn find_udp<'a>(&'a self, session: &'a Session) -> BoxFuture<'a, Session> {
        let client = Arc::downgrade(&self.0);
        Box::pin(async move { switching::find_udp(&client, session.handle()).await })
    }

    /// The URLs that nodes have told this client of.
    pub fn node_urls(&self) -> NodeUrls {
        self.0.failover.fallbacks.learned()
    }

    /// Sends all further requests on a spare session. Those in flight finish where they are.
    pub fn adopt(&self, spare: Session) {
        self.0.start_failover(&spare);
        self.0.use_session(&mut self.0.link.lock(), spare);
    }

    /// Sends a request once, pipelined with all others, and waits for its reply.
    pub async fn request(
        &self,
        request: Request,
        context: Context,
        timeout: Duration,
    ) -> Result<Reply> {
        self.send(&request, &context, deadline(timeout)).await?.reply().await
    }

    /// The first half of [`Self::request`].
    pub async fn send(
        &self,
        request: &Request,
        context: &Context,
        deadline: Instant,
    ) -> Result<Sent> {
        let session = self.session_by(deadline).await?;
        send_on(session, request, context, deadline.saturating_duration_since(Instant::now()))
    }

    /// As [`Self::send`], without waiting. None if nothing was sent: that has to connect, or say why not.
    pub fn send_now(
        &self,
        request: &Request,
        context: &Context,
        timeout: Duration,
    ) -> Option<Sent> {
        send_on(self.presumed_session()?, request, context, timeout.min(FOREVER)).ok()
    }

    /// As [`Self::send_now`], for a get.
    pub fn send_get(&self, get: GetRef<'_>, context: &Context, timeout: Duration) -> Option<Sent> {
        let (session, timeout) = (self.presumed_session()?, timeout.min(FOREVER));
        let outgoing = session.encode_get(get, context, timeout).ok()?;
        Sent::new(session, outgoing, timeout).ok()
    }

    /// The core's time, as the node last connected to gave it. None if that connection has ended.
    pub fn now(&self) -> Option<Timestamp> {
        match &*self.0.link.lock() {
            Link::Up(session) if !session.is_known_closed() => Some(session.now()),
            _ => None,
        }
    }

    /// Like [`Self::request`], on a stream of its own, where no other request can hold it up.
    pub fn request_aside(
        &self,
        request: Request,
        context: Context,
        timeout: Duration,
    ) -> BoxFuture<'_, Result<Reply>> {
        Box::pin(async move {
            let (writes, deadline) = (request.writes(), deadline(timeout));
            self.subscribe(request, context, timeout).await?.only_reply(writes, deadline).await
        })
    }

    /// Sends a request that has many replies. `timeout` is for starting it; the node's objection,
    /// if it has one, is the first of them.
    pub fn subscribe(
        &self,
        request: Request,
        context: Context,
        timeout: Duration,
    ) -> BoxFuture<'_, Result<Subscription>> {
        Box::pin(async move {
            let deadline = deadline(timeout);
            Subscription::open(self.session_by(deadline).await?, &request, &context, deadline).await
        })
    }

    /// Opens a stream on which both sides then send frames of the topic's own.
    pub async fn open_channel(&self, topic: Topic, timeout: Duration) -> Result<Channel> {
        let opening = self.subscribe(Request::OpenChannel(topic), Context::default(), timeout);
        opening.await.map(Subscription::into_channel)
    }

    /// Ends the connection and tells the node, failing what is in flight. A later request would
    /// connect again.
    pub async fn close(&self) {
        let link = std::mem::replace(&mut *self.0.link.lock(), Link::Down);
        let sessions = std::mem::take(&mut *self.0.sessions.lock());
        match link {
            Link::Up(session) => session.close_and_flush().await,
            Link::Dialling { outcome, .. } => {
                outcome.send_replace(Some(Err(Error::unavailable("the client was closed"))));
            }
            Link::Down => {}
        }
        sessions.iter().filter_map(WeakSession::upgrade).for_each(|session| session.close());
    }

    /// As [`Self::close`]. A user's token and callback are dropped too, so it cannot connect again.
    pub async fn close_for_good(&self) {
        if let Some(user) = self.user() {
            user.sign_out();
        }
        self.close().await;
    }

    /// Cheaper than [`Self::session`], and at most a moment behind it.
    fn presumed_session(&self) -> Option<Session> {
        match &*self.0.link.lock() {
            Link::Up(session) if !session.is_known_closed() => Some(session.clone()),
            _ => None,
        }
    }

    async fn session_by(&self, deadline: Instant) -> Result<Session> {
        match self.presumed_session() {
            Some(session) => Ok(session),
            None => self.new_session_by(deadline).await,
        }
    }

    fn new_session_by(&self, deadline: Instant) -> BoxFuture<'_, Result<Session>> {
        Box::pin(self.wait_for_dial(deadline))
    }

    async fn wait_for_dial(&self, deadline: Instant) -> Result<Session> {
        loop {
            let mut attempt = {
                let mut link = self.0.link.lock();
                match &*link {
                    Link::Up(session) if !session.is_known_closed() => return Ok(session.clone()),
                    Link::Dialling { outcome, task } if !task.is_finished() => outcome.subscribe(),
                    other => {
                        if let Link::Up(lost) = other
                            && !lost.is_out_of_turn()
                        {
                            self.0.schedule.lock().lost(Instant::now(), lost.time_waited());
                        }
                        let (outcome, attempt) = watch::channel(None);
                        let task = crate::spawn(dial(&self.0));
                        *link = Link::Dialling { outcome, task: AbortOnDropHandle::new(task) };
                        attempt
                    }
                }
            };
            if timeout_at(deadline, attempt.changed()).await.is_err() {
                let hold = self.0.schedule.lock().hold(Instant::now());
                let late = || self.user().filter(|user| user.is_fetching()).map(|_| User::late());
                let cause = hold.map(|(_, cause)| cause).or_else(late);
                return Err(cause.unwrap_or_else(|| self.0.failover.no_answer()));
            }
            if let Some(outcome) = &*attempt.borrow() {
                return outcome.clone();
            }
        }
    }
}

/// For a spare session. On any other, use the client's methods, which connect again if need be.
impl Session {
    /// As [`Client::request`].
    pub fn request(&self, request: Request, timeout: Duration) -> BoxFuture<'_, Result<Reply>> {
        Box::pin(async move {
            let mut sent = send_on(self.clone(), &request, &Context::default(), timeout)?;
            sent.reply().await
        })
    }

    /// As [`Client::send`], for a request that must go to this node.
    pub fn start(&self, request: &Request, context: &Context, timeout: Duration) -> Result<Sent> {
        send_on(self.clone(), request, context, timeout)
    }

    /// As [`Client::subscribe`].
    pub fn subscribe(
        &self,
        request: Request,
        timeout: Duration,
    ) -> BoxFuture<'_, Result<Subscription>> {
        Box::pin(async move {
            Subscription::open(self.clone(), &request, &Context::default(), deadline(timeout)).await
        })
    }
}

fn send_on(session: Session, request: &Request, context: &Context, left: Duration) -> Result<Sent> {
    if request.takes_over_its_stream() {
        return Err(Error::invalid("a watch or a feed needs a subscription"));
    }
    let outgoing = session.encode(request, context, left)?;
    Sent::new(session, outgoing, left)
}

/// One attempt to connect, on behalf of everyone who is waiting. It does not keep the client alive.
fn dial(client: &Arc<Shared>) -> impl Future<Output = ()> + Send + use<> {
    let (dialler, verifier) = (client.dialler(), client.verifier.lock().clone());
    let (hold, user) = (client.schedule.lock().hold(Instant::now()), client.user().cloned());
    let (target, client) = (client.failover.target.subscribe(), Arc::downgrade(client));
    async move {
        if let Some((until, _)) = hold {
            sleep_until(until).await;
        }
        let result = connect(dialler, verifier, target, user).await;
        if let Some(client) = client.upgrade() {
            client.finish_dial(result);
        }
    }
}

/// None if nobody answered. If a user's token is refused though it was good before, this tries again
/// with a fresh one.
async fn connect(
    mut dialler: Dialler,
    verifier: NodeVerifier,
    target: watch::Receiver<Target>,
    user: Option<User>,
) -> Option<Result<Session>> {
    loop {
        if let Some(user) = &user {
            match user.token().await {
                Ok(token) => dialler.user = Some((user.clone(), token)),
                Err(failure) => return Some(Err(failure)),
            }
        }
        let connecting = target::connect(&dialler, &verifier, target.clone());
        let result = timeout(CONNECT_TIMEOUT, connecting).await.ok()?;
        match (&result, &dialler.user) {
            (Err(error), Some((user, token))) if is_refusal(error) && user.refused(token) => {}
            _ => return Some(result),
        }
    }
}

fn deadline(timeout: Duration) -> Instant {
    Instant::now() + timeout.min(FOREVER)
}
