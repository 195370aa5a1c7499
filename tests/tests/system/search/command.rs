//! `index` and `search` as people type them.

use serde_json::json;

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn each_metric_gives_its_own_order_and_exact_distances() {
    let cluster = cluster(0).await;
    let cli = cluster.core.cli();
    for (id, vector) in [("long", "[30,40]"), ("near", "[0,1]"), ("opposite", "[-3,-4]")] {
        cli.ok(&["put", NS, id, "1", "--vector", vector]);
    }
    for (metric, expected) in [
        ("cosine", [("long", 0.0), ("near", 0.2), ("opposite", 2.0)]),
        ("dot", [("long", -250.0), ("near", -4.0), ("opposite", 25.0)]),
        ("l2", [("near", 18f64.sqrt()), ("opposite", 10.0), ("long", 45.0)]),
    ] {
        cli.ok(&["index", "create", NS, metric, "--dim", "2", "--metric", metric]);
        let found = cli.json(&["search", NS, "--index", metric, "--vector", "[3,4]"]);
        assert_eq!(found.len(), 3);
        for (hit, (id, distance)) in found.iter().zip(expected) {
            assert!(hit["id"] == id && hit["value"] == 1, "{hit}");
            assert!((hit["distance"].as_f64().unwrap() - distance).abs() < 1e-5, "{hit}");
        }
    }
    let many = cli.run_with_input(
        &["search", NS, "--index", "l2", "--vector", "-", "--k", "1", "--ids-only"],
        b"[0,1]\r\n[30,40]\r\n",
    );
    assert_eq!(
        many.ok(),
        "QUERY  DISTANCE  ID    KEY\n1      0         near\n2      0         long"
    );
    assert_eq!(cli.json(&["index", "wait"]).len(), 3);
    cli.run(&["search", NS, "--vector", "[3,4]"]).fails(2, "cosine, dot, l2");
}

#[tokio::test(flavor = "multi_thread")]
async fn what_does_not_fit_is_refused_by_name_and_what_predates_the_index_is_counted() {
    let cluster = cluster(0).await;
    let cli = cluster.core.cli();
    for (id, vector) in
        [("fits", "[1,2]"), ("long", "[1,2,3]"), ("zero", "[0,0]"), ("zero too", "[0,0]")]
    {
        cli.ok(&["put", NS, id, "1", "--vector", vector]);
    }
    cli.ok(&["put", NS, "no vector", "1"]);
    cli.run(&["search", NS, "--vector", "[1,2]"]).fails(3, "index create");
    let create = |name, dim, metric| {
        cli.run(&["index", "create", NS, name, "--dim", dim, "--metric", metric])
    };
    create("near", "2", "cosine").ok();
    create("near", "2", "l2").fails(4, "already");
    create("wide", "3", "l2").fails(2, "to 2 dimensions");
    create("none", "0", "l2").fails(2, "at least one dimension");
    create("odd", "2", "manhattan").fails(2, "cosine, dot, l2 or plugin:NAME");
    create("odd", "2", "plugin:missing").fails(3, "no plugin");

    let status = cli.json(&["index", "wait", NS, "near"]).remove(0);
    assert_eq!((&status["items"], &status["unfit"]), (&json!(1), &json!(3)));
    assert!(
        status["problem"].as_str().unwrap().contains(r#"item "long": the vector has 3 dimensions"#)
    );
    assert_eq!(cli.json(&["search", NS, "--vector", "[1,2]"]).len(), 1);
    cli.ok(&["put", NS, "long", "1", "--vector", "[1,3]"]);
    cli.ok(&["delete", NS, "zero"]);
    assert_eq!(cli.json(&["index", "list"])[0]["unfit"], 1);
    cli.ok(&["delete", NS, "zero too", "--all"]);
    foreshore_tests::eventually("none is unfit", async || {
        (cli.json(&["index", "list"])[0]["unfit"] == 0).then_some(())
    })
    .await;

    for (vector, cause) in
        [("[1]", "has 1 dimensions"), ("[0,0]", "is zero"), ("[1,1e20]", "between")]
    {
        let refused = cli.run(&["put", NS, "new", "1", "--vector", vector]);
        refused.fails(2, cause);
        refused.fails(2, r#"item "new""#);
        cli.run(&["search", NS, "--vector", vector]).fails(2, cause);
    }
    let not_a_number =
        cluster.admin.write(Put::new(NS, "new", "1").vector(&[1.0, f32::NAN])).await.unwrap_err();
    assert_eq!(not_a_number.message(), r#"item "new": vector component 1 is NaN or infinite"#);
    cli.run(&["search", NS, "--vector", "[[1,2],[1,1e99]]"]).fails(2, "query 2");
    cli.run(&["search", NS, "--vector", "{}"]).fails(2, "list of numbers");
    cli.run(&["search", NS, "--vector", "[1,2]", "--k", "10001"]).fails(2, "limit of 10000 hits");
    cli.run(&["index", "wait", NS, "far"]).fails(3, "only near");
}
