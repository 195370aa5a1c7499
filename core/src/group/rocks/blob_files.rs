//! Blob files, which hold the large rows, and collecting their garbage.
//!
//! A flush writes each large row to a blob file, and only a reference to it into a table. So
//! compactions do not rewrite large rows. When one drops a reference, RocksDB counts that row as
//! dead, and it removes a blob file once all of it is. A file that is partly dead has to be
//! *collected*: the tables that refer to it are compacted, and its live rows go to new files.
//!
//! RocksDB collects a share of the files, oldest first. If that is left on, every compaction moves
//! the rows of that share, whether or not any are dead, and a store that only grows is rewritten
//! over and over. So it is on only while much is dead, and only for as many files as the disk has
//! room to write again.

use foreshore_model::Result;
use parking_lot::Mutex;

use super::compaction::{BlobFiles, Footprint, LARGEST_BLOB_FILE, LEAST_GARBAGE_BYTES};
use super::database::Database;
use super::layers::ROWS;

/// A window is meant to hold this much, or as much as the tables, which it may have to rewrite.
const WINDOW_BYTES: u64 = 256 << 20;

/// When blob files are to be collected, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct BlobLimits {
    /// Collecting starts when this much is dead, and goes on until half as much is.
    pub dead: u64,
    /// What it may write before it has freed anything.
    pub room: u64,
}

/// The oldest files, whose rows every compaction moves. It moves on as they are removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Window {
    files: u64,
    of: u64,
}

impl Window {
    /// None if nothing is to be collected.
    fn choose(rows: &Footprint, limits: BlobLimits, is_collecting: bool) -> Option<Self> {
        let BlobFiles { count, bytes, dead } = rows.blobs;
        let tolerated = limits.dead.max(LEAST_GARBAGE_BYTES) / if is_collecting { 2 } else { 1 };
        let wanted = WINDOW_BYTES.max(rows.tables).div_ceil(bytes.checked_div(count)?.max(1));
        // RocksDB does not say how large the oldest files are.
        let fitting =
            if rows.blobs.live() <= limits.room { count } else { limits.room / LARGEST_BLOB_FILE };
        let files = wanted.min(fitting).min(count);
        (dead >= tolerated && files > 0).then_some(Self { files, of: count })
    }
}

#[derive(Default)]
pub struct BlobCollector {
    window: Mutex<Option<Window>>,
}

impl BlobCollector {
    /// The disk to keep free for collecting `blobs`: what it may write before it frees anything.
    pub fn needed_bytes(&self, blobs: &BlobFiles) -> u64 {
        let files = self.window.lock().map_or(0, |window| window.files);
        blobs.live().min(files * LARGEST_BLOB_FILE).max(blobs.reserved_bytes())
    }

    /// Starts, resizes or stops the collecting, and returns whether it is on. RocksDB goes on until it
    /// is told to stop, so one thread calls this again and again.
    pub fn adjust(&self, db: &Database, limits: BlobLimits) -> Result<bool> {
        let is_collecting = self.window.lock().is_some();
        let window = Window::choose(&db.footprint(ROWS)?, limits, is_collecting);
        self.set(db, window).map(|()| window.is_some())
    }

    fn set(&self, db: &Database, window: Option<Window>) -> Result<()> {
        // Options take effect even if RocksDB then fails to write them down.
        if std::mem::replace(&mut *self.window.lock(), window) == window {
            return Ok(());
        }
        // RocksDB rounds the share down to whole files.
        let share = window.map_or(0.0, |it| ((it.files as f64 + 0.5) / it.of as f64).min(1.0));
        // The oldest files may have no garbage, and still have to go before any that have. A window
        // of all the files has no such need, and so can stop by itself.
        let least_dead = if share < 1.0 { "0" } else { "0.01" };
        let (is_on, share) = (window.is_some().to_string(), share.to_string());
        let options = [
            ("enable_blob_garbage_collection", is_on.as_str()),
            ("blob_garbage_collection_age_cutoff", share.as_str()),
            ("blob_garbage_collection_force_threshold", least_dead),
        ];
        let set = db.raw().set_options_cf(db.family(ROWS), &options);
        set.map_err(|error| db.failed("set the options of", &error))
    }
}

#[cfg(test)]
mod tests {
    use std::thread::sleep;
    use std::time::{Duration, Instant};

    use bytes::Bytes;
    use foreshore_state::{Direction, Edit, Snapshot, Store, Table};
    use rand::rngs::StdRng;
    use rand::{RngCore, SeedableRng};
    use tempfile::TempDir;

