//! What a run did, and whether that was enough to show anything.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::time::Duration;

use foreshore::Epoch;

use crate::record::{Answer, Records};
use crate::schedule::{FaultKind, Victim};
use crate::workload::KINDS;

/// Of each kind of request, for each round. An idle machine gets through ten times as many.
const FEWEST_ACKNOWLEDGED: u64 = 3;

#[derive(Debug, Default)]
pub struct Tally {
    pub(crate) rounds: u64,
    pub(crate) under_faults: Duration,
    answers: BTreeMap<(&'static str, Answer), u64>,
    faults: BTreeMap<FaultKind, BTreeMap<Victim, u64>>,
    /// Each leader draws a new one.
    epochs: HashSet<Epoch>,
    commits: usize,
    watched: usize,
    rejected: usize,
    histories: u64,
}

impl Tally {
    pub(crate) fn add(&mut self, round: &Records) {
        self.rounds += 1;
        self.under_faults += round.under_faults;
        for (kind, count) in &round.answers {
            *self.answers.entry(*kind).or_default() += count;
        }
        for fault in &round.faults {
            *self.faults.entry(fault.harm).or_default().entry(fault.victim).or_default() += 1;
        }
        self.epochs.extend(round.sightings.iter().map(|sighting| sighting.position.epoch));
        self.commits += round.log.values().map(Vec::len).sum::<usize>();
        self.watched += round.stretches.iter().map(|it| it.commits.len()).sum::<usize>();
        self.rejected += round.rejected.len();
        self.histories += round.histories_checked;
    }

    fn count(&self, kind: &'static str, answer: Answer) -> u64 {
        self.answers.get(&(kind, answer)).copied().unwrap_or(0)
    }

    fn leader_changes(&self) -> usize {
        self.epochs.len().saturating_sub(1)
    }

    /// What was lacking, if the checks had too little to find fault with.
    pub(crate) fn shortfall(&self) -> Option<String> {
        let is_rare =
            |kind| self.count(kind, Answer::Acknowledged) < FEWEST_ACKNOWLEDGED * self.rounds;
        let lacks = [
            (self.faults.is_empty(), "no fault landed"),
            (self.leader_changes() == 0, "the leader never changed"),
            (self.watched == 0, "no watcher saw a commit"),
        ];
        let lack = lacks.into_iter().find_map(|(is_so, lack)| is_so.then(|| lack.to_owned()));
        let rare = KINDS.into_iter().find(|kind| is_rare(kind));
        lack.or(rare.map(|kind| format!("too few of {kind:?} were acknowledged")))
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use Answer::*;
        writeln!(f, "\n{:<16} acknowledged      refused       failed      unknown", "request")?;
        for kind in KINDS {
            let counts = [Acknowledged, Refused, Failed, Unknown].map(|it| self.count(kind, it));
            writeln!(f, "{kind:<16}{}", counts.map(|count| format!("{count:>13}")).concat())?;
        }
        writeln!(f)?;
        for (harm, victims) in &self.faults {
            writeln!(f, "{:>9} {harm:?} {victims:?}", victims.values().sum::<u64>())?;
        }
        writeln!(f)?;
        for (count, what) in [
            (self.rounds, "rounds"),
            (self.under_faults.as_secs(), "seconds of faults"),
            (self.leader_changes() as u64, "leader changes"),
            (self.commits as u64, "commits"),
            (self.watched as u64, "commits seen by watchers"),
            (self.count("watch", Failed), "watches that ended in an error and were resumed"),
            (self.count("watch", Refused), "watches that lost their history and began again"),
            (self.rejected as u64, "outbox entries rejected"),
            (self.histories, "serial histories checked by Porcupine"),
        ] {
            writeln!(f, "{count:>9} {what}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_without_faults_a_failover_or_work_falls_short() {
        let shortfall = |spoil: fn(&mut Tally)| {
            let mut tally = Tally {
                rounds: 2,
                answers: KINDS.map(|kind| ((kind, Answer::Acknowledged), 6)).into(),
                faults: [(FaultKind::Kill, [(Victim::Leader, 1)].into())].into(),
                epochs: [Epoch(1), Epoch(2)].into(),
                watched: 1,
                ..Tally::default()
            };
            spoil(&mut tally);
            tally.shortfall().unwrap_or_default()
        };
        assert_eq!(shortfall(|_| {}), "");
        assert!(shortfall(|it| it.faults.clear()).contains("no fault"));
        assert!(shortfall(|it| it.epochs.retain(|epoch| epoch.0 == 1)).contains("leader"));
        assert!(shortfall(|it| it.watched = 0).contains("watcher"));
        assert!(shortfall(|it| it.rounds = 3).contains("too few"));
    }
}
