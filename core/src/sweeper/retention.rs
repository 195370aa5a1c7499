//! When each namespace's series are cut to its retention.

use std::collections::HashMap;
use std::time::Duration;

use foreshore_engine::retention::overdue;
use foreshore_model::{Priority, Result};
use foreshore_server::{Lane, Node};
use tokio::time::{Instant, sleep};

use super::{TICK, complain};
use crate::leader::Leader;
use crate::node::CoreNode;
use crate::sequencer::SYSTEM;

/// An event outlasts its retention by about this share of it, within a tick and an hour.
const PASSES_PER_RETENTION: u32 = 100;
const LONGEST_WAIT: Duration = Duration::from_hours(1);
/// However many series there are, passes take no more than a tenth of the time.
const REST: u32 = 9;

pub(super) async fn attend(node: &CoreNode) {
    let mut last_passes = HashMap::<u32, (Instant, Duration)>::new();
    loop {
        let catalog = node.view().replica.catalog.clone();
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
                complain(retire_events(node, &ns.name).await);
                last_passes.insert(ns.incarnation, (Instant::now(), started.elapsed()));
            }
        }
        sleep(TICK).await;
    }
}

/// One pass over every series of a namespace.
pub async fn retire_events<L: Leader>(leader: &L, ns: &str) -> Result<()> {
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
                        txn.retire_events(&name, &series)
                    })
                })
                .await?;
        }
    }
    Ok(())
}
