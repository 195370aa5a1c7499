//! When the sweeper runs: every second for what has fallen due, and in full on request.

mod policies;
mod retention;

use std::sync::Arc;
use std::time::Duration;

use foreshore_engine::count_garbage;
use foreshore_model::plugin::Compaction;
use foreshore_model::{FieldIndex, Priority, Result};
use foreshore_server::{Lane, Node, blocking};
use tokio::time::{Instant, sleep};

pub(crate) use self::policies::Turns;
use self::policies::{Manner, Sweep};
pub use self::retention::retire_events;
use crate::admin::plugins::{check_policy, forget_old_versions};
use crate::node::{CoreNode, OWN_PATIENCE};
use crate::raft::not_leading;
use crate::sequencer::SYSTEM;

const TICK: Duration = Duration::from_secs(1);
/// How long indexes are built for between two ticks.
const BUILD_SPELL: Duration = Duration::from_secs(30);
/// Each purge logs a new horizon, so purges are rarer.
const TICKS_PER_PURGE: u64 = 60;

/// What the leader alone does.
pub(crate) async fn keep_house(node: &Arc<CoreNode>) {
    let sweeping = async {
        for tick in 0u64.. {
            let purge = tick % TICKS_PER_PURGE == 0;
            complain(tidy(node, purge).await);
            sleep(TICK).await;
        }
    };
    tokio::join!(sweeping, policies::attend(node), retention::attend(node));
}

fn complain(outcome: Result<()>) {
    if let Some(error) = outcome.err().filter(|error| *error != not_leading()) {
        tracing::warn!("the sweeper will try again: {error}");
    }
}

/// What any core does, so that it can take the lead at once.
pub(crate) async fn keep_ready(node: &Arc<CoreNode>) {
    let saving_the_time = async {
        loop {
            let clock = node.fellowship.clock.clone();
            if let Err(error) = blocking(move || clock.save_if_changed()).await {
                tracing::debug!("saving the time will be tried again: {error}");
            }
            sleep(TICK).await;
        }
    };
    tokio::join!(saving_the_time, keep_warm(node));
}

async fn tidy(node: &CoreNode, purge: bool) -> Result<()> {
    let (deadline, next_tick) = (|| Instant::now() + OWN_PATIENCE, Instant::now() + BUILD_SPELL);
    if purge {
        let forgotten = node.inbox.run(Lane::Background, deadline(), |sequencer| {
            sequencer.transact(SYSTEM, Priority::Background, forget_old_versions)
        });
        forgotten.await?;
    }
    if has_field_index(node, FieldIndex::is_outdated) {
        // In the foreground, since a restore that skips a commit does not redo background work.
        let rebuilding = node.inbox.run(Lane::Background, deadline(), |sequencer| {
            sequencer.transact(SYSTEM, Priority::Foreground, |txn| txn.rebuild_outdated_indexes())
        });
        rebuilding.await?;
    }
    sweep(node, "", purge, deadline).await?;
    // Each step of a build is filed anew, behind whatever has fallen due meanwhile.
    while has_field_index(node, |index| !index.is_built) && Instant::now() < next_tick {
        sweep(node, "", false, deadline).await?;
    }
    Ok(())
}

fn has_field_index(node: &CoreNode, test: impl Fn(&FieldIndex) -> bool) -> bool {
    node.view().catalog().namespaces.values().flat_map(|ns| &ns.field_indexes).any(test)
}

/// Has the plugins compiled before they are called, at the start and after each change to them. It
/// also looks now and then, to let go of what was compiled for a deploy that was then refused.
async fn keep_warm(node: &Arc<CoreNode>) {
    let mut warmed = None;
    for tick in 0u64.. {
        let (view, warming) = (node.view(), node.clone());
        let deployed = Some(view.catalog().plugins.clone());
        if deployed != warmed || tick % TICKS_PER_PURGE == 0 {
            warmed = deployed;
            tokio::task::spawn_blocking(move || warming.calls.plugins.warm(&view)).await.ok();
        } else {
            drop(view);
        }
        sleep(TICK).await;
    }
}

/// Runs the namespace's policy on every record, and frees all that can be freed now.
pub(crate) async fn compact(
    node: &Arc<CoreNode>,
    ns: &str,
    deadline: Instant,
) -> Result<Compaction> {
    node.view().catalog().namespace(ns)?;
    retire_events(&**node, ns).await?;
    // First, since an item that expires is a change that the policy must see.
    let freed = sweep(node, ns, true, || deadline).await?;
    Ok(Compaction { freed, ..Sweep::new(node, ns, Manner::Now(deadline)).in_full(None).await? })
}

/// What [`compact`] would do, with `policy` in place of the namespace's own.
pub(crate) async fn dry_run(
    node: &Arc<CoreNode>,
    ns: &str,
    policy: Option<String>,
    deadline: Instant,
) -> Result<Compaction> {
    let (view, now) = (node.view(), node.now());
    let namespace = view.catalog().namespace(ns)?.clone();
    policy.iter().try_for_each(|policy| check_policy(view.catalog(), policy))?;
    let freed = blocking(move || count_garbage(&view.reader(now), &namespace)).await?;
    Ok(Compaction { freed, ..Sweep::new(node, ns, Manner::Dry(deadline)).in_full(policy).await? })
}

/// Frees what has fallen due. Returns how many rows of namespace `counted` that was.
async fn sweep(
    node: &CoreNode,
    counted: &str,
    mut purge: bool,
    deadline: impl Fn() -> Instant,
) -> Result<u64> {
    let (mut until, mut total) = (None, 0);
    loop {
        let counted = counted.to_owned();
        let step = node.inbox.run(Lane::Background, deadline(), move |sequencer| {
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
