//! Saving the writes that a core has lost, before the edge follows the core's new history.
//!
//! A core that is restored from a backup *forks*: an edge may then hold commits that it lacks.
//! The files are `lost/POSITION/NS.jsonl`, which `foreshore lost apply` reads. Each line is an item
//! that the lost commits put or deleted, and the last position that both histories share:
//!
//! ```text
//! {"since":"5f3a9c0d12e4b687-42","put":{"id":"tea","key":"","value":7,...}}
//! ```
//!
//! A put's line also lists, in `patches`, the queued patches that the lost commits applied to it.
//! Another edge may still have one in its outbox, and the core must not apply it on top again. A line
//! has `"unlisted":true` if it may include any other queued work: a call, or a patch that the edge
//! cannot name.
//!
//! A line wraps its item, so that `import` refuses it and cannot overwrite something newer. The
//! edge's status points to the files until the operator removes them.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use foreshore_model::codec::Decode;
use foreshore_model::commit::Effect;
use foreshore_model::item_json::write_item;
use foreshore_model::merge::Cell;
use foreshore_model::{Item, Namespace, Position, Query, Result, Scope, Scopes, Timestamp, limits};
use foreshore_state::{KeyRange, Reader, Snapshot, View, keys};

use crate::storage::Storage;

/// What the log and the status say during the copy that follows a fork.
pub const FORKED: &str =
    "the core has lost history that this edge holds, so the edge is copying anew";

