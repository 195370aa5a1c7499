//! A core among others: what it knows of them, where it sends what only the leader can decide, and
//! how cores come and go.

mod changes;
mod clock;
mod joining;
mod pulse;
mod routing;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use foreshore_model::Timestamp;
use foreshore_protocol::Notice;
use parking_lot::Mutex;
use tokio::sync::watch;

pub(crate) use self::changes::retire;
pub(crate) use self::clock::Clock;
pub(crate) use self::joining::{ask_for_seat, wait_until_seated};
use crate::raft::{LONGEST_ROUND_TRIP, NodeId, Peers, Seat};

pub(crate) struct Fellowship {
    pub peers: Peers,
    pub clock: Arc<Clock>,
    /// As this core was started, which the roster may not say yet.
    pub seat: Seat,
    pub notices: watch::Sender<Notice>,
    /// Whether no majority has been heard from for longer than an election takes.
    is_cut_off: watch::Sender<bool>,
    is_leaving: watch::Sender<bool>,
    /// This core has applied all that was committed by then.
    fresh_as_of: Mutex<Option<Timestamp>>,
    /// How long each core took over its last answer.
    round_trips: Mutex<BTreeMap<NodeId, Duration>>,
    /// Held through each change of the cores, which takes several steps.
    changing: tokio::sync::Mutex<()>,
}

impl Fellowship {
    pub fn new(peers: Peers, seat: Seat, clock: Clock) -> Self {
        Self {
            peers,
            seat,
            clock: Arc::new(clock),
            round_trips: Mutex::default(),
            notices: watch::Sender::default(),
            is_cut_off: watch::Sender::default(),
            is_leaving: watch::Sender::default(),
            fresh_as_of: Mutex::default(),
            changing: tokio::sync::Mutex::default(),
        }
    }

    pub fn fresh_as_of(&self) -> Option<Timestamp> {
        *self.fresh_as_of.lock()
    }

    /// Says why core `id` is too far away to vote, if it is.
    fn too_far(&self, id: NodeId) -> Option<String> {
        let took = self.round_trips.lock().get(&id).copied()?;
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
