//! Finding the queued puts and deletes that lie over an item which their author may not write.
//!
//! A write under a row filter is checked against what the edge holds as it is queued. Another's item may
//! arrive under it later, or be there when it is retried. The core will deny that write, so it is not
//! shown: it would take the item from everyone who reads it here. It shows again if the item goes.
//!
//! This is worked out from the outbox and the items, and is not stored.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use foreshore_model::commit::Effect;
use foreshore_model::merge::Content;
use foreshore_model::{Grant, Mode, Result, Timestamp, Value};
use foreshore_state::keys::{self, Scoped};
use foreshore_state::{Catalog, Reader, Snapshot, View};

#[derive(Default)]
pub(crate) struct Denials {
    by_entry: BTreeMap<u64, Filtered>,
    by_item: BTreeMap<Bytes, BTreeSet<u64>>,
    /// The items to check, each with the first entry to check it for.
    stale: BTreeMap<Bytes, u64>,
}

/// An entry that is held to a write filter.
struct Filtered {
    /// Its author, and each relay on the way here.
    members: Vec<String>,
    /// The items that it puts or deletes, and those of them that it may not.
    items: Vec<Bytes>,
    denied: BTreeSet<Bytes>,
}

impl Denials {
    pub fn is_stale(&self) -> bool {
        !self.stale.is_empty()
    }

    /// The items of which an entry's puts and deletes are not to be shown. None if there are none.
    pub fn of(&self, entry: u64) -> Option<&BTreeSet<Bytes>> {
        self.by_entry.get(&entry).map(|it| &it.denied).filter(|denied| !denied.is_empty())
    }

    /// Takes a new entry, or one whose effects may have changed. `members` must all allow it.
    pub fn insert(
        &mut self,
        entry: u64,
        members: &[String],
        effects: &[Effect],
        catalog: &Catalog,
    ) {
        let denied = self.remove(entry);
        let mut known = members.iter().filter_map(|name| catalog.member(name));
        if known.all(|member| member.grant.write_where.is_empty()) {
            return;
        }
        let writes = effects.iter().filter(|effect| matches!(effect, Effect::Item { .. }));
        let items = Vec::from_iter(writes.map(|effect| effect.key().clone()));
        for key in &items {
            self.by_item.entry(key.clone()).or_default().insert(entry);
            let first = self.stale.entry(key.clone()).or_insert(entry);
            *first = entry.min(*first);
        }
        self.by_entry.insert(entry, Filtered { members: members.to_vec(), items, denied });
    }

    /// Returns the items that the entry was denied.
    pub fn remove(&mut self, entry: u64) -> BTreeSet<Bytes> {
        let Some(Filtered { items, denied, .. }) = self.by_entry.remove(&entry) else {
            return BTreeSet::new();
        };
        for key in items {
            if let Some(entries) = self.by_item.get_mut(&key) {
                entries.remove(&entry);
                if entries.is_empty() {
                    self.by_item.remove(&key);
                }
            }
        }
        denied
    }

    /// Notes an effect of a commit, or of an entry that leaves the outbox.
    pub fn observe(&mut self, effect: &Effect) {
        if !self.by_item.is_empty() {
            for (key, _) in self.by_item.range(keys::written_by(effect)) {
                self.stale.insert(key.clone(), 0);
            }
        }
    }

    /// Checks the stale items. Returns the entries whose denials have changed.
    pub fn refresh<S: Snapshot>(&mut self, view: &View<S>, now: Timestamp) -> BTreeSet<u64> {
        let mut changed = BTreeSet::new();
        for (key, from) in std::mem::take(&mut self.stale) {
            // A read of the item fails too, since it starts with the same row.
            let Ok(denied) = self.denied_at((&key, from), view, now) else { continue };
            for entry in self.by_item.get(&key).into_iter().flat_map(|it| it.range(from..)) {
                let Some(filtered) = self.by_entry.get_mut(entry) else { continue };
                let has_changed = match denied.contains(entry) {
                    true => filtered.denied.insert(key.clone()),
                    false => filtered.denied.remove(&key),
                };
                changed.extend(has_changed.then_some(*entry));
            }
        }
        changed
    }

    /// The entries from `from` on that would find the stored item at `key`, and may not write it.
    fn denied_at<S: Snapshot>(
        &self,
        (key, from): (&Bytes, u64),
        view: &View<S>,
        now: Timestamp,
    ) -> Result<BTreeSet<u64>> {
        let (reader, parts) = (view.reader(now), Scoped::parse(key)?);
        let committed = Reader { pending: None, ..reader };
        let (Some(ns), Some(entries), Some(stored)) =
            (reader.catalog.namespace_of(&parts), self.by_item.get(key), committed.cell(key)?)
        else {
            return Ok(BTreeSet::new());
        };
        if !view.reaches_key(key) || !reader.is_visible(&stored, reader.tombstone_over(ns, key)?) {
            return Ok(BTreeSet::new());
        }
        let value = match &stored.content {
            Some(Content { value: Value::Inline(value), .. }) => Some(&value[..]),
            _ => None,
        };
        let forbids = |grant: &Grant| {
            grant.write_where.reaches(parts.ns, &parts.id)
                && !grant.may_write(parts.ns, &parts.id, value)
        };
        let is_forbidden = |entry: &u64| {
            let members = self.by_entry.get(entry).into_iter().flat_map(|it| &it.members);
            members.filter_map(|name| reader.catalog.member(name)).any(|it| forbids(&it.grant))
        };
        let mut denied = BTreeSet::from_iter(entries.range(from..).copied().filter(is_forbidden));
        if !denied.is_empty() {
            // Once another entry has replaced the item, later ones were checked against that.
            for ((other, _), cell) in view.pending.cells_of(key) {
                let wins = ns.mode == Mode::Serial || cell.timestamp > stored.timestamp;
                if wins && denied.last() > Some(&other) && !is_forbidden(&other) {
                    denied.retain(|entry| *entry < other);
                }
            }
        }
        Ok(denied)
    }
}
