//! Indexes of fields change no answer, and leave nothing behind.

use std::time::Duration;

use foreshore_model::admin::{Admin, NewNamespace};
use foreshore_model::{
    Delete, DeleteRange, Filter, Mode, Op, Order, Page, Put, Query, Scope, Write,
};
use foreshore_state::{Direction, Entry, Reader, Snapshot, Table};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

use super::{Rig, read_all};

impl Rig {
    fn administer(&mut self, change: Admin) {
        self.transact(|txn| crate::group::requests::admin::apply(txn, change, Default::default()))
            .unwrap();
    }

    fn with_json(mode: Mode) -> Self {
        let mut rig = Self::new();
        rig.administer(Admin::CreateNamespace(NewNamespace::new("n").mode(mode)));
        rig
    }

    fn index(&mut self, field: &str) {
        self.administer(Admin::CreateFieldIndex {
            ns: "n".into(),
            name: field.replace([',', ' '], "_"),
            field: field.parse().unwrap(),
        });
    }

    fn page_where(&self, scope: &str, filter: &str) -> Page {
        let query = Query::scope(scope.parse().unwrap()).filter(filter.parse().unwrap());
        self.sequencer.reader().page(&query, || false).unwrap()
    }
}

/// As JSON and in a filter. Many differ only beyond what a term keeps.
fn literal() -> impl Strategy<Value = (String, String)> {
    let numbers = [
        "0",
        "-0.0",
        "1",
        "1.0",
        "-1",
        "2.5",
        "9007199254740992",
        "9007199254740993",
        "1e999",
        "true",
        "false",
        "null",
    ];
    let long = "x".repeat(128);
    let texts = [
        "",
        "a",
        "ab",
        "a\0b",
        "a\0",
        "a\u{1}",
        "é",
        "1",
        &long,
        &format!("{long}a"),
        &format!("{long}b"),
    ];
    let texts = texts.map(|text| (serde_json::json!(text).to_string(), format!("'{text}'")));
    select(Vec::from_iter(numbers.map(|it| (it.into(), it.into())).into_iter().chain(texts)))
}

fn filter() -> impl Strategy<Value = String> {
    let operator = select(&["=", "=", "!=", "<", "<=", ">", ">=", "contains", "in"][..]);
    let test =
        (select(&["a", "a", "b", "c", "d.e", "d.e", "d.e"][..]), operator, literal(), literal());
    let test = test.prop_map(|(field, operator, (_, one), (_, other))| match operator {
        "in" => format!("{field} in ({one}, {other})"),
        _ => format!("{field} {operator} {one}"),
    });
    test.prop_recursive(2, 4, 2, |inner| {
        (inner.clone(), select(&["and", "and", "or", "and not"][..]), inner)
            .prop_map(|(a, word, b)| format!("({a}) {word} ({b})"))
    })
}

