//! Running `tests/peers/load`, which drives etcd and PostgreSQL through their usual Go clients.

use std::cell::Cell;
use std::process::Command;
use std::time::Duration;

use serde::Deserialize;

use super::is_installed;
use crate::child::Child;
use crate::load::warm_up;

const PROGRAM: &str = "peer-load";

#[derive(Deserialize)]
pub struct Measured {
    held: u64,
    pub per_second: f64,
    /// These two are in seconds.
    pub median: f64,
    pub p99: f64,
}

pub struct GoClient {
    /// The flags that name the peer.
    peer: Vec<String>,
    held: Cell<u64>,
}

impl GoClient {
    pub fn new(peer: Vec<String>, held: u64) -> Option<Self> {
        is_installed(PROGRAM).then(|| Self { peer, held: Cell::new(held) })
    }

    /// The program fails unless the peer then holds all that was written.
    pub async fn run(&self, work: &str, flag: String, duration: Duration) -> Measured {
        let mut command = Command::new(PROGRAM);
        command.args(&self.peer).args([flag, format!("-held={}", self.held.get())]);
        command.arg(format!("-warm-up={}ns", warm_up(duration).as_nanos()));
        command.arg(format!("-duration={}ns", duration.as_nanos())).arg(work);
        let output = Child::start(&mut command).finish().await;
        let measured: Measured = serde_json::from_str(&output).expect("it prints JSON");
        self.held.set(measured.held);
        measured
    }

    pub async fn lag(&self, interval: Duration, duration: Duration) -> Measured {
        self.run("lag", format!("-interval={}ns", interval.as_nanos()), duration).await
    }
}
