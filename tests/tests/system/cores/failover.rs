//! Cores that die, freeze or restart, while callers carry on.

use foreshore_tests::{Conditions, Proxy};

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn killing_any_voter_under_load_loses_nothing_and_repeats_nothing() {
    let mut cores = three(&[]).await;
    deploy_counter(&cores.admin).await;
    let client = cores.cluster.client("client", Grant::everything(), None).await;
    let (edge, at_edge) = synced_edge(&cores.cluster, "edge", Grant::everything(), &[]).await;
    let load = Load::start(&[&client, &client, &client, &cores.admin, &at_edge]);

    for distance in [0, 1, 2, 0, 0] {
        load.goes_on().await;
        let victim = (cores.leader().await + distance) % 3;
        cores[victim].kill();
        load.goes_on().await;
        cores[victim].start();
        cores.wait_for_voters(3).await;
    }
    load.finish(&cores).await;
    edge.cli().ok(&["sync"]);
    edge.cli().ok(&["verify"]);
    assert_eq!(at_edge.status().await.unwrap().problem, None);
}

#[tokio::test(flavor = "multi_thread")]
async fn cores_that_restart_together_judge_callers_by_the_latest_catalog() {
    let mut cores = three(&[]).await;
    let address = cores[0].address.to_string();
    let narrowed = cores.cluster.client("narrowed", Grant::everything(), Some(&address)).await;
    for number in 0..3 {
        cores[number].stop();
        cores[number].start();
        cores.wait_for_voters(3).await;
    }
    cores.admin.set_grant("narrowed", foreshore_tests::grant("*", "notes")).await.unwrap();
    let newcomer = cores.cluster.client("newcomer", Grant::everything(), None).await;
    for _ in 0..2 {
        (0..3).for_each(|number| cores[number].kill());
        (0..3).for_each(|number| cores[number].start());
        let write = || Put::new("stock", "a", "1");
        let (refused, allowed) = tokio::join!(narrowed.write(write()), newcomer.write(write()));
        assert!(refused.is_err_and(|error| error.message().contains("grant")));
        allowed.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rolling_restart_fails_no_request() {
    let mut cores = three(&[]).await;
    deploy_counter(&cores.admin).await;
    let client = cores.cluster.client("client", Grant::everything(), None).await;
    let (_edge, at_edge) = synced_edge(&cores.cluster, "edge", Grant::everything(), &[]).await;
    let load = Load::start(&[&client, &client, &at_edge]);

    for number in [0, 1, 2] {
        admin_cli(&cores).ok(&["cluster", "transfer-leader", &Cores::name(number)]);
        assert_eq!(cores[number].db().await.status().await.unwrap().upstream, None);
        load.goes_on().await;
        cores[number].stop();
        assert!(!cores[number].log().contains("stopping as the leader"), "it did not hand over");
        load.goes_on().await;
        cores[number].start();
        cores.wait_for_voters(3).await;
    }
    load.finish(&cores).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_minority_acknowledges_nothing_and_gives_no_latest_read() {
    let mut cores = three(&[]).await;
    put(&cores.admin, "stock", "a", 1).await;
    let leader = cores.leader().await;
    let db = cores[leader].db().await.with_timeout(SHORT_TIMEOUT);
    cores[(leader + 1) % 3].kill();
    cores[(leader + 2) % 3].kill();

    let unsure = [ErrorKind::Unavailable, ErrorKind::OutcomeUnknown];
    // The second would fail its condition, which a stale leader must not say either.
    for write in [Put::new("stock", "b", "2"), Put::new("stock", "a", "2").if_absent()] {
        let error = db.write(write).await.unwrap_err();
        assert!(unsure.contains(&error.kind()), "{error}");
    }
    assert_eq!(try_value(&db, "stock", "a").await.unwrap_err().kind(), ErrorKind::Unavailable);
    let cli = cores[leader].cli();
    assert_eq!(cli.ok(&["get", "stock", "a", "--read", "local"]), "1");
    cli.run(&["get", "stock", "b", "--read", "local"]).fails(3, "");
    let status = status_when(&db, "it knows", |status| !status.connected).await;
    assert!(status.problem.unwrap().contains("majority"));
    assert_eq!(standings(&cli).len(), 3);

    cores[(leader + 1) % 3].start();
    put(&cores.admin, "stock", "c", 3).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_frozen_leader_wakes_to_give_no_stale_answer() {
    let cores = three(&[]).await;
    put(&cores.admin, "stock", "a", 1).await;
    let leader = cores.leader().await;
    let at_old = cores[leader].db().await;
    assert_eq!(value(&at_old, "stock", "a").await.unwrap(), "1");
    cores[leader].pause();
    put(&cores.admin, "stock", "a", 2).await;
    put(&cores.admin, "stock", "b", 2).await;

    let asking = async {
        tokio::join!(
            value(&at_old, "stock", "a"),
            at_old.write(Put::new("stock", "b", "3").if_absent())
        )
    };
    let ((read, write), ()) = tokio::join!(biased; asking, async { cores[leader].resume() });
    assert_eq!(read.unwrap(), "2");
    assert_eq!(write.unwrap_err().kind(), ErrorKind::ConditionFailed);
}

#[tokio::test(flavor = "multi_thread")]
async fn five_voters_outlast_the_loss_of_two_and_of_all_at_once() {
    let mut cores = three(&[]).await;
    cores.add(&[]).await;
    cores.add(&[]).await;
    cores.wait_for_voters(5).await;
    deploy_counter(&cores.admin).await;
    let load = Load::start(&[&cores.admin, &cores.admin]);
    for _ in 0..2 {
        load.goes_on().await;
        let leader = cores.leader().await;
        cores[leader].kill();
    }
    load.goes_on().await;
    (0..5).for_each(|number| cores[number].kill());
    (0..5).for_each(|number| cores[number].start());
    load.goes_on().await;
    load.finish(&cores).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn small_queued_deletes_of_large_items_do_not_make_one_huge_entry() {
    let mut cores = Cores::around(cluster(&[]).await).await;
    cores.add(&[]).await;
    let large = format!("{:?}", "x".repeat(900_000));
    for id in 0..45 {
        put(&cores.admin, "notes", &id.to_string(), &large).await;
    }
    let line = Proxy::start(cores[0].address, Conditions::default());
    let flags = ["--upstream", &line.address().to_string(), "--follow", "stock"];
    let (edge, _) = synced_edge(&cores.cluster, "edge", Grant::everything(), &flags).await;
    line.partition(true);
    for id in 0..45 {
        edge.cli().ok(&["delete", "notes", &id.to_string()]);
    }
    line.partition(false);
    edge.cli().ok(&["sync"]);
    assert_eq!(ids(&cores.admin, "notes").await, [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_denial_after_an_unanswered_attempt_is_an_unknown_outcome() {
    let cores = three(&[]).await;
    cores.cluster.client("client", foreshore_tests::grant("*", "notes"), None).await;
    let leader = cores.leader().await;
    let profile = foreshore_net::Profile::load(cores.cluster.path("client")).unwrap();
    let follower = vec![cores[(leader + 1) % 3].address.to_string()];
    let client = foreshore_net::Client::new(&profile, follower);
    let write = async |id| {
        let write = foreshore::Write::from(Put::new("stock", "a", "1")).request_id(id);
        let (request, context) = (foreshore_protocol::Request::Write(write), Default::default());
        client.request(request, context, foreshore_tests::WAIT_LIMIT).await.unwrap_err()
    };
    assert_eq!(write("first").await.kind(), ErrorKind::Denied);

    // For all that the follower knows, this leader takes the write under an earlier grant.
    cores[leader].pause();
    let error = write("second").await;
    assert!(
        error.kind() == ErrorKind::OutcomeUnknown && error.message().contains("grant"),
        "{error}"
    );
}
