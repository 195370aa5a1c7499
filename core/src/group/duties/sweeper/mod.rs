//! The sweeper: the leader's garbage collection.
//!
//! Every second it commits the removal of what has fallen due, such as expired items, old tombstones
//! and dropped namespaces, and it builds field indexes. Beside that it cuts series to their retention
//! and runs compaction policies. `compact` does all of it at once for one namespace.
//!
//! All of it goes through the sequencer's background lane in small steps, so requests come first.

mod policies;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use foreshore_engine::count_garbage;
use foreshore_engine::retention::overdue;
use foreshore_model::plugin::Compaction;
use foreshore_model::{FieldIndex, Priority, Result};
use foreshore_server::{Lane, blocking};
use tokio::time::{Instant, sleep};

use self::policies::{NamespaceLocks, Sweep, SweepMode, TICK};
use super::leader::Leader;
use crate::group::raft::not_leading;
use crate::group::requests::admin::plugins::{check_policy, forget_old_versions};
use crate::group::sequencer::SYSTEM;
use crate::group::{Group, INTERNAL_TIMEOUT};

/// How long indexes are built for between two ticks.
const BUILD_BUDGET: Duration = Duration::from_secs(30);
/// Each purge logs a new horizon, so purges are rarer.
const TICKS_PER_PURGE: u64 = 60;
/// An event outlasts its retention by about this share of it, within a tick and an hour.
const PASSES_PER_RETENTION: u32 = 100;
const LONGEST_WAIT: Duration = Duration::from_hours(1);
/// However many series there are, passes take no more than a tenth of the time.
const REST: u32 = 9;

pub(crate) struct Sweeper {
    group: Arc<Group>,
    locks: NamespaceLocks,
}

impl Sweeper {
    pub fn new(group: Arc<Group>) -> Self {
        Self { group, locks: NamespaceLocks::default() }
    }

    /// Runs until it is dropped.
    pub async fn run(&self) {
        let group = &self.group;
        let sweeping = async {
            for tick in 0u64.. {
                log_failure(sweep_tick(group, tick % TICKS_PER_PURGE == 0).await);
                sleep(TICK).await;
            }
        };
        tokio::join!(sweeping, policies::run(group, &self.locks), run_retention(group));
    }

    /// Runs the namespace's policy on every record, and frees all that can be freed now.
    pub async fn compact(&self, ns: &str, deadline: Instant) -> Result<Compaction> {
        let group = &self.group;
        group.view().catalog().namespace(ns)?;
        delete_overdue_events(&**group, ns).await?;
        // First, since an item that expires is a change that the policy must see.
        let freed = sweep(group, ns, true, || deadline).await?;
        Ok(Compaction {
            freed,
            ..Sweep::new(group, &self.locks, ns, SweepMode::Now(deadline)).in_full(None).await?
        })
    }

    /// What [`Self::compact`] would do, with `policy` in place of the namespace's own.
    pub async fn dry_run(
        &self,
        ns: &str,
        policy: Option<String>,
        deadline: Instant,
    ) -> Result<Compaction> {
        let group = &self.group;
        let (view, now) = (group.view(), group.now());
        let namespace = view.catalog().namespace(ns)?.clone();
        policy.iter().try_for_each(|policy| check_policy(view.catalog(), policy))?;
        let freed = blocking(move || count_garbage(&view.reader(now), &namespace)).await?;
        Ok(Compaction {
            freed,
            ..Sweep::new(group, &self.locks, ns, SweepMode::Dry(deadline)).in_full(policy).await?
        })
    }
}

fn log_failure(outcome: Result<()>) {
    if let Some(error) = outcome.err().filter(|error| *error != not_leading()) {
        tracing::warn!("the sweeper will try again: {error}");
    }
}

async fn sweep_tick(group: &Group, purge: bool) -> Result<()> {
    let (deadline, next_tick) =
        (|| Instant::now() + INTERNAL_TIMEOUT, Instant::now() + BUILD_BUDGET);
    if purge {
        let forgotten = group.submit(Lane::Background, deadline(), |sequencer| {
            sequencer.transact(SYSTEM, Priority::Background, forget_old_versions)
        });
        forgotten.await?;
    }
    if has_field_index(group, FieldIndex::is_outdated) {
        // In the foreground, since a restore that skips a commit does not redo background work.
        let rebuilding = group.submit(Lane::Background, deadline(), |sequencer| {
            sequencer.transact(SYSTEM, Priority::Foreground, |txn| txn.rebuild_outdated_indexes())
        });
        rebuilding.await?;
    }
    sweep(group, "", purge, deadline).await?;
    // Each step of a build is queued again, behind whatever has fallen due meanwhile.
    while has_field_index(group, |index| !index.is_built) && Instant::now() < next_tick {
        sweep(group, "", false, deadline).await?;
    }
    Ok(())
}

