//! Evaluating range deletes.
//!
//! A range delete stores a tombstone [`Fragment`] wherever it is the latest delete, cuts back the
//! fragments that it beats, and leaves the hidden items to the sweeper.
//!
//! A batch may have thousands that overlap. To read the stored fragments anew for each would pass
//! over all that it loses to, and over the removed rows of all that were replaced before it. So a
//! transaction reads each part of the key space once, into [`Coverage`], where a delete finds the
//! parts that it wins without visiting the others.
//!
//! A range delete names a record, so a member whose grant has a row filter cannot be told of it. Where
//! there are such members, it is *itemised* if it is small enough: its items are first deleted one by
//! one, and their previous values say whom each concerns. Those effects are of a kind that watchers
//! with no filter pass over, on an edge of any version.

mod spans;
#[cfg(test)]
mod tests;

use bytes::Bytes;
use foreshore_model::codec::Decode;
use foreshore_model::commit::Effect;
use foreshore_model::merge::Cell;
use foreshore_model::{Mode, Namespace, Outcome, Result, Timestamp};
use foreshore_state::keys::{self, Scoped};
use foreshore_state::{Direction, Fragment, KeyRange, Snapshot, Table};

pub(crate) use self::spans::Spans;
use crate::Txn;
use crate::gc::GcTask;
use crate::txn::Audience;

/// Range deletes are itemised only while their commit is smaller than this. Other writes wait for it.
const ITEMISED_BYTES: usize = 4 << 20;
/// What reading an item counts for, besides its size.
const BYTES_PER_READ: usize = 256;

/// What a transaction knows of the tombstones over all item keys. Empty until its first range delete.
pub(crate) type Coverage = Spans<Cover>;

/// In the order in which a new delete deals with them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Cover {
    /// No fragment crosses either end of such a span.
    Unread,
    Gap,
    /// The span is exactly one fragment.
    Deleted(Timestamp),
}

impl<S: Snapshot> Txn<S> {
    /// Adds a range tombstone. It replaces the record's fragments wherever it is the later delete.
    pub(crate) fn delete_range(
        &mut self,
        ns: &Namespace,
        id: &str,
        new: Fragment,
    ) -> Result<Outcome> {
        let stamp = new.timestamp;
        self.read_fragments(&new.items)?;
        let is_itemised =
            self.catalog().may_have_filtered_readers(&ns.name) && self.itemise(ns, &new)?;
        let mut won = Vec::new();
        while let Some((span, cover)) = self.coverage.least(&new.items) {
            match cover {
                Cover::Deleted(least) if least > stamp && won.is_empty() => {
                    return Ok(Outcome::Superseded(least));
                }
                Cover::Deleted(least) if least >= stamp => break,
                Cover::Deleted(timestamp) => {
                    let old = Fragment { items: span.clone(), timestamp };
                    self.remove_fragment(&old)?;
                    let remains = old.without(std::slice::from_ref(&new.items));
                    remains.iter().try_for_each(|fragment| self.add_fragment(fragment))?;
                }
                Cover::Gap | Cover::Unread => {}
            }
            let part = intersection(span, &new.items);
            self.coverage.set(part.clone(), Cover::Deleted(stamp));
            won.push(part);
        }
        if won.is_empty() {
            return Ok(Outcome::Applied(stamp));
        }
        won.sort_by(|a, b| a.start.cmp(&b.start));
        for adjacent in won.chunk_by(|a, b| a.end == b.start) {
            let items = adjacent[0].start.clone()..adjacent[adjacent.len() - 1].end.clone();
            if adjacent.len() > 1 {
                self.coverage.set(items.clone(), Cover::Deleted(stamp));
            }
            self.add_fragment(&Fragment { items, timestamp: stamp })?;
        }

        let (key, end) = (new.items.start.clone(), new.items.end.clone());
        if is_itemised {
            self.set_row(keys::itemised_marker(ns, id), None)?;
        }
        self.push(Effect::RangeDeleted { key, end, timestamp: stamp })?;
        self.mark_written(ns, id, true)?;
        let (now, remove_tombstone) = (self.tick(), ns.mode == Mode::Serial);
        self.schedule(now, &GcTask::FreeHidden { hidden: new, remove_tombstone })?;
        Ok(Outcome::Applied(stamp))
    }

