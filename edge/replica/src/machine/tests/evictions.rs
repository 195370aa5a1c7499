//! What becomes of queued writes to an item that is evicted, and so leaves no row to rank them against.

use foreshore_model::merge::{Cell, Content};
use foreshore_model::{Outcome, Scope, Value, Version};
use foreshore_state::{keys, replication};

use super::*;

fn notes() -> Namespace {
    Namespace::new("notes", Mode::Timestamp, Format::Json, 1)
}

fn at(millis: u64) -> Timestamp {
    START + Duration::from_millis(millis)
}

fn note(text: &str) -> String {
    format!(r#"{{"owner":"ann","text":"{text}"}}"#)
}

/// An edge that holds Ann's notes, and has the note `a` at this stamp.
fn holding(storage: &Memory, stamp: Timestamp) -> TestReplica {
    let mut replica = open(storage);
    let grant = Grant::default().read_where(Scope::new("notes", ""), "owner = 'ann'");
    let target = replication::granted(&Scopes::all().into(), &grant);
    let (position, plan) = (Position::ORIGIN, CopyPlan { target, ..CopyPlan::default() });
    replica
        .feed(FeedEvent::Copy { position, plan: Box::new(plan), expected_bytes: 0, forked: false })
        .unwrap();
    finish(&mut replica, vec![(Entry::Namespace("notes").key(), Entry::encode(&notes()))]);
    let content = Some(Content { value: Value::Inline(note("stored").into()), vector: None });
    let cell = Cell { content, expires_at: Timestamp::MAX, ..tombstone(stamp) };
    change(&mut replica, Some(cell), None);
    // No real copy is made at the origin, so a restart takes a state file there for a lost one.
    replica.state.flush_now(&replica.log, Duration::ZERO).unwrap();
    replica
}

fn tombstone(stamp: Timestamp) -> Cell {
    Cell::deleted(stamp, Version(Position::ORIGIN))
}

fn change(replica: &mut TestReplica, row: Option<Cell>, previous: Option<Cell>) {
    let after = replica.replica.position;
    let position = Position { seq: after.seq + 1, ..after };
    let [row, previous] = [row, previous].map(|cell| cell.map(|cell| cell.to_bytes()));
    let effects = vec![Effect::Item { key: keys::item(&notes(), "a", b""), row, previous }];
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
fn a_put_is_stamped_after_a_delete_that_the_edge_has_seen() {
    let mut replica = holding(&Memory::default(), at(1));
    change(&mut replica, None, Some(tombstone(at(500))));
    let put = Put::new("notes", "a", note("again"));
    let outcomes = replica.enqueue(&till(), &[], &put.into(), || 0).unwrap().unwrap().outcomes;
    assert!(matches!(outcomes[..], [Outcome::Queued(stamp)] if stamp > at(500)), "{outcomes:?}");
}
