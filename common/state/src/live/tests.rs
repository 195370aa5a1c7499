//! Live queries against running the query again, and how seldom they have to.

use foreshore_model::codec::{Decode, Encode};
use foreshore_model::commit::Effect;
use foreshore_model::merge::{Cell, Content};
use foreshore_model::{
    ErrorKind, Format, LiveResult, LiveUpdate, Mode, Position, Scope, Value, Version,
};
use proptest::prelude::*;

use super::*;
use crate::conformance::{MemorySnapshot, seeded};
use crate::{Entry, Fragment};

const IDS: u8 = 40;

/// An edge's rows and pending writes in the timestamp namespace `n`, and what has changed in them
/// since they were last read.
struct Edge {
    ns: Namespace,
    rows: MemorySnapshot,
    catalog: Catalog,
    pending: Pending,
    now: i64,
    entries: u64,
    committed: Vec<Stale>,
    read_pending: Pending,
}

fn at(micros: i64) -> Timestamp {
    Timestamp::from_micros(micros)
}

fn cell(value: String, stamp: i64, expires_at: Timestamp) -> Cell {
    let content = Some(Content { value: Value::Inline(value.into()), vector: None });
    Cell { content, expires_at, ..Cell::deleted(at(stamp), Version(Position::ORIGIN)) }
}

fn all() -> Query {
    Query::scope(Scope::new("n", ""))
}

impl Edge {
    fn new() -> Self {
        let (ns, mut catalog) =
            (Namespace::new("n", Mode::Timestamp, Format::Json, 1), Catalog::default());
        catalog.observe(&Entry::Namespace("n").key(), Some(&Entry::encode(&ns))).unwrap();
        let (rows, pending, committed, read_pending) = Default::default();
        Self { ns, rows, catalog, pending, now: 0, entries: 0, committed, read_pending }
    }

