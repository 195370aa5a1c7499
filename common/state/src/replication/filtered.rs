//! The rows that an edge holds by their values, under a row filter.
//!
//! Of a filtered scope, an edge holds the items that match, and nothing that would tell it of any
//! other: no tombstone, no range delete and no index entry. An item that stops matching is *evicted*,
//! by an effect that has its key and no value. A tombstone with the timestamp of that write stands in for
//! the previous row, so that the edge can rank its own writes against it. The edge itself adds the real
//! previous row and the index entries, from the rows that it has.
//!
//! Whether the edge held an item follows from the previous row in the log. Where the log lacks that,
//! it matters whether the record is *open*: inside the edge's grant whatever its values, so that the
//! filter is only the edge's own choice.
//!
//! | The log has | For an open record | For any other |
//! | --- | --- | --- |
//! | A previous row without its value | An eviction, which the edge may ignore | A new copy |
//! | A range delete that is not [itemised](keys::itemised_marker) | That delete, which the edge turns into evictions | A new copy |
//! | A large value, whose chunks come before it does | It is held, since a query's filter could match it | It is not, and no grant's filter matches it |

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::{mem, ptr};

use bytes::Bytes;
use foreshore_model::codec::{Decode, Encode};
use foreshore_model::commit::Effect;
use foreshore_model::feed::{MemberClass, ReplicationFilter};
use foreshore_model::merge::{Cell, Content};
use foreshore_model::splice::{Choice, StoredEffect};
use foreshore_model::{
    Error, FilteredScope, FilteredScopes, Namespace, Result, Rows, Scope, Scopes, Timestamp, Value,
};

use super::Message;
use crate::keys::{self, Scoped};
use crate::lookup::IndexLookup;
use crate::store::AnySnapshot;
use crate::{Candidates, Catalog, Direction, KeyRange, Reader, RowVisitor, Snapshot, Table, View};

/// How many candidates are taken from an index at a time.
const WINDOW: usize = 1_024;

/// Decides which rows of some filtered scopes an edge holds.
#[derive(Clone, Copy)]
pub struct Selection<'a> {
    pub filtered: &'a FilteredScopes,
    /// What the edge may read whatever the values.
    pub open: &'a Scopes,
}

impl<'a> Selection<'a> {
    pub fn of(filter: &'a ReplicationFilter) -> Self {
        Self { filtered: &filter.filtered, open: &filter.grant.read }
    }

    /// Whether the edge holds an item of record `id` that has this cell.
    pub fn has(&self, ns: &str, id: &str, cell: &Cell) -> bool {
        match &cell.content {
            Some(Content { value: Value::Inline(value), .. }) => {
                self.filtered.admits(ns, id, value)
            }
            Some(_) => self.is_open(ns, id),
            None => false,
        }
    }

    /// Whether the record is in a filtered scope, and inside the grant whatever its values.
    pub fn is_open(&self, ns: &str, id: &str) -> bool {
        self.open.covers(ns, id) && self.filtered.reaches(ns, id)
    }

    /// Where its rows lie outside the scopes `whole`, as ascending disjoint ranges.
    pub fn ranges(&self, whole: &Scopes, catalog: &Catalog) -> Vec<KeyRange> {
        if self.filtered.is_empty() {
            return Vec::new();
        }
        let (bounds, holes) = (self.filtered.bounds(), super::ranges(whole, catalog));
        let mut ranges = Vec::new();
        for (table, scopes) in
            [(Table::Item, &bounds), (Table::Chunk, &bounds.intersection(self.open))]
        {
            for range in super::ranges(scopes, catalog) {
                if table.holds(&range.start) {
                    ranges.append(&mut keys::without(range, &holes));
                }
            }
        }
        ranges
    }

    /// Lends `visit` the rows that the edge holds in `range`, which is part of one of [`Self::ranges`].
    /// It uses a field index if there is one.
    ///
    /// If it has read `max_bytes` first, it returns the key to go on from. That key may be of any item,
    /// so the edge must not be told of it.
    pub fn visit<S: Snapshot>(
        &self,
        view: &View<S>,
        range: KeyRange,
        max_bytes: usize,
        visit: &mut RowVisitor,
    ) -> Result<Option<Bytes>> {
        let reader = Reader { pending: None, ..view.reader(Timestamp::MIN) };
        reader.erased(|reader| self.visit_erased(reader, range, max_bytes, visit))
    }

