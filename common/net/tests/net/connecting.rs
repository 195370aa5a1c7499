use std::collections::HashSet;
use std::fs;
use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use foreshore_model::ErrorKind::{Denied, Internal, Invalid, Unavailable};
use foreshore_model::{Error, Result, Role};
use foreshore_net::{Client, FrameReader, FrameWriter, Listener, MAX_FRAME, Profile, Session};
use foreshore_protocol::{Greeting, Hello, PROTOCOL, ZSTD};
use futures::future::try_join_all;
use quinn::ConnectionError;
use serde::Serialize;
use tokio::runtime::Builder;

use crate::cluster::{
    Cluster, LONG, SHORT, TIME, any_port, assert_fails, connect, connected, next_handshake,
    round_trip, welcome,
};

/// Connects to a node that must never hear a hello.
async fn connect_in_vain(client: &Client, listener: &Listener) -> Result<Session> {
    tokio::select! {
        outcome = client.connect(LONG) => outcome,
        _ = next_handshake(listener) => panic!("the handshake succeeded"),
    }
}

/// What a node that welcomes everyone answers to `hello`.
async fn answer_to(hello: impl Serialize) -> Greeting {
    let cluster = Cluster::new();
    let listener = cluster.listen(Role::Core);
    let address = listener.address();
    tokio::spawn(async move { welcome(&listener).await.closed().await });
    let (send, receive) = cluster.bare_connection(address).await.open_bi().await.unwrap();
    FrameWriter::new(send, false).send(&hello).await.unwrap();
    FrameReader::new(receive).next().await.unwrap().unwrap()
}

/// A port that is held, and never answers.
fn silent() -> (UdpSocket, SocketAddr) {
    let socket = UdpSocket::bind(any_port()).unwrap();
    let address = socket.local_addr().unwrap();
    (socket, address)
}

#[tokio::test]
async fn callers_share_one_session_that_keeps_the_nodes_time() {
    let cluster = Cluster::new();
    let listener = cluster.listen(Role::Edge);
    let address = format!("localhost:{}", listener.address().port());
    let client = Client::new(&cluster.profile(Role::Client), vec![address]);
    assert!(client.session().is_none());

    let callers = try_join_all((0..20).map(|_| client.connect(LONG)));
    let welcoming = async { next_handshake(&listener).await.welcome(Role::Edge, TIME).await };
    let (sessions, accepted) = tokio::try_join!(callers, welcoming).unwrap();
    assert!(accepted.compress);
    let welcome = sessions[0].welcome();
    assert_eq!((welcome.role, welcome.max_frame as usize), (Role::Edge, MAX_FRAME));
    assert_eq!(
        welcome.capabilities,
        [
            ZSTD,
            foreshore_protocol::NOTICES,
            foreshore_protocol::SUBTREES,
            foreshore_protocol::FILLS_PREVIOUS,
            foreshore_protocol::SESSIONS,
            foreshore_protocol::STREAM_CREDIT,
            foreshore_protocol::SERVED_MEMBERS,
            foreshore_protocol::PATCHES,
            foreshore_protocol::ROW_FILTERS,
            foreshore_protocol::TEXT_INDEXES,
            foreshore_protocol::USERS
        ]
    );
    assert!((TIME..TIME + LONG).contains(&sessions[0].now()));

    sessions[0].close();
    assert!(client.session().is_none());
    assert_fails::<()>(Err(sessions[19].closed().await), Unavailable, "closed");
}

#[tokio::test]
async fn a_silent_address_is_named_along_with_udp() {
    let (_held, address) = silent();
    let outcome = Cluster::new().client(address).connect(SHORT).await;
    assert_fails(outcome, Unavailable, &format!("UDP from {address}"));
}

#[tokio::test]
async fn what_is_not_an_address_is_refused() {
    let profile = Cluster::new().profile(Role::Client);
    for address in ["localhost", "localhost:", ":7400", "::1", "127.0.0.1:0", "udp://localhost:1"] {
        let outcome = Client::new(&profile, vec![address.into()]).connect(LONG).await;
        assert_fails(outcome, Invalid, "HOST:PORT");
    }
    assert_fails(Client::new(&profile, Vec::new()).connect(LONG).await, Invalid, "no address");
}

