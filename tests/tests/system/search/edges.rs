//! An edge indexes what it holds, and searches it offline with its own writes.

use foreshore::{Delete, ErrorKind, Grant};
use foreshore_tests::{eventually, grant, scopes};

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn an_offline_edge_searches_its_scopes_with_its_pending_writes_and_never_guesses_at_the_rest()
{
    let mut cluster = cluster(3_000).await;
    create_index(&cluster, "near", Metric::L2).await;
    let options =
        cluster.edge_options("edge", Grant::everything()).await.follow(scopes("things/shop0/"));
    let db = Db::open(options).await.unwrap().with_timeout(foreshore_tests::WAIT_LIMIT);
    db.sync().await.unwrap();
    assert_eq!(built(&db).await.items, 1_000);
    assert_eq!(nearest_id(&db, 1).await, "shop1/00001");

    cluster.core.stop();
    let ours = "things/shop0/";
    let earlier = db.local().unwrap();
    db.write(thing(0, 9_000)).await.unwrap();
    db.write(Delete::new(NS, "shop0/00003")).await.unwrap();
    let moved = hits(&db, near(ours, 9_000).keys_only()).await.remove(0);
    assert!(moved.item.id == "shop0/00000" && moved.item.pending && moved.distance == 0.0);
    for gone in [0, 3] {
        assert!(hits(&db, near(ours, gone)).await[0].distance > 0.0);
        assert_eq!(earlier.search(&near(ours, gone)).unwrap().hits[0][0].distance, 0.0);
    }
    assert_like_brute_force(&db, ours, Some("n < 600")).await;
    assert_eq!(
        db.local().unwrap().search(&near(ours, 5)).unwrap().hits[0],
        hits(&db, near(ours, 5)).await
    );
    assert_eq!(db.search(near(NS, 1)).await.unwrap_err().kind(), ErrorKind::Unavailable);
    assert_eq!(
        db.local().unwrap().search(&near(NS, 1)).unwrap_err().kind(),
        ErrorKind::Unavailable
    );
    let misfit = db.write(Put::new(NS, "shop0/flat", "{}").vector(&[1.0])).await.unwrap_err();
    assert_eq!(misfit.kind(), ErrorKind::Invalid);

    cluster.core.start();
    db.sync().await.unwrap();
    assert!(!hits(&db, near(ours, 9_000)).await[0].item.pending);
    assert_like_brute_force(&db, ours, None).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_edges_index_grows_and_shrinks_with_its_grant_files_included() {
    let cluster = cluster(900).await;
    cluster.admin.write(Put::new(NS, "shop3/secret/a", "{}").vector(&vector(9_000))).await.unwrap();
    create_index(&cluster, "near", Metric::L2).await;
    let edge = cluster.edge("edge", grant("things/shop0/", ""), &[]).await;
    let db = edge.db().await;
    let mentions_it = || {
        let files = index_files(&edge.dir).into_iter().flat_map(std::fs::read);
        files.into_iter().any(|bytes| bytes.windows(6).any(|window| window == b"secret"))
    };
    for (read, items) in [
        ("things/shop0/", 300),
        ("things", 901),
        ("things/shop0/ things/shop1/ things/shop2/", 900),
    ] {
        cluster.admin.set_grant("edge", grant(read, "")).await.unwrap();
        db.sync().await.unwrap();
        assert_eq!(built(&db).await.items, items);
        assert_eq!(nearest_id(&db, 9_000).await == "shop3/secret/a", items == 901);
        eventually("its files follow", async || (mentions_it() == (items == 901)).then_some(()))
            .await;
    }
}
