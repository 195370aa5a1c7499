//! Delayed tasks while the lead changes.

use std::time::Duration;

use foreshore::{Call, Delay, Put, Write};
use foreshore_tests::eventually;
use futures::StreamExt;

use super::three;
use crate::scene::{deploy_counter, items, value};

#[tokio::test(flavor = "multi_thread")]
async fn delayed_tasks_run_once_and_never_early_though_the_leader_dies_among_them() {
    let mut cores = three(&[]).await;
    let db = cores.admin.clone();
    deploy_counter(&db).await;
    let spread = Delay::after(Duration::from_secs(1)).jitter(Duration::from_secs(4));
    // A second run of one would find the item there, and be listed as failed.
    let puts =
        Write::from_iter((0..500).map(|n| Put::new("stock", format!("put/{n}"), "1").if_absent()));
    let first = db.delay(puts.independent(), spread).await.unwrap();
    for _ in 0..50 {
        db.delay(Call::new("counter", "add", r#"{"ns":"stock","id":"n","by":1}"#), spread)
            .await
            .unwrap();
    }

    eventually("some have run", async || {
        (!items(&db, "stock/put/").await.is_empty()).then_some(())
    })
    .await;
    let leader = cores.leader().await;
    cores[leader].kill();
    eventually("all have run", async || db.delayed().next().await.is_none().then_some(())).await;

    assert_eq!(value(&db, "stock", "n").await.unwrap(), "50");
    assert_eq!(db.failed_delayed().next().await, None);
    let times =
        Vec::from_iter(items(&db, "stock/put/").await.into_iter().map(|item| item.timestamp));
    assert_eq!(times.len(), 500);
    assert!(times.iter().all(|time| *time >= first.due));
    assert!(
        times.iter().any(|time| *time > first.due + Duration::from_secs(3)),
        "they were not spread"
    );
}
