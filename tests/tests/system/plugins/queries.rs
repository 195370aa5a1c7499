//! Orders, aggregates, keyword searches and patches inside functions.

use foreshore::{Db, ErrorKind, Put, Search, TextIndex};
use foreshore_tests::Cluster;
use futures::future::join_all;
use serde_json::{Value, json};

use super::{call, calling, contents, core_with, file};

/// Calls the probe on namespace `n`.
async fn ask(db: &Db, function: &str, mut argument: Value) -> foreshore::Result<Value> {
    argument["ns"] = json!("n");
    call(db, "probe", function, argument).await
}

/// A core with the probe, and a text index on `name`.
async fn core() -> Cluster {
    let cluster = core_with("probe").await;
    let index = TextIndex::new("words", ["name".parse().unwrap()]).language("english");
    cluster.admin.create_text_index("n", index).await.unwrap();
    cluster
}

async fn core_with_products() -> Cluster {
    let cluster = core().await;
    for (id, name, kind, price) in [
        ("east/1", "Green tea", "tea", 30),
        ("east/2", "Teas and cakes", "box", 90),
        ("east/3", "O'Brien's jam", "jam", 40),
        ("west/1", "Black tea", "tea", 20),
    ] {
        let product = json!({"name": name, "kind": kind, "price": price});
        cluster.admin.write(Put::new("n", id, product.to_string())).await.unwrap();
    }
    cluster
}

