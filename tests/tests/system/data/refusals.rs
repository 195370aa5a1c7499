//! Each way of getting in wrongly has a clear error, after which the node serves on.

use std::time::Duration;

use foreshore::admin::Invite;
use foreshore::{Db, ErrorKind, Grant, Put, Role};
use foreshore_net::{FrameReader, FrameWriter, Profile};
use foreshore_protocol::{Greeting, Hello, PROTOCOL, ReplyFrame};
use foreshore_tests::{Cli, Cluster, Process};

use super::{assert_fails, cluster, distant_client, value};

/// A new connection can write and read.
async fn assert_serves(cluster: &Cluster) {
    let db = cluster.core.db().await;
    db.write(Put::new("serial", "alive", "true")).await.unwrap();
    assert_eq!(value(&db, "serial", "alive").await.unwrap(), "true");
}

#[tokio::test(flavor = "multi_thread")]
async fn another_clusters_member_is_denied() {
    let (ours, theirs) = (cluster().await, Cluster::start().await);
    let (ticket, profile) =
        (theirs.ticket("stranger", Role::Admin, Grant::default()).await, theirs.path("stranger"));
    Cli::new(&profile).ok(&["login", &ticket]);

    let address = ours.core.address.to_string();
    Cli::new(&profile).run(&["login", &ticket, "--address", &address]).fails(6, "another cluster");
    assert_serves(&ours).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_strangers_certificate_is_refused_even_if_the_stranger_trusts_the_node() {
    let (ours, theirs) = (cluster().await, Cluster::start().await);
    ours.client("shop", Grant::everything(), None).await.close().await;
    theirs.client("shop", Grant::everything(), None).await.close().await;
    for file in ["member.key", "member.pem"] {
        std::fs::copy(theirs.path("shop").join(file), ours.path("shop").join(file)).unwrap();
    }

    Cli::new(ours.path("shop")).run(&["status"]).fails(6, "refused our certificate");
    assert_serves(&ours).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_spent_expired_or_mistyped_ticket_lets_nobody_in() {
    let cluster = cluster().await;
    let login = |name: &str, ticket: &str| Cli::new(cluster.path(name)).run(&["login", ticket]);
    let ticket = cluster.core.cli().ok(&["invite", "till", "--role", "client", "--read", "serial"]);

    login("typo", &ticket[..ticket.len() - 1]).fails(2, "ticket");
    login("first", &ticket).ok();
    login("first", &ticket).ok();
    login("second", &ticket).fails(6, "already been used");

    let invite = Invite::new("late", Role::Client, Grant::everything());
    let expired =
        cluster.admin.invite(Invite { expires: Duration::from_micros(1), ..invite }).await;
    login("late", &expired.unwrap()).fails(6, "expired");
    assert_serves(&cluster).await;
}

/// A connection to the core as the member in this folder, with no capabilities.
pub(super) async fn raw_connection(cluster: &Cluster, folder: &str) -> quinn::Connection {
    let config = Profile::load(cluster.path(folder)).unwrap().client_config();
    let endpoint = quinn::Endpoint::client(([127, 0, 0, 1], 0).into()).unwrap();
    let connecting = endpoint.connect_with(config, cluster.core.address, "node.foreshore.internal");
    let connection = connecting.unwrap().await.unwrap();
    let (send, receive) = connection.open_bi().await.unwrap();
    let hello = Hello { protocol: PROTOCOL, capabilities: Vec::new(), enrol: None, user: None };
    FrameWriter::new(send, false).send(&hello).await.unwrap();
    let greeting = FrameReader::new(receive).next().await.unwrap();
    assert!(matches!(greeting, Some(Greeting::Welcome(_))));
    connection
}

#[tokio::test(flavor = "multi_thread")]
async fn a_malformed_frame_ends_its_stream_with_the_cause() {
    let cluster = cluster().await;
    let connection = raw_connection(&cluster, "core").await;
    for (bytes, cause) in [
        (&b"\0\0\0\x05hello"[..], "malformed frame"),
        (b"\0\0\0\x05\x81\xa2zz\x01", "unknown field `zz`"),
        (b"\x80\0\0\x05hello", "not zstd"),
        (b"\0\0\0\x09cut", "truncated frame"),
        (b"\x7f\xff\xff\xff", "over the limit"),
        (b"\x01\0\0\0", "request is over the limit"),
    ] {
        let (mut send, receive) = connection.open_bi().await.unwrap();
        send.write_all(bytes).await.unwrap();
        send.finish().unwrap();
        let answer: ReplyFrame = FrameReader::new(receive).next().await.unwrap().unwrap();
        assert_fails(Err::<(), _>(answer.reply.unexpected()), ErrorKind::Invalid, cause);
    }
    assert_serves(&cluster).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_folder_or_port_in_use_stops_the_second_node_and_not_the_first() {
    let cluster = cluster().await;
    let edge = cluster.edge("edge", Grant::everything(), &[]).await;
    let start = |kind, dir: &std::path::Path, address: &str| {
        cluster.core.cli().run(&[kind, "--data", dir.to_str().unwrap(), "--listen", address])
    };
    let taken = cluster.core.address.to_string();

    start("core", &cluster.core.dir, "127.0.0.1:0").fails(1, "is in use by a running node");
    start("edge", &edge.dir, "127.0.0.1:0").fails(1, "is in use by a running node");
    start("core", &edge.dir, "127.0.0.1:0").fails(2, "role is edge");
    start("core", &cluster.path("other"), &taken)
        .fails(1, &format!("{taken}: the UDP port is in use"));

    assert_serves(&cluster).await;
    edge.cli().ok(&["sync"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn filtered_udp_is_named_with_the_address() {
    let cluster = cluster().await;
    let (_, proxy) = distant_client(&cluster).await;
    proxy.partition(true);
    let named = format!("no answer over UDP from {}", proxy.address());
    Cli::new(cluster.path("far")).run(&["status", "--timeout", "300ms"]).fails(5, &named);

    proxy.partition(false);
    Db::connect(cluster.path("far")).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn an_edge_that_knows_no_subtrees_is_not_told_that_it_holds_one() {
    use foreshore::feed::{FeedEvent, Follow};
    use foreshore_protocol::{Reply, Request, RequestFrame};
    use foreshore_tests::{grant, scopes};

    let cluster = cluster().await;
    cluster.embedded("edge", grant("serial/shop1", "")).await.close().await;
    let connection = raw_connection(&cluster, "edge").await;
    let (send, receive) = connection.open_bi().await.unwrap();
    let (wanted, members) = (scopes("*"), Default::default());
    let follow = Follow { wanted, members, ..Follow::default() };
    let (request, context) = (Request::Follow(follow.into()), Default::default());
    let mut writer = FrameWriter::new(send, false);
    writer.send(&RequestFrame { id: 1, timeout_ms: 60_000, context, request }).await.unwrap();

    let first = FrameReader::new(receive).next::<ReplyFrame>().await.unwrap().unwrap().reply;
    let Reply::Feed(FeedEvent::Copy { plan, .. }) = first else { panic!("{first:?}") };
    assert_eq!(plan.target.scopes, scopes("serial/shop1/"));
}

#[tokio::test(flavor = "multi_thread")]
async fn handshakes_from_addresses_that_never_answer_keep_nobody_out() {
    let cluster = cluster().await;
    assert_withstands_forged_addresses(&cluster.core).await;
    assert_withstands_forged_addresses(&cluster.edge("relay", Grant::everything(), &[]).await)
        .await;
}

async fn assert_withstands_forged_addresses(node: &Process) {
    let proxy = foreshore_tests::Proxy::start(node.address, Default::default());
    proxy.lose_replies(true);
    let (profile, address) = (Profile::load(&node.dir).unwrap(), proxy.address().to_string());
    let mut flood = tokio::task::JoinSet::new();
    // More than the node runs at a time. Each would hold its place for eight seconds.
    for _ in 0..600 {
        let client = foreshore_net::Client::new(&profile, vec![address.clone()]);
        flood.spawn(async move { client.connect(Duration::from_secs(1)).await.is_err() });
    }
    assert!(flood.join_all().await.into_iter().all(|has_failed| has_failed));

    Db::connect_within(&node.dir, Duration::from_secs(5)).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_raises_its_limit_on_open_files() {
    let dir = tempfile::tempdir().unwrap();
    let shell = ["sh", "-c", r#"ulimit -Sn 256 && exec "$@""#, "sh"].map(String::from);
    let start = |kind: &'static str, args: &[&str]| {
        let dir = dir.path().join(kind);
        Process::spawn(Cli::new(&dir).under(shell.to_vec()), kind, &dir, args)
    };
    let core = start("core", &[]);
    let ticket = core.db().await.invite(Invite::new("edge", Role::Edge, Grant::everything())).await;
    let edge = start("edge", &["--join", &ticket.unwrap()]);
    for node in [core, edge] {
        let limits = std::fs::read_to_string(format!("/proc/{}/limits", node.pid())).unwrap();
        let line = limits.lines().find(|line| line.starts_with("Max open files")).unwrap();
        let words = Vec::from_iter(line.split_whitespace());
        assert_eq!(words[3], words[4]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_that_cannot_be_looked_at_is_never_made_anew() {
    let dir = tempfile::tempdir().unwrap();
    let key = dir.path().join("ca.key");
    std::os::unix::fs::symlink("/on/a/volume/that/is/not/mounted", &key).unwrap();
    let start = ["core", "--listen", "127.0.0.1:0", "--data", dir.path().to_str().unwrap()];
    Cli::new(dir.path()).run(&start).fails(2, "ca.key");
    assert!(key.is_symlink());
}
