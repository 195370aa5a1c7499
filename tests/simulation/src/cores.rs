//! A core's process: its terms as leader, and the requests that it answers.

use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use foreshore_core::machines::{
    self, Admitted, Job, Log, OpenBatch, PendingCall, ProposalPipeline, QueuedWrite, SYSTEM,
    Sequencer, administer, admit_call, decide_write, not_leading,
};
use foreshore_edge::machines::Decision;
use foreshore_engine::Txn;
use foreshore_model::admin::Admin;
use foreshore_model::catalog::{Member, Plugin};
use foreshore_model::{
    Call, CallResult, Decided, Error, ErrorKind, Position, Priority, Receipt, Result, Role, Write,
};
use foreshore_protocol::{Delivery, Work};
use foreshore_server::Caller;
use foreshore_state::Catalog;
use tokio::sync::mpsc;

use crate::consensus::{SimulatedCore, VOTERS};
use crate::oracle::{Ticket, patch_in};
use crate::rows::Rows;
use crate::scheduler::Host;
use crate::sessions::Attempt;
use crate::setting::{identity, member};
use crate::world::World;
use crate::{duties, sweeper, workload};

impl World {
    pub fn start_core(self: &Rc<Self>, voter: usize) {
        let jobs = self.cluster.borrow_mut().start(voter);
        let (host, seat) = (Host::Core(voter), SimulatedCore { world: self.clone(), voter });
        let (views, feeds) =
            seat.process(|process| (process.views.subscribe(), process.feeds.clone()));
        self.scheduler.spawn(host, self.clone().keep_applying(voter));
        self.scheduler.spawn(host, seat.clone().keep_leading(jobs));
        self.scheduler.spawn(host, duties::keep_firing(seat.clone()));
        self.scheduler.spawn(host, duties::keep_posting(seat.clone()));
        self.scheduler.spawn(host, sweeper::keep_house(seat));
        self.scheduler.spawn(host, workload::watch(self.clone(), views, feeds.dispatcher.clone()));
        self.scheduler.spawn(host, feeds.run(self.clone()));
    }

    pub fn stop_core(&self, voter: usize) {
        self.scheduler.kill(|host| host == Host::Core(voter));
        self.cluster.borrow_mut().voters[voter].process = None;
    }

    /// Asks some core, which is mostly the leader.
    pub async fn ask_core<T: 'static>(
        self: &Rc<Self>,
        from: Host,
        answer: impl AsyncFnOnce(SimulatedCore) -> Result<T> + Clone + 'static,
    ) -> Result<T> {
        let leader = self.cluster.borrow().leader;
        let voter = if self.rng.chance(0.6) { leader } else { self.rng.below(VOTERS) };
        self.ask_voter(from, voter, answer).await
    }

    pub async fn ask_voter<T: 'static>(
        self: &Rc<Self>,
        from: Host,
        voter: usize,
        answer: impl AsyncFnOnce(SimulatedCore) -> Result<T> + Clone + 'static,
    ) -> Result<T> {
        let answer = async move |world| answer(SimulatedCore { world, voter }).await;
        let answer = self.ask((from, Host::Core(voter)), answer).await;
        answer.inspect_err(|error| assert_ne!(error.kind(), ErrorKind::Internal, "{error}"))
    }
}

impl SimulatedCore {
    async fn keep_leading(self, mut jobs: mpsc::UnboundedReceiver<Job<Rows>>) {
        let Self { world, voter } = &self;
        loop {
            if self.confirm_leader().await.is_err() {
                while jobs.try_recv().is_ok() {}
                world.pause(20..40).await;
                continue;
            }
            let pipeline =
                ProposalPipeline::begin(self.clone(), world.new_epoch(), world.core_clock(*voter));
            let (mut pipeline, mut open) = pipeline.unwrap();
            let Err(end) = self.lead(&mut pipeline, &mut open, &mut jobs).await else { return };
            pipeline.abandon(open, &end).await;
        }
    }

    async fn lead(
        &self,
        pipeline: &mut ProposalPipeline<Self>,
        open: &mut OpenBatch<Rows>,
        jobs: &mut mpsc::UnboundedReceiver<Job<Rows>>,
    ) -> Result<()> {
        let Self { world, voter } = self;
        loop {
            let is_full = world.rng.chance(0.5);
            let has_room = pipeline.has_room() || is_full && pipeline.has_room_for_full_batch();
            tokio::select! {
                biased;
                committed = pipeline.next_commit() => open.sequencer.advance(committed?),
                job = jobs.recv(), if has_room => {
                    let Some(first) = job else { return Ok(()) };
                    open.sequencer.set_wall_clock(world.core_clock(*voter));
                    let waiting = std::iter::from_fn(|| jobs.try_recv().ok());
                    std::iter::once(first).chain(waiting).for_each(|job| open.run(job));
                    pipeline.propose(open).await?;
                }
                () = world.pause(20..500) => if !world.believes_it_leads(*voter) {
                    return Err(not_leading());
                },
            }
        }
    }

