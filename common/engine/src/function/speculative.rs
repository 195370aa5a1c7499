//! Running a function on an edge, without committing.
//!
//! The function reads the edge's view, pending writes included, and its own writes are overlaid in
//! the same way. If it writes nothing, the call was read-only and its result is final. Otherwise
//! reads show its writes as pending until the core has run the queued call.

use std::sync::Arc;

use bytes::Bytes;
use foreshore_host::{Allowance, Transaction};
use foreshore_model::catalog::{Member, PLUGIN_NAMESPACE, Plugin, plugin_record};
use foreshore_model::merge::{Cell, Content};
use foreshore_model::{
    Aggregate, Aggregated, Call, Error, Expiry, Get, Hit, Item, Mode, Namespace, Op, Page, Patch,
    Put, Query, Result, Search, Timestamp, Write, limits,
};
use foreshore_state::{FIRST_TENTATIVE_ENTRY, Fragment, Pending, Reader, Snapshot, View, keys};

use super::queries::QueryReads;
use super::{CallPermissions, invocation};
use crate::prepare::{check_op, check_stamp};
use crate::row_filters::{check_replaced, inline};
use crate::{PatchBase, Plugins, assign_stamps, pending_effects, pending_version};

/// What a function did on an edge.
#[derive(Debug)]
pub struct SpeculativeRun {
    pub value: Result<Bytes>,
    /// With a stamp for each operation. A patch is here as a put of its result.
    pub write: Write,
}

impl Plugins {
    /// Runs the version that `plugin` describes, and blocks meanwhile. None if it needs anything
    /// that the view lacks, or its writes are more than an outbox entry can show.
    pub fn run_speculatively<S: Snapshot + Send + Sync + 'static>(
        &self,
        view: Arc<View<S>>,
        (plugin, caller): (&Arc<Plugin>, &Member),
        call: &Call,
        time: Timestamp,
    ) -> Result<Option<SpeculativeRun>> {
        let pending = view.pending.clone();
        self.run_over_pending((view, pending), (plugin, caller), call, time)
    }

    /// As [`Plugins::run_speculatively`], with other pending writes than the view's own.
    pub fn run_over_pending<S: Snapshot + Send + Sync + 'static>(
        &self,
        (view, pending): (Arc<View<S>>, Pending),
        (plugin, caller): (&Arc<Plugin>, &Member),
        call: &Call,
        time: Timestamp,
    ) -> Result<Option<SpeculativeRun>> {
        if !view.holds(PLUGIN_NAMESPACE, &plugin_record(&plugin.name)) {
            return Ok(None);
        }
        let txn = SpeculativeTxn {
            view: view.clone(),
            pending,
            permissions: CallPermissions::new(plugin.clone(), caller),
            clock: time,
            write: Write::new(),
            shown_bytes: 0,
            is_for_core: false,
        };
        let invocation = invocation(plugin, caller, call, time);
        let (value, txn) = self.component(&view, plugin)?.call(invocation, txn);
        Ok((!txn.is_for_core).then_some(SpeculativeRun { value, write: txn.write }))
    }
}

/// The database as a function on an edge sees it.
struct SpeculativeTxn<S> {
    view: Arc<View<S>>,
    /// The view's pending writes, followed by the function's own.
    pending: Pending,
    permissions: CallPermissions,
    clock: Timestamp,
    write: Write,
    /// The weight of `write`.
    shown_bytes: usize,
    /// Whether the edge has given up, and left the call to the core.
    is_for_core: bool,
}

impl<S: Snapshot> SpeculativeTxn<S> {
    fn reader(&self) -> Reader<'_, S> {
        Reader { pending: Some(&self.pending), ..self.view.reader(self.clock) }
    }

    fn leave_to_core_if(&mut self, must: bool) -> Result<()> {
        self.is_for_core |= must;
        if must { Err(Error::unavailable("the edge leaves the call to the core")) } else { Ok(()) }
    }

    /// Ends the call unless the view knows the namespace, and holds what is read.
    fn require(&mut self, ns: &str, is_held: bool) -> Result<()> {
        self.leave_to_core_if(!is_held || self.view.catalog().find_namespace(ns).is_none())
    }

    /// Whether the view can say what an item is, or the function has written it.
    fn holds_item(&self, ns: &str, id: &str, key: &[u8]) -> bool {
        let is_written = |namespace: &Namespace| {
            self.pending.cells_of(&keys::item(namespace, id, key)).next().is_some()
        };
        self.view.holds_item(&self.permissions.grant, ns, id, key)
            || self.view.reaches(ns, id)
                && self.view.catalog().find_namespace(ns).is_some_and(is_written)
    }

    /// What a patch makes of its item. A call's pending writes are not computed again when the
    /// items under them change, so they hold results.
    fn result_of(&self, ns: &Namespace, patch: &Patch, stamp: Timestamp) -> Result<Put> {
        let (reader, key) = (self.reader(), keys::item(ns, &patch.id, &patch.key));
        let (cell, tombstone) = (reader.cell(&key)?, reader.tombstone_over(ns, &key)?);
        let base = PatchBase { ns, cell: cell.as_ref(), tombstone, now: reader.now };
        let Cell { expires_at, content, .. } =
            base.patched(patch, stamp, pending_version(FIRST_TENTATIVE_ENTRY))?;
        let Content { value, vector } =
            content.ok_or_else(|| Error::internal("a patch has left no value"))?;
        let expiry =
            if expires_at == Timestamp::MAX { Expiry::Never } else { Expiry::At(expires_at) };
        let put = Put::new(&patch.ns, &patch.id, "").key(patch.key.clone()).expiry(expiry);
        Ok(Put { value, vector, ..put })
    }

    /// The latest stamp on what `op` overwrites in a serial namespace. The core orders such writes
    /// by commit, but pending writes are ordered by stamp.
    fn overwritten_in_serial(&self, ns: &Namespace, op: &Op) -> Result<Option<Timestamp>> {
        let reader = self.reader();
        if let Op::DeleteRange(delete) = op {
            return reader.latest_pending(Fragment::of(ns, delete, Timestamp::MIN).items);
        }
        let key = keys::item(ns, op.id(), op.key());
        Ok(reader.cell(&key)?.map(|cell| cell.timestamp).max(reader.tombstone_over(ns, &key)?))
    }
}

