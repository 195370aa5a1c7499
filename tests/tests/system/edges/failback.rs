//! Edges that move back to an upstream that they prefer.

use super::*;

/// A relay that has been stopped. It starts again on the same port.
async fn stopped_relay(cluster: &Cluster, name: &str) -> Process {
    let (mut relay, _) = synced_edge(cluster, name, Grant::everything(), &[]).await;
    relay.stop();
    relay
}

/// An edge that prefers these relays, and meanwhile follows the core.
async fn edge_on_its_fallback(cluster: &Cluster, relays: &[&Process]) -> (Process, Db) {
    let nodes = relays.iter().copied().chain([&cluster.core]);
    let flags = Vec::from_iter(nodes.map(|node| format!("--upstream={}", node.address)));
    let flags = Vec::from_iter(flags.iter().map(String::as_str));
    let (edge, db) = synced_edge(cluster, "edge", Grant::everything(), &flags).await;
    wait_until_fed_by(&db, &cluster.core).await;
    (edge, db)
}

async fn wait_until_fed_by(edge: &Db, node: &Process) {
    let address = Some(node.address.to_string());
    status_when(edge, "it follows that node", |status| status.upstream == address).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_edge_returns_to_its_relay_with_no_gap_and_leaves_it_again_if_it_stops() {
    let cluster = cluster(&[]).await;
    let mut relay = stopped_relay(&cluster, "relay").await;
    let (edge, db) = edge_on_its_fallback(&cluster, &[&relay]).await;
    let (mut before, mut count) = (db.status().await.unwrap(), 0);

    relay.start();
    let preferred = Some(relay.address.to_string());
    eventually("it has moved back", async || {
        count += 1;
        // The edge forwards a serial write, and so needs its upstream for each.
        put(&db, "stock", "count", count).await;
        assert_eq!(value(&db, "stock", "count").await, Some(count.to_string()));
        let status = db.status().await.unwrap();
        assert!(status.connected && status.scopes == before.scopes, "{status:?}");
        assert!(status.position.unwrap().seq >= before.position.unwrap().seq);
        before = status;
        (before.upstream == preferred).then_some(())
    })
    .await;
    put(&cluster.admin, "stock", "after the move", 1).await;
    db.sync().await.unwrap();
    assert_eq!(ids(&db, "stock").await, ["after the move", "count"]);
    assert!(!edge.log().contains("not connected"), "{}", edge.log());

    relay.stop();
    wait_until_fed_by(&db, &cluster.core).await;
}

/// Has the edge's first choice come back with the flags that `unfit` gives for the edge's address,
/// and then its second choice.
async fn assert_passes_over(unfit: impl FnOnce(String) -> [String; 2]) {
    let cluster = cluster(&[]).await;
    put(&cluster.admin, "stock", "tea", 1).await;
    let mut first = stopped_relay(&cluster, "first").await;
    let mut second = stopped_relay(&cluster, "second").await;
    let (edge, db) = edge_on_its_fallback(&cluster, &[&first, &second]).await;

    first.args.extend(unfit(edge.address.to_string()));
    first.start();
    first.db().await.sync().await.unwrap();
    second.start();
    wait_until_fed_by(&db, &second).await;
    let has_followed = |node: &Process| edge.log().contains(&format!("following {}", node.address));
    assert!(has_followed(&second) && !has_followed(&first), "{}", edge.log());
    assert_eq!(ids(&db, "stock").await, ["tea"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_edge_does_not_move_back_to_a_relay_that_lacks_some_of_its_scopes() {
    assert_passes_over(|_| ["--follow".into(), "notes".into()]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_edge_does_not_move_back_to_a_relay_that_it_feeds() {
    assert_passes_over(|edge| ["--upstream".into(), edge]).await;
}
