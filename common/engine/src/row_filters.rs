//! Holding a write to the row filters of its author's grant, once the stored items are known.
//!
//! An item must match a write filter both before and after the write. `check_op` has checked the value
//! that a put brings, and this checks what it replaces. An item that is absent, deleted or expired is
//! nobody's, so it may be written.
//!
//! The check comes before any condition and before the merge rule, and its error is always the same.
//! So a write tells its author that a hidden item exists, and nothing else about it.
//!
//! A range tombstone would also cover others' items, even those still to arrive. So under a filter a
//! range delete becomes a delete of each item that the author may write.

use std::ops::ControlFlow;

use bytes::Bytes;
use foreshore_model::merge::{Cell, Content};
use foreshore_model::{
    Delete, DeleteRange, Error, ErrorKind, Grant, Mode, Namespace, Op, Outcome, Patch, RequestId,
    Result, Timestamp, Value, Write, limits,
};
use foreshore_state::{Fragment, LentItem, Reader, Snapshot};

use crate::Txn;

/// An operation that reads more than this of the stored items is costly.
const CHEAP_BYTES: usize = 16 << 10;
/// What a costly one counts towards [`limits::COMMIT`], which is all that bounds a batch of them. The
/// true amount would let the author measure hidden items.
const COSTLY_CHARGE: usize = limits::CHUNK.max / 4;

pub(crate) fn charge_for(bytes_read: usize) -> usize {
    if bytes_read > CHEAP_BYTES { COSTLY_CHARGE } else { 0 }
}

/// Whether the grant allows writes to the operation's record, but only under a filter.
pub(crate) fn is_filtered(grant: &Grant, op: &Op) -> bool {
    grant.write_where.reaches(op.ns(), op.id()) && !grant.write.covers(op.ns(), op.id())
}

/// A value as a row filter sees it.
pub(crate) fn inline(value: &Value) -> Option<&[u8]> {
    match value {
        Value::Inline(bytes) => Some(bytes),
        Value::Large(_) => None,
    }
}

fn denial(ns: &Namespace, id: &str) -> Error {
    Error::denied(format!(
        "the grant does not allow this write of {id:?} in namespace {:?}: it would change an item \
         that the grant's row filters leave out",
        ns.name
    ))
}

/// Checks the items that an operation would replace, as `reader` has them. It adds the bytes that it
/// reads to `read`.
pub(crate) fn check_replaced<S: Snapshot>(
    reader: &Reader<S>,
    (grant, ns): (&Grant, &Namespace),
    (op, stamp): (&Op, Timestamp),
    read: &mut usize,
) -> Result<()> {
    let (id, is_patch) = (op.id(), matches!(op, Op::Patch(_)));
    if grant.write.covers(&ns.name, id) && (!is_patch || grant.read.covers(&ns.name, id)) {
        return Ok(());
    }
    if let Op::DeleteRange(delete) = op {
        return deletable(reader, (grant, ns), (delete, stamp), read).map(drop);
    }
    let Some(old) = reader.get(ns, id, op.key())? else { return Ok(()) };
    *read += old.value.len();
    let value = old.large.is_none().then_some(&old.value[..]);
    let is_allowed =
        grant.may_write(&ns.name, id, value) && !(is_patch && grant.hides(&ns.name, id, value));
    if is_allowed { Ok(()) } else { Err(denial(ns, id)) }
}

/// An id under which to store the outcome of a queued write that a filter applies to. The merge rule
/// cannot be left to recognise a repeat, which is denied first if the item has left the filter since.
pub(crate) fn id_for_repeats(grant: &Grant, write: &Write) -> Option<RequestId> {
    let created = *write.stamps.iter().min()?;
    let applies = write.ops.iter().any(|op| is_filtered(grant, op));
    applies.then_some(RequestId::Queued { created, nonce: 0 })
}

/// Passes on the result of a patch, if its author may write that.
///
/// An item that the patch creates must be readable too. Otherwise the author's edge could not be sent the
/// marker, and would show the patch again on top of the item if that then moved in.
pub(crate) fn check_patched(
    grant: &Grant,
    patch: &Patch,
    (creates, new): (bool, Cell),
) -> Result<Cell> {
    if let Some(Content { value, .. }) = &new.content {
        let Patch { ns, id, .. } = patch;
        grant.check_new_value(ns, id, inline(value))?;
        if creates && grant.hides(ns, id, inline(value)) {
            return Err(Error::denied(format!(
                "the grant does not allow this write of {id:?} in namespace {ns:?}: a patch cannot \
                 create an item that its author may not read; use a put"
            )));
        }
    }
    Ok(new)
}

