//! The core as the shared server sees it: the table from each request to its handler.
//!
//! `handle` answers what any core can, and `answer_as_leader` what only the leader can. The handlers
//! live in the group, its duties, the cluster and backups, none of which knows this type.

use std::future::ready;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use foreshore_index::Indexes;
use foreshore_model::admin::Admin;
use foreshore_model::catalog::Member;
use foreshore_model::cluster::ClusterChange;
use foreshore_model::plugin::{PluginReply, PluginRequest};
use foreshore_model::{
    Call, Error, Position, ReadLevel, Result, Role, Scopes, Status, Timestamp, Write,
};
use foreshore_net::{Authority, Client, FrameReader, FrameWriter, urls_at};
use foreshore_protocol::{Context, Enrol, Enrolled, Notice, Reply, Request, Route, Topic};
use foreshore_server::{Attempt, Dispatcher, Node, Presence, RequestContext, blocking, digests};
use foreshore_state::{KeyRange, View};
use futures::future::join_all;
use futures::{FutureExt, TryFutureExt};
use tokio::sync::watch;
use tokio::time::Instant;

use crate::backup::{self, LocalCore};
use crate::clock::Clock;
use crate::cluster::ClusterState;
use crate::group::duties::delayed::DelayedTasks;
use crate::group::duties::issuers::Issuers;
use crate::group::duties::sinks::Sinks;
use crate::group::duties::sweeper::Sweeper;
use crate::group::raft::{Consensus, NodeInfo, Peers};
use crate::group::rocks::RocksSnapshot;
use crate::group::{Group, INTERNAL_TIMEOUT};
use crate::options::CoreOptions;

/// Timeout for an enrolment, which takes up a handshake slot for a peer that is not authenticated.
const ENROLMENT_TIMEOUT: Duration = Duration::from_secs(8);
const NOT_ACTIVATED: &str = "this cluster was restored, so its sinks, delayed tasks and scheduled \
                             backups are held; if it is the real one, run `cluster activate`";

pub(crate) struct CoreNode {
    pub group: Arc<Group>,
    pub consensus: Consensus,
    pub cluster: Arc<ClusterState>,
    pub sweeper: Sweeper,
    pub delayed: Arc<DelayedTasks>,
    pub sinks: Arc<Sinks>,
    pub issuers: Arc<Issuers>,
    pub backups: Arc<backup::Progress>,
    authority: Arc<Authority>,
    indexes: Arc<Indexes<RocksSnapshot>>,
    dir: PathBuf,
}

impl CoreNode {
    pub fn new(
        options: &CoreOptions,
        consensus: Consensus,
        peers: Peers,
        info: NodeInfo,
        clock: Arc<Clock>,
        authority: Authority,
        member: Member,
    ) -> Result<Arc<Self>> {
        let dir = &options.dir;
        let dispatch_bytes = options.dispatch_bytes();
        let group =
            Arc::new(Group::start(dir, consensus.clone(), clock.clone(), member, dispatch_bytes)?);
        let delayed = Arc::new(DelayedTasks::new(group.clone()));
        let sinks = Arc::new(Sinks::new(group.clone()));
        let backups = Arc::new(backup::Progress::default());
        let issuers = Arc::new(Issuers::new(group.clone()));
        let sources =
            (group.clone(), backups.clone(), sinks.clone(), delayed.clone(), issuers.clone());
        let problems = move || {
            let (group, backups, sinks, delayed, issuers) = &sources;
            let inactive = group.awaits_activation().then(|| NOT_ACTIVATED.into());
            let tokens = group.expiring_tokens();
            [
                inactive,
                backups.problem(),
                sinks.problem(),
                delayed.problem(),
                tokens,
                issuers.problem(),
            ]
            .into_iter()
            .flatten()
            .collect()
        };
        let address = info.address.clone();
        let cluster =
            ClusterState::new(dir, group.clone(), consensus.clone(), peers, info, clock, problems);
        cluster.note_urls(&address, &urls_at(&address, &options.urls));
        let plugins = group.plugins().clone();
        Ok(Arc::new(Self {
            indexes: Indexes::new(
                dir,
                options.disk_reserve,
                Box::new(move |view, it| foreshore_index::custom_metric(&plugins, view, it)),
            ),
            sweeper: Sweeper::new(group.clone()),
            cluster: Arc::new(cluster),
            authority: Arc::new(authority),
            dir: dir.clone(),
            group,
            consensus,
            delayed,
            sinks,
            issuers,
            backups,
        }))
    }

