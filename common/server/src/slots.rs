//! How many connections a node takes, and from whom.
//!
//! Each connection takes a slot, and the memory budget decides how many there are. A member may take
//! another only while it holds fewer than are free. So one member gets half at most, and the last
//! slot is for a member that has none. Beyond the limit there is a reserve for administrators, and
//! beyond that one for cores, so that a full node can still be managed, and still replicates. A user
//! gets far fewer than a member, since anyone may be able to become one.
//!
//! A connection over a WebSocket takes two slots, for its buffers. It also takes a file, and those are
//! shared among members by the same rule.
//!
//! A refusal costs a whole handshake, since only that shows who is calling. So those who are refused
//! are told when to come back, and the more of them there are, the later that is.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use foreshore_model::{Error, Result, Role, Transport, user};
use parking_lot::Mutex;
use tokio::time::Instant;

/// What a quiet edge's connection holds, as `fleet-sizes` measures it. Most of it is quinn's: the
/// state of the connection and of TLS, a channel for its packets, and a buffer for sending.
const CONNECTION_BYTES: u64 = 56 << 10;
/// The second is for the buffers that a WebSocket keeps. Most of that is its endpoint's, for 32 packets.
const SLOTS_FOR_A_WEBSOCKET: usize = 2;
/// The store and the HTTP port need files too, as do the WebSockets that have no slot.
const FILES_FOR_A_WEBSOCKET: u64 = 5;
const SMALLEST_LIMIT: usize = 64;
/// The size of each reserve. A core has two connections to each of up to eight others.
pub(crate) const RESERVE: usize = 32;
const MOST_FOR_A_USER: usize = 32;
/// The time between two edges' turns to connect again, in which a node is to admit one.
const TURN_SPACING: Duration = Duration::from_millis(2);
/// The time between the returns of two peers that were refused.
const RETURN_SPACING: Duration = Duration::from_millis(10);
const SOONEST_RETURN: Duration = Duration::from_secs(1);
const LATEST_RETURN: Duration = Duration::from_mins(1);

/// A node's QUIC connections, for its metrics.
#[derive(Clone, Copy, Debug)]
pub struct ConnectionCounts {
    /// One over a WebSocket counts as two.
    pub open: usize,
    pub limit: usize,
    /// How many have been refused for want of a slot.
    pub refused: u64,
}

/// Clones share the same slots.
#[derive(Clone)]
pub(crate) struct Slots(Arc<Mutex<State>>);

struct State {
    counts: ConnectionCounts,
    websockets: usize,
    /// How many WebSockets the limit on open files allows.
    websocket_files: usize,
    by_member: HashMap<String, Held>,
    /// How many turns have been made. Each is held by an edge, or else is in `free_turns`.
    turns: u32,
    free_turns: BinaryHeap<Reverse<u32>>,
    /// When the next peer that is refused is to come back.
    next_return: Instant,
}

/// What one member has.
#[derive(Clone, Copy, Default)]
struct Held {
    connections: usize,
    /// How many of those are over WebSockets.
    websockets: usize,
}

impl Held {
    fn slots(self) -> usize {
        self.connections + self.websockets * (SLOTS_FOR_A_WEBSOCKET - 1)
    }
}

/// Room for one connection, which is given back when dropped.
pub(crate) struct Slot {
    slots: Slots,
    member: String,
    taken: Held,
    turn: Option<u32>,
}

impl Slots {
    /// `files` is how many the process may have open.
    pub fn within(bytes: u64, files: u64, now: Instant) -> Self {
        let limit = SMALLEST_LIMIT.max((bytes / CONNECTION_BYTES) as usize);
        Self(Arc::new(Mutex::new(State {
            counts: ConnectionCounts { open: 0, limit, refused: 0 },
            websockets: 0,
            websocket_files: (files / FILES_FOR_A_WEBSOCKET) as usize,
            by_member: HashMap::new(),
            turns: 0,
            free_turns: BinaryHeap::new(),
            next_return: now,
        })))
    }

    pub fn counts(&self) -> ConnectionCounts {
        self.0.lock().counts
    }

    /// How many WebSockets there is room for, without the reserves.
    pub fn most_websockets(&self) -> usize {
        let state = self.0.lock();
        state.websocket_files.min(state.counts.limit / SLOTS_FOR_A_WEBSOCKET)
    }

