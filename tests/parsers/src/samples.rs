//! Valid data, from which several parsers' seeds are made.

use std::collections::BTreeMap;

use bytes::Bytes;
use foreshore_model::catalog::Member;
use foreshore_model::codec::Encode;
use foreshore_model::commit::{Batch, Commit, Effect};
use foreshore_model::merge::{Cell, Content};
use foreshore_model::{
    DeleteRange, Epoch, Format, Grant, LargeValue, Mode, Namespace, Position, Priority, Result,
    Role, Timestamp, UploadId, Value, Version,
};
use foreshore_state::{Direction, Entry, Fragment, KeyRange, Replica, Row, Snapshot, View, keys};

pub const NOW: Timestamp = Timestamp::from_micros(1_767_225_600_000_000);

pub fn position(seq: u64) -> Position {
    Position { epoch: Epoch(0xf05e), seq }
}

pub fn stock() -> Namespace {
    Namespace::new("stock", Mode::Timestamp, Format::Json, 1)
}

pub fn member() -> Member {
    Member::new("till".into(), Role::Edge, Grant::everything(), "0a1b".into())
}

pub fn large_value() -> LargeValue {
    LargeValue { upload: UploadId(7), len: 3 << 20, digest: vec![9; 32].into() }
}

pub fn cell(json: &'static str) -> Cell {
    let content = Some(Content { value: Value::Inline(json.into()), vector: None });
    Cell { expires_at: Timestamp::MAX, content, ..Cell::deleted(NOW, Version(position(1))) }
}

/// Deletes the keys from `b` up to `d`.
pub fn range_delete(id: &str) -> Fragment {
    Fragment::of(&stock(), &DeleteRange::record("stock", id).from("b").to("d"), NOW)
}

/// Between them, every kind of effect, and a change of epoch.
pub fn batches() -> Vec<Batch> {
    let row = |key, row| Effect::Row { key, row: Some(row) };
    let put = |id, previous| Effect::Item {
        key: keys::item(&stock(), id, b"k"),
        row: Some(cell(r#"{"pence":240}"#).to_bytes()),
        previous,
    };
    let deleted = range_delete("shop/1");
    let (key, end) = (deleted.items.start.clone(), deleted.items.end.clone());
    let batch = |commits: Vec<(Position, Vec<Effect>)>| {
        let mut batch = Batch::starting(position(127), NOW);
        for (position, effects) in commits {
            let (author, priority) = ("till".into(), Priority::Background);
            batch.push(Commit { position, time: NOW, author, priority, effects });
        }
        batch
    };
    let elected = Position { epoch: Epoch(2), seq: 129 };
    vec![
        batch(vec![(position(128), vec![put("shop/1", None), put("depot", None)])]),
        batch(vec![
            (position(128), vec![put("shop/\0", Some(cell("1").to_bytes()))]),
            (elected, vec![row(Entry::Epoch(129).key(), Entry::encode(&elected))]),
        ]),
        batch(vec![(
            position(128),
            vec![
                Effect::RangeDeleted { key, end, timestamp: NOW },
                row(deleted.key(), deleted.row()),
                Effect::Row { key: Entry::Plugin("sum").key(), row: None },
            ],
        )]),
        batch(vec![(
            position(128),
            vec![
                row(Entry::Namespace("stock").key(), Entry::encode(&stock())),
                row(Entry::Member("till").key(), Entry::encode(&member())),
            ],
        )]),
    ]
}

/// The state crate's own store in memory needs proptest, which would then be built into releases.
pub struct Rows(BTreeMap<Bytes, Bytes>);

impl Snapshot for Rows {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        Ok(self.0.get(key).cloned())
    }

    fn scan(&self, range: KeyRange, direction: Direction) -> impl Iterator<Item = Result<Row>> {
        let within = self.0.iter().filter(|(key, _)| range.contains(*key));
        let mut rows = Vec::from_iter(within.map(|(key, row)| Ok((key.clone(), row.clone()))));
        if direction == Direction::Backward {
            rows.reverse();
        }
        rows.into_iter()
    }
}

/// A node that has the namespace [`stock`], and these rows.
pub fn view(rows: impl IntoIterator<Item = Row>) -> View<Rows> {
    let catalog = (Entry::Namespace("stock").key(), Entry::encode(&stock()));
    let rows = Rows(rows.into_iter().chain([catalog]).collect());
    let replica = Replica::load(&rows).unwrap();
    View::without_log(rows, replica)
}
