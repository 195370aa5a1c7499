//! Functions as optimistic transactions.
//!
//! A function runs on an immutable view, outside the sequencer, and records its read set and its
//! writes in a [`Run`]. The sequencer commits the writes only if nothing in the read set has
//! changed since that view.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;
use foreshore_host::{Allowance, Invocation, Transaction};
use foreshore_model::catalog::{Member, Plugin};
use foreshore_model::commit::Effect;
use foreshore_model::{
    Aggregate, Aggregated, Call, CallOrigin, Error, Get, Grant, Hit, Item, Mode, Op, Page,
    Position, Query, Result, Search, Timestamp, Version, Write,
};
use foreshore_state::{KeyRange, Reader, Snapshot, Table, View, keys};

use super::queries::QueryReads;
use super::{CallPermissions, invocation};
use crate::prepare::check_op;
use crate::validation::Source;
use crate::{Plugins, Txn, assign_stamps};

/// What one run of a function read, wrote and returned.
#[derive(Debug)]
pub struct Run {
    pub value: Bytes,
    /// The position of the view that it ran on.
    pub position: Position,
    /// The catalog's entry in that view. A queued call may have run an earlier version.
    deployed: Arc<Plugin>,
    permissions: CallPermissions,
    queued_at: Option<Timestamp>,
    write: Write,
    /// Each item that it read, with its version in the view. Distinct once the function has returned.
    items: Vec<(Get, Option<Version>)>,
    /// Its ranges are ascending and disjoint once the function has returned.
    queries: QueryReads,
}

impl Plugins {
    /// Runs a function, and blocks until it returns. A queued call runs with the time and the
    /// plugin version in its `origin`.
    pub fn run<S: Snapshot + Send + Sync + 'static>(
        &self,
        view: Arc<View<S>>,
        caller: &Member,
        call: (&Call, Option<&CallOrigin>),
        now: Timestamp,
    ) -> Result<Run> {
        let (invocation, recorder) = Recorder::begin(view, caller, call, now)?;
        let component = self.component(&recorder.view, &recorder.run.permissions.plugin)?;
        Recorder::end(component.call(invocation, recorder))
    }

    /// As [`Plugins::run`], without blocking. None unless the function is loaded and its calls are
    /// short; see [`Component::call_inline`](foreshore_host::Component::call_inline).
    pub fn run_inline<S: Snapshot + Send + Sync + 'static>(
        &self,
        view: Arc<View<S>>,
        caller: &Member,
        call: (&Call, Option<&CallOrigin>),
        now: Timestamp,
    ) -> Option<Result<Run>> {
        let (invocation, recorder) = Recorder::begin(view, caller, call, now).ok()?;
        let component = self.loaded(&recorder.run.permissions.plugin)?;
        component.call_inline(invocation, recorder).map(Recorder::end)
    }
}

/// The database as a running function sees it. Records each read and write.
struct Recorder<S> {
    view: Arc<View<S>>,
    now: Timestamp,
    /// The view with the function's writes, for its later reads. Most functions end with their only
    /// write, which nothing reads, so this is made when it is first needed.
    txn: Option<Box<Txn<Arc<View<S>>>>>,
    /// Whether `txn` lacks the last write.
    is_txn_behind: bool,
    run: Run,
}

impl<S: Snapshot> Recorder<S> {
    fn begin(
        view: Arc<View<S>>,
        caller: &Member,
        (call, origin): (&Call, Option<&CallOrigin>),
        now: Timestamp,
    ) -> Result<(Invocation, Self)> {
        let deployed = view.catalog().plugin(&call.plugin)?.clone();
        let plugin =
            origin.map_or(Ok(deployed.clone()), |origin| version_for(&deployed, origin))?;
        let now = now.max(view.replica.time.next());
        let queued_at = origin.map(|origin| origin.at.min(now));
        let run = Run {
            value: Bytes::new(),
            position: view.position(),
            deployed,
            permissions: CallPermissions::new(plugin.clone(), caller),
            queued_at,
            write: Write::new(),
            items: Vec::new(),
            queries: QueryReads::default(),
        };
        let invocation = invocation(&plugin, caller, call, queued_at.unwrap_or(now));
        Ok((invocation, Self { view, now, txn: None, is_txn_behind: false, run }))
    }

    fn end((value, Self { mut run, .. }): (Result<Bytes>, Self)) -> Result<Run> {
        run.items.sort_by(|(a, _), (b, _)| (&a.ns, &a.id, &a.key).cmp(&(&b.ns, &b.id, &b.key)));
        run.items.dedup();
        run.queries.ranges = merged(run.queries.ranges);
        Ok(Run { value: value?, ..run })
    }

