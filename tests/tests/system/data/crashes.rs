//! `kill -9` under load loses no write that was acknowledged, and shows no half of a batch.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use foreshore::{Db, Grant, Put, Query, Write};
use foreshore_tests::eventually;
use tokio::task::JoinSet;

use super::{cluster, items, scope};

const WRITERS: usize = 16;
const WRITES_BETWEEN_KILLS: usize = 300;

/// Writers that each put records of two items, as fast as they are answered.
struct Load {
    acknowledged: Arc<Mutex<BTreeSet<String>>>,
    stop: Arc<AtomicBool>,
    writers: JoinSet<()>,
}

impl Load {
    fn start(db: &Db, ns: &'static str) -> Self {
        let mut load =
            Self { acknowledged: Arc::default(), stop: Arc::default(), writers: JoinSet::new() };
        for writer in 0..WRITERS {
            let (db, acknowledged, stop) =
                (db.clone(), load.acknowledged.clone(), load.stop.clone());
            load.writers.spawn(async move {
                for n in (0..).take_while(|_| !stop.load(Ordering::Relaxed)) {
                    let id = format!("{writer}/{n}");
                    let halves = ["first", "second"].map(|key| Put::new(ns, &id, "1").key(key));
                    match db.write(Write::from_iter(halves)).await {
                        Ok(_) => _ = acknowledged.lock().unwrap().insert(id),
                        Err(error) => assert!(error.is_transient(), "{error}"),
                    }
                }
            });
        }
        load
    }

    async fn runs_a_while(&self) {
        let count = || self.acknowledged.lock().unwrap().len();
        let target = count() + WRITES_BETWEEN_KILLS;
        eventually("more writes are acknowledged", async || (count() >= target).then_some(()))
            .await;
    }

    async fn finish(self) -> BTreeSet<String> {
        self.stop.store(true, Ordering::Relaxed);
        self.writers.join_all().await;
        self.acknowledged.lock().unwrap().clone()
    }
}

async fn assert_holds(db: &Db, ns: &str, acknowledged: &BTreeSet<String>) {
    let items = items(db, Query::scope(scope(ns))).await;
    let records = BTreeSet::from_iter(items.iter().map(|item| item.id.clone()));
    assert_eq!(items.len(), 2 * records.len(), "a batch is there in part");
    assert_eq!(Vec::from_iter(acknowledged.difference(&records)), [""; 0], "these are lost");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_killed_core_loses_no_committed_write_and_its_edge_resumes() {
    let mut cluster = cluster().await;
    let edge = cluster.embedded("edge", Grant::everything()).await;
    let load = Load::start(&cluster.admin, "serial");
    for _ in 0..3 {
        load.runs_a_while().await;
        cluster.core.kill();
        cluster.core.start();
    }
    load.runs_a_while().await;
    let acknowledged = load.finish().await;

    assert_holds(&cluster.admin, "serial", &acknowledged).await;
    edge.sync().await.unwrap();
    assert_holds(&edge, "serial", &acknowledged).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_killed_edge_loses_no_queued_write_online_or_off() {
    let mut cluster = cluster().await;
    let mut edge = cluster.edge("edge", Grant::everything(), &[]).await;
    let db = edge.db().await;
    db.sync().await.unwrap();
    let load = Load::start(&db, "stamped");
    for round in 0..3 {
        load.runs_a_while().await;
        edge.kill();
        if round == 1 {
            cluster.core.kill();
        }
        edge.start();
    }
    load.runs_a_while().await;
    let acknowledged = load.finish().await;

    assert_holds(&db, "stamped", &acknowledged).await;
    cluster.core.start();
    db.sync().await.unwrap();
    assert_holds(&cluster.admin, "stamped", &acknowledged).await;
    assert_eq!(db.status().await.unwrap().rejected, 0);
}
