//! What becomes of queued writes to an item that is evicted, and so leaves no row to rank them against.

use foreshore_engine::named_marker;
use foreshore_model::merge::{Cell, Content};
use foreshore_model::{Decided, Outcome, Patch, Receipt, Scope, Value, Version};
use foreshore_state::{keys, replication};

use super::*;

pub(super) fn notes() -> Namespace {
    Namespace::new("notes", Mode::Timestamp, Format::Json, 1)
}

pub(super) fn at(millis: u64) -> Timestamp {
    START + Duration::from_millis(millis)
}

fn note(text: &str) -> String {
    format!(r#"{{"owner":"ann","text":"{text}"}}"#)
}

/// Feeds a copy of Ann's notes, which has none. After a fork it only begins.
fn copy(replica: &mut TestReplica, forked: bool) {
    let grant = Grant::default().read_where(Scope::new("notes", ""), "owner = 'ann'");
    let target = replication::granted(&Scopes::all().into(), &grant);
    let (position, plan) = (Position::ORIGIN, CopyPlan { target, ..CopyPlan::default() });
    replica
        .feed(FeedEvent::Copy { position, plan: Box::new(plan), expected_bytes: 0, forked })
        .unwrap();
    if !forked {
        finish(replica, vec![(Entry::Namespace("notes").key(), Entry::encode(&notes()))]);
    }
}

pub(super) fn cell(value: &str, stamp: Timestamp) -> Cell {
    let content = Some(Content { value: Value::Inline(value.to_owned().into()), vector: None });
    Cell { content, expires_at: Timestamp::MAX, ..tombstone(stamp) }
}

/// An edge that holds Ann's notes, and has the note `a` at this stamp.
fn holding(storage: &Memory, stamp: Timestamp) -> TestReplica {
    let mut replica = open(storage);
    copy(&mut replica, false);
    change(&mut replica, Some(cell(&note("stored"), stamp)), None);
    // No real copy is made at the origin, so a restart takes a state file there for a lost one.
    replica.state.flush_now(&replica.log, Duration::ZERO).unwrap();
    replica
}

pub(super) fn tombstone(stamp: Timestamp) -> Cell {
    Cell::deleted(stamp, Version(Position::ORIGIN))
}

/// Feeds a commit that writes the note `a`.
pub(super) fn change(replica: &mut TestReplica, row: Option<Cell>, previous: Option<Cell>) {
    let [row, previous] = [row, previous].map(|cell| cell.map(|cell| cell.to_bytes()));
    feed(replica, vec![Effect::Item { key: keys::item(&notes(), "a", b""), row, previous }]);
}

pub(super) fn feed(replica: &mut TestReplica, effects: Vec<Effect>) {
    let after = replica.replica.position;
    let position = Position { seq: after.seq + 1, ..after };
    let (author, priority) = ("admin".into(), Priority::Foreground);
    let mut batch = Batch::starting(after, START);
    batch.push(Commit { position, time: START, author, priority, effects });
    replica.feed(FeedEvent::Batch(batch.to_bytes())).unwrap();
    replica.sync().unwrap();
}

fn is_shown(replica: &TestReplica) -> bool {
    replica.view().reader(START).get(&notes(), "a", b"").unwrap().is_some()
}

#[test]
fn a_queued_put_that_an_evicted_item_has_beaten_stays_hidden_across_a_restart() {
    for (stored, deleted, is_due) in [
        (7, None, false),
        (5, None, false),
        (1, Some(9), false),
        (1, Some(3), true),
        (1, None, true),
    ] {
        let storage = Memory::default();
        let mut replica = holding(&storage, at(stored));
        let put = Put::new("notes", "a", note("queued")).timestamp(at(5));
        replica.enqueue(&till(), &[], &put.into(), || 0).unwrap().unwrap();
        change(&mut replica, None, deleted.map(|millis| tombstone(at(millis))));
        assert_eq!(is_shown(&replica), is_due, "stored at {stored}, deleted at {deleted:?}");
        drop(replica);
        let replica = open(&storage);
        assert_eq!((is_shown(&replica), replica.outbox.counts()), (is_due, (1, 0)));
    }
}

#[test]
fn a_put_that_has_lost_stays_hidden_through_a_copy_unless_the_core_has_lost_history() {
    let mut replica = holding(&Memory::default(), at(7));
    let put = Put::new("notes", "a", note("queued")).timestamp(at(5));
    replica.enqueue(&till(), &[], &put.into(), || 0).unwrap().unwrap();
    copy(&mut replica, false);
    assert!(!is_shown(&replica));
    copy(&mut replica, true);
    assert!(is_shown(&replica));
}

fn stamp_of_put(replica: &mut TestReplica, id: &str) -> Timestamp {
    let put = Put::new("notes", id, r#"{"owner":"bob"}"#);
    let receipt = replica.enqueue(&till(), &[], &put.into(), || 0).unwrap().unwrap();
    let Outcome::Queued(stamp) = receipt.outcomes[0] else { panic!("{receipt:?}") };
    stamp
}

#[test]
fn a_put_is_stamped_after_an_eviction_that_the_edge_has_seen_however_far_ahead() {
    for evicted in [at(500), at(50_000)] {
        let storage = Memory::default();
        let mut replica = holding(&storage, at(1));
        change(&mut replica, None, Some(tombstone(evicted)));
        drop(replica);
        let mut replica = open(&storage);
        let first = stamp_of_put(&mut replica, "a");
        assert!(first > evicted && stamp_of_put(&mut replica, "other") < at(1));

        // It is outside the filter, so only the decision says that the item has that stamp.
        let (position, outcomes) = (replica.replica.position, vec![Outcome::Applied(first)]);
        let receipt = Receipt { position, version: None, outcomes, entry: None };
        replica.record_decisions(vec![(1, Ok(Decided::Write(receipt)))]);
        replica.sync().unwrap();
        assert!(stamp_of_put(&mut replica, "a") > first);

        replica.set_time(Time { now: at(60_000), correction: 0, steady: Duration::from_mins(1) });
        replica.sync().unwrap();
        drop(replica);
        assert!(open(&storage).floors.is_empty());
    }
}

#[test]
fn a_named_patch_that_has_committed_counts_once_when_it_is_queued_again() {
    let storage = Memory::default();
    let mut replica = holding(&storage, at(1));
    let add = |id: &str| Write::from(Patch::new("notes", "a").add("n", 1)).request_id(id);
    let sale = add("sale");
    let marker = named_marker(&replica.replica.catalog, "till", &sale, &sale.ops[0]).unwrap();
    let row = Some(cell(r#"{"owner":"ann","n":1}"#, at(2)).to_bytes());
    let effects = vec![
        Effect::Item { key: keys::item(&notes(), "a", b""), row, previous: None },
        Effect::Row { key: marker.clone(), row: Some(Timestamp::MAX.to_bytes()) },
    ];
    feed(&mut replica, effects);
    drop(replica);

    let mut replica = open(&storage);
    assert_eq!(replica.snapshot().get(&marker), Ok(None), "no commit would remove it");
    for (nonce, write, count) in [(1, sale, 1), (2, add("another"), 2)] {
        replica.enqueue(&till(), &[], &write, || nonce).unwrap().unwrap();
        replica.sync().unwrap();
        let item = replica.view().reader(START).get(&notes(), "a", b"").unwrap().unwrap();
        assert_eq!(item.value, format!(r#"{{"owner":"ann","n":{count}}}"#));
    }
}
