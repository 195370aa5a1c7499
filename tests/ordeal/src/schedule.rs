//! Which faults strike, when, and for how long. It follows from the seed alone.

use std::time::Duration;

use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

/// Longer than a connection outlasts silence.
const LONG_OUTAGE: Duration = Duration::from_secs(12);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FaultKind {
    /// `kill -9`, and a start on the same folder.
    Kill,
    /// SIGSTOP, and SIGCONT.
    Freeze,
    /// Nothing passes between it and any other node.
    Partition,
    /// Requests arrive over its lines, and their replies do not.
    LostReplies,
    /// Its lines lose, repeat, delay and reorder datagrams.
    Noise,
}

/// A core is named by the part that it plays when its episode begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Victim {
    Leader,
    Follower,
    AllCores,
    Relay,
    Shop,
    Depot,
}

const FAULT_KINDS: [FaultKind; 5] = [
    FaultKind::Kill,
    FaultKind::Freeze,
    FaultKind::Partition,
    FaultKind::LostReplies,
    FaultKind::Noise,
];
/// The leader has most to get wrong, so it is here twice.
const VICTIMS: [Victim; 7] = {
    use Victim::*;
    [Leader, Leader, Follower, AllCores, Relay, Shop, Depot]
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault {
    /// The time from the fault before it, or from the start of the episode.
    pub after: Duration,
    pub harm: FaultKind,
    pub victim: Victim,
}

/// Faults that pile up, and are healed together.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Episode {
    pub faults: Vec<Fault>,
    /// From the last fault on.
    pub lasts: Duration,
}

pub struct Schedule {
    random: SmallRng,
    /// Faults are dealt rather than drawn, so that each comes up within a few rounds.
    deck: Vec<(FaultKind, Victim)>,
}

impl Schedule {
    /// It begins with the leader's death, so that the shortest run has a failover.
    pub fn new(seed: u64) -> Self {
        Self {
            random: SmallRng::seed_from_u64(seed),
            deck: vec![(FaultKind::Kill, Victim::Leader)],
        }
    }

    /// Episodes that take at least `length` together.
    pub fn next(&mut self, length: Duration) -> Vec<Episode> {
        let (mut episodes, mut planned) = (Vec::new(), Duration::ZERO);
        while planned < length {
            let count = self.random.random_range(1..=3);
            let faults = Vec::from_iter((0..count).map(|number| self.deal(number == 0)));
            let is_long = self.random.random_ratio(1, 12);
            let lasts = if is_long { LONG_OUTAGE } else { self.millis(200..4_000) };
            planned += lasts + faults.iter().map(|fault| fault.after).sum::<Duration>();
            episodes.push(Episode { faults, lasts });
        }
        episodes
    }

    fn deal(&mut self, is_first: bool) -> Fault {
        if self.deck.is_empty() {
            self.deck
                .extend(FAULT_KINDS.iter().flat_map(|harm| VICTIMS.map(|victim| (*harm, victim))));
            self.deck.shuffle(&mut self.random);
        }
        let (harm, victim) = self.deck.pop().expect("it has been filled");
        Fault { after: self.millis(if is_first { 1_000..3_000 } else { 0..1_000 }), harm, victim }
    }

    fn millis(&mut self, range: std::ops::Range<u64>) -> Duration {
        Duration::from_millis(self.random.random_range(range))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_seed_gives_one_schedule_and_a_few_minutes_of_it_have_every_fault() {
        let plan = |seed| Schedule::new(seed).next(Duration::from_mins(4));
        assert_eq!(plan(7), plan(7));
        assert_ne!(plan(7), plan(8));
        let faults = plan(7).into_iter().flat_map(|episode| episode.faults);
        let kinds = BTreeSet::from_iter(faults.map(|fault| (fault.harm, fault.victim)));
        assert_eq!(kinds.len(), FAULT_KINDS.len() * BTreeSet::from(VICTIMS).len());
    }
}
