//! An edge's log: its bounds, and damage to it.

use std::fs;
use std::time::Duration;

use foreshore::admin::NewNamespace;
use foreshore::{Bytes, Delete, Expiry, Format};

use super::*;

fn log_bytes(edge: &Process) -> u64 {
    let files = fs::read_dir(edge.dir.join("log")).unwrap();
    // A segment may be removed meanwhile.
    files.filter_map(|file| file.ok()?.metadata().ok()).map(|file| file.len()).sum()
}

fn heap_bytes(edge: &Process) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", edge.pid())).unwrap();
    let heap = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    heap.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
}

#[tokio::test(flavor = "multi_thread")]
async fn large_values_that_are_replaced_deleted_or_expired_keep_an_edge_within_its_bounds() {
    const MIB: u64 = 1 << 20;
    let cluster = cluster(&["--log-retention", "1GiB"]).await;
    cluster.admin.create_namespace(NewNamespace::new("big").format(Format::Bytes)).await.unwrap();
    let ids = Vec::from_iter((0..12_000).map(|number| format!("{number:05}")));
    let value = Bytes::from(vec![7; 16 << 10]);
    for ids in ids.chunks(100) {
        let puts = ids.iter().map(|id| Put::new("big", id, value.clone()));
        cluster.admin.write(Write::from_iter(puts)).await.unwrap();
    }
    let limits =
        ["--memory-budget", "64MiB", "--log-retention", "16MiB", "--outbox-limit", "16MiB"];
    let (mut edge, _) = synced_edge(&cluster, "edge", Grant::everything(), &limits).await;
    edge.stop();

    // The commits carry 188 MiB of previous values, and arrive as fast as the edge takes them.
    for (number, ids) in ids.chunks(100).enumerate() {
        let write = match number % 2 {
            0 => Write::from_iter(ids.iter().map(|id| Delete::new("big", id))),
            _ => Write::from_iter(ids.iter().map(|id| Put::new("big", id, "small"))),
        };
        cluster.admin.write(write).await.unwrap();
    }
    // Those of the sweeper carry 94 MiB more.
    let brief = Expiry::After(Duration::from_secs(1));
    for ids in ids[..6_000].chunks(100) {
        let puts = ids.iter().map(|id| Put::new("big", id, value.clone()).key("k").expiry(brief));
        cluster.admin.write(Write::from_iter(puts)).await.unwrap();
    }
    let last = async || cluster.admin.get("big", &ids[5_999], "k").await.unwrap();
    eventually("they expire", async || last().await.is_none().then_some(())).await;
    cluster.core.cli().ok(&["compact", "big"]);
    let head = cluster.admin.sync().await.unwrap();

    edge.start();
    let (db, mut heap, mut log) = (edge.db().await, 0, 0);
    eventually("it has caught up", async || {
        (heap, log) = (heap.max(heap_bytes(&edge)), log.max(log_bytes(&edge)));
        let status = db.status().await.unwrap();
        assert_eq!(status.copy, None, "it was sent a copy, and not the commits");
        (status.position?.seq >= head.seq).then_some(())
    })
    .await;
    assert!(heap < 96 * MIB, "the edge's heap grew to {heap} bytes");
    assert!((8 * MIB..32 * MIB).contains(&log), "the edge's log grew to {log} bytes");
    eventually("the log is trimmed", async || (log_bytes(&edge) < 24 * MIB).then_some(())).await;
    assert_eq!(db.verify(false).await.unwrap().differences, []);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_log_shrinks_once_the_outbox_has_drained() {
    let mut cluster = cluster(&[]).await;
    let limits = ["--log-retention", "256KiB", "--outbox-limit", "16MiB"];
    let (edge, db) = synced_edge(&cluster, "edge", Grant::everything(), &limits).await;
    go_offline(&mut cluster, &db).await;
    fill(&db, "notes", "", 8_000, 1_000).await;
    assert!(log_bytes(&edge) > 8_000_000);
    cluster.core.start();
    db.sync().await.unwrap();
    eventually("the log shrinks", async || (log_bytes(&edge) < 2 << 20).then_some(())).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_damaged_log_names_what_it_lost_and_delivers_the_rest_in_order_and_once() {
    let mut cluster = cluster(&[]).await;
    let (mut edge, db) = synced_edge(&cluster, "edge", Grant::everything(), &[]).await;
    put(&db, "notes", "1", r#""entry 1""#).await;
    db.sync().await.unwrap();
    go_offline(&mut cluster, &db).await;
    for entry in 2..=6 {
        put(&db, "notes", &entry.to_string(), format!(r#""entry {entry}""#)).await;
    }
    edge.kill();
    // One bit of an entry, and the end of the file from the middle of another.
    let is_segment = |file: &std::path::PathBuf| file.extension().is_some();
    let segment = files_in(edge.dir.join("log")).into_iter().rfind(is_segment).unwrap();
    let mut bytes = fs::read(&segment).unwrap();
    let [third, last] = [b"entry 3", b"entry 6"].map(|text| find(&bytes, text).unwrap());
    bytes[third] ^= 1;
    fs::write(&segment, &bytes[..last]).unwrap();

    edge.start();
    let db = edge.db().await;
    let status = db.status().await.unwrap();
    assert_eq!((status.pending, status.position), (3, None));
    let name = segment.to_str().unwrap();
    for said in [status.problem.unwrap(), edge.log()] {
        for fact in [name, "lost outbox entries: 3;", "may be lost after entry 5"] {
            assert!(said.contains(fact), "{fact}: {said}");
        }
    }

    cluster.core.start();
    db.sync().await.unwrap();
    let delivered = cluster.core.cli().json(&["log", "--scope", "notes"]);
    assert_eq!(Vec::from_iter(delivered.iter().map(|it| &it["id"])), ["1", "2", "4", "5"]);
    assert_eq!(ids(&db, "notes").await, ["1", "2", "4", "5"]);
    fs::remove_dir_all(edge.dir.join("damage")).unwrap();
    edge.kill();
    edge.start();
    let db = edge.db().await;
    db.sync().await.unwrap();
    assert_eq!(db.status().await.unwrap().problem, None);
}
