//! What the core does later: a delayed task runs once and never early, and a sink skips nothing.

use std::collections::HashSet;

use bytes::Bytes;
use foreshore_engine::delayed::List;
use foreshore_engine::sink::{Progress, dead_letters};
use foreshore_model::commit::Effect;
use foreshore_model::{Position, Put, Scheduled, Scope, Value};
use foreshore_state::replication;

use super::Oracle;
use super::history::State;
use super::serial::count;
use crate::duties::OUTAGE;
use crate::setting::{FACTS, REGISTERS, SINK};

/// What a delayed task leaves when it runs. That it leaves it only once is checked for every write.
pub enum Trace {
    Put(Box<Put>),
    Bit((String, i64)),
}

impl Trace {
    fn is_in(&self, state: &State) -> bool {
        match self {
            Self::Put(put) => state
                .item(REGISTERS, &put.id)
                .is_some_and(|it| Value::Inline(it.value) == put.value),
            Self::Bit((id, bit)) => count(state, id) & bit != 0,
        }
    }
}

impl Oracle {
    /// `must_run` is none if nobody knows whether it was cancelled in time.
    pub fn delayed(&mut self, kept: Scheduled, trace: Trace, must_run: Option<bool>) {
        self.delayed.push((kept, trace, must_run));
    }

    pub fn check_delayed(&self) {
        let head = self.history.head();
        let stands = |(kept, ..): &&(Scheduled, _, _)| self.history.leads_to(kept.id.0, head);
        for (Scheduled { id, due }, trace, must_run) in self.delayed.iter().filter(stands) {
            let ran = self.history.between(Position::ORIGIN, head).find(|state| trace.is_in(state));
            assert!(ran.is_none_or(|state| state.time >= *due), "G2: delayed task {id} ran early");
            match must_run {
                Some(true) => assert!(ran.is_some(), "G1: delayed task {id} never ran"),
                Some(false) if self.history.restores == 0 => {
                    assert!(ran.is_none(), "G2: delayed task {id} was cancelled, and ran")
                }
                _ => {}
            }
        }
    }

    /// The commits that a message tells of, or admits to having missed.
    fn told_of(&self, body: &[u8]) -> Vec<Position> {
        let body: serde_json::Value = serde_json::from_slice(body).unwrap();
        let position = |json: &serde_json::Value| json.as_str().unwrap().parse().unwrap();
        let each = |change: &serde_json::Value| match change.get("after") {
            Some(after) => Vec::from_iter(
                self.history
                    .between(position(after), position(&change["position"]))
                    .map(|it| it.position),
            ),
            None => vec![position(&change["position"])],
        };
        body["changes"].as_array().unwrap().iter().flat_map(each).collect()
    }

    /// The first commit for the sink, up to `through`, that the endpoint has not been told of.
    fn first_untold(&self, through: Position, excused: &HashSet<Position>) -> Option<Position> {
        let scopes = vec![Scope::new(FACTS, "")].into();
        let is_news = |it: &Effect| {
            !matches!(it, Effect::Row { .. }) && replication::covers(&scopes, it.key())
        };
        let due = self
            .history
            .between(Position::ORIGIN, through)
            .filter(|it| it.effects.iter().any(is_news));
        due.map(|state| state.position)
            .find(|it| !self.posted.contains(it) && !excused.contains(it))
    }

    /// Whatever came before a message has been received, or is a dead letter.
    pub fn receive(&mut self, body: &[u8]) {
        let told = self.told_of(body);
        assert!(told.is_sorted_by_key(|at| at.seq), "G4: a sink's message is out of order");
        self.posted.extend(&told);
        let head = self.history.at(self.history.head());
        let Some(last) = told.last().filter(|last| self.history.leads_to(**last, head.position))
        else {
            return;
        };
        let sink = &head.catalog.sinks[SINK];
        let dead = dead_letters(&head.rows, sink, 0).unwrap();
        assert_eq!(Progress::of(&head.rows, sink).unwrap().dead_count(), dead.len() as u64);
        assert!(
            sink.settings.attempts > 0 || dead.iter().all(|letter| letter.cause != OUTAGE),
            "G4: a sink set aside a message that its endpoint had not refused"
        );
        let dead = dead.iter().flat_map(|letter| self.told_of(&letter.body)).collect();
        assert_eq!(
            self.first_untold(*last, &dead),
            None,
            "G1: a sink skipped a commit before {last}"
        );
    }

    pub fn sink_needs_replay(&self) -> bool {
        let head = self.history.at(self.history.head());
        let sink = &head.catalog.sinks[SINK];
        let progress = Progress::of(&head.rows, sink).unwrap();
        progress.dead_count() > 0 || progress.is_stopped(sink)
    }

    /// A task that has yet to run, or a commit that has yet to be posted.
    pub fn unfinished_duty(&self) -> Option<String> {
        let head = self.history.at(self.history.head());
        let mut waiting = [List::Writes, List::Calls]
            .into_iter()
            .flat_map(|it| it.slots(&head.rows, Bytes::new()));
        let task = waiting
            .next()
            .map(|slot| format!("G1: delayed task {} has not run", slot.unwrap().id()));
        task.or(self
            .first_untold(head.position, &HashSet::new())
            .map(|at| format!("G1: the sink has not posted {at}")))
    }
}
