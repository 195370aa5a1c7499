//! Settling the timestamp of each operation in a write.
//!
//! The merge rule knows nothing of order, so whatever order a writer means has to be put into the
//! stamps. This runs once, where the write is first accepted: on the core, or on the edge that
//! queues it.

use std::collections::{BTreeMap, HashMap};
use std::ops::{Bound, RangeBounds};

use bytes::Bytes;
use foreshore_model::codec::Decode;
use foreshore_model::{Mode, Namespace, Op, Result, Timestamp, Write};
use foreshore_state::{Fragment, Reader, Snapshot, Table, keys};

/// One stamp for each operation. `clock` is the last time handed out, and moves on.
pub fn assign_stamps<S: Snapshot>(
    reader: &Reader<S>,
    write: &Write,
    clock: &mut Timestamp,
) -> Result<Vec<Timestamp>> {
    let mut stamps = Vec::with_capacity(write.ops.len());
    // For records that this write stamps ahead of the clock, how far.
    let mut ahead = HashMap::new();
    for op in &write.ops {
        *clock = clock.next();
        let record = (op.ns(), op.id());
        let known = reader.catalog.find_namespace(op.ns());
        let ns = known.filter(|ns| ns.mode == Mode::Timestamp);
        let stamp = match (ns, op.timestamp()) {
            // An edge may retry a write to a namespace that has left its catalog.
            (None, Some(own)) if known.is_none() => own,
            (None, _) => *clock,
            (Some(_), Some(own)) => own,
            (Some(ns), None) => {
                let overwritten =
                    latest_overwritten(reader, ns, op)?.max(ahead.get(&record).copied());
                overwritten.map_or(*clock, |latest| latest.next().max(*clock))
            }
        };
        // A writer's stamp that will be refused must not drag the later ones after it.
        let stands =
            |ns: &Namespace| op.timestamp().is_none() || stamp <= *clock + ns.rules.max_future;
        if stamp > *clock && ns.is_some_and(stands) {
            ahead.entry(record).and_modify(|latest| *latest = stamp.max(*latest)).or_insert(stamp);
        }
        stamps.push(stamp);
    }
    if !write.independent && write.ops.len() > 1 {
        break_ties(&write.ops, &mut stamps);
    }
    Ok(stamps)
}

/// The latest timestamp that a default stamp must beat, where the clock alone may not.
fn latest_overwritten<S: Snapshot>(
    reader: &Reader<S>,
    ns: &Namespace,
    op: &Op,
) -> Result<Option<Timestamp>> {
    let Op::DeleteRange(delete) = op else {
        let key = keys::item(ns, op.id(), op.key());
        let cell = reader.cell(&key)?.map(|cell| cell.timestamp);
        return Ok(cell.max(reader.tombstone_over(ns, &key)?));
    };
    // Looking at every item would not be constant time. Only those stamped in the future can beat
    // the clock, and the record keeps the latest of these.
    let ahead = reader.snapshot.get(&keys::scoped(Table::Ahead, ns, &delete.id, &[]))?;
    let Fragment { items, .. } = Fragment::of(ns, delete, Timestamp::MIN);
    Ok(ahead.map(Timestamp::from_bytes).transpose()?.max(reader.latest_pending(items)))
}

/// The operations on one record, with one timestamp, that come later in the batch. Each comes with
/// the greatest stamp that loses to it.
#[derive(Default)]
struct Later<'a> {
    items: BTreeMap<&'a Bytes, Timestamp>,
    ranges: Vec<(Span<'a>, Timestamp)>,
}

type Span<'a> = (Bound<&'a Bytes>, Bound<&'a Bytes>);

/// Where operations of a batch tie, the later must win, but the merge rule would favour a delete or
/// the greater value. So the earlier one is moved back by a microsecond.
fn break_ties(ops: &[Op], stamps: &mut [Timestamp]) {
    let mut groups: HashMap<_, Later> = HashMap::new();
    for (op, stamp) in ops.iter().zip(stamps).rev().filter(|(op, _)| op.timestamp().is_some()) {
        let later = groups.entry((op.ns(), op.id(), *stamp)).or_default();
        if let Op::DeleteRange(delete) = op {
            if delete.to.as_ref().is_some_and(|to| *to <= delete.from) {
                continue;
            }
            let to = delete.to.as_ref().map_or(Bound::Unbounded, Bound::Excluded);
            let span = (Bound::Included(&delete.from), to);
            *stamp = later.items.range::<Bytes, _>(span).fold(*stamp, |low, (_, at)| low.min(*at));
            later.ranges.push((span, *stamp));
        } else {
            let ranges = later
                .ranges
                .iter()
                .filter(|(span, _)| RangeBounds::<Bytes>::contains(span, op.key()));
            let over = ranges.map(|(_, at)| at).chain(later.items.get(op.key()));
            *stamp = over.fold(*stamp, |low, at| low.min(*at));
            let loses = if matches!(op, Op::Put(_)) { stamp.previous() } else { *stamp };
            later.items.insert(op.key(), loses);
        }
    }
}