    /// Has the sequencer run `work`, and gives its outcome when the pipeline allows.
    pub async fn sequence<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Sequencer<Rows>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (job, answer) = Job::new(work);
        self.process(|process| process.inbox.send(job).ok());
        answer.await
    }

    pub async fn head(&self, within: Option<Position>) -> Result<Position> {
        self.confirm_leader().await?;
        let view = self.view();
        match within.is_none_or(|position| view.replica.has_reached(position)) {
            true => Ok(view.position()),
            false => Err(Error::history_lost("the position is not in the core's history")),
        }
    }

    pub async fn administer(&self, change: Admin, checked: Plugin) -> Result<()> {
        self.sequence(move |sequencer| {
            sequencer.transact(SYSTEM, Priority::Foreground, |txn| administer(txn, change, checked))
        })
        .await
    }

    pub async fn as_admin<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Txn<&machines::Rows<Rows>>, &Member) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let admin = member("admin", Role::Admin);
        self.sequence(move |sequencer| {
            sequencer.transact(&admin.name, Priority::Foreground, |txn| work(txn, &admin))
        })
        .await
    }

    pub async fn write(&self, write: Write, attempt: Attempt) -> Result<Receipt> {
        let write = Write { request: Some(attempt.id), ..write };
        let (oracle, author) = (self.world.oracle.clone(), member("admin", Role::Admin));
        let (by, rehearsed) = (Ok(author.clone()), write.clone());
        let context = (attempt.heard, attempt.is_repeat);
        self.sequence_write((by, &rehearsed, None), move |sequencer| {
            let receipt = sequencer.write(&author, &write, context)?;
            oracle.lock().accept(&sequencer.reader(), &write, &receipt);
            Ok(receipt)
        })
        .await
    }

    pub async fn call(&self, call: Call, attempt: Attempt) -> Result<CallResult> {
        self.confirm_leader().await?;
        self.decide(PendingCall {
            caller: member("admin", Role::Admin),
            call: Call { request: Some(attempt.id), ..call },
            origin: None,
            heard: attempt.heard,
            is_repeat: attempt.is_repeat,
            delayed: None,
        })
        .await?
    }

    pub async fn decide(&self, asked: PendingCall) -> Result<Result<CallResult>> {
        let (asked, world) = (Arc::new(asked), &self.world);
        loop {
            let (call, now) = ((&asked.call, asked.origin.as_ref()), world.core_clock(self.voter));
            let run = world.components.plugins.run(self.view(), &asked.caller, call, now);
            world.pause(0..30).await;
            let asked = asked.clone();
            match self.sequence(move |sequencer| asked.commit(run, sequencer)).await? {
                Some(verdict) => return Ok(verdict),
                None => world.note("call conflicted", now),
            }
        }
    }

    /// `hops` are the edge whose outbox it is, and any relay.
    pub async fn deliver(
        &self,
        hops: Vec<String>,
        deliveries: Vec<(Ticket, Delivery)>,
    ) -> Result<Vec<Decision>> {
        self.confirm_leader().await?;
        let (sender, via) = hops.split_last().expect("someone sent it");
        let own = member("core", Role::Core);
        let edge = identity(sender, Role::Edge).caller(&own, self.view().catalog(), via)?;
        let granted = self.view().replica.catalog.clone();
        let (mut decisions, most) = (Vec::new(), 1 + self.world.rng.below(8));
        for (ticket, delivery) in deliveries.into_iter().take(most) {
            let chain = [&delivery.via[..], &hops].concat();
            let patch = match &delivery.work {
                Work::Patch { write, .. } => patch_in(write).cloned(),
                _ => None,
            };
            let decision = match self
                .decide_delivery(edge.clone(), delivery, (chain, granted.clone()))
                .await
            {
                Ok(decision) => decision,
                Err(error) if decisions.is_empty() => return Err(error),
                Err(_) => break,
            };
            if let Ok(decided) = &decision {
                let mut oracle = self.world.oracle.lock();
                oracle.decided(ticket, decided.position());
                if let Some(patch) = &patch {
                    oracle.check_patched(patch, decided.position());
                }
            }
            decisions.push(decision);
        }
        Ok(decisions)
    }

    async fn decide_delivery(
        &self,
        edge: Caller,
        Delivery { via, incarnations, work }: Delivery,
        (chain, granted): (Vec<String>, Arc<Catalog>),
    ) -> Result<Decision> {
        let (own, oracle) = (member("core", Role::Core), self.world.oracle.clone());
        let (write, id) = match work {
            Work::Write(write) => (write, None),
            Work::Patch { id, write } => (write, Some(id)),
            Work::Call(call) => {
                let now = self.world.core_clock(self.voter);
                return match admit_call(&self.view(), now, (&own, &edge), (via, call))? {
                    Admitted::Decided(decision) => Ok(decision),
                    Admitted::Refused(refusal) => self.sequence(|it| refusal.commit(it)).await,
                    Admitted::ToRun(asked) => Ok(self.decide(asked).await?.map(Decided::Call)),
                };
            }
        };
        let author = edge.on_behalf_of(&via, &own, self.view().catalog()).map(|it| it.member);
        let queued = Arc::new(QueuedWrite { via, incarnations, write: write.clone(), id });
        let rehearsed = queued.clone();
        self.sequence_write((author, &rehearsed.write, rehearsed.nonce()), move |sequencer| {
            let before = sequencer.reader().position;
            let decision = decide_write(sequencer, (&own, &edge), &queued)?;
            if let Ok(Decided::Write(receipt)) = &decision {
                let (mut oracle, reader) = (oracle.lock(), sequencer.reader());
                if reader.position != before {
                    oracle.check_may_write([&granted, reader.catalog], &chain, &write);
                }
                oracle.accept(&reader, &write, receipt);
            }
            Ok(decision)
        })
        .await
    }
}

/// Stands in for a component, whose compiled form every node shares, and keeps copies small.
pub fn component_of(plugin: &Plugin) -> Bytes {
    plugin.hash.clone().into()
}
