//! A small round that is clean, and each way of spoiling it.

use foreshore::{Epoch, Position};

use super::*;
use crate::record::{Answer, CompetingWrite, SeenPosition, Sent, Shown, Trace, WatchSpan};

fn at(seq: u64) -> Position {
    Position { epoch: Epoch(1), seq }
}

fn commit(seq: u64, puts: &[(&str, i64)]) -> Commit {
    let changes = puts.iter().map(|(id, value)| ((*id).into(), Some(*value))).collect();
    Commit { position: at(seq), changes }
}

fn read(handle: &str, seq: u64, space: Space, items: &[(&str, i64)]) -> SeenPosition {
    let items = items.iter().map(|(id, value)| ((*id).into(), *value)).collect();
    let shown = Shown::Items { space, only: None, items, pending: Default::default() };
    SeenPosition { handle: handle.into(), position: at(seq), shown }
}

fn queued(space: Space, id: &str, answer: Answer) -> Sent {
    let (handle, trace) = (format!("{space:?}"), Trace::Id(id.into()));
    Sent { handle, space, trace, answer, committed: None, rival: None }
}

fn note(id: &str, answer: Answer, stamp: u64, value: i64) -> Sent {
    let rival = Some(CompetingWrite { id: "contest".into(), stamp, value: Some(value) });
    Sent { rival, ..queued(Space::Notes, id, answer) }
}

fn clean() -> Records {
    use Answer::*;
    use Space::*;
    let bank = vec![commit(1, &[("0", 50), ("1", 50)]), commit(2, &[("0", 40), ("1", 60)])];
    let notes = vec![commit(6, &[("n1", 1), ("contest", 9)]), commit(7, &[("n2", 1)])];
    let put =
        Sent { trace: Trace::Value(7), committed: Some(3), ..queued(Registers, "", Acknowledged) };
    Records {
        sent: vec![
            put,
            queued(Stock, "sold", Acknowledged),
            queued(Stock, "sold later", Acknowledged),
            queued(Stock, "rejected", Acknowledged),
            queued(Stock, "never queued", Refused),
            note("n1", Unknown, 2, 9),
            note("n2", Acknowledged, 2, 10),
            note("n3", Unknown, 3, 11),
        ],
        sightings: vec![
            read("reader", 1, Bank, &[("0", 50), ("1", 50)]),
            read("reader", 4, Bank, &[("0", 40), ("1", 60)]),
            SeenPosition { handle: "writer".into(), position: at(3), shown: Shown::Receipt },
            SeenPosition { handle: "edge".into(), position: at(5), shown: Shown::Status },
            read("at the end", 7, Stock, &[("sold", 1), ("sold later", 1)]),
        ],
        stretches: vec![WatchSpan {
            handle: "watcher".into(),
            space: Bank,
            after: 0,
            through: 7,
            commits: bank.clone(),
        }],
        rejected: vec![(Stock, "rejected".into())],
        log: [
            (Bank, bank),
            (Registers, vec![commit(3, &[("a", 7)])]),
            (Stock, vec![commit(4, &[("sold", 1)]), commit(5, &[("sold later", 1)])]),
            (Notes, notes),
        ]
        .into(),
        ..Records::default()
    }
}

fn log_of(records: &mut Records, space: Space) -> &mut Vec<Commit> {
    records.log.get_mut(&space).unwrap()
}

#[track_caller]
fn caught(cause: &str, spoil: impl FnOnce(&mut Records)) {
    let mut records = clean();
    spoil(&mut records);
    let found = against_the_log(&records).unwrap_err();
    assert!(found.contains(cause), "{found}");
}

#[test]
fn a_clean_round_passes() {
    assert_eq!(against_the_log(&clean()), Ok(()));
}

#[test]
fn a_lost_write_is_caught() {
    caught("is lost", |it| log_of(it, Space::Registers).clear());
    caught("is lost", |it| log_of(it, Space::Notes).truncate(1));
    caught("is lost", |it| it.rejected.clear());
    caught("receipt names", |it| it.sent[0].committed = Some(2));
}

#[test]
fn a_repeat_is_caught() {
    caught("G7", |it| log_of(it, Space::Registers).push(commit(8, &[("a", 7)])));
    caught("G7", |it| log_of(it, Space::Stock).push(commit(8, &[("sold", 2)])));
    caught("G7", |it| log_of(it, Space::Notes).push(commit(8, &[("n1", 1)])));
    caught("G7", |it| it.rejected.push((Space::Stock, "sold".into())));
}

#[test]
fn an_effect_of_what_was_said_to_have_none_is_caught() {
    caught("no effect", |it| it.sent[1].answer = Answer::Failed);
    caught("no effect", |it| it.sent[1].answer = Answer::Refused);
}

#[test]
fn an_outbox_out_of_order_is_caught() {
    caught("overtaken", |it| it.sent.swap(1, 2));
}

#[test]
fn a_wrong_winner_is_caught() {
    let rival = |it: &mut Records, stamp, value| {
        it.sent[6].rival = Some(CompetingWrite { id: "contest".into(), stamp, value });
    };
    caught("G3", |it| rival(it, 3, Some(10)));
    caught("G3", |it| rival(it, 2, Some(91)));
    caught("G3", |it| rival(it, 2, None));
}

#[test]
fn a_read_of_no_state_that_the_core_had_there_is_caught() {
    let half = read("other", 2, Space::Bank, &[("0", 40), ("1", 50)]);
    caught("saw a bank of", |it| it.sightings.push(half));
    caught("the log has Some(40)", |it| it.sightings[0].position = at(2));
    caught("another history", |it| it.sightings[0].position.epoch = Epoch(2));
}

#[test]
fn a_replica_that_has_not_converged_is_caught() {
    let end = |items| read("at the end", 7, Space::Stock, items);
    caught("as None", |it| it.sightings[4] = end(&[("sold", 1)]));
    let extra = end(&[("sold", 1), ("sold later", 1), ("rejected", 1)]);
    caught("the log has None", |it| it.sightings[4] = extra);
    caught("differs", |it| it.complaints.push("the shop differs".into()));
}

#[test]
fn going_backwards_is_caught() {
    caught("G5: reader", |it| it.sightings.swap(0, 1));
    caught("G5: writer", |it| it.sightings.push(read("writer", 2, Space::Registers, &[])));
    let earlier = SeenPosition { handle: "edge".into(), position: at(4), shown: Shown::Status };
    caught("G4: edge", |it| it.sightings.push(earlier));
}

#[test]
fn a_watch_with_a_gap_a_repeat_or_a_swap_or_part_of_a_commit_is_caught() {
    let spoilers: [fn(&mut Vec<Commit>); 5] = [
        |told| drop(told.remove(0)),
        |told| told.truncate(1),
        |told| told.push(told[1].clone()),
        |told| told.swap(0, 1),
        |told| told[1].changes.truncate(1),
    ];
    for spoil in spoilers {
        caught("watcher was told", |it| spoil(&mut it.stretches[0].commits));
    }
}
