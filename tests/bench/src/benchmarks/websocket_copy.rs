//! A first copy over a WebSocket with TLS, against the same copy over UDP.
//!
//! The time runs from the moment the daemon is ready, so it includes connecting and the slow start.

use std::fs;
use std::net::TcpListener;
use std::time::{Duration, Instant};

use foreshore_tests::{Cli, Cluster, Conditions, Process};

use crate::hosts::{ADDRESSES, Host, Link};
use crate::items::{Items, ordered_id};
use crate::report::{Bench, Figure, Target, Unit};
use crate::rounds::Series;

const LONG_LINK: Conditions = Conditions {
    delay: Duration::from_millis(50),
    loss: 0.01,
    reorder: 0.0,
    bits_per_second: Some(100_000_000),
};

pub async fn run(bench: &Bench) {
    let mut cluster = Cluster::start().await;
    let items = Items::create(&cluster.admin, "items", ordered_id).await.with_values_of(300);
    let count = bench.items();
    items.load(&cluster.admin, count).await;
    cluster.admin.close().await;

    let hosts = ["127.0.0.1", ADDRESSES[0]].map(String::from);
    let identity = rcgen::generate_simple_self_signed(hosts).expect("a certificate is made");
    fs::write(cluster.path("cert.pem"), identity.cert.pem()).expect("it is saved");
    fs::write(cluster.path("key.pem"), identity.signing_key.serialize_pem()).expect("it is saved");

    let here = [Host::default(), Host::default()];
    compare(bench, "on loopback", &mut cluster, count, "127.0.0.1", &here).await;
    match Link::start(LONG_LINK) {
        Ok(link) => {
            let label = "100 Mbit/s, 100 ms round trip, 1% loss";
            compare(bench, label, &mut cluster, count, ADDRESSES[0], &link.hosts).await;
        }
        Err(cause) => {
            bench.note(format!("The long link needs root, TUN devices and `ip`: {cause}"))
        }
    }
}

/// Restarts the core on the first host, whose address is `ip`, and has edges on the second copy from it.
async fn compare(
    bench: &Bench,
    label: &str,
    cluster: &mut Cluster,
    count: u64,
    ip: &str,
    hosts: &[Host; 2],
) {
    let free = TcpListener::bind("127.0.0.1:0").and_then(|it| it.local_addr());
    let http = format!("{ip}:{}", free.expect("a port is free").port());
    let [certificate, key] =
        ["cert.pem", "key.pem"].map(|it| cluster.path(it).display().to_string());
    cluster.core.stop();
    cluster.core.args = vec![
        format!("--listen={ip}:0"),
        format!("--http={http}"),
        format!("--http-cert={certificate}"),
        format!("--http-key={key}"),
    ];
    hosts[0].run(|| cluster.core.start());

    let copy = |transport: &str, upstream: &str, round: u32| {
        let name = format!("{transport}-{}-{round}", ip.replace('.', "-"));
        let (dir, admin) = (cluster.path(&name), cluster.core.cli());
        let ticket = hosts[0].run(|| admin.ok(&["invite", &name, "--role=edge", "--read=*"]));
        // An edge that does not trust the port cannot fall back to it after a few lost packets.
        let roots = if transport == "udp" { "/dev/null" } else { certificate.as_str() };
        let cli = Cli::new(&dir).with_env("SSL_CERT_FILE", roots).with_env("no_proxy", "*");
        let time = hosts[1].run(|| {
            let flags = ["--join", &ticket, "--upstream", upstream];
            let _edge = Process::spawn(cli.clone(), "edge", &dir, &flags);
            let started = Instant::now();
            cli.ok(&["sync", "--timeout=20m"]);
            let time = started.elapsed();
            assert_eq!(cli.json(&["status"])[0]["transport"], transport);
            assert_eq!(cli.ok(&["aggregate", "items", "count", "--timeout=5m"]), count.to_string());
            time
        });
        fs::remove_dir_all(dir).expect("the edge has gone");
        count as f64 / time.as_secs_f64()
    };
    let (address, url) = (cluster.core.address.to_string(), format!("wss://{http}"));
    let [mut ours, mut over_udp] = Series::several();
    for round in bench.rounds() {
        over_udp.measure(bench, async { copy("udp", &address, round) }).await;
        ours.measure(bench, async { copy("websocket", &url, round) }).await;
    }
    let figure = Figure::new(label, ours, Unit::PerSecond).against("UDP", over_udp);
    bench.show(figure.target(Target::RatioAtLeast(0.5)));
}
