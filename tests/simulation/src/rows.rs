//! A store in memory that is copied in constant time.

use bytes::Bytes;
use foreshore_model::Result;
use foreshore_state::{Direction, Edit, KeyRange, Row, Snapshot};
use imbl::OrdMap;

#[derive(Clone, Default)]
pub struct Rows(OrdMap<Bytes, Bytes>);

impl Rows {
    pub fn edit(&mut self, edit: Edit) {
        match edit {
            Edit::Put(key, row) => drop(self.0.insert(key, row)),
            Edit::Delete(key) => drop(self.0.remove(&key)),
            Edit::Clear(range) => {
                for (key, _) in rows_in(&self.clone(), range) {
                    self.0.remove(&key);
                }
            }
        }
    }
}

impl Snapshot for Rows {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        Ok(self.0.get(key).cloned())
    }

    fn scan(&self, range: KeyRange, direction: Direction) -> impl Iterator<Item = Result<Row>> {
        let rows = (!range.is_empty()).then(|| self.0.range(range)).into_iter().flatten();
        direction.walk(rows).map(|(key, row)| Ok((key.clone(), row.clone())))
    }
}

pub fn rows_in(snapshot: &impl Snapshot, range: KeyRange) -> Vec<Row> {
    snapshot.scan(range, Direction::Forward).map(Result::unwrap).collect()
}
