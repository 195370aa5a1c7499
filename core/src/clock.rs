//! The core's time, which commits carry and by which everything expires.
//!
//! Commit times never go back and expiry deletes, so one wrong reading of the system clock would do
//! lasting harm. The core therefore counts on from its last good reading with the machine's steady
//! clock, and uses the system clock only while the two agree. It follows a jump once a majority of
//! several voters has made it too, or an operator accepts it.
//!
//! The count is kept in a file. The steady clock runs while the core is stopped, so a restart changes
//! nothing. After a reboot the downtime is unknown, and only an implausible one is taken for a jump.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use foreshore_model::units::format_duration;
use foreshore_model::{Result, Timestamp};
use foreshore_server::{blocking, steady_clock};
use foreshore_storage::write_atomically;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

const FILE: &str = "clock";
/// How far the clocks of voters may differ.
const TOLERANCE: Duration = Duration::from_secs(5);
/// The step that an only voter follows unasked, since no other can confirm a correction.
const LONE_TOLERANCE: Duration = Duration::from_mins(1);
const LONGEST_DOWNTIME: Duration = Duration::from_hours(365 * 24);
const SAVE_INTERVAL: Duration = Duration::from_mins(10);

/// A time, and what the steady clock read then.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Reading {
    pub time: Timestamp,
    steady: Duration,
}

impl Reading {
    /// Of the system clock.
    pub fn take() -> Self {
        Self { time: SystemTime::now().into(), steady: steady_clock() }
    }

    fn carried_to(self, other: Self) -> Timestamp {
        self.time + other.steady.saturating_sub(self.steady)
            - self.steady.saturating_sub(other.steady)
    }
}

fn distance(a: Timestamp, b: Timestamp) -> Duration {
    a.since(b).max(b.since(a))
}

#[derive(Clone, Copy)]
struct State {
    trusted: Reading,
    /// How much later than the count it may really be, since the machine was off.
    downtime: Duration,
    tolerance: Duration,
    is_outvoted: bool,
}

impl State {
    fn trusting(trusted: Reading) -> Self {
        Self { trusted, downtime: Duration::ZERO, tolerance: TOLERANCE, is_outvoted: false }
    }

    /// The core's time, when the system clock reads `system`.
    fn time_at(&self, system: Reading) -> Timestamp {
        let counted = self.trusted.carried_to(system);
        let plausible = counted - self.tolerance..=counted + self.tolerance + self.downtime;
        if plausible.contains(&system.time) { system.time } else { counted }
    }

    fn trust(&mut self, reading: Reading) {
        (self.trusted, self.downtime) = (reading, Duration::ZERO);
    }

    /// `others` are the readings of those of the `voters` that answered within `took` of `own`.
    fn compare(&mut self, own: Reading, took: Duration, others: &[Timestamp], voters: usize) {
        self.tolerance = if voters > 1 { TOLERANCE } else { LONE_TOLERANCE };
        let (earliest, latest) = (own.time - TOLERANCE, own.time + took + TOLERANCE);
        let behind = others.iter().filter(|time| **time < earliest).count();
        let ahead = others.iter().filter(|time| **time > latest).count();
        // On one side, so that however they differ, the clock in the middle may lead.
        let (against, silent) = (behind.max(ahead), voters.saturating_sub(1 + others.len()));
        let is_majority = |count: usize| count > 1 && count > voters / 2;
        if against > voters / 2 {
            self.is_outvoted = true;
            let near = |time| others.iter().filter(move |it| distance(**it, time) <= TOLERANCE);
            if let Some(time) = others.iter().find(|time| is_majority(near(**time).count())) {
                self.trust(Reading { time: *time, ..own });
            }
        } else if against + silent <= voters / 2 {
            // Silence is no agreement, or a wrong clock would win just when the leader dies.
            self.is_outvoted = false;
            if self.time_at(own) == own.time || is_majority(1 + others.len() - behind - ahead) {
                self.trust(own);
            }
        }
    }

