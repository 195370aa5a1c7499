//! The time that commits carry. It never goes back, so one wrong reading would stay for good, and
//! would expire everything with a lifetime. Among several voters it is held to the majority's.

use std::time::{Duration, Instant, SystemTime};

use foreshore_model::Timestamp;
use parking_lot::Mutex;

const TOLERANCE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct Clock(Mutex<Checked>);

#[derive(Default)]
struct Checked {
    /// The last reading that other voters had the chance to dispute, and did not.
    agreed: Option<(Timestamp, Instant)>,
    is_outvoted: bool,
}

impl Clock {
    /// A jump ahead counts only once it has been compared.
    pub fn now(&self) -> Timestamp {
        self.bounded(SystemTime::now().into())
    }

    fn bounded(&self, reading: Timestamp) -> Timestamp {
        let agreed = self.0.lock().agreed;
        agreed.map_or(reading, |(time, then)| reading.min(time + then.elapsed() + TOLERANCE))
    }

    /// `others` are the readings of those of the `voters` that answered, made between `began`, when
    /// this clock read `own`, and now.
    pub fn compare(&self, (own, began): (Timestamp, Instant), others: &[Timestamp], voters: usize) {
        let (earliest, latest) = (own - TOLERANCE, own + began.elapsed() + TOLERANCE);
        let behind = others.iter().filter(|time| **time < earliest).count();
        let ahead = others.iter().filter(|time| **time > latest).count();
        // On one side, so that however they differ, the clock in the middle may lead.
        let (against, silent) = (behind.max(ahead), voters.saturating_sub(1 + others.len()));
        let mut checked = self.0.lock();
        if against > voters / 2 {
            checked.is_outvoted = true;
        } else if against + silent <= voters / 2 {
            // Silence is no agreement, or a wrong clock would win just when the leader dies.
            *checked = Checked { agreed: (voters > 1).then_some((own, began)), is_outvoted: false };
        }
    }

    pub fn is_outvoted(&self) -> bool {
        self.0.lock().is_outvoted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_hours(1);

    fn at(hours: u32) -> Timestamp {
        Timestamp::from_micros(0) + HOUR * hours
    }

    #[test]
    fn only_a_majority_on_one_side_outvotes_a_clock() {
        for (others, voters, is_outvoted) in [
            (&[at(9), at(9)][..], 3, true),
            (&[at(1), at(2)], 3, true),
            (&[at(1), at(9)], 3, false),
            (&[at(5), at(9)], 3, false),
            (&[at(9)], 2, false),
            (&[at(9), at(9), at(5)], 5, false),
        ] {
            let clock = Clock::default();
            clock.compare((at(5), Instant::now()), others, voters);
            assert_eq!(clock.is_outvoted(), is_outvoted, "{others:?} of {voters}");
        }
    }

    #[test]
    fn a_jump_ahead_reaches_no_commit_unless_the_others_have_jumped_too() {
        let clock = Clock::default();
        clock.compare((at(5), Instant::now()), &[at(5), at(5)], 3);
        assert!(clock.bounded(at(900)) < at(6));
        clock.compare((at(900), Instant::now()), &[at(5), at(5)], 3);
        assert!(clock.bounded(at(900)) < at(6));
        clock.compare((at(900), Instant::now()), &[at(5)], 3);
        assert!(clock.is_outvoted() && clock.bounded(at(900)) < at(6));
        clock.compare((at(900), Instant::now()), &[at(900), at(5)], 3);
        assert_eq!(clock.bounded(at(900)), at(900));
    }
}
