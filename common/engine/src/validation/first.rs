//! Checks of a write that is to be committed later. The core makes them all again when it decides.
//!
//! So these refuse only what is wrong by what the node shows. Whatever it lacks the data, the code or
//! the time for, it lets through.

use foreshore_model::catalog::Member;
use foreshore_model::codec::Encode;
use foreshore_model::commit::Effect;
use foreshore_model::merge::{Cell, Content};
use foreshore_model::{
    Call, DeleteRange, Error, ErrorKind, Grant, Mode, Namespace, Op, Put, Result, Timestamp, Value,
    Write,
};
use foreshore_state::{Catalog, FIRST_TENTATIVE_ENTRY, Pending, Reader, Snapshot, View, keys};

use super::{Change, QUICK_STEPS, Returned, breach, for_each_deletion, schemas};
use crate::prepare::{cell_for, check_op, pending_effect};
use crate::row_filters::check_replaced;
use crate::{PatchBase, assign_stamps, has_marker, named_marker, pending_version};

/// Whether `write` is valid whatever is stored, if that can be told without blocking.
pub fn passes_quickly(catalog: &Catalog, write: &Write) -> bool {
    let mut steps = QUICK_STEPS;
    let passes = |op: &Op| {
        let Some(ns) = catalog.find_namespace(op.ns()) else { return true };
        match (&ns.rules.schema, op) {
            _ if ns.rules.validator.is_some() => false,
            (None, _) | (_, Op::Delete(_) | Op::DeleteRange(_)) => true,
            (Some(schema), Op::Put(Put { value: Value::Inline(json), .. })) => {
                matches!(schemas::check_within(schema, json, &mut steps), Some(Ok(())))
            }
            _ => false,
        }
    };
    !catalog.has_validation() || write.ops.iter().all(passes)
}

/// Refuses a write if the value of one of its puts breaks a schema. Blocks.
pub fn check_puts(
    (catalog, grant): (&Catalog, &Grant),
    write: &Write,
    out_of_time: &dyn Fn() -> bool,
) -> Result<()> {
    for op in write.ops.iter().take_while(|_| !out_of_time()) {
        if let (Op::Put(put), Ok(ns)) = (op, check_op(catalog, grant, op)) {
            check_value(ns, op, &put.value)?;
        }
    }
    Ok(())
}

fn check_value(ns: &Namespace, op: &Op, value: &Value) -> Result<()> {
    let (Some(schema), Value::Inline(json)) = (&ns.rules.schema, value) else { return Ok(()) };
    let verdict = schemas::check(schema, json).unwrap_or(Ok(()));
    verdict.map_err(|error| breach(ns, op.id(), op.key(), error))
}

/// Why each operation of a write that an edge is about to queue is refused, if it is. The list may end
/// early. `run` calls a validator over some pending writes, if it can. Blocks.
pub fn check_first<S: Snapshot>(
    (view, now): (&View<S>, Timestamp),
    (author, grant): (&Member, &Grant),
    write: &Write,
    run: &dyn Fn(&Pending, &Call) -> Option<Returned>,
    out_of_time: &dyn Fn() -> bool,
) -> Vec<Option<Error>> {
    let mut clock = now.max(view.replica.time);
    let stamps = match write.stamps.is_empty() {
        true => assign_stamps(&view.reader(now), write, &mut clock).unwrap_or_default(),
        false => write.stamps.clone(),
    };
    // Above every real entry, and below those of whatever a function may write.
    let (pending, entry) = (view.pending.clone(), FIRST_TENTATIVE_ENTRY / 2);
    let mut trial = Trial { view, now, author, run, out_of_time, pending, entry };
    let mut refusals = Vec::new();
    for (op, stamp) in write.ops.iter().zip(stamps).take_while(|_| !out_of_time()) {
        // A patch that is a repeat could be refused for its own first result.
        let marker = named_marker(view.catalog(), &author.name, write, op);
        let is_repeat = marker.is_some_and(|it| has_marker(view, &it, now).unwrap_or(false));
        // What the grant refuses is reported as it is queued. Under a row filter, only the core knows
        // which items a range delete removes.
        let is_allowed = |ns: &&Namespace| match op {
            Op::DeleteRange(delete) => grant.write.covers(&delete.ns, &delete.id),
            _ => check_replaced(&view.reader(now), (grant, *ns), (op, stamp), &mut 0).is_ok(),
        };
        let ns = check_op(view.catalog(), grant, op).ok().filter(|ns| !is_repeat && is_allowed(ns));
        let refusal = match ns.and_then(|ns| trial.apply(ns, op, stamp).err()) {
            Some(fault) if fault.is_transient() || fault.kind() == ErrorKind::Internal => break,
            refusal => refusal,
        };
        let ends_the_write = refusal.is_some() && !write.independent;
        refusals.push(refusal);
        if ends_the_write {
            break;
        }
    }
    refusals
}

