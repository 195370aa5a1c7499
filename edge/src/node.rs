//! The edge as a [`Node`]: the requests that it answers itself, and those that it forwards.
//!
//! Reads are served by `foreshore-server` from the published views. The child modules add the
//! methods for writes, function calls and verification.
//!
//! An `async fn` is compiled again for each place that awaits it, with all that it awaits in turn.
//! So the large ones that have several callers return boxed futures.

mod calls;
mod validation;
mod verify;
mod writes;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use foreshore_edge_replica::{FORKED, Queued, SyncStatus, rows_after};
use foreshore_index::Indexes;
use foreshore_model::catalog::Member;
use foreshore_model::feed::Members;
use foreshore_model::plugin::PluginRequest;
use foreshore_model::{
    Error, OutboxEntry, Position, Result, Role, Rows, Status, Timestamp, Transport, Write, limits,
};
use foreshore_net::{Client, Listener, Peer, Principal, Roaming, Session, UserFolder};
use foreshore_protocol::{
    Context, Enrol, Enrolled, Reply, Request, SERVED_MEMBERS, TypedRequest, requests,
};
use foreshore_runtime::time::{Instant, timeout, timeout_at};
use foreshore_server::{
    CallLimiter, Dispatcher, Need, Node, Presence, RequestContext, blocking, forward,
    wait_for_position,
};
use foreshore_state::{Table, View};
use foreshore_storage::Folder;
use futures::future::{BoxFuture, FutureExt};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::clock::Clock;
use crate::enrolment::enrolled_profile;
use crate::followed_scopes::FollowedScopes;
use crate::followers::Followers;
use crate::functions::Functions;
use crate::options::EdgeOptions;
use crate::prompts::Prompter;
use crate::served::ServedMembers;
use crate::storage::{EdgeSnapshot, damage_notice, lost_writes_notice};
use crate::uplink::Uplink;
use crate::user;
use crate::writer::WriterHandle;

/// How long a request waits for a connection, or for the feed, before the edge counts as offline.
const OFFLINE_TIMEOUT: Duration = Duration::from_secs(1);
/// After this long without a heartbeat, the reported lag is the time since the last one.
pub(crate) const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(3);
/// A request for the status has a quiet feed send a heartbeat, if the last is older than this.
const REFRESH_AFTER: Duration = Duration::from_secs(2);
/// How long it waits for that, beyond two round trips.
const REFRESH_TIMEOUT: Duration = Duration::from_millis(500);

/// The disk space that indexes leave free for the log and the outbox.
const DISK_RESERVE: u64 = 64 << 20;

/// Whether the edge is being fed, and if not, why.
#[derive(Clone, Debug, Default)]
pub(crate) struct LinkStatus {
    pub upstream: Option<String>,
    pub transport: Option<Transport>,
    pub problem: Option<Error>,
}

pub(crate) struct EdgeNode {
    /// Where its files are. For a user's edge, that is inside the folder.
    pub dir: PathBuf,
    /// The writer holds it until it has closed its files.
    pub folder: Weak<Folder>,
    pub client: Client,
    pub clock: Arc<Clock>,
    pub writer: WriterHandle,
    pub wanted: FollowedScopes,
    pub served: ServedMembers,
    pub followers: Mutex<Followers>,
    pub link: Mutex<LinkStatus>,
    pub uplink: watch::Sender<Uplink>,
    pub prompter: Prompter,
    /// See [`Node::relay`].
    pub relay: Mutex<Option<String>>,
    /// The configured ones, in order of preference.
    pub upstreams: Vec<String>,
    /// The position about which the edge is asking an upstream that it may move to. If the question
    /// comes back here, that upstream is fed through this edge.
    pub probe: Mutex<Option<Position>>,
    pub functions: Arc<Functions>,
    pub queueing_call: tokio::sync::Mutex<()>,
    /// For the checks of writes to validated namespaces.
    validations: CallLimiter,
    dispatcher: Arc<Dispatcher<EdgeSnapshot>>,
    presence: Presence,
    indexes: Arc<Indexes<EdgeSnapshot>>,
    member: Arc<Member>,
    /// How many times an upstream has failed, which decides the one to prefer.
    failures: AtomicUsize,
}

