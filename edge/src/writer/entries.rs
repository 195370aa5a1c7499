//! Completing the index entries that came with a copy.
//!
//! Whoever sends a copy derives its entries. A relay of format 1 leaves out those that a path reaches
//! through a list, even of an index that the core has built whole. So the edge derives those itself,
//! after each copy and when it first opens a state file of format 1.

use bytes::Bytes;
use foreshore_model::{FieldIndex, Namespace, Result};
use foreshore_state::{Direction, Edit, Snapshot, Table, fields, keys};

use super::Writer;

const ENTRIES_AT_A_TIME: usize = 4_096;

impl Writer {
    /// To be called before a view with the copy's items is published.
    pub(super) fn complete_entries(&mut self) -> Result<()> {
        if self.state.meta().has_all_entries || self.state.held().is_none() {
            return Ok(());
        }
        self.state.fold_now(self.replica.position)?;
        let catalog = self.replica.catalog.clone();
        for ns in catalog.namespaces.values() {
            if ns.field_indexes.iter().any(FieldIndex::may_cross_lists) {
                self.add_missing_entries(ns)?;
            }
        }
        self.state.rewrite(Vec::new(), |meta| meta.has_all_entries = true)
    }

    fn add_missing_entries(&mut self, ns: &Namespace) -> Result<()> {
        let mut left = keys::scope(Table::Item, ns, "");
        while !left.is_empty() {
            let (snapshot, mut missing) = (self.state.snapshot(), Vec::new());
            let items = left.clone();
            left.start = left.end.clone();
            for row in snapshot.scan(items, Direction::Forward) {
                let row = row?;
                if missing.len() >= ENTRIES_AT_A_TIME {
                    left.start = row.0;
                    break;
                }
                for (entry, _) in fields::derived_from(&self.replica.catalog, &row)? {
                    if snapshot.get(&entry)?.is_none() {
                        missing.push(Edit::Put(entry, Bytes::new()));
                    }
                }
            }
            self.state.rewrite(missing, |_| ())?;
        }
        Ok(())
    }
}
