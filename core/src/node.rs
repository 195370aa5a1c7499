//! The core as the shared server sees it: each request, turned into work for the sequencer.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use foreshore_index::Indexes;
use foreshore_model::catalog::Member;
use foreshore_model::cluster::ClusterChange;
use foreshore_model::codec::Encode;
use foreshore_model::{Error, Position, ReadLevel, Result, Role, Scopes, Status, Timestamp, Write};
use foreshore_net::{Authority, Client, FrameReader, FrameWriter};
use foreshore_protocol::{Enrol, Enrolled, Notice, Reply, Request, Route, RowsReply, Topic};
use foreshore_server::{Node, Presence, RequestContext, blocking, digests, wait_for};
use foreshore_state::{KeyRange, View};
use futures::TryFutureExt;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use crate::calls::Calls;
use crate::cluster::Fellowship;
use crate::raft::Consensus;
use crate::rocks::RocksSnapshot;
use crate::room::stores_data;
use crate::sequencer::Inbox;
use crate::sightings::Sightings;
use crate::{CoreOptions, backup};

/// How long the core's own work may wait for the sequencer.
pub(crate) const OWN_PATIENCE: Duration = Duration::from_mins(1);
/// A stranger holds one of the node's handshakes for this long at most.
const ENROLMENT_TIME: Duration = Duration::from_secs(8);

pub(crate) struct CoreNode {
    pub consensus: Consensus,
    pub fellowship: Fellowship,
    pub inbox: Inbox,
    pub authority: Authority,
    pub calls: Calls,
    pub sightings: Sightings,
    pub backups: backup::Progress,
    pub newly_delayed: watch::Sender<()>,
    pub sink_problems: crate::sinks::Problems,
    presence: Presence,
    indexes: Arc<Indexes<RocksSnapshot>>,
    pub policy_turns: crate::sweeper::Turns,
    member: Arc<Member>,
    views: watch::Receiver<Arc<View<RocksSnapshot>>>,
    dir: PathBuf,
}

impl CoreNode {
    pub fn new(
        options: &CoreOptions,
        consensus: Consensus,
        fellowship: Fellowship,
        authority: Authority,
        member: Member,
    ) -> Result<Arc<Self>> {
        let calls = Calls::new(&options.dir)?;
        let plugins = calls.plugins.clone();
        Ok(Arc::new(Self {
            indexes: Indexes::new(
                &options.dir,
                options.disk_reserve,
                Box::new(move |view, it| foreshore_index::custom_metric(&plugins, view, it)),
            ),
            inbox: Inbox::start(consensus.clone(), fellowship.clock.clone())?,
            fellowship,
            views: consensus.views(),
            consensus,
            authority,
            calls,
            sightings: Sightings::open(&options.dir),
            backups: backup::Progress::default(),
            newly_delayed: watch::Sender::default(),
            sink_problems: Default::default(),
            presence: Presence::default(),
            policy_turns: Default::default(),
            member: Arc::new(member),
            dir: options.dir.clone(),
        }))
    }

    /// Refuses to store more while a voter's disk is nearly full.
    pub fn check_room(&self) -> Result<()> {
        self.consensus.room().check()
    }

    pub fn check_room_for(&self, write: &Write) -> Result<()> {
        if stores_data(write) { self.check_room() } else { Ok(()) }
    }

    fn status(&self) -> Status {
        let (roster, lag) =
            (self.consensus.roster(), self.fresh_as_of().map(|at| self.now().since(at)));
        let leader = roster.leader.filter(|_| !self.fellowship.is_cut_off());
        let follows = leader.filter(|id| *id != self.consensus.id());
        Status {
            name: self.member.name.clone(),
            role: Role::Core,
            version: env!("CARGO_PKG_VERSION").into(),
            position: Some(self.view().position()),
            connected: leader.is_some(),
            upstream: follows.and_then(|id| roster.seats.get(&id)).map(|seat| seat.address.clone()),
            lag: if self.is_latest() { Some(Duration::ZERO) } else { lag },
            pending: 0,
            rejected: 0,
            scopes: Scopes::all(),
            copy: None,
            is_compiling: false,
            problem: self.problem(),
        }
    }

