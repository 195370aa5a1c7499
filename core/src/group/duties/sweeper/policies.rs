//! Running compaction policies, which are plugins that decide what to keep of each record: in the
//! background on the records in a namespace's compaction queue, and on all of them on request.
//!
//! A *round* runs the plugin over some records on a blocking thread. It hands each step to the task that
//! started it, which commits the step and slows the round down by delaying its reply.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use foreshore_engine::policy::{CompactionQueue, Round, Step, records_from};
use foreshore_model::plugin::Compaction;
use foreshore_model::{Error, Namespace, Priority, Result, Timestamp};
use foreshore_server::{Lane, blocking, stopping};
use foreshore_state::View;
use tokio::sync::{Mutex, Semaphore, mpsc, oneshot};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use crate::group::rocks::RocksSnapshot;
use crate::group::sequencer::{POLICY, SYSTEM};
use crate::group::{Group, INTERNAL_TIMEOUT};

pub(super) const TICK: Duration = Duration::from_secs(1);
const ROUND_RECORDS: usize = 256;
/// So that a policy that spins holds up no other, and many policies do not take every core.
const BACKGROUND_ROUNDS: usize = 2;

type CoreView = Arc<View<RocksSnapshot>>;

/// Gives each namespace to one round at a time.
#[derive(Default)]
pub(crate) struct NamespaceLocks(parking_lot::Mutex<HashMap<String, Weak<Mutex<()>>>>);

impl NamespaceLocks {
    fn of(&self, ns: &str) -> Arc<Mutex<()>> {
        let mut locks = self.0.lock();
        locks.get(ns).and_then(Weak::upgrade).unwrap_or_else(|| {
            locks.retain(|_, others| others.strong_count() > 0);
            let fresh = Arc::default();
            locks.insert(ns.into(), Arc::downgrade(&fresh));
            fresh
        })
    }
}

/// Keeps one task going for each namespace that has a policy.
pub(super) async fn run(group: &Arc<Group>, locks: &NamespaceLocks) {
    let (mut tasks, slots) = (HashMap::new(), Arc::new(Semaphore::new(BACKGROUND_ROUNDS)));
    loop {
        let catalog = group.view().replica.catalog.clone();
        let has_policy = |ns: &Namespace| ns.rules.policy.is_some();
        tasks.retain(|ns: &String, _| catalog.find_namespace(ns).is_some_and(has_policy));
        for ns in catalog.namespaces.values().filter(|ns| has_policy(ns)) {
            tasks.entry(ns.name.clone()).or_insert_with(|| {
                let sweep = Sweep::new(group, locks, &ns.name, SweepMode::Background);
                AbortOnDropHandle::new(tokio::spawn(sweep.follow_queue(slots.clone())))
            });
        }
        sleep(TICK).await;
    }
}

#[derive(Clone, Copy)]
pub(super) enum SweepMode {
    /// Rests for as long as it runs.
    Background,
    Now(Instant),
    /// Counts the decisions, and commits none.
    Dry(Instant),
}

/// A policy at work on one namespace.
pub(super) struct Sweep {
    group: Arc<Group>,
    lock: Arc<Mutex<()>>,
    ns: String,
    mode: SweepMode,
    totals: Compaction,
}

impl Sweep {
    pub fn new(group: &Arc<Group>, locks: &NamespaceLocks, ns: &str, mode: SweepMode) -> Self {
        Self {
            group: group.clone(),
            lock: locks.of(ns),
            ns: ns.into(),
            mode,
            totals: Compaction::default(),
        }
    }

    /// Looks at every record, with `policy` or else the namespace's own, if it has one.
    pub async fn in_full(mut self, policy: Option<String>) -> Result<Compaction> {
        let (lock, mut from) = (self.lock.clone(), Some(String::new()));
        while let Some(id) = from {
            let _guard = lock.lock().await;
            let view = self.group.view();
            let ns = view.catalog().namespace(&self.ns)?;
            let Some(policy) = policy.as_ref().or(ns.rules.policy.as_ref()) else { break };
            from = self.walk(&view, policy, id).await?;
        }
        Ok(self.totals)
    }

    async fn follow_queue(mut self, slots: Arc<Semaphore>) {
        let (lock, mut from) = (self.lock.clone(), Timestamp::MIN);
        loop {
            let found_work = {
                let (_guard, _slot) = (lock.lock().await, slots.acquire().await);
                self.run_once(&mut from).await
            };
            let Compaction { failed, skipped, .. } = std::mem::take(&mut self.totals);
            if let Some(first) = skipped.first() {
                tracing::warn!(
                    ns = self.ns,
                    "records skipped: {failed}; the first: {}",
                    first.error
                );
            }
            if let Err(error) = &found_work {
                tracing::warn!(ns = self.ns, "the policy will be tried again: {error}");
            }
            if found_work != Ok(true) {
                sleep(TICK).await;
            }
        }
    }