#[tokio::test]
async fn a_client_gets_past_silent_and_busy_addresses() {
    let cluster = Cluster::new();
    let ((_held, silent), busy) = (silent(), cluster.listen(Role::Edge));
    let listener = cluster.listen(Role::Core);
    let addresses = [silent, busy.address(), listener.address()].map(|at| at.to_string());
    tokio::spawn(async move {
        while let Some(arrival) = busy.accept().await {
            arrival.refuse();
        }
    });
    let profile = cluster.profile(Role::Client);
    let only_busy = Client::new(&profile, vec![addresses[1].clone()]);
    assert_fails(only_busy.connect(LONG).await, Unavailable, "busy");

    let client = Client::new(&profile, addresses.into());
    let _connection = connect(&client, &listener).await;
    assert_eq!(client.session().unwrap().address(), listener.address());
}

#[tokio::test]
async fn new_addresses_reach_an_attempt_under_way() {
    let cluster = Cluster::new();
    let ((_held, address), listener) = (silent(), cluster.listen(Role::Core));
    let client = cluster.client(address);
    assert_fails(client.connect(SHORT).await, Unavailable, "UDP");
    client.set_addresses(vec![listener.address().to_string()]);
    round_trip(&client, &connect(&client, &listener).await).await;
}

#[tokio::test]
async fn a_silent_node_gets_fresh_handshakes_instead_of_a_backoff() {
    let socket = tokio::net::UdpSocket::bind(any_port()).await.unwrap();
    let client = Cluster::new().client(socket.local_addr().unwrap());
    let listening = async {
        let (mut packet, mut ids) = ([0; 2_000], HashSet::new());
        // An initial packet's connection id starts at its seventh byte. A repeat has the same one.
        // The first flight of each handshake is two packets.
        for _ in 0..4 {
            socket.recv(&mut packet).await.unwrap();
            ids.insert(packet[6..14].to_vec());
        }
        ids.len()
    };
    tokio::select! {
        outcome = client.connect(LONG) => panic!("{outcome:?}"),
        handshakes = listening => assert_eq!(handshakes, 2),
    }
}

#[tokio::test]
async fn a_node_of_another_cluster_is_untrusted() {
    let stranger = Cluster::new().listen(Role::Core);
    let client = Cluster::new().client(stranger.address());
    let outcome = connect_in_vain(&client, &stranger).await;
    assert_fails(outcome, Denied, "untrusted: its certificate is from another cluster");
}

#[tokio::test]
async fn a_strangers_certificate_is_refused_and_the_node_serves_on() {
    let (cluster, other) = (Cluster::new(), Cluster::new());
    let listener = cluster.listen(Role::Core);
    other.profile(Role::Admin);
    fs::copy(cluster.path("core/ca.pem"), other.path("admin/ca.pem")).unwrap();
    let profile = Profile::load(other.path("admin")).unwrap();
    let stranger = Client::new(&profile, vec![listener.address().to_string()]);
    assert_fails(connect_in_vain(&stranger, &listener).await, Denied, "refused our certificate");

    let client = cluster.client(listener.address());
    round_trip(&client, &connect(&client, &listener).await).await;
}

#[tokio::test]
async fn only_cores_and_edges_can_serve() {
    let cluster = Cluster::new();
    assert_fails(Listener::bind(any_port(), &cluster.profile(Role::Admin)), Invalid, "admin");

    // What counts is the certificate, whatever the profile claims.
    let record = cluster.path("admin/profile.json");
    fs::write(&record, fs::read_to_string(&record).unwrap().replace("admin", "core")).unwrap();
    let profile = Profile::load(cluster.path("admin")).unwrap();
    let pretender = Listener::bind(any_port(), &profile).unwrap();
    let client = cluster.client(pretender.address());
    assert_fails(connect_in_vain(&client, &pretender).await, Denied, "untrusted");
}

#[tokio::test]
async fn a_refusal_reaches_the_client_as_it_is() {
    let cluster = Cluster::new();
    let listener = cluster.listen(Role::Core);
    let client = cluster.client(listener.address());
    let refusal = Error::denied("member \"client\" is revoked");
    let refusing = async { next_handshake(&listener).await.refuse(refusal.clone()).await };
    assert_eq!(tokio::join!(client.connect(LONG), refusing).0.unwrap_err(), refusal);
}

#[tokio::test]
async fn a_hello_is_met_halfway_or_refused_with_the_cause() {
    let hello = |protocol, capability: &str| Hello {
        protocol,
        capabilities: vec![capability.into()],
        enrol: None,
        user: None,
    };
    let Greeting::Welcome(welcome) = answer_to(hello(PROTOCOL + 1, "telepathy")).await else {
        panic!("a later release was refused")
    };
    assert_eq!((welcome.protocol, welcome.capabilities.len()), (PROTOCOL, 0));

    for (greeting, cause) in [
        (answer_to(hello(0, ZSTD)).await, "protocol 0 is unknown"),
        (answer_to(hello(PROTOCOL, &"x".repeat(20_000))).await, "over the limit"),
        (answer_to("good morning").await, "malformed"),
    ] {
        let Greeting::Refused(error) = greeting else { panic!("{greeting:?}") };
        assert_fails::<()>(Err(error), Invalid, cause);
    }
}

