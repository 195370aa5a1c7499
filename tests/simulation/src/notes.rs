//! G4, G5 and G9 for users under row filters: Ann and Bob hand a few notes to each other.
//!
//! Ann writes through her edge, with default stamps. Bob writes at the core, often with a timestamp that
//! is seconds ahead, so her edge evicts notes that its clock has yet to reach.

use std::rc::Rc;

use bytes::Bytes;
use foreshore_edge_replica::rows_after;
use foreshore_model::commit::Effect;
use foreshore_model::feed::{Elided, FeedEvent};
use foreshore_model::{
    Claims, Delete, DeleteRange, Grant, Item, Op, Priority, Put, Scope, Timestamp, Value, Write,
};
use foreshore_state::keys::{self, Scoped};
use foreshore_state::{Reader, Snapshot, Table, View};

use crate::consensus::SimulatedCore;
use crate::oracle::{Oracle, items_in};
use crate::rows::rows_in;
use crate::scheduler::Host;
use crate::world::{START, World};

pub const NOTES: &str = "notes";
const IDS: [&str; 3] = ["note-0", "note-1", "note-2"];
const BOBS: &[u8] = br#""owner":"bob""#;

/// The part of the issuer's grant that gives each user's notes.
pub fn template() -> Grant {
    Grant::default()
        .read_where(Scope::new(NOTES, ""), "owner = {sub}")
        .write_where(Scope::new(NOTES, ""), "owner = {sub} or sender = {sub}")
}

fn has_bobs(bytes: &[u8]) -> bool {
    bytes.windows(BOBS.len()).any(|text| text == BOBS)
}