impl EdgeNode {
    pub async fn open(
        options: &EdgeOptions,
        folder: Folder,
    ) -> Result<(Arc<Self>, Option<Listener>)> {
        let (mut options, folder) = (options.clone(), Arc::new(folder));
        if options.sign_in.is_some() {
            options.dir = UserFolder::data(&options.dir);
        }
        let options = &options;
        let wanted = FollowedScopes::load(&options.dir, options.subscription())?;
        let served = ServedMembers::load(options)?;
        let (principal, mut member) = match &options.sign_in {
            Some(sign_in) => {
                let (user, member) = user::sign_in(options, sign_in, &folder).await?;
                (Principal::User(user), member)
            }
            None => {
                let profile = enrolled_profile(options).await?;
                (Principal::from(&profile), profile.member().clone())
            }
        };
        let mut listener = None;
        if let Some(listen) = options.listen {
            let profile = match &principal {
                Principal::Member(profile) => profile.clone(),
                Principal::User(_) => (listen.local_profile)(folder.path())?,
            };
            // A caller that shows this key is the edge itself.
            member.key.clone_from(&profile.member().key);
            listener = Some((listen.bind)(&folder, listen.address, &profile)?);
        }
        let (for_writer, held) = (options.clone(), Arc::downgrade(&folder));
        let writer = blocking(move || WriterHandle::start(&for_writer, folder)).await?;
        let functions = Functions::new(&options.dir);
        let metrics = functions.clone();
        let roaming =
            if options.upstreams.is_empty() { Roaming::AmongCores } else { Roaming::Never };
        let node = Self {
            indexes: Indexes::new(
                &options.dir,
                DISK_RESERVE,
                Box::new(move |view, it| metrics.metric(view, it)),
            ),
            dispatcher: Dispatcher::new(writer.views.clone(), options.dispatch_bytes()),
            clock: writer.clock.clone(),
            writer,
            dir: options.dir.clone(),
            folder: held,
            client: Client::for_edge(principal, Vec::new(), roaming),
            wanted,
            served,
            followers: Mutex::new(Followers::new(Instant::now())),
            link: Mutex::default(),
            uplink: watch::Sender::default(),
            prompter: Prompter::default(),
            relay: Mutex::new(options.upstreams.first().map(|_| "any relay that feeds it".into())),
            functions,
            queueing_call: tokio::sync::Mutex::default(),
            validations: CallLimiter::default(),
            presence: Presence::default(),
            member: Arc::new(member),
            upstreams: options.upstreams.clone(),
            probe: Mutex::default(),
            failures: AtomicUsize::new(0),
        };
        node.client.set_addresses(node.addresses());
        let views = node.views().clone();
        node.client.verify_nodes_with(move |peer| {
            let is_retired = views.borrow().catalog().cluster.retired_cores.contains(&peer.key);
            if is_retired {
                Err(Error::unavailable("that core is no longer in the cluster"))
            } else {
                Ok(())
            }
        });
        Ok((Arc::new(node), listener))
    }

    pub async fn close(&self) -> Result<()> {
        self.client.close_for_good().await;
        self.writer.stop();
        self.writer.stopped().await
    }

    /// The configured upstreams, or else the ticket's or the URL's addresses followed by those in the
    /// catalog.
    fn addresses(&self) -> Vec<String> {
        if !self.upstreams.is_empty() {
            return self.upstreams.clone();
        }
        let given = self.client.principal().addresses();
        let learned = self.view().catalog().cluster.clone();
        let others = learned.addresses.iter().filter(|it| !given.contains(it));
        given.iter().chain(others).cloned().collect()
    }

    /// On a user's edge, the only caller is that user.
    fn with_claims(&self, mut cx: RequestContext) -> RequestContext {
        if let Some(user) = self.client.user() {
            cx.caller.member = user::with_claims(&cx.caller.member, user);
        }
        cx
    }

    /// If not, the upstream sends every member, and cannot be asked about one.
    pub fn can_name_members(&self) -> bool {
        self.client.session().is_none_or(|session| session.welcome().has(SERVED_MEMBERS))
    }

    pub fn has_alternatives(&self) -> bool {
        self.addresses().len() > 1
    }