fn op() -> impl Strategy<Value = Op> {
    let list = prop::collection::vec(literal().prop_map(|it| it.0), 0..3);
    let field = prop_oneof![3 => literal().prop_map(|it| it.0), 1 => list.prop_map(|it| format!("[{}]", it.join(",")))];
    let objects =
        prop::collection::vec(field.clone().prop_map(|e| format!(r#"{{"e": {e}}}"#)), 0..4);
    let d = objects
        .prop_map(|it| if it.len() == 1 { it.concat() } else { format!("[{}]", it.join(",")) });
    ("[pq][a-h\0]", "[k-n]?", field.clone(), field, d, 0..20).prop_map(
        |(id, key, a, b, d, kind)| {
            let put =
                Put::new("n", &id, format!(r#"{{"a": {a}, "b": {b}, "d": {d}}}"#)).key(key.clone());
            match kind {
                0 => DeleteRange::record("n", id).from(key).into(),
                1 => Delete::new("n", id).key(key).into(),
                2 => put.ttl(Duration::from_secs(1)).into(),
                _ => put.into(),
            }
        },
    )
}

const ORDERS: &[&str] =
    &["a", "a desc", "b desc, a", "d.e", "d.e desc", "d.e, c desc, a desc", "c"];

proptest! {
    #![proptest_config(Config { cases: 48, rng_seed: RngSeed::Fixed(11), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_query_finds_just_what_its_filter_matches(
        mode in select(&[Mode::Serial, Mode::Timestamp][..]),
        [before, meanwhile, after] in prop::array::uniform3(prop::collection::vec(op(), 1..120)),
        queries in prop::collection::vec((filter(), select(&["n", "n/p", "n/qa"][..]), any::<bool>(), 1..40u64), 24),
        orders in prop::collection::vec((select(ORDERS), select(&["", "", "l"][..])), 4),
    ) {
        let mut rig = Rig::with_json(mode);
        rig.write(Write::from_iter(before)).unwrap();
        ["a", "b", "d.e", "d.e desc, c, a"].into_iter().for_each(|field| rig.index(field));
        rig.write(Write::from_iter(meanwhile)).unwrap();
        rig.restart();
        rig.compact();
        rig.write(Write::from_iter(after)).unwrap();
        rig.wait(Duration::from_secs(2));
        prop_assert_eq!(rig.page_where("n", "a = 1 or b > 1").index, Some("a, b".into()));

        for (filter, scope, reverse, limit) in queries.clone() {
            let (filter, all) = (filter.parse::<Filter>().unwrap(), Query { reverse, ..Query::scope(scope.parse().unwrap()) });
            let mut due = read_all(&rig.sequencer.reader(), all.clone());
            due.retain(|item| filter.matches(&item.value));
            prop_assert_eq!(read_all(&rig.sequencer.reader(), all.filter(filter.clone()).limit(limit)), due, "{}", filter);
        }

        for ((order, keys), (filter, scope, reverse, limit)) in orders.into_iter().zip(queries) {
            let (filter, order) = (filter.parse::<Filter>().unwrap(), order.parse::<Order>().unwrap());
            let all = Query::scope(scope.parse().unwrap()).from(keys);
            for filter in [None, Some(filter)] {
                let mut due = read_all(&rig.sequencer.reader(), all.clone());
                due.retain(|item| filter.as_ref().is_none_or(|it| it.matches(&item.value)));
                due.sort_by_cached_key(|item| order.key(&item.value));
                if reverse {
                    due.reverse();
                }
                let query = Query { filter, reverse, ..all.clone().order_by(order.clone()).limit(limit) };
                prop_assert_eq!(read_all(&rig.sequencer.reader(), query.clone()), due, "{:?}", query);
            }
        }

        let everything = rig.items("n").into_iter().map(|it| Delete::new("n", it.id).key(it.key));
        rig.write(Write::from_iter(everything).and(Delete::new("n", "any"))).unwrap();
        rig.compact();
        prop_assert_eq!(rig.rows(Table::Field), 0);
    }
}

fn with_thousands() -> Rig {
    let mut rig = Rig::with_json(Mode::Serial);
    let item = |n| {
        Put::new(
            "n",
            format!("{n:04}"),
            format!(r#"{{"n": {n}, "even": {}, "tags": [{n}]}}"#, n % 2 == 0),
        )
    };
    rig.write(Write::from_iter((0..4_000).map(item))).unwrap();
    rig
}

#[test]
fn an_index_is_used_once_it_is_whole_and_only_where_it_helps() {
    let mut rig = with_thousands();
    rig.index("n");
    rig.sweep();
    assert_eq!(rig.page_where("n", "n = 3999").index, None);
    rig.index("even");
    rig.compact();
    for (scope, filter, index, count) in [
        ("n", "n = 3999", Some("n"), 1),
        ("n", "even = true and n >= 10 and n < 20", Some("n"), 5),
        ("n", "n > 5 and even = true and n = 3998", Some("n"), 1),
        ("n/00", "n > 5 and even = true", Some("even"), 47),
        ("n/00", "n > 5", None, 94),
        ("n", "n = 1 or tags contains 2", None, 2),
        ("n", "n = null", None, 0),
    ] {
        let page = rig.page_where(scope, filter);
        assert_eq!((page.index.as_deref(), page.items.len()), (index, count), "{filter}");
    }
}

#[test]
fn a_wide_range_is_not_looked_up_again_for_every_page() {
    let mut rig = with_thousands();
    rig.write(Write::from_iter((0..4_000).map(|n| Put::new("n", format!("z{n}"), "{}")))).unwrap();
    rig.index("n");
    rig.compact();
    for (filter, later_index) in [("n >= 1000", None), ("n >= 3900", Some("n"))] {
        let query = Query::scope("n".parse().unwrap()).filter(filter.parse().unwrap()).limit(10);
        let page = |query: Query| rig.sequencer.reader().page(&query, || false).unwrap();
        let mut pages = vec![page(query.clone())];
        for _ in 0..2 {
            pages.push(page(query.clone().resume(pages.last().unwrap().next.clone().unwrap())));
        }
        assert_eq!(
            (pages[0].index.as_deref(), pages[2].index.as_deref()),
            (Some("n"), later_index)
        );
        let first: usize = filter[5..].parse().unwrap();
        let ids =
            pages.iter().flat_map(|page| &page.items).map(|it| it.id.parse::<usize>().unwrap());
        assert!(ids.eq(first..first + 30));
    }
}

#[test]
fn how_a_confined_caller_is_served_tells_nothing_of_the_values_of_others() {
    let mut rig = with_thousands();
    rig.index("n");
    rig.compact();
    let confined = Reader { is_confined: true, ..rig.sequencer.reader() };
    let page = |filter: &str, limit| {
        let query = Query::scope("n/00".parse().unwrap()).filter(filter.parse().unwrap());
        confined.page(&query.limit(limit), || true).unwrap()
    };
    // The filters in one list match the same items of the scope, and ever more of the others.
    for (filters, count) in [
        (["n > 5000", "n > 3990", "n > 200"], 0),
        (["n >= 60 and n < 100", "n >= 60 and n < 900", "n >= 60"], 40),
    ] {
        let whole = page(filters[0], 100);
        assert_eq!((whole.index.as_deref(), whole.items.len()), (Some("n"), count));
        for (filter, limit) in filters.iter().flat_map(|filter| [(filter, 5), (filter, 100)]) {
            assert_eq!(page(filter, limit), page(filters[0], limit), "{filter}");
        }
    }
}

#[test]
fn two_bounds_may_be_met_by_two_elements() {
    let mut rig = Rig::with_json(Mode::Serial);
    rig.index("lines.qty");
    for (id, lines) in [
        ("apart", r#"{"qty": 1}, {"qty": 9}"#),
        ("low", r#"{"qty": 1}"#),
        ("within", r#"{"qty": 5}"#),
    ] {
        rig.write(Put::new("n", id, format!(r#"{{"lines": [{lines}]}}"#))).unwrap();
    }
    for (filter, ids) in [
        ("lines.qty > 4 and lines.qty < 6", &["apart", "within"][..]),
        ("lines.qty > 6 and lines.qty < 4", &["apart"]),
        ("(lines.qty > 4 and lines.qty < 6) or lines.qty = 0", &["apart", "within"]),
        ("lines.qty = 1 and lines.qty = 9", &["apart"]),
    ] {
        let page = rig.page_where("n", filter);
        assert_eq!(page.index.as_deref(), Some("lines.qty"), "{filter}");
        assert_eq!(Vec::from_iter(page.items.iter().map(|it| &*it.id)), ids, "{filter}");
    }
}

#[test]
fn an_index_of_format_1_is_not_used_until_it_is_rebuilt_even_if_it_was_half_built() {
    for is_half_built in [false, true] {
        let mut rig = Rig::with_json(Mode::Serial);
        let sale = |n: u32| Put::new("n", n.to_string(), r#"{"lines": [{"sku": "tea"}]}"#);
        rig.write(Write::from_iter((0..600).map(sale))).unwrap();
        rig.index("lines.sku");
        while rig.sweep() && !is_half_built {}
        rig.settle();
        let entries = Vec::from_iter(rig.view.scan(Table::Field.range(), Direction::Forward));
        rig.transact(|txn| {
            let mut ns = txn.catalog().namespace("n")?.clone();
            ns.field_indexes[0].follows_lists = false;
            entries.into_iter().try_for_each(|entry| txn.set_row(entry?.0, None))?;
            txn.set_entry(Entry::Namespace("n"), &ns)
        })
        .unwrap();

        let found = |rig: &Rig| {
            let page = rig.page_where("n", "lines.sku = 'tea'");
            assert_eq!(page.items.len(), 600);
            page.index
        };
        assert_eq!(found(&rig), None);
        rig.transact(|txn| txn.rebuild_outdated_indexes()).unwrap();
        while rig.sweep() {
            found(&rig);
        }
        assert_eq!((found(&rig).is_some(), rig.rows(Table::Field)), (true, 600));
    }
}

#[test]
fn a_list_that_is_too_long_to_index_is_found_all_the_same() {
    let mut rig = Rig::with_json(Mode::Serial);
    rig.index("tags");
    let long = serde_json::json!({"tags": Vec::from_iter(0..5_000)});
    rig.write(Put::new("n", "long", long.to_string())).unwrap();
    assert_eq!(rig.rows(Table::Field), 1);
    let found = [4_999, 5_000].map(|tag| rig.page_where("n", &format!("tags contains {tag}")));
    assert_eq!(found.map(|page| (page.index.is_some(), page.items.len())), [(true, 1), (true, 0)]);
}

#[test]
fn dropping_an_index_or_its_namespace_frees_its_entries_even_while_it_is_built() {
    let mut rig = with_thousands();
    ["n", "tags"].into_iter().for_each(|field| rig.index(field));
    rig.sweep();
    rig.administer(Admin::DropIndex { ns: "n".into(), name: "n".into() });
    rig.compact();
    // Each item has an entry for its element, and one that places its list in an order.
    assert_eq!(rig.rows(Table::Field), 8_000);
    rig.index("n");
    rig.sweep();
    rig.drop_namespace("n");
    rig.compact();
    assert_eq!([Table::Field, Table::Due].map(|table| rig.rows(table)), [0, 0]);
    assert!(rig.sequencer.reader().page(&Query::scope(Scope::new("n", "")), || false).is_err());
}
