//! Bringing back what a restore lost, without overwriting what has been written since.

use foreshore::{Delete, DeleteRange};
use serde_json::json;

use super::*;

/// Runs `lost` while the edge follows, and then `since` on a core that has lost all of that.
async fn fork(
    cluster: &mut Cluster,
    lost: impl AsyncFnOnce(&Db),
    since: impl AsyncFnOnce(&Db),
) -> String {
    let (mut edge, db) = synced_edge(cluster, "edge", Grant::everything(), &[]).await;
    cluster.core.stop();
    copy_folder(&cluster.core.dir, &cluster.path("backup"));
    cluster.core.start();
    lost(&cluster.admin).await;
    db.sync().await.unwrap();
    edge.stop();
    cluster.core.stop();
    copy_folder(&cluster.path("backup"), &cluster.core.dir);
    cluster.core.start();
    cluster.admin = cluster.core.db().await;
    since(&cluster.admin).await;
    edge.start();
    edge.cli().ok(&["sync"]);
    edge.dir.join("lost").display().to_string()
}

async fn contents(db: &Db, ns: &str) -> String {
    let line = |item: foreshore::Item| format!("{}={}", item.id, item.value.escape_ascii());
    Vec::from_iter(items(db, ns).await.into_iter().map(line)).join(" ")
}