    use super::*;
    use crate::group::rocks::{Memory, RocksStore};

    const MIB: u64 = 1 << 20;
    const ROW_BYTES: u64 = 16 << 10;

    fn row(number: u64) -> Bytes {
        let mut row = vec![0; ROW_BYTES as usize];
        StdRng::seed_from_u64(number).fill_bytes(&mut row);
        row.into()
    }

    fn blobs(store: &RocksStore) -> BlobFiles {
        store.database().blob_files(ROWS).unwrap()
    }

    /// Four blob files of 100 rows each, in key order, of which the rows that are not `kept` are dead.
    fn store_keeping(kept: fn(&u64) -> bool) -> (RocksStore, TempDir) {
        let dir = TempDir::new().unwrap();
        let store = RocksStore::open(dir.path(), &Memory::within(512 * MIB)).unwrap();
        let key = |number| Table::Item.numbered(number);
        for first in [0, 100, 200, 300] {
            let puts = (first..first + 100).map(|number| Edit::Put(key(number), row(number)));
            store.write(&Vec::from_iter(puts)).and_then(|()| store.flush()).unwrap();
        }
        let before = blobs(&store);
        let deletes = (0..400).filter(|number| !kept(number)).map(key).map(Edit::Delete);
        store.write(&Vec::from_iter(deletes)).and_then(|()| store.flush()).unwrap();
        store.database().compact(ROWS, &Table::Item.range()).unwrap();
        assert_eq!((blobs(&store).count, blobs(&store).bytes), (4, before.bytes), "rows moved");
        (store, dir)
    }

    fn wait_until(mut is_done: impl FnMut() -> bool) {
        let started = Instant::now();
        while !is_done() {
            assert!(started.elapsed() < Duration::from_mins(1), "the garbage is still there");
            sleep(Duration::from_millis(5));
        }
    }

    fn assert_holds_only(store: &RocksStore, kept: fn(&u64) -> bool) {
        let wanted = Vec::from_iter((0..400).filter(kept).map(row));
        assert!(blobs(store).bytes < (wanted.len() as u64 + 5) * ROW_BYTES);
        let snapshot = store.snapshot().unwrap();
        let found = snapshot.scan(Table::Item.range(), Direction::Forward);
        assert!(found.map(|found| found.unwrap().1).eq(wanted));
    }

    #[test]
    fn large_rows_are_moved_only_when_enough_are_dead_and_there_is_room() {
        let kept: fn(&u64) -> bool = |number| number.is_multiple_of(4);
        let (store, _dir) = store_keeping(kept);
        let collects = |dead, room| store.collect_blobs(BlobLimits { dead, room }).unwrap();
        assert!(!collects(5 * MIB, u64::MAX) && !collects(4 * MIB, MIB));
        assert!(blobs(&store).dead >= 300 * ROW_BYTES);

        wait_until(|| !collects(4 * MIB, 2 * MIB));
        assert_holds_only(&store, kept);
    }

    #[test]
    fn a_window_of_one_file_gets_past_old_files_that_have_no_garbage() {
        let kept: fn(&u64) -> bool = |number| *number <= 300;
        let (store, _dir) = store_keeping(kept);
        let collector = BlobCollector::default();
        collector.set(store.database(), Some(Window { files: 1, of: 4 })).unwrap();
        wait_until(|| blobs(&store).dead == 0);
        collector.set(store.database(), None).unwrap();
        assert_holds_only(&store, kept);
    }

    #[test]
    fn a_window_fits_in_its_room_whatever_the_sizes_of_its_files() {
        let files = |tables, room, is_collecting, dead| {
            let blobs = BlobFiles { count: 10_000, bytes: 10_000 * MIB, dead };
            let rows = Footprint { tables, blobs, ..Footprint::default() };
            let limits = BlobLimits { dead: 2_000 * MIB, room };
            Window::choose(&rows, limits, is_collecting).map(|window| window.files)
        };
        let (much, some) = (2_000 * MIB, 1_000 * MIB);
        assert_eq!(files(MIB, u64::MAX, false, much), Some(256));
        assert_eq!(files(5_000 * MIB, u64::MAX, false, much), Some(5_000));
        assert_eq!(files(MIB, 3 * LARGEST_BLOB_FILE, false, much), Some(3));
        assert_eq!(files(MIB, LARGEST_BLOB_FILE - 1, true, much), None);
        assert_eq!(files(MIB, u64::MAX, false, some), None);
        assert_eq!(files(MIB, u64::MAX, true, some), Some(256));
        assert_eq!(files(MIB, u64::MAX, true, some - 1), None);
    }
}
