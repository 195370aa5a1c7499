//! The index of the edge's own rows, and what each table of them takes in the log.

use std::collections::BTreeMap;

use foreshore_state::keys::number_in;
use foreshore_state::{Edit, Table};
use foreshore_storage::log::Address;

use crate::overlay::{Key, Location, RowIndex, within};

/// About what a row's record takes beyond its key and the row.
const RECORD_BYTES: usize = 16;

#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    pub rows: u64,
    pub bytes: u64,
    /// The XOR of the keys' CRC-32s.
    pub digest: u64,
}

#[derive(Default)]
pub(crate) struct OwnRows {
    /// A removed row has no entry.
    pub index: RowIndex,
    tables: BTreeMap<u8, Usage>,
}

impl OwnRows {
    /// Notes an edit whose record ends at `end`.
    pub fn apply(&mut self, edit: &Edit, end: Address) {
        match edit {
            Edit::Put(key, row) => self.set(key, Some(Location::new(end - row.len() as u64, row))),
            Edit::Delete(key) => self.set(key, None),
            Edit::Clear(range) => {
                let keys = Vec::from_iter(within(&self.index, range).map(|(key, _)| key.clone()));
                keys.iter().for_each(|key| self.set(key, None));
            }
        }
    }

    fn set(&mut self, key: &[u8], location: Option<Location>) {
        let usage = self.tables.entry(key.first().copied().unwrap_or(0)).or_default();
        let bytes = |row: Location| (key.len() + row.bytes() + RECORD_BYTES) as u64;
        let replaced = self.index.get(key).copied().flatten();
        if replaced.is_some() != location.is_some() {
            usage.digest ^= u64::from(crc32fast::hash(key));
        }
        if let Some(replaced) = replaced {
            (usage.rows, usage.bytes) = (usage.rows - 1, usage.bytes - bytes(replaced));
        }
        let Some(row) = location else { return self.index.forget(key) };
        (usage.rows, usage.bytes) = (usage.rows + 1, usage.bytes + bytes(row));
        self.index.insert(Key::new(key), location);
    }

    pub fn usage(&self, table: Table) -> Usage {
        self.tables.get(&(table as u8)).copied().unwrap_or_default()
    }

    /// What all the rows take in the log.
    pub fn bytes(&self) -> u64 {
        self.tables.values().map(|usage| usage.bytes).sum()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Key, Location)> {
        self.index.iter().filter_map(|(key, location)| Some((key, (*location)?)))
    }

    /// The numbers of the entries in a table, in order.
    pub fn entries(&self, table: Table) -> impl DoubleEndedIterator<Item = u64> {
        within(&self.index, &table.range()).filter_map(|(key, _)| number_in(key).ok())
    }
}
