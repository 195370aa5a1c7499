//! Edges whose folders have been cloned or restored, or whose clocks are wrong.

use std::time::SystemTime;

use foreshore::{Bytes, Timestamp};
use foreshore_model::codec::{Decoder, Encode};
use foreshore_storage::log::{Config, Found, Log, NativeDir};

use super::calls::add;
use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn every_write_and_call_from_each_clone_of_a_folder_arrives_once() {
    let mut cluster = cluster(&[]).await;
    deploy_counter(&cluster.admin).await;
    let (mut original, db) = synced_edge(&cluster, "edge", Grant::everything(), &[]).await;
    go_offline(&mut cluster, &db).await;
    put(&db, "notes", "before", 1).await;
    db.call(add("total", 1).queued()).await.unwrap();
    original.stop();
    copy_folder(&original.dir, &cluster.path("clone"));
    original.start();
    let clone = Process::edge(cluster.path("clone"), &[]);

    // Both give these the same entry numbers, and the calls are alike in every way.
    for (edge, id) in [(&original, "original"), (&clone, "clone")] {
        let db = edge.db().await;
        put(&db, "notes", id, 1).await;
        db.call(add("total", 10).queued()).await.unwrap();
    }
    cluster.core.start();
    for edge in [&original, &clone] {
        edge.cli().ok(&["sync"]);
    }
    assert_eq!(ids(&cluster.admin, "notes").await, ["before", "clone", "original"]);
    assert_eq!(cluster.core.cli().json(&["log", "--scope", "notes"]).len(), 3);
    assert_eq!(value(&cluster.admin, "stock", "total").await.unwrap(), "21");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_folder_restored_from_a_backup_repeats_nothing_and_loses_no_new_write() {
    let mut cluster = cluster(&[]).await;
    deploy_counter(&cluster.admin).await;
    let (mut edge, db) = synced_edge(&cluster, "edge", Grant::everything(), &[]).await;
    go_offline(&mut cluster, &db).await;
    put(&db, "notes", "a", 1).await;
    db.call(add("total", 1).queued()).await.unwrap();
    edge.stop();
    copy_folder(&edge.dir, &cluster.path("backup"));
    cluster.core.start();
    edge.start();
    edge.cli().ok(&["put", "notes", "a", "2"]);
    edge.cli().ok(&["sync"]);
    edge.stop();

    copy_folder(&cluster.path("backup"), &edge.dir);
    edge.start();
    let db = edge.db().await;
    put(&db, "notes", "b", 3).await;
    db.sync().await.unwrap();
    for db in [&db, &cluster.admin] {
        assert_eq!(value(db, "notes", "a").await.unwrap(), "2");
        assert_eq!(value(db, "notes", "b").await.unwrap(), "3");
        assert_eq!(value(db, "stock", "total").await.unwrap(), "1");
    }
}

/// An edge never starts earlier than the time at which it last wrote, so moving that forward does
/// what a wall clock years ahead would.
fn put_clock_forward(edge: &Process, to: Timestamp) {
    const CHECKPOINT: u8 = 5;
    let (dir, mut last) = (NativeDir::open(&edge.dir.join("log")).unwrap(), Bytes::new());
    let log = Log::open(dir, Config { segment_bytes: 1 << 20, salt: 1 }, |found| {
        if let Found::Record(record) = found {
            last = record.payload;
        }
        Ok(())
    });
    // The time follows the generation, the last entry and the clock's correction.
    let mut fields = Decoder::new(last.clone());
    let before: usize = (0..3).map(|_| fields.take::<u64>().unwrap().to_bytes().len()).sum();
    let mut log = log.unwrap();
    log.append(CHECKPOINT, &[&last[..before], &to.to_bytes(), &last[before + 8..]]);
    log.sync().unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_clock_years_ahead_poisons_nothing_reorders_nothing_and_infects_no_other_edge() {
    let mut cluster = cluster(&[]).await;
    deploy_counter(&cluster.admin).await;
    let (mut edge, db) = synced_edge(&cluster, "edge", Grant::everything(), &[]).await;
    let upstream = ["--upstream", &edge.address.to_string()];
    let (behind, behind_db) = synced_edge(&cluster, "behind", Grant::everything(), &upstream).await;
    go_offline(&mut cluster, &db).await;
    edge.stop();
    status_when(&behind_db, "it has lost its relay", |status| !status.connected).await;
    let (now, year) = (Timestamp::from(SystemTime::now()), Duration::from_hours(365 * 24));
    put_clock_forward(&edge, now + 3 * year);
    edge.start();
    let stamp = |node: &Process, id, value| {
        Timestamp::from_micros(
            node.cli().json(&["put", "notes", id, value])[0]["timestamp"].as_i64().unwrap(),
        )
    };
    assert!(stamp(&edge, "a", "900") > now + year && stamp(&edge, "a", "100") > now + year);
    assert_eq!(
        edge.cli().ok(&["call", "counter", "add", r#"{"ns":"notes","id":"a"}"#, "--queue"]),
        "101"
    );
    status_when(&behind_db, "it has its relay again", |status| status.connected).await;
    assert!(stamp(&behind, "b", "1") < now + year);

    cluster.core.start();
    edge.cli().ok(&["sync"]);
    let item = cluster.admin.get("notes", "a", "").await.unwrap().unwrap();
    assert!(item.value == "101" && item.timestamp < now + Duration::from_hours(1), "{item:?}");
    put(&cluster.admin, "notes", "a", 3).await;
    assert_eq!(edge.cli().ok(&["get", "notes", "a", "--read", "latest"]), "3");
    assert_eq!(edge.cli().json(&["status"])[0]["rejected"], 0);
}
