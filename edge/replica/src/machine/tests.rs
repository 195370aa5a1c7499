//! The state machine on a real log, with its other files in memory. The simulation tests it on
//! redb, with faults.

mod clients;
mod coverage;
mod damage;
mod evictions;
mod patches;
mod row_cache;

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::{fmt, fs};

use foreshore_model::catalog::Member;
use foreshore_model::codec::Encode;
use foreshore_model::commit::Commit;
use foreshore_model::feed::CopyPlan;
use foreshore_model::{Format, Mode, Namespace, Priority, Put, RequestId, Role, Write};
use foreshore_state::conformance::{MemorySnapshot, MemoryStore};
use foreshore_state::{Entry, Row, Store, Table};
use foreshore_storage::log::{Dir, NativeDir};
use tempfile::TempDir;

use super::*;
use crate::{Background, OutboxSender};

type TestReplica = EdgeReplica<Memory, &'static str>;

const START: Timestamp = Timestamp::from_micros(1_000_000);

#[derive(Clone)]
struct Memory {
    dir: Rc<TempDir>,
    /// State files by generation, and the outcome file under None.
    files: Rc<RefCell<HashMap<Option<u64>, File>>>,
}

impl Default for Memory {
    fn default() -> Self {
        Self { dir: TempDir::new().unwrap().into(), files: Rc::default() }
    }
}

impl Memory {
    fn duplicate(&self) -> Self {
        let copy = Self::default();
        let [from, to] = [self, &copy].map(|it| it.dir.path().join(log::FOLDER));
        fs::create_dir(&to).unwrap();
        for file in fs::read_dir(from).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), to.join(file.file_name())).unwrap();
        }
        for (name, file) in self.files.borrow().iter() {
            let rows = file.snapshot().unwrap().into_iter().map(|(key, row)| Edit::Put(key, row));
            copy.files.borrow_mut().entry(*name).or_default().write(&Vec::from_iter(rows)).unwrap();
        }
        copy
    }
}

#[derive(Clone, Default)]
struct File(Rc<MemoryStore>);

impl Store for File {
    type Snapshot = MemorySnapshot;

    fn snapshot(&self) -> Result<MemorySnapshot> {
        self.0.snapshot()
    }

    fn write(&self, edits: &[Edit]) -> Result<()> {
        self.0.write(edits)
    }
}

impl Background for Result<()> {
    fn is_finished(&self) -> bool {
        true
    }

    fn join(self: Box<Self>) -> Result<()> {
        *self
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("memory")
    }
}

impl Storage for Memory {
    type StateFile = File;

    fn open_dir(&self, name: &str) -> Result<Arc<dyn Dir>> {
        NativeDir::open(&self.dir.path().join(name))
    }

    fn open_state(&self, generation: u64) -> Result<File> {
        Ok(self.files.borrow_mut().entry(Some(generation)).or_default().clone())
    }

    fn open_staged(&self, generation: u64) -> Result<File> {
        self.open_state(generation)
    }

    fn state_generations(&self) -> Result<Vec<u64>> {
        Ok(self.files.borrow().keys().flatten().copied().collect())
    }

    fn remove_state(&self, generation: u64) -> Result<()> {
        self.files.borrow_mut().remove(&Some(generation));
        Ok(())
    }

    fn remove_state_if_corrupt(&self, _: u64) -> Result<()> {
        Ok(())
    }

    fn open_outcomes(&self) -> Result<File> {
        Ok(self.files.borrow_mut().entry(None).or_default().clone())
    }

    fn has_intact_outcomes(&self) -> Result<bool> {
        Ok(self.files.borrow().contains_key(&None))
    }

    fn remove_outcomes(&self) -> Result<()> {
        self.files.borrow_mut().remove(&None);
        Ok(())
    }

    fn check_intact(&self, _: &File) -> Result<()> {
        Ok(())
    }

    fn start_write(
        &self,
        file: &File,
        mut writes: impl Iterator<Item = Result<Vec<Edit>>>,
    ) -> Result<Box<dyn Background>> {
        Ok(Box::new(writes.try_for_each(|edits| file.write(&edits?))))
    }

