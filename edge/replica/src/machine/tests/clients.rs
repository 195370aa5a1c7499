//! What an edge that holds everyone's notes shows of the writes of a client under a row filter.

use foreshore_engine::Watcher;
use foreshore_model::merge::Cell;
use foreshore_model::{Change, DeleteRange, Error, Event, Patch, Scope, Watch};

use super::evictions::{at, cell, change, feed, notes, tombstone};
use super::*;

const ANNS: &str = r#"{"owner":"ann"}"#;
const BOBS: &str = r#"{"owner":"bob"}"#;

fn ann() -> Member {
    let (scope, own) = (Scope::new("notes", ""), "owner = 'ann'");
    let grant = Grant::default().read_where(scope.clone(), own).write_where(scope, own);
    Member::new("ann".into(), Role::Client, grant, String::new())
}

fn serving(storage: &Memory) -> TestReplica {
    let mut replica = open(storage);
    begin(&mut replica, Scopes::all(), None);
    let catalog = vec![
        (Entry::Member("ann").key(), Entry::encode(&ann())),
        (Entry::Namespace("notes").key(), Entry::encode(&notes())),
    ];
    finish(&mut replica, catalog);
    change(&mut replica, Some(tombstone(START)), None);
    // No real copy is made at the origin, so a restart takes a state file there for a lost one.
    replica.state.flush_now(&replica.log, Duration::ZERO).unwrap();
    replica
}

fn queue_as_ann(replica: &mut TestReplica) {
    let put = Put::new("notes", "a", ANNS);
    replica.enqueue(&ann(), &["ann".into()], &put.into(), || 0).unwrap().unwrap();
    replica.sync().unwrap();
}

fn shown(replica: &TestReplica) -> Bytes {
    replica.view().reader(START).get(&notes(), "a", b"").unwrap().unwrap().value
}

fn bobs(stamp: Timestamp) -> Option<Cell> {
    Some(cell(BOBS, stamp))
}

#[test]
fn a_queued_put_does_not_cover_anothers_item_that_arrives_later_for_as_long_as_that_is_there() {
    let storage = Memory::default();
    let mut replica = serving(&storage);
    replica.set_time(Time { now: at(100), ..Time::default() });
    queue_as_ann(&mut replica);
    assert_eq!(shown(&replica), ANNS);
    change(&mut replica, bobs(at(1)), None);
    assert_eq!(shown(&replica), BOBS);

    drop(replica);
    let mut replica = open(&storage);
    assert_eq!(shown(&replica), BOBS);
    change(&mut replica, Some(tombstone(at(2))), None);
    assert_eq!(shown(&replica), ANNS);
}

#[test]
fn a_retried_put_neither_covers_anothers_item_nor_tells_its_timestamp() {
    let mut replica = serving(&Memory::default());
    queue_as_ann(&mut replica);
    change(&mut replica, bobs(at(30_000)), None);
    replica.record_decisions(vec![(1, Err(Error::denied("it is Bob's")))]);
    assert_eq!(replica.dismiss(Some(1), true, None, || 0), Ok(1));
    let stamps = replica.outbox.read(&replica.log, 2).unwrap().write.stamps;
    assert!(stamps[0] < at(30_000), "{stamps:?}");

    change(&mut replica, bobs(START), None);
    assert_eq!(shown(&replica), BOBS);
}

#[test]
fn a_corrected_stamp_tells_nothing_of_anothers_item() {
    let mut replica = serving(&Memory::default());
    replica.set_time(Time { now: at(3_600_000), ..Time::default() });
    queue_as_ann(&mut replica);
    change(&mut replica, bobs(at(30_000)), None);
    replica.set_time(Time { now: START, ..Time::default() });
    replica.correct_stamps().unwrap();
    let stamps = replica.outbox.read(&replica.log, 1).unwrap().write.stamps;
    assert!(stamps[0] < at(30_000), "{stamps:?}");
}

#[test]
fn a_watcher_is_told_of_a_pending_range_delete_only_by_the_keys_of_its_own_items() {
    let mut replica = serving(&Memory::default());
    let mut queue = |write: Write| {
        replica.enqueue(&till(), &[], &write, || 0).unwrap().unwrap();
        replica.sync().unwrap();
        Arc::new(replica.view())
    };
    let items = [("his", BOBS), ("m", ANNS), ("n", ANNS), ("secret", BOBS)];
    let puts = items.map(|(key, value)| Put::new("notes", "r", value).key(key));
    let view = queue(Write::from_iter(puts));
    let mut watcher = Watcher::new(Watch::new(Scope::new("notes", "")), &view, START).unwrap();
    let view = queue(DeleteRange::record("notes", "r").from("his").into());

    let mut changes = Vec::new();
    while let Some(events) = watcher.poll(&view, &ann(), START).unwrap() {
        for event in events {
            if let Event::Pending { changes: pending, .. } = event {
                changes.extend(pending);
            }
        }
    }
    let is_narrowed = matches!(&changes[..], [Change::DeleteRange { from, to: Some(to), .. }]
        if from == "m" && to == "n\0");
    assert!(is_narrowed, "{changes:?}");
}

#[test]
fn the_patch_of_a_member_that_the_edge_has_forgotten_shows_unless_that_had_row_filters() {
    for (grant, is_shown) in [(Grant::everything(), true), (ann().grant, false)] {
        let mut replica = serving(&Memory::default());
        change(&mut replica, Some(cell(ANNS, at(1))), None);
        let (author, patch) = (Member { grant, ..ann() }, Patch::new("notes", "a").add("n", 1));
        replica.enqueue(&author, &["ann".into()], &patch.into(), || 1).unwrap().unwrap();
        replica.sync().unwrap();
        assert_ne!(shown(&replica), ANNS);
        let key = Entry::Member("ann").key();
        feed(&mut replica, vec![Effect::Member { key, row: None, previous: None }]);
        assert_eq!(shown(&replica) != ANNS, is_shown);
    }
}
