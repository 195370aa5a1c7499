//! What a watch under row filters may be told of each effect.
//!
//! To the watcher, an item exists only while it matches. So one that moves in is put with no previous
//! value, one that moves out is deleted, and a write to a hidden item is not reported at all.
//!
//! That takes the item's previous value. Where a commit does not have it, the watch can neither name
//! the item, which may be another's, nor pass over it, so it ends. Pending writes never have it. One
//! that removes an item is reported if the stored item, or a pending put of it, matches. A range delete's
//! bounds may be the keys of hidden items, so they are narrowed to the first and last such item.

use std::collections::BTreeMap;

use bytes::Bytes;
use foreshore_model::codec::Decode;
use foreshore_model::commit::Effect;
use foreshore_model::merge::Cell;
use foreshore_model::{Error, Result, Rows};
use foreshore_state::keys::{Scoped, successor, written_by};
use foreshore_state::{Direction, KeyRange, Pending, Snapshot};

use crate::row_filters::inline;

#[derive(Clone)]
pub(crate) struct WatchedRows {
    pub rows: Rows,
    /// The keys of the pending puts that match, each with its last outbox entry.
    pending_puts: BTreeMap<Bytes, u64>,
    /// The first outbox entry that `pending_puts` may have, and the last that has been read into it.
    entries: (u64, u64),
}

/// [`WatchedRows::find_stored`] in some snapshot.
pub(crate) type FindStored<'a> =
    &'a dyn Fn(&WatchedRows, KeyRange, Direction) -> Result<Option<Bytes>>;

impl WatchedRows {
    pub fn new(rows: Rows) -> Self {
        Self { rows, pending_puts: BTreeMap::new(), entries: (0, 0) }
    }

    /// Reads the new entries of an edge's outbox. It forgets those that have left, unless some are
    /// still to be reported as undone.
    pub fn follow(&mut self, outbox: &Pending, has_undone: bool) -> Result<()> {
        let first = outbox.span().map_or(u64::MAX, |entries| *entries.start());
        if !has_undone && first != self.entries.0 {
            self.pending_puts.retain(|_, entry| *entry >= first);
            self.entries.0 = first;
        }
        for (entry, effects) in outbox.entries_after(self.entries.1) {
            for effect in outbox.as_shown(effects).iter() {
                if let Effect::Item { key, row: Some(row), .. } = effect
                    && self.admits(key, &Cell::from_bytes(row.clone())?)?
                {
                    self.pending_puts.insert(key.clone(), entry);
                }
            }
            self.entries.1 = entry;
        }
        Ok(())
    }

    fn admits(&self, key: &[u8], cell: &Cell) -> Result<bool> {
        let (parts, Some(content)) = (Scoped::parse(key)?, &cell.content) else { return Ok(false) };
        Ok(self.rows.admits(parts.ns, &parts.id, inline(&content.value)))
    }

    /// The key of the first stored item in a range that the watcher may see.
    pub fn find_stored(
        &self,
        snapshot: &impl Snapshot,
        items: KeyRange,
        direction: Direction,
    ) -> Result<Option<Bytes>> {
        for row in snapshot.scan(items, direction) {
            let (key, row) = row?;
            if self.admits(&key, &Cell::from_bytes(row)?)? {
                return Ok(Some(key));
            }
        }
        Ok(None)
    }

    /// An effect as the watcher may see it, if at all. `pending` is set for an effect of the outbox.
    /// The error is of history lost if the effect does not say what it removed.
    pub fn narrow(&self, effect: &Effect, pending: Option<FindStored>) -> Result<Option<Effect>> {
        let parts = Scoped::parse(effect.key())?;
        if self.rows.whole.covers(parts.ns, &parts.id) {
            return Ok(Some(effect.clone()));
        }
        let first_shown = |direction: Direction| match pending {
            Some(find_stored) => {
                let put = direction.walk(self.pending_puts.range(written_by(effect))).next();
                let stored = find_stored(self, written_by(effect), direction)?;
                let found = stored.into_iter().chain(put.map(|(key, _)| key.clone()));
                Ok(if matches!(direction, Direction::Forward) { found.min() } else { found.max() })
            }
            None => Err(Error::history_lost(
                "a commit removed items without recording what they were, so a watch under a row \
                 filter cannot follow it; start again from the current state",
            )),
        };
        let (key, row, previous) = match effect {
            Effect::Row { .. } => return Ok(None),
            &Effect::RangeDeleted { timestamp, .. } => {
                let Some(key) = first_shown(Direction::Forward)? else { return Ok(None) };
                let end = successor(first_shown(Direction::Backward)?.as_ref().unwrap_or(&key));
                return Ok(Some(Effect::RangeDeleted { key, end, timestamp }));
            }
            Effect::Item { key, row, previous } | Effect::Member { key, row, previous } => {
                (key, row, previous)
            }
        };
        let cell = |row: &Option<Bytes>| row.clone().map(Cell::from_bytes).transpose();
        let matches =
            |cell: &Option<Cell>| cell.as_ref().map_or(Ok(false), |it| self.admits(key, it));
        let (new, old) = (cell(row)?, cell(previous)?);
        let (is_in, was_in) = (matches(&new)?, matches(&old)?);
        let is_unrecorded = pending.is_some() || old.is_some_and(|old| old.content.is_none());
        let is_reported =
            is_in || was_in || (is_unrecorded && first_shown(Direction::Forward)?.is_some());
        let is_delete = new.is_none_or(|new| new.content.is_none());
        Ok(is_reported.then(|| Effect::Item {
            key: key.clone(),
            row: row.clone().filter(|_| is_in || is_delete),
            previous: previous.clone().filter(|_| was_in),
        }))
    }
}
