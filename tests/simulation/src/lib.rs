//! Three cores, a relay and some edges in one thread, under faults that one seed decides.
//!
//! What decides is the product's own code: the sequencer and its terms, apply, functions, policies,
//! the sweeper, feeds, watches, and the edge's writer on redb. What waits is simulated: time, the
//! network, disks and consensus. An oracle sees every commit, and holds each node to the
//! guarantees whenever it shows or answers anything. A broken guarantee is a panic.

mod consensus;
mod cores;
mod disk;
mod duties;
mod edges;
mod faults;
mod feeds;
mod live;
mod network;
mod notes;
mod oracle;
mod owners;
mod plugins;
mod quiet;
mod recovery;
mod rng;
mod rows;
mod scheduler;
mod sessions;
mod setting;
mod settling;
mod snapshots;
mod sweeper;
mod upgrade;
mod users;
mod validation;
mod workload;
mod world;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

pub use self::plugins::Components;
pub use self::recovery::recover_edge;
pub use self::upgrade::{salvage_edge, stored_rows, upgrade_edge, upgrade_marked_log};
use self::world::World;

/// How long the faults go on.
const FAULT_PERIOD: Duration = Duration::from_secs(15);

/// What happened in a run that kept every guarantee.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report {
    /// Of every event and its time, so that two runs can be shown to be the same.
    pub digest: u64,
    /// How often each kind of event came.
    pub tally: BTreeMap<&'static str, u64>,
}

/// Fails with the guarantee that was broken. With `trace`, prints each event.
pub fn run(seed: u64, components: &Components, trace: bool) -> Result<Report, String> {
    let world = World::new(seed, components.clone(), trace);
    let story = async {
        setting::found(&world).await;
        let device = users::start(&world).await;
        workload::start(&world);
        owners::start(&world);
        faults::inject(&world, FAULT_PERIOD).await;
        settling::converge(&world).await;
        device.converge(&world).await;
        quiet::check_bounds(&world).await;
    };
    let outcome = catch_unwind(AssertUnwindSafe(|| world.scheduler.run(story)));
    let report = world.report();
    world.dissolve();
    outcome.map(|()| report).map_err(|panic| match panic.downcast::<String>() {
        Ok(message) => *message,
        Err(other) => other.downcast_ref::<&str>().unwrap_or(&"a panic").to_string(),
    })
}