impl<S: Snapshot + Send + Sync + 'static> Transaction for SpeculativeTxn<S> {
    fn get(&mut self, get: Get) -> Result<Option<Item>> {
        self.permissions.check_get(&get)?;
        self.require(&get.ns, self.holds_item(&get.ns, &get.id, &get.key))?;
        let item = self.reader().get(self.view.catalog().namespace(&get.ns)?, &get.id, &get.key)?;
        self.permissions.shown(&get, item)
    }

    fn scan(&mut self, mut query: Query, allowance: Allowance) -> Result<Page> {
        let records = self.permissions.check_scan(&mut query)?;
        self.require(query.scope.ns(), self.view.can_answer(&records, &query))?;
        let reader = self.permissions.confine(self.reader(), &query);
        let page = QueryReads::default().scan(&reader, &query, allowance);
        page.map_err(|error| self.permissions.conceal_item(error))
    }

    fn aggregate(&mut self, mut asked: Aggregate, allowance: Allowance) -> Result<Aggregated> {
        let records = self.permissions.check_scan(&mut asked.query)?;
        self.require(asked.query.scope.ns(), self.view.can_answer(&records, &asked.query))?;
        let reader = self.permissions.confine(self.reader(), &asked.query);
        let done = QueryReads::default().aggregate(&reader, &asked, allowance);
        done.map_err(|error| self.permissions.conceal_value(error))
    }

    fn search(&mut self, search: Search, allowance: Allowance) -> Result<Vec<Hit>> {
        let (rows, name) = (self.permissions.check_search(&search)?, search.scope.ns());
        self.require(name, self.view.can_search(&rows, &search))?;
        // An index that the edge does not know may be new.
        let ns = self.view.catalog().namespace(name)?;
        let lacks_index = ns.text_index(search.index.as_deref()).is_err();
        self.leave_to_core_if(lacks_index)?;
        let hits = QueryReads::default().search(&self.reader(), (&search, &rows), allowance);
        hits.map_err(|error| self.permissions.conceal_item(error))
    }

    fn write(&mut self, op: Op) -> Result<()> {
        self.permissions.check_write(&op)?;
        let is_held = !matches!(op, Op::Patch(_)) || self.holds_item(op.ns(), op.id(), op.key());
        self.require(op.ns(), is_held)?;
        // As a pending write, it would hide the items that a row filter spares.
        let is_range = matches!(op, Op::DeleteRange(_));
        self.leave_to_core_if(is_range && !self.permissions.grant.write.covers(op.ns(), op.id()))?;
        let catalog = self.view.catalog();
        let (ns, mut clock) = (check_op(catalog, &self.permissions.grant, &op)?, self.clock);
        check_replaced(&self.reader(), (&self.permissions.grant, ns), (&op, clock), &mut 0)?;
        match ns.mode {
            Mode::Timestamp => check_stamp(ns, op.timestamp(), clock)?,
            Mode::Serial => {
                clock = self.overwritten_in_serial(ns, &op)?.unwrap_or(clock).max(clock)
            }
        }
        let mut write = Write::new().and(op);
        write.stamps = assign_stamps(&self.reader(), &write, &mut clock)?;
        if let Op::Patch(patch) = &write.ops[0] {
            let result = self.result_of(ns, patch, write.stamps[0])?;
            self.permissions.grant.check_new_value(&patch.ns, &patch.id, inline(&result.value))?;
            write.ops[0] = Op::Put(result);
        }
        self.shown_bytes += write.ops[0].weight();
        let entry = FIRST_TENTATIVE_ENTRY + self.write.ops.len() as u64;
        self.pending.insert(entry, pending_effects(catalog, &write, true, entry).into())?;
        self.clock = clock;
        self.write.ops.append(&mut write.ops);
        self.write.stamps.append(&mut write.stamps);
        // A small patch can have a large result, which the core does not count against the batch.
        self.leave_to_core_if(self.shown_bytes > limits::BATCH_BYTES.max)
    }
}
