//! Random histories, checked step by step against the [`Reference`].
//!
//! Writes are mixed with all that must not show: batches still in flight, restarts, and the sweeper
//! stopping anywhere in its work.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use foreshore_engine::Watcher;
use foreshore_model::{
    Change, Condition, Delete, DeleteRange, Event, Item, Mode, Op, Outcome, Put, Query, Receipt,
    Rule, Scope, Start, Version, Watch, Write,
};
use foreshore_state::Table;
use foreshore_state::conformance::seeded;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::reference::{Reference, covers};
use super::strategies::{id, key, lifetime, op, stamp, stamped};
use super::{Rig, administrator, read_all};

const NAMESPACES: [&str; 3] = ["serial", "kept", "purged"];
/// More than the sweeper takes in one step.
const MANY: usize = 300;

fn definition(name: &str) -> (Mode, Vec<Rule>) {
    let soon = Rule::MaxFuture(Duration::from_secs(3));
    match name {
        "serial" => (Mode::Serial, vec![]),
        "kept" => (Mode::Timestamp, vec![soon, Rule::Ttl(Some(lifetime(5)))]),
        _ => (Mode::Timestamp, vec![soon, Rule::PurgeAfter(Some(Duration::from_secs(4)))]),
    }
}

/// What an operation brings beyond its content. Each mode takes what it can use.
#[derive(Clone, Copy, Debug)]
struct Extras {
    seconds_from_now: Option<i64>,
    expects: Option<Expectation>,
}

#[derive(Clone, Copy, Debug)]
enum Expectation {
    Absent,
    AsLastRead,
    Stale,
}