    /// Whether earlier deletes already hide all that this one would.
    pub(crate) fn is_covered(&mut self, new: &Fragment) -> Result<bool> {
        self.read_fragments(&new.items)?;
        let least = self.coverage.least(&new.items);
        Ok(matches!(least, Some((_, Cover::Deleted(least))) if least >= new.timestamp))
    }

    /// Deletes each visible item that `delete` is about to hide. Returns false if they are too many.
    #[inline(never)]
    fn itemise(&mut self, ns: &Namespace, delete: &Fragment) -> Result<bool> {
        let (mut hidden, mut read, mut is_whole) = (Vec::new(), 0, true);
        for row in self.rows.scan(delete.items.clone(), Direction::Forward) {
            let (key, row) = row?;
            read += BYTES_PER_READ + key.len() + row.len();
            if self.bytes + read > ITEMISED_BYTES {
                is_whole = false;
                break;
            }
            let cell = Cell::from_bytes(row)?;
            if cell.content.is_some()
                && cell.is_hidden_by(Some(delete.timestamp))
                && !cell.is_hidden_by(self.tombstone_over(ns, &key)?)
            {
                hidden.push((key, cell));
            }
        }
        // Nothing else bounds what a batch of range deletes reads here.
        self.bytes += read.min(ITEMISED_BYTES.saturating_sub(self.bytes));
        if !is_whole {
            return Ok(false);
        }
        // It tells a filtered edge the timestamp. The sweeper frees it, as it would have the item.
        let tombstone =
            (ns.mode == Mode::Timestamp).then(|| Cell::deleted(delete.timestamp, self.version()));
        for (key, cell) in hidden {
            // A small item can have many index entries.
            if self.bytes > 3 * ITEMISED_BYTES {
                return Ok(false);
            }
            self.set_cell_in(Some(ns), key, (Some(&cell), tombstone.as_ref()), Audience::Filtered)?;
        }
        Ok(true)
    }

    /// The timestamp of the latest range delete over an item's key.
    pub(crate) fn tombstone_over(&self, ns: &Namespace, key: &Bytes) -> Result<Option<Timestamp>> {
        match self.coverage.get(key) {
            None => self.reader().tombstone_over(ns, key),
            Some((_, Cover::Gap)) => Ok(None),
            Some((_, Cover::Deleted(timestamp))) => Ok(Some(timestamp)),
            Some((span, Cover::Unread)) => {
                let end = record_end(key)?.min(span.end.clone());
                let next = Fragment::after(&self.rows, key, &end).next().transpose()?;
                Ok(next.filter(|it| it.items.contains(key)).map(|it| it.timestamp))
            }
        }
    }

    /// Reads whatever is unread of `items`, which lie in one record.
    ///
    /// It goes backwards, and seeks again from the start of the first fragment that it finds. The
    /// rows of the fragments that one replaced lie within it, and the store may have yet to drop them.
    fn read_fragments(&mut self, items: &KeyRange) -> Result<()> {
        if self.coverage.is_empty() {
            self.coverage.set(Table::Item.range(), Cover::Unread);
        }
        let mut per_seek = 1;
        while let Some((span, Cover::Unread)) = self.coverage.least(items) {
            let mut end = record_end(&items.start)?.min(span.end.clone());
            let wanted = intersection(span, items);
            let (mut found, mut start) = (Vec::new(), wanted.start.clone());
            if wanted.end < end {
                // A fragment is keyed by its end, which may lie beyond what is wanted.
                found.extend(Fragment::after(&self.rows, &wanted.end, &end).next().transpose()?);
                end = found.first().map_or(end, |next| next.items.end.clone());
                start = wanted.end;
            } else {
                let last = Fragment::backwards(&self.rows, &start, &end).take(per_seek);
                found = last.collect::<Result<_>>()?;
                if let Some(first) = found.get(per_seek - 1) {
                    start = first.items.start.clone();
                }
                per_seek *= 2;
            }
            self.coverage.set(start..end, Cover::Gap);
            for Fragment { items, timestamp } in found {
                self.coverage.set(items, Cover::Deleted(timestamp));
            }
        }
        Ok(())
    }
}

fn intersection(a: KeyRange, b: &KeyRange) -> KeyRange {
    a.start.max(b.start.clone())..a.end.min(b.end.clone())
}

fn record_end(key: &Bytes) -> Result<Bytes> {
    Ok(keys::prefixed(key.slice_ref(Scoped::parse(key)?.record)).end)
}