    pub fn backup_source(&self) -> LocalCore {
        LocalCore {
            group: self.group.clone(),
            consensus: self.consensus.clone(),
            cluster: self.cluster.clone(),
            authority: self.authority.clone(),
            dir: self.dir.clone(),
        }
    }

    async fn answer_plugin_request(
        &self,
        plugin_request: PluginRequest,
        deadline: Instant,
    ) -> Result<PluginReply> {
        Ok(match plugin_request {
            PluginRequest::Compact { ns } => {
                PluginReply::Compacted(self.sweeper.compact(&ns, deadline).await?.into())
            }
            PluginRequest::DryRun { ns, policy } => {
                PluginReply::Compacted(self.sweeper.dry_run(&ns, policy, deadline).await?.into())
            }
            PluginRequest::Usage => PluginReply::Usage(self.group.plugins().usage()),
            PluginRequest::Logs { plugin, after } => {
                self.view().catalog().plugin(&plugin)?;
                PluginReply::Logs(self.group.plugins().logs(&plugin, after))
            }
        })
    }

    fn status(&self, cx: &RequestContext) -> Status {
        let (membership, lag) =
            (self.consensus.membership(), self.fresh_as_of().map(|at| self.now().since(at)));
        let leader = membership.leader.filter(|_| !self.cluster.is_cut_off());
        let follows = leader.filter(|id| *id != self.consensus.id());
        Status {
            name: self.member().name.clone(),
            role: Role::Core,
            version: env!("CARGO_PKG_VERSION").into(),
            position: Some(self.view().position()),
            connected: leader.is_some(),
            upstream: follows
                .and_then(|id| membership.nodes.get(&id))
                .map(|info| info.address.clone()),
            transport: None,
            client_transport: None,
            lag: if self.is_always_current() { Some(Duration::ZERO) } else { lag },
            pending: 0,
            rejected: 0,
            scopes: Scopes::all(),
            filtered: Default::default(),
            copy: None,
            is_compiling: false,
            problem: self.cluster.problem(),
            fleet: cx.caller.member.role.administers().then(|| self.cluster.fleet()),
        }
    }

    async fn route(self: &Arc<Self>, request: Request, cx: RequestContext) -> Result<Reply> {
        let request = match request {
            Request::ChangeCluster(change) => {
                Request::ChangeCluster(self.cluster.resolve_successor(change).await?)
            }
            request => request,
        };
        self.cluster.at_leader(request, cx, |request, cx| self.answer_as_leader(request, cx)).await
    }

    /// As [`Self::route`], without room for the state of every other kind of request. `failed_here`
    /// is the error of an attempt that this core has already made as the leader.
    fn route_write(
        &self,
        write: Write,
        cx: RequestContext,
        failed_here: Option<Error>,
    ) -> impl Future<Output = Result<Reply>> {
        self.cluster.at_leader_after(failed_here, Request::Write(write), cx, |request, cx| {
            let Request::Write(write) = request else { unreachable!("it is the request given") };
            self.group.commit_write(write, cx).map_ok(Reply::Receipt)
        })
    }

    async fn confirm_leader(&self, cx: &RequestContext) -> Result<()> {
        self.cluster.confirmed_head(None, cx.deadline).await?;
        self.cluster.check_grant_is_current(cx)
    }

    /// As [`Node::call_all`], for a core that is one of several voters.
    async fn call_all_as_leader(
        self: &Arc<Self>,
        run: &[(Call, Context)],
        cx: RequestContext,
    ) -> Vec<Option<Result<Reply>>> {
        if self.cluster.unless_cut_off(false, self.confirm_leader(&cx)).await.is_err() {
            return vec![None; run.len()];
        }
        let outcomes = self.cluster.unless_cut_off(true, self.group.call_short(run, &cx).map(Ok));
        let outcomes = outcomes.await.unwrap_or_else(|error| vec![Some(Err(error)); run.len()]);
        let replies =
            outcomes.into_iter().zip(run).map(|(outcome, (call, context))| match outcome {
                // Another core may lead by now.
                Some(Err(error)) if error.is_transient() => {
                    let cx = RequestContext { context: context.clone(), ..cx.clone() };
                    let (call, here) =
                        (Request::Call(call.clone()), |it, cx| self.answer_as_leader(it, cx));
                    self.cluster
                        .at_leader_after(Some(error), call, cx, here)
                        .map(Some)
                        .boxed()
                        .left_future()
                }
                outcome => ready(outcome.map(|it| it.map(Reply::Called))).right_future(),
            });
        join_all(Vec::from_iter(replies)).await
    }

