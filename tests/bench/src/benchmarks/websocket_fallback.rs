//! How long it takes to reach a core through its HTTP port, when UDP is dropped without a word.

use std::net::UdpSocket;

use foreshore::{Db, Grant, Role, Transport};
use foreshore_tests::{Cluster, Conditions, Proxy, WAIT_LIMIT};

use crate::load::timed;
use crate::report::{Bench, Figure, Target, Unit};
use crate::rounds::Series;

pub async fn run(bench: &Bench) {
    let free = UdpSocket::bind("127.0.0.1:0").and_then(|it| it.local_addr());
    let address = free.expect("a port is free");
    let udp = Proxy::start(address, Conditions::default());
    let [listen, front] = [address, udp.address()].map(|it| it.to_string());
    let flags = ["--listen", &listen, "--advertise", &front, "--http", "127.0.0.1:0"];
    let cluster = Cluster::start_with(&flags).await;
    let check = async |db: &Db, expected: Transport| {
        let status = db.with_timeout(WAIT_LIMIT).status().await.expect("the core answers");
        assert_eq!(status.client_transport, Some(expected));
    };

    let [mut joining, mut moving] = Series::several();
    for round in bench.rounds() {
        udp.partition(false);
        let connected = cluster.client(&format!("old-{round}"), Grant::everything(), None).await;
        check(&connected, Transport::Udp).await;
        udp.partition(true);
        moving.push(timed(check(&connected, Transport::WebSocket)).await.as_secs_f64());

        let name = format!("new-{round}");
        let ticket = cluster.ticket(&name, Role::Client, Grant::everything()).await;
        let login = async {
            let db = Db::login(&ticket, cluster.path(&name), None).await.expect("it logs in");
            check(&db, Transport::WebSocket).await;
        };
        joining.push(timed(login).await.as_secs_f64());
    }
    for (label, times) in
        [("from a ticket to the first reply", joining), ("a request as UDP is cut", moving)]
    {
        bench.show(Figure::new(label, times, Unit::Seconds).target(Target::AtMost(2.0)));
    }
}
