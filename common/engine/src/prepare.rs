//! The part of a write that a core and an edge both run: checking it, and assigning its timestamps.
//!
//! The merge rule ignores the order of arrival, so the order that a writer intends must be encoded
//! in the timestamps. They are assigned once, where the write is first accepted: on the core, or on
//! the edge that queues it. An edge runs the core's checks too, so that most refusals come at once.

use std::collections::BTreeMap;

use foreshore_model::catalog::Member;
use foreshore_model::codec::{Decode, Encode};
use foreshore_model::commit::Effect;
use foreshore_model::merge::{Cell, Content};
use foreshore_model::{
    Error, Expiry, Format, Grant, Mode, Namespace, Op, Outcome, Position, Put, Result, Timestamp,
    Value, Version, Write, json, limits,
};
use foreshore_state::{Catalog, Fragment, Reader, Snapshot, Table, View, keys};
use smallvec::SmallVec;

use crate::patch::{check_patch, try_patches};
use crate::row_filters::{charge_for, check_replaced, inline, is_filtered, latest_in_range};
use crate::ties::break_ties;

/// Runs the checks that do not depend on the stored item. Returns the operation's namespace.
pub(crate) fn check_op<'a>(catalog: &'a Catalog, grant: &Grant, op: &Op) -> Result<&'a Namespace> {
    op.validate()?;
    grant.check_writes_some(op.ns(), op.id())?;
    let ns = catalog.namespace(op.ns())?;
    if let Op::Patch(patch) = op {
        check_patch(ns, grant, patch)?;
    }
    let refuse = |why: &str| Err(Error::invalid(format!("namespace {:?} {why}", ns.name)));
    let restores = matches!(op, Op::Put(Put { restore: true, .. }));
    match ns.mode {
        Mode::Serial if op.timestamp().is_some() && !restores => {
            return refuse("is serial: the core stamps its writes, so they take no timestamp");
        }
        Mode::Timestamp if op.condition().is_some() => {
            return refuse("is in timestamp mode, which has no conditions; use a serial namespace");
        }
        Mode::Timestamp if ns.rules.require_timestamp && op.timestamp().is_none() => {
            return refuse("requires each write to bring its own timestamp");
        }
        _ => {}
    }
    if let Op::Put(put @ Put { vector: Some(vector), .. }) = op {
        let fits = ns.vector_indexes.iter().try_for_each(|index| index.check(vector));
        fits.map_err(|error| error.context(put.place()))?;
    }
    if let Op::Put(Put { value: Value::Inline(value), .. }) = op {
        limits::CHUNK.check(value.len())?;
        if ns.format == Format::Json {
            json::validate(value).map_err(|error| not_json(ns, error))?;
        }
    }
    if let Op::Put(put) = op
        && !grant.write_where.is_empty()
    {
        grant.check_new_value(&put.ns, &put.id, inline(&put.value))?;
    }
    Ok(ns)
}

pub(crate) fn not_json(ns: &Namespace, error: Error) -> Error {
    error.context(format_args!("namespace {:?} holds JSON", ns.name))
}

/// Checks a timestamp that the writer or its edge chose. The core's own need no check.
pub(crate) fn check_stamp(ns: &Namespace, stamp: Option<Timestamp>, now: Timestamp) -> Result<()> {
    stamp.map_or(Ok(()), |stamp| ns.check_timestamp(stamp, now))
}

/// In an independent write, returns `error` as the operation's outcome. Otherwise it fails the
/// whole write.
pub(crate) fn refusal(write: &Write, index: usize, error: Error) -> Result<Error> {
    match error.kind() {
        foreshore_model::ErrorKind::Internal => Err(error),
        _ if crate::validation::is_awaited(&error) => Err(error),
        _ if write.independent => Ok(error),
        _ if write.ops.len() == 1 => Err(error),
        _ => Err(error.context(format_args!("operation {} of the batch", index + 1))),
    }
}

/// The last time that an edge has handed out, and the latest timestamp of the items that an operation
/// writes, among those that the edge has evicted.
pub type EdgeClock<'a> = (&'a mut Timestamp, &'a dyn Fn(&Namespace, &Op) -> Option<Timestamp>);

/// As [`assign_stamps`], for a write that an edge queues. Its author is shown the stamps, so they depend
/// on no item that `grant` hides.
pub fn stamp_queued<S: Snapshot>(
    reader: &Reader<S>,
    grant: &Grant,
    write: &Write,
    (clock, evicted): EdgeClock,
) -> Result<Vec<Timestamp>> {
    let mut charged = 0;
    let overwritten = |ns: &Namespace, op: &Op| -> Result<Option<Timestamp>> {
        if !grant.write.covers(op.ns(), op.id()) && !is_filtered(grant, op) {
            return Ok(None);
        }
        Ok(latest_known(reader, (grant, ns), op, &mut charged)?.max(evicted(ns, op)))
    };
    stamps_above(reader.catalog, write, clock, overwritten).map(SmallVec::into_vec)
}

