//! Values over a chunk in size, and commits that replace a great deal.

use foreshore::ErrorKind::Invalid;
use foreshore::admin::NewNamespace;
use foreshore::{Change, Delete, Format, Grant, Mode, Outcome, Put, Query, Watch, Write, limits};
use foreshore_tests::{Conditions, eventually};

use super::{assert_fails, at, cluster, distant_client, items, next_commit, noise, scope, value};

const MIB: usize = 1 << 20;

#[tokio::test(flavor = "multi_thread")]
async fn values_of_any_size_come_back_whole_from_core_edge_and_command() {
    let cluster = cluster().await;
    let edge = cluster.embedded("edge", Grant::everything()).await;
    for len in [0, MIB, MIB + 1, 2 * MIB, 3 * MIB + 7] {
        let (id, bytes) = (len.to_string(), noise(len, len as u64));
        edge.write(Put::new("bytes", &id, bytes.clone())).await.unwrap();
        for db in [&cluster.admin, &edge] {
            assert!(db.get("bytes", &id, "").await.unwrap().unwrap().value == bytes, "{len} bytes");
        }
    }
    let scanned = items(&cluster.admin, Query::scope(scope("bytes"))).await;
    assert!(
        scanned.len() == 5 && scanned.iter().all(|item| item.value.len().to_string() == item.id)
    );

    let (cli, bytes) = (cluster.core.cli(), noise(2 * MIB, 1));
    cli.run_with_input(&["put", "bytes", "piped", "-"], &bytes).ok();
    assert!(cli.run(&["get", "bytes", "piped"]).stdout == bytes);
}

#[tokio::test(flavor = "multi_thread")]
async fn large_json_is_checked_whole_and_can_be_filtered() {
    let cluster = cluster().await;
    let (db, padding) = (&cluster.admin, "é".repeat(MIB));
    let unclosed = format!(r#"{{"padding":"{padding}","n":7"#);
    assert_fails(
        db.write(Put::new("serial", "a", unclosed.clone())).await,
        Invalid,
        "not valid JSON",
    );
    assert_eq!(value(db, "serial", "a").await, None);

    db.write(Put::new("serial", "a", unclosed + "}")).await.unwrap();
    for (filter, found) in [("n = 7", 1), ("n = 8", 0)] {
        let query = Query::scope(scope("serial")).filter(filter.parse().unwrap()).keys_only();
        assert_eq!(items(db, query).await.len(), found);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn large_values_that_tie_are_ranked_by_their_bytes() {
    let cluster = cluster().await;
    let ns = NewNamespace::new("blobs").mode(Mode::Timestamp).format(Format::Bytes);
    cluster.admin.create_namespace(ns).await.unwrap();
    let outcome = async |last: u8| {
        let put = Put::new("blobs", "a", [vec![0; MIB], vec![last]].concat()).timestamp(at(5));
        cluster.admin.write(put).await.unwrap().outcomes
    };
    assert_eq!(outcome(2).await, [Outcome::Applied(at(5))]);
    assert_eq!(outcome(1).await, [Outcome::Superseded(at(5))]);
    assert_eq!(outcome(3).await, [Outcome::Applied(at(5))]);
    assert_eq!(cluster.admin.get("blobs", "a", "").await.unwrap().unwrap().value[MIB], 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_upload_holds_up_no_small_request_and_shows_only_when_whole() {
    let cluster = cluster().await;
    let (db, proxy) = distant_client(&cluster).await;
    db.write(Put::new("bytes", "film", "trailer")).await.unwrap();
    // At this rate the upload would take over a minute.
    proxy.set(Conditions { bits_per_second: Some(1_000_000), ..Conditions::default() });
    let (film, uploader) = (noise(8 * MIB, 1), db.clone());
    let put = Put::new("bytes", "film", film.clone());
    let upload = tokio::spawn(async move { uploader.write(put).await });
    eventually("it is under way", async || (proxy.bytes_up() > 50_000).then_some(())).await;

    for n in 0..5 {
        db.write(Put::new("serial", "small", n.to_string())).await.unwrap();
        assert_eq!(value(&db, "bytes", "film").await.unwrap(), "trailer");
    }
    assert!(proxy.bytes_up() < MIB as u64, "the small requests waited behind a chunk");

    proxy.set(Conditions::default());
    upload.await.unwrap().unwrap();
    assert!(cluster.admin.get("bytes", "film", "").await.unwrap().unwrap().value == film);
}

#[tokio::test(flavor = "multi_thread")]
async fn what_compresses_crosses_the_wire_compressed() {
    let cluster = cluster().await;
    let (db, proxy) = distant_client(&cluster).await;
    let text = "the tide comes in and the tide goes out ".repeat(100_000);
    db.write(Put::new("bytes", "a", text.clone())).await.unwrap();
    assert!(value(&db, "bytes", "a").await.unwrap() == text);
    assert!(proxy.bytes_up() + proxy.bytes_down() < text.len() as u64 / 10);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_batch_that_replaces_more_than_a_frame_holds_still_reaches_edges_and_watchers() {
    let cluster = cluster().await;
    let (db, ids) = (&cluster.admin, (0..40).map(|n| format!("{n:02}")));
    let edge = cluster.embedded("edge", Grant::everything()).await;
    for id in ids.clone() {
        db.write(Put::new("bytes", id, vec![7; MIB - 100])).await.unwrap();
    }
    let mut events = db.watch(Watch::new(scope("bytes")).with_previous()).await.unwrap();
    db.write(Write::from_iter(ids.map(|id| Delete::new("bytes", id)))).await.unwrap();

    let previous = |change| match change {
        Change::Delete { previous: Some(item), .. } => (item.omitted, item.value.len()),
        other => panic!("{other:?}"),
    };
    let told =
        Vec::from_iter(next_commit(&mut events).await.unwrap().changes.into_iter().map(previous));
    let kept = limits::PREVIOUS_BYTES / MIB;
    assert_eq!(told, [vec![(false, MIB - 100); kept], vec![(true, 0); 40 - kept]].concat());
    edge.sync().await.unwrap();
    assert_eq!(items(&edge, Query::scope(scope("bytes"))).await, []);
}
