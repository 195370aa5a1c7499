//! The main job, end to end.

use foreshore::catalog::PluginSettings;
use foreshore::{Call, Db, Grant, Mode, Outcome, Put, Timestamp};
use foreshore_tests::{Cluster, plugin, scopes};

/// One story for every kind of handle.
async fn use_it(db: &Db, id: &str) {
    db.write(Put::new("serial", id, "1")).await.unwrap();
    assert_eq!(db.get("serial", id, "").await.unwrap().unwrap().value, "1");

    let at = Timestamp::from_micros;
    let write = async |value, time| {
        let write = foreshore::Write::from(Put::new("stamped", id, value).timestamp(at(time)));
        db.write(write.wait()).await.unwrap().outcomes
    };
    assert_eq!(write("20", 20).await, [Outcome::Applied(at(20))]);
    assert_eq!(write("10", 10).await, [Outcome::Superseded(at(20))]);
    assert_eq!(db.get("stamped", id, "").await.unwrap().unwrap().value, "20");

    let add = Call::new("counter", "add", format!(r#"{{"ns":"serial","id":"{id}","by":41}}"#));
    assert_eq!(db.call(add).await.unwrap().value, "42");
    assert_eq!(db.get("serial", id, "").await.unwrap().unwrap().value, "42");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_same_program_runs_on_a_core_an_edge_daemon_and_an_embedded_edge() {
    let cluster = Cluster::start().await;
    cluster.namespace("serial", Mode::Serial).await;
    cluster.namespace("stamped", Mode::Timestamp).await;
    let settings =
        PluginSettings { read: scopes("serial"), write: scopes("serial"), ..Default::default() };
    cluster
        .admin
        .deploy("counter", std::fs::read(plugin("counter")).unwrap().into(), settings)
        .await
        .unwrap();

    use_it(&cluster.client("client", Grant::everything(), None).await, "remote").await;
    let daemon = cluster.edge("daemon", Grant::everything(), &[]).await;
    use_it(&daemon.db().await, "daemon").await;
    use_it(&cluster.embedded("embedded", Grant::everything()).await, "embedded").await;
}
