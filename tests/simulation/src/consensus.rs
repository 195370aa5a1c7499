//! What Raft promises and no more: one order for committed entries, and nothing for the rest.
//!
//! A leader that is deposed goes on believing in itself until it hears otherwise. A new one keeps
//! any prefix of what was uncommitted. A voter's state is flushed now and then, and a restart
//! replays the log from there.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use foreshore_core::machines::{Job, Log, Proposed, Sequencer, not_leading};
use foreshore_model::codec::{Decode, Encode};
use foreshore_model::commit::Batch;
use foreshore_model::{Epoch, Error, Position, Result, Timestamp};
use foreshore_state::{BatchRecord, CommitLog, Replica, Retention, View};
use foreshore_storage::log::{self, Address, MemoryDir};
use futures::FutureExt;
use futures::future::LocalBoxFuture;
use tokio::sync::{mpsc, oneshot, watch};

use crate::feeds::Feeds;
use crate::rng::SeededRng;
use crate::rows::Rows;
use crate::scheduler::Host;
use crate::world::{START, World};

pub const VOTERS: usize = 3;

struct Entry {
    id: u64,
    /// None for the one that begins a leader's term.
    batch: Option<Batch>,
}

#[derive(Default)]
pub struct Voter {
    /// None while it is down.
    pub process: Option<Process>,
    /// How many entries the state on its disk holds, and that state.
    flushed: (usize, Rows),
    /// How far ahead its clock is, which may be less after a jump.
    pub skew: Duration,
}

pub struct Process {
    pub views: watch::Sender<Arc<View<Rows>>>,
    pub inbox: mpsc::UnboundedSender<Job<Rows>>,
    pub feeds: Rc<Feeds<Rows>>,
    /// The term in which it believes that it leads.
    leads: Option<u64>,
    applied: usize,
    proposers: BTreeMap<u64, oneshot::Sender<Result<()>>>,
}

impl Voter {
    pub fn is_up(&self) -> bool {
        self.process.is_some()
    }
}

struct Committed {
    entry: Entry,
    /// Where its batch lies in the segments.
    span: Range<Address>,
    /// The position that history has after it.
    head: Position,
}

pub struct Cluster {
    pub voters: [Voter; VOTERS],
    pub retention: Retention,
    committed: Vec<Committed>,
    /// The committed batches, fenced ones included. Each voter has its own index of them.
    segments: log::Log,
    uncommitted: VecDeque<Entry>,
    term: u64,
    pub leader: usize,
    last_id: u64,
    /// The next core to propose a batch will stall just before it does.
    pub stalls_next_proposal: bool,
}

impl Cluster {
    pub fn new(rng: &SeededRng) -> Self {
        let (bytes, age) = (rng.pick(&[2 << 10, 16 << 10, 1 << 20]), rng.pick(&[2, 3600]));
        let retention = Retention { bytes, age: Duration::from_secs(age) };
        let (voters, committed, uncommitted, term, leader, last_id) = Default::default();
        let config = log::Config { segment_bytes: 4 << 10, salt: 0 };
        let segments = log::Log::open(Arc::new(MemoryDir::default()), config, |_| Ok(())).unwrap();
        Self {
            voters,
            retention,
            committed,
            segments,
            uncommitted,
            term,
            leader,
            last_id,
            stalls_next_proposal: false,
        }
    }

    /// Starts `voter` from the state on its disk.
    pub fn start(&mut self, voter: usize) -> mpsc::UnboundedReceiver<Job<Rows>> {
        let (applied, rows) = self.voters[voter].flushed.clone();
        let replica = Replica::load(&rows).unwrap();
        let mut commits = CommitLog::after(Position::ORIGIN, self.retention);
        for Committed { entry, span, .. } in &self.committed[..applied] {
            entry.batch.iter().for_each(|batch| _ = commits.index(span.clone(), batch));
        }
        commits.trim(replica.time, u64::MAX, replica.position);
        commits.set_reader(self.segments.reader().clone());
        let (inbox, jobs) = mpsc::unbounded_channel();
        let views = watch::Sender::new(Arc::new(View::new(rows, replica, commits)));
        self.voters[voter].process = Some(Process {
            feeds: Feeds::new(views.subscribe(), self.retention.bytes),
            views,
            inbox,
            leads: None,
            applied,
            proposers: [].into(),
        });
        jobs
    }

    pub fn log_len(&self) -> usize {
        self.committed.len()
    }

    fn entry(&mut self, batch: Option<Batch>) -> Entry {
        self.last_id += 1;
        Entry { id: self.last_id, batch }
    }

    fn leads(&self, voter: usize) -> Option<u64> {
        self.voters[voter].process.as_ref()?.leads
    }

