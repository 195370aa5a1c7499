//! When the sweeper runs: every second for what has fallen due, and in full on request.

use std::sync::Arc;
use std::time::Duration;

use foreshore_model::Result;
use foreshore_serve::{Lane, Node};
use tokio::time::{Instant, sleep};

use crate::node::{CoreNode, OWN_PATIENCE};

const TICK: Duration = Duration::from_secs(1);
/// Each purge logs a new horizon, so purges are rarer.
const TICKS_PER_PURGE: u64 = 60;

pub(crate) async fn keep_house(node: Arc<CoreNode>) {
    let sweeping = async {
        for tick in 0u64.. {
            let purge = tick % TICKS_PER_PURGE == 0;
            if let Err(error) = sweep(&node, "", purge, || Instant::now() + OWN_PATIENCE).await {
                tracing::warn!("the sweeper will try again: {error}");
            }
            node.sightings.forget_all_but(node.view().catalog());
            sleep(TICK).await;
        }
    };
    // Beside the sweep, which can be long.
    let measuring = async {
        loop {
            node.measure_disk();
            sleep(TICK).await;
        }
    };
    tokio::join!(sweeping, measuring);
}

/// Frees all that can be freed now. Returns how many rows of `ns` this call freed.
pub(crate) async fn compact(node: &CoreNode, ns: String, deadline: Instant) -> Result<u64> {
    node.view().catalog().namespace(&ns)?;
    sweep(node, &ns, true, || deadline).await
}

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
