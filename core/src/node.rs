//! The core as the shared server sees it: each request, turned into work for the sequencer.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use foreshore_engine::index::Indexes;
use foreshore_engine::{Txn, check_upload, free_bytes};
use foreshore_model::catalog::{Cluster, Member};
use foreshore_model::codec::Encode;
use foreshore_model::units::format_size;
use foreshore_model::{
    Error, LargeValue, Op, Position, Priority, Receipt, Result, Role, Scopes, Status, Timestamp,
    Write,
};
use foreshore_serve::{Ask, Lane, Node, Presence, blocking, survey};
use foreshore_state::{Entry, KeyRange, Retention, Snapshot, View};
use foreshore_wire::{Authority, ChunkId, Client, Enrol, Enrolled, Reply, Request};
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use crate::CoreOptions;
use crate::calls::Calls;
use crate::raft::Consensus;
use crate::rocks::RocksSnapshot;
use crate::sequencer::{Inbox, SYSTEM};
use crate::sightings::Sightings;

/// How long the core's own work may wait for the sequencer.
pub(crate) const OWN_PATIENCE: Duration = Duration::from_mins(1);

pub(crate) struct CoreNode {
    pub consensus: Consensus,
    pub inbox: Inbox,
    pub authority: Authority,
    pub calls: Calls,
    pub sightings: Sightings,
    presence: Presence,
    indexes: Arc<Indexes<RocksSnapshot>>,
    pub policy_turns: crate::sweeper::Turns,
    member: Arc<Member>,
    views: watch::Receiver<Arc<View<RocksSnapshot>>>,
    dir: PathBuf,
    disk_reserve: u64,
    disk_is_low: AtomicBool,
}

impl CoreNode {
    pub async fn open(
        options: &CoreOptions,
        authority: Authority,
        member: Member,
        address: String,
    ) -> Result<Arc<Self>> {
        let retention = Retention { bytes: options.log_bytes, age: options.log_age };
        let consensus = Consensus::open(&options.dir, retention, options.cache_bytes()).await?;
        let calls = Calls::new(&options.dir)?;
        let plugins = calls.plugins.clone();
        let node = Arc::new(Self {
            indexes: Indexes::new(
                &options.dir,
                options.disk_reserve,
                Box::new(move |view, it| plugins.custom_metric(view, it)),
            ),
            inbox: Inbox::start(consensus.clone())?,
            views: consensus.views(),
            consensus,
            authority,
            calls,
            sightings: Sightings::default(),
            presence: Presence::default(),
            policy_turns: Default::default(),
            member: Arc::new(member.clone()),
            dir: options.dir.clone(),
            disk_reserve: options.disk_reserve,
            disk_is_low: AtomicBool::new(false),
        });
        node.measure_disk();
        let announce =
            node.inbox.run(Lane::Light, Instant::now() + OWN_PATIENCE, move |sequencer| {
                sequencer
                    .transact(SYSTEM, Priority::Foreground, |txn| announce(txn, &member, address))
            });
        announce.await.map(|()| node)
    }

    pub fn measure_disk(&self) {
        let is_low = free_bytes(&self.dir).is_some_and(|free| free < self.disk_reserve);
        self.disk_is_low.store(is_low, Ordering::Relaxed);
    }

    /// Refuses to store more while the disk is nearly full.
    pub fn check_room(&self) -> Result<()> {
        if !self.disk_is_low.load(Ordering::Relaxed) {
            return Ok(());
        }
        Err(Error::unavailable(format!(
            "the core's disk has less than {} free, so it takes no more data; deletes and drops still work",
            format_size(self.disk_reserve)
        )))
    }

    pub fn check_room_for(&self, write: &Write) -> Result<()> {
        if write.ops.iter().any(|op| matches!(op, Op::Put(_))) { self.check_room() } else { Ok(()) }
    }

    async fn write(
        &self,
        write: Write,
        Ask { caller, deadline, lane, .. }: Ask,
    ) -> Result<Receipt> {
        write.validate()?;
        self.check_room_for(&write)?;
        let author = caller.member;
        let evaluated = self.inbox.run(lane, deadline, move |sequencer| {
            sequencer.transact(&author.name, write.priority, |txn| txn.write(&author, &write))
        });
        evaluated.await
    }

    async fn put_chunk(&self, chunk: ChunkId, bytes: bytes::Bytes, ask: Ask) -> Result<Position> {
        self.check_room()?;
        let ChunkId { ns, id, upload, index } = chunk;
        let evaluated = self.inbox.run(ask.lane, ask.deadline, move |sequencer| {
            sequencer.transact(&ask.caller.member.name, Priority::Background, |txn| {
                txn.put_chunk(&ns, &id, upload, index, bytes).map(|()| txn.position())
            })
        });
        evaluated.await
    }

