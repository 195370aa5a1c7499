//! Where deleted rows still take up space.
//!
//! RocksDB frees a row only when a compaction brings its tombstone to it, and it compacts only as
//! more is written. So apply keeps an estimate of the dead bytes by key, and ranges that are dense
//! with them are compacted on purpose. The estimate is a hint: a wrong one costs space or work.
//!
//! For a large row that drops only its reference, and [its file](super::blob_files) goes later.

use std::collections::BTreeMap;
use std::mem::take;

use bytes::Bytes;
use foreshore_model::Result;
use foreshore_model::codec::{Decode, Encode};
use foreshore_model::commit::{Batch, Effect};
use foreshore_model::merge::Cell;
use foreshore_state::keys::successor;
use foreshore_state::{Edit, KeyRange, Snapshot, Table, meta_key};

use super::compaction::LEAST_GARBAGE_BYTES;
use super::layers::ROWS;
use super::store::RocksStore;
use super::tuning::BLOB_BYTES;

const META: &str = "garbage";
/// What a tombstone counts as. It is smaller on disk, but every scan has to step over it.
const TOMBSTONE_BYTES: u64 = 256;
/// One key stands for about this many dead bytes before it.
const SAMPLE_BYTES: u64 = 64 << 10;
const MOST_SAMPLES: usize = 4096;
/// The estimate is stored again after this much, so a crash forgets no more.
const SAVE_BYTES: u64 = 4 << 20;
/// A row that is replaced is left to the compactions that the new rows bring. Large rows add little to
/// the tables, and so bring too few. One of those counts as this fraction of its size.
const REPLACED_BLOB_PARTS: usize = 16;
/// One compaction covers this many files at most, since a shutdown has to wait for it.
const MOST_FILES: usize = 16;

/// The rows that some batches remove or replace.
#[derive(Default)]
pub struct Removals {
    sized: Vec<(Bytes, u64)>,
    /// Keys whose old rows the batches do not carry, with the lengths of the new ones.
    unknown: Vec<(Bytes, usize)>,
}

/// What it counts as when a row of length `old` gives way to one of length `new`, or of none.
fn dead_bytes(old: usize, new: usize) -> u64 {
    let replaced = if old >= BLOB_BYTES { old.min(new) / REPLACED_BLOB_PARTS } else { 0 };
    (old.saturating_sub(new) + replaced) as u64
}

impl Removals {
    pub fn note(&mut self, batch: &Batch) -> Result<()> {
        for effect in batch.effects() {
            let Some((key, row)) = effect.write() else { continue };
            let new = row.as_ref().map_or(0, Bytes::len);
            if row.is_none() {
                self.sized.push((key.clone(), TOMBSTONE_BYTES));
            }
            let may_be_large = [Table::Chunk, Table::Delayed, Table::Sink];
            match effect {
                Effect::Item { previous: None, .. } => {}
                Effect::Item { previous: Some(old), .. }
                    if Cell::from_bytes(old.clone())?.content.is_some() =>
                {
                    let dead = dead_bytes(old.len(), new);
                    self.sized.extend((dead > 0).then(|| (key.clone(), dead)));
                }
                _ if Table::Item.holds(key)
                    || row.is_none() && may_be_large.iter().any(|table| table.holds(key)) =>
                {
                    self.unknown.push((key.clone(), new));
                }
                _ => {}
            }
        }
        Ok(())
    }

    pub fn needs_reads(&self) -> bool {
        !self.unknown.is_empty()
    }

    /// Looks up the old rows in the state `before` the batches.
    pub fn read_sizes(&mut self, before: &impl Snapshot) {
        for (key, new) in take(&mut self.unknown) {
            // A row that cannot be read is no reason not to delete it.
            let old = before.get(&key).ok().flatten().map_or(0, |row| row.len());
            self.sized.push((key, dead_bytes(old, new)));
        }
    }
}

