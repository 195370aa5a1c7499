//! `import` and `export` against a real node.

use std::io::Write as _;
use std::time::Duration;

use foreshore::admin::NewNamespace;
use foreshore::{Bytes, Db, Expiry, Format, Grant, Item, Mode, Put, Query, Rule, Version, Write};
use foreshore_tests::{Cli, Output};
use serde_json::{Value, json};

use super::{cluster, contents, items, noise, scope};

const HOUR: Duration = Duration::from_hours(1);

/// Imports from standard input. The arguments are separated by spaces.
fn import(cli: &Cli, arguments: &str, file: impl AsRef<[u8]>) -> Output {
    let (ns, flags) = arguments.split_once(' ').unwrap_or((arguments, ""));
    let words = Vec::from_iter(["import", ns, "-"].into_iter().chain(flags.split_whitespace()));
    cli.run_with_input(&words, file.as_ref())
}

async fn without_versions(db: &Db, ns: &str) -> Vec<Item> {
    let items = items(db, Query::scope(scope(ns))).await.into_iter();
    items.map(|item| Item { version: Version::default(), ..item }).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn an_export_imports_to_the_same_items_in_either_mode() {
    let cluster = cluster().await;
    let (db, cli) = (&cluster.admin, cluster.core.cli());
    let large_json = format!("[\n\"{}\"]", "x".repeat(1 << 20));
    let json = ["null", " {\r\n\"a\": 1.10 }\n", "18446744073709551617", &large_json];
    for (source, format, values) in [
        ("serial", Format::Json, json.map(|json| Bytes::from(json.to_owned()))),
        (
            "bytes",
            Format::Bytes,
            ["".into(), "\"text\"\n".into(), noise(99, 1), noise((1 << 20) + 1, 2)],
        ),
    ] {
        let [a, b, c, d] = values.map(|value| Put::new(source, "é/\0\"", value));
        let puts =
            [a, b.key(vec![0xff, 0]).ttl(HOUR), c.key("k").vector(&[0.1, -2e-30]), d.key("\n")];
        db.write(Write::from_iter(puts)).await.unwrap();
        let exported = cli.ok(&["export", source]);

        for mode in [Mode::Serial, Mode::Timestamp] {
            let copy = format!("{source}-{mode}");
            let ns =
                NewNamespace::new(&copy).mode(mode).format(format).rule(Rule::Ttl(Some(2 * HOUR)));
            db.create_namespace(ns).await.unwrap();
            import(&cli, &copy, &exported).ok();
            assert!(
                without_versions(db, &copy).await == without_versions(db, source).await,
                "{copy}"
            );
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_export_restores_a_serial_record_that_was_just_deleted() {
    let cluster = cluster().await;
    let cli = cluster.core.cli();
    cluster.admin.write(Put::new("serial", "a", "1").expiry(Expiry::Never)).await.unwrap();
    let exported = cli.ok(&["export", "serial"]);
    cli.run(&["delete", "serial", "a", "--from", ""]).fails(2, "from is empty");
    cli.ok(&["delete", "serial", "a", "--all"]);
    import(&cli, "serial", exported).ok();
    cli.ok(&["compact", "serial"]);
    assert_eq!(contents(&cluster.admin, "serial").await, "a:=1");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_spreadsheets_file_gives_the_same_items_as_a_clean_one() {
    let cluster = cluster().await;
    let cli = cluster.core.cli();
    let clean =
        "sku,shop,price,seen\n007,Café,1234.5,2026-03-14\n9007199254740993,NA,2,2026-03-04\n";
    let saved = "\u{feff}sep=;\r\nPrice list;;;\r\n;;;\r\nSKU ;Shop;Price;Seen\r\n\
                 007;Café;1.234,5;14.03.2026\r\n\r\n9007199254740993;NA;2;04.03.2026\r\n";
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packed.write_all(&Vec::from_iter(saved.encode_utf16().flat_map(u16::to_le_bytes))).unwrap();

    for (ns, file) in [("clean", clean.into()), ("saved", packed.finish().unwrap())] {
        cluster.namespace(ns, Mode::Timestamp).await;
        import(&cli, &format!("{ns} --id sku --number price --timestamp seen"), file).ok();
        let summary = |item: &Value| {
            json!([item["id"], item["value"]["shop"], item["value"]["price"], item["timestamp"]])
        };
        assert_eq!(
            Vec::from_iter(cli.json(&["export", ns]).iter().map(summary)),
            [
                json!(["007", "Café", 1234.5, 1_773_446_400_000_000i64]),
                json!(["9007199254740993", "NA", 2, 1_772_582_400_000_000i64]),
            ]
        );
    }
    import(&cli, "stamped --id id --timestamp at", "id,at\na,03/04/2026\n")
        .fails(2, "--date-order");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_feed_out_of_order_is_counted_and_safe_to_import_again() {
    let cluster = cluster().await;
    let cli = cluster.core.cli();
    let feed = "id,at,gone\na,20,no\na,10,no\nb,10,no\nb,30,yes\nb,20,no\n";
    let flags = "stamped --id id --timestamp at --delete-when gone=true --json";
    let counts = |output: Output| {
        let tally: Value = output.ok().parse().unwrap();
        ["rows", "applied", "superseded", "rejected", "repeated"]
            .map(|name| tally[name].as_u64().unwrap())
    };

    assert_eq!(counts(import(&cli, flags, feed)), [5, 3, 2, 0, 3]);
    let first = cli.json(&["export", "stamped"]);
    assert!(first.len() == 1 && first[0]["timestamp"] == 20, "{first:?}");
    assert_eq!(counts(import(&cli, flags, feed)), [5, 2, 3, 0, 3]);
    assert_eq!(cli.json(&["export", "stamped"]), first);
    assert!(
        cli.json(&["log", "--scope", "stamped"]).iter().all(|it| it["priority"] == "background")
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_file_that_would_lose_or_garble_a_row_writes_nothing_until_a_flag_settles_it() {
    let cluster = cluster().await;
    let cli = cluster.core.cli();
    for (ns, file, line, flag, stored) in [
        (
            "headers",
            &b"sku,a\nx,1\nsku,a,b\ny,2,3\n"[..],
            3,
            "--skip-lines 2",
            r#"y:={"sku":"y","a":2,"b":3}"#,
        ),
        (
            "quotes",
            b"sku\tt\nx\t\"tall\ny\t9\"\n",
            2,
            "--no-quotes",
            r#"x:={"sku":"x","t":"\"tall"} y:={"sku":"y","t":"9\""}"#,
        ),
        ("repeats", b"sku,n\nx,1\nx,2\n", 3, "--allow-repeats", r#"x:={"sku":"x","n":2}"#),
        (
            "encoded",
            b"sku\nx\n\xa3\xf3d\x9f\n",
            3,
            "--encoding windows-1250",
            r#"x:={"sku":"x"} Łódź:={"sku":"Łódź"}"#,
        ),
    ] {
        cluster.namespace(ns, Mode::Serial).await;
        let refused = import(&cli, &format!("{ns} --id sku"), file);
        refused.fails(2, &format!("line {line}: "));
        flag.split(' ').for_each(|word| refused.fails(2, word));
        assert_eq!(contents(&cluster.admin, ns).await, "");
        import(&cli, &format!("{ns} --id sku {flag}"), file).ok();
        assert_eq!(contents(&cluster.admin, ns).await, stored);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn columns_of_numbers_compare_as_numbers_and_keep_their_types_through_csv() {
    let cluster = cluster().await;
    let cli = cluster.core.cli();
    let file = "sku,Price,zip\n1,9,75001\n2,19.90,02134\n3,250,\n";
    import(&cli, "serial --id sku", file).ok();
    assert_eq!(cli.ok(&["aggregate", "serial", "count", "--where", "price < 20"]), "2");
    assert_eq!(cli.ok(&["aggregate", "serial", "max", "price"]), "250");
    assert_eq!(cli.ok(&["get", "serial", "1"]), r#"{"sku":"1","price":9,"zip":"75001"}"#);

    import(&cli, "stamped", cli.ok(&["export", "serial", "--format", "csv"])).ok();
    let db = &cluster.admin;
    assert_eq!(without_versions(db, "stamped").await, without_versions(db, "serial").await);

    import(&cli, "serial --id sku --text price", file).ok();
    assert_eq!(cli.ok(&["get", "serial", "2"]), r#"{"sku":"2","price":"19.90","zip":"02134"}"#);
    import(&cli, "serial --id sku", "sku,price\n1,5\n2,NA\n").fails(0, "line 3 has \"NA\"");
}

#[tokio::test(flavor = "multi_thread")]
async fn other_text_files_are_utf8_unless_a_mark_or_the_flag_says_otherwise() {
    let cluster = cluster().await;
    let (cli, path) = (cluster.core.cli(), cluster.path("value.json"));
    std::fs::write(&path, b"\"\xa3\xf3d\x9f\"").unwrap();
    let file = format!("@{}", path.display());

    cli.run(&["put", "serial", "a", &file]).fails(2, "value.json: line 1: ");
    cli.run(&["put", "serial", "a", &file]).fails(2, "--encoding");
    cli.ok(&["put", "serial", "a", &file, "--encoding", "windows-1250"]);
    cli.ok(&["--encoding", "windows-1250", "put", "serial", "b", "\"Łódź\""]);
    let batch = b"{\"ns\":\"serial\",\"id\":\"c\",\"value\":\"\xa3\xf3d\x9f\"}";
    cli.run_with_input(&["batch", "-"], batch).fails(2, "--encoding");
    cli.run_with_input(&["batch", "-", "--encoding", "windows-1250"], batch).ok();
    assert_eq!(contents(&cluster.admin, "serial").await, r#"a:="Łódź" b:="Łódź" c:="Łódź""#);

    cli.ok(&["put", "bytes", "a", &file]);
    let stored = cluster.admin.get("bytes", "a", "").await.unwrap().unwrap();
    assert_eq!(stored.value, std::fs::read(&path).unwrap());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bad_row_names_its_place_and_what_was_committed_or_is_set_aside() {
    let cluster = cluster().await;
    let cli = cluster.core.cli();
    let [file, rejects] =
        ["stock.csv", "bad.csv"].map(|name| cluster.path(name).display().to_string());
    std::fs::write(&file, "id,at\na,1\nb,2,3\nc,2999-01-01\nd,4\n").unwrap();
    let import = ["import", "stamped", &file, "--id", "id", "--timestamp", "at"];

    let stopped = cli.run(&import);
    stopped.fails(2, "stock.csv: line 3");
    stopped.fails(2, "Already committed: 1 row, up to line 2");
    assert_eq!(cli.json(&["export", "stamped"]).len(), 1);

    let partial = cli.run(&[&import[..], &["--rejects", &rejects]].concat());
    partial.fails(2, "2 rows rejected and set aside in");
    let count = super::text(&partial.stdout);
    assert_eq!(count, "4 rows: 2 applied, 0 superseded, 0 queued, 2 rejected; 0 repeated\n");
    cli.run(&[&import[..], &["--rejects", "/dev/null"]].concat()).fails(2, "2 rows rejected");
    assert_eq!(std::fs::read_to_string(&rejects).unwrap(), "id,at\nb,2,3\nc,2999-01-01\n");
    assert!(std::fs::read_to_string(rejects + ".reasons").unwrap().contains("max_future"));
}

#[tokio::test(flavor = "multi_thread")]
async fn vectors_from_a_pipe_go_with_their_rows_until_they_run_out() {
    let cluster = cluster().await;
    let (cli, rows) = (cluster.core.cli(), cluster.path("rows.csv"));
    std::fs::write(&rows, "id\na\nb\nc\n").unwrap();
    let fvecs = [0.5f32, -2.0].map(|only| [1u32.to_le_bytes(), only.to_le_bytes()]);

    let import =
        ["import", "serial", rows.to_str().unwrap(), "--id", "id", "--vectors", "/dev/stdin"];
    let stopped = cli.run_with_input(&import, fvecs.as_flattened().as_flattened());
    stopped.fails(2, "the file has 3 rows and /dev/stdin has 2 vectors");
    stopped.fails(2, "Already committed: 2 rows");
    let stored = cli.json(&["export", "serial"]);
    assert_eq!(json!([stored[0]["vector"], stored[1]["vector"]]), json!([[0.5], [-2.0]]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rate_spreads_the_rows_over_small_commits() {
    let cluster = cluster().await;
    let (cli, started) = (cluster.core.cli(), super::now());
    let rows = String::from_iter((0..20).map(|id| format!("{id}\n")));
    import(&cli, "serial --id id --rate 50", format!("id\n{rows}")).ok();

    let log = cli.json(&["log", "--scope", "serial"]);
    let commits = Vec::from_iter(log.iter().filter(|change| change["last"] == true));
    assert_eq!((log.len(), commits.len()), (20, 4));
    let last = super::at(commits[3]["time"].as_i64().unwrap());
    assert!(last.since(started) >= Duration::from_millis(400));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_import_on_an_edge_is_queued_with_the_core_down() {
    let mut cluster = cluster().await;
    let edge = cluster.edge("edge", Grant::everything(), &[]).await;
    edge.cli().ok(&["sync"]);
    cluster.core.kill();
    let count = import(&edge.cli(), "stamped --id id", r#"[{"id":1},{"id":2}]"#).ok();
    assert!(count.contains("2 queued"), "{count}");

    cluster.core.start();
    edge.cli().ok(&["sync"]);
    assert_eq!(contents(&cluster.admin, "stamped").await, r#"1:={"id":1} 2:={"id":2}"#);
}

#[tokio::test(flavor = "multi_thread")]
async fn stored_text_neither_runs_as_a_formula_nor_acts_on_a_terminal() {
    let cluster = cluster().await;
    let cli = cluster.core.cli();
    cli.ok(&["put", "serial", "a", r#"{"name":"=1+1","n":-2}"#]);
    let sheet = cli.ok(&["export", "serial", "--format", "csv"]);
    assert!(
        sheet.starts_with("id,key,timestamp,name,n,") && sheet.contains(",'=1+1,-2,"),
        "{sheet}"
    );

    cli.ok(&["put", "bytes", "\x1b[2J", "\x07"]);
    for table in [cli.ok(&["scan", "bytes"]), cli.ok(&["log", "--scope", "bytes"])] {
        assert!(table.contains(r"\u{1b}[2J") && !table.contains(['\x1b', '\x07']), "{table:?}");
    }
}