    fn to_saved(self, system: Reading, boot: Option<String>) -> Saved {
        let time = self.time_at(system);
        let has_jumped = time != system.time;
        // A reboot must not pass off a jump that is already known as downtime.
        let ahead = Some(system.time.since(time)).filter(|ahead| !ahead.is_zero());
        Saved {
            boot,
            reading: Reading { time, ..system },
            has_jumped,
            downtime: if has_jumped { self.downtime } else { Duration::ZERO },
            downtime_if_rebooted: ahead.map_or(LONGEST_DOWNTIME, |it| LONGEST_DOWNTIME.min(it / 2)),
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Saved {
    /// Steady readings compare only within one boot.
    boot: Option<String>,
    reading: Reading,
    has_jumped: bool,
    downtime: Duration,
    downtime_if_rebooted: Duration,
}

impl Saved {
    fn resume(&self, system: Reading, boot: Option<&str>) -> State {
        if boot.is_some() && self.boot.as_deref() == boot {
            return State { downtime: self.downtime, ..State::trusting(self.reading) };
        }
        let at_least = Reading { time: self.reading.time, ..system };
        State { downtime: self.downtime_if_rebooted, ..State::trusting(at_least) }
    }
}

pub(crate) struct Clock {
    state: RwLock<State>,
    path: PathBuf,
    boot: Option<String>,
    saved: Mutex<Option<Saved>>,
}

impl Clock {
    /// With no count to go on from, it trusts the system clock.
    pub fn open(dir: &Path) -> Result<Self> {
        let (path, system) = (dir.join(FILE), Reading::take());
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok();
        let saved = match std::fs::read(&path) {
            Ok(bytes) => serde_json::from_slice::<Saved>(&bytes).ok(),
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => None,
            Err(cause) => return Err(crate::files::failed("read", &path)(cause)),
        };
        let state = saved.map_or(State::trusting(system), |it| it.resume(system, boot.as_deref()));
        let clock = Self { state: RwLock::new(state), path, boot, saved: Mutex::new(None) };
        clock.save_if_changed().map(|()| clock)
    }

    pub fn now(&self) -> Timestamp {
        self.state.read().time_at(Reading::take())
    }

    /// `others` are the readings of those of the `voters` that have answered since `own` was taken.
    pub fn compare(&self, own: Reading, others: &[Timestamp], voters: usize) {
        self.state.write().compare(own, steady_clock().saturating_sub(own.steady), others, voters);
    }

    pub fn is_outvoted(&self) -> bool {
        self.state.read().is_outvoted
    }

    /// Follows the system clock, wherever it has jumped to. Blocks.
    pub fn accept(&self) -> Result<()> {
        self.state.write().trust(Reading::take());
        self.save_if_changed()
    }

    /// Keeps the file up to date. Never returns.
    pub async fn run_saver(self: Arc<Self>) {
        loop {
            let clock = self.clone();
            if let Err(error) = blocking(move || clock.save_if_changed()).await {
                tracing::debug!("saving the time will be tried again: {error}");
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    /// Blocks.
    fn save_if_changed(&self) -> Result<()> {
        let (mut saved, state) = (self.saved.lock(), *self.state.read());
        let new = state.to_saved(Reading::take(), self.boot.clone());
        let is_current = |old: &Saved| {
            old.has_jumped == new.has_jumped
                && new.reading.steady.saturating_sub(old.reading.steady) < SAVE_INTERVAL
                && distance(old.reading.carried_to(new.reading), new.reading.time) < TOLERANCE / 5
        };
        if !saved.as_ref().is_some_and(is_current) {
            write_atomically(&self.path, serde_json::to_vec(&new).expect("it is plain data"))?;
            *saved = Some(new);
        }
        Ok(())
    }

    /// `committed` is the time of the latest commit.
    pub fn problem(&self, committed: Timestamp) -> Option<String> {
        let (state, system) = (*self.state.read(), Reading::take());
        let now = state.time_at(system);
        let in_words = |a, b| format_duration(Duration::from_secs(distance(a, b).as_secs()));
        if state.is_outvoted {
            Some("this core's clock disagrees with the majority's, so it does not lead".into())
        } else if now != system.time {
            Some(format!(
                "the system clock has jumped {} {}, and this core goes on from the time before; \
                 set the clock right, or if it is right, run `cluster accept-clock` against this \
                 core's folder",
                in_words(now, system.time),
                if system.time > now { "ahead" } else { "back" }
            ))
        } else {
            (committed > now + LONE_TOLERANCE).then(|| {
                format!(
                    "the last commit's time is {} ahead of the clock, so time stands still for \
                     expiry and delayed tasks until the clock gets there",
                    in_words(committed, now)
                )
            })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_hours(1);

    fn at(hours: u32) -> Timestamp {
        Timestamp::from_micros(0) + HOUR * hours
    }

    /// The system clock says `hours`, when the machine has been up for `uptime` hours.
    fn reads(hours: u32, uptime: u32) -> Reading {
        Reading { time: at(hours), steady: HOUR * uptime }
    }

    fn compared(mut state: State, own: Reading, others: &[Timestamp], voters: usize) -> State {
        state.compare(own, Duration::ZERO, others, voters);
        state
    }

    fn restarted(state: State, stop: Reading, start: Reading, boot: &str) -> State {
        state.to_saved(stop, Some("first".into())).resume(start, Some(boot))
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
            let state = compared(State::trusting(reads(5, 0)), reads(5, 0), others, voters);
            assert_eq!(state.is_outvoted, is_outvoted, "{others:?} of {voters}");
        }
    }

    #[test]
    fn a_jump_reaches_no_commit_unless_a_majority_of_several_has_jumped_too() {
        for jumped in [900, 1] {
            for (others, voters, is_followed) in [
                (&[][..], 1, false),
                (&[], 2, false),
                (&[at(6)], 2, false),
                (&[at(jumped)], 2, true),
                (&[at(6)], 3, false),
                (&[at(6), at(6)], 3, false),
                (&[at(jumped), at(6)], 3, true),
            ] {
                let own = reads(jumped, 1);
                let state = compared(State::trusting(reads(5, 0)), own, others, voters);
                let expected = at(if is_followed { jumped } else { 6 });
                assert_eq!(state.time_at(own), expected, "{others:?} of {voters}");
            }
        }
    }

    #[test]
    fn a_core_that_starts_with_a_wrong_clock_takes_the_majoritys_time() {
        let state = compared(State::trusting(reads(900, 0)), reads(900, 0), &[at(5), at(5)], 3);
        assert_eq!(state.time_at(reads(901, 1)), at(6));
        assert_eq!(compared(state, reads(901, 1), &[at(6)], 3).time_at(reads(901, 1)), at(6));
    }

    #[test]
    fn a_jump_while_stopped_is_told_from_downtime() {
        let state = State::trusting(reads(50, 1));
        let time = |start, boot| restarted(state, reads(50, 1), start, boot).time_at(start);
        assert_eq!(time(reads(90, 41), "first"), at(90));
        assert_eq!(time(reads(90, 2), "first"), at(51));
        assert_eq!(time(reads(90, 0), "second"), at(90));
        assert_eq!(time(reads(20_000, 0), "second"), at(50));
    }

    #[test]
    fn a_reboot_hides_no_known_jump_and_refuses_no_correction() {
        let (state, jumped) = (State::trusting(reads(50, 1)), reads(900, 1));
        let time = |start| restarted(state, jumped, start, "second").time_at(start);
        assert_eq!((time(reads(902, 0)), time(reads(52, 0))), (at(50), at(52)));

        // A machine with no battery starts in 1970, and is then set right.
        let unset = restarted(state, reads(50, 1), reads(0, 0), "second");
        let unset = compared(unset, reads(0, 0), &[], 1);
        assert_eq!((unset.time_at(reads(1, 1)), unset.time_at(reads(70, 1))), (at(51), at(70)));
    }
}
