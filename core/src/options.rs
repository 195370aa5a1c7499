//! The settings of a core.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use foreshore_net::{Authority, Ticket};

use crate::backup::Schedule;

/// How a core runs. None of it is stored, so any of it can change at a restart.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CoreOptions {
    pub dir: PathBuf,
    pub listen: SocketAddr,
    /// The `HOST:PORT` that tickets name, if not the address listened on.
    pub advertise: Option<String>,
    /// The `ws://` or `wss://` URLs that lead to its HTTP port, for those whom UDP fails. The host
    /// `0.0.0.0` stands for that of its address.
    pub urls: Vec<String>,
    /// How much of the commit log to keep. An edge that falls further behind copies anew.
    pub log_bytes: u64,
    pub log_age: Duration,
    /// What caches, write buffers, requests in flight and connections may take together.
    pub memory_budget: u64,
    /// The free disk that is kept for deletes and compaction: the logs shrink, and then puts are
    /// refused. Zero turns both off.
    pub disk_reserve: u64,
    /// Makes a new folder join that ticket's cluster, where it would otherwise found one.
    pub ticket: Option<Ticket>,
    /// Joins without a vote. It counts only for the first start.
    pub standby: bool,
    /// Of the certificates that this core issues. Nodes renew theirs a third of the way through.
    pub certificate_life: Duration,
    /// What this core backs up while it leads.
    pub backups: Option<Schedule>,
}

impl CoreOptions {
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self {
            dir: dir.into(),
            listen: (Ipv4Addr::LOCALHOST, 7400).into(),
            advertise: None,
            urls: Vec::new(),
            log_bytes: 1 << 30,
            log_age: Duration::from_hours(7 * 24),
            memory_budget: 1 << 30,
            disk_reserve: 256 << 20,
            ticket: None,
            standby: false,
            certificate_life: Authority::DEFAULT_CERTIFICATE_LIFE,
            backups: None,
        }
    }

    // Of 32 parts, caches have 15, requests and their batches 8, connections 7 and feeds 2.
    pub(crate) fn cache_bytes(&self) -> u64 {
        self.memory_budget / 32 * 15
    }

    pub(crate) fn bytes_in_flight(&self) -> u64 {
        self.memory_budget / 4
    }

    pub(crate) fn connection_bytes(&self) -> u64 {
        self.memory_budget / 32 * 7
    }

    /// A quarter of the feeds' part, for commits that wait for their subscribers.
    pub(crate) fn dispatch_bytes(&self) -> u64 {
        self.memory_budget / 64
    }

    pub(crate) fn feed_bytes(&self) -> u64 {
        self.memory_budget / 64 * 3
    }

    pub(crate) fn public_address(&self, bound: SocketAddr) -> String {
        if let Some(advertised) = &self.advertise {
            return advertised.clone();
        }
        if !bound.ip().is_unspecified() {
            return bound.to_string();
        }
        tracing::warn!(
            "tickets will work on this machine only; use --advertise to name its address"
        );
        SocketAddr::from((Ipv4Addr::LOCALHOST, bound.port())).to_string()
    }
}