    /// The view with all of the function's writes.
    fn txn(&mut self) -> Result<(&Txn<Arc<View<S>>>, &mut Run)> {
        let Self { view, now, txn, is_txn_behind, run } = self;
        let txn = txn.get_or_insert_with(|| {
            let (catalog, after) = (view.replica.catalog.clone(), view.position());
            let txn = Txn::new(view.clone(), catalog, after, Position::ORIGIN, *now);
            Box::new(txn.with_verdicts_from(Source::Unneeded))
        });
        if let Some(op) = run.write.ops.last().filter(|_| std::mem::take(is_txn_behind)) {
            txn.apply(&run.permissions.grant, &Write::new().and(op.clone()))?;
            *now = txn.now();
        }
        Ok((txn, run))
    }

    fn apply_last_write(&mut self) -> Result<()> {
        if self.is_txn_behind { self.txn().map(drop) } else { Ok(()) }
    }
}

pub(super) fn merged(mut ranges: Vec<KeyRange>) -> Vec<KeyRange> {
    ranges.retain(|range| !range.is_empty());
    ranges.sort_by(|a, b| a.start.cmp(&b.start));
    ranges.dedup_by(|next, last| {
        let adjoins = next.start <= last.end;
        if adjoins && next.end > last.end {
            last.end = next.end.clone();
        }
        adjoins
    });
    ranges
}

fn version_for(deployed: &Plugin, origin: &CallOrigin) -> Result<Arc<Plugin>> {
    deployed.version(&origin.hash).map(Arc::new).ok_or_else(|| {
        Error::not_found(format!(
            "the version of plugin {:?} that this call was made with is no longer kept; \
             `outbox retry` makes the call with the current one",
            deployed.name
        ))
    })
}

impl Run {
    pub fn is_read_only(&self) -> bool {
        self.write.ops.is_empty()
    }

    /// Whether [`Run::conflicts`] needs the effects since the run's position.
    pub fn has_scanned(&self) -> bool {
        !self.queries.ranges.is_empty()
    }

    /// How many items it read by key.
    pub fn items_read(&self) -> usize {
        self.items.len()
    }

    pub fn write(&self) -> &Write {
        &self.write
    }

    /// Whether anything that the run relied on is different `now`.
    pub fn conflicts<'a, S: Snapshot>(
        &self,
        now: &Reader<S>,
        effects_since: impl Iterator<Item = &'a Effect>,
    ) -> Result<bool> {
        Ok(*now.catalog.plugin(&self.deployed.name)? != self.deployed
            || has_changed((&self.items, &self.queries), now, effects_since)?)
    }

    pub(super) fn into_reads(self) -> (impl Iterator<Item = Get>, QueryReads) {
        (self.items.into_iter().map(|(get, _)| get), self.queries)
    }

    /// Makes the run's writes in `txn`, which has no conflict with it.
    pub fn commit<S: Snapshot>(self, txn: &mut Txn<S>) -> Result<Bytes> {
        let Self { write, permissions, queued_at, value, .. } = self;
        if queued_at.is_some() {
            mark_records(txn, &write)?;
        }
        apply_writes(txn, (write, &permissions.grant), queued_at).map(|()| value)
    }

    /// What [`Run::commit`] will do, for [`Plugins::validate`].
    pub fn rehearsal<S: Snapshot>(&self) -> impl FnOnce(&mut Txn<S>) -> Result<()> + Send + use<S> {
        let (write, grant) = (self.write.clone(), self.permissions.grant.clone());
        let queued_at = self.queued_at;
        move |txn| apply_writes(txn, (write, &grant), queued_at)
    }
}

/// Whether any of the items that were read by key, or by queries, is different `now`.
pub(super) fn has_changed<'a, S: Snapshot>(
    (items, queries): (&[(Get, Option<Version>)], &QueryReads),
    now: &Reader<S>,
    mut effects_since: impl Iterator<Item = &'a Effect>,
) -> Result<bool> {
    if queries.is_outdated(now.catalog, now.now) {
        return Ok(true);
    }
    for (Get { ns, id, key }, version) in items {
        if now.get(now.catalog.namespace(ns)?, id, key)?.map(|item| item.version) != *version {
            return Ok(true);
        }
    }
    let ranges = &queries.ranges;
    let first_past = |key| ranges.get(ranges.partition_point(|it| it.end <= key));
    let touches = |effect: &'a Effect| match effect {
        Effect::Item { key, .. } => first_past(key).is_some_and(|it| it.start <= key),
        Effect::RangeDeleted { key, end, .. } => first_past(key).is_some_and(|it| it.start < end),
        // A dropped namespace leaves no effect on its items.
        Effect::Row { key, row } => row.is_none() && Table::Catalog.holds(key),
        Effect::Member { .. } => false,
    };
    Ok(!ranges.is_empty() && effects_since.any(touches))
}

