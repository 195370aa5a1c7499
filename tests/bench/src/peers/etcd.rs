//! etcd as a peer, without TLS. It syncs its log before it answers, as it always does.

use std::fs::{self, File};
use std::process::Command;
use std::time::Duration;

use foreshore_tests::eventually;
use tempfile::TempDir;

use super::go_client::{GoClient, Measured};
use super::{free_ports, is_installed};
use crate::child::Child;

/// Room for the data and for loading it in batches. The last two keep a member that waits for one of
/// few processors from calling an election.
const SETTINGS: &str = "--quota-backend-bytes=8000000000 --max-txn-ops=1000 --logger=zap \
    --log-level=info --heartbeat-interval=200 --election-timeout=3000";

pub struct Etcd {
    client: GoClient,
    _members: Vec<Child>,
    _dir: TempDir,
}

impl Etcd {
    /// One that holds the same ids as [`Items::scattered`](crate::items::Items::scattered).
    pub async fn loaded<const MEMBERS: usize>(count: u64) -> Option<Self> {
        is_installed("etcd").then_some(())?;
        let dir = TempDir::with_prefix("foreshore-etcd-").expect("a temporary folder");
        let ports: [u16; 6] = free_ports();
        let urls = ports.map(|port| format!("http://127.0.0.1:{port}"));
        let (for_clients, for_peers) = urls[..2 * MEMBERS].split_at(MEMBERS);
        let client = GoClient::new(vec![format!("-etcd={}", for_clients.join(","))], 0)?;
        let cluster = Vec::from_iter((0..MEMBERS).map(|n| format!("member{n}={}", for_peers[n])));
        let log = |n| dir.path().join(format!("member{n}.log"));
        let start = |n: usize| {
            let mut command = Command::new("etcd");
            command.args(SETTINGS.split(' ')).args(["--name", &format!("member{n}")]);
            command.args(["--initial-cluster", &cluster.join(",")]);
            command.args(["--listen-client-urls", &for_clients[n]]);
            command.args(["--advertise-client-urls", &for_clients[n]]);
            command.args(["--listen-peer-urls", &for_peers[n]]);
            command.args(["--initial-advertise-peer-urls", &for_peers[n]]);
            // The faster list of free pages, which is the default from version 3.5.
            command.env("ETCD_EXPERIMENTAL_BACKEND_BBOLT_FREELIST_TYPE", "map");
            command.stderr(File::create(log(n)).expect("the log opens"));
            Child::start(command.current_dir(&dir))
        };
        let members = (0..MEMBERS).map(start).collect();
        for n in 0..MEMBERS {
            let serves = async || fs::read_to_string(log(n)).ok()?.find("serving client traffic");
            eventually("etcd serves", serves).await;
        }
        client.run("fill", format!("-items={count}"), Duration::ZERO).await;
        Some(Self { client, _members: members, _dir: dir })
    }

    /// Puts of new items a second, sent to the leader.
    pub async fn puts(&self, in_flight: usize, duration: Duration) -> f64 {
        self.client.run("put", format!("-callers={in_flight}"), duration).await.per_second
    }

    /// Until a watch on the same member hears of a put.
    pub async fn lag(&self, interval: Duration, duration: Duration) -> Measured {
        self.client.lag(interval, duration).await
    }
}