    pub async fn sync(&self, deadline: Instant) -> Result<Position> {
        let head = self.head(None, deadline).await?;
        let view = wait_for(self, deadline, |view| view.replica.has_reached(head)).await;
        view.map(|_| head).ok_or_else(|| Error::unavailable("this core did not catch up in time"))
    }

    /// The newest position, if this core leads.
    pub async fn confirmed_head(
        &self,
        within: Option<Position>,
        deadline: Instant,
    ) -> Result<Position> {
        let confirmed = timeout_at(deadline, self.consensus.confirm_leader()).await;
        confirmed.map_err(|_| {
            Error::unavailable("no majority confirmed this core as leader in time")
        })??;
        let view = self.view();
        match within.filter(|position| !view.replica.has_reached(*position)) {
            None => Ok(view.position()),
            Some(position) => Err(Error::history_lost(format!(
                "position {position} is not in the core's history: the core was restored from an older copy, \
                 or the position is another cluster's"
            ))),
        }
    }

    async fn route(self: &Arc<Self>, request: Request, cx: RequestContext) -> Result<Reply> {
        let request = match request {
            Request::ChangeCluster(change) => Request::ChangeCluster(self.pin_down(change).await?),
            request => request,
        };
        self.at_leader(request, cx, |request, cx| self.answer_as_leader(request, cx)).await
    }

