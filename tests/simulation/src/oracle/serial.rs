//! G2 and G7: each serial request takes effect once, at one moment while it is being made.

use bytes::Bytes;
use foreshore_model::commit::{Commit, Effect};
use foreshore_model::{CallResult, Condition, ErrorKind, Position, Put, Receipt, Result, Value};
use foreshore_state::keys::Scoped;

use super::Oracle;
use super::history::State;
use crate::setting::{COUNTERS, REGISTERS, TALLIES};

/// So many calls share a counter.
const BITS: usize = 60;

/// How far history had come when a request was first made.
#[derive(Clone, Copy)]
pub struct HistoryPoint {
    head: Position,
    restores: u32,
}

pub(super) struct Register {
    condition: Option<Condition>,
    /// More than one only in different histories.
    landed: Vec<Position>,
}

fn holds(condition: Option<Condition>, state: &State, id: &str) -> bool {
    let version = state.item(REGISTERS, id).map(|item| item.version);
    condition.is_none_or(|condition| match condition {
        Condition::Absent => version.is_none(),
        Condition::Version(wanted) => version == Some(wanted),
    })
}

pub(super) fn count(state: &State, id: &str) -> i64 {
    count_in(state, COUNTERS, id).unwrap_or(0)
}

pub(super) fn count_in(state: &State, ns: &str, id: &str) -> Option<i64> {
    state.item(ns, id).map(|item| item.json().unwrap())
}

fn value_of(put: &Put) -> Bytes {
    let Value::Inline(value) = &put.value else { unreachable!("none is large") };
    value.clone()
}

impl Oracle {
    pub fn history_point(&self) -> HistoryPoint {
        HistoryPoint { head: self.history.head(), restores: self.history.restores }
    }

    pub fn will_put(&mut self, put: &Put) -> HistoryPoint {
        self.registers.insert(value_of(put), Register { condition: put.condition, landed: vec![] });
        self.history_point()
    }

    /// A counter, and a bit that no other call or patch adds to it.
    pub fn new_bit(&mut self, shop: &str) -> (String, i64) {
        self.bits_given += 1;
        (format!("{shop}{}", self.bits_given / BITS), 1 << (self.bits_given % BITS))
    }

    pub(super) fn check_serial(
        &mut self,
        before: &State,
        Commit { position, effects, .. }: &Commit,
    ) {
        let after = self.history.at(*position);
        for effect in effects.iter().filter(|effect| matches!(effect, Effect::Item { .. })) {
            let Scoped { ns, id, .. } = Scoped::parse(effect.key()).unwrap();
            if ns == COUNTERS || ns == TALLIES {
                let [old, new] = [before, after].map(|it| count_in(it, ns, &id).unwrap_or(0));
                let adds_a_bit = new & old == old && (new ^ old).count_ones() == 1;
                assert!(
                    adds_a_bit,
                    "G7: at {position} a call or a patch ran twice, or undid another"
                );
            } else if ns == REGISTERS {
                let put = self.registers.get_mut(&after.item(ns, &id).unwrap().value).unwrap();
                assert!(
                    holds(put.condition, before, &id),
                    "G2: a condition was false at {position}"
                );
                let is_repeat = put.landed.iter().any(|at| self.history.leads_to(*at, *position));
                assert!(!is_repeat, "G7: a write took effect again at {position}");
                put.landed.push(*position);
            }
        }
    }

    /// An answer from `position` holds all that was committed when it was asked for.
    pub fn check_latest(&self, asked: HistoryPoint, position: Position) {
        self.check_committed(position);
        let is_fresh = self.history.leads_to(asked.head, position);
        let is_excused = asked.restores != self.history.restores;
        assert!(is_fresh || is_excused, "G2: an answer from {position}, after {}", asked.head);
    }

    pub fn check_put(&self, asked: HistoryPoint, put: &Put, answer: Result<Receipt>) {
        match answer {
            Ok(Receipt { position, .. }) => {
                self.check_latest(asked, position);
                let landed = &self.registers[&value_of(put)].landed;
                assert!(
                    landed.contains(&position),
                    "G1: an acknowledged write is not at {position}"
                );
            }
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::ConditionFailed, "{error}");
                let meanwhile = self.history.between(asked.head, self.history.head());
                let mut states = meanwhile.chain([self.history.at(asked.head)]);
                let had_cause = states.any(|state| !holds(put.condition, state, &put.id));
                let is_excused = asked.restores != self.history.restores;
                assert!(had_cause || is_excused, "G2: a condition that held all along has failed");
            }
        }
    }

    pub fn check_call(&self, asked: HistoryPoint, (id, bit): &(String, i64), result: &CallResult) {
        self.check_latest(asked, result.position);
        let count = count(self.history.at(result.position), id);
        let is_true = count & bit != 0 && result.value == count.to_string();
        assert!(is_true, "G2: a call's result is not what {} holds", result.position);
    }

    /// Whoever retries a rejected call relies on its never having run.
    pub fn check_rejected_calls(&self) {
        let head = self.history.at(self.history.head());
        for argument in self.rejected_calls.iter().filter(|_| self.history.restores == 0) {
            let add: serde_json::Value = serde_json::from_slice(argument).unwrap();
            let (id, bit) = (add["id"].as_str().unwrap(), add["by"].as_i64().unwrap());
            assert_eq!(count(head, id) & bit, 0, "G7: call {add} was rejected, and ran");
        }
    }
}
