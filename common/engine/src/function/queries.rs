//! A function's scans, aggregates and searches, and what their answers depend on.
//!
//! A page in the order of ids depends on the keys from its start to its end. Any other answer can
//! change with any item that it could have included, so it depends on the query's whole range.

use std::collections::BTreeMap;

use foreshore_host::Allowance;
use foreshore_model::{
    Aggregate, Aggregated, Hit, Page, Query, Result, Rows, Search, TextIndex, Timestamp,
};
use foreshore_state::{Catalog, KeyRange, OrderedScan, Reader, Snapshot, Table, keys};

use super::bounded::{Bounded, check_time, refuse_large};
use super::keywords;

/// The read set of a call's queries. Each query must already be within the call's grant.
#[derive(Debug, Default)]
pub(super) struct QueryReads {
    pub ranges: Vec<KeyRange>,
    /// When the first item that an answer rests on expires. No effect marks that time.
    first_expiry: Option<Timestamp>,
    /// For each namespace that was searched, the indexes that gave the fields and the language.
    text_indexes: BTreeMap<String, Vec<TextIndex>>,
}

impl QueryReads {
    pub fn add_expiry(&mut self, expires_at: Option<Timestamp>) {
        self.first_expiry = self.first_expiry.into_iter().chain(expires_at).min();
    }

    /// Adds the reads of another call on the same view.
    pub fn extend(&mut self, other: Self) {
        self.ranges.extend(other.ranges);
        self.add_expiry(other.first_expiry);
        self.text_indexes.extend(other.text_indexes);
    }

    /// Whether an answer may be different by now, even if nothing in the ranges has been written.
    pub fn is_outdated(&self, catalog: &Catalog, now: Timestamp) -> bool {
        self.first_expiry.is_some_and(|expiry| expiry <= now)
            || self.text_indexes.iter().any(|(name, indexes)| {
                catalog.find_namespace(name).is_none_or(|ns| ns.text_indexes != *indexes)
            })
    }

    pub fn scan<S: Snapshot>(
        &mut self,
        reader: &Reader<S>,
        query: &Query,
        allowance: Allowance,
    ) -> Result<Page> {
        let mut rows = Bounded::new(reader, allowance);
        // A plain scan's filter may look into a large value, in order to pass over it. Its page
        // ends there, so it loads only one.
        rows.reads_large_values = query.order_by.is_none() && query.select.is_none();
        let reader = rows.reader();
        let page = if query.order_by.is_some() {
            let mut scan = OrderedScan::new(&reader, query.clone())?;
            while !scan.step(&reader, &mut || true)? {
                check_time(allowance)?;
            }
            scan.next_page()?
        } else if query.restriction.is_some() {
            // Where a short page ended would tell how many hidden items matched the filter.
            let mut rest = query.clone();
            loop {
                match reader.page_slice(&mut rest, &mut || (allowance.out_of_time)())? {
                    Some(page) => break page,
                    None => check_time(allowance)?,
                }
            }
        } else {
            // The page is short, since the function may stop early and can always ask again.
            reader.page(query, || true)?
        };
        for item in &page.items {
            refuse_large(item)?;
            self.add_expiry(item.expires_at);
        }
        self.ranges.push(reader.read_range(query, &page)?);
        Ok(page)
    }

    pub fn aggregate<S: Snapshot>(
        &mut self,
        reader: &Reader<S>,
        asked: &Aggregate,
        allowance: Allowance,
    ) -> Result<Aggregated> {
        let rows = Bounded::new(reader, allowance);
        let (done, reads) = rows.reader().aggregate(asked, &mut || (allowance.out_of_time)())?;
        self.ranges.push(reads.items);
        self.add_expiry(Some(reads.first_expiry));
        Ok(done)
    }

    /// `rows` is the part of the search's scope that the call may read.
    pub fn search<S: Snapshot>(
        &mut self,
        reader: &Reader<S>,
        (search, rows): (&Search, &Rows),
        allowance: Allowance,
    ) -> Result<Vec<Hit>> {
        let (ns, scopes) = (reader.catalog.namespace(search.scope.ns())?, rows.bounds());
        let ranges = Vec::from_iter(scopes.iter().flat_map(|it| keys::within(Table::Item, ns, it)));
        let (hits, first_expiry) =
            keywords::rank(reader, (ns, &ranges[..]), (search, rows), allowance)?;
        // A grant may have a thousand scopes, and a call may repeat one search many times.
        if !self.ranges.ends_with(&ranges) {
            self.ranges.extend(ranges);
        }
        self.add_expiry(Some(first_expiry));
        self.text_indexes.entry(ns.name.clone()).or_insert_with(|| ns.text_indexes.clone());
        Ok(hits)
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;
    use foreshore_model::codec::Encode;
    use foreshore_model::merge::{Cell, Content};
    use foreshore_model::{
        Error, Format, Mode, Namespace, Position, Scope, Scopes, Value, Version,
    };
    use foreshore_state::conformance::MemorySnapshot;
    use foreshore_state::{Direction, Entry};

    use super::*;

    const ITEMS: i64 = 3_000;

    fn at(micros: i64) -> Timestamp {
        Timestamp::from_micros(micros)
    }

    fn plenty() -> Allowance<'static> {
        Allowance { out_of_time: &|| false, bytes: usize::MAX, charge_chunk: &|_| Ok(()) }
    }

