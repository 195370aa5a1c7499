//! `recover`, when two of three voters are gone.

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_lone_survivor_goes_on_and_the_old_voters_are_shut_out() {
    let mut cores = three(&[]).await;
    let (mut edge, at_edge) = synced_edge(&cores.cluster, "edge", Grant::everything(), &[]).await;
    put(&cores.admin, "stock", "kept", 1).await;
    let (survivor, cli) = (cores[2].dir.to_str().unwrap().to_owned(), cores[2].cli());
    cli.ok(&["sync"]);
    cli.run(&["recover", "--data", &survivor]).fails(1, "in use");
    cores[2].kill();
    put(&cores.admin, "stock", "lost", 2).await;
    at_edge.sync().await.unwrap();
    edge.stop();
    cores[0].kill();
    cores[1].kill();

    let output = cli.run(&["--json", "recover", "--data", &survivor]);
    let report: serde_json::Value = serde_json::from_str(&output.ok()).unwrap();
    assert_eq!(report["shut_out"], serde_json::json!(["core", "core1"]));
    assert!(output.stderr.contains("is lost"), "{}", output.stderr);
    cores[2].start();
    assert_eq!(standings(&cli), ["core2 leader"]);
    put(&cores.admin, "stock", "new", 3).await;
    assert_eq!(ids(&cores.admin, "stock").await, ["kept", "new"]);

    edge.start();
    edge.cli().ok(&["sync"]);
    assert!(edge.dir.join("lost").exists());

    // Between them they are a majority of the old cluster.
    for old in [0, 1] {
        cores[old].start();
    }
    for old in [0, 1] {
        assert_eq!(cores[old].ended().await, Some(6));
    }
    // The new cores are sent a snapshot, since the log starts at the recovery.
    cores.add(&[]).await;
    cores.add(&[]).await;
    cores.wait_for_voters(3).await;
    cores[2].kill();
    put(&cores.admin, "stock", "regrown", 4).await;
    edge.cli().ok(&["sync"]);
    assert_eq!(ids(&edge.db().await, "stock").await, ["kept", "new", "regrown"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_standby_takes_over_when_the_region_is_gone() {
    let mut cores = Cores::around(cluster(&[]).await).await;
    let standby = cores.add(&["--standby"]).await;
    put(&cores.admin, "stock", "kept", 1).await;
    let cli = cores[standby].cli();
    cli.ok(&["sync"]);
    cores[0].kill();
    cores[standby].stop();
    cli.ok(&["recover", "--data", cores[standby].dir.to_str().unwrap()]);
    cores[standby].start();
    put(&cores.admin, "stock", "new", 2).await;
    assert_eq!(ids(&cores.admin, "stock").await, ["kept", "new"]);

    let nothing = cores.cluster.path("nothing");
    cli.run(&["recover", "--data", nothing.to_str().unwrap()]).fails(2, "not a core's");
    assert!(!nothing.exists());
}