    fn reader(&self) -> Reader<'_, MemorySnapshot> {
        Reader {
            snapshot: &self.rows,
            catalog: &self.catalog,
            pending: Some(&self.pending).filter(|pending| !pending.is_empty()),
            position: Position::ORIGIN,
            now: at(self.now),
            is_confined: false,
            lookup_deadline: None,
        }
    }

    fn commit(&mut self, effect: Effect) {
        if let Some((key, row)) = effect.write() {
            if Catalog::concerns(key) {
                self.catalog.observe(key, row.as_ref()).unwrap();
            }
            self.rows.remove(key);
            self.rows.extend(row.clone().map(|row| (key.clone(), row)));
        }
        self.committed.extend(Stale::of(&effect));
    }

    fn put(&mut self, id: &str, value: String) {
        let (key, cell) = (keys::item(&self.ns, id, b""), cell(value, self.now, Timestamp::MAX));
        self.commit(Effect::Item { key, row: Some(cell.to_bytes()), previous: None });
    }

    fn queue(&mut self, effect: Effect) {
        self.entries += 1;
        self.pending.insert(self.entries, [effect].into()).unwrap();
    }

    /// Makes one change of any kind. `a` and `b` vary its value, its stamp and its expiry.
    fn change(&mut self, (kind, id, a, b): (u8, u8, u8, u8)) {
        self.now += 1;
        let (id, stamp) = (format!("{id:02}"), self.now - 3 * i64::from(b % 4));
        let key = keys::item(&self.ns, &id, &[b'a' + a % 2]);
        let value = format!(r#"{{"shop":{},"price":{},"note":{b}}}"#, a / 2 % 3, b % 16);
        let expires_at = if a < 128 { at(self.now + i64::from(b)) } else { Timestamp::MAX };
        let version = Version(Position { seq: self.now as u64, ..Position::ORIGIN });
        let put = Cell { version, ..cell(value, stamp, expires_at) };
        let deleted = Cell::deleted(at(stamp), Version(Position::ORIGIN));
        let write = |cell: &Cell| Effect::Item {
            key: key.clone(),
            row: Some(cell.to_bytes()),
            previous: None,
        };
        let (items, timestamp) = (keys::items(&self.ns, &id, b"", None), at(self.now));
        let (start, end) = (items.start.clone(), items.end.clone());
        let range_delete = Effect::RangeDeleted { key: start, end, timestamp };
        let fragment = Fragment { items, timestamp };
        match kind {
            0..=2 => self.commit(write(&put)),
            3 => self.commit(write(&deleted)),
            4 => {
                self.commit(Effect::Row { key: fragment.key(), row: Some(fragment.row()) });
                self.commit(range_delete);
            }
            5 => self.free(&fragment),
            6 | 7 => self.queue(write(&put)),
            8 => self.queue(write(&deleted)),
            9 => self.queue(range_delete),
            10 => {
                self.queue(Effect::Row { key: key.clone(), row: None });
                let patched = Cell { timestamp, ..put };
                self.pending.set_patched(&key, ((self.entries, 0), patched)).unwrap();
            }
            11 => self.pending.clear_patched(&key),
            12 | 13 => {
                let entry = |span: std::ops::RangeInclusive<u64>| match b {
                    0..240 => *span.start(),
                    _ => *span.end(),
                };
                if let Some(entry) = self.pending.span().map(entry) {
                    self.pending.remove(entry).unwrap();
                }
            }
            _ => self.now += i64::from(b),
        }
    }

    /// As the sweeper does: the rows under a record's tombstone, and then the tombstone.
    fn free(&mut self, record: &Fragment) {
        let Some(row) = self.rows.remove(&record.key()) else { return };
        let stamp = Fragment::from_row((record.key(), row)).unwrap().timestamp;
        self.rows.retain(|key, row| {
            !record.items.contains(key) || Cell::from_bytes(row.clone()).unwrap().timestamp > stamp
        });
        self.commit(Effect::Row { key: record.key(), row: None });
    }

    fn tell(&mut self, live: &mut LiveQuery) {
        let earlier = mem::replace(&mut self.read_pending, self.pending.clone());
        let committed = mem::take(&mut self.committed);
        match self.pending.changes_since(&earlier) {
            Some(changes) => {
                committed.iter().chain(&changes).for_each(|it| live.invalidate(it, &self.pending));
            }
            None => live.invalidate_all(),
        }
    }

    /// Brings `live` up to date in the shortest steps, and returns its changes.
    fn refresh(&mut self, live: &mut LiveQuery) -> Result<Vec<LiveChange>> {
        self.tell(live);
        let mut is_current = live.step_at_once(&self.reader())?;
        while !is_current {
            is_current = live.step(&self.reader(), &mut || true)?;
        }
        Ok(live.take_changes())
    }
}