    pub fn take(&self, member: &str, role: Role, over: Transport, now: Instant) -> Result<Slot> {
        let taken = Held { connections: 1, websockets: usize::from(over == Transport::WebSocket) };
        let mut state = self.0.lock();
        let reserve = match role {
            Role::Client | Role::Edge => 0,
            Role::Admin => RESERVE,
            Role::Core => 2 * RESERVE,
        };
        let ConnectionCounts { open, limit, .. } = state.counts;
        let free = (limit + reserve).saturating_sub(open);
        let free_files = (state.websocket_files + reserve).saturating_sub(state.websockets);
        let own = state.by_member.get(member).copied().unwrap_or_default();
        let Held { connections: held, websockets } = own;
        let is_at_most = user::is_name(member) && held >= MOST_FOR_A_USER;
        let has_memory = own.slots() + taken.slots() <= free;
        if has_memory && (taken.websockets == 0 || websockets < free_files) && !is_at_most {
            state.counts.open += taken.slots();
            state.websockets += taken.websockets;
            let own = Held { connections: held + 1, websockets: websockets + taken.websockets };
            state.by_member.insert(member.into(), own);
            let turn = (role == Role::Edge).then(|| state.earliest_free_turn());
            return Ok(Slot { slots: self.clone(), member: member.into(), taken, turn });
        }
        let free = free / taken.slots();
        let cause = match free {
            _ if is_at_most => {
                format!("{member:?} has {held} connections to the node, the most that a user may")
            }
            _ if has_memory => format!(
                "the node has {} WebSockets, and no file to spare for another of {member:?}; raise \
                 its limit on open files",
                state.websockets
            ),
            0 => format!(
                "the node is full, with the {limit} connections that its memory budget allows; \
                 raise its --memory-budget, or connect through a relay"
            ),
            _ => format!(
                "{member:?} has {held} connections to the node, which keeps its last {free} for \
                 other members; close some, or raise its --memory-budget"
            ),
        };
        let wait = state.book_return(now);
        let message = format!("{cause}; try again in {}s", wait.as_secs());
        Err(Error::unavailable(message).with_retry_after(wait))
    }
}

impl State {
    fn earliest_free_turn(&mut self) -> u32 {
        if let Some(Reverse(turn)) = self.free_turns.pop() {
            return turn;
        }
        self.turns += 1;
        self.turns - 1
    }

    /// Counts a refusal, and gives how long that peer is to stay away.
    fn book_return(&mut self, now: Instant) -> Duration {
        let wait = self.next_return.saturating_duration_since(now);
        let wait = wait.clamp(SOONEST_RETURN, LATEST_RETURN);
        self.next_return = now + wait + RETURN_SPACING;
        self.counts.refused += 1;
        wait
    }
}