    /// One round on the records that are due, and one of the full scan. True if either had any.
    /// Nothing is due before `from`, so starting there skips the queue's deleted rows.
    async fn run_once(&mut self, from: &mut Timestamp) -> Result<bool> {
        let (view, now) = (self.group.view(), self.group.now());
        let Some((queue, policy)) = self.policy_in(&view) else { return Ok(false) };
        let (rows, earliest) = (view.clone(), *from);
        let due = blocking(move || queue.due(&rows, earliest, now, ROUND_RECORDS)).await?;
        // What is filed after this view falls due after the view's own time.
        *from = due.first().map_or(now, |(at, _)| *at).min(view.replica.time);
        let had_due = !due.is_empty();
        if had_due {
            self.round(&view, &policy, due.into_iter().map(|(_, id)| id).collect()).await?;
        }

        let view = self.group.view();
        let Some((queue, policy)) = self.policy_in(&view) else { return Ok(false) };
        let rows = view.clone();
        let Some(id) = blocking(move || queue.walk(&rows, now)).await? else { return Ok(had_due) };
        let next = self.walk(&view, &policy, id).await?;
        let (ns, seen) = (view.catalog().namespace(&self.ns)?.clone(), view.position());
        let noted = self.group.submit(Lane::Background, self.deadline(), move |sequencer| {
            sequencer.transact(SYSTEM, Priority::Background, |txn| {
                txn.advance_walk(&ns, seen, next.as_deref())
            })
        });
        noted.await.map(|()| true)
    }

    fn policy_in(&self, view: &CoreView) -> Option<(CompactionQueue, String)> {
        let ns = view.catalog().find_namespace(&self.ns)?;
        CompactionQueue::of(ns).zip(ns.rules.policy.clone())
    }

    /// One round on the records from id `from` on. Returns the id to go on from.
    async fn walk(
        &mut self,
        view: &CoreView,
        policy: &str,
        from: String,
    ) -> Result<Option<String>> {
        let (rows, ns) = (view.clone(), view.catalog().namespace(&self.ns)?.clone());
        let ids = blocking(move || records_from(&rows, &ns, &from, ROUND_RECORDS + 1)).await?;
        if ids.is_empty() {
            return Ok(None);
        }
        let done = self.round(view, policy, ids[..ids.len().min(ROUND_RECORDS)].into()).await?;
        Ok(ids.into_iter().nth(done))
    }

    /// Returns how many of the records it dealt with.
    async fn round(&mut self, view: &CoreView, policy: &str, ids: Vec<String>) -> Result<usize> {
        let (group, ns) = (self.group.clone(), view.catalog().namespace(&self.ns)?.clone());
        let round = Round { view: view.clone(), ns, policy: policy.into(), ids, now: group.now() };
        let (hand_over, mut steps) = mpsc::channel(1);
        // Once this task has gone, the thread's next step fails, which ends it.
        let take = move |step| {
            let (answer, answered) = oneshot::channel();
            hand_over.blocking_send((step, answer)).map_err(|_| stopping())?;
            answered.blocking_recv().map_err(|_| stopping())?
        };
        let running = blocking(move || group.plugins().run_policy(round, take));
        let taking = async {
            let mut resumed = Instant::now();
            while let Some((step, answer)) = steps.recv().await {
                let ran = resumed.elapsed();
                let applied = self.take(step).await;
                if let SweepMode::Background = self.mode {
                    sleep_until(resumed + 2 * ran).await;
                }
                resumed = Instant::now();
                answer.send(applied).ok();
            }
        };
        tokio::join!(running, taking).0
    }

    /// Returns whether the step's last part was applied.
    async fn take(&mut self, step: Step) -> Result<bool> {
        if Instant::now() >= self.deadline() {
            return Err(Error::unavailable(
                "the sweep did not end in time; what it has done stays, and --timeout gives it longer",
            ));
        }
        let (step, applied) = if step.parts.is_empty() || matches!(self.mode, SweepMode::Dry(_)) {
            let all = vec![true; step.parts.len()];
            (step, all)
        } else {
            let taken = self.group.submit(Lane::Background, self.deadline(), move |sequencer| {
                let applied = sequencer
                    .transact(POLICY, Priority::Background, |txn| txn.apply_policy_step(&step))?;
                Ok((step, applied))
            });
            taken.await?
        };
        step.count(&applied, &mut self.totals);
        Ok(applied.last() != Some(&false))
    }

    fn deadline(&self) -> Instant {
        match self.mode {
            SweepMode::Background => Instant::now() + INTERNAL_TIMEOUT,
            SweepMode::Now(deadline) | SweepMode::Dry(deadline) => deadline,
        }
    }
}