    fn catalog(searched: &str) -> Catalog {
        let mut ns = Namespace::new("n", Mode::Serial, Format::Json, 1);
        ns.text_indexes.push(TextIndex::new("words", TextIndex::parse_fields(searched).unwrap()));
        let mut catalog = Catalog::default();
        catalog.observe(&Entry::Namespace("n").key(), Some(&Entry::encode(&ns))).unwrap();
        catalog
    }

    /// Item `n` has the number `n`, and expires at time `n`.
    fn with_items(test: impl FnOnce(&Reader<MemorySnapshot>, &dyn Fn(i64) -> Bytes)) {
        let catalog = catalog("name");
        let key = |n: i64| keys::item(catalog.namespace("n").unwrap(), &format!("{n:04}"), &[]);
        let row = |n: i64| {
            let value = Value::Inline(format!(r#"{{"n":{n},"name":"tea {n}"}}"#).into());
            let blank = Cell::deleted(at(0), Version(Position::ORIGIN));
            let content = Some(Content { value, vector: None });
            Cell { expires_at: at(n), content, ..blank }.to_bytes()
        };
        let snapshot: MemorySnapshot = (1..=ITEMS).map(|n| (key(n), row(n))).collect();
        let reader = Reader {
            snapshot: &snapshot,
            catalog: &catalog,
            pending: None,
            position: Position::ORIGIN,
            now: at(0),
            is_confined: false,
            lookup_deadline: None,
        };
        test(&reader, &key);
    }

    fn all() -> Scope {
        Scope::new("n", "")
    }

    fn greatest() -> Query {
        Query::scope(all()).order_by("n desc".parse().unwrap()).limit(1)
    }

    fn count() -> Aggregate {
        Aggregate::parse(Query::scope(all()), "count", None).unwrap()
    }

    #[test]
    fn an_ordered_page_depends_on_its_whole_range_of_ids_and_on_its_items_expiry() {
        with_items(|reader, key| {
            let mut reads = QueryReads::default();
            let page = reads.scan(reader, &greatest().ids("0100".."0200"), plenty()).unwrap();
            assert_eq!(page.items[0].id, "0199");
            let is_read = |n| reads.ranges.iter().any(|range| range.contains(&key(n)));
            assert_eq!([99, 100, 199, 200].map(is_read), [false, true, true, false]);
            assert_eq!([198, 199].map(|n| reads.is_outdated(reader.catalog, at(n))), [false, true]);
        });
    }

    #[test]
    fn a_search_depends_on_every_item_that_it_counted_and_on_the_index() {
        with_items(|reader, key| {
            let (search, scopes) =
                (Search::keywords(all(), "150"), Rows::from(Scopes::only(Scope::new("n", "01"))));
            let mut reads = QueryReads::default();
            let hits = reads.search(reader, (&search, &scopes), plenty()).unwrap();
            assert_eq!(Vec::from_iter(hits.iter().map(|hit| &*hit.item.id)), ["0150"]);
            let is_read = |n| reads.ranges.iter().any(|range| range.contains(&key(n)));
            assert_eq!([99, 100, 199, 200].map(is_read), [false, true, true, false]);
            assert_eq!([99, 100].map(|n| reads.is_outdated(reader.catalog, at(n))), [false, true]);
            assert!(reads.is_outdated(&catalog("notes"), at(0)));
        });
    }

    #[test]
    fn no_chunk_of_a_large_value_is_read_until_there_is_room_for_it() {
        with_items(|reader, key| {
            let full = Allowance { charge_chunk: &|_| Err(Error::unavailable("full")), ..plenty() };
            let mut rows = Bounded::new(reader, full);
            rows.reads_large_values = true;
            assert!(rows.get(&key(1)).unwrap().is_some());
            assert_eq!(rows.get(&[Table::Chunk as u8]).unwrap_err().message(), "full");
        });
    }

    #[test]
    fn every_query_stops_once_its_allowance_is_spent() {
        with_items(|reader, key| {
            let (mut reads, late) =
                (QueryReads::default(), Allowance { out_of_time: &|| true, ..plenty() });
            let (search, scopes) =
                (Search::keywords(all(), "tea"), Rows::from(Scopes::only(all())));
            assert_eq!(reads.aggregate(reader, &count(), plenty()).unwrap().value, "3000");
            assert!(reads.aggregate(reader, &count(), late).is_err());
            assert!(reads.scan(reader, &greatest(), late).is_err());
            assert!(reads.search(reader, (&search, &scopes), late).is_err());
            let small = Allowance { bytes: 1, ..plenty() };
            assert_eq!(reads.search(reader, (&search, &scopes), small).unwrap().len(), 1);

            let rows = Bounded::new(reader, late);
            let read = Vec::from_iter(rows.scan(key(1)..key(ITEMS), Direction::Forward));
            assert!(read.len() < 1_000 && read.last().unwrap().is_err());
        });
    }
}