    /// Rotates the addresses, so that an upstream that accepts connections but cannot feed is not
    /// chosen every time.
    pub fn try_another_upstream(&self) {
        let mut addresses = self.addresses();
        if let Some(session) = self.client.session().filter(|_| addresses.len() > 1) {
            let turn = (self.failures.fetch_add(1, Ordering::Relaxed) + 1) % addresses.len();
            addresses.rotate_left(turn);
            session.retire();
        }
        self.client.set_addresses(addresses);
    }

    /// Makes a spare session the edge's own. If that upstream fails, the one after it is tried first.
    pub fn adopt_upstream(&self, spare: Session) {
        let rank = self.upstreams.iter().position(|it| it == spare.dialled());
        self.failures.store(rank.unwrap_or(0), Ordering::Relaxed);
        self.client.set_addresses(self.addresses());
        self.client.adopt(spare);
    }

    pub fn status(&self) -> Status {
        self.status_expecting(self.now())
    }

    /// The status, with a lag that a quiet feed has just confirmed. Otherwise the edge could only give
    /// the age of its last heartbeat, since it cannot tell that silence from a broken link.
    async fn fresh_status(&self, cx: &RequestContext) -> Status {
        let heartbeat = |sync: &SyncStatus| (sync.fresh_as_of, sync.lag);
        let mut sync = self.writer.status.clone();
        let last = heartbeat(&sync.borrow());
        let is_old = last.0 < Some(self.now() - REFRESH_AFTER);
        if let Some(session) = self.client.session().filter(|_| is_old && self.prompter.is_quiet())
        {
            self.prompter.ask_for_heartbeat();
            let wait = (REFRESH_TIMEOUT + 2 * session.rtt()).min(cx.time_left() / 2);
            timeout(wait, sync.wait_for(|sync| heartbeat(sync) != last)).await.ok();
        }
        self.status()
    }

    /// The lag is the last heartbeat's delay, unless that one was already old at `heartbeat_due`.
    pub fn status_expecting(&self, heartbeat_due: Timestamp) -> Status {
        let (view, sync, link) =
            (self.view(), self.writer.status.borrow().clone(), self.link.lock().clone());
        let connected = link.upstream.is_some() && self.client.session().is_some();
        let age = sync.fresh_as_of.map(|as_of| self.now().since(as_of));
        let is_overdue = sync.fresh_as_of <= Some(heartbeat_due - HEARTBEAT_TIMEOUT);
        let own = |scope: &&foreshore_model::Scope| !scope.ns().starts_with(limits::SYSTEM_MARK);
        let fork = match sync.is_recovering_from_fork {
            true => Some(FORKED.to_owned()),
            false => lost_writes_notice(&self.dir),
        };
        let damage = sync.is_damaged.then(|| {
            "its state file is corrupt, so it copies anew as soon as it is connected".to_owned()
        });
        let rejected = (sync.rejected > 0).then(|| {
            format!("the core rejected {} of its writes; see `outbox rejected`", sync.rejected)
        });
        let token = self.client.user().and_then(|it| it.problem(self.now(), link.problem.as_ref()));
        let problems = [token, link.problem.as_ref().map(Error::to_string), fork, damage, rejected];
        let problems =
            Vec::from_iter(problems.into_iter().flatten().chain(damage_notice(&self.dir)));
        Status {
            name: self.member.name.clone(),
            role: Role::Edge,
            fleet: None,
            version: env!("CARGO_PKG_VERSION").into(),
            position: view.held.as_ref().map(|_| view.position()),
            connected,
            upstream: link.upstream,
            transport: link.transport,
            client_transport: None,
            lag: if connected && sync.is_live && !is_overdue { sync.lag } else { age },
            pending: sync.pending,
            rejected: sync.rejected,
            scopes: view.held.iter().flat_map(|held| held.iter()).filter(own).cloned().collect(),
            filtered: view.held_rows().filtered,
            copy: sync.copy,
            is_compiling: self.functions.is_starting(&view),
            problem: (!problems.is_empty()).then(|| problems.join("; ")),
        }
    }

