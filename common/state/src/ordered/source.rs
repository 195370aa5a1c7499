//! What an ordered scan reads, behind a trait so that the scan is compiled once for all stores.

use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::{
    Error, Item, Namespace, Page, Position, Query, Restriction, Result, event_name,
};

use crate::keys::{self, Scoped};
use crate::tombstones::Tombstones;
use crate::{Direction, KeyRange, Reader, Snapshot, Table};

pub(super) trait Source {
    fn ns(&self) -> &Namespace;

    fn position(&self) -> Position;

    /// The item rows of the query's records.
    fn records(&self) -> &[KeyRange];

    fn has_pending(&self) -> bool;

    /// The first keys of a range: of index entries, or in a range of items, of pending writes.
    fn keys(&self, range: KeyRange, direction: Direction, most: usize) -> Result<Vec<Bytes>>;

    fn prefetch(&self, row_keys: &mut dyn Iterator<Item = &[u8]>);

    /// The item, if it is visible and the caller may see it.
    fn item(&mut self, row_key: &Bytes) -> Result<Option<Item>>;

    /// An item's whole value, however large.
    fn value(&self, item: &Item) -> Result<Bytes>;

    /// A page in the order of ids, for which no range of an index is read.
    fn page(&self, query: &Query, out_of_time: &mut dyn FnMut() -> bool) -> Result<Page>;
}

pub(super) struct Stored<'a, S> {
    reader: &'a Reader<'a, S>,
    ns: &'a Namespace,
    records: Vec<KeyRange>,
    tombstones: Option<Tombstones<'a, S>>,
    events_only: bool,
    restriction: Option<Arc<Restriction>>,
    reads_large_values: bool,
}

impl<'a, S: Snapshot> Stored<'a, S> {
    pub fn new(reader: &'a Reader<'a, S>, query: &Query) -> Result<Self> {
        let ns = reader.namespace_for(query)?;
        // Backwards, it finds both ends of a gap between tombstones, as keys in no order need.
        let tombstones = reader.catalog.may_have_range_tombstones(ns).then(|| {
            Tombstones::new(reader.snapshot, keys::scope(Table::Item, ns, ""), Direction::Backward)
        });
        let (bounds, events_only) = (reader.bounds(query)?, query.events_only);
        let mut records = keys::within(Table::Item, ns, &query.scope);
        records.iter_mut().for_each(|part| *part = keys::intersection(part, &bounds));
        records.retain(|part| !part.is_empty());
        let restriction = query.restriction.clone();
        Ok(Self {
            reader,
            ns,
            records,
            tombstones,
            events_only,
            restriction,
            reads_large_values: true,
        })
    }

    /// Makes it fail instead of reading a large value.
    pub fn without_large_values(self) -> Self {
        Self { reads_large_values: false, ..self }
    }
}

impl<S: Snapshot> Source for Stored<'_, S> {
    fn ns(&self) -> &Namespace {
        self.ns
    }

    fn position(&self) -> Position {
        self.reader.position
    }

    fn records(&self) -> &[KeyRange] {
        &self.records
    }

    fn has_pending(&self) -> bool {
        self.reader.pending.is_some()
    }

    fn keys(&self, range: KeyRange, direction: Direction, most: usize) -> Result<Vec<Bytes>> {
        if Table::Item.holds(&range.start) {
            let pending = self.reader.pending.map(|pending| pending.keys(range, direction));
            return Ok(pending.into_iter().flatten().take(most).collect());
        }
        let entries = self.reader.snapshot.scan(range, direction).take(most);
        entries.map(|row| row.map(|(key, _)| key)).collect()
    }

    fn prefetch(&self, row_keys: &mut dyn Iterator<Item = &[u8]>) {
        self.reader.snapshot.prefetch(row_keys);
    }

    fn item(&mut self, row_key: &Bytes) -> Result<Option<Item>> {
        let (parts, row) = (Scoped::parse(row_key)?, self.reader.snapshot.get(row_key)?);
        let item = self.reader.visible_item(self.tombstones.as_mut(), row_key, parts, row)?;
        let item = item.filter(|item| {
            self.restriction.as_ref().is_none_or(|it| it.rows.admits_item(&self.ns.name, item))
        });
        Ok(item.filter(|item| !self.events_only || event_name(&item.key).is_some()))
    }

    fn value(&self, item: &Item) -> Result<Bytes> {
        if item.large.is_some() && !self.reads_large_values {
            return Err(Error::unavailable("a large value cannot be read at once"));
        }
        self.reader.whole_value(self.ns, item)
    }

    fn page(&self, query: &Query, out_of_time: &mut dyn FnMut() -> bool) -> Result<Page> {
        self.reader.scan_page(query, false, out_of_time, None)
    }
}
