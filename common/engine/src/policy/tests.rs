//! Writes that commit between a policy's view and its step.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foreshore_model::commit::Effect;
use foreshore_model::plugin::Decision;
use foreshore_model::{
    Delete, DeleteRange, Epoch, Format, Grant, Mode, Namespace, Op, Outcome, Position, Priority,
    Put, Query, Result, Rule, Timestamp, Write,
};
use foreshore_state::conformance::MemorySnapshot;
use foreshore_state::{Catalog, Table};

use super::queue::DEBOUNCE;
use super::{CompactionQueue, RecordDecisions, RunOutcome, Step};
use crate::{Sweeper, Txn};

const fn at(micros: i64) -> Timestamp {
    Timestamp::from_micros(micros)
}

/// A namespace `n` with a policy, whose record `r` starts with `a=1 b=2`, written at 10 and 20.
struct Core {
    rows: MemorySnapshot,
    catalog: Arc<Catalog>,
    position: Position,
    now: Timestamp,
}

impl Core {
    fn new() -> Self {
        let position = Position { epoch: Epoch(1), seq: 0 };
        let mut core =
            Self { rows: Default::default(), catalog: Arc::default(), position, now: at(1000) };
        let mut ns = Namespace::new("n", Mode::Timestamp, Format::Json, 1);
        ns.set(Rule::Policy(Some("p".into()))).unwrap();
        core.commit(|txn| txn.set_namespace(ns)).unwrap();
        core.write(put("a", "1", 10));
        core.write(put("b", "2", 20));
        core
    }

    fn commit<T>(
        &mut self,
        work: impl FnOnce(&mut Txn<&MemorySnapshot>) -> Result<T>,
    ) -> Result<T> {
        let next = Position { seq: self.position.seq + 1, ..self.position };
        let mut txn =
            Txn::new(&self.rows, self.catalog.clone(), self.position, next, self.now.next());
        let value = work(&mut txn)?;
        if let Some((commit, catalog)) = txn.finish("test", Priority::Foreground) {
            for (key, row) in commit.effects.iter().filter_map(Effect::write) {
                self.rows.remove(key);
                self.rows.extend(row.clone().map(|row| (key.clone(), row)));
            }
            (self.catalog, self.position, self.now) = (catalog, next, commit.time);
        }
        Ok(value)
    }

    fn write(&mut self, op: impl Into<Op>) -> Outcome {
        let write = Write::new().and(op);
        self.commit(|txn| txn.apply(&Grant::everything(), &write)).unwrap().remove(0)
    }

    fn ns(&self) -> Namespace {
        self.catalog.namespace("n").unwrap().clone()
    }

    /// The step that a policy would produce if it ran now.
    fn decide(&self, decision: Decision, tolerates_puts: bool) -> Step {
        let outcome = Some(RunOutcome::Done { again: None });
        let part =
            RecordDecisions { id: "r".into(), decisions: vec![decision], tolerates_puts, outcome };
        Step { ns: self.ns(), seen: self.position, time: self.now, parts: vec![part] }
    }

    fn take(&mut self, step: &Step) -> bool {
        self.commit(|txn| txn.apply_policy_step(step)).unwrap()[0]
    }

    fn items(&mut self) -> String {
        let page = self.commit(|txn| txn.reader().page(&Query::record("n", "r"), || false));
        let items = page.unwrap().items.into_iter();
        let items =
            items.map(|it| format!("{}={}", it.key.escape_ascii(), it.value.escape_ascii()));
        items.collect::<Vec<_>>().join(" ")
    }

    fn due_within(&self, time: Duration) -> usize {
        let queue = CompactionQueue::of(&self.ns()).unwrap();
        queue.due(&self.rows, Timestamp::MIN, self.now + time, 10).unwrap().len()
    }
}

fn put(key: &'static str, value: &'static str, time: i64) -> Put {
    Put::new("n", "r", value).key(key).timestamp(at(time))
}

fn drop_a() -> Decision {
    Decision::Drop { key: "a".into() }
}

fn summarise_a() -> Decision {
    Decision::Summarise { sources: vec!["a".into()], key: "s".into(), value: "9".into() }
}

