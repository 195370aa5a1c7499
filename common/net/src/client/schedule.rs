//! When a client may next dial.
//!
//! A fleet loses its node all at once, and thousands of handshakes take seconds of the node's
//! processors. So a node gives each edge a **turn** in its welcome: no time for the first, and a little
//! more for each further one. An edge that has lost its connection waits that long before it
//! dials. The fleet then returns as an even stream, whether the node stopped, was killed or was cut
//! off, and an edge that is alone does not wait. The later its turn, the more seldom an edge
//! repeats an attempt.
//!
//! Every client, edge or not, also stays away for as long as a full node has told it to.

use std::ops::Range;
use std::time::Duration;

use foreshore_model::Error;
use foreshore_runtime::time::Instant;

use crate::closing;
use crate::dial::HANDSHAKE_TIMEOUT;
use crate::ids::Mark;
use crate::transport::Mtu;

/// The turn that an edge draws for itself, if a busy node refuses it before any has given it one.
const DRAWN_TURN_MILLIS: Range<u64> = 250..1_250;
/// A turn this late shows a fleet, whose probes for larger packets would slow its return.
const FLEET_TURN: Duration = Duration::from_millis(256);

#[derive(Debug, Default)]
pub(super) struct Schedule {
    pub is_edge: bool,
    turn: Option<Duration>,
    /// The time before which it does not dial, and why.
    hold: Option<(Instant, Error)>,
}

impl Schedule {
    pub fn for_edge() -> Self {
        Self { is_edge: true, ..Self::default() }
    }

    pub fn welcomed(&mut self, turn: Duration) {
        (self.turn, self.hold) = (self.is_edge.then_some(turn), None);
    }

    /// Notes that the connection has been found lost, when the edge has `waited` part of its turn already.
    pub fn lost(&mut self, now: Instant, waited: Duration) {
        self.hold = self.turn.map(|turn| {
            let cause = "waiting for its turn to connect again, since its upstream has many edges";
            (now + turn.saturating_sub(waited), Error::unavailable(cause))
        });
    }

    /// Notes that nobody has answered an attempt. The node may be shedding a fleet's handshakes, so the
    /// edge waits for its turn again.
    pub fn unanswered(&mut self, cause: Error, now: Instant) {
        self.hold = self.turn.map(|turn| (now + turn, cause));
    }

    /// Notes that an attempt has been refused.
    pub fn failed(&mut self, cause: &Error, now: Instant) {
        if self.is_edge && self.turn.is_none() && closing::is_busy(cause) {
            self.turn = Some(Duration::from_millis(rand::random_range(DRAWN_TURN_MILLIS)));
        }
        let wait = cause.retry_after().unwrap_or_default().max(self.spacing());
        self.hold = Some((now + wait, cause.clone()));
    }

    /// Until when it must not dial, and why. None if it may dial now.
    pub fn hold(&self, now: Instant) -> Option<(Instant, Error)> {
        self.hold.clone().filter(|(until, _)| now < *until)
    }

    pub fn turn(&self) -> Duration {
        self.turn.unwrap_or_default()
    }

    /// What it adds to the pause between attempts. At the most it has one handshake under way, whose
    /// first packet QUIC repeats.
    pub fn spacing(&self) -> Duration {
        (self.turn() * 4).min(HANDSHAKE_TIMEOUT)
    }

    pub fn mark(&self) -> Option<Mark> {
        match (self.is_edge, self.turn) {
            (false, _) => Some(Mark::Urgent),
            (true, None) => Some(Mark::NoTurn),
            (true, Some(_)) => None,
        }
    }

    pub fn mtu(&self) -> Mtu {
        if self.turn >= Some(FLEET_TURN) { Mtu::Smallest } else { Mtu::Discovered }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn wait(schedule: &Schedule, now: Instant) -> Duration {
        schedule.hold(now).map_or(Duration::ZERO, |(until, _)| until - now)
    }

    #[test]
    fn only_an_edge_waits_for_its_turn() {
        let now = Instant::now();
        for (mut schedule, turn, expected) in [
            (Schedule::default(), 9 * SECOND, Duration::ZERO),
            (Schedule::for_edge(), Duration::ZERO, Duration::ZERO),
            (Schedule::for_edge(), 9 * SECOND, 9 * SECOND),
        ] {
            schedule.welcomed(turn);
            assert_eq!(wait(&schedule, now), Duration::ZERO);
            schedule.lost(now, 4 * SECOND);
            assert_eq!(wait(&schedule, now), expected.saturating_sub(4 * SECOND));
            schedule.unanswered(Error::unavailable("no answer"), now);
            assert_eq!(wait(&schedule, now), expected);
            schedule.lost(now, Duration::ZERO);
            assert_eq!(wait(&schedule, now), expected);
            assert_eq!(schedule.spacing().is_zero(), expected.is_zero());
            assert_eq!(schedule.hold(now + expected), None);
        }
    }

    #[test]
    fn any_client_stays_away_for_as_long_as_it_is_told() {
        let (now, full) = (Instant::now(), Error::unavailable("full").with_retry_after(7 * SECOND));
        for mut schedule in [Schedule::default(), Schedule::for_edge()] {
            schedule.failed(&Error::unavailable("it has no leader"), now);
            assert_eq!(schedule.hold(now), None);
            schedule.failed(&full, now);
            assert_eq!(schedule.hold(now), Some((now + 7 * SECOND, full.clone())));
        }
    }

    #[test]
    fn an_edge_without_a_turn_draws_one_when_a_node_is_busy() {
        let (now, mut schedule) = (Instant::now(), Schedule::for_edge());
        assert_eq!(schedule.mark(), Some(Mark::NoTurn));
        schedule.failed(&closing::busy("core"), now);
        assert!((SECOND..=5 * SECOND).contains(&wait(&schedule, now)));
        assert_eq!(schedule.mark(), None);

        let mut client = Schedule::default();
        client.failed(&closing::busy("core"), now);
        assert_eq!((client.hold(now), client.mark()), (None, Some(Mark::Urgent)));
    }
}