    /// Answers what only the leader can.
    async fn answer_as_leader(
        self: &Arc<Self>,
        request: Request,
        cx: RequestContext,
    ) -> Result<Reply> {
        if request.rules().route == Route::ConfirmedLeader && !self.is_latest() {
            Box::pin(self.confirmed_head(None, cx.deadline)).await?;
            if cx.caller.member_in(self.member(), self.view().catalog())? != cx.caller.member {
                return Err(Error::unavailable("the caller's grant has just changed; try again"));
            }
        }
        // The rarer requests are boxed, so that the common ones do not carry room for their state.
        Ok(match request {
            Request::Write(write) => Reply::Receipt(self.commit_write(write, cx).await?),
            Request::Deliver(deliveries) => {
                Reply::Delivered(Box::pin(self.deliver(deliveries, cx)).await?)
            }
            Request::PutChunk { chunk, bytes } => {
                Reply::Position(Box::pin(self.put_chunk(chunk, bytes, cx)).await?)
            }
            Request::FinishUpload { ns, id, value } => {
                Reply::Position(Box::pin(self.seal(ns, id, value, cx)).await?)
            }
            Request::Call(call) => Reply::Called(self.call(call, cx).await?),
            Request::Delay { task, delay } => {
                Reply::Scheduled(Box::pin(self.delay(*task, delay, cx)).await?)
            }
            Request::Delayed { failed, resume } => {
                Reply::Delayed(Box::pin(self.delayed(failed, resume, cx)).await?)
            }
            Request::CancelDelayed { id, request } => {
                Reply::Count(Box::pin(self.cancel_delayed(id, request, cx)).await?)
            }
            Request::Sinks => Reply::Sinks(Box::pin(self.sink_statuses()).await?),
            Request::DeadLetters { sink, from } => {
                Reply::DeadLetters(Box::pin(self.dead_letters(sink, from)).await?)
            }
            Request::Admin { change, request } => {
                Reply::Position(Box::pin(self.administer(*change, request, cx)).await?)
            }
            Request::Invite(invite) => {
                Reply::Ticket(Box::pin(self.invite(*invite, cx)).await?.to_string())
            }
            Request::Inquiry(inquiry) => Reply::Finding(Box::pin(self.inquire(inquiry, cx)).await?),
            Request::Members => Reply::Members(self.member_statuses()),
            Request::Report(report) => {
                self.take_report(&cx.caller.member.name, report);
                Reply::Time(self.now())
            }
            Request::RangeDigests { scopes, from } => {
                let (view, edge) = (self.view(), cx.caller.member);
                let slice =
                    blocking(move || digests::range_digests(&view, &edge.grant, &scopes, &from));
                Reply::RangeDigests(slice.await?)
            }
            Request::Rows(range) => {
                let (view, edge) = (self.view(), cx.caller.member);
                let position = view.position();
                let (rows, until) =
                    blocking(move || digests::rows(&view, &edge.grant, range)).await?;
                Reply::Rows(RowsReply { position, rows: rows.to_bytes(), until })
            }
            Request::ChangeCluster(change) => {
                Box::pin(self.change_cluster(change, cx)).await.map(|()| Reply::Done)?
            }
            Request::Join(join) => Box::pin(self.seat(join, cx))
                .await
                .map(|()| Reply::Authority(self.authority.key()))?,
            Request::Enrol(enrol) => Reply::Enrolled(Box::pin(self.redeem(*enrol)).await?.into()),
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
        &self.member
    }

    fn views(&self) -> &watch::Receiver<Arc<View<RocksSnapshot>>> {
        &self.views
    }

    fn now(&self) -> Timestamp {
        self.fellowship.clock.now()
    }

    fn fresh_as_of(&self) -> Option<Timestamp> {
        if self.is_latest() { Some(self.now()) } else { self.fellowship.fresh_as_of() }
    }

    fn is_latest(&self) -> bool {
        self.consensus.leads_alone()
    }

    fn is_recovering(&self) -> bool {
        self.consensus.is_recovering()
    }

    async fn head(&self, within: Option<Position>, deadline: Instant) -> Result<Position> {
        let here = |_, _| self.confirmed_head(within, deadline).map_ok(Reply::Position);
        match Box::pin(self.at_leader(
            Request::Head { within },
            RequestContext::own(self, deadline),
            here,
        ))
        .await?
        {
            Reply::Position(head) => Ok(head),
            other => Err(other.unexpected()),
        }
    }

    async fn upstream(&self, _: Instant) -> Result<Client> {
        self.line_to_leader().map(|line| line.requests)
    }

    async fn write(self: &Arc<Self>, write: Write, cx: RequestContext) -> Result<Reply> {
        match self.is_latest() {
            true => self.commit_write(write, cx).await.map(Reply::Receipt),
            false => Box::pin(self.route(Request::Write(write), cx)).await,
        }
    }

    async fn handle(self: &Arc<Self>, request: Request, cx: RequestContext) -> Result<Reply> {
        match request {
            Request::Status => Ok(Reply::Status(Box::new(self.status()))),
            Request::Sync => Box::pin(self.sync(cx.deadline)).await.map(Reply::Position),
            Request::Cores => Ok(Reply::Cores(Box::pin(self.core_statuses()).await)),
            Request::Heartbeat(theirs) => {
                Ok(Reply::Heartbeat(self.exchange_pulses(*theirs).into()))
            }
            Request::Renew { signing_request } => {
                self.renew(&signing_request, &cx).map(Reply::Certificate)
            }
            Request::ChangeCluster(ClusterChange::AcceptClock) => {
                Box::pin(self.accept_clock(&cx)).await.map(|()| Reply::Done)
            }
            request if self.is_latest() && !matches!(request, Request::ChangeCluster(_)) => {
                self.answer_as_leader(request, cx).await
            }
            request => Box::pin(self.route(request, cx)).await,
        }
    }

    async fn enrol(&self, enrol: Enrol) -> Result<Enrolled> {
        let here = |_, _| self.redeem(enrol.clone()).map_ok(|it| Reply::Enrolled(it.into()));
        let cx = RequestContext::own(self, Instant::now() + ENROLMENT_TIME);
        match self.at_leader(Request::Enrol(enrol.clone().into()), cx, here).await? {
            Reply::Enrolled(enrolled) => Ok(*enrolled),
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
            Topic::Raft => self.consensus.answer(reader, writer).await,
            Topic::Backup => {
                if self.is_recovering() {
                    self.sync(Instant::now() + OWN_PATIENCE).await?;
                }
                backup::serve(self, reader, writer).await
            }
        }
    }

    fn notices(&self) -> Option<watch::Receiver<Notice>> {
        Some(self.fellowship.notices.subscribe())
    }

    fn dir(&self) -> &Path {
        &self.dir
    }

    fn approximate_bytes(&self, ranges: &[KeyRange]) -> Option<u64> {
        Some(ranges.iter().map(|range| self.consensus.approximate_bytes(range.clone())).sum())
    }

    async fn catch_up_with_leader(&self, deadline: Instant) -> Result<bool> {
        let head = self.head(None, deadline).await?;
        let view = foreshore_server::wait_for(self, deadline, |it| it.replica.has_reached(head));
        view.await.map(|_| true).ok_or_else(|| Error::unavailable("this core is still catching up"))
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
        &self.presence
    }
}