    /// Waits until the entries now in the outbox are decided, and the edge has then reached the
    /// core's position. Both targets are fixed, so later writes cannot delay it for ever.
    pub async fn sync(
        &self,
        RequestContext { caller, deadline, .. }: RequestContext,
    ) -> Result<Position> {
        let last = self.view().pending.span().map(|entries| *entries.end());
        let synced = timeout_at(deadline, async {
            let (mut status, wanted) = (self.writer.status.clone(), self.wanted.subscribe());
            let is_live = |status: &SyncStatus| status.is_live && status.wanted == *wanted.borrow();
            self.wait_for_outbox(last.unwrap_or(0), deadline).await?;
            let head = loop {
                status.wait_for(is_live).await.ok()?;
                match self.head(None, deadline).await {
                    Ok(head) => break head,
                    // A quiet feed may leave the status as it is for a whole interval.
                    Err(_) => {
                        timeout(OFFLINE_TIMEOUT, status.changed()).await.unwrap_or(Ok(())).ok()?;
                    }
                }
            };
            wait_for_position(self, deadline, head).await?;
            status.wait_for(is_live).await.ok().map(|_| self.view().position())
        });
        synced.await.ok().flatten().ok_or_else(|| {
            let status = self.status();
            let problem = self.link.lock().problem.as_ref().map(|it| caller.redact(it.message()));
            let cause = problem.unwrap_or_else(|| "it is still catching up".into());
            Error::unavailable(format!(
                "the edge did not sync in time, with {} in its outbox: {cause}",
                status.pending
            ))
        })
    }

    fn ask_core(&self, request: Request, deadline: Instant) -> BoxFuture<'_, Result<Reply>> {
        Box::pin(async move {
            let upstream = self.upstream(deadline).await?;
            let timeout = deadline.saturating_duration_since(Instant::now());
            upstream.request(request, Context::default(), timeout).await
        })
    }

    async fn answer(&self, request: Request, cx: RequestContext) -> Result<Reply> {
        Ok(match request {
            Request::Call(call) => {
                let mut cx = cx;
                if !call.queue {
                    foreshore_server::freshen_for_call(self, &mut cx).await?;
                }
                self.call(call, cx).await?
            }
            Request::Delay { .. } => self.forward_after_outbox(request, cx).await?,
            Request::Status => Reply::Status(self.fresh_status(&cx).await.into()),
            Request::Sync => {
                let position = self.sync(cx.clone()).await?;
                // So that the next call runs the version that was just deployed. One that takes
                // long to compile is no reason to fail.
                timeout(cx.time_left() / 2, self.functions.compiled(&self.view())).await.ok();
                Reply::Position(position)
            }
            Request::Decision(entry) => Reply::Decided(self.decision(entry, &cx).await?),
            Request::Verify { repair } => {
                Reply::Verification(self.verify(repair, cx.deadline).await?.into())
            }
            Request::Outbox { rejected: false, after } => {
                Reply::Outbox(self.outbox(Table::Outbox, after)?.into())
            }
            Request::Outbox { rejected: true, after } => {
                Reply::Outbox(self.outbox(Table::Rejected, after)?.into())
            }
            Request::Dismiss { entry, retry, request } => {
                Reply::Count(self.writer.dismiss(entry, retry, request).await?)
            }
            Request::PluginRequest(plugin_request) => {
                if let PluginRequest::Logs { plugin, .. } = &plugin_request {
                    self.view().catalog().plugin(plugin)?;
                }
                Reply::PluginReply(self.functions.answer_plugin_request(plugin_request)?.into())
            }
            Request::SetScopes(scopes) => self.wanted.set(scopes.into()).map(|()| Reply::Done)?,
            Request::SetFilteredScopes { scopes, filtered } => {
                self.wanted.set(Rows { whole: scopes, filtered }).map(|()| Reply::Done)?
            }
            _ if request.rules().passes_through_edges() => forward(self, request, &cx).await?,
            _ => return Err(Error::denied("an edge does not forward administration; ask a core")),
        })
    }

    fn outbox(&self, table: Table, after: u64) -> Result<Vec<OutboxEntry>> {
        let (view, mut entries, mut bytes) = (self.view(), Vec::new(), 0);
        for row in rows_after(&view.snapshot, table, after) {
            let (entry, queued) = row?;
            bytes += queued.weight();
            let Queued { author, queued_at, write, call, cause, .. } = queued;
            let call = call.map(|queued| queued.call);
            entries.push(OutboxEntry { entry, author, queued_at, ops: write.ops, call, cause });
            if bytes >= limits::PAGE_BYTES {
                break;
            }
        }
        Ok(entries)
    }
}

