//! How long Raft waits, given the measured round trips between cores.
//!
//! Heartbeats leave at a fixed interval, answered or not, so they arrive at that interval over a link
//! of any length. The round trip matters only where a core waits for something to go and come back:
//!
//! | Wait | Grows with the round trip to | Because |
//! | --- | --- | --- |
//! | A follower's, before it campaigns | The leader | A lost packet takes that long to send again |
//! | That of a core with no leader | The farthest voter | Votes must come back, and the winner be heard |
//! | A leader's, for a majority | The farthest voter | That voter is needed as soon as a nearer one fails |
//!
//! A core that has not been measured counts as near. No wait is needed for safety: one that is too
//! short costs a pre-vote that is refused, or a request that is tried again.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use super::types::NodeId;

pub const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(350);
/// The waits grow no further than for this, so a core that is further away gets no vote.
pub const LONGEST_ROUND_TRIP: Duration = Duration::from_secs(1);
/// Time to connect to the farthest voter and have its answer.
pub const CALL_TIMEOUT: Duration = LONGEST_ROUND_TRIP.saturating_mul(4);
/// For this long after hearing from its leader, a follower helps to elect no other.
const LEASE: Duration = Duration::from_millis(800);
/// A campaign waits for a time drawn from these milliseconds, so that two seldom start together.
pub const ELECTION_DELAY_MILLIS: Range<u64> = 500..800;

/// How long after sending what a majority has answered a leader may still propose. The answer takes
/// one round trip, the next heartbeat may take another, and a third allows for loss.
pub fn leader_lease(round_trip: Duration) -> Duration {
    LEASE + 3 * round_trip
}

/// The round trip to each core that this one is connected to.
#[derive(Default)]
pub struct RoundTrips(BTreeMap<NodeId, Duration>);

impl RoundTrips {
    /// `exchange` is how long a request took, and `smoothed` is QUIC's estimate from before it was
    /// sent. A core that freezes lengthens the first, and the second only once it has woken. So only
    /// distance lengthens both.
    pub fn record(&mut self, id: NodeId, smoothed: Duration, exchange: Duration) {
        self.0.insert(id, smoothed.min(exchange));
    }

    pub fn retain(&mut self, keeps: impl Fn(NodeId) -> bool) {
        self.0.retain(|id, _| keeps(*id));
    }

    pub fn get(&self, id: NodeId) -> Duration {
        self.0.get(&id).copied().unwrap_or_default()
    }

    /// At most [`LONGEST_ROUND_TRIP`].
    pub fn longest(&self, ids: impl IntoIterator<Item = NodeId>) -> Duration {
        ids.into_iter().map(|id| self.get(id)).max().unwrap_or_default().min(LONGEST_ROUND_TRIP)
    }
}

/// The last thing that a core which does not lead has accepted: a leader's message, or a vote.
#[derive(Clone, Copy, Debug)]
pub struct Contact {
    pub is_with_leader: bool,
    pub age: Duration,
    /// To the leader, or if there is none, to the farthest voter.
    pub round_trip: Duration,
}

impl Contact {
    pub fn is_leased(self) -> bool {
        self.is_with_leader && self.age < LEASE
    }

    /// Zero once a campaign is due. It starts with a pre-vote, which can be repeated without waiting
    /// for its answers, since late ones count for the repeat.
    pub fn time_to_campaign(self, delay: Duration, since_campaign: Duration) -> Duration {
        let lease = if self.is_with_leader { LEASE } else { Duration::ZERO };
        let timeout = lease + delay + 2 * self.round_trip;
        timeout.saturating_sub(self.age).max(delay.saturating_sub(since_campaign))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LONG_AGO: Duration = Duration::from_mins(1);

    fn ms(millis: u64) -> Duration {
        Duration::from_millis(millis)
    }

    fn contact(is_with_leader: bool, age: u64, round_trip: u64) -> Contact {
        Contact { is_with_leader, age: ms(age), round_trip: ms(round_trip) }
    }

    #[test]
    fn a_follower_waits_longer_for_a_leader_that_is_further_away() {
        let wait = |age, round_trip, delay| {
            contact(true, age, round_trip).time_to_campaign(ms(delay), LONG_AGO)
        };
        let Range { start: least, end: most } = ELECTION_DELAY_MILLIS;
        assert_eq!((wait(0, 0, least), wait(0, 0, most)), (ms(1_300), ms(1_600)));
        assert_eq!(wait(0, 600, least), ms(2_500));
        assert_eq!((wait(2_400, 600, least), wait(2_600, 600, least)), (ms(100), ms(0)));
    }

    #[test]
    fn a_link_that_suddenly_lengthens_causes_no_campaign_before_it_is_measured() {
        let gap = HEARTBEAT_INTERVAL + LONGEST_ROUND_TRIP / 2;
        let unmeasured = Contact { age: gap, ..contact(true, 0, 0) };
        assert!(!unmeasured.time_to_campaign(ms(ELECTION_DELAY_MILLIS.start), LONG_AGO).is_zero());
    }

    #[test]
    fn a_far_voter_is_free_to_vote_as_soon_as_a_near_one() {
        for round_trip in [0, 600] {
            assert!(contact(true, 799, round_trip).is_leased());
            assert!(!contact(true, 800, round_trip).is_leased());
            assert!(!contact(false, 0, round_trip).is_leased());
        }
    }

    #[test]
    fn an_election_is_given_time_to_end_and_pre_votes_are_spaced() {
        assert_eq!(contact(false, 0, 0).time_to_campaign(ms(500), LONG_AGO), ms(500));
        assert_eq!(contact(false, 0, 600).time_to_campaign(ms(500), LONG_AGO), ms(1_700));
        assert_eq!(contact(true, 9_000, 600).time_to_campaign(ms(500), ms(200)), ms(300));
    }

    #[test]
    fn a_leaders_lease_outlasts_the_gap_between_answers() {
        for round_trip in [ms(0), ms(230), ms(600), LONGEST_ROUND_TRIP] {
            let oldest_answered = round_trip + round_trip.max(HEARTBEAT_INTERVAL);
            assert!(leader_lease(round_trip) > oldest_answered + HEARTBEAT_INTERVAL);
        }
    }

    #[test]
    fn only_distance_lengthens_a_round_trip() {
        let mut round_trips = RoundTrips::default();
        for (smoothed, exchange, expected) in [
            // A core freezes during a request, and its late acknowledgements then mislead QUIC.
            (1, 1_400, 1),
            (180, 2, 2),
            // The link lengthens, and shortens again.
            (300, 605, 300),
            (600, 605, 600),
            (600, 3, 3),
        ] {
            round_trips.record(7, ms(smoothed), ms(exchange));
            assert_eq!(round_trips.get(7), ms(expected));
        }
    }

    #[test]
    fn only_the_cores_that_are_named_and_connected_count() {
        let mut round_trips = RoundTrips::default();
        assert_eq!(round_trips.longest([1, 2, 3]), ms(0));
        for (id, millis) in [(1, 2), (2, 600), (3, 5_000)] {
            round_trips.record(id, ms(millis), ms(millis));
        }
        assert_eq!(round_trips.longest([1, 2]), ms(600));
        assert_eq!(round_trips.longest([1, 3]), LONGEST_ROUND_TRIP);
        round_trips.retain(|id| id != 2);
        assert_eq!(round_trips.longest([1, 2]), ms(2));
    }
}
