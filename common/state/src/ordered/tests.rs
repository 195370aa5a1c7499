//! How much ordered scans and range lookups read, and what their tokens allow.

use std::cell::Cell as Counter;
use std::sync::Arc;

use foreshore_model::codec::Encode;
use foreshore_model::merge::{Cell, Content};
use foreshore_model::{
    Aggregate, ErrorKind, FieldIndex, Format, Mode, Namespace, PageToken, Scope, Timestamp, Value,
    Version,
};

use super::*;
use crate::conformance::MemorySnapshot;
use crate::{Catalog, Direction, Entry, PinnedQuery, Replica, Row, View, fields};

/// The namespace `n`, which counts the rows that are read of it.
struct Counted {
    rows: MemorySnapshot,
    catalog: Catalog,
    read: Counter<usize>,
}

impl Snapshot for Counted {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        self.read.set(self.read.get() + 1);
        Snapshot::get(&self.rows, key)
    }

    fn scan(&self, range: KeyRange, direction: Direction) -> impl Iterator<Item = Result<Row>> {
        self.rows.scan(range, direction).inspect(|_| self.read.set(self.read.get() + 1))
    }
}

/// An index that is named after its fields.
fn index(fields: &str, number: u32) -> FieldIndex {
    FieldIndex { is_built: true, ..FieldIndex::new(fields.into(), fields.parse().unwrap(), number) }
}

impl Counted {
    fn new(indexes: Vec<FieldIndex>, items: impl IntoIterator<Item = (String, String)>) -> Self {
        let ns = Namespace::new("n", Mode::Serial, Format::Json, 1);
        let (ns, mut catalog) = (Namespace { field_indexes: indexes, ..ns }, Catalog::default());
        catalog.observe(&Entry::Namespace("n").key(), Some(&Entry::encode(&ns))).unwrap();
        let mut rows = MemorySnapshot::new();
        for (id, json) in items {
            let content = Some(Content { value: Value::Inline(json.into()), vector: None });
            let blank = Cell::deleted(Timestamp::default(), Version(Position::ORIGIN));
            let cell = Cell { content, expires_at: Timestamp::MAX, ..blank };
            let row = (keys::item(&ns, &id, &[]), cell.to_bytes());
            rows.extend(fields::derived_from(&catalog, &row).unwrap().into_iter().chain([row]));
        }
        Self { rows, catalog, read: Counter::new(0) }
    }

    fn reader(&self) -> Reader<'_, Self> {
        Reader {
            snapshot: self,
            catalog: &self.catalog,
            pending: None,
            position: Position::ORIGIN,
            now: Timestamp::default(),
            is_confined: false,
            lookup_deadline: None,
        }
    }

    fn page(&self, query: &Query) -> Result<Page> {
        self.read.set(0);
        self.reader().page(query, || false)
    }
}

fn query(scope: &str, filter: &str, order: &str) -> Query {
    let query = Query::scope(scope.parse().unwrap()).order_by(order.parse().unwrap());
    Query { filter: (!filter.is_empty()).then(|| filter.parse().unwrap()), ..query }
}

fn ids(page: &Page) -> Vec<&str> {
    page.items.iter().map(|item| &*item.id).collect()
}

