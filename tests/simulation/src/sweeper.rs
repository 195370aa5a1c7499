//! The leader's sweeper: freeing what is due, purging, and running the policy.

use std::sync::Arc;

use foreshore_core::machines::{Log, POLICY, SYSTEM, delete_overdue_events};
use foreshore_engine::policy::{CompactionQueue, Round, records_from};
use foreshore_model::{ErrorKind, Namespace, Priority, Result, Timestamp};
use foreshore_state::View;
use parking_lot::Mutex;

use crate::consensus::SimulatedCore;
use crate::rows::Rows;
use crate::setting::{TRAIL, VISITS};

pub async fn keep_house(seat: SimulatedCore) {
    loop {
        seat.world.pause(100..900).await;
        if seat.world.believes_it_leads(seat.voter) {
            for error in [
                delete_overdue_events(&seat, VISITS).await,
                sweep(&seat).await,
                attend(&seat).await,
            ]
            .into_iter()
            .flat_map(Result::err)
            {
                assert_ne!(error.kind(), ErrorKind::Internal, "{error}");
            }
        }
    }
}

async fn sweep(seat: &SimulatedCore) -> Result<()> {
    let mut purge = seat.world.rng.chance(0.3);
    loop {
        let starts_purge = std::mem::take(&mut purge);
        let step = seat.sequence(move |sequencer| {
            if starts_purge {
                sequencer.start_purge();
            }
            let mut freed = 0;
            Ok((sequencer.sweep(sequencer.now(), &mut |_| freed += 1)?, freed))
        });
        let (more, freed) = step.await?;
        if freed > 0 {
            seat.world.note("rows swept", freed);
        }
        if !more {
            return Ok(());
        }
    }
}

/// The records that are due, and then one of the walk.
async fn attend(seat: &SimulatedCore) -> Result<()> {
    let (view, now) = (seat.view(), seat.world.core_clock(seat.voter));
    let ns = view.catalog().namespace(TRAIL)?.clone();
    let agenda = CompactionQueue::of(&ns).expect("it has a policy");
    for (_, id) in agenda.due(&view, Timestamp::MIN, now, 8)? {
        look_at(seat, (&view, &ns), id).await?;
    }
    let view = seat.view();
    let Some(from) = agenda.walk(&view, now)? else { return Ok(()) };
    let mut ids = records_from(&view, &ns, &from, 2)?.into_iter();
    if let Some(id) = ids.next() {
        look_at(seat, (&view, &ns), id).await?;
    }
    let (seen, next) = (view.position(), ids.next());
    seat.sequence(move |sequencer| {
        sequencer.transact(SYSTEM, Priority::Background, |txn| {
            txn.advance_walk(&ns, seen, next.as_deref())
        })
    })
    .await
}

/// One record to a round, since how many more a round takes on depends on the real clock.
async fn look_at(
    seat: &SimulatedCore,
    (view, ns): (&Arc<View<Rows>>, &Namespace),
    id: String,
) -> Result<()> {
    let (policy, now) = (ns.rules.policy.clone().unwrap(), seat.world.core_clock(seat.voter));
    let round = Round { view: view.clone(), ns: ns.clone(), policy, ids: vec![id], now };
    let steps = Arc::new(Mutex::new(Vec::new()));
    let gathered = steps.clone();
    seat.world.components.plugins.run_policy(round, move |step| {
        gathered.lock().push(step);
        Ok(true)
    })?;
    let steps = std::mem::take(&mut *steps.lock());
    for step in steps {
        seat.world.pause(0..400).await;
        let taken = seat.sequence(move |sequencer| {
            sequencer.transact(POLICY, Priority::Background, |txn| txn.apply_policy_step(&step))
        });
        let stood = taken.await?.iter().all(|stood| *stood);
        seat.world.note(if stood { "policy step taken" } else { "policy step overtaken" }, "");
    }
    Ok(())
}