impl Node for EdgeNode {
    type Snapshot = EdgeSnapshot;

    fn member(&self) -> &Arc<Member> {
        &self.member
    }

    fn views(&self) -> &watch::Receiver<Arc<View<EdgeSnapshot>>> {
        &self.writer.views
    }

    fn catalog_changes(&self) -> watch::Receiver<()> {
        self.writer.catalog_changes.clone()
    }

    fn dispatcher(&self) -> &Arc<Dispatcher<EdgeSnapshot>> {
        &self.dispatcher
    }

    fn now(&self) -> Timestamp {
        self.clock.now()
    }

    fn fresh_as_of(&self) -> Option<Timestamp> {
        self.writer.status.borrow().fresh_as_of
    }

    fn note_need(&self, need: Need) {
        self.prompter.note(need);
    }

    fn note_feed(&self, edge: &str, is_open: bool) {
        if !foreshore_model::user::is_name(edge) {
            self.followers.lock().note_feed(edge, is_open, Instant::now());
        }
        self.prompter.note(if is_open { Need::FeedOpened } else { Need::FeedClosed });
    }

    fn note_owed(&self, edge: &str, age: Option<Duration>) {
        self.followers.lock().set_owed(edge, age.map(|age| Instant::now() - age));
    }

    fn relay(&self) -> Option<String> {
        self.relay.lock().clone()
    }

    fn dir(&self) -> &Path {
        &self.dir
    }

    fn is_always_current(&self) -> bool {
        false
    }

    async fn head(&self, within: Option<Position>, deadline: Instant) -> Result<Position> {
        if within.is_some() && within == *self.probe.lock() {
            let name = &self.member.name;
            return Err(Error::unavailable(format!("edge {name:?} is changing its upstream")));
        }
        requests::Head::output(self.ask_core(Request::Head { within }, deadline).await?)
    }

    async fn upstream(&self, deadline: Instant) -> Result<Client> {
        match self
            .client
            .connect(OFFLINE_TIMEOUT.min(deadline.saturating_duration_since(Instant::now())))
            .await
        {
            Ok(_) => Ok(self.client.clone()),
            Err(cause) => Err(Error::unavailable(format!("the edge is offline: {cause}"))),
        }
    }

    fn write(
        self: &Arc<Self>,
        write: Write,
        cx: RequestContext,
    ) -> impl Future<Output = Result<Reply>> + Send {
        self.queue_or_forward(write, self.with_claims(cx)).boxed()
    }

    fn handle(
        self: &Arc<Self>,
        request: Request,
        cx: RequestContext,
    ) -> impl Future<Output = Result<Reply>> + Send {
        self.answer(request, self.with_claims(cx)).boxed()
    }

    async fn introduce(&self, peer: &Peer, deadline: Instant) -> Result<()> {
        self.upstream(deadline).await?;
        if self.can_name_members() {
            let Peer { name, role, key } = peer.clone();
            let request = Request::Introduce { name, key, is_edge: role == Role::Edge };
            requests::Introduce::output(self.ask_core(request, deadline).await?)?;
            self.served.add(peer);
        }
        Ok(())
    }

    async fn serve_users(&self, deadline: Instant) -> Result<()> {
        self.upstream(deadline).await?;
        self.served.add_users();
        Ok(())
    }

    fn serve(&self, peer: &Peer) {
        self.served.add(peer);
    }

    fn serve_through(&self, edge: &str, members: &Members) {
        self.served.add_follower(edge, members, self.view().catalog());
    }

    async fn enrol(&self, _: Enrol) -> Result<Enrolled> {
        Err(Error::denied("only a core redeems tickets"))
    }

    fn indexes(&self) -> &Arc<Indexes<EdgeSnapshot>> {
        &self.indexes
    }

    fn presence(&self) -> &Presence {
        &self.presence
    }
}
