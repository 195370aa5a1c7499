//! What reads and watches show of queued patches, as the items under them change.

use foreshore_engine::{Watcher, named_marker};
use foreshore_model::merge::{Cell, Content};
use foreshore_model::{
    Change, Decided, Delete, Epoch, ErrorKind, Event, Outcome, Patch, Receipt, Value, Version,
    Watch,
};
use foreshore_state::keys;

use super::*;
use crate::patches::APPLIED;

const MODES: [Mode; 2] = [Mode::Serial, Mode::Timestamp];

struct Rig {
    storage: Memory,
    replica: TestReplica,
    ns: Namespace,
    nonces: u64,
}

fn add(by: i64) -> Patch {
    Patch::new("stock", "tea").add("n", by).queued()
}

fn time_of(position: Position) -> Timestamp {
    START + Duration::from_millis(position.seq)
}

/// The row of an item that the commit at `position` sets or deletes.
fn row_at(position: Position, value: Option<&'static str>) -> Bytes {
    let mut cell = Cell::deleted(time_of(position), Version(position));
    if let Some(value) = value {
        let content = Content { value: Value::Inline(value.into()), vector: None };
        (cell.content, cell.expires_at) = (Some(content), Timestamp::MAX);
    }
    cell.to_bytes()
}

fn applied_at(position: Position) -> Decision {
    let outcomes = vec![Outcome::Applied(time_of(position))];
    Ok(Decided::Write(Receipt { position, version: None, outcomes, entry: None }))
}

