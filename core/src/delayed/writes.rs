//! Running the writes that are due, many in one job.

use bytes::Bytes;
use foreshore_engine::delayed::{List, Slot};
use foreshore_model::{Error, Outcome, Result, Task, Timestamp, Write};
use foreshore_server::Lane;
use foreshore_state::Snapshot;

use super::{Due, author_now, due_part, fail, look};
use crate::deliveries::was_made_again;
use crate::leader::Leader;
use crate::sequencer::Sequencer;

/// What one job runs. It is one Raft entry, and other writes wait for it.
const JOB_WRITES: usize = 256;
const JOB_BYTES: usize = 1 << 20;

/// Runs some of the writes that are due. Returns when it is worth looking again. It moves `from` on
/// past the rows that have been deleted.
pub async fn fire_writes<L: Leader>(leader: &L, from: &mut Bytes) -> Result<Timestamp> {
    let Due { slots, next, seen_through } =
        look(leader, List::Writes, from.clone(), JOB_WRITES).await?;
    *from = seen_through;
    let Some((first, _)) = slots.first() else { return Ok(next) };
    *from = first.0.clone().min(from.clone());
    leader
        .commit(Lane::Heavy, move |sequencer| {
            let most = sequencer.open_bytes() + JOB_BYTES;
            for (slot, _) in &slots {
                if sequencer.open_bytes() >= most {
                    return Ok(Timestamp::MIN);
                }
                fire_write(sequencer, slot)?;
            }
            Ok(Timestamp::MIN)
        })
        .await
}

fn fire_write<S: Snapshot>(sequencer: &mut Sequencer<S>, slot: &Slot) -> Result<()> {
    let Some(part) = due_part(sequencer, slot)? else { return Ok(()) };
    let Task::Write(write) = &part.task else {
        return Err(Error::internal("a call is listed as a write"));
    };
    let catalog = sequencer.reader().catalog;
    let author = author_now(&part.author, catalog).and_then(|author| {
        match was_made_again(&part.incarnations, &author.grant, catalog) {
            Some(ns) => Err(Error::condition_failed(format!(
                "namespace {ns:?} was dropped and made again meanwhile"
            ))),
            None => Ok(author),
        }
    });
    let fired = author.and_then(|author| {
        sequencer.transact(&author.name, write.priority, |txn| {
            let outcomes = txn.apply(&author.grant, write)?;
            let refused =
                write.ops.iter().zip(outcomes).filter_map(|(op, outcome)| match outcome {
                    Outcome::Rejected(cause) => Some((op.clone(), cause)),
                    _ => None,
                });
            let (ops, causes): (Vec<_>, Vec<_>) = refused.unzip();
            let Some(cause) = causes.into_iter().next() else { return txn.vacate(slot) };
            let mut left = part.clone();
            left.task = Task::Write(Write {
                ops,
                independent: true,
                priority: write.priority,
                ..Write::new()
            });
            txn.fail_delayed(slot, left, cause)
        })
    });
    fired.or_else(|cause| fail(sequencer, slot, part, cause))
}
