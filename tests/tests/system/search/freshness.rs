//! Searches are right while an index is built, and show each write at once.

use std::time::Duration;

use foreshore::{Delete, DeleteRange, ErrorKind, IndexStage};
use foreshore_tests::{eventually, grant};

use super::*;

/// Ten hits of a megabyte do not fit in one reply, and the furthest keeps being rewritten.
#[tokio::test(flavor = "multi_thread")]
async fn a_hit_that_changes_while_it_is_fetched_never_comes_without_its_value() {
    let cluster = cluster(0).await;
    let (db, value) = (&cluster.admin, format!("{:?}", "x".repeat(1_000_000)));
    for number in 0..9 {
        db.write(Put::new(NS, number.to_string(), value.clone()).vector(&vector(0))).await.unwrap();
    }
    create_index(&cluster, "near", Metric::L2).await;
    let rewrite = async || db.write(Put::new(NS, "hot", "1").vector(&vector(1))).await.unwrap();
    rewrite().await;
    let rewriting = async {
        loop {
            rewrite().await;
        }
    };
    tokio::select! {
        _ = rewriting => {}
        found = db.search(near(NS, 0)) => match found {
            Ok(found) => assert_eq!(found.hits[0][9].item.value, "1"),
            Err(error) => assert!(error.message().contains("kept changing"), "{error}"),
        }
    }
    let sizes = hits(db, near(NS, 0)).await.into_iter().map(|hit| hit.item.value.len());
    assert_eq!(sizes.sum::<usize>(), 9 * value.len() + 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_index_over_existing_items_is_right_before_and_after_it_is_built_for_any_scope_and_filter()
 {
    let cluster = cluster(3_000).await;
    let db = &cluster.admin;
    create_index(&cluster, "near", Metric::L2).await;
    let early = hits(db, near(NS, 7)).await;
    let status = built(db).await;
    assert_eq!((status.stage, status.items, status.built), (IndexStage::Ready, 3_000, 3_000));
    assert_eq!(early, hits(db, near(NS, 7).exact()).await);
    assert_eq!((&*early[0].item.id, early[0].distance), ("shop1/00007", 0.0));

    for filter in [None, Some("n < 1500"), Some("n < 30"), Some("n < 3"), Some("n < 0")] {
        assert_like_brute_force(db, NS, filter).await;
    }
    assert_like_brute_force(db, "things/shop1/", Some("n > 2000")).await;
    let bare = early.iter().map(|hit| Hit { item: hit.item.clone().without_content(), ..*hit });
    assert_eq!(hits(db, near(NS, 7).exact().keys_only()).await, Vec::from_iter(bare));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_an_update_a_delete_and_an_expiry_each_show_in_the_very_next_search() {
    let cluster = cluster(2_000).await;
    let db = &cluster.admin;
    create_index(&cluster, "near", Metric::L2).await;
    built(db).await;
    for number in 0..10 {
        let (id, moved_to) = (thing(number, 0).id, 10_000 + number);
        db.write(thing(number, moved_to)).await.unwrap();
        assert_eq!(nearest_id(db, moved_to).await, id);
        assert_ne!(nearest_id(db, number).await, id);
        let removal: Write = match number % 3 {
            0 => Delete::new(NS, &id).into(),
            1 => DeleteRange::record(NS, &id).into(),
            _ => Put::new(NS, &id, "{}").into(),
        };
        db.write(removal).await.unwrap();
        assert_ne!(nearest_id(db, moved_to).await, id);
    }
    db.write(DeleteRange::record(NS, "shop2/00050")).await.unwrap();
    assert_ne!(nearest_id(db, 50).await, "shop2/00050");

    db.write(thing(9_000, 9_000).ttl(Duration::from_secs(2))).await.unwrap();
    assert_eq!(nearest_id(db, 9_000).await, "shop0/09000");
    eventually("it expires", async || {
        db.get(NS, "shop0/09000", "").await.unwrap().is_none().then_some(())
    })
    .await;
    assert_ne!(nearest_id(db, 9_000).await, "shop0/09000");
    assert_like_brute_force(db, NS, None).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn of_two_items_with_one_vector_the_other_is_found_once_either_is_deleted() {
    let cluster = cluster(1_500).await;
    let db = &cluster.admin;
    load(db, (0..20).map(|number| thing(5_000 + number, number))).await;
    create_index(&cluster, "near", Metric::Cosine).await;
    built(db).await;
    for number in 0..20 {
        let mut twins = [thing(number, 0).id, thing(5_000 + number, 0).id];
        twins.rotate_left(number as usize % 2);
        db.write(Delete::new(NS, &twins[0])).await.unwrap();
        assert_eq!(nearest_id(db, number).await, twins[1]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn replacing_every_vector_twice_leaves_the_index_right_and_no_larger() {
    let cluster = cluster(1_500).await;
    let db = &cluster.admin;
    create_index(&cluster, "near", Metric::L2).await;
    built(db).await;
    let size = || {
        index_files(&cluster.core.dir)
            .iter()
            .flat_map(std::fs::metadata)
            .map(|it| it.len())
            .sum::<u64>()
    };
    let before = size();
    for round in 1..=2 {
        load(db, (0..1_500).map(|number| thing(number, round * 10_000 + number))).await;
        assert_like_brute_force(db, NS, None).await;
    }
    assert_eq!(built(db).await.items, 1_500);
    assert_like_brute_force(db, NS, None).await;
    assert!(size() < before * 3 / 2, "{} after {before}", size());

    db.drop_index(NS, "near").await.unwrap();
    assert_eq!(db.search(near(NS, 1)).await.unwrap_err().kind(), ErrorKind::NotFound);
    eventually("its files go", async || (size() == 0).then_some(())).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_caller_is_given_k_hits_and_none_outside_its_grant() {
    let cluster = cluster(1_500).await;
    create_index(&cluster, "near", Metric::L2).await;
    let client = cluster.client("client", grant("things/shop0/ things/shop2/", ""), None).await;
    built(&client).await;
    let found = hits(&client, near(NS, 1).k(200)).await;
    let mut allowed = hits(&cluster.admin, near(NS, 1).k(1_500).exact()).await;
    allowed.retain(|hit| !hit.item.id.starts_with("shop1/"));
    assert_eq!(found, allowed[..200]);
    assert_eq!(
        client.search(near("things/shop1/", 1)).await.unwrap_err().kind(),
        ErrorKind::Denied
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn hits_whose_values_outgrow_a_reply_still_come_whole() {
    let cluster = cluster(0).await;
    create_index(&cluster, "near", Metric::Dot).await;
    let value =
        |number: u64| format!("\"{}\"", "x".repeat(if number == 0 { 1_500_000 } else { 900_000 }));
    for number in 0..8 {
        cluster
            .admin
            .write(Put::new(NS, number.to_string(), value(number)).vector(&vector(number)))
            .await
            .unwrap();
    }
    let found = hits(&cluster.admin, near(NS, 0)).await;
    assert_eq!(found.len(), 8);
    assert!(found.iter().all(|Hit { item, .. }| item.value == value(item.id.parse().unwrap())));
}