    /// Answers what only the leader can.
    async fn answer_as_leader(
        self: &Arc<Self>,
        request: Request,
        cx: RequestContext,
    ) -> Result<Reply> {
        if request.rules().route == Route::ConfirmedLeader && !self.is_always_current() {
            Box::pin(self.confirm_leader(&cx)).await?;
        }
        // The rarer requests are boxed, so that the common ones do not carry room for their state.
        Ok(match request {
            Request::Deliver(deliveries) => {
                let attribute = |error, via: &[String]| match cx.caller.on_behalf_of(
                    via,
                    self.member(),
                    self.view().catalog(),
                ) {
                    Ok(author) => author.explain_denial(error, &**self),
                    Err(_) => error,
                };
                Reply::Delivered(Box::pin(self.group.deliver(deliveries, &cx, attribute)).await?)
            }
            Request::PutChunk { chunk, bytes } => {
                Reply::Position(Box::pin(self.group.put_chunk(chunk, bytes, cx)).await?)
            }
            Request::FinishUpload { ns, id, value } => {
                Reply::Position(Box::pin(self.group.finish_upload(ns, id, value, cx)).await?)
            }
            Request::Call(call) => Reply::Called(self.group.call(call, cx).await?),
            Request::Delay { task, delay } => {
                Reply::Scheduled(Box::pin(self.delayed.delay(*task, delay, cx)).await?)
            }
            Request::Delayed { failed, resume } => {
                Reply::Delayed(Box::pin(self.delayed.list(failed, resume, cx)).await?.into())
            }
            Request::CancelDelayed { id, request } => {
                Reply::Count(Box::pin(self.delayed.cancel(id, request, cx)).await?)
            }
            Request::Sinks => Reply::Sinks(Box::pin(self.sinks.statuses()).await?.into()),
            Request::DeadLetters { sink, from } => {
                Reply::DeadLetters(Box::pin(self.sinks.dead_letters(sink, from)).await?.into())
            }
            Request::CheckSchema { ns, schema, resume } => Reply::Violations(
                Box::pin(self.group.check_schema(ns, schema, resume)).await?.into(),
            ),
            Request::Issuers => Reply::Issuers(self.issuers.statuses().into()),
            Request::RefreshKeys { issuer } => {
                Reply::Position(Box::pin(self.issuers.refresh_on_demand(&issuer)).await?)
            }
            Request::Admin { mut change, request } => {
                if let Admin::AddIssuer { issuer, keys } = &mut *change {
                    *keys = Box::pin(self.issuers.first_keys(issuer)).await?;
                }
                Reply::Position(Box::pin(self.group.administer(*change, request, cx)).await?)
            }
            Request::Invite(invite) => {
                let mut ticket = Box::pin(self.group.invite(&self.authority, *invite, cx)).await?;
                ticket.urls = self.cluster.urls_of(&ticket.addresses);
                Reply::Ticket(ticket.to_string())
            }
            Request::PluginRequest(plugin_request) => Reply::PluginReply(
                Box::pin(self.answer_plugin_request(plugin_request, cx.deadline)).await?.into(),
            ),
            Request::Members => Reply::Members(Box::pin(self.cluster.all_members()).await?.into()),
            Request::ListMembers(query) => {
                Reply::MemberPage(Box::pin(self.cluster.member_page(*query)).await?.into())
            }
            Request::SharedGrants { from } => {
                Reply::SharedGrants(self.group.shared_grants(&from).into())
            }
            Request::Report(report) => {
                let Member { name, user, .. } = &*cx.caller.member;
                match user {
                    Some(user) => self.issuers.take_report(&user.issuer, name, &report),
                    None => self.cluster.take_report(name, report),
                }
                Reply::Time(self.now())
            }
            Request::RangeDigests { .. }
            | Request::FilteredDigests { .. }
            | Request::Rows(_)
            | Request::FilteredRows { .. } => {
                let (view, edge) = (self.view(), cx.caller.member);
                blocking(move || digests::answer(&view, &edge.grant, request)).await?
            }
            Request::ChangeCluster(change) => {
                Box::pin(self.cluster.change_cluster(change, cx)).await.map(|()| Reply::Done)?
            }
            Request::Join(join) => Box::pin(self.cluster.add_core(join, cx))
                .await
                .map(|()| Reply::Authority(self.authority.key()))?,
            Request::Enrol(enrol) => {
                Reply::Enrolled(Box::pin(self.group.redeem(&self.authority, *enrol)).await?.into())
            }
            _ => {
                return Err(Error::invalid("this request is for an edge, and this node is a core"));
            }
        })
    }
}

