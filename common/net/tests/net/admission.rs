//! What a node can tell its callers about when to come, and how much they may open.

use std::time::Duration;

use foreshore_model::ErrorKind::Unavailable;
use foreshore_model::{Error, ErrorKind, Role, msgpack};
use foreshore_net::{Client, Listener, Roaming, Sockets, close_with};
use foreshore_protocol::{Context, Request};
use serde::Deserialize;

use crate::cluster::{
    Cluster, LONG, SHORT, TIME, assert_fails, connect, next_handshake, round_trip, welcome,
};

const HOUR: Duration = Duration::from_hours(1);

fn edge(cluster: &Cluster, listener: &Listener) -> Client {
    let addresses = vec![listener.address().to_string()];
    Client::for_edge(&cluster.profile(Role::Edge), addresses, Roaming::Never)
}

/// Welcomes `client` with a turn of an hour, and then cuts it off.
async fn lose_with_a_late_turn(client: &Client, listener: &Listener) {
    let welcoming = async {
        let mut handshake = next_handshake(listener).await;
        handshake.turn_ms = Some(HOUR.as_millis() as u32);
        handshake.welcome(Role::Core, TIME).await
    };
    let (session, accepted) = tokio::try_join!(client.connect(LONG), welcoming).unwrap();
    assert_eq!(session.turn(), HOUR);
    close_with(&accepted.connection, &Error::unavailable("the node is stopping"));
    session.closed().await;
}

#[tokio::test]
async fn an_edge_connects_again_in_its_turn_and_a_client_at_once() {
    let cluster = Cluster::new();
    let listener = cluster.listen(Role::Core);
    let (edge, client) = (edge(&cluster, &listener), cluster.client(listener.address()));
    lose_with_a_late_turn(&edge, &listener).await;
    assert_fails(edge.connect(SHORT).await, Unavailable, "waiting for its turn");

    lose_with_a_late_turn(&client, &listener).await;
    assert_eq!((edge.turn(), client.turn()), (HOUR, Duration::ZERO));
    round_trip(&client, &connect(&client, &listener).await).await;
}

#[tokio::test]
async fn a_client_stays_away_for_as_long_as_it_is_told() {
    let cluster = Cluster::new();
    let listener = cluster.listen(Role::Core);
    let client = cluster.client(listener.address());
    let full = Error::unavailable("the node is full").with_retry_after(HOUR);
    let refusing = async { next_handshake(&listener).await.refuse(full.clone()).await };
    let refusal = tokio::join!(client.connect(LONG), refusing).0.unwrap_err();
    assert_eq!(refusal.retry_after(), Some(HOUR));
    // Had it dialled, it would have met silence.
    assert_eq!(client.connect(SHORT).await.unwrap_err(), full);
}

#[test]
fn a_peer_that_knows_nothing_of_a_time_to_come_back_reads_the_rest() {
    #[derive(Deserialize)]
    struct PlainError {
        kind: ErrorKind,
        message: String,
    }
    let full = msgpack::to_vec(&Error::unavailable("full").with_retry_after(HOUR)).unwrap();
    let read: PlainError = rmp_serde::from_slice(&full).unwrap();
    assert_eq!((read.kind, read.message.as_str()), (Unavailable, "full"));

    let plain = msgpack::to_vec(&Error::unavailable("x")).unwrap();
    assert_eq!(plain, b"\x82\xa4kind\xabunavailable\xa7message\xa1x");
}

#[tokio::test]
async fn a_client_that_is_shed_tries_again_by_itself() {
    let cluster = Cluster::new();
    let listener = cluster.listen(Role::Core);
    let client = cluster.client(listener.address());
    let serving = async {
        let arrival = listener.accept().await.unwrap();
        assert!(arrival.is_urgent());
        arrival.shed();
        welcome(&listener).await
    };
    tokio::join!(client.connect(LONG), serving).0.unwrap();
}

#[tokio::test]
async fn a_new_edge_that_is_shed_learns_that_the_node_is_busy() {
    let cluster = Cluster::new();
    let listener = cluster.listen(Role::Core);
    let edge = edge(&cluster, &listener);
    let shedding = async {
        let arrival = listener.accept().await.unwrap();
        assert!(!arrival.is_urgent());
        arrival.shed();
    };
    assert_fails(tokio::join!(edge.connect(LONG), shedding).0, Unavailable, "busy");
}

#[tokio::test]
async fn a_client_starts_with_a_few_streams_and_gets_more_as_it_uses_them() {
    let cluster = Cluster::new();
    let listener = cluster.listen(Role::Core);
    let client = cluster.client(listener.address());
    let welcoming = async { next_handshake(&listener).await.welcome(Role::Core, TIME).await };
    let (_, mut accepted) = tokio::try_join!(client.connect(LONG), welcoming).unwrap();
    let subscribe = |timeout| client.subscribe(Request::Status, Context::default(), timeout);

    let (mut near, mut far) = (Vec::new(), Vec::new());
    while let Ok(subscription) = subscribe(SHORT).await {
        near.push(subscription);
    }
    assert!(near.len() <= 16, "{}", near.len());
    let opening = async {
        while near.len() < 1_000 {
            near.push(subscribe(LONG).await.unwrap());
        }
    };
    let accepting = async {
        while far.len() < 1_000 {
            far.push(accepted.next_stream().await.unwrap());
        }
    };
    tokio::join!(opening, accepting);
}

#[tokio::test]
async fn clients_can_share_a_socket() {
    let cluster = Cluster::new();
    let (listener, sockets) = (cluster.listen(Role::Core), Sockets::default());
    let [first, second] = [(); 2].map(|()| cluster.client(listener.address()));
    first.share_sockets(&sockets);
    second.share_sockets(&sockets);
    let ends = [connect(&first, &listener).await, connect(&second, &listener).await];
    assert_eq!(ends[0].remote_address(), ends[1].remote_address());
    first.close().await;
    round_trip(&second, &ends[1]).await;
}
