//! Reaching a node through its HTTP port when UDP fails, and going back.
//!
//! `tests/python/test_networks.py` puts nginx and a proxy in between.

use std::io::{Read, Write as _};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};

use foreshore::Transport::{Udp, WebSocket};
use foreshore::{Db, ErrorKind, Event, Grant, Put, Scope, SignIn, Transport, Watch};
use foreshore_net::{Client, Profile};
use foreshore_tests::{Cluster, Conditions, Proxy, TestIssuer, WAIT_LIMIT, eventually, grant};
use futures::TryStreamExt;

use crate::scene::*;

/// A core whose tickets lead through a proxy for UDP, and straight to its HTTP port.
struct Site {
    cluster: Cluster,
    udp: Proxy,
    http: SocketAddr,
}

impl Site {
    async fn start(args: &[&str]) -> Self {
        let listen = UdpSocket::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let http = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let udp = Proxy::start(listen, Conditions::default());
        let [listen, front, port] = [listen, udp.address(), http].map(|it| it.to_string());
        let flags = ["--listen", &listen, "--advertise", &front, "--http", &port];
        Self { cluster: cluster(&[&flags[..], args].concat()).await, udp, http }
    }

    fn url(&self) -> String {
        format!("ws://{}", self.http)
    }

    /// A new member's profile, which is enrolled over UDP.
    async fn profile(&self, name: &str) -> Profile {
        self.cluster.client(name, Grant::everything(), None).await.close().await;
        Profile::load(self.cluster.path(name)).unwrap()
    }

    /// The status that answers a request with these headers, and its connection.
    fn get(&self, path: &str, headers: &str) -> (u16, TcpStream) {
        let (mut stream, mut start) = (TcpStream::connect(self.http).unwrap(), [0; 12]);
        stream.set_read_timeout(Some(WAIT_LIMIT)).unwrap();
        let request = format!("GET {path} HTTP/1.1\r\nHost: {}\r\n{headers}\r\n", self.http);
        stream.write_all(request.as_bytes()).unwrap();
        stream.read_exact(&mut start).unwrap();
        (String::from_utf8_lossy(&start[9..]).parse().unwrap(), stream)
    }

