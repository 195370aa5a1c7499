//! What the command says of a mistyped field, paths through lists, and indexes of format 1.

use foreshore::{Metric, Put, VectorIndex, Write};
use foreshore_tests::{Cli, Process, grant};

use super::*;

const SALE: &str = r#"{"total":7,"lines":[{"sku":"tea","qty":2},{"sku":"cake","qty":1}]}"#;

fn count(cli: &Cli, scope: &str, filter: &str) -> usize {
    cli.json(&["scan", scope, "--where", filter]).len()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_field_that_no_item_has_is_an_error_that_names_the_nearest() {
    let cluster = cluster().await;
    let (db, cli) = (&cluster.admin, cluster.core.cli());
    db.write(Put::new("serial", "s1", SALE).vector(&[1.0])).await.unwrap();
    db.create_vector_index("serial", VectorIndex::new("near", 1, Metric::L2)).await.unwrap();
    cli.ok(&["events", "append", "stamped", "till", SALE]);

    for command in [
        &["scan", "serial"][..],
        &["scan", "serial", "--explain"],
        &["aggregate", "serial", "count"],
        &["search", "serial", "--vector=[1]"],
        &["events", "read", "stamped", "till"],
        &["export", "serial"],
    ] {
        for (filter, meant) in [
            ("Total < 20", "`Total`; the nearest is `total`"),
            ("totl != 7", "`totl`; the nearest is `total`"),
            ("Total != null", "`Total`; the nearest is `total`"),
            ("totl is not null", "`totl`; the nearest is `total`"),
            ("totl = null", "`totl`; the nearest is `total`"),
            ("lines.qyt is present", "`lines.qyt`; the nearest is `lines.qty`"),
            ("total = 7 or sku = 'tea'", "`sku`; the nearest is `lines.sku`"),
        ] {
            let output = cli.run(&[command, &["--where", filter]].concat());
            output.fails(2, meant);
            assert_eq!(output.stdout, b"");
        }
        cli.ok(&[command, &["--where", "total > 20 or lines.sku = 'jam'"]].concat());
    }
    for statistic in ["count", "distinct", "sum", "min", "max"] {
        cli.run(&["aggregate", "serial", statistic, "totl"]).fails(2, "the nearest is `total`");
    }
    cli.run(&["aggregate", "serial", "sum", "not"]).fails(2, "has the field `not`");
    cli.run(&["index", "create", "serial", "x", "--field=totl"]).fails(0, "the nearest is `total`");
    cli.run(&["scan", "serial", "--where=total = '7'"]).fails(0, "leave out the quotes");
    for filter in ["note = null", "lines.note = null", "totl = null or totl is not present"] {
        assert_eq!(count(&cli, "serial", filter), 1, "{filter}");
    }

    let export = |columns| cli.run(&["export", "serial", "--format=csv", "--columns", columns]);
    let mistyped = export("lines,totl");
    mistyped.fails(2, "`totl`; the nearest is `total`");
    assert_eq!(mistyped.stdout, b"");
    assert!(export("total").ok().starts_with("id,key,timestamp,total,value,"));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_aggregate_fails_where_its_filter_meets_the_wrong_type_with_or_without_an_index() {
    let cluster = cluster().await;
    let cli = cluster.core.cli();
    for (id, value) in [
        ("a", r#"{"price": "5", "shop": "north", "zip": "02134"}"#),
        ("b", r#"{"price": "100", "shop": "north"}"#),
        ("c", r#"{"price": 7, "shop": "south", "zip": 75001}"#),
        ("d", r#"{"price": "n/a", "shop": "south"}"#),
    ] {
        cluster.admin.write(Put::new("serial", id, value)).await.unwrap();
    }
    let run = |what: &[&str], filter: &str| {
        cli.run(&[&["aggregate", "serial"], what, &["--where", filter]].concat())
    };
    let check = || {
        for filter in ["price < 20", "price != 5", "price in (5, 7)", "price != null and price > 1"]
        {
            run(&["count"], filter).fails(2, r#"id "a" has the text "5""#);
        }
        run(&["sum", "price"], "price < 20").fails(2, "add `and price is number`");
        run(&["count"], "zip = '75001'").fails(2, r#"id "c" has the number 75001"#);
        assert_eq!(run(&["sum", "price"], "price < 20 and price is number").ok(), "7");
        assert_eq!(run(&["sum", "price"], "price < 20 and shop = 'south'").ok(), "7");
        assert_eq!(run(&["count"], "price < 20 or shop = 'north'").ok(), "3");
        assert_eq!(run(&["count"], "zip in (75001, '75001')").ok(), "1");
    };
    check();
    for field in ["price", "zip"] {
        cli.ok(&["index", "create", "serial", field, "--field", field]);
    }
    cli.ok(&["index", "wait", "serial"]);
    check();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_right_field_is_never_taken_for_a_slip() {
    let cluster = cluster().await;
    let (db, cli) = (&cluster.admin, cluster.core.cli());
    assert_eq!(count(&cli, "serial", "anything = 1"), 0);
    assert_eq!(cli.ok(&["aggregate", "serial", "sum", "anything"]), "0");

    // Many pages, of which only the last has the other fields.
    let filler = format!(r#"{{"n": 1, "pad": "{}"}}"#, "x".repeat(1_000));
    let early = (0..6_000).map(|n| Put::new("serial", format!("a{n}"), filler.clone()));
    let last = r#"{"late": 0, "void": null, "lines": [{}, {"size": {}}]}"#;
    db.write(Write::from_iter(early).and(Put::new("serial", "z", last))).await.unwrap();
    cli.ok(&["index", "create", "serial", "by-n", "--field=n"]);
    cli.ok(&["index", "wait", "serial"]);
    for (filter, found) in [
        ("late = 0", 1),
        ("late = 1", 0),
        ("n = 2", 0),
        ("n = 2 and late = 0", 0),
        ("void = 1 or lines.size = 1", 0),
        ("late = 0 and gone = null", 1),
        ("gone != null or absent is present or other in (null, 1) and other = 1", 0),
    ] {
        assert_eq!(count(&cli, "serial", filter), found, "{filter}");
    }
    assert_eq!(cli.json(&["scan", "serial", "--where=late != 0", "--limit=1"]).len(), 1);
    assert_eq!(cli.ok(&["aggregate", "serial", "sum", "late", "--where=n = 1"]), "0");
    assert_eq!(count(&cli, "serial/none", "anything = 1"), 0);
    cli.run(&["scan", "serial", "--where=n = 1 and ltae = 0"]).fails(2, "the nearest is `late`");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_nearest_field_comes_from_within_the_grant() {
    let cluster = cluster().await;
    let db = &cluster.admin;
    for (id, value) in [("ours/a", r#"{"sales": 1}"#), ("theirs/a", r#"{"salary": 1}"#)] {
        db.write(Put::new("serial", id, value).vector(&[1.0])).await.unwrap();
    }
    db.create_vector_index("serial", VectorIndex::new("near", 1, Metric::L2)).await.unwrap();
    cluster.client("clerk", grant("serial/ours/", ""), None).await;
    let cli = Cli::new(cluster.path("clerk"));
    for command in [&["scan", "serial/ours/"][..], &["search", "serial", "--vector=[1]"]] {
        for filter in ["salary = 1", "salry = 1"] {
            cli.run(&[command, &["--where", filter]].concat()).fails(2, "the nearest is `sales`");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_path_through_a_list_works_in_scans_aggregates_and_searches_with_or_without_an_index() {
    let cluster = cluster().await;
    let (db, cli) = (&cluster.admin, cluster.core.cli());
    let other = r#"{"lines":[{"sku":"jam","qty":0.25}]}"#;
    for (id, value, place) in [("s1", SALE, 9.0), ("s2", other, 1.0)] {
        db.write(Put::new("serial", id, value).vector(&[place])).await.unwrap();
    }
    db.create_vector_index("serial", VectorIndex::new("near", 1, Metric::L2)).await.unwrap();
    let tea = "--where=lines.sku = 'tea'";
    let check = |plan: &str| {
        assert_eq!(cli.ok(&["scan", "serial", tea, "--explain"]), plan);
        assert_eq!(cli.json(&["scan", "serial", tea])[0]["id"], "s1");
        assert_eq!(cli.json(&["scan", "serial", "--where=lines.sku != 'tea'"])[0]["id"], "s2");
        assert_eq!(cli.json(&["search", "serial", "--vector=[1]", "--k=1", tea])[0]["id"], "s1");
        assert_eq!(cli.ok(&["aggregate", "serial", "sum", "lines.qty"]), "3.25");
        assert_eq!(cli.ok(&["aggregate", "serial", "count", tea]), "1");
    };
    check("scans, and uses no index");
    cli.ok(&["index", "create", "serial", "by-sku", "--field=lines.sku"]);
    cli.ok(&["index", "wait", "serial"]);
    check("uses index by-sku");

    cli.ok(&["put", "serial", "s3", r#"{"lines":[{"qty":1},{"qty":"two"}]}"#]);
    let sum = ["aggregate", "serial", "sum", "lines.qty"];
    cli.run(&sum).fails(2, r#"id "s3" has the text "two""#);
    cli.run(&sum).fails(2, "add the filter `lines.qty is not text`");
    assert_eq!(cli.ok(&[&sum[..], &["--where=lines.qty is not text"]].concat()), "3.25");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_whole_scan_shows_one_position() {
    use std::io::{BufRead, BufReader};

    let cluster = cluster().await;
    let (db, filler) = (&cluster.admin, format!("{:?}", "x".repeat(1_000)));
    let fillers = (0..3_000).map(|n| Put::new("serial", format!("m{n}"), filler.clone()));
    let accounts = |a: &'static str, z: &'static str| {
        Write::from(Put::new("serial", "a", a)).and(Put::new("serial", "z", z))
    };
    db.write(Write::from_iter(fillers)).await.unwrap();
    db.write(accounts("5", "0")).await.unwrap();
    let mut scan = cluster.core.cli().command(&["--json", "scan", "serial"]);
    let mut scan = scan.stdout(std::process::Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(scan.stdout.take().unwrap()).lines().map(|line| line.unwrap());
    let first = lines.next().unwrap();
    db.write(accounts("0", "5")).await.unwrap();
    let value =
        |line: String| serde_json::from_str::<serde_json::Value>(&line).unwrap()["value"].as_u64();
    assert_eq!([first, lines.last().unwrap()].map(value), [Some(5), Some(0)]);
    assert!(scan.wait().unwrap().success());
}

/// The archive has the folders of a core and an edge of format 1. Their namespace `sales` has `SALE`,
/// and an index `by-sku` on `lines.sku` that is marked as built and has no entry for it.
#[test]
fn an_index_of_format_1_hides_no_item_and_is_rebuilt_unasked() {
    let dir = tempfile::tempdir().unwrap();
    let archive =
        concat!(env!("CARGO_MANIFEST_DIR"), "/tests/system/data/list-index-format-1.tar.gz");
    let unpacked =
        std::process::Command::new("tar").args(["-xzf", archive]).current_dir(&dir).status();
    assert!(unpacked.unwrap().success());
    let plan = |node: &Process| {
        assert_eq!(count(&node.cli(), "sales", "lines.sku = 'tea'"), 1);
        node.cli().ok(&["scan", "sales", "--where=lines.sku = 'tea'", "--explain"])
    };

    let core = Process::core(dir.path().join("core"), &[]);
    plan(&core);
    core.pause();
    let edge = Process::edge(dir.path().join("edge"), &["--upstream", &core.address.to_string()]);
    assert_eq!(plan(&edge), "scans, and uses no index");
    core.resume();
    for node in [&core, &edge] {
        node.cli().ok(&["index", "wait", "sales"]);
        assert_eq!(plan(node), "uses index by-sku");
    }
}