/// A put that keeps a note or hands it over, or a delete.
pub fn some_op(world: &World, author: &str, timestamp: Option<Timestamp>) -> Op {
    let (id, owner) = (world.rng.pick(&IDS), world.rng.pick(&["ann", "bob"]));
    if world.rng.chance(0.2) {
        return Delete { timestamp, ..Delete::new(NOTES, id) }.into();
    }
    // A note that names both can go back and forth.
    let sender = if owner == "ann" { "bob" } else { "ann" };
    let sender = if world.rng.chance(0.2) { author } else { sender };
    let value =
        format!(r#"{{"owner":"{owner}","sender":"{sender}","n":"{}"}}"#, world.rng.number());
    Put { timestamp, ..Put::new(NOTES, id, value) }.into()
}

/// Bob, and an administrator who deletes whole records.
pub async fn write_at_the_core(world: Rc<World>) {
    let claims = Claims::from_iter([("sub".to_owned(), "bob".into())]);
    let bobs = template().for_claims(&claims).unwrap();
    while !world.is_winding_down.get() {
        let ahead = START + world.elapsed() + world.rng.millis(0..5_000);
        let timestamp = world.rng.chance(0.5).then_some(ahead);
        let (author, grant, op) = if world.rng.chance(0.15) {
            let delete = DeleteRange::record(NOTES, world.rng.pick(&IDS));
            ("admin", Grant::everything(), Op::from(DeleteRange { timestamp, ..delete }))
        } else {
            ("idp:bob", bobs.clone(), some_op(&world, "bob", timestamp))
        };
        let write = Write::from(op);
        let send = async move |seat: SimulatedCore| {
            let written = seat.sequence(move |sequencer| {
                sequencer.transact(author, Priority::Foreground, |txn| {
                    txn.apply(&grant, &write).map(drop)
                })
            });
            written.await
        };
        world.note("note written at the core", world.ask_core(Host::Outside, send).await.is_ok());
        world.pause(100..700).await;
    }
}

/// The notes that a reader has, less Bob's.
pub fn anns_in(reader: &Reader<impl Snapshot>) -> Vec<Item> {
    let mut items = items_in(reader, &Scope::new(NOTES, ""));
    items.retain(|item| !has_bobs(&item.value));
    items
}

pub fn check_may_send(event: &FeedEvent) {
    if let FeedEvent::Batch(sent)
    | FeedEvent::Elided(Elided { batch: sent, .. })
    | FeedEvent::Chunk { rows: sent, .. } = event
    {
        assert!(!has_bobs(sent), "G9: Ann's edge was sent a note of Bob's");
    }
}

/// The latest timestamp on a note, or on a range delete over it.
fn latest(reader: &Reader<impl Snapshot>, id: &str) -> Option<Timestamp> {
    let ns = reader.catalog.namespace(NOTES).unwrap();
    let key = keys::item(ns, id, b"");
    let own = reader.cell(&key).unwrap().map(|cell| cell.timestamp);
    own.max(reader.tombstone_over(ns, &key).unwrap())
}

/// The timestamp that a note had reached at the core, when the edge's log last evicted it. After a
/// restore that may be of a lost history, which the edge forgets.
fn evicted_at(oracle: &Oracle, view: &View<impl Snapshot>, id: &str) -> Option<Timestamp> {
    let ns = view.catalog().find_namespace(NOTES).filter(|_| oracle.history.restores == 0)?;
    let item = keys::item(ns, id, b"");
    let evicts = |it: &Effect| matches!(it, Effect::Item { key, row: None, .. } if *key == item);
    let commits = view.log_after(view.log_floor(), usize::MAX).unwrap().commits;
    let last = commits.iter().rfind(|commit| commit.effects.iter().any(evicts))?;
    latest(&oracle.history.at(last.position).reader(), id)
}

/// Ann's edge has queued a write with this stamp, some time after it showed `view`.
pub fn check_stamp(world: &World, view: &View<impl Snapshot>, id: &str, stamp: Timestamp) {
    let evicted = evicted_at(&world.oracle.lock(), view, id);
    assert!(
        Some(stamp) > evicted,
        "G5: Ann's write of {id} loses to an eviction that she had seen"
    );
    if evicted > Some(START + world.elapsed()) {
        world.note("write stamped past an eviction", id);
    }
}

/// Ann's edge has just her notes, and shows her queued writes unless it has seen them lose.
pub fn check_view(world: &World, view: &View<impl Snapshot>) {
    for (key, row) in rows_in(&view.snapshot, Table::Item.range()) {
        let id = Scoped::parse(&key).unwrap().id;
        assert!(!has_bobs(&row), "G9: Ann's edge has {id}, which is Bob's");
    }
    let ns = view.catalog().find_namespace(NOTES);
    let Some(ns) = ns.filter(|_| view.reaches(NOTES, IDS[0])) else { return };
    let oracle = world.oracle.lock();
    oracle.check_filtered("of Ann's", view);
    let core = oracle.history.at(view.position());
    let waiting = rows_after(&view.snapshot, Table::Outbox, 0).map(|row| row.unwrap().1.write);
    let queued = Vec::from_iter(waiting.flat_map(|write| write.ops.into_iter().zip(write.stamps)));
    for id in IDS {
        let writes = queued.iter().filter(|(op, _)| op.ns() == NOTES && op.id() == id);
        let Some((op, stamp)) = writes.max_by_key(|(_, stamp)| *stamp) else { continue };
        let value = |item: Option<Item>| item.map(|item| item.value);
        let shown = value(view.reader(view.replica.time).get(ns, id, b"").unwrap());
        let stored = core.item(NOTES, id).filter(|item| !has_bobs(&item.value));
        if Some(*stamp) > latest(&core.reader(), id) {
            assert_eq!(shown, value_of(op), "G5: Ann's edge does not show her write of {id}");
        } else if stored.as_ref().is_some_and(|item| item.timestamp > *stamp) {
            assert_eq!(shown, value(stored), "G3: Ann's edge shows an older write of {id}");
        } else if stored.is_none() && evicted_at(&oracle, view, id) >= Some(*stamp) {
            assert_eq!(shown, None, "G4: Ann's edge shows a write of {id} that it has seen lose");
            world.note("queued write beaten by an eviction", id);
        }
    }
}

fn value_of(op: &Op) -> Option<Bytes> {
    match op {
        Op::Put(Put { value: Value::Inline(value), .. }) => Some(value.clone()),
        _ => None,
    }
}
