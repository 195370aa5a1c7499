//! An edge knows the members that it serves, and no others.

use foreshore::codec::Decode;
use foreshore::feed::{FeedEvent, Follow, MemberClass, Members, ReplicationFilter};
use foreshore::{Bytes, Db, ErrorKind, Grant, Position, Role, Scopes};
use foreshore_net::{Client, Subscription};
use foreshore_protocol::{Context, Reply, Request};
use foreshore_tests::{Cluster, Process, WAIT_LIMIT, eventually, grant};

use crate::scene::*;

const ON_DEMAND: &str = "--clients-on-demand";

fn stock() -> Grant {
    grant("stock", "")
}

/// Whether any file of the node has this text.
pub fn mentions(node: &Process, text: &str) -> bool {
    let mut files = files_in(&node.dir).into_iter().filter_map(|file| std::fs::read(file).ok());
    files.any(|bytes| find(&bytes, text.as_bytes()).is_some())
}

/// How a member fares that comes to `node` with a new connection.
async fn visit(cluster: &Cluster, name: &str, node: &Process) -> Result<(), ErrorKind> {
    let profile = foreshore_net::Profile::load(cluster.path(name)).unwrap();
    let client = Client::new(&profile, vec![node.address.to_string()]);
    let reply = client.request(Request::Namespaces, Context::default(), WAIT_LIMIT).await;
    client.close().await;
    reply.map(drop).map_err(|error| error.kind())
}

async fn wait_until_offline(edge: &Db) {
    status_when(edge, "the edge is offline", |status| !status.connected).await;
}

/// Opens a feed as the edge `name`, which must not be running.
pub async fn open_feed(
    cluster: &Cluster,
    name: &str,
    held: Option<(Position, ReplicationFilter)>,
    members: Members,
) -> (Client, Subscription) {
    let profile = foreshore_net::Profile::load(cluster.path(name)).unwrap();
    let client = Client::new(&profile, vec![cluster.core.address.to_string()]);
    let follow = Follow { wanted: Scopes::all(), held, members, ..Follow::default() };
    let feed =
        client.subscribe(Request::Follow(follow.into()), Context::default(), WAIT_LIMIT).await;
    (client, feed.unwrap())
}