fn has_field_index(group: &Group, test: impl Fn(&FieldIndex) -> bool) -> bool {
    group.view().catalog().namespaces.values().flat_map(|ns| &ns.field_indexes).any(test)
}

/// Has the plugins compiled before they are called, at the start and after each change to them. Every
/// core does so, to be ready to lead. A periodic pass frees what a refused deploy compiled.
pub(crate) async fn precompile_plugins(group: &Arc<Group>) {
    let mut warmed = group.view().catalog().plugins.clone();
    for tick in 0u64.. {
        let (view, warming) = (group.view(), group.clone());
        let deployed = view.catalog().plugins.clone();
        if !deployed.ptr_eq(&warmed) || tick % TICKS_PER_PURGE == 0 {
            warmed = deployed;
            tokio::task::spawn_blocking(move || warming.plugins().warm(&view)).await.ok();
        } else {
            drop(view);
        }
        sleep(TICK).await;
    }
}

/// Frees what has fallen due. Returns how many rows of namespace `counted` that was.
async fn sweep(
    group: &Group,
    counted: &str,
    mut purge: bool,
    deadline: impl Fn() -> Instant,
) -> Result<u64> {
    let (mut until, mut total) = (None, 0);
    loop {
        let counted = counted.to_owned();
        let step = group.submit(Lane::Background, deadline(), move |sequencer| {
            let (until, mut freed) = (until.unwrap_or(sequencer.now()), 0);
            let more = sequencer.sweep(until, &mut |ns| freed += u64::from(ns == counted))?;
            // Last, since expiry leaves tombstones that may be below the horizon already.
            if !more && purge {
                sequencer.start_purge();
            }
            Ok((until, freed, more))
        });
        let (began, freed, more) = step.await?;
        (until, total) = (Some(began), total + freed);
        if !more && !std::mem::take(&mut purge) {
            return Ok(total);
        }
    }
}

/// Deletes the events that are older than their namespace's retention.
async fn run_retention(group: &Group) {
    let mut last_passes = HashMap::<u32, (Instant, Duration)>::new();
    loop {
        let catalog = group.view().replica.catalog.clone();
        last_passes
            .retain(|number, _| catalog.namespaces.values().any(|ns| ns.incarnation == *number));
        for ns in catalog.namespaces.values() {
            let Some(retention) = ns.rules.retention else { continue };
            let wait = LONGEST_WAIT.min(retention / PASSES_PER_RETENTION);
            if last_passes
                .get(&ns.incarnation)
                .is_none_or(|(ended, took)| ended.elapsed() >= wait.max(*took * REST))
            {
                let started = Instant::now();
                log_failure(delete_overdue_events(group, &ns.name).await);
                last_passes.insert(ns.incarnation, (Instant::now(), started.elapsed()));
            }
        }
        sleep(TICK).await;
    }
}

/// One pass over every series of a namespace.
pub async fn delete_overdue_events<L: Leader>(leader: &L, ns: &str) -> Result<()> {
    let mut next = Some(String::new());
    while let Some(from) = next {
        // The read shows every write that was decided before this, and no later one may be overdue.
        let now = leader.commit(Lane::Background, |sequencer| Ok(sequencer.now())).await?;
        let name = ns.to_owned();
        let series;
        (series, next) = leader
            .read(move |view| match view.catalog().find_namespace(&name) {
                Some(ns) => overdue(&view.reader(now), ns, &from),
                None => Ok((Vec::new(), None)),
            })
            .await?;
        if !series.is_empty() {
            let name = ns.to_owned();
            leader
                .commit(Lane::Background, move |sequencer| {
                    sequencer.transact(SYSTEM, Priority::Background, |txn| {
                        txn.delete_overdue_events(&name, &series)
                    })
                })
                .await?;
        }
    }
    Ok(())
}
