//! One side of the exchange between a follower and the leader.
//!
//! The follower sends a message and the leader answers it, over and over. Each tells the other who
//! has connected to it and who has left, and the leader adds the reports that it has taken. A
//! session starts with all that there is to tell, and after that carries only changes. So no message
//! may be lost. They are numbered, and after any failure the follower starts a new session. Each side
//! closes a session that has gone silent.

use std::collections::HashSet;
use std::time::Duration;

use foreshore_model::Timestamp;

use super::Name;

/// With reports of the greatest size that is kept, a message is 3 MB.
const MEMBERS_IN_A_MESSAGE: usize = 1_000;

#[derive(Default)]
pub struct Session {
    /// How many messages there have been, both ways.
    pub messages: u64,
    /// This core's uptime and time when the other was last heard from.
    pub heard: (Duration, Timestamp),
    /// The members that are connected to the other core.
    pub connected: HashSet<Name>,
    /// Whether the other core has more to tell, so that `connected` may lack some.
    pub is_incomplete: bool,
    /// The rest of the changes that are being sent. Later ones wait for these, so that none starves.
    sending: Vec<Name>,
    changed: HashSet<Name>,
}

impl Session {
    pub fn new(first: Vec<Name>, heard: (Duration, Timestamp)) -> Self {
        Self { sending: first, heard, ..Self::default() }
    }

    pub fn note_change(&mut self, name: Name) {
        self.changed.insert(name);
    }

    /// The members for the next message, and whether there are more.
    pub fn take_changes(&mut self) -> (Vec<Name>, bool) {
        if self.sending.is_empty() {
            self.sending = std::mem::take(&mut self.changed).into_iter().collect();
        }
        let rest = self.sending.len().saturating_sub(MEMBERS_IN_A_MESSAGE);
        (self.sending.split_off(rest), rest > 0)
    }
}
