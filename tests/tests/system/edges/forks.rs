//! A core that no longer has the history that an edge has seen.

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn after_a_restore_the_edge_saves_what_was_lost_copies_anew_and_keeps_its_outbox() {
    let mut cluster = cluster(&[]).await;
    put(&cluster.admin, "stock", "backed up", 1).await;
    put(&cluster.admin, "stock", "changed", 1).await;
    let (relay, relay_db) = synced_edge(&cluster, "relay", Grant::everything(), &[]).await;
    let upstream = ["--upstream", &relay.address.to_string()];
    let (mut edge, db) = synced_edge(&cluster, "edge", Grant::everything(), &upstream).await;
    cluster.core.stop();
    copy_folder(&cluster.core.dir, &cluster.path("backup"));
    cluster.core.start();
    put(&cluster.admin, "stock", "changed", 2).await;
    put(&cluster.admin, "stock", "lost", 2).await;
    db.sync().await.unwrap();
    go_offline(&mut cluster, &relay_db).await;
    put(&db, "notes", "queued", 3).await;
    edge.stop();

    // The restored core is written past the edges' position before they hear from it.
    relay.pause();
    copy_folder(&cluster.path("backup"), &cluster.core.dir);
    cluster.core.start();
    let core = cluster.core.db().await;
    for count in 0..20 {
        put(&core, "stock", "new", count).await;
    }
    relay.resume();
    edge.start();

    for node in [&relay, &edge] {
        node.cli().ok(&["sync"]);
        let db = node.db().await;
        assert_eq!(items(&db, "stock").await, items(&core, "stock").await);
        let problem = db.status().await.unwrap().problem.unwrap();
        assert!(problem.contains("the core lost writes"), "{problem}");
    }
    assert_eq!(ids(&core, "stock").await, ["backed up", "changed", "new"]);
    assert_eq!(value(&core, "notes", "queued").await.unwrap(), "3");
    eventually("the core hears of it", async || {
        let members = cluster.core.cli().json(&["member", "list"]);
        members.iter().find(|member| member["name"] == "edge")?["problem"]
            .as_str()?
            .find("lost writes")
    })
    .await;

    let saved = edge.dir.join("lost");
    let applied = cluster.core.cli().json(&["lost", "apply", saved.to_str().unwrap()]);
    assert_eq!(applied[0]["applied"], 2);
    assert_eq!(value(&core, "stock", "changed").await.unwrap(), "2");
    assert_eq!(value(&core, "stock", "lost").await.unwrap(), "2");
    std::fs::remove_dir_all(edge.dir.join("lost")).unwrap();
    assert_eq!(edge.db().await.status().await.unwrap().problem, None);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_cluster_at_the_same_address_is_not_trusted_and_wipes_nothing() {
    let mut cluster = cluster(&[]).await;
    put(&cluster.admin, "stock", "tea", 1).await;
    let (_edge, db) = synced_edge(&cluster, "edge", Grant::everything(), &[]).await;
    go_offline(&mut cluster, &db).await;
    put(&db, "notes", "queued", 1).await;

    let _impostor =
        Process::core(cluster.path("other"), &["--listen", &cluster.core.address.to_string()]);
    let is_untrusted =
        |status: &Status| status.problem.as_ref().is_some_and(|it| it.contains("cluster"));
    let status = status_when(&db, "it says why it is not connected", is_untrusted).await;
    assert!(!status.connected && status.pending == 1 && status.lag > Some(Duration::ZERO));
    assert_eq!(value(&db, "stock", "tea").await.unwrap(), "1");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restore_that_also_loses_an_edges_grant_or_its_membership_loses_none_of_its_data() {
    let mut cluster = cluster(&[]).await;
    let (widened, _) =
        synced_edge(&cluster, "widened", foreshore_tests::grant("notes", ""), &[]).await;
    cluster.core.stop();
    copy_folder(&cluster.core.dir, &cluster.path("backup"));
    cluster.core.start();
    cluster.admin.set_grant("widened", Grant::everything()).await.unwrap();
    put(&cluster.admin, "stock", "lost", 1).await;
    widened.cli().ok(&["sync"]);
    let (mut late, db) = synced_edge(&cluster, "late", Grant::everything(), &[]).await;
    go_offline(&mut cluster, &db).await;
    put(&db, "notes", "queued", 1).await;
    copy_folder(&cluster.path("backup"), &cluster.core.dir);
    cluster.core.start();

    let is_unknown =
        |status: &Status| status.problem.as_ref().is_some_and(|it| it.contains("new ticket"));
    status_when(&db, "it is told that it is no member", is_unknown).await;
    late.stop();
    let invite = |name| {
        cluster.core.cli().ok(&["invite", name, "--role", "edge", "--read", "*", "--write", "*"])
    };
    late.args[1] = invite("again");
    late.start();
    for edge in [&late, &widened] {
        edge.cli().ok(&["sync"]);
        let saved =
            std::fs::read_dir(edge.dir.join("lost")).unwrap().next().unwrap().unwrap().path();
        assert!(
            std::fs::read_to_string(saved.join("stock.jsonl"))
                .unwrap()
                .contains(r#""put":{"id":"lost""#)
        );
    }
    assert_eq!(cluster.core.cli().ok(&["get", "notes", "queued"]), "1");
    widened.cli().run(&["get", "stock", "lost"]).fails(6, "grant");

    late.stop();
    late.args[1] = invite("needless");
    late.start();
    assert_eq!(late.cli().json(&["status"])[0]["name"], "again");
}
