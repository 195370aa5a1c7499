//! A sample of the rows that are in blob files, which says how much of them lies in a range of keys.
//!
//! RocksDB measures a range only in its tables, where a row of any size is a reference of a few
//! bytes. So the store keeps some keys of large rows, each with a *weight*: the bytes that it stands
//! for. A row is drawn with odds in proportion to its size, and its weight is its size over those
//! odds, so the weights in any range add up to the right size on average. While large rows are few,
//! all are drawn. A write takes its key out of the sample, which needs no knowledge of the old row.

use std::collections::BTreeMap;
use std::mem::take;

use bytes::Bytes;
use foreshore_model::Result;
use foreshore_model::codec::{Decode, Encode};
use foreshore_state::{KeyRange, meta_key};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::buffer::Change;
use super::database::DbSnapshot;
use super::layers::{OUTCOMES, ROWS, family_of};
use super::tuning::BLOB_BYTES;

/// Its row is among the outcomes, where no read of the state can meet it.
const META: &str = "blobs";
/// The sample is thinned to about this much memory whenever it takes twice as much.
const MEMORY_BYTES: u64 = 128 << 10;
const ENTRY_OVERHEAD: u64 = 64;

#[derive(Clone)]
pub struct BlobSample {
    /// Each row's size, and its weight.
    rows: BTreeMap<Bytes, (u64, u64)>,
    weight: u64,
    memory: u64,
    is_unsaved: bool,
    random: StdRng,
}

fn memory_of(key: &[u8]) -> u64 {
    key.len() as u64 + ENTRY_OVERHEAD
}

impl BlobSample {
    /// The most that it takes, in memory or as a row.
    pub const MOST_BYTES: usize = 2 * MEMORY_BYTES as usize;

    pub fn new(seed: u64) -> Self {
        let random = StdRng::seed_from_u64(seed);
        Self { rows: BTreeMap::new(), weight: 0, memory: 0, is_unsaved: false, random }
    }

    pub fn load(snapshot: &DbSnapshot) -> Result<Self> {
        let saved = snapshot.get(OUTCOMES, &meta_key(META))?;
        let saved = saved.map(Vec::<(Bytes, (u64, u64))>::from_bytes).transpose()?;
        let mut sample = Self::new(snapshot.database().raw().latest_sequence_number());
        saved.into_iter().flatten().for_each(|(key, sizes)| sample.insert(key, sizes));
        sample.is_unsaved = false;
        Ok(sample)
    }

    /// The key and the row that store it in [`OUTCOMES`], if it has changed.
    pub fn save(&mut self) -> Option<(Bytes, Bytes)> {
        take(&mut self.is_unsaved)
            .then(|| (meta_key(META), Vec::from_iter(self.rows.clone()).to_bytes()))
    }

    pub fn note(&mut self, change: &Change) {
        match *change {
            Change::Row(key, row) => {
                self.remove(key);
                if let Some(row) = row.filter(|it| it.len() >= BLOB_BYTES && family_of(key) == ROWS)
                {
                    self.offer(key, (key.len() + row.len()) as u64);
                }
            }
            Change::Clear(range) => {
                let keys = Vec::from_iter(self.rows.range(range.clone()).map(|it| it.0.clone()));
                keys.iter().for_each(|key| self.remove(key));
            }
        }
    }

    /// Roughly the bytes of the large rows in `range`, before compression.
    pub fn bytes_within(&self, range: &KeyRange) -> u64 {
        // A small range may hold one drawn row by chance, and would seem as large as all that this
        // stands for. So the first counts only for itself.
        let mut rows = self.rows.range(range.clone()).map(|(_, sizes)| *sizes);
        rows.next().map_or(0, |(size, _)| size) + rows.map(|(_, weight)| weight).sum::<u64>()
    }

    /// What large rows of `bytes` take on disk, if all of them together take `live`.
    pub fn scale(&self, bytes: u64, live: u64) -> u64 {
        // More than the sample's error would be dead rows that no compaction has met yet.
        let live = live.min(self.weight + self.weight / 8);
        (u128::from(bytes) * u128::from(live) / u128::from(self.weight.max(1))) as u64
    }

    fn offer(&mut self, key: &[u8], size: u64) {
        if let Some(weight) = self.draw(key, size, self.weight) {
            self.insert(Bytes::copy_from_slice(key), (size, weight));
        }
        while self.memory > Self::MOST_BYTES as u64 {
            let total = take(&mut self.weight);
            self.memory = 0;
            for (key, (size, weight)) in take(&mut self.rows) {
                if let Some(weight) = self.draw(&key, weight, total) {
                    self.insert(key, (size, weight));
                }
            }
        }
    }

    /// The new weight of a row that is kept. The odds share out the memory among `total` bytes of rows.
    fn draw(&mut self, key: &[u8], weight: u64, total: u64) -> Option<u64> {
        let drawn = weight.max(total.div_ceil(MEMORY_BYTES) * memory_of(key));
        (self.random.random_range(0..drawn) < weight).then_some(drawn)
    }

    /// The sample lacks the key.
    fn insert(&mut self, key: Bytes, (size, weight): (u64, u64)) {
        self.weight += weight;
        self.memory += memory_of(&key);
        self.is_unsaved = true;
        self.rows.insert(key, (size, weight));
    }

    fn remove(&mut self, key: &[u8]) {
        if let Some((_, weight)) = self.rows.remove(key) {
            self.weight -= weight;
            self.memory -= memory_of(key);
            self.is_unsaved = true;
        }
    }
}

#[cfg(test)]
mod tests {
    use foreshore_state::Table;

    use super::*;

    #[test]
    fn a_bounded_sample_measures_ranges_as_their_rows_come_change_and_go() {
        let (mut sample, row) = (BlobSample::new(1), vec![0; 10 * BLOB_BYTES]);
        let key = |number: u64| Table::Item.numbered(number);
        let assert_near = |sample: &BlobSample, first: u64, row_bytes: usize| {
            let found = sample.bytes_within(&(key(first)..key(first + 20_000)));
            let wanted = 20_000 * row_bytes as u64;
            assert!(found.abs_diff(wanted) <= wanted / 3, "{found} from {first}, not {wanted}");
        };
        let sizes = [2 * BLOB_BYTES, 100, 10 * BLOB_BYTES];
        for number in 0..60_000 {
            sample.note(&Change::Row(&key(number), Some(&row[..sizes[number as usize / 20_000]])));
            assert!(sample.memory <= 2 * MEMORY_BYTES);
        }
        for (first, row_bytes) in [(0, sizes[0]), (20_000, 0), (40_000, sizes[2])] {
            assert_near(&sample, first, row_bytes);
        }
        let alone = |number| sample.bytes_within(&(key(number)..key(number + 1)));
        assert_eq!((0..20_000).map(alone).max(), Some((key(0).len() + sizes[0]) as u64));

        for number in 0..20_000 {
            sample.note(&Change::Row(&key(number), None));
            sample.note(&Change::Row(&key(40_000 + number), Some(&row[..BLOB_BYTES])));
        }
        assert_near(&sample, 0, 0);
        assert_near(&sample, 40_000, BLOB_BYTES);
        sample.note(&Change::Clear(&Table::Item.range()));
        assert_eq!((sample.weight, sample.memory), (0, 0));
    }
}