impl Node for CoreNode {
    type Snapshot = RocksSnapshot;

    const DEFAULT_READ_LEVEL: ReadLevel = ReadLevel::Latest;

    fn member(&self) -> &Arc<Member> {
        self.group.member()
    }

    fn views(&self) -> &watch::Receiver<Arc<View<RocksSnapshot>>> {
        self.group.views()
    }

    fn catalog_changes(&self) -> watch::Receiver<()> {
        self.consensus.catalog_changes()
    }

    fn dispatcher(&self) -> &Arc<Dispatcher<RocksSnapshot>> {
        &self.group.dispatcher
    }

    fn now(&self) -> Timestamp {
        self.group.now()
    }

    fn fresh_as_of(&self) -> Option<Timestamp> {
        self.cluster.fresh_as_of()
    }

    fn note_owed(&self, edge: &str, age: Option<Duration>) {
        self.cluster.note_owed(edge, age);
    }

    fn is_always_current(&self) -> bool {
        self.group.is_always_current()
    }

    fn is_recovering(&self) -> bool {
        self.consensus.is_recovering()
    }

    async fn head(&self, within: Option<Position>, deadline: Instant) -> Result<Position> {
        self.cluster.head(within, deadline).await
    }

    async fn upstream(&self, _: Instant) -> Result<Client> {
        self.cluster.leader_clients().map(|clients| clients.requests)
    }

    fn write(
        self: &Arc<Self>,
        write: Write,
        cx: RequestContext,
    ) -> impl Future<Output = Result<Reply>> + Send {
        match self.is_always_current() {
            true => self.group.commit_write(write, cx).map_ok(Reply::Receipt).left_future(),
            false => self.route_write(write, cx, None).boxed().right_future(),
        }
    }

    fn takes_runs(&self) -> bool {
        self.cluster.routes_here()
    }

    async fn write_all(
        self: &Arc<Self>,
        run: Vec<Attempt>,
        cx: RequestContext,
    ) -> Vec<Result<Reply>> {
        let (run, is_alone) = (Arc::new(run), self.is_always_current());
        let committing = self.group.commit_run(&run, &cx);
        let receipts = match is_alone {
            true => Ok(committing.await),
            false => self.cluster.unless_cut_off(true, committing.map(Ok)).await,
        };
        let receipts = receipts.unwrap_or_else(|error| vec![Err(error); run.len()]);
        if is_alone || !receipts.iter().any(|it| it.as_ref().is_err_and(Error::is_transient)) {
            return receipts.into_iter().map(|it| it.map(Reply::Receipt)).collect();
        }
        // Another core may lead by now, so each write that failed goes its own way.
        let replies =
            receipts.into_iter().zip(run.iter()).map(|(receipt, attempt)| match receipt {
                Ok(receipt) => ready(Ok(Reply::Receipt(receipt))).left_future(),
                Err(error) => {
                    let (write, cx) = (attempt.write.clone(), cx.of_attempt(attempt));
                    self.route_write(write, cx, Some(error)).boxed().right_future()
                }
            });
        join_all(Vec::from_iter(replies)).await
    }

