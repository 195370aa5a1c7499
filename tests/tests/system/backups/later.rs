//! What a restore does with the core's own unfinished work.

use std::time::Duration;

use foreshore::{Delay, Delete, Put, Query, Scope};
use foreshore_tests::eventually;
use futures::TryStreamExt;

use super::Site;
use crate::scene::{ids, put, value};

#[tokio::test]
async fn a_delayed_mistake_does_not_run_again_after_the_restore_that_undoes_it() {
    let site = Site::start(&[]).await;
    let db = site.db();
    site.put("precious", 1).await;
    site.back_up();
    let far_off = db
        .delay(Put::new("stock", "later", "1"), Delay::after(Duration::from_hours(1)))
        .await
        .unwrap();
    let mistake = db.delay(Delete::new("stock", "precious"), Delay::default()).await.unwrap();
    eventually("it has run", async || value(db, "stock", "precious").await.is_none().then_some(()))
        .await;
    site.back_up();

    let ran_at = site.cli.json(&["log", "--scope", "stock"]).pop().unwrap()["position"]
        .as_str()
        .unwrap()
        .to_owned();
    for (name, args) in
        [("until", ["--until", &mistake.id.to_string()]), ("skip", ["--skip", &ran_at])]
    {
        let (_core, restored, report) = site.restore(name, &args).await;
        assert_eq!(report["held_back"], 1);
        let [waiting, failed] = [restored.delayed(), restored.failed_delayed()]
            .map(|all| all.map_ok(|it| it.id).try_collect::<Vec<_>>());
        assert_eq!(
            (waiting.await.unwrap(), failed.await.unwrap()),
            (vec![far_off.id], vec![mistake.id])
        );
        assert_eq!(ids(&restored, "stock").await, ["precious"]);
    }
}

#[tokio::test]
async fn an_index_of_a_field_is_whole_after_a_commit_is_skipped() {
    let site = Site::start(&[]).await;
    let db = site.db();
    put(db, "stock", "spared", 7).await;
    site.back_up();
    let mistake = db.write(Delete::new("stock", "spared")).await.unwrap().position;
    put(db, "stock", "newer", 7).await;
    db.create_field_index("stock", "whole", "$".parse().unwrap()).await.unwrap();
    db.wait_for_indexes("stock", None, |_| ()).await.unwrap();
    db.alter_namespace("stock", vec![foreshore::Rule::Ttl(None)]).await.unwrap();
    site.back_up();

    let (_core, restored, _) = site.restore("skip", &["--skip", &mistake.to_string()]).await;
    restored.wait_for_indexes("stock", None, |_| ()).await.unwrap();
    let page = restored
        .page(Query::scope(Scope::new("stock", "")).filter("$ = 7".parse().unwrap()))
        .await
        .unwrap();
    assert_eq!((page.index.as_deref(), page.items.len()), (Some("whole"), 2));
}
