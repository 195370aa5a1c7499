//! Creating, altering and dropping namespaces and their field indexes.
//!
//! Each change takes constant time, and leaves the bulk work to the sweeper. A new index is
//! maintained by every write from the commit that creates it, while a GC task adds the older items.

use foreshore_model::catalog::Cluster;
use foreshore_model::{FieldIndex, Namespace, Result, Timestamp};
use foreshore_state::{Direction, Entry, Fragment, Snapshot, Table, fields, keys};

use crate::Txn;
use crate::gc::GcTask;
use crate::policy::CompactionQueue;

impl<S: Snapshot> Txn<S> {
    /// Allocates a number that no namespace, index or sink has had.
    pub fn new_number(&mut self) -> Result<u32> {
        let mut cluster = Cluster::clone(&self.catalog().cluster);
        cluster.incarnations += 1;
        self.set_entry(Entry::Cluster, &cluster).map(|()| cluster.incarnations)
    }

    /// Compares `ns` with its stored entry, and schedules GC tasks to build its new indexes and
    /// free its dropped ones.
    pub fn plan_field_indexes(&mut self, ns: &mut Namespace) -> Result<()> {
        let old = self.catalog().find_namespace(&ns.name).map(|old| old.field_indexes.clone());
        let (old, items) = (old.unwrap_or_default(), keys::scope(Table::Item, ns, ""));
        let is_gone = |old: &&FieldIndex| ns.field_indexes.iter().all(|it| it.number != old.number);
        let free = |index| GcTask::Free(vec![fields::rows_of(ns, index)]);
        let mut tasks = Vec::from_iter(old.iter().filter(is_gone).map(free));
        for index in &mut ns.field_indexes {
            match old.iter().find(|old| old.number == index.number) {
                Some(old) => index.is_built = old.is_built,
                None => {
                    index.is_built = self.rows.first(items.clone(), Direction::Forward)?.is_none();
                    let build = GcTask::Index { number: index.number, items: items.clone() };
                    tasks.extend((!index.is_built).then_some(build));
                }
            }
        }
        tasks.iter().try_for_each(|task| {
            let now = self.tick();
            self.schedule(now, task)
        })
    }

    /// Replaces each index that may lack entries with a new one. The new one has a number of its
    /// own, so that a build still under way for the old one cannot mark it as built.
    pub fn rebuild_outdated_indexes(&mut self) -> Result<()> {
        let catalog = self.catalog().clone();
        let namespaces = catalog.namespaces.values();
        for ns in namespaces.filter(|ns| ns.field_indexes.iter().any(FieldIndex::is_outdated)) {
            let mut ns = Namespace::clone(ns);
            for index in ns.field_indexes.iter_mut().filter(|index| index.is_outdated()) {
                (index.number, index.follows_lists) = (self.new_number()?, true);
            }
            self.plan_field_indexes(&mut ns)?;
            self.set_entry(Entry::Namespace(&ns.name), &ns)?;
        }
        Ok(())
    }

    /// Stores a new or altered namespace. Its policy, if it has one, will run on every record.
    pub fn set_namespace(&mut self, mut ns: Namespace) -> Result<()> {
        self.discard_compaction_queue(&ns)?;
        ns.policy_since = ns.rules.policy.is_some().then(|| self.tick());
        if let Some(queue) = CompactionQueue::of(&ns) {
            self.set_walk_cursor(queue, Some(""))?;
        }
        self.set_entry(Entry::Namespace(&ns.name), &ns)
    }

    /// Removes a namespace from the catalog at once, and leaves its rows to the sweeper.
    pub fn drop_namespace(&mut self, name: &str) -> Result<()> {
        let ns = self.catalog().namespace(name)?.clone();
        self.discard_compaction_queue(&ns)?;
        self.tell_sinks_of_drop(&ns)?;
        let rows = |table| keys::scope(table, &ns, "");
        let hidden = Fragment { items: rows(Table::Item), timestamp: Timestamp::MAX };
        let others = [
            Table::Upload,
            Table::Chunk,
            Table::Range,
            Table::FutureStamp,
            Table::Field,
            Table::TombstoneIndex,
        ]
        .map(rows);
        for task in
            [GcTask::FreeHidden { hidden, remove_tombstone: false }, GcTask::Free(others.into())]
        {
            let now = self.tick();
            self.schedule(now, &task)?;
        }
        self.set_row(Entry::Namespace(name).key(), None)
    }
}
