//! Keeping indexes of fields in step with their items, and building new ones.
//!
//! Every write keeps an index from the commit that creates it, and a chore adds the items from before.

use bytes::Bytes;
use foreshore_model::catalog::Cluster;
use foreshore_model::merge::Cell;
use foreshore_model::{FieldIndex, Namespace, Result};
use foreshore_state::keys::{self, Scoped};
use foreshore_state::{Entry, Snapshot, Table, fields};

use crate::Txn;
use crate::gc::GcTask;

impl<S: Snapshot> Txn<S> {
    /// A number that no namespace, index or sink has had.
    pub fn new_number(&mut self) -> Result<u32> {
        let mut cluster = Cluster::clone(&self.catalog().cluster);
        cluster.incarnations += 1;
        self.set_entry(Entry::Cluster, &cluster).map(|()| cluster.incarnations)
    }

    /// Has the sweeper build the indexes that `ns` is about to gain, and free those that it is to lose.
    pub fn plan_field_indexes(&mut self, ns: &mut Namespace) -> Result<()> {
        let old = self.catalog().find_namespace(&ns.name).map(|old| old.field_indexes.clone());
        let (old, items) = (old.unwrap_or_default(), keys::scope(Table::Item, ns, ""));
        let is_gone = |old: &&FieldIndex| ns.field_indexes.iter().all(|it| it.number != old.number);
        let free = |index| GcTask::Free(vec![fields::rows_of(ns, index)]);
        let mut chores = Vec::from_iter(old.iter().filter(is_gone).map(free));
        for index in &mut ns.field_indexes {
            match old.iter().find(|old| old.number == index.number) {
                Some(old) => index.is_built = old.is_built,
                None => {
                    index.is_built = self
                        .rows
                        .first(items.clone(), foreshore_state::Direction::Forward)?
                        .is_none();
                    let build = GcTask::Index { number: index.number, items: items.clone() };
                    chores.extend((!index.is_built).then_some(build));
                }
            }
        }
        chores.iter().try_for_each(|task| {
            let now = self.tick();
            self.schedule(now, task)
        })
    }

    /// Replaces each index that may lack entries with a new one. The new one has a number of its own,
    /// so that a build still under way for the old one cannot mark it as built.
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

    /// Changes the entries of the item at `key` from those for one cell to those for another.
    pub(crate) fn reindex(
        &mut self,
        key: &Bytes,
        old: Option<&Cell>,
        new: Option<&Cell>,
    ) -> Result<()> {
        let catalog = self.catalog().clone();
        let Some(ns) = catalog.namespace_of(&Scoped::parse(key)?) else { return Ok(()) };
        for index in &ns.field_indexes {
            let entries =
                |cell: Option<&Cell>| cell.map(|it| fields::entries_in(ns, index, key, it));
            let [old, new] = [old, new].map(|cell| entries(cell).unwrap_or_default());
            for gone in old.iter().filter(|entry| new.binary_search(entry).is_err()) {
                self.set_row(gone.clone(), None)?;
            }
            // One that stays is there already, or the chore will come to it.
            for added in new.iter().filter(|entry| old.binary_search(entry).is_err()) {
                self.set_row(added.clone(), Some(Bytes::new()))?;
            }
        }
        Ok(())
    }
}
