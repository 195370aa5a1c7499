//! The sequencer over a store in memory, with a clock and a log that move only when told to.

mod answering;
mod fields;
mod freeing;
mod layout;
mod merging;
mod model;
mod reference;
mod row_filters;
mod runs;
mod series;
mod sessions;
mod strategies;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use foreshore_engine::Txn;
use foreshore_model::catalog::Member;
use foreshore_model::codec::{Decode, Encode};
use foreshore_model::commit::Batch;
use foreshore_model::{
    Epoch, Format, Grant, Item, Mode, Namespace, Priority, Put, Query, Receipt, Result, Role, Rule,
    Scope, Timestamp, Write,
};
use foreshore_state::conformance::{MemoryLog, MemorySnapshot, MemoryStore};
use foreshore_state::{Direction, Entry, Reader, Replica, Snapshot, Store, Table, View};

use super::{Rows, Sequencer};

const START: Timestamp = Timestamp::from_micros(1_800_000_000_000_000);

struct Rig {
    sequencer: Sequencer<MemorySnapshot>,
    proposed: VecDeque<Batch>,
    store: MemoryStore,
    log: MemoryLog,
    view: Arc<View<MemorySnapshot>>,
    clock: Timestamp,
    incarnations: u32,
}

fn administrator() -> Member {
    let member = serde_json::json!({"name": "admin", "role": Role::Admin, "grant": Grant::everything(), "key": ""});
    serde_json::from_value(member).unwrap()
}

impl Rig {
    fn new() -> Self {
        let view = Arc::new(View::without_log(MemorySnapshot::new(), Replica::default()));
        Self {
            sequencer: Sequencer::begin(view.clone(), Epoch(1), START).unwrap(),
            proposed: VecDeque::new(),
            store: MemoryStore::default(),
            log: MemoryLog::default(),
            view,
            clock: START,
            incarnations: 0,
        }
    }

    fn transact<T>(
        &mut self,
        work: impl FnOnce(&mut Txn<&Rows<MemorySnapshot>>) -> Result<T>,
    ) -> Result<T> {
        self.sequencer.transact("admin", Priority::Foreground, work)
    }

    fn create(&mut self, name: &str, mode: Mode, rules: &[Rule]) {
        self.incarnations += 1;
        let mut ns = Namespace::new(name, mode, Format::Bytes, self.incarnations);
        rules.iter().for_each(|rule| ns.set(rule.clone()).unwrap());
        self.transact(|txn| txn.set_entry(Entry::Namespace(name), &ns)).unwrap();
    }

    fn drop_namespace(&mut self, name: &str) {
        self.transact(|txn| txn.drop_namespace(name)).unwrap();
    }

    fn write(&mut self, write: impl Into<Write>) -> Result<Receipt> {
        let write = write.into();
        write.validate()?;
        self.sequencer.write(&administrator(), &write, (None, false))
    }

    fn wait(&mut self, time: Duration) {
        self.clock = self.clock + time;
        self.sequencer.set_wall_clock(self.clock);
    }

    fn propose(&mut self) {
        self.proposed.extend(self.sequencer.take_batch());
    }

    /// Applies the oldest proposed batch, from its encoding. False if there is none.
    fn apply(&mut self) -> bool {
        let Some(encoded) = self.proposed.pop_front().map(|batch| batch.to_bytes()) else {
            return false;
        };
        let (mut replica, mut edits) = (self.view.replica.clone(), Vec::new());
        let batch = Batch::from_bytes(encoded).unwrap();
        replica.apply(&batch, &mut edits).unwrap();
        edits.push(replica.save_position());
        self.store.write(&edits).unwrap();
        self.log.push(&batch);
        self.view =
            Arc::new(View::new(self.store.snapshot().unwrap(), replica, self.log.commits()));
        self.sequencer.advance(self.view.clone());
        true
    }

    fn settle(&mut self) {
        self.propose();
        while self.apply() {}
    }

    /// Keeps nothing but the store.
    fn restart(&mut self) {
        self.settle();
        let snapshot = self.store.snapshot().unwrap();
        let replica = Replica::load(&snapshot).unwrap();
        let epoch = Epoch(replica.position.epoch.0 + 1);
        self.view = Arc::new(View::new(snapshot, replica, self.log.commits()));
        self.sequencer = Sequencer::begin(self.view.clone(), epoch, self.clock).unwrap();
    }

    /// One step of the sweeper. Returns whether more may be left.
    fn sweep(&mut self) -> bool {
        self.sequencer.sweep(self.sequencer.now(), &mut |_| {}).unwrap()
    }

    fn compact(&mut self) {
        while self.sweep() {}
        self.sequencer.start_purge();
        while self.sweep() {}
    }

    fn items(&self, ns: &str) -> Vec<Item> {
        read_all(&self.sequencer.reader(), Query::scope(Scope::new(ns, "")))
    }

    /// How many rows a table has once all is applied.
    fn rows(&mut self, table: Table) -> usize {
        self.settle();
        self.view.scan(table.range(), Direction::Forward).count()
    }
}

/// Follows the tokens of a query to its end, in pages of at most its limit.
fn read_all(reader: &Reader<impl Snapshot>, mut query: Query) -> Vec<Item> {
    let mut items = Vec::new();
    loop {
        let page = reader.page(&query, || true).unwrap();
        items.extend(page.items);
        let Some(token) = page.next else { return items };
        query = query.resume(token);
    }
}

#[test]
fn a_scan_that_is_out_of_time_gives_a_token_in_place_of_items() {
    let mut rig = Rig::new();
    rig.create("n", Mode::Serial, &[]);
    let put = |n| Put::new("n", format!("{n:04}"), vec![0; 100]);
    rig.write(Write::from_iter((0..2_000).map(put)).and(put(9_999).key("wanted"))).unwrap();
    let (reader, query) =
        (rig.sequencer.reader(), Query::scope(Scope::new("n", "")).keys(["wanted"]));

    let hurried = reader.page(&query, || true).unwrap();
    assert_eq!(hurried.items, []);
    let rest = reader.page(&query.resume(hurried.next.unwrap()), || false).unwrap();
    assert_eq!((&*rest.items[0].id, rest.next), ("9999", None));
}
