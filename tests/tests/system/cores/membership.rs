//! Growing and shrinking a cluster.

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_standby_serves_edges_has_no_vote_and_can_be_promoted() {
    let mut cores = Cores::around(cluster(&[]).await).await;
    fill(&cores.admin, "stock", "item", 500, 1000).await;
    let (standby, cli) = (cores.add(&["--standby"]).await, admin_cli(&cores));
    assert_eq!(standings(&cli), ["core leader", "core1 standby"]);
    cli.run(&["cluster", "transfer-leader", "core1"]).fails(4, "has no vote");

    let upstream = ["--upstream", &cores[standby].address.to_string()];
    let (edge, at_edge) = synced_edge(&cores.cluster, "edge", Grant::everything(), &upstream).await;
    put(&at_edge, "stock", "through the standby", 1).await;
    assert_eq!(at_edge.status().await.unwrap().upstream.unwrap(), upstream[1]);
    edge.cli().ok(&["verify"]);

    cores[standby].kill();
    put(&cores.admin, "stock", "without it", 1).await;
    cli.run(&["cluster", "promote", "core1"]).fails(4, "does not answer");
    cores[standby].start();
    eventually("it is promoted", async || {
        (cli.run(&["cluster", "promote", "core1"]).code == Some(0)).then_some(())
    })
    .await;
    assert_eq!(standings(&cli), ["core leader", "core1 voter"]);
    cli.run(&["cluster", "promote", "nobody"]).fails(3, "no core");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cluster_moves_to_other_machines_and_its_members_follow() {
    let mut cores = Cores::around(cluster(&[]).await).await;
    let (mut edge, at_edge) = synced_edge(&cores.cluster, "edge", Grant::everything(), &[]).await;
    let cli = admin_cli(&cores);
    cli.run(&["cluster", "remove", "core"]).fails(4, "no majority");
    cores.add(&[]).await;
    cores.add(&[]).await;
    cores.wait_for_voters(3).await;
    put(&at_edge, "stock", "a", 1).await;

    for number in [0, 1] {
        cli.ok(&["cluster", "remove", &Cores::name(number)]);
        assert_eq!(cores[number].ended().await, Some(6));
        start_fails(&cores[number], 6, "no longer in the cluster");
    }
    assert_eq!(standings(&cli), ["core2 leader"]);
    cli.ok(&["put", "stock", "b", "2"]);
    edge.cli().ok(&["sync"]);
    assert_eq!(ids(&at_edge, "stock").await, ["a", "b"]);

    // Its ticket names only the first core, and its catalog goes with its state.
    edge.kill();
    std::fs::write(edge.dir.join("state-1.redb"), [7; 4096]).unwrap();
    edge.start();
    assert!(edge.log().contains("copies anew"));
    edge.cli().ok(&["sync"]);
    assert_eq!(ids(&edge.db().await, "stock").await, ["a", "b"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wiped_core_cannot_vote_as_itself_and_rejoins_as_another() {
    let mut cores = three(&[]).await;
    put(&cores.admin, "stock", "a", 1).await;
    let cli = admin_cli(&cores);
    for number in [1, 0] {
        cores[number].stop();
        for part in ["state", "log"] {
            std::fs::remove_dir_all(cores[number].dir.join(part)).unwrap();
        }
        start_fails(&cores[number], 2, "cannot vote as itself");
        if number > 0 {
            std::fs::remove_dir_all(&cores[number].dir).unwrap();
            start_fails(&cores[number], 6, "ticket");
        }
        cli.ok(&["cluster", "remove", &Cores::name(number)]);
        let added = cores.add(&[]).await;
        cores.wait_for_voters(3).await;
        assert_eq!(value(&cores[added].db().await, "stock", "a").await.unwrap(), "1");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn only_an_administrator_changes_the_cores() {
    let cores = Cores::around(cluster(&[]).await).await;
    cores.cluster.client("client", Grant::everything(), None).await;
    let cli = Cli::new(cores.cluster.path("client")).with_env("FORESHORE_BACKUP_PASSPHRASE", "x");
    let backups = cores.cluster.path("backups");
    for command in [
        &["cluster", "status"][..],
        &["cluster", "remove", "core"],
        &["cluster", "transfer-leader"],
        &["invite", "second", "--role", "core"],
        &["backup", "create", backups.to_str().unwrap()],
    ] {
        cli.run(command).fails(6, "");
    }
    admin_cli(&cores).run(&["member", "revoke", "core"]).fails(2, "cluster remove");

    let ticket = cores.cluster.ticket("edge", foreshore::Role::Edge, Grant::everything()).await;
    let dir = cores.cluster.path("edge");
    let join =
        ["core", "--data", dir.to_str().unwrap(), "--join", &ticket, "--listen", "127.0.0.1:0"];
    cli.run(&join).fails(6, "--role core");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_edge_at_a_cores_address_is_not_taken_for_it() {
    let mut cores = Cores::around(cluster(&[]).await).await;
    let standby = cores.add(&["--standby"]).await;
    cores[standby].stop();
    let listen = ["--listen", &cores[standby].address.to_string()];
    let _edge = synced_edge(&cores.cluster, "edge", Grant::everything(), &listen).await;
    eventually("the core sees through it", async || {
        cores
            .admin
            .cores()
            .await
            .unwrap()
            .into_iter()
            .find_map(|core| core.problem?.find("is no core"))
    })
    .await;
}