fn query() -> impl Strategy<Value = Query> {
    let among = |texts: &[&'static str]| prop::option::of(prop::sample::select(texts.to_vec()));
    let parts = (
        among(&["shop = 1", "price > 3", "shop != 0 and price < 12"]),
        among(&["price", "shop desc, price"]),
        among(&["note"]),
        prop::option::weighted(0.8, 0..6u64),
        any::<bool>(),
        0..7u8,
    );
    parts.prop_map(|(filter, order, select, limit, reverse, narrowing)| {
        let query = match narrowing {
            0 => Query::scope(Scope::new("n", "1")),
            1 => Query::record("n", "07"),
            2 => all().ids("05".."35").from("b"),
            3 => all().keys_only(),
            _ => all(),
        };
        Query {
            filter: filter.map(|it| it.parse().unwrap()),
            order_by: order.map(|it| it.parse().unwrap()),
            select: select.map(|it| it.parse().unwrap()),
            limit,
            reverse,
            ..query
        }
    })
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn the_changes_lead_to_what_the_query_gives_when_it_is_run_again(
        query in query(),
        first in prop::collection::vec((0..1u8, 0..IDS, any::<u8>(), any::<u8>()), 0..120),
        steps in prop::collection::vec(
            prop::collection::vec((0..15u8, 0..IDS, any::<u8>(), any::<u8>()), 0..8),
            1..30,
        ),
    ) {
        let (mut edge, mut result) = (Edge::new(), LiveResult::default());
        let mut live = LiveQuery::new(&edge.reader(), query.clone()).unwrap();
        for step in [first].into_iter().chain(steps) {
            step.into_iter().for_each(|change| edge.change(change));
            let (changes, before) = (edge.refresh(&mut live).unwrap(), result.items.clone());
            result.apply(LiveUpdate { position: Position::ORIGIN, changes }).unwrap();
            let expected = edge.reader().page(&query, || false).unwrap().items;
            prop_assert_eq!(&*result.items, &expected);
            prop_assert_eq!(result.changes.is_empty(), before == result.items);
            let expiry = result.items.iter().filter_map(|item| item.expires_at).min();
            let wakes_at = live.next_expiry().unwrap_or(Timestamp::MAX);
            prop_assert!(expiry.is_none_or(|expiry| wakes_at <= expiry));
        }
    }
}

#[test]
fn a_change_names_its_places_and_the_query_runs_again_only_when_its_reserve_is_used_up() {
    let mut edge = Edge::new();
    (100..200).for_each(|n| edge.put(&n.to_string(), n.to_string()));
    let query = all().filter("$ > 0".parse().unwrap()).order_by("$".parse().unwrap()).limit(3);
    let mut live = LiveQuery::new(&edge.reader(), query).unwrap();
    assert_eq!(edge.refresh(&mut live).unwrap().len(), 3);
    // None if the query has to run again.
    let mut put = |id: &str, value: &str| {
        edge.put(id, value.into());
        edge.tell(&mut live);
        live.step_at_once(&edge.reader()).unwrap().then(|| {
            let describe = |change: &LiveChange| match change {
                LiveChange::Insert { index, item } => format!("{} in at {index}", item.id),
                LiveChange::Update { index, item } => format!("{} stays at {index}", item.id),
                LiveChange::Move { from, index, item } => format!("{} {from} to {index}", item.id),
                LiveChange::Remove { index, id, .. } => format!("{id} out at {index}"),
            };
            Vec::from_iter(live.take_changes().iter().map(describe)).join(", ")
        })
    };
    assert_eq!(put("150", "151").unwrap(), "");
    assert_eq!(put("101", "101.5").unwrap(), "101 stays at 1");
    assert_eq!(put("102", "1").unwrap(), "102 2 to 0");
    assert_eq!(put("new", "2").unwrap(), "101 out at 2, new in at 1");
    assert_eq!(put("new", "0").unwrap(), "new out at 1, 101 in at 2");
    // The new item pushed one out of the reserve of sixteen.
    let served = (100..200).take_while(|n| put(&n.to_string(), "0").is_some()).count();
    assert_eq!(served, 15);
}

#[test]
fn a_result_over_a_limit_or_in_a_dropped_namespace_is_an_error() {
    let mut edge = Edge::new();
    (0..limits::LIVE_ITEMS.max).for_each(|n| edge.put(&format!("{n:05}"), "1".into()));
    let mut live = LiveQuery::new(&edge.reader(), all()).unwrap();
    assert_eq!(edge.refresh(&mut live).unwrap().len(), limits::LIVE_ITEMS.max);
    edge.put("more", "1".into());
    assert!(edge.refresh(&mut live).unwrap_err().message().ends_with("give it a limit"));
    assert!(LiveQuery::new(&edge.reader(), all().limit(10_001)).is_err());

    let mut edge = Edge::new();
    (0..9).for_each(|n| edge.put(&n.to_string(), format!("\"{}\"", "x".repeat(1_000_000))));
    let [mut fits, mut over] =
        [8, 9].map(|it| LiveQuery::new(&edge.reader(), all().limit(it)).unwrap());
    assert_eq!(edge.refresh(&mut fits).unwrap().len(), 8);
    assert!(edge.refresh(&mut over).unwrap_err().message().contains("lower its limit"));

    let again = Namespace::new("n", Mode::Timestamp, Format::Json, 2);
    edge.commit(Effect::Row { key: Entry::Namespace("n").key(), row: Some(Entry::encode(&again)) });
    assert_eq!(edge.refresh(&mut fits).unwrap_err().kind(), ErrorKind::NotFound);
}
