//! The part of a write that an edge can decide alone.

use foreshore_model::codec::Encode;
use foreshore_model::commit::Effect;
use foreshore_model::{
    Grant, Mode, Op, Outcome, Position, Put, Result, Timestamp, Value, Version, Write,
};
use foreshore_state::{Catalog, Fragment, Reader, Snapshot, keys};

use crate::check::{check_op, check_stamp, refusal};
use crate::stamp;
use crate::write::cell_for;

/// Whether every operation is a timestamp write that carries its own value. Any other needs the core.
pub fn is_queueable(catalog: &Catalog, write: &Write) -> bool {
    write.ops.iter().all(|op| {
        catalog.find_namespace(op.ns()).is_some_and(|ns| ns.mode == Mode::Timestamp)
            && !matches!(op, Op::Put(Put { value: Value::Large(_), .. }))
    })
}

/// Checks a write as the core will, and settles its stamps. Operations that an independent write
/// has rejected are taken out of it; the outcomes still line up with the operations it came with.
pub fn prepare_to_queue<S: Snapshot>(
    reader: &Reader<S>,
    grant: &Grant,
    write: &mut Write,
    clock: &mut Timestamp,
) -> Result<Vec<Outcome>> {
    write.validate()?;
    let stamps = stamp::assign_stamps(reader, write, clock)?;
    let decide =
        |(index, (op, stamp)): (usize, (&Op, Timestamp))| match check_op(reader.catalog, grant, op)
            .and_then(|ns| check_stamp(ns, op.timestamp(), reader.now))
        {
            Ok(()) => Ok(Outcome::Queued(stamp)),
            Err(error) => refusal(write, index, error).map(Outcome::Rejected),
        };
    let outcomes: Vec<_> =
        write.ops.iter().zip(stamps).enumerate().map(decide).collect::<Result<_>>()?;
    let queued = |(op, outcome): (Op, &Outcome)| match outcome {
        Outcome::Queued(stamp) => Some((op, *stamp)),
        _ => None,
    };
    (write.ops, write.stamps) =
        std::mem::take(&mut write.ops).into_iter().zip(&outcomes).filter_map(queued).unzip();
    Ok(outcomes)
}

/// What reads show of outbox entry `entry` until the core has decided it. Only a call can have
/// effects in a serial namespace.
pub fn pending_effects(catalog: &Catalog, write: &Write, is_call: bool, entry: u64) -> Vec<Effect> {
    // No commit has the origin's epoch, so this version is no committed item's.
    let version = Version(Position { seq: entry, ..Position::ORIGIN });
    let effect = |(op, &timestamp): (&Op, &Timestamp)| {
        let ns =
            catalog.find_namespace(op.ns()).filter(|ns| is_call || ns.mode == Mode::Timestamp)?;
        Some(if let Op::DeleteRange(delete) = op {
            let Fragment { items, .. } = Fragment::of(ns, delete, timestamp);
            Effect::RangeDeleted { key: items.start, end: items.end, timestamp }
        } else {
            let row = Some(cell_for(ns, op, timestamp, version).to_bytes());
            Effect::Item { key: keys::item(ns, op.id(), op.key()), row, previous: None }
        })
    };
    write.ops.iter().zip(&write.stamps).filter_map(effect).collect()
}