/// The keys of the items that a range delete under a filter removes. It passes over those that the
/// author cannot see, since a refusal would let it search for their keys.
fn deletable<S: Snapshot>(
    reader: &Reader<S>,
    (grant, ns): (&Grant, &Namespace),
    (delete, stamp): (&DeleteRange, Timestamp),
    read: &mut usize,
) -> Result<Vec<Bytes>> {
    let (id, mut keys) = (delete.id.as_str(), Vec::new());
    visit_unhidden(reader, (grant, ns), delete, read, &mut |item, is_writable| {
        if ns.mode == Mode::Serial || item.timestamp <= stamp {
            if !is_writable {
                return Err(denial(ns, id));
            }
            keys.push(Bytes::copy_from_slice(item.name()?.1));
        }
        Ok(())
    })?;
    Ok(keys)
}

/// The latest timestamp in the range of a delete, among the items that the author may know of.
pub(crate) fn latest_in_range<S: Snapshot>(
    reader: &Reader<S>,
    (grant, ns): (&Grant, &Namespace),
    delete: &DeleteRange,
    read: &mut usize,
) -> Result<Option<Timestamp>> {
    let mut latest = None;
    let visited = visit_unhidden(reader, (grant, ns), delete, read, &mut |item, _| {
        latest = latest.max(Some(item.timestamp));
        Ok(())
    });
    match visited {
        Err(fault) if fault.kind() == ErrorKind::Internal => Err(fault),
        // A range that is too large is refused when its turn comes, and perhaps alone.
        _ => Ok(latest),
    }
}

/// Lends `visit` each item of a range that the author may read or write, and whether it may write it.
fn visit_unhidden<S: Snapshot>(
    reader: &Reader<S>,
    (grant, ns): (&Grant, &Namespace),
    delete: &DeleteRange,
    read: &mut usize,
    visit: &mut dyn FnMut(&LentItem, bool) -> Result<()>,
) -> Result<()> {
    let (id, mut rows, mut bytes) = (delete.id.as_str(), 0, 0);
    let reads_some = grant.check_reads_some(&ns.name, id).is_ok();
    let Fragment { items, .. } = Fragment::of(ns, delete, Timestamp::MIN);
    let visited = reader.visit_items(ns, items, &mut |_, item| {
        rows += 1;
        bytes += limits::ENVELOPE + item.and_then(|item| item.value).map_or(0, <[u8]>::len);
        limits::BATCH_OPS.check(rows).and(limits::BATCH_BYTES.check(bytes)).map_err(|error| {
            error.context("under a row filter, a range delete is a batch of the range's items")
        })?;
        if let Some(item) = item {
            let is_writable = grant.may_write(&ns.name, id, item.value);
            if is_writable || (reads_some && !grant.hides(&ns.name, id, item.value)) {
                visit(item, is_writable)?;
            }
        }
        Ok(ControlFlow::Continue(()))
    });
    *read += bytes;
    visited
}

impl<S: Snapshot> Txn<S> {
    /// As [`check_replaced`]. A range delete is left to [`Txn::delete_writable`].
    #[inline(never)]
    pub(crate) fn check_replaced(&mut self, grant: &Grant, ns: &Namespace, op: &Op) -> Result<()> {
        if matches!(op, Op::DeleteRange(_)) {
            return Ok(());
        }
        let mut read = 0;
        let checked = check_replaced(&self.reader(), (grant, ns), (op, self.now()), &mut read);
        checked.inspect_err(|_| self.bytes += charge_for(read))
    }

    /// Evaluates a range delete whose author may write the record only under a filter.
    #[inline(never)]
    pub(crate) fn delete_writable(
        &mut self,
        (grant, ns): (&Grant, &Namespace),
        delete: &DeleteRange,
        stamp: Timestamp,
    ) -> Result<Outcome> {
        let mut read = 0;
        let keys = deletable(&self.reader(), (grant, ns), (delete, stamp), &mut read);
        self.bytes += charge_for(read);
        let tombstone = (ns.mode == Mode::Timestamp).then(|| Cell::deleted(stamp, self.version()));
        let keys = keys?;
        // All at once, so that a refusal comes before the first effect.
        self.validate_range(ns, (delete, stamp), Some(&keys))?;
        for key in keys {
            let op = Op::Delete(Delete::new(&ns.name, &delete.id).key(key));
            let target = self.read_target(ns, &op)?;
            self.replace_validated(ns, &delete.id, target, tombstone.as_ref())?;
        }
        Ok(Outcome::Applied(stamp))
    }
}