    /// Takes `voter` through at most `most` further entries.
    fn apply(&mut self, voter: usize, most: usize) -> Option<Arc<View<Rows>>> {
        let process = self.voters[voter].process.as_mut()?;
        let entries = &self.committed[process.applied..];
        entries.first()?;
        let view = process.views.borrow().clone();
        let (mut rows, mut replica) = (view.snapshot.clone(), view.replica.clone());
        let (mut edits, mut answers) = (Vec::new(), Vec::new());
        let mut commits = view.log.clone();
        commits.trim(replica.time, u64::MAX, replica.position);
        for Committed { entry: Entry { id, batch }, span, .. } in entries.iter().take(most) {
            process.applied += 1;
            let Some(encoded) = batch.as_ref().map(Batch::to_bytes) else { continue };
            let batch = Batch::from_bytes(encoded.clone()).unwrap();
            let verdict = match replica.extends(&batch) {
                true => {
                    replica.apply(&batch, &mut edits).unwrap();
                    commits.push(span.clone(), &batch, encoded);
                    Ok(())
                }
                false => Err(Error::unavailable("the batch was fenced")),
            };
            answers.extend(process.proposers.remove(id).map(|proposer| (proposer, verdict)));
        }
        edits.into_iter().chain([replica.save_position()]).for_each(|edit| rows.edit(edit));
        commits.set_reader(self.segments.reader().clone());
        let view = Arc::new(View::new(rows, replica, commits));
        process.views.send_replace(view.clone());
        answers.into_iter().for_each(|(proposer, verdict)| drop(proposer.send(verdict)));
        Some(view)
    }
}

impl World {
    pub fn core_clock(&self, voter: usize) -> Timestamp {
        START + self.elapsed() + self.cluster.borrow().voters[voter].skew
    }

    pub fn believes_it_leads(&self, voter: usize) -> bool {
        self.cluster.borrow().leads(voter).is_some()
    }

    pub fn new_epoch(&self) -> Epoch {
        Epoch(self.rng.number() | 1)
    }

    fn hears(&self, a: usize, b: usize) -> bool {
        let (a, b) = (Host::Core(a), Host::Core(b));
        self.is_up(a) && self.is_up(b) && self.network.borrow().joins(a, b)
    }

    fn has_majority(&self, voter: usize) -> bool {
        (0..VOTERS).filter(|other| self.hears(voter, *other)).count() > VOTERS / 2
    }

    fn truly_leads(&self, voter: usize) -> bool {
        let cluster = self.cluster.borrow();
        cluster.leads(voter) == Some(cluster.term) && self.has_majority(voter)
    }

    pub fn hold_election(&self) {
        self.elect(self.rng.below(VOTERS));
    }

    fn elect(&self, candidate: usize) {
        if !self.has_majority(candidate) {
            return;
        }
        let cluster = &mut *self.cluster.borrow_mut();
        let kept = self.rng.below(cluster.uncommitted.len() + 1);
        if cluster.uncommitted.drain(kept..).any(|lost| lost.batch.is_some()) {
            self.note("uncommitted entries lost", "");
        }
        (cluster.term, cluster.leader) = (cluster.term + 1, candidate);
        let (first, term) = (cluster.entry(None), cluster.term);
        cluster.uncommitted.push_back(first);
        let process = cluster.voters[candidate].process.as_mut().expect("it has a majority");
        (process.leads, process.proposers) = (Some(term), BTreeMap::new());
        self.note("election", format_args!("core {candidate}"));
    }

    fn commit(&self, entry: Entry) {
        let mut oracle = self.oracle.lock();
        match &entry.batch {
            Some(batch) if batch.after == oracle.history.head() => {
                self.note("batch committed", batch.through);
                oracle.commit(batch);
            }
            Some(batch) => self.note("batch fenced", batch.through),
            None => {}
        }
        let Cluster { segments, committed, .. } = &mut *self.cluster.borrow_mut();
        let start = segments.end();
        entry
            .batch
            .iter()
            .for_each(|batch| _ = BatchRecord::append(segments, &[], &batch.to_bytes()));
        segments.sync().unwrap();
        committed.push(Committed {
            entry,
            span: start..segments.end(),
            head: oracle.history.head(),
        });
    }

    /// Commits what a leader with a majority proposes, and in time replaces one without.
    pub async fn keep_consensus(self: Rc<Self>) {
        loop {
            self.pause(1..20).await;
            let leader = self.cluster.borrow().leader;
            if !self.truly_leads(leader) {
                self.pause(20..400).await;
                self.hold_election();
                continue;
            }
            for _ in 0..=self.rng.below(2) {
                let entry = self.cluster.borrow_mut().uncommitted.pop_front();
                entry.into_iter().for_each(|entry| self.commit(entry));
            }
        }
    }