#[test]
fn a_write_since_the_view_voids_what_depends_on_it_and_keeps_the_record_due() {
    let delete = Delete::new("n", "r").key("b");
    let range = DeleteRange::record("n", "r").from("b");
    let cases: [(Op, _, _); 7] = [
        (put("c", "3", 30).into(), [false, true], "b=2 c=3 s=9"),
        (put("b", "3", 30).into(), [false, true], "b=3 s=9"),
        (put("a", "3", 30).into(), [false, false], "a=3 b=2"),
        (put("s", "3", 5).into(), [false, false], "a=1 b=2 s=3"),
        (delete.into(), [false, false], "a=1"),
        (range.into(), [false, false], "a=1"),
        (Put::new("n", "other", "3").into(), [true, true], "b=2 s=9"),
    ];
    for (op, applies, left_when_tolerant) in cases {
        for tolerates_puts in [false, true] {
            let mut core = Core::new();
            let step = core.decide(summarise_a(), tolerates_puts);
            core.write(op.clone());
            assert_eq!(core.take(&step), applies[usize::from(tolerates_puts)], "{op:?}");
            assert_eq!(core.due_within(DEBOUNCE), 1, "{op:?}");
            if tolerates_puts {
                assert_eq!(core.items(), left_when_tolerant);
            }
        }
    }
}

#[test]
fn a_redelivered_original_loses_and_a_newer_write_wins() {
    // "0" sorts before the original's "1", so only the revision can make it win.
    let rewrite = Decision::Rewrite { key: "a".into(), value: "0".into() };
    for (decision, left) in [(drop_a(), "b=2"), (rewrite, "a=0 b=2")] {
        let mut core = Core::new();
        assert!(core.take(&core.decide(decision, false)));
        assert_eq!(core.write(put("a", "1", 10)), Outcome::Superseded(at(10)));
        assert_eq!((core.items().as_str(), core.due_within(DEBOUNCE)), (left, 0));
        assert_eq!(core.write(put("a", "5", 11)), Outcome::Applied(at(11)));
        assert_eq!((core.items().as_str(), core.due_within(DEBOUNCE)), ("a=5 b=2", 1));
    }
}

#[test]
fn an_earlier_delete_of_its_key_does_not_swallow_a_summary() {
    let point = Delete::new("n", "r").key("s").timestamp(at(50));
    let range = DeleteRange::record("n", "r").from("s").timestamp(at(50));
    for delete in [Op::from(point), range.into()] {
        let mut core = Core::new();
        core.write(delete.clone());
        assert!(core.take(&core.decide(summarise_a(), false)));
        core.write(delete);
        assert_eq!(core.items(), "b=2 s=9");
    }
}

#[test]
fn a_record_is_due_again_when_the_policy_asks_or_sooner_if_it_changes() {
    let (mut core, hour) = (Core::new(), Duration::from_hours(1));
    let mut step = core.decide(drop_a(), false);
    step.parts[0].outcome = Some(RunOutcome::Done { again: Some(core.now + hour) });
    assert!(core.take(&step));
    assert_eq!([hour / 2, hour].map(|time| core.due_within(time)), [0, 1]);
    core.write(put("c", "3", 30));
    assert_eq!([DEBOUNCE, hour].map(|time| core.due_within(time)), [1, 1]);
}

#[test]
fn a_step_from_before_a_change_of_policy_or_leader_is_refused() {
    let mut core = Core::new();
    let (step, ns) = (core.decide(drop_a(), true), core.ns());
    core.commit(|txn| txn.set_namespace(ns)).unwrap();
    assert!(core.commit(|txn| txn.apply_policy_step(&step)).is_err());
    let step = core.decide(drop_a(), true);
    core.position.epoch = Epoch(2);
    assert!(core.commit(|txn| txn.apply_policy_step(&step)).is_err());
    assert_eq!(core.items(), "a=1 b=2");
}

#[test]
fn a_compaction_queue_is_freed_with_its_namespace() {
    let mut core = Core::new();
    let has_queue =
        |core: &Core| core.rows.keys().any(|key: &Bytes| Table::CompactionQueue.holds(key));
    assert!(has_queue(&core));
    core.commit(|txn| txn.drop_namespace("n")).unwrap();
    let mut sweeper = Sweeper::default();
    while core.commit(|txn| sweeper.step(txn, Timestamp::MAX, &mut |_| {})).unwrap() {}
    assert!(!has_queue(&core));
}
