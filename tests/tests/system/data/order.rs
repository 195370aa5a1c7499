//! Orders, ranges of ids, selected fields and plans.

use foreshore::ErrorKind::{Denied, Invalid};
use foreshore::{Delete, Put, Query, Sort, Write};
use foreshore_tests::grant;
use futures::TryStreamExt;
use serde_json::json;

use super::{assert_fails, cluster, items, listing, scope};

fn by(within: &str, order: &str) -> Query {
    Query::scope(scope(within)).order_by(order.parse().unwrap())
}

#[tokio::test(flavor = "multi_thread")]
async fn the_command_orders_selects_pages_and_explains() {
    let cluster = cluster().await;
    let stock =
        [("a", "tea", 3), ("b", "jam", 5), ("c", "tea", 9), ("d", "tea", 3), ("e", "tea", 1)];
    let put = |(id, kind, price): (&str, &str, u32)| {
        Put::new("serial", id, json!({"kind": kind, "price": price}).to_string())
    };
    cluster.admin.write(Write::from_iter(stock.map(put))).await.unwrap();
    let cli = cluster.core.cli();
    let dearest = ["scan", "serial", "--where=kind = 'tea'", "--order-by=price desc"];
    let with = |flags: &[&'static str]| [&dearest[..], flags].concat();
    let ids = |words: &[&str]| {
        String::from_iter(cli.json(words).iter().map(|item| item["id"].as_str().unwrap()))
    };
    let check = || {
        assert_eq!(ids(&dearest), "cade");
        assert_eq!(ids(&with(&["--reverse"])), "edac");
        assert_eq!(ids(&with(&["--from-id=b", "--to-id=e"])), "cd");
        assert_eq!(cli.json(&with(&["--select=price"]))[0]["value"], json!({"price": 9}));
        let first = cli.run(&with(&["--limit=2"]));
        let token = first.stderr.split_whitespace().next_back().unwrap();
        assert_eq!(ids(&[&dearest[..], &["--resume", token]].concat()), "de");
    };
    check();
    assert_eq!(cli.json(&with(&["--explain"])), [json!({"index": null, "sort": "top_k"})]);

    cli.ok(&["index", "create", "serial", "by-both", "--field=kind,price"]);
    assert!(cli.ok(&["index", "wait", "serial"]).contains("field kind, price"));
    check();
    assert_eq!(cli.ok(&with(&["--explain"])), "uses index by-both, which gives the order");

    cli.run(&["scan", "serial", "--order-by=prise"]).fails(2, "the nearest is `price`");
    cli.run(&["scan", "serial", "--select=prise"]).fails(0, "the nearest is `price`");
    cli.run(&["scan", "serial", "--order-by=price down"]).fails(2, "column 7");
    cli.run(&["scan", "bytes", "--order-by=price"]).fails(2, "holds bytes");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_page_goes_on_from_its_place_whatever_is_written_meanwhile() {
    let cluster = cluster().await;
    let db = &cluster.admin;
    let put = |(id, json): (&str, &'static str)| Put::new("serial", id, json);
    let numbers = [("a", "9007199254740993"), ("b", "9007199254740992"), ("c", "1e1"), ("d", "10")];
    db.write(Write::from_iter(numbers.map(put))).await.unwrap();
    let token = db.page(by("serial", "$").limit(1)).await.unwrap().next.unwrap();

    let added = Write::from_iter([("before", "10.0"), ("later", "10.0"), ("low", "2")].map(put));
    db.write(added.and(Delete::new("serial", "c"))).await.unwrap();
    assert_eq!(
        listing(db, by("serial", "$").resume(token)).await,
        "d:=10 later:=10.0 b:=9007199254740992 a:=9007199254740993"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_partial_grant_gets_its_own_items_through_an_index_and_no_others_by_a_token() {
    let cluster = cluster().await;
    let (db, ids) = (&cluster.admin, ["shop1", "shop1-b", "shop1/a", "shop10/a", "shop2/a"]);
    db.create_field_index("serial", "all", "$".parse().unwrap()).await.unwrap();
    let puts = ids.iter().zip(1..).map(|(id, n): (_, u32)| Put::new("serial", *id, n.to_string()));
    db.write(Write::from_iter(puts)).await.unwrap();
    let shop = cluster.client("shop", grant("serial/shop1", ""), None).await;

    let ours = by("serial/shop1", "$ desc");
    assert_eq!(listing(&shop, ours.clone()).await, "shop1/a:=3 shop1:=1");
    assert_eq!(shop.explain(ours.clone()).await.unwrap().sort, Some(Sort::Index));
    let range = Query::scope(scope("serial/shop1")).filter("$ > 1".parse().unwrap());
    assert_eq!(shop.explain(range.clone()).await.unwrap().index.as_deref(), Some("all"));
    assert_eq!(listing(&shop, range.ids("a".."z")).await, "shop1/a:=3");

    let theirs = db.page(by("serial", "$ desc").limit(2)).await.unwrap().next.unwrap();
    assert_fails(shop.page(ours.resume(theirs)).await, Invalid, "another query");
    assert_fails(shop.page(by("serial", "$")).await, Denied, "read");
}

#[tokio::test(flavor = "multi_thread")]
async fn large_values_are_ordered_and_selected_from() {
    let cluster = cluster().await;
    let value = |n: u32, pad: usize| json!({"n": n, "pad": "x".repeat(pad)}).to_string();
    cluster.admin.create_field_index("serial", "n", "n".parse().unwrap()).await.unwrap();
    for (id, n, pad) in [("a", 3, 1), ("b", 2, 1_100_000), ("c", 1, 1)] {
        cluster.admin.write(Put::new("serial", id, value(n, pad))).await.unwrap();
    }
    let edge = cluster.embedded("edge", grant("*", "")).await;
    let query = by("serial", "n").limit(5);
    for db in [&cluster.admin, &edge] {
        let whole = items(db, query.clone()).await;
        assert!(whole.len() == 3 && whole[1].value == value(2, 1_100_000));
        let snapshot = db.snapshot(query.clone()).await.unwrap();
        assert!(snapshot.try_collect::<Vec<_>>().await.unwrap() == whole);
        let selected = listing(db, query.clone().select("n".parse().unwrap())).await;
        assert_eq!(selected, r#"c:={"n":1} b:={"n":2} a:={"n":3}"#);
        let too_much = Query::record("serial", "b").select("pad".parse().unwrap());
        assert_fails(db.page(too_much).await, Invalid, "the selected fields of \"b\"");
    }
    edge.close().await;
}