    /// Applies what the leader tells `voter` is committed.
    pub async fn keep_applying(self: Rc<Self>, voter: usize) {
        loop {
            self.pause(1..20).await;
            let leader = self.cluster.borrow().leader;
            if !self.hears(voter, leader) {
                continue;
            }
            let cluster = &mut *self.cluster.borrow_mut();
            if let Some(view) = cluster.apply(voter, self.rng.pick(&[1, 4, 50])) {
                self.oracle.lock().check_core(&view, cluster.retention);
            }
            let Voter { process: Some(process), flushed, .. } = &mut cluster.voters[voter] else {
                unreachable!("its tasks die with it")
            };
            if voter != leader && self.rng.chance(0.3) {
                (process.leads, process.proposers) = (None, BTreeMap::new());
            }
            if self.rng.chance(0.01) {
                *flushed = (process.applied, process.views.borrow().snapshot.clone());
            }
        }
    }

    /// Gives the stopped voters a backup of the first `entries`, and a new epoch on top of it.
    pub fn restore(&self, entries: usize) {
        let mut cluster = self.cluster.borrow_mut();
        cluster.committed.truncate(entries);
        cluster.uncommitted.clear();
        self.oracle.lock().history.go_back_to(cluster.committed[entries - 1].head);
        let end = cluster.committed[entries - 1].span.end;
        cluster.segments.truncate(end).unwrap();
        cluster.voters[0].flushed = Default::default();
        cluster.start(0);
        let view = cluster.apply(0, entries).expect("a backup is not empty");
        let sequencer = Sequencer::begin(view, self.new_epoch(), START + self.elapsed());
        let first = cluster.entry(sequencer.unwrap().take_batch());
        drop(cluster);
        self.commit(first);
        let mut cluster = self.cluster.borrow_mut();
        let rows = cluster.apply(0, 1).expect("an epoch has begun").snapshot.clone();
        for voter in &mut cluster.voters {
            (voter.process, voter.flushed) = (None, (entries + 1, rows.clone()));
        }
    }
}

/// Consensus as one running voter has it.
#[derive(Clone)]
pub struct SimulatedCore {
    pub world: Rc<World>,
    pub voter: usize,
}

impl SimulatedCore {
    pub fn process<T>(&self, look: impl FnOnce(&mut Process) -> T) -> T {
        let mut cluster = self.world.cluster.borrow_mut();
        look(cluster.voters[self.voter].process.as_mut().expect("its tasks die with it"))
    }
}

impl Log for SimulatedCore {
    type Snapshot = Rows;
    type LeaderCheck = LocalBoxFuture<'static, Result<()>>;

    fn view(&self) -> Arc<View<Rows>> {
        self.process(|process| process.views.borrow().clone())
    }

    async fn propose(&self, batch: Batch) -> Result<Proposed> {
        let stalls = std::mem::take(&mut self.world.cluster.borrow_mut().stalls_next_proposal);
        if stalls {
            self.stall_through_a_term().await;
        }
        let (proposer, verdict) = oneshot::channel();
        let mut cluster = self.world.cluster.borrow_mut();
        let term = cluster.leads(self.voter).ok_or_else(not_leading)?;
        let entry = cluster.entry(Some(batch));
        let id = entry.id;
        if term == cluster.term {
            cluster.uncommitted.push_back(entry);
        }
        drop(cluster);
        self.process(|process| process.proposers.insert(id, proposer));
        let unknown = |_| Err(Error::outcome_unknown("this core stopped leading"));
        Ok(verdict.map(move |verdict| verdict.unwrap_or_else(unknown)).boxed())
    }

    fn check_leader(&self) -> Self::LeaderCheck {
        let core = self.clone();
        async move { core.confirm_leader().await }.boxed_local()
    }
}

impl SimulatedCore {
    /// Another core leads until it has committed something, and then this one leads again. So the
    /// batch that it has in hand reaches the log, and has to be fenced.
    async fn stall_through_a_term(&self) {
        let Self { world, voter } = self;
        world.note("proposer stalled", voter);
        let epoch = || world.oracle.lock().history.head().epoch;
        let own = epoch();
        world.elect((voter + 1 + world.rng.below(VOTERS - 1)) % VOTERS);
        let deadline = world.elapsed() + Duration::from_secs(1);
        while epoch() == own && world.elapsed() < deadline {
            world.pause(10..50).await;
        }
        world.elect(*voter);
    }

    pub async fn confirm_leader(&self) -> Result<()> {
        let Self { world, voter } = self;
        let mut read_index = None;
        for _ in 0..40 {
            world.pause(1..10).await;
            if read_index.is_none() && world.truly_leads(*voter) {
                let cluster = world.cluster.borrow();
                let has_begun = cluster.uncommitted.iter().all(|entry| entry.batch.is_some());
                read_index = has_begun.then(|| cluster.log_len());
            }
            match read_index {
                Some(index) if self.process(|it| it.applied) >= index => return Ok(()),
                None if !world.believes_it_leads(*voter) => break,
                _ => {}
            }
        }
        Err(not_leading())
    }
}