    /// As a page of another site would ask.
    fn upgrade(&self) -> (u16, TcpStream) {
        let headers = "Origin: https://app.example\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
                       Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n";
        self.get("/v1/connect", headers)
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn with_udp_blocked_members_join_users_sign_in_and_an_edge_copies() {
    let site = Site::start(&[]).await;
    let (cluster, provider) = (&site.cluster, TestIssuer::start().await);
    cluster.admin.add_issuer(provider.new_issuer("idp", grant("stock", ""))).await.unwrap();
    fill(&cluster.admin, "stock", "item", 2_000, 1_000).await;
    site.udp.partition(true);

    let client = cluster.client("client", Grant::everything(), None).await;
    put(&client, "stock", "by-client", 1).await;
    assert_eq!(client.status().await.unwrap().client_transport, Some(WebSocket));

    let (daemon, edge) = synced_edge(cluster, "edge", Grant::everything(), &[]).await;
    assert_eq!(items(&edge, "stock").await, items(&cluster.admin, "stock").await);
    let status = daemon.cli().json(&["status"]).remove(0);
    assert_eq!(status["upstream"], site.url());
    assert_eq!([&status["transport"], &status["client_transport"]], ["websocket", "udp"]);

    let url = cluster.admin.cluster_url().await.unwrap();
    let sign_in = SignIn::with_token(url, provider.token("ann"));
    let user = Db::sign_in_within(sign_in, WAIT_LIMIT).await.unwrap();
    assert_eq!(value(&user, "stock", "by-client").await.as_deref(), Some("1"));
    assert!(site.udp.disturbed() > 0 && site.udp.bytes_up() == 0);

    // A watch stays on its WebSocket, and must still end when its user signs out.
    let mut events = user.watch(Watch::new(Scope::new("stock", ""))).await.unwrap();
    site.udp.partition(false);
    status_when(&user, "the user moves", |it| it.client_transport == Some(Udp)).await;
    user.close().await;
    let ending = async { while let Ok(Some(_)) = events.try_next().await {} };
    tokio::time::timeout(WAIT_LIMIT, ending).await.expect("the watch ends");
}

#[tokio::test(flavor = "multi_thread")]
async fn connections_leave_udp_and_return_to_it_and_no_write_or_event_is_lost() {
    let site = Site::start(&[]).await;
    let client = site.cluster.client("client", Grant::everything(), None).await;
    let edge = site.cluster.embedded("edge", Grant::everything()).await;
    let mut events = client.watch(Watch::new(Scope::new("stock", ""))).await.unwrap();

    let is_done = AtomicBool::new(false);
    let writing = async {
        let mut positions = Vec::new();
        while !is_done.load(Ordering::Relaxed) {
            let id = positions.len().to_string();
            let written = client.write(Put::new("stock", id.as_str(), "1")).await.unwrap();
            positions.push(written.position);
            put(&edge, "notes", &id, 1).await;
        }
        positions
    };
    let both_use = async |transport: Transport| {
        status_when(&client, "the client moves", |it| it.client_transport == Some(transport)).await;
        status_when(&edge, "the edge moves", |it| it.transport == Some(transport)).await;
    };
    let switching = async {
        both_use(Udp).await;
        site.udp.partition(true);
        both_use(WebSocket).await;
        site.udp.partition(false);
        both_use(Udp).await;
        is_done.store(true, Ordering::Relaxed);
    };
    let (positions, ()) = tokio::join!(writing, switching);

    let mut seen = Vec::new();
    while seen.len() < positions.len() {
        let event = tokio::time::timeout(WAIT_LIMIT, events.try_next()).await.unwrap().unwrap();
        if let Event::Commit(commit) = event.unwrap() {
            seen.push(commit.position);
        }
    }
    assert_eq!(seen, positions);
    edge.sync().await.unwrap();
    for ns in ["stock", "notes"] {
        let held = items(&site.cluster.admin, ns).await;
        assert_eq!((held.len(), items(&edge, ns).await), (positions.len(), held));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_websocket_changes_nothing_about_who_is_trusted() {
    let (site, other) = (Site::start(&[]).await, Site::start(&[]).await);
    let profile = site.profile("client").await;
    let misled = Client::new(&profile, vec![other.url()]).connect(WAIT_LIMIT).await.unwrap_err();
    assert!(misled.kind() == ErrorKind::Denied && misled.message().contains("another cluster"));

    let client = Client::new(&profile, vec![site.url()]);
    let session = client.connect(WAIT_LIMIT).await.unwrap();
    site.cluster.core.cli().ok(&["member", "revoke", "client"]);
    assert_eq!(session.closed().await.kind(), ErrorKind::Denied);
    assert_eq!(client.connect(WAIT_LIMIT).await.unwrap_err().kind(), ErrorKind::Denied);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_peer_hears_why_its_websocket_has_ended() {
    let mut site = Site::start(&[]).await;
    let client = Client::new(&site.profile("client").await, vec![site.url()]);
    let session = client.connect(WAIT_LIMIT).await.unwrap();
    site.cluster.core.stop();
    let cause = session.closed().await;
    assert!(cause.message().contains("is stopping"), "{cause}");

    site.cluster.core.start();
    let session = client.connect(WAIT_LIMIT).await.unwrap();
    site.cluster.core.kill();
    let cause = session.closed().await;
    let expected = format!("{}: the connection was lost", site.url());
    assert!(cause.message().starts_with(&expected), "{cause}");
}

#[tokio::test(flavor = "multi_thread")]
async fn one_member_gets_only_half_of_the_websockets_that_the_budget_allows() {
    // This budget has room for 256 connections, or 128 WebSockets.
    let site = Site::start(&["--memory-budget", "64MiB"]).await;
    let (greedy, other) = (site.profile("greedy").await, site.profile("other").await);
    let mut held = Vec::new();
    let refusal = loop {
        match Client::new(&greedy, vec![site.url()]).connect(WAIT_LIMIT).await {
            Ok(session) => held.push(session),
            Err(refusal) => break refusal,
        }
    };
    assert!((60..=64).contains(&held.len()), "{refusal} after {}", held.len());
    assert!(refusal.retry_after().is_some() && refusal.message().contains("greedy"), "{refusal}");
    Client::new(&other, vec![site.url()]).connect(WAIT_LIMIT).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn websockets_that_never_greet_are_limited_and_closed_and_keep_out_nobody_else() {
    // This budget has room for 128 WebSockets, and so for 64 that have not greeted.
    let site = Site::start(&["--memory-budget", "64MiB"]).await;
    let profile = site.profile("client").await;
    assert_eq!(site.get("/v1/connect", "").0, 400);

    let mut held = Vec::new();
    let refusal = loop {
        match site.upgrade() {
            (101, stream) if held.len() < 200 => held.push(stream),
            (status, _) => break status,
        }
    };
    assert!(refusal == 503 && held.len() >= 64, "{refusal} after {}", held.len());
    assert_eq!(site.get("/health", "").0, 200);
    let over_udp = Client::new(&profile, vec![site.cluster.core.address.to_string()]);
    over_udp.connect(WAIT_LIMIT).await.unwrap();

    for mut stream in held {
        stream.read_to_end(&mut Vec::new()).expect("the node closes it");
    }
    let client = Client::new(&profile, vec![site.url()]);
    eventually("there is room again", async || client.connect(WAIT_LIMIT).await.ok()).await;
}
