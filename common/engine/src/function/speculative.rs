//! Running a function on an edge, without committing.
//!
//! The function reads the edge's view, pending writes included, and its own writes are overlaid in
//! the same way. If it writes nothing, the call was read-only and its result is final. Otherwise
//! reads show its writes as pending until the core has run the queued call.

use std::sync::Arc;

use bytes::Bytes;
use foreshore_host::Transaction;
use foreshore_model::catalog::{Member, PLUGIN_NAMESPACE, Plugin, plugin_record};
use foreshore_model::{
    Call, Error, Get, Item, Mode, Namespace, Op, Page, Query, Result, Scope, Timestamp, Write,
};
use foreshore_state::{FIRST_TENTATIVE_ENTRY, Fragment, Pending, Reader, Snapshot, View, keys};

use super::{CallPermissions, invocation, refuse_large};
use crate::prepare::{check_op, check_stamp};
use crate::{Plugins, assign_stamps, pending_effects};

/// What a function did on an edge.
#[derive(Debug)]
pub struct SpeculativeRun {
    pub value: Result<Bytes>,
    /// With a stamp for each operation.
    pub write: Write,
}

impl Plugins {
    /// Runs the version that `plugin` describes, and blocks meanwhile. None if it needs anything
    /// that the view lacks.
    pub fn run_speculatively<S: Snapshot + Send + Sync + 'static>(
        &self,
        view: Arc<View<S>>,
        (plugin, caller): (&Arc<Plugin>, &Member),
        call: &Call,
        time: Timestamp,
    ) -> Result<Option<SpeculativeRun>> {
        if !view.holds(PLUGIN_NAMESPACE, &plugin_record(&plugin.name)) {
            return Ok(None);
        }
        let txn = SpeculativeTxn {
            view: view.clone(),
            pending: view.pending.clone(),
            permissions: CallPermissions::new(plugin.clone(), caller),
            clock: time,
            write: Write::new(),
            lacks_data: false,
        };
        let invocation = invocation(plugin, caller, call, time);
        let (value, txn) = self.component(&view, plugin)?.call(invocation, txn);
        Ok((!txn.lacks_data).then_some(SpeculativeRun { value, write: txn.write }))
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
    lacks_data: bool,
}

impl<S: Snapshot> SpeculativeTxn<S> {
    fn reader(&self) -> Reader<'_, S> {
        Reader { pending: Some(&self.pending), ..self.view.reader(self.clock) }
    }

    /// Ends the call unless the view knows the namespace and, for a read, holds the records.
    fn require(&mut self, ns: &str, read: Option<Scope>) -> Result<()> {
        self.lacks_data |= self.view.catalog().find_namespace(ns).is_none()
            || read.is_some_and(|records| !self.view.holds_all(&records));
        if self.lacks_data { Err(Error::unavailable("the edge lacks the data")) } else { Ok(()) }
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
        self.require(&get.ns, Some(Scope::around(&get.ns, &get.id)))?;
        let item = self.reader().get(self.view.catalog().namespace(&get.ns)?, &get.id, &get.key)?;
        item.iter().try_for_each(refuse_large).map(|()| item)
    }

    fn scan(&mut self, mut query: Query) -> Result<Page> {
        let records = self.permissions.check_scan(&mut query)?;
        self.require(query.scope.ns(), Some(records))?;
        let page = self.permissions.confine(self.reader(), &query).page(&query, || true)?;
        page.items.iter().try_for_each(refuse_large).map(|()| page)
    }

    fn write(&mut self, op: Op) -> Result<()> {
        self.permissions.check_write(&op)?;
        self.require(op.ns(), None)?;
        let catalog = self.view.catalog();
        let (ns, mut clock) = (check_op(catalog, &self.permissions.grant, &op)?, self.clock);
        match ns.mode {
            Mode::Timestamp => check_stamp(ns, op.timestamp(), clock)?,
            Mode::Serial => {
                clock = self.overwritten_in_serial(ns, &op)?.unwrap_or(clock).max(clock)
            }
        }
        let mut write = Write::new().and(op);
        write.stamps = assign_stamps(&self.reader(), &write, &mut clock)?;
        let entry = FIRST_TENTATIVE_ENTRY + self.write.ops.len() as u64;
        self.pending.insert(entry, pending_effects(catalog, &write, true, entry).into())?;
        self.clock = clock;
        self.write.ops.append(&mut write.ops);
        self.write.stamps.append(&mut write.stamps);
        Ok(())
    }
}