#[tokio::test(flavor = "multi_thread")]
async fn a_function_sorts_selects_and_groups_and_sees_its_own_patches_with_or_without_an_index() {
    let cluster = core_with_products().await;
    let (db, cli) = (&cluster.admin, cluster.core.cli());
    let typed = json!({
        "from_id": "east/2", "to_id": "west", "select": "price",
        "filter": "name starts with :typed ignoring case", "params": {"typed": "o'b"},
    });
    assert_eq!(ask(db, "values", typed).await.unwrap(), json!([["east/3", {"price": 40}]]));
    let by_kind = json!({"statistics": "count, sum(price)", "group_by": "kind"});
    let groups = json!([[["box"], [1, 90]], [["jam"], [1, 40]], [["tea"], [2, 50]]]);
    assert_eq!(ask(db, "aggregate", by_kind).await.unwrap(), groups);

    let cheapest_after = async |by: &str| {
        let change = json!({"id": "east/1", "add": [["price", by]]});
        let then = json!({
            "ns": "n", "filter": "kind = 'tea'", "order_by": "price", "select": "price", "limit": 1,
        });
        ask(db, "patch", json!({"changes": [change], "then": then})).await.unwrap()
    };
    assert_eq!(cheapest_after("-15").await, json!([["east/1", {"price": 15}]]));
    cli.ok(&["index", "create", "n", "by-kind", "--field", "kind,price"]);
    cli.ok(&["index", "wait", "n"]);
    assert_eq!(cheapest_after("10").await, json!([["west/1", {"price": 20}]]));
    assert_eq!(cheapest_after("-20").await, json!([["east/1", {"price": 5}]]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_function_searches_as_its_caller_would_and_reads_nothing_outside_the_grant() {
    let cluster = core_with_products().await;
    let east = cluster.client("east", calling("probe", "n/east/"), None).await;
    for (db, count) in [(&cluster.admin, 3), (&east, 2)] {
        let found = db.search(Search::keywords("n".parse().unwrap(), "tea")).await.unwrap();
        let expected = found.hits[0].iter().map(|it| (it.item.id.clone(), it.score.unwrap()));
        let hits = ask(db, "search", json!({"text": "tea"})).await.unwrap();
        let hits: Vec<(String, f32, usize)> = serde_json::from_value(hits).unwrap();
        assert_eq!(hits.len(), count);
        assert_eq!(
            Vec::from_iter(hits.into_iter().map(|it| (it.0, it.1))),
            Vec::from_iter(expected)
        );
    }
    let dear = ask(&east, "search", json!({"text": "tea", "filter": "price > 50"})).await.unwrap();
    assert_eq!((dear.as_array().unwrap().len(), &dear[0][0]), (1, &json!("east/2")));

    let own = json!({"prefix": "east/", "to_id": "x", "statistics": "min(price)"});
    assert_eq!(ask(&east, "aggregate", own).await.unwrap(), 30);
    for (function, argument) in [
        ("scan", json!({"order_by": "price", "limit": 1})),
        ("aggregate", json!({"statistics": "count"})),
        ("search", json!({"prefix": "west/", "text": "tea"})),
    ] {
        assert_eq!(ask(&east, function, argument).await.unwrap_err().kind(), ErrorKind::Denied);
    }
    let mut grant = calling("probe", "n");
    grant.read = foreshore_tests::scopes("n/east/");
    let writer = cluster.client("writer", grant, None).await;
    let blind = json!({"changes": [{"id": "west/1", "add": [["price", "1"]]}]});
    assert_eq!(ask(&writer, "patch", blind).await.unwrap_err().kind(), ErrorKind::Denied);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_error_of_a_query_made_as_owner_shows_its_caller_nothing_outside_the_grant() {
    let cluster = core_with_products().await;
    let (db, probe) = (&cluster.admin, file("probe"));
    cluster.core.cli().ok(&["plugin", "deploy", "probe", &probe, "--read", "n", "--as-owner"]);
    let east = cluster.client("east", calling("probe", "n/east/"), None).await;
    db.write(Put::new("n", "huge", json!("x".repeat(2 << 20)).to_string())).await.unwrap();
    for (function, argument, secret) in [
        ("aggregate", json!({"prefix": "west/", "statistics": "sum(name)"}), "Black tea"),
        ("aggregate", json!({"statistics": "sum(price)"}), "huge"),
        ("scan", json!({"order_by": "price"}), "huge"),
        ("search", json!({"text": "tea"}), "huge"),
    ] {
        let full = ask(db, function, argument.clone()).await.unwrap_err();
        let concealed = ask(&east, function, argument).await.unwrap_err();
        assert!(full.message().contains(secret), "{full}");
        assert!(!concealed.message().contains(secret), "{concealed}");
        assert_eq!(concealed.kind(), full.kind());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_order_an_aggregate_and_a_search_each_conflict_with_an_item_that_appears() {
    let cluster = core().await;
    // Each call adds an item that changes the answer, so no two may get the same one.
    for (function, query, first) in [
        ("next_number", json!({"order_by": "$ desc", "limit": 1}), 1),
        ("aggregate", json!({"statistics": "count"}), 0),
        ("search", json!({"text": "tea", "limit": 100}), 0),
    ] {
        let add = |n: u64| {
            let mut query = query.clone();
            (query["prefix"], query["into"]) = (json!(function), json!(format!("{function}/{n}")));
            ask(&cluster.admin, function, query)
        };
        let size = |answer: Value| answer.as_u64().or(answer.as_array().map(|it| it.len() as u64));
        let answers = join_all((0..12).map(add)).await.into_iter();
        let mut sizes = Vec::from_iter(answers.map(|answer| size(answer.unwrap()).unwrap()));
        sizes.sort_unstable();
        assert_eq!(sizes, Vec::from_iter(first..first + 12), "{function}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_patches_all_count_and_one_that_fails_commits_nothing() {
    let cluster = core().await;
    let (db, add) = (&cluster.admin, json!({"id": "a", "add": [["n", "1"]]}));
    let patches = join_all((0..20).map(|_| ask(db, "patch", json!({"changes": [add]})))).await;
    assert!(patches.iter().all(Result::is_ok), "{patches:?}");
    let missing = json!({"id": "b", "merge": {}, "if_exists": true});
    for changes in [json!([add, missing]), json!([missing, add])] {
        let error = ask(db, "patch", json!({"changes": changes})).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConditionFailed, "{error}");
    }
    assert_eq!(contents(db, "n").await, [r#"a/={"n":20}"#]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_query_never_loads_a_large_value_except_for_a_plain_scans_filter() {
    let cluster = core_with_products().await;
    let db = &cluster.admin;
    db.write(Put::new("n", "huge", json!({"name": "x".repeat(2 << 20)}).to_string()))
        .await
        .unwrap();
    for (function, argument) in [
        ("scan", json!({"order_by": "price desc", "limit": 1})),
        ("scan", json!({"select": "price"})),
        ("aggregate", json!({"statistics": "sum(price)"})),
        ("search", json!({"text": "tea"})),
    ] {
        let error = ask(db, function, argument).await.unwrap_err();
        assert!(error.message().contains("a function cannot read \"huge\""), "{error}");
    }
    assert_eq!(ask(db, "aggregate", json!({"statistics": "count"})).await.unwrap(), 5);
    let passed_over = ask(db, "scan", json!({"filter": "price = 20"})).await.unwrap();
    assert_eq!(passed_over, json!([["west/1", ""]]));
}
