//! Groups and their statistics, against `GROUP BY`.

use foreshore::{Aggregate, Db};
use rand::Rng;
use serde_json::Value;

use super::twins::{NS, Twins, all};

/// Each term, with its SQL. Where a field has several types, SQLite needs them ranked, since it
/// takes true for 1.
const TERMS: &[(&str, &str)] = &[
    ("shop", "value ->> 'shop'"),
    ("name", "value ->> 'name'"),
    ("qty", "value ->> 'qty'"),
    ("price", "value ->> 'price'"),
    ("open", "value ->> 'open'"),
    ("size.w", "value ->> '$.size.w'"),
    ("mixed", "value ->> 'mixed'"),
    ("@id", "id"),
    ("day(qty, s)", "date(value ->> 'qty', 'unixepoch')"),
    ("4s(qty, s)", "strftime('%Y-%m-%dT%H:%M:%SZ', (value ->> 'qty') & -4, 'unixepoch')"),
];
const RANK_OF_MIXED: &str = "CASE WHEN value ->> 'mixed' IS NULL THEN 0 WHEN json_type(value, '$.mixed') IN ('true', 'false') THEN 1 ELSE 2 END";

const STATISTICS: &[(&str, &str)] = &[
    ("count", "count(*)"),
    ("count(mixed)", "count(value ->> 'mixed')"),
    ("sum(qty)", "total(value ->> 'qty')"),
    ("sum(price)", "total(value ->> 'price')"),
    ("avg(price)", "avg(value ->> 'price')"),
    ("avg(size.w)", "avg(value ->> '$.size.w')"),
    ("min(price)", "min(value ->> 'price')"),
    ("max(qty)", "max(value ->> 'qty')"),
    ("max(shop)", "max(value ->> 'shop')"),
    (
        "sum(lines.qty)",
        "total((SELECT total(line.value ->> 'qty') FROM json_each(items.value, '$.lines') line))",
    ),
];

const FILTERS: &[(Option<&str>, &str)] = &[
    (None, "true"),
    (None, "true"),
    (Some("shop = 'north'"), "value ->> 'shop' = 'north'"),
    (Some("qty > 4"), "value ->> 'qty' > 4"),
    (Some("qty > 99"), "false"),
];

/// SQLite has no booleans, and may give a whole number as a float.
fn comparable(cell: &Value) -> Value {
    match cell {
        Value::Bool(truth) => Value::from(f64::from(u8::from(*truth))),
        Value::Number(number) => Value::from(number.as_f64()),
        other => other.clone(),
    }
}

/// Returns how many groups there are.
async fn assert_same(twins: &Twins, db: &Db, asked: Aggregate, sql: &str) -> usize {
    let expected = twins.rows(sql);
    let done = db.aggregate(asked.clone()).await.unwrap();
    let found = done.groups.iter().map(|group| {
        let (terms, values): (Vec<Value>, Vec<Value>) = group.json().unwrap();
        Vec::from_iter(terms.iter().chain(&values).map(comparable))
    });
    let wanted = expected.iter().map(|row| Vec::from_iter(row.iter().map(comparable)));
    assert_eq!(Vec::from_iter(found), Vec::from_iter(wanted), "\n{asked:?}\n{sql}");
    expected.len()
}

fn question(twins: &mut Twins) -> (Aggregate, String) {
    let (terms, statistics) = (twins.rng.random_range(1..4), twins.rng.random_range(2..5));
    let (terms, keys): (Vec<_>, Vec<_>) = (0..terms).map(|_| twins.pick(TERMS)).unzip();
    let (statistics, columns): (Vec<_>, Vec<_>) =
        (0..statistics).map(|_| twins.pick(STATISTICS)).unzip();
    let (filter, condition) = twins.pick(FILTERS);
    let query = filter.map_or_else(all, |filter| all().filter(filter.parse().unwrap()));
    let asked = Aggregate::parse(query, &statistics.join(","), None).unwrap();
    let ranked = terms.iter().zip(&keys).map(|(term, key)| match *term {
        "mixed" => format!("{RANK_OF_MIXED}, {key}"),
        _ => (*key).to_owned(),
    });
    let (by, keys, columns) = (Vec::from_iter(ranked).join(","), keys.join(","), columns.join(","));
    let sql = format!(
        "SELECT {keys}, {columns} FROM items WHERE {condition} GROUP BY {by} ORDER BY {by}"
    );
    (asked.group_by(terms.join(",").parse().unwrap()), sql)
}

async fn check(twins: &mut Twins, db: Db) {
    let mut groups = 0;
    for _ in 0..60 {
        let (asked, sql) = question(twins);
        groups += assert_same(twins, &db, asked, &sql).await;
    }
    assert!(groups > 500, "only {groups} groups were compared");

    let by_product = Aggregate::parse(all(), "count, sum(lines.qty)", None).unwrap();
    let sql = "SELECT line.value ->> 'sku', count(DISTINCT items.id), total(line.value ->> 'qty')
               FROM items LEFT JOIN json_each(items.value, '$.lines') line GROUP BY 1 ORDER BY 1";
    assert_same(twins, &db, by_product.group_by("lines.sku".parse().unwrap()), sql).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn groups_agree_with_sqlite_on_a_core_with_an_index_and_on_an_edge_with_pending_writes() {
    let mut twins = Twins::start().await;
    let (core, edge) = (twins.cluster.admin.clone(), twins.edge.clone());
    check(&mut twins, core.clone()).await;

    twins.cluster.core.cli().ok(&["index", "create", NS, "qty", "--field", "qty"]);
    twins.cluster.core.cli().ok(&["index", "wait", NS]);
    twins.change(60).await;
    edge.sync().await.unwrap();
    check(&mut twins, core).await;

    twins.cluster.core.kill();
    twins.change(60).await;
    check(&mut twins, edge).await;
}
