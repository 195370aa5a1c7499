//! Patches that edges queue.

use foreshore::{Delete, ErrorKind, Patch, Query};
use futures::TryStreamExt;
use serde_json::{Value, json};

use super::*;

/// A serial namespace and a timestamp one.
const BOTH: [&str; 2] = ["stock", "notes"];

async fn tea(db: &Db, ns: &str) -> Value {
    db.get(ns, "tea", "").await.unwrap().unwrap().json().unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn offline_edits_to_different_fields_survive_and_additions_count_once_from_each_clone() {
    let mut cluster = cluster(&[]).await;
    for ns in BOTH {
        put(&cluster.admin, ns, "tea", json!({"n": 10})).await;
        cluster.core.cli().ok(&["index", "create", ns, "by-n", "--field", "n"]);
    }
    let (mut original, db) = synced_edge(&cluster, "edge", Grant::everything(), &[]).await;
    go_offline(&mut cluster, &db).await;
    let unqueued =
        db.with_timeout(SHORT_TIMEOUT).write(Patch::new("stock", "tea").add("n", 1)).await;
    assert_eq!(unqueued.unwrap_err().kind(), ErrorKind::Unavailable);
    original.cli().ok(&["patch", "stock", "tea", "--add", "n=1", "--queue"]);
    original.cli().ok(&["patch", "notes", "tea", "--add", "n=1"]);
    original.stop();
    copy_folder(&original.dir, &cluster.path("clone"));
    original.start();
    let clone = Process::edge(cluster.path("clone"), &[]);

    for (edge, name) in [(&original, "original"), (&clone, "clone")] {
        let db = edge.db().await;
        for ns in BOTH {
            let patch = Patch::new(ns, "tea").merge(json!({name: true}).to_string());
            db.write(patch.add("n", 100).queued()).await.unwrap();
            assert_eq!(tea(&db, ns).await, json!({"n": 111, name: true}));
            for (filter, count) in [("n = 111", 1), ("n = 10", 0)] {
                let query = Query::scope(ns.parse().unwrap()).filter(filter.parse().unwrap());
                let found = db.page(query).await.unwrap().items;
                assert!(found.len() == count && found.iter().all(|item| item.pending), "{found:?}");
            }
            assert_eq!(edge.cli().ok(&["aggregate", ns, "sum", "n"]), "111");
        }
    }
    cluster.core.start();
    for edge in [&original, &clone, &original] {
        edge.cli().ok(&["sync"]);
    }
    for db in [cluster.admin.clone(), original.db().await, clone.db().await] {
        for ns in BOTH {
            assert_eq!(tea(&db, ns).await, json!({"n": 211, "original": true, "clone": true}));
        }
    }
    original.cli().ok(&["verify"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_direct_patch_that_is_queued_again_under_its_request_id_counts_once() {
    let mut cluster = cluster(&[]).await;
    put(&cluster.admin, "stock", "tea", json!({"n": 10})).await;
    let (_edge, db) = synced_edge(&cluster, "edge", Grant::everything(), &[]).await;
    let version = db.get("stock", "tea", "").await.unwrap().unwrap().version;
    let sell = async |queue: bool| {
        let add = |field: &str| Patch { queue, ..Patch::new("stock", "tea").add(field, 1) };
        db.write(Write::from(add("n").if_version(version)).request_id("one")).await.unwrap();
        // The edge rejects the second patch itself, and so queues another write than the core saw.
        let batch = Write::from_iter([add("n"), add("n.m")]).independent();
        db.write(batch.request_id("two")).await.unwrap();
    };
    sell(false).await;
    db.sync().await.unwrap();
    go_offline(&mut cluster, &db).await;
    sell(true).await;
    assert_eq!(tea(&db, "stock").await, json!({"n": 12}));
    cluster.core.start();
    db.sync().await.unwrap();
    assert_eq!(tea(&db, "stock").await, json!({"n": 12}));
    assert_eq!(db.rejected().try_collect::<Vec<_>>().await.unwrap().len(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_queued_patch_of_an_item_since_deleted_is_rejected_and_can_be_retried() {
    let cluster = cluster(&[]).await;
    for ns in BOTH {
        put(&cluster.admin, ns, "tea", json!({"n": 10})).await;
    }
    let (_edge, db, proxy) = distant_edge(&cluster, "edge", Conditions::default()).await;
    db.sync().await.unwrap();
    proxy.partition(true);
    for ns in BOTH {
        cluster.admin.write(Delete::new(ns, "tea")).await.unwrap();
        db.write(Patch::new(ns, "tea").add("n", 1).queued()).await.unwrap();
    }
    // A put that was queued after a patch still comes after it.
    db.write(Patch::new("notes", "cake").add("n", 1)).await.unwrap();
    put(&db, "notes", "cake", 7).await;

    proxy.partition(false);
    db.sync().await.unwrap();
    assert_eq!(value(&cluster.admin, "notes", "cake").await.unwrap(), "7");
    let rejected: Vec<_> = db.rejected().try_collect().await.unwrap();
    let causes = Vec::from_iter(rejected.into_iter().map(|it| it.cause.unwrap().kind()));
    assert_eq!(causes, [ErrorKind::ConditionFailed; 2]);
    for ns in BOTH {
        assert_eq!(value(&db, ns, "tea").await, None);
        put(&cluster.admin, ns, "tea", json!({"n": 20})).await;
    }
    db.retry_rejected(None).await.unwrap();
    db.sync().await.unwrap();
    for ns in BOTH {
        assert_eq!(tea(&db, ns).await, json!({"n": 21}));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_edge_queues_a_patch_of_a_record_that_it_does_not_hold_and_shows_no_part_of_it() {
    let mut cluster = cluster(&[]).await;
    put(&cluster.admin, "stock", "tea", json!({"n": 10})).await;
    let follow = ["--follow", "stock/cake"];
    let (_edge, db) = synced_edge(&cluster, "edge", Grant::everything(), &follow).await;
    go_offline(&mut cluster, &db).await;
    db.write(Patch::new("stock", "tea").add("n", 1).queued()).await.unwrap();
    let offline = try_value(&db.with_timeout(SHORT_TIMEOUT), "stock", "tea").await;
    assert_eq!(offline.unwrap_err().kind(), ErrorKind::Unavailable);
    cluster.core.start();
    db.sync().await.unwrap();
    assert_eq!(tea(&db, "stock").await, json!({"n": 11}));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_copy_that_includes_a_queued_patch_is_not_shown_until_the_core_has_said_so() {
    let mut cluster = cluster(&[]).await;
    put(&cluster.admin, "stock", "tea", json!({"n": 10})).await;
    let (relay, relay_db) = synced_edge(&cluster, "relay", Grant::everything(), &[]).await;
    let upstream = relay.address.to_string();
    let following = |scope: &'static str| ["--upstream", upstream.as_str(), "--follow", scope];
    let (mut original, _) =
        synced_edge(&cluster, "edge", Grant::everything(), &following("notes")).await;
    go_offline(&mut cluster, &relay_db).await;
    original.cli().ok(&["patch", "stock", "tea", "--add", "n=1", "--queue"]);
    original.stop();
    copy_folder(&original.dir, &cluster.path("clone"));

    // The core applies the patch, and the clone does not hear of it.
    cluster.core.start();
    original.start();
    original.cli().ok(&["sync"]);
    original.stop();
    relay_db.sync().await.unwrap();
    go_offline(&mut cluster, &relay_db).await;

    let clone = Process::edge(cluster.path("clone"), &following("stock"));
    let db = clone.db().await;
    let waits = |it: &Status| it.problem.as_ref().is_some_and(|it| it.contains("the copy waits"));
    status_when(&db, "the copy waits for the core", waits).await;
    let offline = try_value(&db.with_timeout(SHORT_TIMEOUT), "stock", "tea").await;
    assert_eq!(offline.unwrap_err().kind(), ErrorKind::Unavailable);
    cluster.core.start();
    db.sync().await.unwrap();
    assert_eq!(tea(&db, "stock").await, json!({"n": 11}));
}
