//! Orders, ranges of ids and paging, with and without indexes and pending writes.

use foreshore::{Db, Query, Sort};
use rand::Rng;
use serde_json::Value;

use super::twins::{NS, Twins, all};

const QUERIES: usize = 30;
const FIELDS: &[&str] = &["shop", "name", "qty", "price", "open", "mixed", "size.w", "lat"];
const INDEXES: &[&str] =
    &["price", "mixed", "name", "size.w", "shop, price", "shop, qty desc, name", "open, mixed"];
/// The orders that those indexes serve, which chance would seldom make.
const ORDERS: &[&str] = &[
    "price",
    "price desc",
    "mixed desc",
    "shop desc, price desc",
    "qty desc, name",
    "qty, name desc",
    "open, mixed",
];
/// Each as a filter, and in SQL.
const FILTERS: &[(&str, &str)] = &[
    ("", "true"),
    ("", "true"),
    ("shop = 'north'", "value ->> 'shop' = 'north'"),
    ("shop = null", "value ->> 'shop' IS NULL"),
    ("shop in ('east', 'west')", "value ->> 'shop' IN ('east', 'west')"),
    ("shop = 'south' and qty <= 5", "value ->> 'shop' = 'south' AND value ->> 'qty' <= 5"),
    ("shop = 'east' and price > 2", "value ->> 'shop' = 'east' AND value ->> 'price' > 2"),
    ("price >= -1 and price < 6.25", "value ->> 'price' >= -1 AND value ->> 'price' < 6.25"),
    ("price < 0 or price > 9", "(value ->> 'price' < 0 OR value ->> 'price' > 9)"),
    ("name starts with 'tea'", "substr(value ->> 'name', 1, 3) = 'tea'"),
    ("open = true and size.w > 1", "value ->> 'open' AND value ->> '$.size.w' > 1"),
];

/// SQLite reads true and false as numbers, so each field is sorted by its type first.
fn order_in_sql(order: &str, reverse: bool) -> String {
    let direction = |is_descending: bool| if is_descending == reverse { "ASC" } else { "DESC" };
    let term = |term: &str| {
        let (field, way) = (term.trim_end_matches(" desc"), direction(term.ends_with(" desc")));
        format!(
            "CASE json_type(value, '$.{field}') WHEN 'false' THEN 1 WHEN 'true' THEN 2 \
             WHEN 'integer' THEN 3 WHEN 'real' THEN 3 WHEN 'text' THEN 4 ELSE 0 END {way}, \
             value ->> '$.{field}' {way}, "
        )
    };
    format!("{}id {}", String::from_iter(order.split(", ").map(term)), direction(false))
}

fn any_order(twins: &mut Twins) -> String {
    if twins.rng.random_bool(0.5) {
        return twins.pick(ORDERS).to_owned();
    }
    let count = twins.rng.random_range(1..=3);
    let term = |_: i32| format!("{}{}", twins.pick(FIELDS), twins.pick(&["", " desc"]));
    Vec::from_iter((0..count).map(term)).join(", ")
}

/// Follows each token as text, the way that a web page would. Returns the ids, and how they were sorted.
async fn paged(db: &Db, mut query: Query) -> (Vec<Value>, Sort) {
    let mut ids = Vec::new();
    loop {
        let page = db.page(query.clone()).await.unwrap();
        let count = page.items.len() as u64;
        ids.extend(page.items.into_iter().map(|item| Value::from(item.id)));
        let Some(token) = page.next else { return (ids, page.sort.unwrap()) };
        assert_eq!(Some(count), query.limit);
        query = query.resume(token.to_string().parse().unwrap());
    }
}

/// Returns how many of the queries an index put in order.
async fn check(twins: &mut Twins, db: &Db) -> usize {
    let (mut found, mut by_index) = (0, 0);
    for _ in 0..QUERIES {
        let (order, (filter, condition)) = (any_order(twins), twins.pick(FILTERS));
        let (from, to) = twins.pick(&[("", "j"), ("", "j"), ("i040", "i250"), ("i1", "i2")]);
        let (reverse, limit) = (twins.rng.random_bool(0.3), twins.rng.random_range(3..40));
        let filter = (!filter.is_empty()).then(|| filter.parse().unwrap());
        let by_id = Query { filter, reverse, ..all().ids(from..to) };
        let rows =
            format!("SELECT id FROM items WHERE {condition} AND id >= '{from}' AND id < '{to}'");
        let way = if reverse { "DESC" } else { "ASC" };
        twins.assert_same_ids(db, by_id.clone(), &format!("{rows} ORDER BY id {way}")).await;

        let query = by_id.order_by(order.parse().unwrap()).limit(limit);
        let sql = format!("{rows} ORDER BY {}", order_in_sql(&order, reverse));
        let (ids, sort) = paged(db, query.clone()).await;
        assert_eq!(ids, twins.rows(&sql).concat(), "\n{query:?}\n{sql}");
        found += ids.len();
        by_index += usize::from(sort == Sort::Index);
    }
    assert!(found > 10 * QUERIES, "the queries find too little to prove anything");
    by_index
}

#[tokio::test(flavor = "multi_thread")]
async fn orders_and_their_pages_agree_with_sqlite() {
    let mut twins = Twins::start().await;
    let (core, edge) = (twins.cluster.admin.clone(), twins.edge.clone());
    assert_eq!(check(&mut twins, &core).await, 0);

    for (number, fields) in INDEXES.iter().enumerate() {
        let name = format!("index-{number}");
        core.create_compound_index(NS, &name, fields.parse().unwrap()).await.unwrap();
    }
    twins.change(60).await;
    edge.sync().await.unwrap();
    for db in [&core, &edge] {
        db.wait_for_indexes(NS, None, |_| ()).await.unwrap();
        assert!(check(&mut twins, db).await > 0);
    }

    twins.cluster.core.kill();
    twins.change(60).await;
    assert!(check(&mut twins, &edge).await > 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn pending_writes_are_put_in_order_without_an_index() {
    let mut twins = Twins::start().await;
    let edge = twins.edge.clone();
    twins.cluster.core.kill();
    twins.change(60).await;
    assert_eq!(check(&mut twins, &edge).await, 0);
}