/// The copy that a feed starts with: what the edge then holds, and the keys of the rows as text.
pub async fn take_copy(feed: &mut Subscription) -> ((Position, ReplicationFilter), Vec<String>) {
    let (mut target, mut keys) = (None, Vec::new());
    loop {
        match feed.next().await.unwrap().unwrap() {
            Reply::Feed(FeedEvent::Copy { plan, .. }) => target = Some(plan.target),
            Reply::Feed(FeedEvent::Chunk { position, rows, until, .. }) => {
                let rows = Vec::<(Bytes, Bytes)>::from_bytes(rows).unwrap();
                keys.extend(
                    rows.iter().map(|(key, _)| String::from_utf8_lossy(&key[1..]).into_owned()),
                );
                if until.is_none() {
                    return ((position, target.unwrap()), keys);
                }
            }
            _ => {}
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_edge_that_listens_is_ready_for_clients_in_an_outage_and_knows_of_no_other_edge() {
    let mut cluster = cluster(&[]).await;
    cluster.embedded("stranger-edge", stock()).await.close().await;
    cluster.client("early", stock(), None).await.close().await;
    let (edge, db) = synced_edge(&cluster, "edge", stock(), &[]).await;
    cluster.embedded("stranger-later", stock()).await.close().await;
    cluster.client("stranger-elsewhere", grant("notes", ""), None).await.close().await;
    for name in ["late", "revoked"] {
        cluster.client(name, stock(), None).await.close().await;
    }
    cluster.admin.revoke("revoked").await.unwrap();
    db.sync().await.unwrap();

    cluster.core.stop();
    wait_until_offline(&db).await;
    for name in ["early", "late"] {
        assert_eq!(visit(&cluster, name, &edge).await, Ok(()));
    }
    assert_eq!(visit(&cluster, "revoked", &edge).await, Err(ErrorKind::Denied));
    assert!(mentions(&edge, "member/early") && !mentions(&edge, "stranger"));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_edge_behind_two_relays_is_taken_on_by_both() {
    let cluster = cluster(&[]).await;
    let (region, _) = synced_edge(&cluster, "region", stock(), &[]).await;
    let upstream = ["--upstream", &region.address.to_string()];
    let (town, _) = synced_edge(&cluster, "town", stock(), &upstream).await;
    cluster.embedded("visitor", stock()).await.close().await;
    assert!(!mentions(&region, "visitor") && !mentions(&town, "visitor"));
    assert_eq!(visit(&cluster, "visitor", &town).await, Ok(()));
    assert!(mentions(&region, "member/visitor") && mentions(&town, "member/visitor"));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_edge_stores_nothing_of_a_member_until_it_serves_that_member() {
    let cluster = cluster(&[]).await;
    cluster.embedded("stranger-edge", stock()).await.close().await;
    cluster.admin.create_token("stranger-token", Role::Client, stock()).await.unwrap();
    cluster.client("visitor", stock(), None).await.close().await;
    let (edge, db) = synced_edge(&cluster, "edge", stock(), &[ON_DEMAND]).await;
    cluster.embedded("stranger-later", stock()).await.close().await;
    cluster.admin.revoke("stranger-edge").await.unwrap();
    db.sync().await.unwrap();
    assert!(!mentions(&edge, "stranger") && !mentions(&edge, "visitor"));

    assert_eq!(visit(&cluster, "visitor", &edge).await, Ok(()));
    assert_eq!(visit(&cluster, "stranger-edge", &edge).await, Err(ErrorKind::Denied));
    cluster.client("stranger-elsewhere", grant("notes", ""), None).await.close().await;
    assert_eq!(visit(&cluster, "stranger-elsewhere", &edge).await, Err(ErrorKind::Denied));
    db.sync().await.unwrap();
    assert!(mentions(&edge, "member/visitor") && !mentions(&edge, "stranger"));
}

#[tokio::test(flavor = "multi_thread")]
async fn relays_that_are_cut_off_serve_those_who_came_before_and_those_named_in_advance() {
    let mut cluster = cluster(&[]).await;
    let (mut relay, relay_db) = synced_edge(&cluster, "relay", stock(), &[ON_DEMAND]).await;
    let flags = ["--upstream", &relay.address.to_string(), "--serve", "spare", ON_DEMAND];
    let (mut shop, shop_db) = synced_edge(&cluster, "shop", stock(), &flags).await;
    cluster.client("till", stock(), Some(&shop.address.to_string())).await.close().await;
    for name in ["spare", "newcomer"] {
        cluster.client(name, stock(), None).await.close().await;
    }
    eventually("the shop has saved its till", async || {
        find(&std::fs::read(shop.dir.join("served")).ok()?, b"till")
    })
    .await;
    // What an edge has taken on outlasts a restart, and its next feed.
    for node in [&mut relay, &mut shop] {
        node.stop();
        node.start();
    }
    shop_db.sync().await.unwrap();

    cluster.core.stop();
    wait_until_offline(&relay_db).await;
    for node in [&shop, &relay] {
        assert_eq!(visit(&cluster, "till", node).await, Ok(()));
        assert_eq!(visit(&cluster, "spare", node).await, Ok(()));
    }
    assert_eq!(visit(&cluster, "newcomer", &shop).await, Err(ErrorKind::Unavailable));
    cluster.core.start();
    eventually("it is let in", async || visit(&cluster, "newcomer", &shop).await.ok()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_edge_that_held_every_member_drops_those_that_it_does_not_serve() {
    let mut cluster = cluster(&[]).await;
    cluster.embedded("stranger", stock()).await.close().await;
    cluster.client("till", stock(), None).await.close().await;
    let (mut edge, db) = synced_edge(&cluster, "edge", stock(), &["--serve", "*"]).await;
    assert!(mentions(&edge, "member/stranger"));
    edge.stop();
    edge.args.retain(|arg| arg != "--serve" && arg != "*");
    edge.start();
    db.sync().await.unwrap();
    cluster.core.stop();
    wait_until_offline(&db).await;
    assert_eq!(visit(&cluster, "stranger", &edge).await, Err(ErrorKind::Unavailable));
    assert_eq!(visit(&cluster, "till", &edge).await, Ok(()));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_change_of_members_copies_no_data_and_an_edge_that_names_none_gets_all_that_it_could_serve()
 {
    let cluster = cluster(&[]).await;
    put(&cluster.admin, "stock", "tea", 1).await;
    cluster.embedded("edge", stock()).await.close().await;
    cluster.embedded("other", grant("notes", "")).await.close().await;
    cluster.client("till", stock(), None).await.close().await;
    cluster.client("elsewhere", grant("notes", ""), None).await.close().await;

    let mut held = None;
    for (asked, expected) in [
        (Members::everyone(), &["core", "edge", "other", "till"][..]),
        // From here on it is sent only those that it has not kept.
        (Members::none(), &[]),
        (Members { all: MemberClass::Clients, ..Members::none() }, &["core", "till"]),
        (Members::none().with("till").with("elsewhere"), &["till"]),
        (Members::none().with("till").with("other"), &["other"]),
    ] {
        let is_first = held.is_none();
        let (_client, mut feed) = open_feed(&cluster, "edge", held.take(), asked).await;
        let (now_held, keys) = take_copy(&mut feed).await;
        let members = Vec::from_iter(keys.iter().filter_map(|key| key.strip_prefix("member/")));
        assert_eq!(members, expected);
        assert_eq!(keys.iter().any(|key| key.contains("tea")), is_first, "{keys:?}");
        held = Some(now_held);
    }
}
