//! Replaying a commit on a state that lacks some earlier commits, for a restore that skips them.
//!
//! The effects cannot be copied as they are, because tombstone fragments, GC tasks and compaction
//! marks were derived from a different state. So the author's own changes are made again, and those
//! rows are derived afresh.

use bytes::Bytes;
use foreshore_model::catalog::Member;
use foreshore_model::codec::Decode;
use foreshore_model::commit::{Commit, Effect};
use foreshore_model::merge::Cell;
use foreshore_model::{Error, Namespace, Result, Timestamp};
use foreshore_state::keys::{Scoped, patch_marked_by};
use foreshore_state::{Entry, Fragment, Snapshot, Table};

use crate::Txn;
use crate::txn::Audience;

impl<S: Snapshot> Txn<S> {
    /// Makes the changes of `commit` again. Must not be given the sweeper's commits, which may free
    /// what a skipped commit deleted.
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
                // Its range delete is itemised afresh.
                Effect::Member { key, .. } if Table::Item.holds(key) => {}
                Effect::Item { key, row, .. }
                | Effect::Row { key, row }
                | Effect::Member { key, row, .. } => {
                    if Table::Item.holds(key) {
                        self.redo_item(key, row.clone())?;
                    } else if Table::Catalog.holds(key) {
                        self.redo_entry(key, row.clone())?;
                    } else if let (Some(_), Some(until)) = (patch_marked_by(key), row) {
                        self.keep_marker(key.clone(), Timestamp::from_bytes(until.clone())?)?;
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

    /// The namespace and id of a scoped key. None if a skipped commit created the namespace.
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
            self.record_future_stamp(&ns, &id, ahead.timestamp)?;
        }
        self.mark_written(&ns, &id, content.is_none())?;
        self.set_cell(key, old.as_ref(), new.as_ref(), Audience::Watchers)
    }

    fn redo_entry(&mut self, key: &Bytes, row: Option<Bytes>) -> Result<()> {
        let name = match Entry::parse(key) {
            Some(Entry::Epoch(_)) => return Ok(()),
            Some(Entry::Namespace(name)) => name,
            // A skipped commit may have changed its shared grant.
            Some(entry @ Entry::Member(_)) => {
                let member = row.map(|row| entry.decode::<Member>(&row)).transpose()?;
                let row = member.map(|member| Entry::encode(&self.catalog().resolve(&member)));
                return self.set_row(key.clone(), row);
            }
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