#[derive(Clone, Debug)]
enum Step {
    Write {
        ops: Vec<(Op, Extras)>,
        independent: bool,
    },
    Fill(&'static str),
    /// Sends an earlier write again, under its request id.
    Retry(prop::sample::Index),
    Read(Box<Query>),
    Wait(u64),
    Sweep,
    StartPurge,
    Propose,
    Apply,
    Restart,
    Recreate(&'static str),
}

fn query() -> impl Strategy<Value = Query> {
    let bounds = (prop::option::of(vec(key(), 0..4)), key(), prop::option::of(key()));
    (select(&NAMESPACES[..]), prop::option::of(id()), bounds, any::<[bool; 3]>(), 1..80u64)
        .prop_map(|(ns, id, (keys, from, to), [one_record, reverse, keys_only], page)| Query {
            one_record: one_record && id.is_some(),
            keys,
            from,
            to,
            reverse,
            keys_only,
            limit: Some(page),
            ..Query::scope(Scope::new(ns, id.unwrap_or_default()))
        })
}

fn step() -> impl Strategy<Value = Step> {
    let ns = || select(&NAMESPACES[..]);
    let expects = select(vec![Expectation::Absent, Expectation::AsLastRead, Expectation::Stale]);
    let extras = (prop::option::weighted(0.7, -5..4i64), prop::option::weighted(0.3, expects))
        .prop_map(|(seconds_from_now, expects)| Extras { seconds_from_now, expects });
    let ops = vec((ns().prop_flat_map(op), extras), 1..5);
    prop_oneof![
        60 => (ops, any::<bool>()).prop_map(|(ops, independent)| Step::Write { ops, independent }),
        1 => ns().prop_map(Step::Fill),
        4 => any::<prop::sample::Index>().prop_map(Step::Retry),
        12 => query().prop_map(|query| Step::Read(query.into())),
        10 => (1..3u64).prop_map(Step::Wait),
        12 => Just(Step::Sweep),
        5 => Just(Step::StartPurge),
        8 => Just(Step::Propose),
        6 => Just(Step::Apply),
        2 => Just(Step::Restart),
        1 => ns().prop_map(Step::Recreate),
    ]
}

type References = BTreeMap<&'static str, Reference>;

struct History {
    rig: Rig,
    references: References,
    took_effect: Vec<(Write, Receipt)>,
    requests: u32,
}

impl History {
    fn new() -> Self {
        let (references, took_effect, requests) = Default::default();
        let mut history = Self { rig: Rig::new(), references, took_effect, requests };
        NAMESPACES.into_iter().for_each(|name| history.create(name));
        history
    }

    fn create(&mut self, name: &'static str) {
        let (mode, rules) = definition(name);
        self.rig.create(name, mode, &rules);
        self.references.insert(name, Reference::new(name, mode, &rules));
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Write { ops, independent } => {
                let ops = ops.into_iter().zip(0..).map(|(op, place)| self.complete(op, place));
                self.write(Write { independent, ..Write::from_iter(ops) });
            }
            Step::Fill(ns) => {
                let put = |n| Put::new(ns, "r", "v").key(format!("a{n:03}"));
                self.write(Write::from_iter((0..MANY).map(put)));
            }
            Step::Retry(_) if self.took_effect.is_empty() => {}
            Step::Retry(which) => {
                let (write, receipt) = which.get(&self.took_effect).clone();
                assert_eq!(self.rig.write(write), Ok(receipt));
            }
            Step::Read(query) => self.read(*query),
            Step::Wait(seconds) => self.rig.wait(Duration::from_secs(seconds)),
            Step::Sweep => _ = self.rig.sweep(),
            Step::StartPurge => self.rig.sequencer.start_purge(),
            Step::Propose => self.rig.propose(),
            Step::Apply => _ = self.rig.apply(),
            Step::Restart => self.rig.restart(),
            Step::Recreate(name) => {
                self.rig.drop_namespace(name);
                self.create(name);
            }
        }
        for (name, reference) in &self.references {
            assert_eq!(self.rig.items(name), reference.items(self.rig.clock), "in {name}");
        }
    }

    fn complete(&self, (mut op, extras): (Op, Extras), place: u64) -> Op {
        let (reference, now) = (&self.references[op.ns()], self.rig.clock);
        if reference.mode == Mode::Timestamp {
            // Ties within a batch are reordered, which has a property of its own.
            let time = |seconds| stamp(now, seconds) + Duration::from_millis(place);
            return extras.seconds_from_now.map(time).into_iter().fold(op, stamped);
        }
        let present = reference.get(op.id(), op.key(), now).map(|item| item.version);
        if let Op::Put(Put { condition, .. }) | Op::Delete(Delete { condition, .. }) = &mut op {
            *condition = extras.expects.map(|expects| match expects {
                Expectation::Absent => Condition::Absent,
                Expectation::AsLastRead => present.map_or(Condition::Absent, Condition::Version),
                Expectation::Stale => Condition::Version(Version::default()),
            });
        }
        op
    }

    fn write(&mut self, write: Write) {
        self.requests += 1;
        let write = write.request_id(self.requests.to_string());
        let receipt = match self.rig.write(write.clone()) {
            Ok(receipt) => receipt,
            Err(error) => {
                assert!(!write.independent, "{error}");
                return self.check_refused(&write, error.kind());
            }
        };
        assert_eq!(receipt.outcomes.len(), write.ops.len());
        for (op, outcome) in write.ops.iter().zip(&receipt.outcomes) {
            self.check_outcome(op, outcome, receipt.version.unwrap_or_default());
        }
        if matches!(receipt.outcome(), Outcome::Applied(_)) {
            self.took_effect.push((write, receipt));
        }
    }

    fn check_refused(&self, write: &Write, kind: foreshore_model::ErrorKind) {
        let (mut references, now) = (self.references.clone(), self.rig.clock);
        let unread = Version(self.rig.sequencer.next_position());
        for op in &write.ops {
            let reference = references.get_mut(op.ns()).unwrap();
            match reference.refusal(op, now) {
                Some(expected) if expected == kind => return,
                Some(_) => assert!(reference.is_repeat(op, now), "{op:?} is refused as {kind:?}"),
                None => _ = reference.apply(op, op.timestamp().unwrap_or(now), unread),
            }
        }
        panic!("{write:?} is refused as {kind:?} for no reason");
    }

    fn check_outcome(&mut self, op: &Op, outcome: &Outcome, version: Version) {
        let (reference, now) = (self.references.get_mut(op.ns()).unwrap(), self.rig.clock);
        match (reference.refusal(op, now), outcome) {
            (expected, Outcome::Rejected(error)) => {
                return assert_eq!(Some(error.kind()), expected);
            }
            (Some(_), _) => return assert!(reference.is_repeat(op, now), "{op:?} is not refused"),
            (None, _) => {}
        }
        match (op.timestamp(), outcome) {
            (Some(time), Outcome::Applied(at)) if reference.is_repeat(op, now) => {
                return assert_eq!(time, *at);
            }
            (Some(time), _) => return assert_eq!(*outcome, reference.apply(op, time, version)),
            (None, Outcome::Applied(time)) => {
                assert!(*time >= now);
                assert_eq!(*outcome, reference.apply(op, *time, version));
            }
            (None, _) => assert!(matches!(op, Op::DeleteRange(_)), "{op:?} ends as {outcome:?}"),
        }
        // Whatever stood there, and however it was stamped, a write with no timestamp replaces it.
        let left = reference.items(now);
        match op {
            Op::Put(put) => {
                assert_eq!(reference.get(&put.id, &put.key, now).unwrap().version, version)
            }
            Op::Patch(_) => unreachable!("the model makes no patches"),
            Op::Delete(delete) => assert_eq!(reference.get(&delete.id, &delete.key, now), None),
            Op::DeleteRange(range) => {
                assert!(!left.iter().any(|it| covers(range, &it.id, &it.key)))
            }
        }
    }

    fn read(&self, query: Query) {
        let (reader, prefix) = (self.rig.sequencer.reader(), query.scope.prefix());
        let mut expected = self.references[query.scope.ns()].items(self.rig.clock);
        expected.retain(|Item { id, key, .. }| {
            (if query.one_record { id == prefix } else { id.starts_with(prefix) })
                && query.keys.as_ref().is_none_or(|keys| keys.contains(key))
                && *key >= query.from
                && query.to.as_ref().is_none_or(|to| key < to)
        });
        let ns = reader.catalog.namespace(query.scope.ns()).unwrap();
        let got = reader.get(ns, prefix, &query.from).unwrap();
        assert_eq!(
            got.as_ref(),
            self.references[query.scope.ns()].get(prefix, &query.from, self.rig.clock)
        );
        if query.reverse {
            expected.reverse();
        }
        if query.keys_only {
            expected = expected.into_iter().map(Item::without_content).collect();
        }
        assert_eq!(read_all(&reader, query), expected);
    }

    /// Someone who saw only the changes, from the first, knows what the namespaces hold.
    fn check_watch(&mut self) {
        self.rig.settle();
        let (view, now) = (&self.rig.view, self.rig.clock);
        let watch = Watch::new(Scope::all()).start(Start::Oldest).with_previous();
        let mut watcher = Watcher::new(watch, view, now).unwrap();
        let mut mirror = BTreeMap::new();
        while let Some(events) = watcher.poll(view, &administrator(), now).unwrap() {
            for event in events {
                let Event::Commit(commit) = event else { continue };
                commit.changes.into_iter().for_each(|change| follow(&mut mirror, change));
            }
        }
        mirror.retain(|_, item| item.expires_at.is_none_or(|end| end > now));
        for reference in self.references.values() {
            let seen = mirror.iter().filter(|((ns, ..), _)| ns == reference.name);
            assert_eq!(Vec::from_iter(seen.map(|(_, item)| item.clone())), reference.items(now));
        }
    }

    /// In the end the sweeper leaves no row but those of visible items.
    fn check_swept(&mut self) {
        for name in NAMESPACES {
            if !self.references[name].forgets_deletes() {
                self.take(Step::Recreate(name));
            }
        }
        self.rig.wait(Duration::from_hours(1));
        self.rig.compact();
        self.take(Step::Restart);
        let visible: usize = NAMESPACES.iter().map(|name| self.rig.items(name).len()).sum();
        assert_eq!(self.rig.rows(Table::Item), visible);
        for table in [Table::Range, Table::FutureStamp, Table::Due, Table::TombstoneIndex] {
            assert_eq!(self.rig.rows(table), 0, "rows are left in {table:?}");
        }
    }
}

fn follow(mirror: &mut BTreeMap<(String, String, Bytes), Item>, change: Change) {
    match change {
        Change::Put { ns, item, previous } => {
            assert_eq!(mirror.insert((ns, item.id.clone(), item.key.clone()), item), previous);
        }
        Change::Delete { ns, id, key, previous, .. } => {
            assert_eq!(mirror.remove(&(ns, id, key)), previous);
        }
        Change::DeleteRange { ns, id, from, to, timestamp } => {
            let range = DeleteRange { from, to, ..DeleteRange::record(ns, id) };
            mirror.retain(|(ns, id, key), item| {
                *ns != range.ns || !covers(&range, id, key) || item.timestamp > timestamp
            });
        }
        Change::Catalog { entry, removed: true } => {
            mirror.retain(|(ns, ..), _| entry != format!("namespace/{ns}"));
        }
        _ => {}
    }
}

#[test]
fn a_tombstone_that_is_split_while_half_swept_is_still_forgotten() {
    let mut history = History::new();
    history.take(Step::Fill("serial"));
    history.write(DeleteRange::record("serial", "r").into());
    history.take(Step::Sweep);
    history.write(DeleteRange::record("serial", "r").from("a").into());
    history.check_swept();
}

proptest! {
    #![proptest_config(seeded(160))]

    #[test]
    fn any_history_agrees_with_the_reference(steps in vec(step(), 1..100)) {
        let mut history = History::new();
        steps.into_iter().for_each(|step| history.take(step));
        history.check_watch();
        history.check_swept();
    }
}
