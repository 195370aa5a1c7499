//! Bringing back what a restore lost, without overwriting what has been written since.

use foreshore::{Call, Delete, DeleteRange, Patch};
use foreshore_tests::Cli;
use serde_json::json;

use super::*;

const NAMESPACES: [&str; 2] = ["stock", "notes"];

/// Runs `lost` while the edge follows, and then `since` on a core that has lost all of that.
async fn fork(
    cluster: &mut Cluster,
    lost: impl AsyncFnOnce(&Db),
    since: impl AsyncFnOnce(&Db),
) -> String {
    fork_with(cluster, &[], lost, since).await
}

/// As [`fork`], with flags for the edge.
async fn fork_with(
    cluster: &mut Cluster,
    flags: &[&str],
    lost: impl AsyncFnOnce(&Db),
    since: impl AsyncFnOnce(&Db),
) -> String {
    let (mut edge, db) = synced_edge(cluster, "edge", Grant::everything(), flags).await;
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

/// A stopped edge that has queued 1 to be added to the 10 of `tea`, in both namespaces. The folder
/// `clone` is a copy of it, which never hears that the core has applied them.
async fn till_with_an_addition(cluster: &mut Cluster) -> Process {
    for ns in NAMESPACES {
        put(&cluster.admin, ns, "tea", 10).await;
    }
    let (mut till, db) = synced_edge(cluster, "till", Grant::everything(), &[]).await;
    go_offline(cluster, &db).await;
    for ns in NAMESPACES {
        till.cli().ok(&["patch", ns, "tea", "--add", "$=1", "--queue"]);
    }
    till.stop();
    copy_folder(&till.dir, &cluster.path("clone"));
    cluster.core.start();
    till
}

fn deliver(till: &mut Process) {
    till.start();
    till.cli().ok(&["sync"]);
    till.stop();
}

/// Runs `lost apply`, and returns how many items were applied, unchanged and in conflict.
fn apply_counts(cluster: &Cluster, args: &[&str]) -> [u64; 3] {
    let output = cluster.core.cli().run(&[&["--json", "lost", "apply"], args].concat());
    let lines = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
    let counts: serde_json::Value = lines.last().unwrap().unwrap();
    ["applied", "unchanged", "conflicts"].map(|name| counts[name].as_u64().unwrap())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_patch_that_a_recovered_value_includes_is_not_applied_again_from_an_outbox() {
    let mut cluster = cluster(&[]).await;
    let mut till = till_with_an_addition(&mut cluster).await;
    let lost = async |_: &Db| deliver(&mut till);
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
async fn a_queued_call_never_runs_again_on_top_of_its_own_recovered_result() {
    let mut cluster = cluster(&[]).await;
    deploy_counter(&cluster.admin).await;
    let add = |ns: &str, id: &str| {
        Call::new("counter", "add", json!({"ns": ns, "id": id, "by": 1}).to_string())
    };
    for ns in NAMESPACES {
        put(&cluster.admin, ns, "tea", 10).await;
    }
    let (mut till, db) = synced_edge(&cluster, "till", Grant::everything(), &[]).await;
    go_offline(&mut cluster, &db).await;
    for ns in NAMESPACES {
        db.call(add(ns, "tea").queued()).await.unwrap();
    }
    till.stop();
    copy_folder(&till.dir, &cluster.path("clone"));
    cluster.core.start();
    let lost = async |db: &Db| {
        deliver(&mut till);
        for ns in NAMESPACES {
            db.call(add(ns, "direct")).await.unwrap();
        }
    };
    let folder = fork(&mut cluster, lost, async |_: &Db| {}).await;
    assert_eq!(apply_counts(&cluster, &[&folder]), [2, 0, 2]);
    assert_eq!(apply_counts(&cluster, &[&folder, "--synced", "--dry-run"]), [2, 2, 0]);

    Process::edge(cluster.path("clone"), &[]).cli().ok(&["sync"]);
    assert_eq!(apply_counts(&cluster, &[&folder, "--synced"]), [0, 4, 0]);
    for ns in NAMESPACES {
        assert_eq!(contents(&cluster.admin, ns).await, "direct=1 tea=11");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn patches_that_cancel_out_are_not_applied_again_either() {
    let mut cluster = cluster(&[]).await;
    let mut till = till_with_an_addition(&mut cluster).await;
    let lost = async |db: &Db| {
        deliver(&mut till);
        for ns in NAMESPACES {
            db.write(Patch::new(ns, "tea").add("$", -1)).await.unwrap();
        }
    };
    let folder = fork(&mut cluster, lost, async |_: &Db| {}).await;
    assert_eq!(apply_counts(&cluster, &[&folder]), [2, 0, 0]);

    Process::edge(cluster.path("clone"), &[]).cli().ok(&["sync"]);
    for ns in NAMESPACES {
        assert_eq!(contents(&cluster.admin, ns).await, "tea=10");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_total_whose_patches_the_edge_cannot_list_is_a_conflict_until_every_edge_has_synced() {
    let mut cluster = cluster(&[]).await;
    let (mut till, edge) = (till_with_an_addition(&mut cluster).await, cluster.path("edge"));
    let lost = async |db: &Db| {
        // The edge gets these writes by a copy, so its log starts after them.
        let edge = Cli::new(&edge);
        edge.ok(&["follow", "stock/other"]);
        edge.ok(&["sync"]);
        deliver(&mut till);
        for ns in NAMESPACES {
            put(db, ns, "jam", 7).await;
            put(db, ns, "open", true).await;
        }
        edge.ok(&["follow", "stock", "notes"]);
    };
    let folder = fork(&mut cluster, lost, async |_: &Db| {}).await;
    assert_eq!(apply_counts(&cluster, &[&folder]), [0, 0, 6]);

    Process::edge(cluster.path("clone"), &[]).cli().ok(&["sync"]);
    assert_eq!(apply_counts(&cluster, &[&folder, "--synced"]), [4, 2, 0]);
    for ns in NAMESPACES {
        assert_eq!(contents(&cluster.admin, ns).await, "jam=7 open=true tea=11");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_total_that_was_held_under_a_filter_or_had_a_named_patch_is_a_conflict() {
    let mut cluster = cluster(&[]).await;
    let lost = async |db: &Db| {
        let add = |ns: &str, id: &str| Write::from(Patch::new(ns, id).add("n", 1));
        db.write(add("notes", "filtered")).await.unwrap();
        db.write(add("stock", "named").request_id("once")).await.unwrap();
        db.write(add("stock", "plain")).await.unwrap();
    };
    let flags = ["--follow", "stock", "--follow-where", "notes", "n > 0"];
    let folder = fork_with(&mut cluster, &flags, lost, async |_: &Db| {}).await;
    assert_eq!(apply_counts(&cluster, &[&folder]), [1, 0, 2]);
    assert_eq!(ids(&cluster.admin, "stock").await, ["plain"]);
    assert_eq!(apply_counts(&cluster, &[&folder, "--synced"]), [2, 1, 0]);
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
    cli.ok(&["put", "notes", "tea", "5", "--timestamp", "2025-12-31T00:00:00Z"]);
    cli.run(&apply[..3]).fails(4, "--force");
    assert_eq!(contents(&cluster.admin, "notes").await, "tea=5");
    cli.run(&[&apply[..3], &["--synced"]].concat()).fails(4, "--force");
    assert_eq!([cli.ok(&["get", "stock", "tea"]), cli.ok(&["get", "notes", "tea"])], ["9", "7"]);
    cli.ok(&apply);
    assert_eq!(cli.ok(&["get", "stock", "tea"]), "7");
}
