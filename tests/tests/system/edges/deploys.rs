//! Edges while a plugin is being compiled.

use std::path::{Path, PathBuf};

use foreshore::Call;
use rustix::fs::{CWD, FileType, Mode as Permissions, mknodat};

use super::calls::add;
use super::*;

/// Holds up an edge's compilation of one component, as a large one would. The edge writes the
/// compiled code into a pipe, which nobody reads until `finish`.
struct SlowCompile(PathBuf);

impl SlowCompile {
    async fn of(cluster: &Cluster, component: &str, edge: &Path) -> Self {
        deploy(&cluster.admin, "other", component).await;
        let plugins = cluster.admin.plugins().await.unwrap();
        let hash = &plugins.iter().find(|it| it.name == "other").unwrap().hash;
        let pipe = edge.join("compiled").join(hash).with_extension("partial");
        std::fs::create_dir_all(pipe.parent().unwrap()).unwrap();
        mknodat(CWD, &pipe, FileType::Fifo, Permissions::RWXU, 0).unwrap();
        Self(pipe)
    }

    fn finish(self) {
        std::fs::read(self.0).unwrap();
    }
}

fn till() -> Grant {
    Grant { call: ["counter".into()].into(), ..Grant::everything() }
}

#[tokio::test(flavor = "multi_thread")]
async fn calls_are_queued_with_the_version_that_is_ready_until_the_new_one_is_compiled() {
    let cluster = cluster(&[]).await;
    deploy_counter(&cluster.admin).await;
    let (mut edge, db) = synced_edge(&cluster, "till", till(), &[]).await;
    let compile = SlowCompile::of(&cluster, "probe", &edge.dir).await;
    // It has no `add`, so only the old version can answer that.
    deploy(&cluster.admin, "counter", "probe").await;
    eventually("the edge has it", async || {
        db.plugins().await.unwrap()[0].replaced.first().cloned()
    })
    .await;

    assert_eq!(db.call(add("sold", 1).queued()).await.unwrap().value, "1");
    edge.kill();
    edge.start();
    db.ready().await.unwrap();
    let queued = db.call(add("sold", 1).queued()).await.unwrap();
    db.decision(queued.entry.unwrap()).await.unwrap();
    let get = || Call::new("counter", "get", r#"{"ns": "stock", "id": "sold"}"#);
    assert_eq!(db.call(get()).await.unwrap().value, "2");

    compile.finish();
    db.sync().await.unwrap();
    assert_eq!(db.call(get().queued()).await.unwrap().value, "2");
    assert!(db.call(add("sold", 1).queued()).await.unwrap_err().message().contains("add"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_edge_is_not_ready_before_it_can_run_its_plugins() {
    let cluster = cluster(&[]).await;
    deploy_counter(&cluster.admin).await;
    let compile = SlowCompile::of(&cluster, "counter", &cluster.path("till")).await;
    let edge = cluster.edge("till", till(), &[]).await;
    let db = edge.db().await;
    assert!(status_when(&db, "it has its copy", |it| it.position.is_some()).await.is_compiling);
    assert!(tokio::time::timeout(SHORT_TIMEOUT / 4, db.ready()).await.is_err());

    compile.finish();
    db.ready().await.unwrap();
    assert_eq!(db.call(add("sold", 1).queued()).await.unwrap().value, "1");
}
