//! What this core knows of the cluster, shared by the other files of this module.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use foreshore_model::Timestamp;
use foreshore_model::cluster::NodeUrls;
use foreshore_protocol::Notice;
use foreshore_server::Presence;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

use super::last_seen::LastSeen;
use crate::clock::Clock;
use crate::group::Group;
use crate::group::raft::{Consensus, LONGEST_ROUND_TRIP, NodeId, NodeInfo, Peers};

pub(crate) struct ClusterState {
    pub(super) group: Arc<Group>,
    pub(super) consensus: Consensus,
    pub(super) peers: Peers,
    pub(super) clock: Arc<Clock>,
    /// This core's name and address as it was started, which the membership may not have yet.
    pub(super) info: NodeInfo,
    /// What connected clients are told of the cores.
    pub notices: watch::Sender<Notice>,
    /// Where each core takes WebSockets, by its last heartbeat.
    pub(super) urls: watch::Sender<NodeUrls>,
    /// The members that are connected to this core.
    pub presence: Presence,
    pub(super) last_seen: Arc<LastSeen>,
    /// The problems of duties and backups, which heartbeats carry.
    pub(super) other_problems: Box<dyn Fn() -> Vec<String> + Send + Sync>,
    /// Whether no majority has been heard from for longer than an election takes.
    pub(super) is_cut_off: watch::Sender<bool>,
    pub(super) is_leaving: watch::Sender<bool>,
    /// When a heartbeat last came from a release that this one cannot replicate with.
    pub(super) mixed_at: Mutex<Option<Instant>>,
    /// This core has applied all that was committed by then.
    pub(super) fresh_as_of: Mutex<Option<Timestamp>>,
    /// Held through each change of the cores, which takes several steps.
    pub(super) changing: tokio::sync::Mutex<()>,
}

impl ClusterState {
    pub fn new(
        dir: &Path,
        group: Arc<Group>,
        consensus: Consensus,
        peers: Peers,
        info: NodeInfo,
        clock: Arc<Clock>,
        other_problems: impl Fn() -> Vec<String> + Send + Sync + 'static,
    ) -> Self {
        Self {
            last_seen: LastSeen::open(dir, &group.member().name),
            peers,
            info,
            clock,
            group,
            consensus,
            presence: Presence::default(),
            mixed_at: Mutex::default(),
            other_problems: Box::new(other_problems),
            notices: watch::Sender::default(),
            urls: watch::Sender::default(),
            is_cut_off: watch::Sender::default(),
            is_leaving: watch::Sender::default(),
            fresh_as_of: Mutex::default(),
            changing: tokio::sync::Mutex::default(),
        }
    }

    /// Notes where the core at `address` takes WebSockets.
    pub fn note_urls(&self, address: &str, urls: &[String]) {
        self.urls.send_if_modified(|all| {
            let is_new = !all.of(address).eq(urls.iter().map(String::as_str));
            all.set(address, urls);
            is_new
        });
    }

    /// The URLs of the cores at `addresses`.
    pub fn urls_of(&self, addresses: &[String]) -> NodeUrls {
        let (all, mut urls) = (self.urls.borrow(), NodeUrls::default());
        for address in addresses {
            all.of(address).for_each(|url| urls.add(address, url));
        }
        urls
    }

    /// The view holds all that was committed by this time.
    pub fn fresh_as_of(&self) -> Option<Timestamp> {
        if self.group.is_always_current() {
            Some(self.group.now())
        } else {
            *self.fresh_as_of.lock()
        }
    }

    /// `timeout`, and time for `count` round trips to the farthest voter.
    pub(super) fn with_round_trips(&self, timeout: Duration, count: u32) -> Duration {
        timeout + count * self.consensus.round_trip()
    }

    /// Says why core `id` is too far away to vote, if it is.
    pub(super) fn too_far(&self, id: NodeId) -> Option<String> {
        let took = self.peers.round_trips().get(id);
        (took > LONGEST_ROUND_TRIP).then(|| {
            format!(
                "a round trip to it takes {} ms, and a voter's may take {} ms; it can be a standby",
                took.as_millis(),
                LONGEST_ROUND_TRIP.as_millis()
            )
        })
    }

    pub fn is_cut_off(&self) -> bool {
        *self.is_cut_off.borrow()
    }
}
