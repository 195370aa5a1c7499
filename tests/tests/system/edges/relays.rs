//! Edges that serve clients and further edges, and edges with more than one way to the core.

use foreshore::ErrorKind;
use foreshore_tests::grant;

use super::*;

async fn behind(cluster: &Cluster, upstream: &Process, name: &str, grant: Grant) -> (Process, Db) {
    synced_edge(cluster, name, grant, &["--upstream", &upstream.address.to_string()]).await
}

#[tokio::test(flavor = "multi_thread")]
async fn data_flows_both_ways_through_three_hops_with_what_every_grant_allows() {
    let cluster = cluster(&[]).await;
    for id in ["uk/leeds/tea", "uk/york/tea", "fr/lyon/tea"] {
        put(&cluster.admin, "stock", id, 1).await;
    }
    let (region, _) =
        synced_edge(&cluster, "region", grant("stock/uk/ notes", "stock/uk/ notes"), &[]).await;
    let (town, _) =
        behind(&cluster, &region, "town", grant("stock notes", "stock/uk/leeds/ notes")).await;
    let (shop, shop_db) = behind(&cluster, &town, "shop", Grant::everything()).await;
    let till = cluster.client("till", Grant::everything(), Some(&shop.address.to_string())).await;

    assert_eq!(ids(&till, "stock/uk/").await, ["uk/leeds/tea", "uk/york/tea"]);
    put(&till, "stock", "uk/leeds/jam", 2).await;
    put(&till, "notes", "queued", 3).await;
    shop_db.sync().await.unwrap();
    let log = cluster.core.cli().json(&["log", "--by", "till"]);
    assert_eq!(Vec::from_iter(log.iter().map(|line| &line["id"])), ["uk/leeds/jam", "queued"]);
    assert!(shop_db.verify(false).await.unwrap().matches());

    assert_eq!(
        try_value(&till, "stock", "fr/lyon/tea").await.unwrap_err().kind(),
        ErrorKind::Denied
    );
    let outside = till.write(Put::new("stock", "uk/york/tea", "0")).await.unwrap_err();
    assert_eq!(outside.kind(), ErrorKind::Denied);
    shop.cli().run(&["ns", "create", "mine"]).fails(6, "administrator");
    foreshore_tests::Cli::new(cluster.path("till"))
        .run(&["outbox", "list"])
        .fails(6, "administrator");

    cluster.admin.revoke("till").await.unwrap();
    shop_db.sync().await.unwrap();
    assert_eq!(try_value(&till, "notes", "queued").await.unwrap_err().kind(), ErrorKind::Denied);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_edge_moves_to_its_next_upstream_when_a_relay_stops() {
    let cluster = cluster(&[]).await;
    let (mut relay, _) = synced_edge(&cluster, "relay", Grant::everything(), &[]).await;
    let [near, far] = [relay.address, cluster.core.address].map(|address| address.to_string());
    let (_edge, db) = synced_edge(
        &cluster,
        "edge",
        Grant::everything(),
        &["--upstream", &near, "--upstream", &far],
    )
    .await;
    relay.stop();
    put(&cluster.admin, "stock", "tea", 1).await;
    put(&db, "notes", "a", 1).await;
    db.sync().await.unwrap();
    assert_eq!(db.status().await.unwrap().upstream, Some(far));
    assert_eq!(ids(&db, "stock").await, ["tea"]);
    assert_eq!(ids(&cluster.admin, "notes").await, ["a"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_relay_that_has_lost_the_core_shows_as_lag_and_is_left_if_there_is_another_way() {
    let cluster = cluster(&[]).await;
    let (relay, relay_db, relays_line) =
        distant_edge(&cluster, "relay", Conditions::default()).await;
    relay_db.sync().await.unwrap();
    let (_stuck, stuck) = behind(&cluster, &relay, "stuck", Grant::everything()).await;
    let spare_line = Proxy::start(cluster.core.address, Conditions::default());
    spare_line.partition(true);
    let [near, far] = [relay.address, spare_line.address()].map(|address| address.to_string());
    let (_edge, db) = synced_edge(
        &cluster,
        "edge",
        Grant::everything(),
        &["--upstream", &near, "--upstream", &far],
    )
    .await;

    relays_line.partition(true);
    spare_line.partition(false);
    put(&cluster.admin, "stock", "tea", 1).await;
    eventually("it gets the write another way", async || value(&db, "stock", "tea").await).await;
    let status = stuck.status().await.unwrap();
    assert!(status.lag > Some(Duration::from_secs(2)), "{status:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_edge_carries_on_when_its_own_address_changes_and_when_the_core_is_killed() {
    let mut cluster = cluster(&[]).await;
    let (_edge, db, proxy) = distant_edge(&cluster, "edge", Conditions::default()).await;
    db.sync().await.unwrap();
    proxy.rebind();
    put(&cluster.admin, "stock", "after moving", 1).await;
    eventually("the feed follows it", async || value(&db, "stock", "after moving").await).await;

    cluster.core.kill();
    cluster.core.start();
    put(&cluster.admin, "stock", "after the kill", 1).await;
    eventually("the feed resumes", async || value(&db, "stock", "after the kill").await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_edge_learns_the_cores_new_address_from_the_catalog() {
    let mut cluster = cluster(&[]).await;
    let (mut edge, db) = synced_edge(&cluster, "edge", Grant::everything(), &[]).await;
    let reserved = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    let new = reserved.local_addr().unwrap().to_string();
    cluster.core.stop();
    cluster.core.args.extend(["--advertise".into(), new.clone()]);
    cluster.core.start();
    db.sync().await.unwrap();

    edge.stop();
    cluster.core.stop();
    drop(reserved);
    cluster.core.args = vec!["--listen".into(), new.clone()];
    cluster.core.start();
    edge.start();
    edge.cli().ok(&["sync"]);
    assert_eq!(edge.cli().json(&["status"])[0]["upstream"], new);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_outage_never_costs_an_edge_the_data_that_its_fallback_lacks() {
    let mut cluster = cluster(&[]).await;
    put(&cluster.admin, "stock", "tea", 1).await;
    let (relay, _) = synced_edge(&cluster, "relay", grant("notes", ""), &[]).await;
    let line = Proxy::start(relay.address, Conditions::default());
    line.partition(true);
    let [first, fallback] =
        [cluster.core.address, line.address()].map(|address| address.to_string());
    let (edge, db) = synced_edge(
        &cluster,
        "edge",
        grant("notes stock", ""),
        &["--upstream", &first, "--upstream", &fallback],
    )
    .await;
    line.partition(false);
    let introduced = format!("{fallback} knows this edge");
    eventually("the relay knows the edge", async || edge.log().find(&introduced)).await;
    cluster.core.stop();
    let is_refused = |status: &Status| {
        status.problem.as_ref().is_some_and(|it| it.contains("does not follow stock"))
    };
    status_when(&db, "it has tried the relay", is_refused).await;
    assert_eq!(ids(&db, "stock").await, ["tea"]);
    cluster.core.start();
    db.sync().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_relay_that_will_not_feed_an_edge_still_carries_its_outbox_and_its_complaint() {
    let cluster = cluster(&[]).await;
    let (relay, _) =
        synced_edge(&cluster, "relay", Grant::everything(), &["--follow", "notes"]).await;
    let (edge, db) = behind(&cluster, &relay, "edge", Grant::everything()).await;
    edge.cli().ok(&["follow", "notes", "stock"]);
    eventually("the core hears why", async || {
        let members = cluster.admin.members().await.unwrap().into_iter();
        members
            .filter_map(|member| member.report?.problem)
            .find(|it| it.contains("does not follow stock"))
    })
    .await;
    put(&db, "notes", "a", 1).await;
    eventually("the write arrives", async || value(&cluster.admin, "notes", "a").await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_edge_gives_up_its_data_even_if_its_new_grant_shares_nothing_with_its_relay() {
    let cluster = cluster(&[]).await;
    put(&cluster.admin, "stock", "tea", 1).await;
    let (relay, _) = synced_edge(&cluster, "relay", grant("stock", ""), &[]).await;
    let (edge, db) = behind(&cluster, &relay, "edge", grant("stock", "")).await;
    cluster.admin.set_grant("edge", grant("notes", "")).await.unwrap();
    status_when(&db, "it holds nothing", |status| status.scopes.is_empty()).await;
    db.sync().await.unwrap();
    edge.cli().run(&["get", "stock", "tea"]).fails(6, "grant");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_denial_names_the_grant_that_caused_it() {
    use foreshore_tests::{Cli, grant};

    let mut cluster = cluster(&[]).await;
    let (relay, relay_db) = synced_edge(&cluster, "relay", grant("notes", "notes"), &[]).await;
    let address = relay.address.to_string();
    cluster.client("wide", Grant::everything(), Some(&address)).await;
    cluster.client("narrow", grant("notes/a/", "notes/a/"), Some(&address)).await;
    let upstream = ["--upstream", &address];
    let (till, _) = synced_edge(&cluster, "till", Grant::everything(), &upstream).await;

    let (wide, narrow) = (Cli::new(cluster.path("wide")), Cli::new(cluster.path("narrow")));
    for words in [&["get", "stock", "a"][..], &["put", "stock", "a", "1"], &["watch", "stock"]] {
        wide.run(words).fails(6, r#"the grant of edge "relay""#);
    }
    till.cli().run(&["get", "stock", "a"]).fails(6, r#"its relay "relay""#);
    narrow.run(&["get", "notes", "b"]).fails(6, "it may read notes/a/");

    // The core refuses what was queued under the relay's earlier grant.
    go_offline(&mut cluster, &relay_db).await;
    wide.ok(&["put", "notes", "a", "1"]);
    relay.pause();
    cluster.core.start();
    cluster.admin.set_grant("relay", grant("notes", "")).await.unwrap();
    relay.resume();
    relay_db.sync().await.unwrap();
    assert!(relay.cli().ok(&["outbox", "rejected"]).contains(r#"the grant of edge "relay""#));
}
