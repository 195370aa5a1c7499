//! Proof that an edge matches the core, and repair when it does not.

use foreshore::Query;
use foreshore_tests::{WAIT_LIMIT, grant};
use futures::TryStreamExt;
use redb::ReadableTable;
use tokio::time::timeout;

use super::copies::while_writing;
use super::*;

/// The stored key and row of the item in the record with this id.
pub(super) fn stored(rows: &Table<Raw, Raw>, id: &str) -> (Vec<u8>, Vec<u8>) {
    let mut all = rows.iter().unwrap().map(Result::unwrap);
    let (key, row) = all.find(|(key, _)| find(key.value(), id.as_bytes()).is_some()).unwrap();
    (key.value().into(), row.value().into())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_partial_edge_that_lags_behind_live_writes_still_matches() {
    let cluster = cluster(&[]).await;
    fill(&cluster.admin, "stock", "", 2_000, 200).await;
    let line = Conditions { delay: Duration::from_millis(20), ..Conditions::default() };
    let proxy = Proxy::start(cluster.core.address, line);
    let args = ["--upstream", &proxy.address().to_string(), "--follow", "stock/00"];
    let (_edge, db) = synced_edge(&cluster, "edge", grant("stock", ""), &args).await;
    while_writing(&cluster.admin, "stock", 2_000, async {
        for _ in 0..5 {
            let found = db.verify(false).await.unwrap();
            assert_eq!((found.rows, found.differences), (1_000, Vec::new()));
        }
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_changed_a_missing_and_an_extra_item_are_named_and_repaired_under_live_writes() {
    let mut cluster = cluster(&[]).await;
    fill(&cluster.admin, "stock", "s", 1_500, 1_000).await;
    fill(&cluster.admin, "notes", "n", 10, 10).await;
    let (mut edge, _) = synced_edge(&cluster, "edge", Grant::everything(), &[]).await;
    assert!(edge.cli().ok(&["verify"]).starts_with("the edge matches the core: 1510 rows"));
    edge.stop();
    with_rows(&edge, |rows| {
        let (key, mut row) = stored(rows, "s00100");
        let letter = row.len() - 14;
        row[letter] ^= 0x20;
        forge(rows, &key, &row);
        let (key, _) = stored(rows, "s01200");
        rows.remove(&key[..]).unwrap();
        let (key, row) = stored(rows, "n00003");
        forge(rows, &[&key[..], b"extra"].concat(), &row);
    });
    edge.start();

    let output = edge.cli().run(&["verify", "--json"]);
    output.fails(1, "verify --repair");
    let found: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    let differences = found["differences"].as_array().unwrap();
    assert_eq!(differences.len(), 3);
    for (it, (ns, id, surplus)) in differences.iter().zip([
        ("notes", "n00003", 1),
        ("stock", "s00100", 0),
        ("stock", "s01200", -1),
    ]) {
        let [core, edge] = ["core_rows", "edge_rows"].map(|side| it[side].as_i64().unwrap());
        assert!((it["first_id"].as_str()..=it["last_id"].as_str()).contains(&Some(id)), "{it}");
        assert!(it["ns"] == ns && edge - core == surplus && core < 200, "{it}");
    }

    let db = edge.db().await;
    let mut live = db.live(Query::scope("stock".parse().unwrap())).await.unwrap();
    assert_eq!(live.try_next().await.unwrap().unwrap().items.len(), 1_499);
    let found = while_writing(&cluster.admin, "notes", 10, db.verify(true)).await.unwrap();
    assert!(found.repaired && found.differences.len() == 3, "{found:?}");
    // No commit touches the live query.
    let right = items(&cluster.admin, "stock").await;
    while *timeout(WAIT_LIMIT, live.try_next()).await.unwrap().unwrap().unwrap().items != right {}
    drop(live);
    edge.kill();
    edge.start();
    edge.cli().ok(&["verify"]);
    let db = edge.db().await;
    assert!(items(&db, "stock").await == items(&cluster.admin, "stock").await);

    cluster.core.cli().run(&["verify"]).fails(2, "for an edge");
    go_offline(&mut cluster, &db).await;
    edge.cli().run(&["verify"]).fails(5, "offline");
}
