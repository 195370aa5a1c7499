//! Many connections to one node: its limit, revoking one member among them, and their return.

use std::time::Duration;

use foreshore::{Db, Error, ErrorKind, Grant, Role};
use foreshore_net::{Backoff, Client, Profile, Roaming, Sockets};
use foreshore_protocol::Request;
use foreshore_tests::{Cluster, Cores, WAIT_LIMIT};
use futures::future::join_all;

use crate::scene::{cluster, put, status_when, value};

/// A new member that has not connected.
async fn enrol(cluster: &Cluster, name: &str, role: Role) -> Profile {
    let ticket = cluster.ticket(name, role, Grant::everything()).await.parse().unwrap();
    Profile::enrol(cluster.path(name), &ticket, &[], None, WAIT_LIMIT).await.unwrap()
}

/// Adds connections of one member to `clients`, until one is refused.
async fn connect_until_refused(profile: &Profile, clients: &mut Vec<Client>) -> Error {
    let sockets = Sockets::default();
    loop {
        let client = Client::new(profile, profile.addresses().to_vec());
        client.share_sockets(&sockets);
        match client.connect(WAIT_LIMIT).await {
            Ok(_) => clients.push(client),
            Err(refusal) => return refusal,
        }
        assert!(clients.len() < 64, "the node has taken more than its limit");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_node_says_when_to_come_back_and_still_lets_administrators_and_cores_in() {
    let cluster = cluster(&["--memory-budget", "16MiB"]).await;
    let mut clients = Vec::new();
    let greedy = enrol(&cluster, "greedy", Role::Client).await;
    let mut refusal = connect_until_refused(&greedy, &mut clients).await;
    assert!((30..=32).contains(&clients.len()), "{}", clients.len());
    assert!(refusal.message().contains("for other members"), "{refusal}");
    while !refusal.message().contains("is full, with the 64 connections") {
        let next = enrol(&cluster, &format!("after-{}", clients.len()), Role::Client).await;
        refusal = connect_until_refused(&next, &mut clients).await;
    }
    assert_eq!(refusal.kind(), ErrorKind::Unavailable);
    assert!(refusal.message().contains("raise its --memory-budget"), "{refusal}");
    assert!(refusal.retry_after() >= Some(Duration::from_secs(1)));

    let ticket = cluster.ticket("operator", Role::Admin, Grant::default()).await;
    let operator = Db::login(&ticket, cluster.path("operator"), None).await.unwrap();
    put(&operator, "stock", "tea", 1).await;
    let edge = cluster.edge("edge", Grant::everything(), &[]).await;
    let db = edge.db().await;
    status_when(&db, "the edge says why it is not connected", |status| {
        status.problem.as_ref().is_some_and(|it| it.contains("is full"))
    })
    .await;
    let mut cores = Cores::around(cluster).await;
    let standby = cores.add(&["--standby"]).await;
    assert_eq!(value(&cores[standby].db().await, "stock", "tea").await.unwrap(), "1");

    join_all(clients.iter().map(Client::close)).await;
    db.sync().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_revocation_closes_the_connections_of_that_member_and_no_others() {
    let cluster = cluster(&[]).await;
    let mut sessions = Vec::new();
    for number in 0..3 {
        let profile = enrol(&cluster, &format!("till-{number}"), Role::Client).await;
        for _ in 0..2 {
            let client = Client::new(&profile, profile.addresses().to_vec());
            sessions.push(client.connect(WAIT_LIMIT).await.unwrap());
        }
    }
    cluster.admin.revoke("till-1").await.unwrap();
    for revoked in sessions.drain(2..4) {
        let cause = tokio::time::timeout(WAIT_LIMIT, revoked.closed()).await.unwrap();
        assert_eq!(cause.kind(), ErrorKind::Denied);
    }
    for session in sessions {
        session.request(Request::Status, WAIT_LIMIT).await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn edges_are_given_turns_and_all_return_to_a_core_that_was_killed() {
    let mut cluster = cluster(&[]).await;
    let (profile, sockets) = (enrol(&cluster, "edge", Role::Edge).await, Sockets::default());
    let mut fleet = Vec::new();
    for turn in 0..150 {
        let client = Client::for_edge(&profile, profile.addresses().to_vec(), Roaming::Never);
        client.share_sockets(&sockets);
        let session = client.connect(WAIT_LIMIT).await.unwrap();
        assert_eq!(session.turn(), Duration::from_millis(2 * turn));
        fleet.push((client, session));
    }

    cluster.core.kill();
    cluster.core.start();
    let returning = join_all(fleet.into_iter().map(|(client, session)| async move {
        let (mut cause, mut backoff) = (session.closed().await, Backoff::default());
        loop {
            backoff.wait(&cause).await;
            match client.request(Request::Status, Default::default(), WAIT_LIMIT).await {
                Ok(_) => return client,
                Err(error) => cause = error,
            }
        }
    }));
    let returning = tokio::time::timeout(WAIT_LIMIT, returning);
    let (fleet, ()) = tokio::join!(returning, put(&cluster.admin, "stock", "tea", 1));
    let mut turns = Vec::from_iter(fleet.unwrap().iter().map(|it| it.session().unwrap().turn()));
    turns.sort();
    turns.dedup();
    assert_eq!(turns.len(), 150);
}