#[derive(Clone, Default)]
pub struct Garbage {
    samples: BTreeMap<Bytes, u64>,
    /// By table, the dead bytes that no sample stands for yet.
    unsampled: BTreeMap<u8, u64>,
    unsaved: u64,
}

impl Garbage {
    pub fn load(snapshot: &impl Snapshot) -> Result<Self> {
        let row = snapshot.get(&meta_key(META))?;
        let samples = row.map(Vec::<(Bytes, u64)>::from_bytes).transpose()?;
        Ok(Self { samples: samples.into_iter().flatten().collect(), ..Self::default() })
    }

    /// The edit that stores the estimate, if it has changed enough.
    pub fn save_if_due(&mut self) -> Option<Edit> {
        (self.unsaved >= SAVE_BYTES).then(|| {
            self.unsaved = 0;
            Edit::Put(meta_key(META), Vec::from_iter(self.samples.clone()).to_bytes())
        })
    }

    pub fn bytes(&self) -> u64 {
        self.samples.values().sum()
    }

    pub fn add(&mut self, removals: Removals) {
        for (key, bytes) in removals.sized {
            let unsampled = self.unsampled.entry(key[0]).or_default();
            *unsampled += bytes;
            if *unsampled >= SAMPLE_BYTES {
                self.unsaved += *unsampled;
                // A copy, since the key is a slice of a whole batch.
                *self.samples.entry(Bytes::copy_from_slice(&key)).or_default() += take(unsampled);
            }
        }
        if self.samples.len() > MOST_SAMPLES {
            let (unit, mut sum) = (self.bytes() / (MOST_SAMPLES / 2) as u64, 0);
            self.samples.retain(|_, bytes| {
                sum += *bytes;
                *bytes = if sum >= unit { take(&mut sum) } else { 0 };
                *bytes > 0
            });
        }
    }

    /// Takes `range` out of the estimate, as it is about to be compacted.
    pub fn remove(&mut self, range: &KeyRange) -> Removals {
        self.unsaved = SAVE_BYTES;
        let sized = self.samples.extract_if(range.clone(), |_, _| true).collect();
        Removals { sized, unknown: Vec::new() }
    }

    /// The ranges, each of whole files, with at least a dead byte for every `parts` bytes of tables.
    pub fn dense_ranges(&self, store: &RocksStore, parts: u64) -> Result<Vec<KeyRange>> {
        if self.bytes() < LEAST_GARBAGE_BYTES {
            return Ok(Vec::new());
        }
        let is_dense = |samples: &[(&Bytes, &u64)]| {
            let dead: u64 = samples.iter().map(|(_, bytes)| **bytes).sum();
            let span = samples[0].0.clone()..successor(samples[samples.len() - 1].0);
            dead >= LEAST_GARBAGE_BYTES && dead * parts >= store.database().table_bytes(ROWS, &span)
        };
        let (mut ranges, mut files) = (Vec::<KeyRange>::new(), 0);
        for file in store.database().bottom_ranges(ROWS)? {
            let samples = Vec::from_iter(self.samples.range(file.clone()));
            if !samples.chunk_by(|a, b| a.0[0] == b.0[0]).any(is_dense) {
                continue;
            }
            match ranges.last_mut().filter(|last| last.end == file.start && files < MOST_FILES) {
                Some(last) => (last.end, files) = (file.end, files + 1),
                None => {
                    ranges.push(file);
                    files = 1;
                }
            }
        }
        Ok(ranges)
    }
}

#[cfg(test)]
mod tests {
    use foreshore_model::commit::Commit;
    use foreshore_model::{Position, Priority, Timestamp};
    use foreshore_state::Store;
    use rand::rngs::StdRng;
    use rand::{RngCore, SeedableRng};
    use tempfile::TempDir;

    use super::*;
    use crate::group::rocks::Memory;

    /// Too small for a blob file.
    const ROW_BYTES: usize = 8_000;

