//! Making a commit's changes again, on a state that lacks some of the commits before it.
//!
//! Its effects cannot simply be copied: tombstones, chores and agendas were worked out from a state
//! that is now another. So what its author did is done again, and the bookkeeping follows from that.

use bytes::Bytes;
use foreshore_model::codec::Decode;
use foreshore_model::commit::{Commit, Effect};
use foreshore_model::merge::Cell;
use foreshore_model::{Error, Namespace, Result};
use foreshore_state::keys::Scoped;
use foreshore_state::{Entry, Fragment, Snapshot, Table};

use crate::Txn;
use crate::txn::Audience;

impl<S: Snapshot> Txn<S> {
    /// Not for the sweeper's commits, which may be freeing what a missing commit deleted.
    pub fn redo(&mut self, commit: &Commit) -> Result<()> {
        let mut writes = commit.effects.iter().filter_map(Effect::write);
        let stages_upload = writes.any(|(key, row)| Table::Upload.holds(key) && row.is_some());
        let is_plain = |key: &[u8]| {
            [Table::Chunk, Table::Upload, Table::Invitation, Table::Outcome, Table::Delayed]
                .iter()
                .any(|it| it.holds(key))
        };
        for effect in &commit.effects {
            match effect {
                Effect::RangeDeleted { key, end, timestamp } => {
                    if let Some((ns, id)) = self.record_of(key)? {
                        let items = key.clone()..end.clone();
                        self.delete_range(&ns, &id, Fragment { items, timestamp: *timestamp })?;
                    }
                }
                Effect::Item { key, row, .. }
                | Effect::Row { key, row }
                | Effect::Member { key, row, .. } => {
                    if Table::Item.holds(key) {
                        self.redo_item(key, row.clone())?;
                    } else if Table::Catalog.holds(key) {
                        self.redo_entry(key, row.clone())?;
                    } else if is_plain(key)
                        || Table::Due.holds(key) && (stages_upload || row.is_none())
                    {
                        self.set_row(key.clone(), row.clone())?;
                    }
                }
            }
        }
        Ok(())
    }

    /// None if the namespace was made by a commit that is missing.
    fn record_of(&self, key: &[u8]) -> Result<Option<(Namespace, String)>> {
        let parts = Scoped::parse(key)?;
        let ns = self.catalog().namespace_of(&parts);
        Ok(ns.map(|ns| (ns.clone(), parts.id.into_owned())))
    }

    fn redo_item(&mut self, key: &Bytes, row: Option<Bytes>) -> Result<()> {
        let Some((ns, id)) = self.record_of(key)? else { return Ok(()) };
        let (old, version) = (self.reader().cell(key)?, self.version());
        let new = row.map(Cell::from_bytes).transpose()?.map(|cell| Cell { version, ..cell });
        let content = new.as_ref().filter(|new| new.content.is_some());
        if let Some(ahead) = content.filter(|new| new.timestamp > self.now()) {
            self.note_ahead(&ns, &id, ahead.timestamp)?;
        }
        self.note_write(&ns, &id, content.is_none())?;
        self.set_cell(key, old.as_ref(), new.as_ref(), Audience::Watchers)
    }

    fn redo_entry(&mut self, key: &Bytes, row: Option<Bytes>) -> Result<()> {
        let name = match Entry::parse(key) {
            Some(Entry::Epoch(_)) => return Ok(()),
            Some(Entry::Namespace(name)) => name,
            _ => return self.set_row(key.clone(), row),
        };
        let new = row.map(|row| Entry::Namespace(name).decode::<Namespace>(&row)).transpose()?;
        match (self.catalog().find_namespace(name).cloned(), new) {
            (None, None) => Ok(()),
            (Some(_), None) => self.drop_namespace(name),
            (Some(old), Some(new)) if old.incarnation != new.incarnation => {
                Err(Error::invalid(format!(
                    "it makes or alters a new namespace {name:?}, and the old one is still there"
                )))
            }
            (old, Some(mut new)) => {
                self.plan_field_indexes(&mut new)?;
                let policy_since = old.and_then(|old| old.policy_since);
                self.set_namespace(Namespace { policy_since, ..new })
            }
        }
    }
}