    fn visit_erased(
        &self,
        reader: &Reader<'_, AnySnapshot<'_>>,
        mut range: KeyRange,
        max_bytes: usize,
        visit: &mut RowVisitor,
    ) -> Result<Option<Bytes>> {
        if Table::Chunk.holds(&range.start) {
            reader.snapshot.visit(range, |key, row| match keys::patch_marked_by(key) {
                Some(_) => Ok(ControlFlow::Continue(())),
                None => visit(key, row),
            })?;
            return Ok(None);
        }
        let ns = reader.catalog.namespace(keys::namespace_in(&range.start).unwrap_or_default())?;
        let (mut read, mut unread) = (0, None);
        let mut test = |key: &[u8], row: &[u8]| -> Result<ControlFlow<()>> {
            if read >= max_bytes.max(1) {
                unread = Some(Bytes::copy_from_slice(key));
                return Ok(ControlFlow::Break(()));
            }
            read += key.len() + row.len();
            let cell = Cell::from_bytes(Bytes::copy_from_slice(row))?;
            let is_held = self.has(&ns.name, &Scoped::parse(key)?.id, &cell)
                && !cell.is_hidden_by(reader.tombstone_over(ns, &Bytes::copy_from_slice(key))?);
            if is_held { visit(key, row) } else { Ok(ControlFlow::Continue(())) }
        };
        'windows: while !range.is_empty() {
            let Some((keys, end)) = self.candidates(reader, ns, &range)? else {
                reader.snapshot.visit(range, &mut test)?;
                break;
            };
            for key in keys.iter().take_while(|key| **key < end) {
                if let Some(row) = reader.snapshot.get(key)?
                    && test(key, &row)?.is_break()
                {
                    break 'windows;
                }
            }
            range.start = end;
        }
        Ok(unread)
    }

    /// The items that may match in the first part of `range`, and where that part ends. None if some
    /// filter has no index.
    fn candidates(
        &self,
        reader: &Reader<'_, AnySnapshot<'_>>,
        ns: &Namespace,
        range: &KeyRange,
    ) -> Result<Option<(BTreeSet<Bytes>, Bytes)>> {
        let overlaps = |part: &&FilteredScope| {
            part.scope().touches(&ns.name)
                && (keys::within(Table::Item, ns, part.scope()).iter())
                    .any(|items| !keys::intersection(items, range).is_empty())
        };
        let reach = |found: &Candidates| found.rest.clone().unwrap_or_else(|| range.end.clone());
        let (mut keys, mut end) = (BTreeSet::new(), range.end.clone());
        for part in self.filtered.iter().filter(overlaps) {
            let mut best = None::<Candidates>;
            for filter in part.filters() {
                let lookups = IndexLookup::all(ns, filter);
                let found =
                    reader.best_candidates(ns, &lookups, (range, Direction::Forward), WINDOW)?;
                best = best.into_iter().chain(found).reduce(|old, new| {
                    let order =
                        reach(&new).cmp(&reach(&old)).then(old.keys.len().cmp(&new.keys.len()));
                    if order.is_gt() { new } else { old }
                });
            }
            let Some(mut best) = best else { return Ok(None) };
            end = end.min(reach(&best));
            keys.append(&mut best.keys);
        }
        Ok(Some((keys, end)))
    }

    /// The least key in `range` at which one of `effects` puts an item that the edge would hold.
    pub fn first_entering(
        &self,
        effects: &[StoredEffect],
        range: &KeyRange,
    ) -> Result<Option<Bytes>> {
        let (mut first, mut end) = (None, range.end.clone());
        for effect in effects {
            if (&range.start[..]..&end[..]).contains(&effect.key)
                && let Effect::Item { key, row: Some(row), .. } = effect.decode()?
                && let Scoped { ns, id, .. } = Scoped::parse(&key)?
                && self.has(ns, &id, &Cell::from_bytes(row)?)
            {
                end = Bytes::copy_from_slice(&key);
                first = Some(end.clone());
            }
        }
        Ok(first)
    }
}

/// Chooses the edge's part of one message's effects, among those outside its whole scopes.
pub(super) struct Chooser<'a> {
    message: Message<'a>,
    /// The last effect was the marker of an itemised range delete.
    is_itemised: bool,
    /// Each commit's records whose patch markers the edge is due, without the table: those with an item
    /// that has been sent, or that a client could have patched through the edge.
    known: BTreeSet<(u64, Vec<u8>)>,
}

impl<'a> Chooser<'a> {
    pub fn new(message: Message<'a>) -> Self {
        Self { message, is_itemised: false, known: BTreeSet::new() }
    }

    /// Whether a marker may be of a patch in the edge's outbox, and tells it of no record that it may not
    /// know. The edge needs that even for an item that it lacks, which may come in before the core's answer.
    fn may_be_own(&self, marker: &StoredEffect, ns: &str, id: &str) -> Result<bool> {
        let (Message { edge, filter, .. }, author) = (self.message, marker.author()?);
        let is_served =
            filter.members.all != MemberClass::Nobody || filter.members.names.contains(&author);
        Ok(author == edge && filter.filtered.reaches(ns, id)
            || is_served && Selection::of(filter).is_open(ns, id))
    }