impl Slot {
    /// For an edge: how long it is to wait if it loses the connection. No two have the same.
    pub fn turn_ms(&self) -> Option<u32> {
        self.turn.map(|turn| (TURN_SPACING * turn).as_millis() as u32)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut state = self.slots.0.lock();
        state.counts.open -= self.taken.slots();
        state.websockets -= self.taken.websockets;
        state.free_turns.extend(self.turn.map(Reverse));
        match state.by_member.get_mut(&self.member) {
            Some(held) if held.connections > 1 => {
                held.connections -= 1;
                held.websockets -= self.taken.websockets;
            }
            _ => {
                state.by_member.remove(&self.member);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use foreshore_model::Transport::{Udp, WebSocket};

    use super::*;

    fn hundred(now: Instant) -> Slots {
        Slots::within(100 * CONNECTION_BYTES, u64::MAX, now)
    }

    /// Takes slots until one is refused, for the members that `name` gives.
    fn fill(slots: &Slots, role: Role, name: impl Fn(usize) -> String) -> Vec<Slot> {
        (0..).map_while(|n| slots.take(&name(n), role, Udp, Instant::now()).ok()).collect()
    }

    fn fill_websockets(slots: &Slots, role: Role, name: impl Fn(usize) -> String) -> Vec<Slot> {
        (0..).map_while(|n| slots.take(&name(n), role, WebSocket, Instant::now()).ok()).collect()
    }

    #[test]
    fn a_websocket_takes_two_slots_and_one_member_still_gets_half() {
        let slots = hundred(Instant::now());
        let greedy = fill_websockets(&slots, Role::Client, |_| "a".into());
        assert_eq!((greedy.len(), slots.counts().open), (25, 50));
        assert!(fill(&slots, Role::Client, |_| "a".into()).is_empty());
        let others = fill_websockets(&slots, Role::Client, |n| n.to_string());
        assert_eq!([others.len(), slots.most_websockets()], [25, 50]);
        assert_eq!(
            fill_websockets(&slots, Role::Admin, |n| format!("admin{n}")).len(),
            RESERVE / 2
        );

        drop((greedy, others));
        let state = slots.0.lock();
        assert_eq!([state.counts.open, state.websockets, state.by_member.len()], [0; 3]);
    }

    #[test]
    fn where_files_are_scarce_one_member_gets_half_of_the_websockets() {
        let slots = Slots::within(100 * CONNECTION_BYTES, 50, Instant::now());
        let greedy = fill_websockets(&slots, Role::Client, |_| "a".into());
        let others = fill_websockets(&slots, Role::Client, |n| n.to_string());
        assert_eq!([greedy.len(), others.len(), slots.most_websockets()], [5, 5, 10]);
        let refusal = slots.take("b", Role::Client, WebSocket, Instant::now()).err().unwrap();
        assert!(refusal.message().contains("limit on open files"), "{refusal}");
        assert_eq!(fill(&slots, Role::Client, |n| format!("udp{n}")).len(), 80);
    }

    #[test]
    fn the_limit_follows_the_budget() {
        let limit = |bytes| Slots::within(bytes, u64::MAX, Instant::now()).counts().limit;
        assert_eq!([0, 224 << 20, 896 << 20].map(limit), [64, 4_096, 16_384]);
    }

    #[test]
    fn one_member_gets_half_of_what_is_free() {
        let slots = hundred(Instant::now());
        let greedy = ["a", "b"].map(|name| fill(&slots, Role::Client, |_| name.into()));
        assert_eq!(greedy.each_ref().map(Vec::len), [50, 25]);
        let refusal = slots.take("a", Role::Client, Udp, Instant::now()).err().unwrap();
        assert!(refusal.message().starts_with("\"a\" has 50 connections"), "{refusal}");
        assert_eq!(fill(&slots, Role::Client, |n| n.to_string()).len(), 25);

        drop(greedy);
        assert_eq!(slots.counts().open, 0);
        assert!(slots.0.lock().by_member.is_empty());
    }

    #[test]
    fn each_user_of_each_issuer_has_a_small_share_of_its_own() {
        let slots = Slots::within(1_000 * CONNECTION_BYTES, u64::MAX, Instant::now());
        let taken = ["a:ann", "b:ann"].map(|name| fill(&slots, Role::Edge, |_| name.into()));
        assert_eq!(taken.each_ref().map(Vec::len), [MOST_FOR_A_USER; 2]);
    }

    #[test]
    fn administrators_get_into_a_full_node_and_cannot_keep_cores_out() {
        let slots = hundred(Instant::now());
        let taken = [Role::Edge, Role::Client, Role::Admin, Role::Core]
            .map(|role| fill(&slots, role, |n| format!("{role}{n}")));
        assert_eq!(taken.each_ref().map(Vec::len), [100, 0, RESERVE, RESERVE]);
    }

    #[test]
    fn the_more_are_refused_the_later_they_come_back() {
        let start = Instant::now();
        let slots = hundred(start);
        let _edges =
            Vec::from_iter((0..100).map(|n| slots.take(&n.to_string(), Role::Edge, Udp, start)));
        let wait = |now| slots.take("late", Role::Edge, Udp, now).err()?.retry_after();
        let waits = Vec::from_iter((0..10_000).map(|_| wait(start).unwrap().as_secs()));
        assert_eq!(
            [waits[0], waits[99], waits[100], waits[1_000], waits[9_999]],
            [1, 1, 2, 11, 60]
        );
        assert_eq!(wait(start + 2 * LATEST_RETURN), Some(SOONEST_RETURN));
        assert_eq!(slots.counts().refused, 10_001);
    }

    #[test]
    fn each_edge_gets_the_earliest_turn_that_is_free() {
        let slots = hundred(Instant::now());
        let take = |role| slots.take("member", role, Udp, Instant::now()).unwrap();
        assert_eq!(take(Role::Client).turn_ms(), None);
        let [first, second, third] = [Role::Edge; 3].map(take);
        assert_eq!([&first, &second, &third].map(Slot::turn_ms), [0, 2, 4].map(Some));
        drop((third, first));
        let later = [Role::Edge; 3].map(take);
        assert_eq!(later.each_ref().map(Slot::turn_ms), [0, 4, 6].map(Some));
    }
}
