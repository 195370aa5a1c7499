//! What a round leaves for the checks: all that clients were told, and the core's log.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foreshore::{Change, Changes, Item, Position};
use parking_lot::{Mutex, MutexGuard};
use serde::Serialize;

use crate::schedule::{FaultKind, Victim};
use crate::site::Node;

/// A round has a namespace of each kind. Every value in them is a whole number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Space {
    Registers,
    Bank,
    /// Queued calls take from its shelf.
    Stock,
    /// The one in timestamp mode.
    Notes,
}

impl Space {
    pub const ALL: [Self; 4] = [Self::Registers, Self::Bank, Self::Stock, Self::Notes];
}

/// Values by record id.
pub type State = BTreeMap<String, i64>;

pub fn number(item: &Item) -> i64 {
    item.json().expect("only whole numbers were written")
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    /// Committed, read, or synced to an outbox.
    Acknowledged,
    /// Decided against the state: a condition did not hold, or the funds were lacking.
    Refused,
    /// Nothing happened.
    Failed,
    #[default]
    Unknown,
}

/// An operation on a register or on the bank, as `tests/checker` reads it.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Operation {
    pub history: String,
    pub client: String,
    pub call: u64,
    #[serde(rename = "return")]
    pub returned: u64,
    pub kind: &'static str,
    pub outcome: Answer,
    pub value: i64,
    pub expected: i64,
    pub from: usize,
    pub to: usize,
    pub amount: i64,
    pub balances: Vec<i64>,
}

/// What only one write can leave in the log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Trace {
    Id(String),
    Value(i64),
}

/// A write or a call that leaves a trace. A handle's are recorded in the order of sending.
#[derive(Clone, Debug)]
pub struct Sent {
    pub handle: String,
    pub space: Space,
    pub trace: Trace,
    pub answer: Answer,
    /// The position in its receipt, if it was acknowledged as committed and not as queued.
    pub committed: Option<u64>,
    /// What it also wrote to a record that others write.
    pub rival: Option<CompetingWrite>,
}

/// A put, or a delete, with a timestamp of the writer's choice.
#[derive(Clone, Debug)]
pub struct CompetingWrite {
    pub id: String,
    /// In seconds.
    pub stamp: u64,
    pub value: Option<i64>,
}

/// A position that a handle was given. A handle's are recorded in order.
#[derive(Clone, Debug)]
pub struct SeenPosition {
    pub handle: String,
    pub position: Position,
    pub shown: Shown,
}

#[derive(Clone, Debug)]
pub enum Shown {
    /// A receipt. That of a repeat has the first attempt's position.
    Receipt,
    /// Where an edge says that it stands.
    Status,
    /// A whole namespace, or the one record `only`. `pending` has the ids that were marked so.
    Items { space: Space, only: Option<String>, items: State, pending: BTreeSet<String> },
}

impl Shown {
    pub fn items(space: Space, only: Option<&str>, items: &[Item]) -> Self {
        Self::Items {
            space,
            only: only.map(Into::into),
            items: items.iter().map(|item| (item.id.clone(), number(item))).collect(),
            pending: items.iter().filter(|it| it.pending).map(|it| it.id.clone()).collect(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Commit {
    pub position: Position,
    /// A delete has no value.
    pub changes: Vec<(String, Option<i64>)>,
}

impl From<Changes> for Commit {
    fn from(Changes { position, changes, .. }: Changes) -> Self {
        let change = |change| match change {
            Change::Put { item, .. } => (item.id.clone(), Some(number(&item))),
            Change::Delete { id, .. } => (id, None),
            other => panic!("nobody wrote {other:?}"),
        };
        Self { position, changes: changes.into_iter().map(change).collect() }
    }
}

/// What a watcher was told between one position and another, over any number of connections.
#[derive(Clone, Debug)]
pub struct WatchSpan {
    pub handle: String,
    pub space: Space,
    pub after: u64,
    pub through: u64,
    pub commits: Vec<Commit>,
}

#[derive(Clone, Debug)]
pub struct InjectedFault {
    pub harm: FaultKind,
    pub victim: Victim,
    pub nodes: Vec<Node>,
    pub during: Range<u64>,
}

#[derive(Debug, Default)]
pub struct Records {
    pub faults: Vec<InjectedFault>,
    pub under_faults: Duration,
    /// How many requests of each kind had each answer.
    pub answers: BTreeMap<(&'static str, Answer), u64>,
    pub operations: Vec<Operation>,
    pub sent: Vec<Sent>,
    pub sightings: Vec<SeenPosition>,
    pub stretches: Vec<WatchSpan>,
    /// What a client could tell on the spot to be wrong.
    pub complaints: Vec<String>,
    /// The ids that the calls and writes on the edges' rejected lists would have left.
    pub rejected: Vec<(Space, String)>,
    pub log: BTreeMap<Space, Vec<Commit>>,
    pub histories_checked: u64,
}

impl Records {
    /// The serial operations, one JSON object a line.
    pub fn history(&self) -> String {
        let line = |op| serde_json::to_string(op).expect("it is plain data") + "\n";
        self.operations.iter().map(line).collect()
    }

    pub fn save(&self, folder: &Path) {
        fn lines(all: impl IntoIterator<Item: Debug>) -> String {
            all.into_iter().map(|one| format!("{one:?}\n")).collect()
        }
        let fault =
            |it: &InjectedFault| format!("{:?} ns: {:?} {:?}\n", it.during, it.harm, it.nodes);
        let commits =
            self.log.iter().flat_map(|(space, log)| log.iter().map(move |it| (space, it)));
        for (name, text) in [
            ("history.jsonl", self.history()),
            ("faults.txt", self.faults.iter().map(fault).collect()),
            ("sent.txt", lines(&self.sent)),
            ("sightings.txt", lines(&self.sightings)),
            ("watched.txt", lines(&self.stretches)),
            ("complaints.txt", lines(&self.complaints)),
            ("rejected.txt", lines(&self.rejected)),
            ("commits.txt", lines(commits)),
        ] {
            std::fs::write(folder.join(name), text).expect("the records are saved");
        }
    }
}

/// The records of the round under way, and its clock.
#[derive(Clone)]
pub struct Journal {
    started: Instant,
    records: Arc<Mutex<Records>>,
}

impl Journal {
    pub fn new() -> Self {
        Self { started: Instant::now(), records: Arc::default() }
    }

    /// Nanoseconds into the round.
    pub fn now(&self) -> u64 {
        self.started.elapsed().as_nanos() as u64
    }

    pub fn records(&self) -> MutexGuard<'_, Records> {
        self.records.lock()
    }

    pub fn take(&self) -> Records {
        std::mem::take(&mut self.records())
    }
}