    fn delete(store: &RocksStore, garbage: &mut Garbage, numbers: impl Iterator<Item = u64>) {
        let keys = Vec::from_iter(numbers.map(|number| Table::Chunk.numbered(number)));
        let mut batch = Batch::starting(Position::ORIGIN, Timestamp::MIN);
        batch.push(Commit {
            position: Position::ORIGIN,
            time: Timestamp::MIN,
            author: "test".into(),
            priority: Priority::Foreground,
            effects: keys.iter().map(|key| Effect::Row { key: key.clone(), row: None }).collect(),
        });
        let mut removals = Removals::default();
        removals.note(&batch).unwrap();
        removals.read_sizes(&store.snapshot().unwrap());
        garbage.add(removals);
        let edits = keys.into_iter().map(Edit::Delete).chain(garbage.save_if_due());
        store.write(&Vec::from_iter(edits)).unwrap();
    }

    #[test]
    fn only_files_that_are_dense_with_dead_rows_are_compacted_and_a_restart_knows_which() {
        let dir = TempDir::new().unwrap();
        let store = RocksStore::open(dir.path(), &Memory::within(512 << 20)).unwrap();
        let (mut random, mut garbage) = (StdRng::seed_from_u64(1), Garbage::default());
        // Two rounds, so that the files overlap and the compaction has to rewrite them.
        for number in (0..8000).step_by(2).chain((1..8000).step_by(2)) {
            let mut row = vec![0; ROW_BYTES];
            random.fill_bytes(&mut row);
            store.write(&[Edit::Put(Table::Chunk.numbered(number), row.into())]).unwrap();
        }
        store.flush().unwrap();
        store.database().compact(ROWS, &Table::Chunk.range()).unwrap();

        delete(&store, &mut garbage, (0..8000).step_by(10));
        assert_eq!(garbage.dense_ranges(&store, 4).unwrap(), []);
        delete(&store, &mut garbage, 0..2000);
        let restarted = Garbage::load(&store.snapshot().unwrap()).unwrap();
        let [range] = &restarted.dense_ranges(&store, 4).unwrap()[..] else { panic!("not one") };
        assert!(range.contains(&Table::Chunk.numbered(1000)));
        assert!(!range.contains(&Table::Chunk.numbered(6000)));
        store.flush().unwrap();
        store.database().compact(ROWS, range).unwrap();
        assert!(store.database().footprint(ROWS).unwrap().tables < 6200 * ROW_BYTES as u64);
    }

    #[test]
    fn small_deleted_rows_leave_no_tombstones_for_a_scan_to_step_over() {
        let dir = TempDir::new().unwrap();
        let store = RocksStore::open(dir.path(), &Memory::within(512 << 20)).unwrap();
        let put = |number| Edit::Put(Table::Chunk.numbered(number), "1".into());
        store.write(&Vec::from_iter((0..6000).map(put))).unwrap();
        store.flush().unwrap();
        let mut garbage = Garbage::default();
        delete(&store, &mut garbage, 1..6000);

        for range in garbage.dense_ranges(&store, 4).unwrap() {
            store.flush().unwrap();
            store.database().compact(ROWS, &range).unwrap();
        }
        let files = store.database().raw().live_files().unwrap();
        assert_eq!(files.iter().map(|file| file.num_entries).sum::<u64>(), 1);
    }

    #[test]
    fn the_estimate_keeps_its_size_and_its_spread() {
        let mut garbage = Garbage::default();
        for number in 0..100_000 {
            let sized = vec![(Table::Item.numbered(number), SAMPLE_BYTES)];
            garbage.add(Removals { sized, unknown: Vec::new() });
        }
        assert!(garbage.samples.len() <= MOST_SAMPLES);
        for start in (0..100_000).step_by(1000) {
            let range = Table::Item.numbered(start)..Table::Item.numbered(start + 1000);
            let rows = garbage.samples.range(range).map(|it| it.1).sum::<u64>() / SAMPLE_BYTES;
            assert!((700..1300).contains(&rows), "{rows} from {start}");
        }
    }
}