    async fn call_all(
        self: &Arc<Self>,
        run: &[(Call, Context)],
        cx: RequestContext,
    ) -> Vec<Option<Result<Reply>>> {
        if !self.is_always_current() {
            return Box::pin(self.call_all_as_leader(run, cx)).await;
        }
        let outcomes = self.group.call_short(run, &cx).await.into_iter();
        outcomes.map(|outcome| Some(outcome?.map(Reply::Called))).collect()
    }

    async fn handle(self: &Arc<Self>, request: Request, cx: RequestContext) -> Result<Reply> {
        match request {
            Request::Status => Ok(Reply::Status(self.status(&cx).into())),
            Request::Sync => Box::pin(self.cluster.sync(cx.deadline)).await.map(Reply::Position),
            Request::Cores => Ok(Reply::Cores(Box::pin(self.cluster.core_statuses()).await.into())),
            Request::Heartbeat(theirs) => {
                Ok(Reply::Heartbeat(self.cluster.exchange_heartbeats(*theirs)?.into()))
            }
            Request::ExchangeLastSeen(theirs) => {
                Ok(Reply::LastSeen(self.cluster.exchange_last_seen(*theirs)?.into()))
            }
            Request::Renew { signing_request } => {
                self.group.renew(&self.authority, &signing_request, &cx).map(Reply::Certificate)
            }
            Request::ChangeCluster(ClusterChange::AcceptClock) => {
                Box::pin(self.cluster.accept_clock(&cx)).await.map(|()| Reply::Done)
            }
            request
                if self.is_always_current() && !matches!(request, Request::ChangeCluster(_)) =>
            {
                self.answer_as_leader(request, cx).await
            }
            request => Box::pin(self.route(request, cx)).await,
        }
    }

    async fn enrol(&self, enrol: Enrol) -> Result<Enrolled> {
        let here = |_, _| {
            self.group
                .redeem(&self.authority, enrol.clone())
                .map_ok(|it| Reply::Enrolled(it.into()))
        };
        let cx = RequestContext::own(self, Instant::now() + ENROLMENT_TIMEOUT);
        match self.cluster.at_leader(Request::Enrol(enrol.clone().into()), cx, here).await? {
            Reply::Enrolled(enrolled) => Ok(enrolled.into_inner()),
            other => Err(other.unexpected()),
        }
    }

    async fn open_channel(
        self: &Arc<Self>,
        topic: Topic,
        reader: &mut FrameReader,
        writer: &mut FrameWriter,
    ) -> Result<()> {
        match topic {
            Topic::Raft => self.consensus.serve(reader, writer).await,
            Topic::Backup => {
                if self.is_recovering() {
                    self.cluster.sync(Instant::now() + INTERNAL_TIMEOUT).await?;
                }
                backup::serve(&self.backup_source(), reader, writer).await
            }
        }
    }

    fn notices(&self) -> Option<watch::Receiver<Notice>> {
        Some(self.cluster.notices.subscribe())
    }

    fn dir(&self) -> &Path {
        &self.dir
    }

    fn spare_disk(&self) -> Option<u64> {
        let free = || foreshore_storage::free_bytes(&self.dir);
        self.consensus.disk_budget().own_spare().or_else(free)
    }

    fn approximate_bytes(&self, ranges: &[KeyRange]) -> Option<u64> {
        Some(ranges.iter().map(|range| self.consensus.approximate_bytes(range.clone())).sum())
    }

    async fn catch_up_with_leader(&self, deadline: Instant) -> Result<bool> {
        let head = self.head(None, deadline).await?;
        let view = foreshore_server::wait_for(self, deadline, |it| it.replica.has_reached(head));
        view.await.map(|_| true).ok_or_else(|| Error::unavailable("this core is still catching up"))
    }

    fn time_to_reach_leader(&self) -> Duration {
        // One to the leader, and up to two for its check with a majority.
        3 * self.consensus.round_trip()
    }

    async fn check_history(&self, position: Position, deadline: Instant) -> Result<()> {
        self.head(Some(position), deadline).await.map(drop)
    }

    fn has_whole_catalog(&self, view: &View<RocksSnapshot>) -> bool {
        view.position() != Position::ORIGIN
    }

    fn explain_miss(&self, error: Error) -> Error {
        error
    }

    fn indexes(&self) -> &Arc<Indexes<RocksSnapshot>> {
        &self.indexes
    }

    fn presence(&self) -> &Presence {
        &self.cluster.presence
    }
}