/// Chooses a timestamp for each operation. `clock` is the last time handed out, and is advanced.
pub fn assign_stamps<S: Snapshot>(
    reader: &Reader<S>,
    write: &Write,
    clock: &mut Timestamp,
) -> Result<Vec<Timestamp>> {
    let overwritten = |ns: &Namespace, op: &Op| latest_overwritten(reader, ns, op);
    stamps_above(reader.catalog, write, clock, overwritten).map(SmallVec::into_vec)
}

/// As [`assign_stamps`], with `overwritten` in place of [`latest_overwritten`].
pub(crate) fn stamps_above(
    catalog: &Catalog,
    write: &Write,
    clock: &mut Timestamp,
    mut overwritten: impl FnMut(&Namespace, &Op) -> Result<Option<Timestamp>>,
) -> Result<SmallVec<[Timestamp; 2]>> {
    let mut stamps = SmallVec::with_capacity(write.ops.len());
    // The latest future timestamp that this write has given each record.
    let mut ahead = BTreeMap::new();
    for op in &write.ops {
        *clock = clock.next();
        let record = (op.ns(), op.id());
        let known = catalog.find_namespace(op.ns());
        let ns = known.filter(|ns| ns.mode == Mode::Timestamp);
        let stamp = match (ns, op.timestamp()) {
            // An edge may retry a write to a namespace that has left its catalog.
            (None, Some(own)) if known.is_none() => own,
            (None, _) => *clock,
            (Some(_), Some(own)) => own,
            (Some(ns), None) => {
                let latest = overwritten(ns, op)?.max(ahead.get(&record).copied());
                latest.map_or(*clock, |latest| latest.next().max(*clock))
            }
        };
        // A timestamp that is too far ahead will be refused, so later operations need not exceed
        // it.
        let is_accepted =
            |ns: &Namespace| op.timestamp().is_none() || stamp <= *clock + ns.rules.max_future;
        if stamp > *clock && ns.is_some_and(is_accepted) {
            ahead.entry(record).and_modify(|latest| *latest = stamp.max(*latest)).or_insert(stamp);
        }
        stamps.push(stamp);
    }
    if !write.independent && write.ops.len() > 1 {
        break_ties(&write.ops, &mut stamps);
    }
    Ok(stamps)
}

/// The latest timestamp on what `op` overwrites. A default stamp must exceed it.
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
    // Scanning the range would not take constant time. Only items stamped in the future can beat
    // the clock, and each record stores the latest such stamp.
    let ahead = reader.snapshot.get(&keys::scoped(Table::FutureStamp, ns, &delete.id, &[]))?;
    let Fragment { items, .. } = Fragment::of(ns, delete, Timestamp::MIN);
    Ok(ahead.map(Timestamp::from_bytes).transpose()?.max(reader.latest_pending(items)?))
}

/// As [`latest_overwritten`], without the items that row filters keep from the author, who is told the
/// stamp. `charged` is what the write's reading has cost so far.
pub(crate) fn latest_known<S: Snapshot>(
    reader: &Reader<S>,
    (grant, ns): (&Grant, &Namespace),
    op: &Op,
    charged: &mut usize,
) -> Result<Option<Timestamp>> {
    if !is_filtered(grant, op) {
        return latest_overwritten(reader, ns, op);
    }
    let mut read = 0;
    let latest = match op {
        Op::DeleteRange(delete) => latest_in_range(reader, (grant, ns), delete, &mut read)?,
        // Even a refused operation's stamp raises those of the later ones in its record.
        _ => latest_overwritten(reader, ns, op)?.filter(|&latest| {
            latest <= reader.now
                || check_replaced(reader, (grant, ns), (op, latest), &mut read).is_ok()
        }),
    };
    *charged += charge_for(read);
    limits::COMMIT.check(*charged).map(|()| latest)
}

/// The cell that a put or a delete of one item leaves if it wins.
pub(crate) fn cell_for(ns: &Namespace, op: &Op, timestamp: Timestamp, version: Version) -> Cell {
    let Op::Put(put) = op else { return Cell::deleted(timestamp, version) };
    let expires_at = match put.expiry.or(ns.rules.ttl.map(Expiry::After)) {
        Some(Expiry::After(ttl)) => timestamp + ttl,
        Some(Expiry::At(time)) => time,
        Some(Expiry::Never) | None => Timestamp::MAX,
    };
    let content = Content { value: put.value.clone(), vector: put.vector.clone() };
    Cell { timestamp, expires_at, revision: 0, version, content: Some(content) }
}

