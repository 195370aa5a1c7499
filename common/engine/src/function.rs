//! Functions as optimistic transactions.
//!
//! A function runs on a view, away from the sequencer, and leaves a record of what it read and what
//! it would write. The sequencer commits the writes only if nothing read has changed since.

use std::sync::Arc;

use bytes::Bytes;
use foreshore_host::{Invocation, Transaction};
use foreshore_model::catalog::{Member, Plugin};
use foreshore_model::commit::Effect;
use foreshore_model::{
    Call, Error, Get, Grant, Item, Op, Page, Position, Query, Result, Timestamp, Version, Write,
    limits,
};
use foreshore_state::{KeyRange, Reader, Snapshot, Table, View};

use crate::{Plugins, Txn};

/// What one run of a function read, wrote and returned.
#[derive(Debug)]
pub struct Run {
    pub value: Bytes,
    /// The view that it ran on.
    pub position: Position,
    plugin: Arc<Plugin>,
    grant: Grant,
    write: Write,
    /// Each item got, with the version that the view had.
    items: Vec<(Get, Option<Version>)>,
    ranges: Vec<KeyRange>,
}

impl Plugins {
    /// Blocks for as long as the function runs.
    pub fn run<S: Snapshot + Send + Sync + 'static>(
        &self,
        view: Arc<View<S>>,
        caller: &Member,
        call: &Call,
        now: Timestamp,
    ) -> Result<Run> {
        let plugin = view.catalog().plugin(&call.plugin)?.clone();
        let time = now.max(view.replica.time.next());
        let invocation = Invocation {
            plugin: call.plugin.clone(),
            function: call.function.clone(),
            argument: call.argument.clone(),
            caller: caller.name.clone(),
            time,
            config: plugin.settings.config.clone(),
        };
        let (position, catalog) = (view.position(), view.replica.catalog.clone());
        let run = Run {
            value: Bytes::new(),
            position,
            grant: reach(&plugin, &caller.grant),
            plugin: plugin.clone(),
            write: Write::new(),
            items: Vec::new(),
            ranges: Vec::new(),
        };
        let txn = Txn::new(view.clone(), catalog, position, Position::ORIGIN, time);
        let (value, Recorder { run, .. }) = self.invoke(
            &view,
            &plugin,
            invocation,
            Recorder { view: view.clone(), txn, run, written: 0 },
        )?;
        Ok(Run { value: value?, ..run })
    }
}

/// What a plugin may touch for a caller with this grant.
fn reach(plugin: &Plugin, caller: &Grant) -> Grant {
    let settings = &plugin.settings;
    let own =
        Grant { read: settings.read.clone(), write: settings.write.clone(), ..Grant::default() };
    if settings.as_owner { own } else { own.intersection(caller) }
}

impl Run {
    pub fn is_read_only(&self) -> bool {
        self.write.ops.is_empty()
    }

    /// Whether [`Run::conflicts`] needs the effects since the run's position.
    pub fn has_scanned(&self) -> bool {
        !self.ranges.is_empty()
    }

    /// The namespace and id of each operation that it would write.
    pub fn records(&self) -> impl Iterator<Item = (&str, &str)> {
        self.write.ops.iter().map(|op| (op.ns(), op.id()))
    }

    /// Whether anything that the run relied on is different `now`.
    pub fn conflicts<'a, S: Snapshot>(
        &self,
        now: &Reader<S>,
        mut effects_since: impl Iterator<Item = &'a Effect>,
    ) -> Result<bool> {
        if *now.catalog.plugin(&self.plugin.name)? != self.plugin {
            return Ok(true);
        }
        for (Get { ns, id, key }, version) in &self.items {
            if now.get(now.catalog.namespace(ns)?, id, key)?.map(|item| item.version) != *version {
                return Ok(true);
            }
        }
        let touches = |effect: &Effect, range: &KeyRange| match effect {
            Effect::Item { key, .. } => range.contains(key),
            Effect::RangeDeleted { key, end, .. } => *key < range.end && range.start < *end,
            // A dropped namespace leaves no effect on its items.
            Effect::Row { key, row } => row.is_none() && Table::Catalog.holds(key),
        };
        Ok(self.has_scanned()
            && effects_since.any(|effect| self.ranges.iter().any(|range| touches(effect, range))))
    }

    /// Makes the run's writes in `txn`, which has no conflict with it.
    pub fn commit<S: Snapshot>(&self, txn: &mut Txn<S>) -> Result<Bytes> {
        txn.apply(&self.grant, &self.write)?;
        Ok(self.value.clone())
    }
}

/// The database as a running function sees it.
struct Recorder<S> {
    view: Arc<View<S>>,
    txn: Txn<Arc<View<S>>>,
    run: Run,
    written: usize,
}

impl<S: Snapshot> Recorder<S> {
    fn outside_reach(&self, error: Error) -> Error {
        let scopes = match self.run.plugin.settings.as_owner {
            true => "the scopes it was deployed with",
            false => "the scopes it was deployed with and its caller's grant",
        };
        error.context(format_args!("plugin {:?} is held to {scopes}", self.run.plugin.name))
    }
}

/// A function's memory is small, and a large value would have to fit in it whole.
fn refuse_large(item: &Item) -> Result<()> {
    match item.large {
        Some(_) => Err(Error::plugin(format!(
            "a function cannot read {:?}: {}",
            item.id,
            limits::CHUNK.exceeded()
        ))),
        None => Ok(()),
    }
}

impl<S: Snapshot + Send + Sync + 'static> Transaction for Recorder<S> {
    fn get(&mut self, get: Get) -> Result<Option<Item>> {
        get.validate()?;
        self.run.grant.check_read(&get.ns, &get.id).map_err(|error| self.outside_reach(error))?;
        let ns = self.view.catalog().namespace(&get.ns)?;
        let committed = self.view.reader(self.txn.now()).get(ns, &get.id, &get.key)?;
        let version = committed.as_ref().map(|item| item.version);
        let item = if self.run.is_read_only() {
            committed
        } else {
            self.txn.reader().get(ns, &get.id, &get.key)?
        };
        item.iter().try_for_each(refuse_large)?;
        self.run.items.push((get, version));
        Ok(item)
    }

    fn scan(&mut self, query: Query) -> Result<Page> {
        query.validate()?;
        let (ns, prefix) = (query.scope.ns(), query.scope.prefix());
        self.run.grant.check_read(ns, prefix).map_err(|error| self.outside_reach(error))?;
        let reader = self.txn.reader();
        let bounds = reader.bounds(&query)?;
        if !self.run.ranges.contains(&bounds) {
            self.run.ranges.push(bounds);
        }
        // Nothing can interrupt a host call, so it looks at little and lets the guest come back.
        let page = reader.page(&query, || true)?;
        page.items.iter().try_for_each(refuse_large)?;
        Ok(page)
    }

    fn write(&mut self, op: Op) -> Result<()> {
        self.run.grant.check_write(op.ns(), op.id()).map_err(|error| self.outside_reach(error))?;
        self.written += op.weight();
        limits::BATCH_BYTES.check(self.written)?;
        limits::BATCH_OPS.check(self.run.write.ops.len() + 1)?;
        let mut write = Write::new().and(op);
        self.txn.apply(&self.run.grant, &write)?;
        self.run.write.ops.append(&mut write.ops);
        Ok(())
    }
}