/// Four shops, and each has 500 items with each `tier`. No two items have one `price`.
fn products() -> impl Iterator<Item = (String, String)> {
    (0..4_000).map(|n| {
        let (shop, tier, price) = (n % 4, n / 4 % 2, n * 7 % 4_000);
        (format!("{n:04}"), format!(r#"{{"shop":{shop},"tier":{tier},"price":{price}.5}}"#))
    })
}

#[test]
fn a_page_through_an_index_reads_about_a_page_however_deep_it_is_and_however_many_tie() {
    let indexes = vec![index("shop, price", 2), index("shop, tier", 3), index("price", 4)];
    let (indexed, plain) =
        (Counted::new(indexes, products()), Counted::new(Vec::new(), products()));
    for (filter, order, by) in [
        ("shop = 1", "price", "shop, price"),
        ("shop = 1 and price < 3000", "price desc", "shop, price"),
        ("shop in (1, 2)", "price desc", "shop, price"),
        ("shop = 1", "tier desc", "shop, tier"),
        ("", "shop desc, tier desc", "shop, tier"),
        ("price > 100", "price desc", "price"),
    ] {
        for reverse in [false, true] {
            let mut query = Query { reverse, ..query("n", filter, order).limit(20) };
            for _ in 0..3 {
                let (page, expected) = (indexed.page(&query).unwrap(), plain.page(&query).unwrap());
                assert_eq!((ids(&page), &page.next), (ids(&expected), &expected.next), "{query:?}");
                assert_eq!((page.index.as_deref(), page.sort), (Some(by), Some(Sort::Index)));
                assert!(indexed.read.get() <= 150, "{} rows for {query:?}", indexed.read.get());
                assert_eq!(indexed.reader().page_at_once(query.clone()).as_ref(), Some(&page));
                assert_eq!(plain.reader().page_at_once(query.clone()), None);
                query.resume = page.next;
            }
        }
    }
}

#[test]
fn an_index_on_the_order_is_not_walked_to_its_end_for_a_small_scope_or_a_rare_match() {
    let store = Counted::new(vec![index("price", 2), index("shop", 3)], products());
    for (scope, filter, count) in [("n/399", "", 10), ("n", "shop = 9", 0), ("n", "shop > 8", 0)] {
        assert_eq!(
            store.page(&query(scope, filter, "price").limit(20)).unwrap().items.len(),
            count
        );
        assert!(store.read.get() < 500, "{} rows for {scope} {filter}", store.read.get());
    }
}

#[test]
fn a_walk_through_long_values_stops_in_time_and_skips_none() {
    let text = "x".repeat(100_000);
    let item = |n: i32| {
        (format!("{:02}", 99 - n), format!(r#"{{"price":{n},"code":{n},"text":"{text}"}}"#))
    };
    let store = Counted::new(vec![index("price", 2)], (0..100).map(item));
    let query = query("n", "code in (11, 22)", "price").limit(2);
    let mut scan = OrderedScan::new(&store.reader(), query.clone()).unwrap();
    assert!(!scan.step(&store.reader(), &mut || true).unwrap());
    assert!(store.read.get() < 40, "{} rows", store.read.get());
    assert_eq!(ids(&store.page(&query).unwrap()), ["88", "77"]);
}

#[test]
fn an_aggregate_through_an_index_takes_in_more_than_a_page() {
    let store = Counted::new(vec![index("shop", 2)], products());
    let query = Query::scope(Scope::new("n", "")).filter("shop in (0, 1, 2)".parse().unwrap());
    assert!(store.page(&query).unwrap().next.is_some());
    let asked = Aggregate::parse(query, "sum(tier)", None).unwrap();
    let (done, _) = store.reader().aggregate(&asked, &mut || false).unwrap();
    assert_eq!((&*done.value, done.index.as_deref()), ("1500", Some("shop")));
}

#[test]
fn an_aggregate_refuses_a_negative_number_of_the_wrong_type_under_any_index() {
    for indexes in [Vec::new(), vec![index("code", 2)], vec![index("code, tier", 2)]] {
        let store = Counted::new(indexes, [("id".to_owned(), r#"{"code":-5}"#.to_owned())]);
        let query = Query::scope(Scope::new("n", "")).filter("code = '-5'".parse().unwrap());
        let asked = Aggregate::parse(query, "count", None).unwrap();
        let error = store.reader().aggregate(&asked, &mut || false).unwrap_err();
        assert!(error.message().contains("compares `code` with text"), "{error}");
    }
}

#[test]
fn an_index_and_a_scan_agree_on_numbers_that_no_float_holds() {
    let items = [("huge", "1e2000"), ("huger", "2e2000"), ("tiny", "1e-2000"), ("zero", "0")];
    for indexes in [Vec::new(), vec![index("$", 2)]] {
        let store = Counted::new(indexes, items.map(|(id, json)| (id.into(), json.into())));
        for (filter, expected) in [
            ("$ <= 0", &["zero"][..]),
            ("$ > 0 and $ <= 1e2000", &["tiny", "huge"][..]),
            ("$ > 1e999", &["huge", "huger"][..]),
        ] {
            assert_eq!(ids(&store.page(&query("n", filter, "$")).unwrap()), expected, "{filter}");
        }
    }
}

#[test]
fn a_range_of_ids_may_start_after_the_longest_id_or_end_with_it() {
    use std::ops::Bound::{Excluded, Unbounded};

    let longest = "m".repeat(limits::ID.max);
    let store = Counted::new(Vec::new(), [&*longest, "z"].map(|id| (id.into(), "1".into())));
    let all = || Query::scope(Scope::new("n", ""));
    let (through, after) =
        (all().ids(..=longest.as_str()), all().ids((Excluded(longest.as_str()), Unbounded)));
    for (query, expected) in [(through, &*longest), (after, "z")] {
        query.validate().unwrap();
        assert_eq!(ids(&store.page(&query).unwrap()), [expected]);
    }
}

#[test]
fn an_ordered_page_is_the_same_whatever_lies_outside_its_scope() {
    let ours = || (0..50).map(|n| (format!("ours/{n}"), format!(r#"{{"price":{}}}"#, n * 80)));
    let alone = Counted::new(vec![index("price", 2)], ours());
    let among_others = Counted::new(vec![index("price", 2)], products().chain(ours()));
    for (filter, order) in [("", "price"), ("price > 900", "price desc"), ("price > 900", "name")] {
        let mut rest = Some(query("n/ours/", filter, order).limit(7));
        while let Some(query) = rest {
            let page = alone.page(&query).unwrap();
            assert_eq!(among_others.page(&query).unwrap(), page);
            rest = page.next.map(|token| query.resume(token));
        }
    }
}

#[test]
fn a_range_of_over_50_000_entries_is_looked_up_for_any_caller() {
    let theirs = (0..51_000).map(|n| (format!("theirs/{n}"), "7".to_owned()));
    let ours = (0..16_000).map(|n| (format!("ours/{n:05}"), (n / 15_990 * 7).to_string()));
    let store = Counted::new(vec![index("$", 2)], theirs.chain(ours));
    let query = Query::scope(Scope::new("n", "ours/")).filter("$ > 5".parse().unwrap());
    for is_confined in [false, true] {
        let page = Reader { is_confined, ..store.reader() }.page(&query, || false).unwrap();
        assert_eq!((page.index.as_deref(), page.items.len()), (Some("$"), 10));
    }
}

#[test]
fn a_confined_lookup_gives_way_to_a_scan_at_its_deadline_and_skips_nothing() {
    let theirs = (0..9_000).map(|n| (format!("theirs/{n}"), "7".to_owned()));
    let ours = (0..2_000).map(|n| (format!("ours/{n:04}"), (n % 900).to_string()));
    let store = Counted::new(vec![index("$", 2)], theirs.chain(ours));
    let lookup_deadline = Some(std::time::Instant::now());
    let reader = Reader { is_confined: true, lookup_deadline, ..store.reader() };
    let filter = "$ > 6 and $ < 8".parse().unwrap();
    let query = Query::scope(Scope::new("n", "ours/")).filter(filter);
    for reverse in [false, true] {
        let (mut rest, mut found) = (Some(Query { reverse, ..query.clone() }), Vec::new());
        while let Some(query) = rest {
            store.read.set(0);
            let page = reader.page(&query, || true).unwrap();
            assert!(store.read.get() < 1_000, "{} rows", store.read.get());
            found.extend(page.items.into_iter().map(|item| item.id));
            rest = page.next.map(|token| query.resume(token));
        }
        found.sort();
        assert_eq!(found, ["ours/0007", "ours/0907", "ours/1807"]);
    }
}

#[test]
fn a_scan_returns_to_a_range_index_once_the_matches_run_out() {
    let items = (0..40_000).map(|n| (format!("{n:05}"), n.to_string()));
    let store = Counted::new(vec![index("$", 2)], items);
    let query = Query::scope(Scope::new("n", "")).filter("$ < 2000".parse().unwrap());
    let first = store.page(&query.clone().limit(10)).unwrap();
    let rest = store.page(&query.resume(first.next.unwrap())).unwrap();
    assert_eq!((first.index, rest.items.len(), rest.next), (None, 1_990, None));
    assert!(store.read.get() < 25_000, "{} rows", store.read.get());
}

#[test]
fn an_index_of_format_1_serves_the_filter_and_not_the_order() {
    let old = FieldIndex { order: None, ..index("price", 2) };
    let store = Counted::new(vec![old], products().chain([("none".into(), "{}".into())]));
    assert_eq!(ids(&store.page(&query("n", "", "price").limit(2)).unwrap()), ["none", "0000"]);
    let page = store.page(&query("n", "price < 50", "price desc").limit(1)).unwrap();
    assert_eq!(ids(&page), ["0007"]);
    assert_eq!((page.index.as_deref(), page.sort), (Some("price"), Some(Sort::TopK)));
    assert!(store.read.get() < 200);
}

/// Such a node reads only `field`, and finds an entry's item by the length of its term.
#[test]
fn a_node_of_format_1_passes_on_the_entries_of_a_compound_index_and_never_uses_it() {
    let (compound, json) = (index("a desc, b", 2), r#"{"a": "x\u0000", "b": -1e500}"#);
    assert!(compound.field.terms(json.as_bytes()).is_empty());
    let filter: foreshore_model::Filter = "a = 1 and b = 2".parse().unwrap();
    assert!(filter.lookups([&compound.field].into_iter()).is_empty());
    let store = Counted::new(vec![compound], [("id".to_owned(), json.to_owned())]);
    let keys = Vec::from_iter(store.rows.keys());
    assert_eq!((keys.len(), fields::parse(keys[1])), (2, Some((2, keys[0].clone()))));
}

#[test]
fn a_damaged_token_is_refused_or_gives_a_later_part_of_the_same_answer() {
    let store = Counted::new(vec![index("price", 2)], products().take(200));
    let whole = query("n/001", "", "price desc");
    let all = store.page(&whole).unwrap().items;
    let PageToken(token) = store.page(&whole.clone().limit(3)).unwrap().next.unwrap();
    let cut = (0..token.len()).map(|len| token[..len].to_vec());
    let changed = (0..token.len()).flat_map(|at| {
        [0, 1, b'9', 0xc0, 255].map(|byte| [&token[..at], &[byte], &token[at + 1..]].concat())
    });
    for damaged in cut.chain(changed) {
        match store.page(&whole.clone().resume(PageToken(damaged.into()))) {
            Ok(page) => assert!(all.ends_with(&page.items)),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Invalid),
        }
    }
    let others = [
        query("n/001", "", "price"),
        query("n/002", "", "price desc"),
        whole.clone().reverse(),
        whole.unordered(),
    ];
    for other in others {
        let error = store.page(&other.resume(PageToken(token.clone()))).unwrap_err();
        assert!(error.message().contains("another query"), "{error}");
    }
}

#[test]
fn long_texts_are_ordered_exactly_and_their_tokens_stay_short() {
    let item =
        |(id, end): (&str, &str)| (id.to_owned(), format!(r#""{}{end}""#, "x".repeat(9_000)));
    let items = [("a", "3"), ("b", "1"), ("c", "2")];
    let store = Counted::new(vec![index("$", 2)], items.map(item));
    let first = store.page(&query("n", "", "$").limit(1)).unwrap();
    let token = first.next.clone().unwrap();
    assert!(token.to_string().len() < 1_500);
    let rest = query("n", "", "$").resume(token);
    assert_eq!((ids(&first), ids(&store.page(&rest).unwrap())), (vec!["b"], vec!["c", "a"]));

    let without_b = Counted::new(Vec::new(), [items[0], items[2]].map(item));
    let error = without_b.page(&rest).unwrap_err();
    assert!(error.message().contains("differ from its own only after the first 1024 bytes"));
    let short = [("a", r#""w""#), ("z", r#""y""#)].map(|(id, json)| (id.into(), json.into()));
    assert_eq!(ids(&Counted::new(Vec::new(), short).page(&rest).unwrap()), ["z"]);
}

#[test]
fn paging_by_long_texts_goes_on_whatever_becomes_of_the_last_item_and_however_many_tie() {
    let item = |id: &str, letter: &str, end: &str| {
        (id.to_owned(), format!(r#""{}{end}""#, letter.repeat(2_000)))
    };
    let others = [("a", "w"), ("b", "x"), ("d", "x"), ("e", "y")].map(|(id, it)| item(id, it, "5"));
    for (order, reverse, expected) in [
        ("$", false, ["d", "e"]),
        ("$", true, ["b", "a"]),
        ("$ desc", false, ["d", "a"]),
        ("$ desc", true, ["b", "e"]),
    ] {
        for is_indexed in [false, true] {
            let with_c = |end: Option<&str>| {
                let c = end.map(|end| item("c", "x", end));
                let indexes = Vec::from_iter(is_indexed.then(|| index("$", 2)));
                Counted::new(indexes, others.iter().cloned().chain(c))
            };
            let query = Query { reverse, ..query("n", "", order) };
            let first = with_c(Some("5")).page(&query.clone().limit(3)).unwrap();
            assert_eq!(ids(&first)[2], "c");
            let rest = query.resume(first.next.unwrap());
            for end in [Some("5"), Some("1"), Some("9"), None] {
                let page = with_c(end).page(&rest).unwrap();
                assert_eq!(ids(&page), expected, "{order}, {reverse}, {end:?}");
            }
        }
    }
}

#[test]
fn a_snapshot_in_order_has_every_item_once_though_it_is_read_in_steps_or_loses_its_view() {
    let Counted { rows, catalog, .. } = Counted::new(Vec::new(), products());
    let replica = Replica { catalog: Arc::new(catalog), ..Replica::default() };
    let view = Arc::new(View::without_log(rows, replica));
    for wait in [std::time::Duration::ZERO, limits::VIEW_IDLE] {
        let (reader, query) = (view.reader(Timestamp::default()), query("n", "", "price desc"));
        let (mut pinned, mut items) =
            (PinnedQuery::new(&view, &reader, query).unwrap(), Vec::new());
        while !pinned.is_finished() {
            if let Some(page) = pinned.next_page(&view, || true).unwrap() {
                assert!(page.items.len() < 4_000);
                items.extend(page.items);
                pinned.lease().elapse(wait);
            }
        }
        let prices = items.iter().map(|item| item.id.parse::<u32>().unwrap() * 7 % 4_000);
        assert!(prices.eq((0..4_000).rev()));
    }
}