/// Leaves a marker on each record that a queued call writes. If a restore loses the commit, the call
/// may run again from an outbox, so `lost apply` must know which values already include it.
#[inline(never)]
fn mark_records<S: Snapshot>(txn: &mut Txn<S>, write: &Write) -> Result<()> {
    let marker = |op: &Op| Some(keys::call_marker(txn.catalog().find_namespace(op.ns())?, op.id()));
    let markers: BTreeSet<Bytes> = write.ops.iter().filter_map(marker).collect();
    markers.into_iter().try_for_each(|marker| txn.set_row(marker, None))
}

fn apply_writes<S: Snapshot>(
    txn: &mut Txn<S>,
    (mut write, grant): (Write, &Grant),
    queued_at: Option<Timestamp>,
) -> Result<()> {
    // A queued call is stamped from the time it was made, or it would beat the writes queued
    // after it. A range delete needs the present time, to hide all that the function saw.
    let deletes_range = write.ops.iter().any(|op| matches!(op, Op::DeleteRange(_)));
    if let Some(mut clock) = queued_at.filter(|_| !deletes_range) {
        let mode = |op: &Op| txn.catalog().find_namespace(op.ns()).map(|ns| ns.mode);
        let mut merged: Write =
            write.ops.extract_if(.., |op| mode(op) == Some(Mode::Timestamp)).collect();
        merged.stamps = assign_stamps(&txn.reader(), &merged, &mut clock)?;
        txn.apply(grant, &merged)?;
    }
    txn.apply(grant, &write).map(drop)
}

impl<S: Snapshot + Send + Sync + 'static> Transaction for Recorder<S> {
    fn get(&mut self, get: Get) -> Result<Option<Item>> {
        self.run.permissions.check_get(&get)?;
        self.apply_last_write()?;
        let ns = self.view.catalog().namespace(&get.ns)?;
        let committed = self.view.reader(self.now).get(ns, &get.id, &get.key)?;
        let version = committed.as_ref().map(|item| item.version);
        let item = match &self.txn {
            Some(txn) if !self.run.is_read_only() => txn.reader().get(ns, &get.id, &get.key)?,
            _ => committed,
        };
        let item = self.run.permissions.shown(&get, item)?;
        self.run.items.push((get, version));
        Ok(item)
    }

    fn scan(&mut self, mut query: Query, allowance: Allowance) -> Result<Page> {
        self.run.permissions.check_scan(&mut query)?;
        let (txn, run) = self.txn()?;
        let reader = run.permissions.confine(txn.reader(), &query);
        let page = run.queries.scan(&reader, &query, allowance);
        page.map_err(|error| run.permissions.conceal_item(error))
    }

    fn aggregate(&mut self, mut asked: Aggregate, allowance: Allowance) -> Result<Aggregated> {
        self.run.permissions.check_scan(&mut asked.query)?;
        let (txn, run) = self.txn()?;
        let reader = run.permissions.confine(txn.reader(), &asked.query);
        let done = run.queries.aggregate(&reader, &asked, allowance);
        done.map_err(|error| run.permissions.conceal_value(error))
    }

    fn search(&mut self, search: Search, allowance: Allowance) -> Result<Vec<Hit>> {
        let rows = self.run.permissions.check_search(&search)?;
        let (txn, run) = self.txn()?;
        let reader = txn.reader();
        let hits = run.queries.search(&reader, (&search, &rows), allowance);
        hits.map_err(|error| run.permissions.conceal_item(error))
    }

    fn write(&mut self, op: Op) -> Result<()> {
        self.run.permissions.check_write(&op)?;
        self.apply_last_write()?;
        let ns = check_op(self.view.catalog(), &self.run.permissions.grant, &op)?;
        // A patch is applied anew at the commit, so its item need not be in the read set. But if the
        // item has expired by then, the result may match a query that it does not match now.
        if let Op::Patch(patch) = &op {
            let item = self.view.reader(self.now).get(ns, &patch.id, &patch.key)?;
            self.run.queries.add_expiry(item.and_then(|item| item.expires_at));
        }
        let mode = ns.mode;
        self.run.write.ops.push(op);
        self.is_txn_behind = true;
        // Whether a timestamp is refused depends on the stored item, and a refusal ends the call.
        if mode == Mode::Timestamp { self.apply_last_write() } else { Ok(()) }
    }
}
