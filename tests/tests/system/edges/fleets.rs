//! Many members from one ticket, members that come and go, and the view of them from the core.

use foreshore::cluster::CoreStatus;
use foreshore::{EdgeOptions, Outcome};
use foreshore_tests::{Cli, WAIT_LIMIT};

use super::*;

fn invite(cluster: &Cluster, name: &str, role: &str, more: &[&str]) -> String {
    let invite = ["invite", name, "--role", role, "--read", "*", "--write", "*"];
    cluster.core.cli().ok(&[&invite, more].concat())
}

async fn names(cluster: &Cluster) -> Vec<String> {
    cluster.admin.members().await.unwrap().into_iter().map(|member| member.name).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn one_ticket_enrols_as_many_as_it_says_and_each_is_listed_with_its_lag() {
    let cluster = cluster(&[]).await;
    let ticket = invite(&cluster, "shop", "edge", &["--uses", "2"]);
    let mut shops = ["a", "b"].map(|dir| Process::edge(cluster.path(dir), &["--join", &ticket]));
    let third = Db::open(EdgeOptions::new(cluster.path("c")).ticket(&ticket)).await.err().unwrap();
    assert!(third.message().contains("already been used"), "{third}");
    assert_eq!(names(&cluster).await, ["core", "shop-1", "shop-2"]);

    let listed = || cluster.core.cli().json(&["member", "list"]);
    eventually("both report", async || {
        listed()[1..].iter().all(|it| it["lag"].is_f64()).then_some(())
    })
    .await;
    shops[1].kill();
    let lag = |member: &serde_json::Value| member["lag"].as_f64().unwrap();
    let members =
        eventually("one falls behind", async || Some(listed()).filter(|all| lag(&all[2]) > 4.0))
            .await;
    assert!(lag(&members[1]) < lag(&members[2]));
    assert_eq!(members[1]["upstream"], cluster.core.address.to_string());
    assert_eq!(members[1]["version"], env!("CARGO_PKG_VERSION"));
}

#[tokio::test(flavor = "multi_thread")]
async fn ephemeral_members_lapse_once_they_are_gone_and_not_while_they_are_connected() {
    let cluster = cluster(&[]).await;
    let ephemeral = ["--ephemeral", "--lapse-after", "8s"];
    let (relay, _) = synced_edge(&cluster, "relay", Grant::everything(), &[]).await;
    let login = async |name: &str, address: Option<&str>| {
        Db::login(&invite(&cluster, name, "client", &ephemeral), cluster.path(name), address)
            .await
            .unwrap()
    };
    let _idle =
        (login("at-core", None).await, login("at-relay", Some(&relay.address.to_string())).await);
    let _pod = Process::edge(
        cluster.path("pod"),
        &["--join", &invite(&cluster, "pod", "edge", &ephemeral)],
    );
    // Last to come, so that the others have been idle for longer when it lapses.
    login("gone", None).await.close().await;

    let left =
        eventually("it lapses", async || Some(names(&cluster).await).filter(|all| all.len() < 6))
            .await;
    assert_eq!(left, ["at-core", "at-relay", "core", "pod", "relay"]);
    Cli::new(cluster.path("gone")).run(&["get", "stock", "tea"]).fails(6, "lapsed");
    let too_short = ["invite", "x", "--role", "edge", "--ephemeral", "--lapse-after", "1s"];
    cluster.core.cli().run(&too_short).fails(2, "at least 5s");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_ephemeral_edge_never_holds_a_write_that_could_vanish_with_it() {
    let mut cluster = cluster(&[]).await;
    let (relay, relay_db) = synced_edge(&cluster, "relay", Grant::everything(), &[]).await;
    let mut options = EdgeOptions::new(cluster.path("pod")).ticket(invite(
        &cluster,
        "pod",
        "edge",
        &["--ephemeral"],
    ));
    options.upstreams = vec![relay.address.to_string()];
    let pod = Db::open(options).await.unwrap().with_timeout(WAIT_LIMIT);
    pod.sync().await.unwrap();

    let receipt = pod.write(Put::new("notes", "a", "1")).await.unwrap();
    assert!(matches!(receipt.outcome(), Outcome::Applied(_)), "{receipt:?}");
    assert_eq!(value(&cluster.admin, "notes", "a").await.unwrap(), "1");
    assert_eq!(value(&pod, "notes", "a").await.unwrap(), "1");

    go_offline(&mut cluster, &relay_db).await;
    let refusal = pod.write(Put::new("notes", "b", "1")).await.unwrap_err();
    assert!(refusal.message().contains("needs the core"), "{refusal}");
    assert_eq!(pod.status().await.unwrap().pending + relay_db.status().await.unwrap().pending, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn what_an_edge_last_reported_outlasts_a_restart_and_a_failover() {
    let mut cluster = cluster(&[]).await;
    let (mut edge, db, proxy) = distant_edge(&cluster, "edge", Conditions::default()).await;
    db.sync().await.unwrap();
    proxy.partition(true);
    put(&db, "notes", "refused", 1).await;
    cluster.admin.set_grant("edge", foreshore_tests::grant("*", "")).await.unwrap();
    proxy.partition(false);
    let is_told = |it: &Status| it.problem.as_ref().is_some_and(|it| it.contains("rejected"));
    status_when(&cluster.admin, "the core is told", is_told).await;
    edge.kill();
    let assert_is_known = async |core: &Process| {
        let edge =
            core.db().await.members().await.unwrap().into_iter().find(|it| it.name == "edge");
        let foreshore::MemberStatus { last_seen, report, .. } = edge.unwrap();
        assert!(last_seen.is_some_and(|_| report.is_some_and(|it| it.rejected == 1)));
    };

    let file = cluster.core.dir.join("last-seen.json");
    eventually("it is saved", async || find(&std::fs::read(&file).ok()?, br#""rejected":1"#)).await;
    cluster.core.kill();
    cluster.core.start();
    assert_is_known(&cluster.core).await;

    let mut cores = foreshore_tests::Cores::around(cluster).await;
    for _ in 0..2 {
        let follower = cores.add(&[]).await;
        status_when(&cores[follower].db().await, "a follower is told", is_told).await;
    }
    let all_vote = |all: &Vec<CoreStatus>| all.iter().all(|core| core.standing.votes());
    eventually("all three vote", async || cores.admin.cores().await.ok().filter(all_vote)).await;
    cores[0].kill();
    assert_is_known(&cores[1]).await;
}
