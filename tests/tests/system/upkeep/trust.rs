//! Certificates, keys and tickets.

use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use foreshore::Db;
use foreshore_tests::Cores;

use super::*;

const LIFE: Duration = Duration::from_secs(6);
const SHORT_LIVED: [&str; 2] = ["--certificate-life", "6s"];

/// Waits until a node has renewed so often that its present certificate has run out.
async fn outlive_certificate(node: &Process) {
    let (began, file) = (std::time::Instant::now(), node.dir.join("member.pem"));
    while began.elapsed() <= LIFE {
        let last = fs::read(&file).unwrap();
        eventually("it renews", async || (fs::read(&file).unwrap() != last).then_some(())).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn certificates_renew_with_no_restart_and_those_who_were_away_return() {
    let mut cores = Cores::around(cluster(&SHORT_LIVED).await).await;
    let standby = cores.add(&[&SHORT_LIVED[..], &["--standby"]].concat()).await;
    let cluster = &cores.cluster;
    let (relay, _) = synced_edge(cluster, "relay", Grant::everything(), &[]).await;
    let through_relay = ["--upstream", &relay.address.to_string()];
    let (mut away, _) = synced_edge(cluster, "away", Grant::everything(), &through_relay).await;
    cluster.client("client", Grant::everything(), None).await.close().await;
    away.stop();
    cores[standby].stop();
    let expired = fs::read(away.dir.join("member.pem")).unwrap();

    outlive_certificate(&relay).await;
    // Each of these is a new handshake, which checks the node's certificate.
    Cli::new(cores.cluster.path("client")).ok(&["put", "stock", "a", "1"]);
    away.start();
    away.cli().ok(&["sync"]);
    assert_eq!(away.cli().ok(&["get", "stock", "a"]), "1");
    eventually("it renews", async || {
        (fs::read(away.dir.join("member.pem")).unwrap() != expired).then_some(())
    })
    .await;
    cores[standby].start();
    assert_eq!(cores[standby].cli().ok(&["get", "stock", "a"]), "1");
}

#[tokio::test(flavor = "multi_thread")]
async fn revocation_cuts_open_connections_at_relays_and_at_every_core() {
    let mut cores = Cores::around(cluster(&[]).await).await;
    let standby = cores.add(&["--standby"]).await;
    let (relay, _) = synced_edge(&cores.cluster, "relay", Grant::everything(), &[]).await;
    for (name, node) in [("at-relay", &relay), ("at-standby", &cores[standby])] {
        let db =
            cores.cluster.client(name, Grant::everything(), Some(&node.address.to_string())).await;
        let mut watch = db.watch(foreshore::Watch::new("stock".parse().unwrap())).await.unwrap();
        cores.admin.revoke(name).await.unwrap();
        let ended = loop {
            if let Err(error) = futures::StreamExt::next(&mut watch).await.unwrap() {
                break error;
            }
        };
        assert_eq!(ended.kind(), ErrorKind::Denied, "{ended}");
        assert_eq!(try_value(&db, "stock", "a").await.unwrap_err().kind(), ErrorKind::Denied);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn tickets_come_from_a_file_or_the_environment_and_stay_out_of_logs() {
    let cluster = cluster(&[]).await;
    let mut tickets = Vec::new();
    for (name, role) in [("second", Role::Core), ("edge", Role::Edge), ("client", Role::Client)] {
        let grant = if role == Role::Core { Grant::default() } else { Grant::everything() };
        tickets.push(cluster.ticket(name, role, grant).await);
    }
    let talkative =
        |name| Cli::new(cluster.path(name)).with_env("FORESHORE_LOG", "debug,foreshore=trace");
    let file = cluster.path("ticket");
    fs::write(&file, format!("{}\n", tickets[0])).unwrap();
    let from_file = ["--join", &format!("@{}", file.display()), "--standby"];
    let mut second =
        Process::spawn(talkative("second"), "core", &cluster.path("second"), &from_file);
    let command = talkative("edge").with_env("FORESHORE_TICKET", &tickets[1]);
    assert!(!command.ok(&["edge", "--help"]).contains(&tickets[1]));
    let edge = Process::spawn(command, "edge", &cluster.path("edge"), &[]);
    edge.cli().ok(&["sync"]);
    talkative("client").with_env("FORESHORE_TICKET", &tickets[2]).ok(&["login"]);
    Db::connect(cluster.path("client")).await.unwrap();

    second.stop();
    fs::remove_file(&file).unwrap();
    second.start();
    // A new folder must not found a cluster of its own for want of the ticket.
    let new = cluster.path("new");
    second
        .cli()
        .run(&[&["core", "--data", new.to_str().unwrap()], &from_file[..]].concat())
        .fails(2, "cannot read");

    let mut keys = 0;
    for file in files_in(cluster.path("")) {
        let Ok(bytes) = fs::read(&file) else { continue };
        assert!(
            tickets.iter().all(|it| find(&bytes, it.as_bytes()).is_none()),
            "{}",
            file.display()
        );
        if find(&bytes, b"PRIVATE KEY").is_some() {
            assert_eq!(
                fs::metadata(&file).unwrap().permissions().mode() & 0o777,
                0o600,
                "{}",
                file.display()
            );
            keys += 1;
        }
    }
    assert_eq!(keys, 6);
}