    fn save_lost_writes(
        &self,
        _: Position,
        _: &str,
        _: impl FnOnce(&mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        unreachable!("no test here has a fork")
    }
}

/// With no row cache, so that every read reaches the log or the state file.
fn open(storage: &Memory) -> TestReplica {
    open_caching(storage, 0)
}

fn open_caching(storage: &Memory, row_cache_bytes: usize) -> TestReplica {
    let retention = Retention { bytes: 1 << 20, age: Duration::from_hours(1) };
    let (outbox_bytes, overlay_bytes) = (1 << 20, 1 << 20);
    let config = Config { retention, outbox_bytes, overlay_bytes, row_cache_bytes, salt: 1 };
    let time = Time { now: START, ..Time::default() };
    EdgeReplica::open(storage.clone(), config, |_, _| time).unwrap()
}

fn till() -> Member {
    let (name, grant, key) = ("till".into(), Grant::everything(), String::new());
    Member::new(name, Role::Edge, grant, key)
}

fn put_note(replica: &mut TestReplica) {
    replica
        .enqueue(&till(), &[], &Put::new("notes", "a", "pending").into(), || 0)
        .unwrap()
        .unwrap();
}

/// Queues a write under a generated id, and returns its entry.
fn enqueue(replica: &mut TestReplica, nonce: u64) -> Result<u64> {
    let created = START + Duration::from_micros(nonce);
    let put = Put::new("notes", "a", format!("entry {nonce}"));
    let write = Write { request: Some(RequestId::Generated { created, nonce }), ..put.into() };
    Ok(replica.enqueue(&till(), &[], &write, || 0)?.unwrap().entry.unwrap())
}

/// Feeds a commit that sets one row, at the replica's time.
fn commit(replica: &mut TestReplica, key: &str, row: &str) {
    commit_row(replica, Table::Chunk.key(key.as_bytes()), row);
}

fn commit_row(replica: &mut TestReplica, key: Bytes, row: &str) {
    let (after, time) = (replica.replica.position, replica.time.now);
    let row = Some(row.to_owned().into());
    let (position, effects) =
        (Position { seq: after.seq + 1, ..after }, vec![Effect::Row { key, row }]);
    let mut batch = Batch::starting(after, time);
    batch.push(Commit {
        position,
        time,
        author: "admin".into(),
        priority: Priority::Foreground,
        effects,
    });
    replica.feed(FeedEvent::Batch(batch.to_bytes())).unwrap();
}

fn row(replica: &TestReplica, key: &str) -> Result<Bytes> {
    replica.snapshot().get(&Table::Chunk.key(key.as_bytes())).map(Option::unwrap)
}

/// An edge that has copied the namespace `notes`.
fn with_notes(storage: &Memory) -> TestReplica {
    let mut replica = open(storage);
    let notes = Namespace::new("notes", Mode::Timestamp, Format::Bytes, 1);
    begin(&mut replica, Scopes::all(), None);
    finish(&mut replica, vec![(Entry::Namespace("notes").key(), Entry::encode(&notes))]);
    replica.flush().unwrap();
    replica
}

/// Takes the outputs, and describes each.
fn outputs(replica: &mut TestReplica) -> Vec<String> {
    let describe = |output| match output {
        Output::<Memory, _>::View(view) => format!("view {:?}", view.pending.span()),
        Output::Status(it) => format!("{} pending, {} rejected", it.pending, it.rejected),
        Output::Retired(entry, _) => format!("retired {entry}"),
        Output::Reply(reply) => format!("reply {reply}"),
    };
    std::iter::from_fn(|| replica.poll_output()).map(describe).collect()
}

fn stock() -> Scopes {
    vec!["stock".parse().unwrap()].into()
}

fn begin(replica: &mut TestReplica, scopes: Scopes, kept: Option<Scopes>) {
    begin_with_members(replica, (scopes, kept), (Members::everyone(), Members::everyone()));
}

fn begin_with_members(
    replica: &mut TestReplica,
    (scopes, kept): (Scopes, Option<Scopes>),
    (members, kept_members): (Members, Members),
) {
    let target = ReplicationFilter {
        scopes,
        grant: Grant::everything(),
        members,
        ..ReplicationFilter::default()
    };
    let plan = CopyPlan { target, kept, kept_members, cursor: Bytes::new(), ..CopyPlan::default() };
    let position = Position::ORIGIN;
    replica
        .feed(FeedEvent::Copy { position, plan: Box::new(plan), expected_bytes: 0, forked: false })
        .unwrap();
}

fn finish(replica: &mut TestReplica, rows: Vec<Row>) {
    let (position, time, rows) = (Position::ORIGIN, Timestamp::MIN, rows.to_bytes());
    replica.feed(FeedEvent::Chunk { position, time, rows, until: None }).unwrap();
}

/// A grant that narrows and widens again between two messages is announced as one copy.
#[test]
fn a_scope_that_a_copy_does_not_keep_is_not_held_until_the_copy_ends() {
    let mut replica = open(&Memory::default());
    for kept in [None, Some(stock())] {
        begin(&mut replica, Scopes::all(), kept.clone());
        assert_eq!(replica.view().held.as_deref(), kept.as_ref());
        finish(&mut replica, Vec::new());
        assert_eq!(replica.view().held.as_deref(), Some(&Scopes::all()));
    }
}

#[test]
fn a_change_of_members_drops_rows_at_once_and_touches_only_the_catalog() {
    use foreshore_model::feed::MemberClass::Nobody;

    let (storage, all) = (Memory::default(), Scopes::all());
    let mut replica = open(&storage);
    let member = |name: &str| {
        (Entry::Member(name).key(), Entry::encode(&Member { name: name.into(), ..till() }))
    };
    let known = |replica: &TestReplica| {
        let catalog = replica.view().replica.catalog;
        Vec::from_iter(
            ["new", "other", "till"].into_iter().filter(|it| catalog.member(it).is_some()),
        )
    };
    // As format 1 left it.
    begin(&mut replica, all.clone(), None);
    let data = (Table::Chunk.key(b"data"), Bytes::from("kept"));
    finish(&mut replica, vec![member("other"), member("till"), data]);
    assert_eq!(known(&replica), ["other", "till"]);

    let members = (Members::new(Nobody, ["new", "till"]), Members::new(Nobody, ["till"]));
    begin_with_members(&mut replica, (all.clone(), Some(all)), members);
    assert_eq!(replica.snapshot().get(&Entry::Member("other").key()), Ok(None));
    drop(replica);
    let mut replica = open(&storage);
    assert_eq!(known(&replica), ["till"]);
    finish(&mut replica, vec![member("new"), member("till")]);
    assert_eq!(known(&replica), ["new", "till"]);
    // It is in no scope, so any other copy would have cleared it.
    assert_eq!(row(&replica, "data").unwrap(), "kept");
}

/// A relay of format 1 sends items without sort keys, and without the entries behind a list.
#[test]
fn entries_that_a_copy_left_out_are_derived() {
    use foreshore_model::{FieldIndex, Query};

    let mut replica = open(&Memory::default());
    let mut sales = Namespace::new("sales", Mode::Timestamp, Format::Json, 1);
    for (number, name, fields) in [(2, "by-sku", "lines.sku"), (3, "by-shop", "shop, total")] {
        let index = FieldIndex::new(name.into(), fields.parse().unwrap(), number);
        sales.field_indexes.push(FieldIndex { is_built: true, ..index });
    }
    let rows = vec![(Entry::Namespace("sales").key(), Entry::encode(&sales))];
    let mut catalog = foreshore_state::Catalog::default();
    catalog.observe(&rows[0].0, Some(&rows[0].1)).unwrap();
    let mut write = Write::from(Put::new("sales", "s1", r#"{"lines": [{"sku": "tea"}]}"#));
    write.stamps = vec![Timestamp::from_micros(1)];
    let effects = foreshore_engine::pending_effects(&catalog, &write, false, 1);
    let (key, cell) = effects[0].write().unwrap();
    let rows = [rows, vec![(key.clone(), cell.clone().unwrap())]].concat();

    let query = Query::scope("sales".parse().unwrap());
    let ordered = query.clone().order_by("shop, total".parse().unwrap());
    let query = query.filter("lines.sku = 'tea'".parse().unwrap());
    // Staged, and then in place.
    for kept in [None, Some(stock())] {
        begin(&mut replica, Scopes::all(), kept);
        finish(&mut replica, rows.clone());
        for (query, index) in [(&query, "by-sku"), (&ordered, "by-shop")] {
            let page = replica.view().reader(Timestamp::MIN).page(query, || false).unwrap();
            assert_eq!((page.index.as_deref(), page.items.len()), (Some(index), 1));
        }
        begin(&mut replica, stock(), None);
        finish(&mut replica, Vec::new());
    }
}

#[test]
fn a_pending_write_shows_again_when_a_copy_brings_its_namespace_back() {
    let mut replica = open(&Memory::default());
    let notes = Namespace::new("notes", Mode::Timestamp, Format::Bytes, 1);
    let catalog = vec![(Entry::Namespace("notes").key(), Entry::encode(&notes))];
    begin(&mut replica, Scopes::all(), None);
    finish(&mut replica, catalog.clone());
    put_note(&mut replica);
    replica.sync().unwrap();

    begin(&mut replica, stock(), None);
    finish(&mut replica, Vec::new());
    begin(&mut replica, Scopes::all(), Some(stock()));
    finish(&mut replica, catalog);

    let item = replica.view().reader(Timestamp::MIN).get(&notes, "a", b"").unwrap();
    assert_eq!(item.map(|item| item.value), Some("pending".into()));
}

#[test]
fn a_write_is_answered_after_its_sync_and_survives_a_restart_until_it_is_decided() {
    let storage = Memory::default();
    let mut replica = with_notes(&storage);
    outputs(&mut replica);

    put_note(&mut replica);
    replica.reply_after_sync("queued");
    assert!(replica.poll_output().is_none());
    replica.sync().unwrap();
    assert_eq!(
        outputs(&mut replica),
        ["view Some(1..=1)", "1 pending, 0 rejected", "reply queued"]
    );

    let mut replica = open(&storage);
    outputs(&mut replica);
    let mut sender = OutboxSender::default();
    let batch = sender.next_batch(&replica.view(), 0).unwrap().unwrap();
    replica
        .record_decisions(sender.delivered(batch.entries, vec![Err(Error::denied("no"))]).unwrap());
    replica.sync().unwrap();
    assert_eq!(outputs(&mut replica), ["view None", "0 pending, 1 rejected", "retired 1"]);
}

#[test]
fn outcomes_leave_memory_and_are_still_recalled_until_they_expire() {
    let storage = Memory::default();
    let mut replica = with_notes(&storage);
    for nonce in 1..=1_000 {
        assert_eq!(enqueue(&mut replica, nonce), Ok(nonce));
        assert_eq!(enqueue(&mut replica, nonce), Ok(nonce));
        if nonce % 20 == 0 {
            replica.sync().and_then(|()| replica.flush()).unwrap();
            assert!(replica.log.own().usage(Table::Outcome).rows < 300);
        }
    }
    let mut replica = open(&storage);
    assert!((1..=1_000).all(|nonce| enqueue(&mut replica, nonce) == Ok(nonce)));

    replica.set_time(Time { now: START + Duration::from_hours(1), ..Time::default() });
    commit(&mut replica, "a", "later");
    replica.sync().and_then(|()| replica.flush()).unwrap();
    assert_eq!(storage.has_intact_outcomes(), Ok(false));
}

#[test]
fn the_overlay_takes_no_memory_for_rows_and_is_flushed_when_the_log_needs_trimming() {
    let (mut replica, large) = (with_notes(&Memory::default()), "v".repeat(128 << 10));
    let mut most_unflushed = 0;
    for number in 0..100 {
        commit(&mut replica, &number.to_string(), &large);
        replica.sync().and_then(|()| replica.flush()).unwrap();
        let log = replica.log.reader();
        let in_memory = log.recent.read().bytes();
        assert!(in_memory <= 256 << 10 && log.synced.end() - log.synced.start() < 5 << 20);
        most_unflushed = most_unflushed.max(number + 1 - replica.state.position().seq);
    }
    // Four times the overlay's bound.
    assert!(most_unflushed >= 32);
    assert!((0..100).all(|number| row(&replica, &number.to_string()).unwrap() == large));
}

#[test]
fn a_member_at_its_quota_of_outcomes_is_refused_and_its_repeats_are_still_recognised() {
    let mut replica = with_notes(&Memory::default());
    let id = RequestId::Generated { created: START, nonce: 0 };
    let key = foreshore_state::outcomes::quota_key("till", &id, START);
    let nearly_all = foreshore_model::limits::OUTCOME_BYTES_A_MINUTE - 1;
    replica.log.edit(Edit::Put(key, nearly_all.to_bytes()));
    assert_eq!(enqueue(&mut replica, 1), Ok(1));
    assert!(enqueue(&mut replica, 2).unwrap_err().message().contains("reached the limit"));
    assert_eq!(enqueue(&mut replica, 1), Ok(1));
}
