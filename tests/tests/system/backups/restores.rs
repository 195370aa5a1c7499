//! What a restore brings back.

use foreshore_tests::{grant, plugin};

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_restore_equals_the_source_and_a_second_backup_adds_little() {
    let site = Site::start(&[]).await;
    fill(site.db(), "stock", "item", 6000, 1000).await;
    site.cli.ok(&["put", "notes", "a", "1", "--key", "k", "--ttl", "30d", "--vector", "[1,2]"]);
    site.cli.ok(&["index", "create", "notes", "near", "--dim", "2", "--metric", "l2"]);
    let counter = plugin("counter");
    site.cli.ok(&[
        "plugin",
        "deploy",
        "counter",
        counter.to_str().unwrap(),
        "--read",
        "stock",
        "--write",
        "stock",
    ]);
    let first = site.back_up();
    site.cli.ok(&["delete", "stock", "item00001"]);
    site.put("later", 1).await;
    let second = site.back_up();
    let added = |backup: &Value| backup["bytes_added"].as_u64().unwrap();
    assert!(added(&second) < added(&first) / 20, "{first} {second}");
    assert_eq!(site.list().len(), 2);
    site.backup("verify", &[]).ok();

    let (restored, _, report) = site.restore("restored", &[]).await;
    assert_eq!(report["position"], second["position"]);
    assert_eq!(digest(&restored), digest(&site.cluster.core));
    let cli = restored.cli();
    assert_eq!(cli.ok(&["call", "counter", "add", r#"{"ns":"stock","id":"later","by":1}"#]), "2");
    cli.ok(&["index", "wait", "notes", "near"]);
    assert_eq!(cli.json(&["search", "notes", "--vector", "[1,1]"])[0]["id"], "a");

    // The same again from the first backup, with the log for the rest.
    let (replayed, _, report) =
        site.restore("replayed", &["--from", first["name"].as_str().unwrap()]).await;
    assert_eq!(report["from"], first["name"]);
    assert_eq!(digest(&replayed), digest(&site.cluster.core));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backup_under_load_is_one_moment_of_the_history() {
    let site = Site::start(&[]).await;
    let db = site.db().clone();
    let writing = tokio::spawn(async move {
        for round in 0.. {
            let puts = ["a", "m", "z"].map(|id| Put::new("stock", id, round.to_string()));
            db.write(foreshore::Write::from_iter(puts)).await.unwrap();
        }
    });
    fill(site.db(), "notes", "item", 2000, 1000).await;
    let before: u32 = value(site.db(), "stock", "a").await.unwrap().parse().unwrap();
    site.back_up();
    writing.abort();

    let stock = site.stock_after_restore(&[]).await;
    let round: u32 = stock[0][2..].parse().unwrap();
    assert!(round >= before);
    assert_eq!(stock, ["a", "m", "z"].map(|id| format!("{id}={round}")));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restore_stops_at_any_time_or_position() {
    let mut site = Site::start(&[]).await;
    let mut positions = Vec::new();
    for count in 0..6 {
        positions.push(site.put("a", count).await);
        match count {
            1 | 5 => drop(site.back_up()),
            2 => {
                site.cluster.core.kill();
                site.cluster.core.start();
            }
            _ => {}
        }
    }
    let commits = site.cli.json(&["log", "--scope", "stock"]);
    let time =
        |count: usize, offset: i64| (commits[count]["time"].as_i64().unwrap() + offset).to_string();
    for (until, count) in [
        (positions[0].clone(), 0),
        (positions[1].clone(), 1),
        (positions[3].clone(), 3),
        (time(4, 0), 4),
        (time(3, -1), 2),
        (time(5, 1_000_000), 5),
    ] {
        assert_eq!(
            site.stock_after_restore(&["--until", &until]).await,
            [format!("a={count}")],
            "{until}"
        );
    }
    site.try_restore("none", &["--until", "2020-01-01T00:00:00Z"]).fails(3, "as early as");
    site.try_restore("none", &["--until", "0123456789abcdef-3"]).fails(3, "does not hold");
    site.try_restore("none", &["--until", "noon"]).fails(2, "a position or a time");
    assert!(!site.cluster.path("none").exists());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_time_that_the_log_does_not_cover_is_refused_with_the_nearest() {
    let site = Site::start(&["--log-retention", "64KiB"]).await;
    let first = site.put("a", 1).await;
    site.back_up();
    site.put("a", 2).await;
    let time = site.cli.json(&["log", "--scope", "stock"])[1]["time"].to_string();
    eventually("the log is trimmed", async || {
        fill(site.db(), "notes", "item", 400, 1000).await;
        site.cli.json(&["log", "--scope", "stock"]).is_empty().then_some(())
    })
    .await;
    site.back_up();
    site.backup("verify", &[]).ok();
    site.try_restore("none", &["--until", &time]).fails(3, &format!("--until {first}"));
    assert_eq!(site.stock_after_restore(&[]).await, ["a=2"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_skipped_commit_is_left_out_and_those_that_built_on_it_are_listed() {
    let site = Site::start(&[]).await;
    for id in ["a", "b", "c"] {
        site.put(id, 1).await;
    }
    site.cli.ok(&["put", "notes", "n", "1", "--key", "old"]);
    site.back_up();
    let position = |args: &[&str]| site.cli.json(args)[0]["position"].as_str().unwrap().to_owned();
    let bad = [
        site.put("a", 666).await,
        position(&["delete", "stock", "b", "--all"]),
        position(&["ns", "drop", "notes"]),
    ];
    let built_on_it =
        [site.put("a", 667).await, position(&["put", "stock", "b", "2", "--key", "k"])];
    site.put("c", 2).await;
    site.back_up();

    let skips = ["--skip", &bad[0], "--skip", &bad[1], "--skip", &bad[2]];
    let (_core, db, report) = site.restore("restored", &skips).await;
    let stock = items(&db, "stock").await.into_iter().map(|item| item.value);
    assert_eq!(Vec::from_iter(stock), ["667", "1", "2", "2"]);
    assert_eq!(ids(&db, "notes").await, ["n"]);
    let overlaps = report["overlaps"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| json!([it["position"], it["touched"]]));
    let expected =
        [json!([built_on_it[0], ["stock/a"]]), json!([built_on_it[1], ["stock/b key k"]])];
    assert_eq!(Vec::from_iter(overlaps), expected);

    site.try_restore("none", &["--skip", &bad[1], "--until", &bad[0]])
        .fails(3, "not among the commits");
}

#[tokio::test(flavor = "multi_thread")]
async fn members_trust_a_restored_core_and_edges_converge_on_it() {
    let mut site = Site::start(&[]).await;
    let (edge, at_edge) = synced_edge(&site.cluster, "edge", Grant::everything(), &[]).await;
    let client = site.cluster.client("client", grant("stock", "stock"), None).await;
    site.put("kept", 1).await;
    site.back_up();
    site.put("lost", 2).await;
    at_edge.sync().await.unwrap();
    site.db().revoke("client").await.unwrap();
    site.cluster.core.kill();
    put(&at_edge, "notes", "queued", 3).await;

    std::fs::remove_dir_all(&site.cluster.core.dir).unwrap();
    let report: Value = serde_json::from_str(&site.try_restore("core", &[]).ok()).unwrap();
    let names = report["members"].as_array().unwrap().iter().map(|member| &member["name"]);
    assert_eq!(Vec::from_iter(names), ["client", "edge"]);
    let core = Process::core(
        &site.cluster.core.dir,
        &["--listen", &site.cluster.core.address.to_string()],
    );

    edge.cli().ok(&["sync"]);
    edge.cli().ok(&["verify"]);
    // This handle has seen the lost history, and must not go back in silence.
    let error = try_value(&at_edge, "stock", "lost").await.unwrap_err();
    assert_eq!(error.kind(), foreshore::ErrorKind::HistoryLost);
    let at_edge = edge.db().await;
    assert_eq!(ids(&at_edge, "stock").await, ["kept"]);
    assert!(at_edge.status().await.unwrap().problem.unwrap().contains("the core lost writes"));
    assert_eq!(value(&core.db().await, "notes", "queued").await.unwrap(), "3");
    assert_eq!(ids(&client, "stock").await, ["kept"]);

    // The new history goes on in the same place.
    put(&client, "stock", "new", 4).await;
    site.cli.ok(&["cluster", "activate"]);
    site.back_up();
    site.backup("verify", &[]).ok();
    assert_eq!(site.stock_after_restore(&[]).await, ["kept=1", "new=4"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn mistakes_are_refused_and_change_nothing() {
    let site = Site::start(&[]).await;
    site.cluster.core.cli().run(&["backup", "create", &site.url]).fails(2, PASSPHRASE.0);
    site.backup("list", &[]).fails(3, "no folder");
    site.back_up();
    let key = std::fs::read_to_string(site.cluster.core.dir.join("ca.key")).unwrap();
    let key = key.lines().nth(1).unwrap().as_bytes();
    assert!(
        files_in(&site.url).iter().all(|file| find(&std::fs::read(file).unwrap(), key).is_none())
    );

    let file = site.cluster.path("passphrase");
    let from_file = ["--passphrase-file", file.to_str().unwrap()];
    std::fs::write(&file, "high tide").unwrap();
    site.try_restore("new", &from_file).fails(6, "passphrase");
    site.backup("verify", &from_file).fails(6, "passphrase");
    assert!(!site.cluster.path("new").exists());
    std::fs::write(&file, "\u{feff}low tide\r\n").unwrap();
    site.try_restore("new", &from_file).ok();

    let before = files_in(site.cluster.path("new"));
    site.try_restore("new", &[]).fails(2, "not empty");
    assert_eq!(files_in(site.cluster.path("new")), before);

    let (stranger, before) = (Site::start(&[]).await, files_in(&site.url));
    stranger
        .cli
        .run(&["backup", "create", &format!("file://{}", site.url)])
        .fails(2, "another cluster");
    std::fs::write(Path::new(&site.url).join("foreshore-backup.json"), r#"{"format":3}"#).unwrap();
    site.backup("create", &[]).fails(2, "later release");
    site.try_restore("later", &[]).fails(2, "later release");
    assert_eq!(files_in(&site.url), before);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_skip_undoes_what_a_policy_made_of_the_mistake_and_nothing_else_that_it_did() {
    let site = Site::start(&[]).await;
    let policy = plugin("keep-latest");
    site.cli.ok(&[
        "plugin",
        "deploy",
        "latest",
        policy.to_str().unwrap(),
        "--config",
        r#"{"count":1}"#,
    ]);
    site.cli.ok(&["ns", "alter", "stock", "--policy", "latest"]);
    let put = |id, key| site.cli.json(&["put", "stock", id, "1", "--key", key]).remove(0);
    put("a", "1");
    put("b", "1");
    let bad = put("a", "2");
    put("b", "2");
    site.cli.ok(&["compact", "stock"]);
    site.cli.ok(&["delete", "stock", "b", "--key", "2"]);
    site.back_up();

    let (_core, db, _) =
        site.restore("restored", &["--skip", bad["position"].as_str().unwrap()]).await;
    let left = items(&db, "stock").await.into_iter().map(|item| (item.id, item.key));
    assert_eq!(Vec::from_iter(left), [("a".into(), "1".into())]);
}

#[tokio::test(flavor = "multi_thread")]
async fn writes_to_a_namespace_that_a_skipped_commit_made_are_listed_as_lost() {
    let site = Site::start(&[]).await;
    site.put("old", 1).await;
    let dropped = site.db().drop_namespace("stock").await.unwrap().to_string();
    site.cli.ok(&["ns", "create", "stock"]);
    let made = site.db().sync().await.unwrap().to_string();
    site.put("new", 2).await;
    site.back_up();

    site.try_restore("restored", &["--skip", &dropped]).fails(2, "needs --skip too");
    let (_core, db, report) =
        site.restore("restored", &["--skip", &dropped, "--skip", &made]).await;
    assert_eq!(ids(&db, "stock").await, ["old"]);
    assert!(
        report["overlaps"][0]["touched"][0].as_str().unwrap().starts_with("stock/new (LOST"),
        "{report}"
    );
}