impl Rig {
    /// An edge with the item `tea`, whose `n` is 10.
    fn new(mode: Mode) -> Self {
        let (storage, ns) = (Memory::default(), Namespace::new("stock", mode, Format::Json, 1));
        let mut replica = open(&storage);
        begin(&mut replica, Scopes::all(), None);
        finish(&mut replica, vec![(Entry::Namespace("stock").key(), Entry::encode(&ns))]);
        let mut rig = Self { storage, replica, ns, nonces: 0 };
        rig.commit(Some(r#"{"n":10}"#), None);
        // No real copy is made at the origin, so a restart takes a state file there for a lost one.
        rig.replica.state.flush_now(&rig.replica.log, Duration::ZERO).unwrap();
        rig
    }

    /// Patches get the nonces 1, 2 and so on.
    fn enqueue(&mut self, write: impl Into<Write>) -> Result<()> {
        let random = || {
            self.nonces += 1;
            self.nonces
        };
        assert!(self.replica.enqueue(&till(), &[], &write.into(), random)?.is_some());
        self.replica.sync()
    }

    fn next_position(&self) -> Position {
        let after = self.replica.replica.position;
        Position { seq: after.seq + 1, ..after }
    }

    fn marker(&self, nonce: u64) -> Effect {
        Effect::Row { key: keys::patch_marker(&self.ns, "tea", nonce), row: None }
    }

    /// Feeds a commit that sets or deletes the item, later than anything queued.
    fn commit(&mut self, value: Option<&'static str>, nonce: Option<u64>) {
        let markers = Vec::from_iter(nonce.map(|nonce| self.marker(nonce)));
        self.commit_row(row_at(self.next_position(), value), markers);
    }

    fn commit_row(&mut self, row: Bytes, markers: Vec<Effect>) {
        let (after, position) = (self.replica.replica.position, self.next_position());
        let time = time_of(position);
        let (key, row) = (keys::item(&self.ns, "tea", b""), Some(row));
        let mut effects = vec![Effect::Item { key, row, previous: None }];
        effects.extend(markers);
        let (author, priority) = ("admin".into(), Priority::Foreground);
        let mut batch = Batch::starting(after, time);
        batch.push(Commit { position, time, author, priority, effects });
        self.replica.feed(FeedEvent::Batch(batch.to_bytes())).unwrap();
        self.replica.sync().unwrap();
    }

    fn shown(&self) -> String {
        let item = self.replica.view().reader(START).get(&self.ns, "tea", b"").unwrap();
        item.map_or("none".into(), |item| String::from_utf8_lossy(&item.value).into())
    }

    fn restarted(self) -> Self {
        drop(self.replica);
        Self {
            replica: open(&self.storage),
            storage: self.storage,
            ns: self.ns,
            nonces: self.nonces,
        }
    }
}

#[test]
fn patches_count_once_as_the_item_changes_and_across_restarts_with_no_answer_from_the_core() {
    for mode in MODES {
        let mut rig = Rig::new(mode);
        rig.enqueue(add(1)).and_then(|()| rig.enqueue(add(2))).unwrap();
        assert_eq!(rig.shown(), r#"{"n":13}"#);
        rig.commit(Some(r#"{"n":20,"theirs":1}"#), Some(99));
        assert_eq!(rig.shown(), r#"{"n":23,"theirs":1}"#);
        rig.commit(Some(r#"{"n":21}"#), Some(1));
        assert_eq!(rig.shown(), r#"{"n":23}"#);

        let mut rig = rig.restarted();
        assert_eq!(rig.shown(), r#"{"n":23}"#);
        rig.commit(Some(r#"{"n":23}"#), Some(2));
        assert_eq!(rig.shown(), r#"{"n":23}"#);
        assert_eq!(rig.replica.view().pending.patched_bytes(), 0);
    }
}

#[test]
fn a_patch_is_not_shown_on_an_item_that_has_left_its_authors_row_filter() {
    const BOBS: &str = r#"{"owner":"bob","text":"secret"}"#;
    let (stock, own) = (|| foreshore_model::Scope::new("stock", ""), "owner = 'ann'");
    let grant = Grant::default().read_where(stock(), own).write_where(stock(), own);
    let ann = Member::new("ann".into(), Role::Client, grant, String::new());
    for mode in MODES {
        let mut rig = Rig::new(mode);
        let (key, row) = (Entry::Member("ann").key(), Some(Entry::encode(&ann)));
        let hers = row_at(rig.next_position(), Some(r#"{"owner":"ann"}"#));
        rig.commit_row(hers, vec![Effect::Member { key, row, previous: None }]);
        let claim = Patch::new("stock", "tea").merge(r#"{"owner":"ann","seen":1}"#).queued();
        rig.replica.enqueue(&ann, &["ann".to_owned()], &claim.into(), || 1).unwrap().unwrap();
        rig.replica.sync().unwrap();
        assert!(rig.shown().contains("seen"));

        rig.commit(Some(BOBS), None);
        assert_eq!(rig.shown(), BOBS);
        assert_eq!(rig.restarted().shown(), BOBS);
    }
}

#[test]
fn queueing_reopening_and_draining_apply_each_patch_of_an_item_a_few_times() {
    const PATCHES: u64 = 200;
    const AT_A_TIME: u64 = 5;
    for mode in MODES {
        let (mut rig, mut results) = (Rig::new(mode), Vec::new());
        let key = keys::item(&rig.ns, "tea", b"");
        APPLIED.set(0);
        for nonce in 1..=PATCHES {
            rig.replica.enqueue(&till(), &[], &add(1).into(), || nonce).unwrap().unwrap();
            rig.replica.refresh_pending();
            results.push(rig.replica.view().reader(START).cell(&key).unwrap().unwrap());
        }
        rig.replica.sync().unwrap();
        let mut rig = rig.restarted();
        for round in 0..PATCHES / AT_A_TIME {
            let (last, position) = ((round + 1) * AT_A_TIME, rig.next_position());
            let entries = last + 1 - AT_A_TIME..=last;
            let decisions = Vec::from_iter(entries.clone().map(|it| (it, applied_at(position))));
            // The core's answer comes before the feed in some rounds, and after it in the others.
            if round % 2 == 0 {
                rig.replica.record_decisions(decisions.clone());
            }
            let result = Cell { version: Version(position), ..results[last as usize - 1].clone() };
            let markers = Vec::from_iter(entries.map(|nonce| rig.marker(nonce)));
            rig.commit_row(result.to_bytes(), markers);
            assert_eq!(rig.shown(), r#"{"n":210}"#);
            rig.replica.record_decisions(decisions);
            rig.replica.sync().unwrap();
            assert_eq!(rig.shown(), r#"{"n":210}"#);
        }
        assert_eq!(rig.replica.outbox.counts(), (0, 0));
        assert!(APPLIED.get() < 4 * PATCHES as usize, "{} times", APPLIED.get());
    }
}

#[test]
fn a_patch_that_commits_out_of_turn_counts_once_even_if_the_item_ends_as_it_was() {
    let mut rig = Rig::new(Mode::Serial);
    rig.enqueue(add(1)).and_then(|()| rig.enqueue(add(2))).unwrap();
    let mut rig = rig.restarted();
    rig.commit(Some(r#"{"n":10}"#), Some(2));
    assert_eq!(rig.shown(), r#"{"n":11}"#);
}

#[test]
fn a_named_patch_counts_once_whether_another_attempt_commits_before_it_is_queued_or_after() {
    for (mode, is_queued_first) in MODES.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let (mut rig, sale) = (Rig::new(mode), Write::from(add(1)).request_id("sale"));
        let direct = Write::from(Patch::new("stock", "tea").add("n", 1)).request_id("sale");
        let catalog = rig.replica.replica.catalog.clone();
        let key = named_marker(&catalog, "till", &direct, &direct.ops[0]).unwrap();
        if is_queued_first {
            rig.enqueue(sale.clone()).unwrap();
        }
        let marker = Effect::Row { key, row: Some(Timestamp::MAX.to_bytes()) };
        rig.commit_row(row_at(rig.next_position(), Some(r#"{"n":11}"#)), vec![marker]);
        rig.enqueue(sale).unwrap();
        assert_eq!(rig.shown(), r#"{"n":11}"#);
        rig.enqueue(Write::from(add(1)).request_id("another")).unwrap();
        assert_eq!(rig.restarted().shown(), r#"{"n":12}"#);
    }
}

#[test]
fn a_copy_waits_for_the_patches_that_it_may_include_and_each_then_shows_once_across_a_restart() {
    let at = |seq| Position { seq, ..Position::ORIGIN };
    let applied = |seq| applied_at(at(seq));
    for mode in MODES {
        let mut rig = Rig::new(mode);
        rig.enqueue(add(1)).and_then(|()| rig.enqueue(add(2))).unwrap();
        assert_eq!(rig.replica.patch_before_copy(2), Ok(None));

        let (position, members) = (at(5), Members::everyone());
        let target = ReplicationFilter {
            scopes: Scopes::all(),
            grant: Grant::everything(),
            members,
            ..ReplicationFilter::default()
        };
        let (kept_members, cursor) = (Members::everyone(), Bytes::new());
        let plan = CopyPlan { target, kept_members, cursor, ..CopyPlan::default() };
        let copy =
            FeedEvent::Copy { position, plan: Box::new(plan), expected_bytes: 0, forked: false };
        rig.replica.feed(copy).unwrap();
        rig.enqueue(add(4)).unwrap();
        assert_eq!(rig.replica.patch_before_copy(2), Ok(Some(2)));

        // The copy includes the first patch, and the second commits after it.
        rig.replica.record_decisions(vec![(1, applied(3)), (2, applied(6))]);
        let rows: Vec<Row> = vec![
            (Entry::Namespace("stock").key(), Entry::encode(&rig.ns)),
            (keys::item(&rig.ns, "tea", b""), row_at(at(3), Some(r#"{"n":11}"#))),
        ];
        let (time, rows) = (time_of(position), rows.to_bytes());
        rig.replica.feed(FeedEvent::Chunk { position, time, rows, until: None }).unwrap();
        assert_eq!(rig.shown(), r#"{"n":17}"#);
        assert_eq!(rig.restarted().shown(), r#"{"n":17}"#);
    }
}

#[test]
fn a_patch_that_two_histories_have_applied_shows_once_until_the_copy_replaces_the_first() {
    for mode in MODES {
        let mut rig = Rig::new(mode);
        rig.enqueue(add(1)).unwrap();
        rig.commit(Some(r#"{"n":11}"#), Some(1));
        // As before a copy's last chunk, which the restart then prevents.
        let restored = Position { epoch: Epoch(9), seq: 2 };
        rig.replica.record_decisions(vec![(1, applied_at(restored))]);
        rig.replica.outbox.store_patch_decisions(&mut rig.replica.log);
        rig.replica.sync().unwrap();
        assert_eq!(rig.restarted().shown(), r#"{"n":11}"#);
    }
}

#[test]
fn a_copy_of_members_does_not_wait_for_patches() {
    let mut rig = Rig::new(Mode::Serial);
    rig.enqueue(add(1)).unwrap();
    let (members, kept_members) = (Members::everyone(), Members::everyone());
    let target = ReplicationFilter {
        scopes: Scopes::all(),
        grant: Grant::everything(),
        members,
        ..ReplicationFilter::default()
    };
    let (position, kept) = (rig.replica.replica.position, Some(Scopes::all()));
    let plan = CopyPlan { target, kept, kept_members, cursor: Bytes::new(), ..CopyPlan::default() };
    rig.replica
        .feed(FeedEvent::Copy { position, plan: Box::new(plan), expected_bytes: 0, forked: false })
        .unwrap();
    assert_eq!(rig.replica.patch_before_copy(1), Ok(None));
}

#[test]
fn a_patch_of_an_item_that_has_since_been_deleted_does_not_bring_it_back() {
    for mode in MODES {
        let mut rig = Rig::new(mode);
        rig.enqueue(add(1)).unwrap();
        rig.commit(None, None);
        assert_eq!(rig.shown(), "none");
        // A read that goes upstream must still wait for it.
        assert!(rig.replica.view().pending.touches(keys::items(&rig.ns, "tea", b"", None)));
        rig.enqueue(add(5)).unwrap();
        assert_eq!(rig.shown(), r#"{"n":5}"#);
    }
}

#[test]
fn puts_deletes_and_patches_show_in_the_order_in_which_they_were_queued() {
    let (mut rig, put) = (Rig::new(Mode::Timestamp), Put::new("stock", "tea", r#"{"n":100}"#));
    let steps: [(Write, &str); 5] = [
        (add(1).into(), r#"{"n":11}"#),
        (put.clone().into(), r#"{"n":100}"#),
        (Write::from(add(1)).and(put).and(add(2)), r#"{"n":102}"#),
        (Delete::new("stock", "tea").into(), "none"),
        (add(3).into(), r#"{"n":3}"#),
    ];
    for (write, expected) in steps {
        rig.enqueue(write).unwrap();
        assert_eq!(rig.shown(), expected);
        rig = rig.restarted();
        assert_eq!(rig.shown(), expected);
    }
}

#[test]
fn a_patch_that_fails_on_the_edge_is_refused_and_many_keep_one_value_in_memory() {
    let mut rig = Rig::new(Mode::Serial);
    let refusal = rig.enqueue(Patch::new("stock", "tea").add("n.m", 1).queued()).unwrap_err();
    assert_eq!((refusal.kind(), rig.replica.outbox.counts()), (ErrorKind::Invalid, (0, 0)));
    rig.enqueue(Write::from_iter(vec![add(1); 50])).unwrap();
    assert_eq!(rig.shown(), r#"{"n":60}"#);
    assert_eq!(rig.replica.view().pending.patched_bytes(), rig.shown().len());
}

#[test]
fn a_watcher_is_told_the_new_result_after_a_commit_and_after_a_rejection() {
    let mut rig = Rig::new(Mode::Serial);
    let watch = Watch::new("stock".parse().unwrap());
    let mut watcher = Watcher::new(watch, &Arc::new(rig.replica.view()), START).unwrap();
    let mut told = |rig: &Rig| {
        let (view, mut told) = (Arc::new(rig.replica.view()), Vec::new());
        while let Some(events) = watcher.poll(&view, &till(), START).unwrap() {
            for event in events {
                let (kind, changes) = match event {
                    Event::Pending { entry, changes } => (format!("pending {entry}"), changes),
                    Event::Undone { entry, changes, .. } => (format!("undone {entry}"), changes),
                    Event::Commit(commit) => ("commit".to_owned(), commit.changes),
                    _ => continue,
                };
                let [Change::Put { item, .. }] = &changes[..] else { panic!("{changes:?}") };
                told.push(format!("{kind} {}", String::from_utf8_lossy(&item.value)));
            }
        }
        told
    };
    rig.enqueue(add(1)).unwrap();
    assert_eq!(told(&rig), [r#"pending 1 {"n":11}"#]);
    rig.enqueue(add(2)).unwrap();
    assert_eq!(told(&rig), [r#"pending 2 {"n":13}"#]);
    rig.commit(Some(r#"{"n":20}"#), None);
    assert_eq!(told(&rig), [r#"commit {"n":20}"#, r#"pending 2 {"n":23}"#]);
    rig.replica.record_decisions(vec![(1, Err(Error::denied("no")))]);
    rig.replica.sync().unwrap();
    assert_eq!(told(&rig), [r#"undone 1 {"n":23}"#, r#"pending 2 {"n":22}"#]);
}
