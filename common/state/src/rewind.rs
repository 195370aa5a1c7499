//! Reading a query's rows as they were at an earlier position, from a later view and the log.
//!
//! A view keeps the store from reusing space, so a slow reader cannot be allowed to keep one. But an
//! item's effect carries the row that it replaced. The first effect on a key after some position thus
//! says what a reader saw there at that position, and a key with no effect is unchanged. An overlay of
//! those rows on the newest view *rewinds* it, as an undo log would.
//!
//! That fails if the log has moved on, or lacks a replaced row, or if the overlay grows too large.

use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::codec::Decode;
use foreshore_model::commit::Effect;
use foreshore_model::merge::Cell;
use foreshore_model::units::format_size;
use foreshore_model::{
    Error, Mode, Namespace, Position, Query, Result, Scope, Scopes, Value, limits,
};

use crate::keys::{self, Scoped};
use crate::{Catalog, KeyRange, Layered, Overlay, Reader, Snapshot, Table, View, replication};

/// A view, and the rows that make it show an earlier position.
pub(crate) struct Rewound<S> {
    pub rows: Layered<Overlay, Arc<View<S>>>,
    /// The overlay undoes the commits up to here.
    undone_through: Position,
    bytes: usize,
}

fn too_old(cause: impl std::fmt::Display) -> Error {
    Error::history_lost(format!(
        "the state was read too slowly for the node to keep it, and {cause}; start again"
    ))
}

fn superseded() -> Error {
    too_old("a pending write in it may have been superseded")
}

impl<S: Snapshot> Rewound<S> {
    /// Starts to rewind `view` to `position`, for a reader of `query`.
    pub fn new(view: Arc<View<S>>, position: Position, query: &Query) -> Result<Self> {
        let Query { scope, one_record, .. } = query;
        let record = one_record.then(|| Scope::around(scope.ns(), scope.prefix()));
        let is_held = view.holds_matches(record.as_ref().unwrap_or(scope), query);
        if !is_held || !view.replica.has_reached(position) {
            return Err(too_old("this node no longer holds that data"));
        }
        if position.seq < view.log_floor().seq {
            return Err(too_old("the log no longer reaches back to it"));
        }
        let rows = Layered { layer: Overlay::new(), base: view };
        Ok(Self { rows, undone_through: position, bytes: 0 })
    }

    pub fn is_ready(&self) -> bool {
        self.undone_through == self.rows.base.position()
    }

    /// Undoes some more commits, for the rows that `query` has yet to read. `then` has the catalog
    /// and the pending writes of the earlier position.
    pub fn step<T: Snapshot>(&mut self, then: &Reader<T>, query: &Query) -> Result<()> {
        let (view, ns) = (self.rows.base.clone(), then.catalog.namespace(query.scope.ns())?);
        if view
            .catalog()
            .find_namespace(&ns.name)
            .is_none_or(|now| now.incarnation != ns.incarnation)
        {
            return Err(Error::not_found(format!("namespace {:?} was dropped", ns.name)));
        }
        let (unread, scopes) = (then.unread(query)?, Scopes::only(query.scope.clone()));
        let batch = view.log_after(self.undone_through, limits::PAGE_BYTES)?;
        for effect in batch.effects() {
            if !replication::covers(&scopes, effect.key()) {
                continue;
            }
            if overlaps(effect, &unread) {
                self.undo(effect, then, ns, query)?;
            } else if let Some(pending) = then.pending
                && let Effect::Row { key, row: None } = effect
                && Table::Range.holds(key)
            {
                // The sweeper frees the stored items that a tombstone hides, but not pending ones.
                let record = keys::items(ns, &Scoped::parse(key)?.id, &[], None);
                if pending.touches(
                    record.start.max(unread.start.clone())..record.end.min(unread.end.clone()),
                ) {
                    return Err(superseded());
                }
            }
        }
        self.undone_through = batch.through;
        Ok(())
    }

    fn undo<T>(
        &mut self,
        effect: &Effect,
        then: &Reader<T>,
        ns: &Namespace,
        query: &Query,
    ) -> Result<()> {
        let Some((key, new)) = effect.write() else {
            return Err(too_old("a range of what was left to read has been deleted"));
        };
        if self.rows.layer.contains_key(key) {
            return Ok(());
        }
        let cell = |row: &Option<Bytes>| row.clone().map(Cell::from_bytes).transpose();
        let old = match effect {
            Effect::Item { previous: old @ Some(row), .. } => {
                let Some(content) = cell(old)?.and_then(|cell| cell.content) else {
                    return Err(too_old("a commit has replaced more values than the log keeps"));
                };
                // A field is read from a large value's chunks, which are freed from the first on.
                if let (Value::Large(large), true) = (content.value, query.reads_fields()) {
                    let upload = keys::upload(Scoped::parse(key)?.record, large.upload);
                    if self.rows.base.get(&keys::chunk(&upload, 0))?.is_none() {
                        return Err(too_old("a large value in it has been replaced and freed"));
                    }
                }
                // A slice would keep the whole batch in memory.
                Some(Bytes::copy_from_slice(row))
            }
            // No item was visible, but there may have been a tombstone that beat a pending write.
            _ => {
                let pending = then.pending.and_then(|pending| pending.latest_writes(key).next());
                if let Some(pending) = pending.filter(|_| ns.mode == Mode::Timestamp)
                    && cell(new)?.is_none_or(|new| new.timestamp > pending.timestamp)
                {
                    return Err(superseded());
                }
                None
            }
        };
        self.bytes += limits::ENVELOPE + key.len() + old.as_ref().map_or(0, Bytes::len);
        if self.bytes > limits::REWOUND_BYTES {
            let most = format_size(limits::REWOUND_BYTES as u64);
            return Err(too_old(format_args!("over {most} of what was left to read has changed")));
        }
        self.rows.layer.insert(Bytes::copy_from_slice(key), old);
        Ok(())
    }

    /// `catalog` without the field indexes of `ns`, if any item is rewound: their entries are not.
    pub fn catalog_for(&self, catalog: &Arc<Catalog>, ns: &str) -> Arc<Catalog> {
        let (mut catalog, now) = (catalog.clone(), self.rows.base.catalog().find_namespace(ns));
        let is_outdated = |then: &&Namespace| {
            !self.rows.layer.is_empty()
                || now.is_none_or(|now| now.field_indexes != then.field_indexes)
        };
        if let Some(then) = catalog.find_namespace(ns).filter(is_outdated) {
            let unindexed = Namespace { field_indexes: Vec::new(), ..then.clone() };
            Arc::make_mut(&mut catalog).namespaces.insert(ns.into(), unindexed.into());
        }
        catalog
    }
}

fn overlaps(effect: &Effect, items: &KeyRange) -> bool {
    match effect {
        Effect::RangeDeleted { key, end, .. } => *key < items.end && items.start < *end,
        _ => Table::Item.holds(effect.key()) && items.contains(effect.key()),
    }
}