    /// Fails as history lost if only a new copy can tell the edge what it should hold.
    pub fn choose(&mut self, effect: &StoredEffect) -> Result<Choice> {
        let is_scoped = Table::SCOPED.iter().any(|table| table.holds(effect.key));
        let target = Selection::of(self.message.filter);
        if target.filtered.is_empty() || !is_scoped {
            return Ok(Choice::Skip);
        }
        let is_itemised = mem::replace(&mut self.is_itemised, keys::is_itemised_marker(effect.key));
        let Scoped { ns, id, record, .. } = Scoped::parse(effect.key)?;
        let place = || (effect.position.seq, record[1..].to_vec());
        if keys::patch_marked_by(effect.key).is_some() {
            let is_due = self.known.contains(&place()) || self.may_be_own(effect, ns, &id)?;
            return Ok(if is_due { Choice::Keep } else { Choice::Skip });
        }
        let held = match self.message.copy {
            Some(copy) if *effect.key >= *copy.cursor => {
                Selection { filtered: &copy.kept_where, ..target }
            }
            _ => target,
        };
        // What a resumed copy keeps is as the edge has claimed, so it can only narrow the target.
        if !held.filtered.reaches(ns, &id) || !target.filtered.reaches(ns, &id) {
            return Ok(Choice::Skip);
        }
        let is_target = ptr::eq(held.filtered, target.filtered);
        let has = |cell: &Cell| target.has(ns, &id, cell) && (is_target || held.has(ns, &id, cell));
        let is_open = held.open.covers(ns, &id);
        let if_open = |choice: Choice| match is_open {
            true => Ok(choice),
            false => Err(Error::history_lost("the log does not say which items a commit removed")),
        };
        let cell = |row: &Option<Bytes>| row.clone().map(Cell::from_bytes).transpose();
        match effect.decode()? {
            Effect::Item { key, row, previous } | Effect::Member { key, row, previous } => {
                let (new, old, filter) = (cell(&row)?, cell(&previous)?, self.message.filter);
                let granted = Selection { filtered: &filter.grant.read_where, ..target };
                if filter.serves_others()
                    && new.iter().chain(&old).any(|it| granted.has(ns, &id, it))
                {
                    self.known.insert(place());
                }
                let is_held = new.as_ref().is_some_and(has);
                let tombstone = |new: Cell| Cell::deleted(new.timestamp, new.version).to_bytes();
                let previous = new.filter(|_| !is_held && old.is_some()).map(tombstone);
                let sent = |row| Choice::Replace(Effect::Item { key, row, previous });
                let choice = if is_held {
                    sent(row)
                } else {
                    match old {
                        Some(old) if old.content.is_none() => if_open(sent(None))?,
                        Some(old) if has(&old) => sent(None),
                        _ => return Ok(Choice::Skip),
                    }
                };
                self.known.insert(place());
                Ok(choice)
            }
            Effect::RangeDeleted { .. } if !is_itemised => if_open(Choice::Keep),
            Effect::Row { key, .. } if is_open && Table::Chunk.holds(&key) => Ok(Choice::Keep),
            _ => Ok(Choice::Skip),
        }
    }
}

/// For a copy in place from `old` to `new`, of which the edge has `live` complete: the filtered scopes
/// that stay complete throughout, and whether their rows stay just as they are.
pub fn kept_where(
    (old, live): (&ReplicationFilter, &Rows),
    new: &ReplicationFilter,
) -> (FilteredScopes, bool) {
    let within = |scopes: &Scopes, scope: &Scope| scopes.intersection(&Scopes::only(scope.clone()));
    // A copy brings items before the range tombstones that hide them, and before their chunks.
    let gains_no_others = |part: &FilteredScope| {
        within(&new.scopes, part.scope()).iter().all(|scope| live.whole.contains(scope))
            && within(&new.grant.read, part.scope()).iter().all(|it| old.grant.read.contains(it))
    };
    let wanted = Rows { whole: Scopes::default(), filtered: new.filtered.clone() };
    let both = live.intersection(&wanted).filtered;
    let kept: FilteredScopes = both.iter().filter(|part| gains_no_others(part)).cloned().collect();
    let loses_no_others = |part: &FilteredScope| {
        within(&old.scopes, part.scope()) == within(&new.scopes, part.scope())
            && within(&old.grant.read, part.scope()) == within(&new.grant.read, part.scope())
    };
    let is_same = !kept.is_empty()
        && kept == new.filtered
        && kept == old.filtered
        && kept.iter().all(loses_no_others);
    (kept, is_same)
}