/// Whether every operation is a timestamp write that carries its own value, or a patch that asks to
/// be queued. Any other needs the core.
pub fn is_queueable(catalog: &Catalog, write: &Write) -> bool {
    write.ops.iter().all(|op| {
        let asks = matches!(op, Op::Patch(patch) if patch.queue);
        catalog.find_namespace(op.ns()).is_some_and(|ns| asks || ns.mode == Mode::Timestamp)
            && !matches!(op, Op::Put(Put { value: Value::Large(_), .. }))
    })
}

/// Checks a write as the core will, and assigns its stamps. Rejected operations are removed from an
/// independent write, but there is still one outcome for each original operation. `reader` reads
/// `view`. `refusals` is from [`check_first`](crate::validation::check_first).
pub fn prepare_to_queue<S: Snapshot>(
    (reader, view): (&Reader<S>, &View<S>),
    Member { name, grant, .. }: &Member,
    write: &mut Write,
    clock: EdgeClock,
    refusals: &[Option<Error>],
) -> Result<Vec<Outcome>> {
    write.validate()?;
    let (stamps, mut read) = (stamp_queued(reader, grant, write, clock)?, 0);
    let mut check = |op: &Op, stamp: Timestamp| {
        let ns = check_op(reader.catalog, grant, op)?;
        if grant.has_filters() {
            // The rest cannot be left to the core, since reads would show them until it had decided.
            limits::COMMIT.check(read).map_err(|error| {
                error.context("under a row filter, the values that a batch replaces count too")
            })?;
            check_replaced(reader, (grant, ns), (op, stamp), &mut read)?;
        }
        check_stamp(ns, op.timestamp(), reader.now)
    };
    let decide = |(index, (op, stamp)): (usize, (&Op, Timestamp))| match check(op, stamp)
        .err()
        .or_else(|| refusals.get(index)?.clone())
    {
        None => Ok(Outcome::Queued(stamp)),
        Some(error) => refusal(write, index, error).map(Outcome::Rejected),
    };
    let mut outcomes: Vec<_> =
        write.ops.iter().zip(stamps).enumerate().map(decide).collect::<Result<_>>()?;
    if write.has_patches() {
        try_patches((reader, view), (name.as_str(), grant), write, &mut outcomes)?;
    }
    let queued = |(op, outcome): (Op, &Outcome)| match outcome {
        Outcome::Queued(stamp) => Some((op, *stamp)),
        _ => None,
    };
    (write.ops, write.stamps) =
        std::mem::take(&mut write.ops).into_iter().zip(&outcomes).filter_map(queued).unzip();
    Ok(outcomes)
}

/// The effects that reads show for outbox entry `entry` until the core has decided it. Only a call
/// or a patch can have effects in a serial namespace.
pub fn pending_effects(catalog: &Catalog, write: &Write, is_call: bool, entry: u64) -> Vec<Effect> {
    let effect = |(op, &timestamp): (&Op, &Timestamp)| {
        let ns = catalog.find_namespace(op.ns())?;
        let is_shown = is_call || ns.mode == Mode::Timestamp || matches!(op, Op::Patch(_));
        is_shown.then(|| pending_effect(ns, op, timestamp, pending_version(entry)))
    };
    write.ops.iter().zip(&write.stamps).filter_map(effect).collect()
}

/// The version of what an outbox entry shows. No commit has the origin's epoch, so it cannot match a
/// committed item.
pub fn pending_version(entry: u64) -> Version {
    Version(Position { seq: entry, ..Position::ORIGIN })
}

pub(crate) fn pending_effect(
    ns: &Namespace,
    op: &Op,
    timestamp: Timestamp,
    version: Version,
) -> Effect {
    match op {
        Op::DeleteRange(delete) => {
            let Fragment { items, .. } = Fragment::of(ns, delete, timestamp);
            Effect::RangeDeleted { key: items.start, end: items.end, timestamp }
        }
        Op::Patch(_) => Effect::Row { key: keys::item(ns, op.id(), op.key()), row: None },
        Op::Put(_) | Op::Delete(_) => {
            let row = Some(cell_for(ns, op, timestamp, version).to_bytes());
            Effect::Item { key: keys::item(ns, op.id(), op.key()), row, previous: None }
        }
    }
}