/// A write that is being tried on what an edge shows.
struct Trial<'a, S> {
    view: &'a View<S>,
    now: Timestamp,
    author: &'a Member,
    run: &'a dyn Fn(&Pending, &Call) -> Option<Returned>,
    out_of_time: &'a dyn Fn() -> bool,
    /// The view's pending writes, followed by the changes that have been accepted.
    pending: Pending,
    entry: u64,
}

impl<S: Snapshot> Trial<'_, S> {
    fn apply(&mut self, ns: &Namespace, op: &Op, stamp: Timestamp) -> Result<()> {
        let (is_held, version) = (self.view.holds(op.ns(), op.id()), pending_version(self.entry));
        if let Op::DeleteRange(delete) = op {
            if is_held && ns.rules.validator.is_some() {
                self.ask_about_range(ns, (delete, stamp))?;
            }
            return self.show(pending_effect(ns, op, stamp, version));
        }
        let key = keys::item(ns, op.id(), op.key());
        let reader = Reader { pending: Some(&self.pending), ..self.view.reader(self.now) };
        let (old, tombstone) = (reader.cell(&key)?, reader.tombstone_over(ns, &key)?);
        let before = old.as_ref().filter(|old| reader.is_visible(old, tombstone));
        let is_known = before.is_some()
            || self.view.holds_item(&self.author.grant, op.ns(), op.id(), op.key());
        let new = match op {
            Op::Patch(patch) => {
                let base = PatchBase { ns, cell: old.as_ref(), tombstone, now: reader.now };
                // A patch that cannot be applied is refused as it is queued.
                match base.patched(patch, stamp, version) {
                    Ok(new) if is_known => new,
                    _ => return Ok(()),
                }
            }
            _ => cell_for(ns, op, stamp, version),
        };
        if ns.mode == Mode::Timestamp {
            let order = old.as_ref().map(|old| reader.rank(&key, &new, old)).transpose()?;
            if order.is_some_and(|order| order.is_le()) || new.is_hidden_by(tombstone) {
                return Ok(());
            }
        }
        let after = Some(&new).filter(|new| reader.is_visible(new, None));
        if let Some(Content { value, .. }) = after.and_then(|after| after.content.as_ref()) {
            check_value(ns, op, value)?;
        }
        let is_a_change = before.is_some() || after.is_some() || ns.mode == Mode::Timestamp;
        if is_known && is_a_change && ns.rules.validator.is_some() {
            self.ask(&Change::new((ns, op.id(), op.key()), before, after))?;
        }
        self.show(Effect::Item { key, row: Some(new.to_bytes()), previous: None })
    }

    /// The validator sees each item go in turn. The pending writes are left as they were.
    fn ask_about_range(
        &mut self,
        ns: &Namespace,
        (delete, stamp): (&DeleteRange, Timestamp),
    ) -> Result<()> {
        let (earlier, view, out_of_time) = (self.pending.clone(), self.view, self.out_of_time);
        let reader = Reader { pending: Some(&earlier), ..view.reader(self.now) };
        let go_on = || if out_of_time() { Err(super::awaited()) } else { Ok(()) };
        let verdict = for_each_deletion(&reader, ns, (delete, stamp), &go_on, &mut |change| {
            go_on().and_then(|()| self.ask(&change))?;
            let row = Some(Cell::deleted(stamp, pending_version(self.entry)).to_bytes());
            let key = keys::item(ns, change.id, &change.key);
            self.show(Effect::Item { key, row, previous: None })
        });
        self.pending = earlier;
        verdict
    }

    fn ask(&self, change: &Change) -> Result<()> {
        let returned = (self.run)(&self.pending, &change.call(self.author));
        returned.map_or(Ok(()), |returned| change.verdict(returned))
    }

    fn show(&mut self, effect: Effect) -> Result<()> {
        self.entry += 1;
        self.pending.insert(self.entry, [effect].into())
    }
}
