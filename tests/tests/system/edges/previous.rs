//! Previous values stay off the wire, and watchers of an edge get them all the same.

use foreshore::admin::NewNamespace;
use foreshore::{Change, Delete, DeleteRange, Event, Format, Start, Watch};
use futures::TryStreamExt;

use super::*;
use crate::data::noise;

#[tokio::test(flavor = "multi_thread")]
async fn replaced_values_are_not_sent_and_every_watcher_still_gets_them() {
    let cluster = cluster(&[]).await;
    let admin = &cluster.admin;
    let files = NewNamespace::new("files").mode(Mode::Serial).format(Format::Bytes);
    admin.create_namespace(files).await.unwrap();
    let put = |n: u64, len| Put::new("files", n.to_string(), noise(len, n));
    for n in 0..12 {
        admin.write(put(n, 1_000_000)).await.unwrap();
    }
    let (relay, relay_db, near) = distant_edge(&cluster, "relay", Conditions::default()).await;
    relay_db.sync().await.unwrap();
    let far = Proxy::start(relay.address, Conditions::default());
    let upstream = ["--upstream", &far.address().to_string()];
    let (_edge, db) = synced_edge(&cluster, "edge", Grant::everything(), &upstream).await;
    let (start, before) = (db.sync().await.unwrap(), [near.bytes_down(), far.bytes_down()]);

    // The last of these is past the limit on previous values.
    let deletes = (0..9).map(|n| Delete::new("files", n.to_string()));
    admin.write(Write::from_iter(deletes)).await.unwrap();
    admin.write(Write::from_iter([put(9, 1_000), put(9, 2_000), put(9, 10)])).await.unwrap();
    admin.write(DeleteRange::record("files", "10")).await.unwrap();
    admin.write(Write::from_iter([put(10, 10), put(11, 10)])).await.unwrap();
    db.sync().await.unwrap();
    for (line, before) in [near.bytes_down(), far.bytes_down()].into_iter().zip(before) {
        assert!(line - before < 100_000, "{} bytes were sent", line - before);
    }

    let changes = async |db: &Db| {
        let watch = Watch::new("files".parse().unwrap()).start(Start::After(start)).with_previous();
        let events = db.watch(Watch { finite: true, ..watch }).await.unwrap();
        let events: Vec<_> = events.try_collect().await.unwrap();
        Vec::from_iter(events.into_iter().flat_map(|event| match event {
            Event::Commit(commit) => commit.changes,
            _ => Vec::new(),
        }))
    };
    let on_the_core = changes(admin).await;
    let previous_bytes = on_the_core.iter().map(|change| match change {
        Change::Put { previous: Some(item), .. } | Change::Delete { previous: Some(item), .. } => {
            item.value.len()
        }
        _ => 0,
    });
    assert_eq!(previous_bytes.sum::<usize>(), 10_003_000);
    assert!(changes(&relay_db).await == on_the_core && changes(&db).await == on_the_core);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_overwrite_heals_an_unreadable_row_whose_previous_value_is_then_omitted() {
    let cluster = cluster(&[]).await;
    fill(&cluster.admin, "stock", "s", 3, 1_000).await;
    let (mut edge, _) = synced_edge(&cluster, "edge", Grant::everything(), &[]).await;
    edge.stop();
    with_rows(&edge, |rows| {
        let (key, mut row) = super::verify::stored(rows, "s00001");
        row[500] ^= 0x20;
        rows.insert(&key[..], &row[..]).unwrap();
    });
    edge.start();
    let db = edge.db().await;
    let mut events = db.watch(Watch::new("stock".parse().unwrap()).with_previous()).await.unwrap();

    put(&cluster.admin, "stock", "s00001", 1).await;
    let change = loop {
        if let Event::Commit(mut commit) = events.try_next().await.unwrap().unwrap() {
            break commit.changes.remove(0);
        }
    };
    assert!(matches!(change, Change::Put { previous: Some(item), .. } if item.omitted));
    assert_eq!(value(&db, "stock", "s00001").await.as_deref(), Some("1"));
    // A scan meets the bad row in the state file until the new one is flushed over it.
    eventually("it matches", async || db.verify(false).await.unwrap().matches().then_some(()))
        .await;
}