#[tokio::test]
async fn a_port_is_in_use_until_its_listener_closes() {
    let cluster = Cluster::new();
    let (listener, profile) = (cluster.listen(Role::Core), cluster.profile(Role::Core));
    let address = listener.address();
    let taken = format!("{address}: the UDP port is in use");
    assert_fails(Listener::bind(address, &profile), Internal, &taken);

    let client = cluster.client(address);
    let connection = connect(&client, &listener).await;
    let session = client.session().unwrap();
    listener.close().await;
    drop(connection);
    assert!(listener.accept().await.is_none());
    assert_fails::<()>(Err(session.closed().await), Unavailable, "is stopping");

    let listener = Listener::bind(address, &profile).unwrap();
    round_trip(&client, &connect(&client, &listener).await).await;
}

#[tokio::test]
async fn a_stream_that_is_not_read_holds_only_the_window_that_the_node_chose() {
    let cluster = Cluster::new();
    let mut listener = cluster.listen(Role::Core);
    assert_eq!(listener.limit_stream_window(0), 1 << 20);
    assert_eq!(listener.limit_stream_window(u64::MAX), 6 << 20);
    assert_eq!(listener.limit_stream_window(2 << 20), 2 << 20);
    let flooding = async {
        let connection = cluster.bare_connection(listener.address()).await;
        let (send, receive) = connection.open_bi().await.unwrap();
        let hello = Hello { protocol: PROTOCOL, capabilities: Vec::new(), enrol: None, user: None };
        FrameWriter::new(send, false).send(&hello).await.unwrap();
        FrameReader::new(receive).next::<Greeting>().await.unwrap();
        // A second stream is granted together with the connection's full window.
        let (mut send, _) = connection.open_bi().await.unwrap();
        send.write(&vec![0; 8 << 20]).await.unwrap()
    };
    assert_eq!(tokio::join!(flooding, welcome(&listener)).0, 2 << 20);
}

#[test]
fn a_node_that_was_killed_resets_its_old_clients() {
    let runtime = || Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let (doomed, lasting, cluster) = (runtime(), runtime(), Cluster::new());
    let listener = doomed.block_on(async { cluster.listen(Role::Core) });
    let (address, client) = (listener.address(), cluster.client(listener.address()));
    let node = doomed.spawn(async move { welcome(&listener).await.closed().await });
    let session = lasting.block_on(client.connect(LONG)).unwrap();
    drop((node, doomed));

    lasting.block_on(async {
        let listener = Listener::bind(address, &cluster.profile(Role::Core)).unwrap();
        assert_fails::<()>(Err(session.closed().await), Unavailable, "restarted");
        round_trip(&client, &connect(&client, &listener).await).await;
    });
}

#[test]
fn a_node_that_dies_before_its_greeting_is_reached_when_it_returns() {
    let runtime = || Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let (doomed, lasting, cluster) = (runtime(), runtime(), Cluster::new());
    let listener = doomed.block_on(async { cluster.listen(Role::Core) });
    let (address, client) = (listener.address(), cluster.client(listener.address()));
    let connecting = lasting.spawn(async move { client.connect(LONG).await });
    let handshake = doomed.block_on(next_handshake(&listener));
    drop((doomed, handshake, listener));

    lasting.block_on(async {
        // Whatever answers next knows nothing of that handshake, and has other keys for resets.
        let listener = Listener::bind(address, &cluster.profile(Role::Edge)).unwrap();
        let _connection = welcome(&listener).await;
        connecting.await.unwrap().unwrap();
    });
}

#[tokio::test]
async fn a_client_that_closes_and_exits_is_not_left_to_time_out() {
    let cluster = Cluster::new();
    let listener = cluster.listen(Role::Core);
    let client = cluster.client(listener.address());
    let process = std::thread::spawn(move || {
        Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            client.connect(Duration::MAX).await.unwrap();
            client.close().await;
        });
    });
    let cause = welcome(&listener).await.closed().await;
    assert!(matches!(cause, ConnectionError::ApplicationClosed(_)), "{cause}");
    process.join().unwrap();
}

#[tokio::test]
async fn dropping_the_last_client_closes_the_connection() {
    let (client, connection) = connected().await;
    round_trip(&client, &connection).await;
    drop(client);
    let cause = tokio::time::timeout(LONG, connection.closed()).await.unwrap();
    assert!(matches!(cause, ConnectionError::ApplicationClosed(_)), "{cause}");
}