#[tokio::test(flavor = "multi_thread")]
async fn lost_writes_are_applied_unless_their_items_have_changed_since() {
    const NAMESPACES: [&str; 2] = ["stock", "notes"];
    let mut cluster = cluster(&[]).await;
    for ns in NAMESPACES {
        for id in ["both", "cleared", "deleted", "gone", "kept", "put", "revived", "untouched"] {
            put(&cluster.admin, ns, id, 10).await;
        }
    }
    let lost = async |db: &Db| {
        for ns in NAMESPACES {
            for id in ["both", "gone", "new", "put"] {
                put(db, ns, id, 7).await;
            }
            db.write(Write::from_iter(["deleted", "revived"].map(|id| Delete::new(ns, id))))
                .await
                .unwrap();
            db.write(DeleteRange::record(ns, "cleared")).await.unwrap();
        }
    };
    let since = async |db: &Db| {
        for ns in NAMESPACES {
            for id in ["both", "kept", "later", "revived"] {
                put(db, ns, id, 9).await;
            }
            db.write(Delete::new(ns, "gone")).await.unwrap();
        }
    };
    let folder = fork(&mut cluster, lost, since).await;
    let (cli, before) = (cluster.core.cli(), contents(&cluster.admin, "stock").await);
    let apply = |flags: &[&str]| {
        let output = cli.run(&[&["--json", "lost", "apply", &folder], flags].concat());
        let lines = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
        (output.code, Vec::<serde_json::Value>::from_iter(lines.map(Result::unwrap)))
    };

    let file = files_in(&folder).pop().unwrap();
    assert_ne!(cli.run(&["import", "stock", file.to_str().unwrap()]).code, Some(0));
    assert_eq!(apply(&["--dry-run"]).0, Some(4));
    assert_eq!(contents(&cluster.admin, "stock").await, before);

    for (applied, unchanged) in [(8, 0), (0, 8)] {
        let (code, mut lines) = apply(&[]);
        let counts = json!({"applied": applied, "unchanged": unchanged, "conflicts": 6});
        assert_eq!((code, lines.pop()), (Some(4), Some(counts)), "{lines:?}");
        let stock = lines.iter().filter(|line| line["ns"] == "stock");
        let listed =
            stock.map(|it| json!([it["put"]["id"], it["delete"]["id"], it["now"]["value"]]));
        let expected = json!([["both", null, 9], ["gone", null, null], [null, "revived", 9]]);
        assert_eq!(serde_json::Value::from_iter(listed), expected);
        for ns in NAMESPACES {
            let expected = "both=9 kept=9 later=9 new=7 put=7 revived=9 untouched=10";
            assert_eq!(contents(&cluster.admin, ns).await, expected);
        }
    }

    assert_eq!(apply(&["--force"]).0, Some(0));
    for ns in NAMESPACES {
        let expected = "both=7 gone=7 kept=9 later=9 new=7 put=7 untouched=10";
        assert_eq!(contents(&cluster.admin, ns).await, expected);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_patch_that_a_recovered_value_includes_is_not_applied_again_from_an_outbox() {
    const NAMESPACES: [&str; 2] = ["stock", "notes"];
    let mut cluster = cluster(&[]).await;
    for ns in NAMESPACES {
        put(&cluster.admin, ns, "tea", 10).await;
    }
    let (mut till, db) = synced_edge(&cluster, "till", Grant::everything(), &[]).await;
    go_offline(&mut cluster, &db).await;
    for ns in NAMESPACES {
        till.cli().ok(&["patch", ns, "tea", "--add", "$=1", "--queue"]);
    }
    till.stop();
    // This copy of the till never hears that the core has applied them.
    copy_folder(&till.dir, &cluster.path("clone"));
    cluster.core.start();
    let lost = async |_: &Db| {
        till.start();
        till.cli().ok(&["sync"]);
        till.stop();
    };
    let folder = fork(&mut cluster, lost, async |_: &Db| {}).await;
    cluster.core.cli().ok(&["lost", "apply", &folder]);

    let clone = Process::edge(cluster.path("clone"), &[]);
    let db = clone.db().await;
    for ns in NAMESPACES {
        clone.cli().ok(&["patch", ns, "tea", "--add", "$=100", "--queue"]);
    }
    db.sync().await.unwrap();
    for ns in NAMESPACES {
        assert_eq!(contents(&cluster.admin, ns).await, "tea=111");
        assert_eq!(contents(&db, ns).await, "tea=111");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn writes_to_a_namespace_that_is_gone_are_conflicts_and_hold_up_no_others() {
    let mut cluster = cluster(&[]).await;
    cluster.namespace("gone", Mode::Serial).await;
    let lasting = || Put::new("stock", "a", "1").ttl(Duration::from_hours(2));
    cluster.admin.write(lasting().ttl(Duration::from_hours(1))).await.unwrap();
    let lost = async |db: &Db| {
        let puts = ["gone", "notes"].map(|ns| Put::new(ns, "a", "1"));
        db.write(Write::from_iter(puts).and(lasting())).await.unwrap();
    };
    let since = async |db: &Db| {
        db.drop_namespace("gone").await.unwrap();
        db.drop_namespace("notes").await.unwrap();
        let again = foreshore::admin::NewNamespace::new("notes").mode(Mode::Timestamp);
        db.create_namespace(again).await.unwrap();
    };
    let folder = fork(&mut cluster, lost, since).await;

    let output = cluster.core.cli().run(&["lost", "apply", &folder]);
    output.fails(4, "there is no namespace");
    assert!(output.stdout.ends_with(b"applied 1; 0 in effect already; 2 in conflict\n"));
    assert_eq!(contents(&cluster.admin, "notes").await, "");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_file_of_format_1_overwrites_nothing_unasked() {
    let cluster = cluster(&[]).await;
    put(&cluster.admin, "stock", "tea", 9).await;
    let line = r#"{"id":"tea","key":"","value":7,"timestamp":1767225600000000,"version":"v"}"#;
    let folder = cluster.path("lost");
    std::fs::create_dir(&folder).unwrap();
    for ns in ["stock", "notes"] {
        std::fs::write(folder.join(format!("{ns}.jsonl")), line).unwrap();
    }

    let (cli, apply) = (cluster.core.cli(), ["lost", "apply", folder.to_str().unwrap(), "--force"]);
    cli.run(&apply[..3]).fails(4, "--force");
    assert_eq!([cli.ok(&["get", "stock", "tea"]), cli.ok(&["get", "notes", "tea"])], ["9", "7"]);
    cli.ok(&apply);
    assert_eq!(cli.ok(&["get", "stock", "tea"]), "7");
}
