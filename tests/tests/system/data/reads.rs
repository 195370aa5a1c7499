//! Queries: keys, ranges, order, filters, pages and freshness.

use foreshore::ErrorKind::{HistoryLost, Invalid, NotFound};
use foreshore::{Db, Delete, Item, Put, Query, ReadLevel, Write, limits};
use foreshore_tests::Cluster;

use super::{assert_fails, cluster, items, listing, scope};

async fn put_all(db: &Db, puts: impl IntoIterator<Item = Put>) {
    db.write(Write::from_iter(puts)).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_query_picks_records_and_keys_in_either_order() {
    let cluster = cluster().await;
    let db = &cluster.admin;
    let put = |id, key| Put::new("serial", id, "1").key(key);
    put_all(
        db,
        ["r", "r2", "s"].into_iter().flat_map(|id| ["a", "b", "c"].map(|key| put(id, key))),
    )
    .await;
    let (record, prefix) = (|| Query::record("serial", "r"), || Query::scope(scope("serial/r")));

    for (query, expected) in [
        (record(), "r:a=1 r:b=1 r:c=1"),
        (record().keys(["c", "missing", "a", "c"]), "r:a=1 r:c=1"),
        (record().from("b"), "r:b=1 r:c=1"),
        (record().to("b"), "r:a=1"),
        (record().from("c").to("b"), ""),
        (record().reverse().limit(2), "r:c=1 r:b=1"),
        (record().keys_only(), "r:a= r:b= r:c="),
        (prefix().from("b").to("c"), "r:b=1 r2:b=1"),
        (prefix().keys(["a", "c"]).reverse(), "r2:c=1 r2:a=1 r:c=1 r:a=1"),
        (Query::scope(scope("serial")).keys(["b"]), "r:b=1 r2:b=1 s:b=1"),
        (Query::record("serial", "absent"), ""),
    ] {
        assert_eq!(listing(db, query.clone()).await, expected, "{query:?}");
    }
    assert_fails(db.page(Query::scope(scope("absent"))).await, NotFound, "no namespace");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_filter_selects_by_the_fields_of_values() {
    let cluster = cluster().await;
    let products = [
        ("a", r#"{"country":"FR","price":5,"tags":["sale"],"size":{"width":2}}"#),
        ("b", r#"{"country":"FR","price":25,"tags":[]}"#),
        ("c", r#"{"country":"NA","price":"5","tags":["new","sale"]}"#),
    ];
    put_all(&cluster.admin, products.map(|(id, json)| Put::new("serial", id, json))).await;
    let cli = cluster.core.cli();

    for (filter, expected) in [
        ("country = 'FR' and price < 20 and tags contains 'sale'", "a"),
        ("size.width >= 2 or tags[0] = 'new'", "ac"),
        ("country in ('NA', 'DE')", "c"),
        ("not (price <= 5)", "bc"),
        ("size = null", "bc"),
    ] {
        let found = cli.json(&["scan", "serial", "--where", filter]);
        assert_eq!(
            String::from_iter(found.iter().flat_map(|it| it["id"].as_str())),
            expected,
            "{filter}"
        );
    }
    cli.run(&["scan", "serial", "--where", "price <"]).fails(2, "filter");
    cli.run(&["scan", "bytes", "--where", "price < 1"]).fails(2, "filters need JSON");
}

#[tokio::test(flavor = "multi_thread")]
async fn pages_are_bounded_in_bytes_and_their_tokens_outlast_a_restart() {
    let mut cluster = cluster().await;
    let db = cluster.admin.clone();
    put_all(&db, (0..100).map(|n| Put::new("bytes", format!("{n:03}"), vec![0; 10_000]))).await;
    let query = Query::scope(scope("bytes"));

    let page = db.page(query.clone()).await.unwrap();
    let (last, before) = page.items.split_last().unwrap();
    assert!(before.iter().map(Item::weight).sum::<usize>() < limits::PAGE_BYTES);
    db.write(Delete::new("bytes", &last.id)).await.unwrap();
    cluster.core.stop();
    cluster.core.start();

    let token = page.next.unwrap();
    let rest = items(&db, query.clone().resume(token.clone())).await;
    let ids = page.items.iter().chain(&rest).map(|item| item.id.parse::<u32>().unwrap());
    assert_eq!(Vec::from_iter(ids), Vec::from_iter(0..100));
    assert_fails(db.page(query.reverse().resume(token.clone())).await, Invalid, "another query");
    let elsewhere = Query::scope(scope("serial")).resume(token);
    assert_fails(db.page(elsewhere).await, Invalid, "another query");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_scan_cut_short_by_its_limit_says_how_to_go_on() {
    let cluster = cluster().await;
    put_all(&cluster.admin, ["a", "b", "c"].map(|id| Put::new("serial", id, "1"))).await;
    let cli = cluster.core.cli();

    let first = cli.run(&["scan", "serial", "--limit", "2"]);
    assert_eq!(first.ok(), "ID  KEY  VALUE\na        1\nb        1");
    let token = first.stderr.split_whitespace().last().unwrap();
    let rest = cli.json(&["scan", "serial", "--resume", token]);
    assert!(rest.len() == 1 && rest[0]["id"] == "c", "{rest:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_position_from_another_history_is_never_taken_as_reached() {
    let (ours, theirs) = (cluster().await, Cluster::start().await);
    let foreign = theirs.admin.sync().await.unwrap();
    let read = ours.admin.with_read_level(ReadLevel::AtLeast(foreign)).get("serial", "a", "").await;
    assert_fails(read, HistoryLost, "not in the core's history");
}