/// Saves the puts and deletes of the commits that `old` has and `new` lacks, and returns their
/// count. Repeating it after a crash writes the same files.
pub(crate) fn save(
    storage: &impl Storage,
    (old, new): (&View<impl Snapshot>, &View<impl Snapshot>),
    now: Timestamp,
) -> Result<u64> {
    let since = old.replica.last_shared_with(&new.replica);
    let (fork, mut total) = (Fork { old, new, now, commits: LostCommits::after(since, old)? }, 0);
    for ns in old.catalog().namespaces.values() {
        storage.save_lost_writes(old.position(), &ns.name, |write_line| {
            let mut keep = |verb: &str, item: &Item| {
                let mut line = format!(r#"{{"since":"{since}","{verb}":"#).into_bytes();
                write_item(&mut line, item, ns.format);
                let key = keys::item(ns, &item.id, &item.key);
                if let Some(nonces) = fork.commits.patches.get(&key).filter(|_| verb == "put") {
                    line.extend(format!(r#","patches":{nonces:?}"#).bytes());
                }
                if fork.has_unlisted(ns, item, &key)? {
                    line.extend(br#","unlisted":true"#);
                }
                line.extend(b"}\n");
                total += 1;
                write_line(&line)
            };
            fork.lost_puts(ns, |item| keep("put", item))?;
            fork.lost_deletes(ns, |item| keep("delete", item))
        })?;
    }
    Ok(total)
}

/// The states at the ends of two histories.
struct Fork<'a, Old, New> {
    old: &'a View<Old>,
    new: &'a View<New>,
    now: Timestamp,
    commits: LostCommits,
}

impl<Old: Snapshot, New: Snapshot> Fork<'_, Old, New> {
    fn old_reader(&self) -> Reader<'_, Old> {
        Reader { pending: None, ..self.old.reader(self.now) }
    }

    /// Whether the item at `key` may include queued work that its line does not list.
    fn has_unlisted(&self, ns: &Namespace, item: &Item, key: &Bytes) -> Result<bool> {
        // Under a filter, the edge is sent nothing of an item while it does not match.
        let is_followed = self.old.held.as_ref().is_some_and(|it| it.covers(&ns.name, &item.id));
        Ok(!(self.commits.is_complete && is_followed)
            || self.commits.with_stored_markers.contains(key)
            || self.commits.called_records.contains(&keys::items_beside(key)?.start))
    }

    fn lost_puts(&self, ns: &Namespace, mut keep: impl FnMut(&Item) -> Result<()>) -> Result<()> {
        let reader = self.old_reader();
        // Under a filter it has puts to save, but cannot tell a delete from an eviction.
        let reached = self.old.held_rows().within(&Scope::new(&ns.name, "")).bounds();
        each_item(&reader, &reached, |mut item| {
            if self.new.replica.has_reached(item.version.0) {
                return Ok(());
            }
            reader.load(ns, &mut item).and_then(|()| keep(&item))
        })
    }

    /// An item that only the new state has was deleted if both histories have its version. If the
    /// new history has written it, only the old log can tell that from a new item.
    fn lost_deletes(
        &self,
        ns: &Namespace,
        mut keep: impl FnMut(&Item) -> Result<()>,
    ) -> Result<()> {
        let successor = self.new.catalog().find_namespace(&ns.name);
        if successor.is_none_or(|it| it.incarnation != ns.incarnation) {
            return Ok(());
        }
        let (old, both) = (self.old_reader(), held_of(self.old, ns));
        let both = both.intersection(&held_of(self.new, ns));
        each_item(&self.new.reader(self.now), &both, |item| {
            let key = keys::item(ns, &item.id, &item.key);
            let was_there =
                self.old.replica.has_reached(item.version.0) || self.commits.has_deleted(&key);
            if !was_there || old.get(ns, &item.id, &item.key)?.is_some() {
                return Ok(());
            }
            let tombstone = old.cell(&key)?.map(|cell| cell.timestamp);
            // With its tombstone purged, the delete was at least as late as the item.
            let timestamp = tombstone.max(old.tombstone_over(ns, &key)?).unwrap_or(item.timestamp);
            let Item { id, key, version, .. } = item;
            keep(&Item { id, key, timestamp, version, ..Item::default() })
        })
    }
}

fn held_of<S>(view: &View<S>, ns: &Namespace) -> Scopes {
    let whole = Scopes::only(Scope::new(&ns.name, ""));
    view.held.as_ref().map(|held| held.intersection(&whole)).unwrap_or_default()
}

fn each_item(
    reader: &Reader<impl Snapshot>,
    scopes: &Scopes,
    mut visit: impl FnMut(Item) -> Result<()>,
) -> Result<()> {
    for scope in scopes.iter() {
        let mut rest = Some(Query::scope(scope.clone()));
        while let Some(query) = rest {
            let page = reader.page(&query, || false)?;
            page.items.into_iter().try_for_each(&mut visit)?;
            rest = page.next.map(|token| query.resume(token));
        }
    }
    Ok(())
}

/// What the lost commits did that no state shows, as far as the edge's log still has them.
#[derive(Default)]
struct LostCommits {
    /// The log has them all.
    is_complete: bool,
    deleted_keys: BTreeSet<Bytes>,
    deleted_ranges: Vec<KeyRange>,
    /// The nonces of the queued patches that they applied, by item.
    patches: BTreeMap<Bytes, Vec<u64>>,
    /// The items whose patches the core knew by a stored marker. A named patch may have been queued
    /// again under any nonce.
    with_stored_markers: BTreeSet<Bytes>,
    /// The records that queued calls wrote, each by the start of its items.
    called_records: BTreeSet<Bytes>,
}

impl LostCommits {
    fn after(since: Position, view: &View<impl Snapshot>) -> Result<Self> {
        let mut lost = Self { is_complete: view.log_floor().seq <= since.seq, ..Self::default() };
        let mut position = std::cmp::max_by_key(since, view.log_floor(), |it| it.seq);
        while position != view.position() {
            let batch = view.log_after(position, limits::PAGE_BYTES)?;
            for effect in batch.effects() {
                match effect {
                    Effect::Item { key, row, .. } => {
                        let cell = row.clone().map(Cell::from_bytes).transpose()?;
                        if cell.is_none_or(|cell| cell.content.is_none()) {
                            lost.deleted_keys.insert(Bytes::copy_from_slice(key));
                        }
                    }
                    Effect::RangeDeleted { key, end, .. } => {
                        let [key, end] = [key, end].map(|it| Bytes::copy_from_slice(it));
                        lost.deleted_ranges.push(key..end);
                    }
                    Effect::Row { key, .. } if keys::is_call_marker(key) => {
                        lost.called_records.insert(keys::items_beside(key)?.start);
                    }
                    _ => {}
                }
            }
            for commit in &batch.commits {
                lost.note_patches(&commit.effects)?;
            }
            position = batch.through;
        }
        Ok(lost)
    }

    /// A marker names a record, so it counts for each item that its commit wrote there.
    fn note_patches(&mut self, effects: &[Effect]) -> Result<()> {
        let (mut items, mut markers) = (BTreeSet::<Bytes>::new(), BTreeMap::new());
        for effect in effects {
            match effect {
                Effect::Item { key, .. } => {
                    items.insert(key.clone());
                }
                Effect::Row { key, row } => {
                    let nonce = keys::patch_marked_by(key);
                    markers.extend(nonce.map(|nonce| (key, (nonce, row.is_some()))));
                }
                _ => {}
            }
        }
        for (marker, (nonce, is_stored)) in markers {
            for item in items.range(keys::items_beside(marker)?) {
                let item = Bytes::copy_from_slice(item);
                if is_stored {
                    self.with_stored_markers.insert(item);
                } else {
                    self.patches.entry(item).or_default().push(nonce);
                }
            }
        }
        Ok(())
    }

    fn has_deleted(&self, key: &Bytes) -> bool {
        self.deleted_keys.contains(key)
            || self.deleted_ranges.iter().any(|range| range.contains(key))
    }
}