    async fn seal(&self, ns: String, id: String, value: LargeValue, ask: Ask) -> Result<Position> {
        let view = self.view();
        let (ns, id, value) = blocking(move || {
            let ns = view.catalog().namespace(&ns)?;
            check_upload(&view.reader(Timestamp::MIN), ns, &id, &value)
                .map(|()| (ns.clone(), id, value))
        })
        .await?;
        let evaluated = self.inbox.run(ask.lane, ask.deadline, move |sequencer| {
            sequencer.transact(&ask.caller.member.name, Priority::Background, |txn| {
                txn.seal(&ns, &id, value).map(|()| txn.position())
            })
        });
        evaluated.await
    }

    async fn status(&self, deadline: Instant) -> Status {
        let leads = self.head(None, deadline).await;
        Status {
            name: self.member.name.clone(),
            role: Role::Core,
            version: env!("CARGO_PKG_VERSION").into(),
            position: Some(self.view().position()),
            connected: leads.is_ok(),
            upstream: None,
            lag: leads.is_ok().then_some(Duration::ZERO),
            pending: 0,
            rejected: 0,
            scopes: Scopes::all(),
            copy: None,
            problem: leads.and(self.check_room()).err().map(|error| error.to_string()),
        }
    }
}

/// Puts the core itself, and where to find it, into the catalog.
fn announce(txn: &mut Txn<impl Snapshot>, member: &Member, address: String) -> Result<()> {
    let catalog = txn.catalog().clone();
    if !catalog.members.contains_key(&member.name) {
        txn.set_entry(Entry::Member(&member.name), member)?;
    }
    let cluster = Cluster { addresses: vec![address], ..Cluster::clone(&catalog.cluster) };
    if cluster == *catalog.cluster { Ok(()) } else { txn.set_entry(Entry::Cluster, &cluster) }
}

impl Node for CoreNode {
    type Snapshot = RocksSnapshot;

    fn member(&self) -> &Arc<Member> {
        &self.member
    }

    fn views(&self) -> &watch::Receiver<Arc<View<RocksSnapshot>>> {
        &self.views
    }

    fn now(&self) -> Timestamp {
        SystemTime::now().into()
    }

    fn fresh_as_of(&self) -> Option<Timestamp> {
        self.is_latest().then(|| self.now())
    }

    fn is_latest(&self) -> bool {
        self.consensus.leads_alone()
    }

    async fn head(&self, within: Option<Position>, deadline: Instant) -> Result<Position> {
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

    async fn upstream(&self, _: Instant) -> Result<Client> {
        Err(Error::unavailable("the core has not reached the position that was asked for"))
    }

    async fn handle(self: &Arc<Self>, request: Request, ask: Ask) -> Result<Reply> {
        // The rarer requests are boxed, so that the common ones do not carry room for their state.
        Ok(match request {
            Request::Write(write) => Reply::Receipt(self.write(write, ask).await?),
            Request::Deliver(deliveries) => {
                Reply::Delivered(Box::pin(self.deliver(deliveries, ask)).await?)
            }
            Request::PutChunk { chunk, bytes } => {
                Reply::Position(Box::pin(self.put_chunk(chunk, bytes, ask)).await?)
            }
            Request::Seal { ns, id, value } => {
                Reply::Position(Box::pin(self.seal(ns, id, value, ask)).await?)
            }
            Request::Call(call) => Reply::Called(self.call(call, ask).await?),
            Request::Admin { change, request } => {
                Reply::Position(Box::pin(self.administer(*change, request, ask)).await?)
            }
            Request::Invite(invite) => {
                Reply::Ticket(Box::pin(self.invite(*invite, ask)).await?.to_string())
            }
            Request::Inquiry(inquiry) => {
                Reply::Finding(Box::pin(self.inquire(inquiry, ask)).await?)
            }
            Request::Members => Reply::Members(self.member_statuses()),
            Request::Report(report) => {
                self.take_report(&ask.caller.member.name, report);
                Reply::Time(self.now())
            }
            Request::Survey { scopes, from } => {
                let (view, edge) = (self.view(), ask.caller.member);
                let slice = blocking(move || survey::survey(&view, &edge.grant, &scopes, &from));
                Reply::Survey(slice.await?)
            }
            Request::Rows(range) => {
                let (view, edge) = (self.view(), ask.caller.member);
                let position = view.position();
                let (rows, until) =
                    blocking(move || survey::rows(&view, &edge.grant, range)).await?;
                Reply::Rows { position, rows: rows.to_bytes(), until }
            }
            Request::Status => Reply::Status(Box::new(self.status(ask.deadline).await)),
            Request::Sync => Reply::Position(self.head(None, ask.deadline).await?),
            _ => {
                return Err(Error::invalid("this request is for an edge, and this node is a core"));
            }
        })
    }

    async fn enrol(&self, enrol: Enrol) -> Result<Enrolled> {
        self.redeem(enrol).await
    }

    fn approximate_bytes(&self, ranges: &[KeyRange]) -> u64 {
        ranges.iter().map(|range| self.consensus.approximate_bytes(range.clone())).sum()
    }

    fn indexes(&self) -> &Arc<Indexes<RocksSnapshot>> {
        &self.indexes
    }

    fn presence(&self) -> &Presence {
        &self.presence
    }
}
