use std::cell::Cell;
use std::time::{Duration, Instant};

use foreshore_state::conformance::{MemorySnapshot, MemoryStore};
use rand::rngs::StdRng;
use rand::{Rng, RngCore, SeedableRng};
use tempfile::TempDir;

use super::*;

fn open() -> (RocksStore, TempDir) {
    let dir = TempDir::new().unwrap();
    (RocksStore::open(dir.path(), &Memory::within(32 << 20)).unwrap(), dir)
}

#[test]
fn the_store_holds_to_a_btreemap() {
    foreshore_state::conformance::assert_store_conforms(open);
}

#[test]
fn a_snapshot_outlives_its_store() {
    let (store, _dir) = open();
    store.write(&[Edit::Put("key".into(), "old".into())]).unwrap();
    let snapshot = store.snapshot().unwrap();
    assert!(store.try_write(&[Edit::Put("key".into(), "new".into())]).unwrap());
    store.flush().unwrap();
    drop(store);
    assert_eq!(snapshot.get(b"key").unwrap().unwrap(), "old");
}

#[test]
fn a_range_is_measured_before_and_after_a_flush() {
    let (store, _dir) = open();
    let mut random = StdRng::seed_from_u64(1);
    for n in 0..200 {
        let mut row = vec![0; 1000];
        random.fill_bytes(&mut row);
        store.write(&[Edit::Put(vec![b'k', n].into(), row.into())]).unwrap();
    }
    let half = || store.approximate_bytes(Bytes::from("k")..vec![b'k', 100].into());
    assert_eq!(half(), 100_200);
    store.flush().unwrap();
    assert!((80_000..120_000).contains(&half()), "{}", half());
    assert_eq!(store.approximate_bytes(Bytes::from("x")..Bytes::from("y")), 0);
}

/// Flushes before every third write, so that reads meet each layer.
struct OftenFlushed(RocksStore, Cell<u32>);

impl Store for OftenFlushed {
    type Snapshot = RocksSnapshot;

    fn snapshot(&self) -> Result<RocksSnapshot> {
        self.0.snapshot()
    }

    fn write(&self, edits: &[Edit]) -> Result<()> {
        if self.1.replace(self.1.get() + 1) % 3 == 2 {
            self.0.0.rows.drain()?;
        }
        self.0.write(edits)
    }
}

#[test]
fn snapshots_hold_to_a_btreemap_when_their_buffers_are_drained() {
    foreshore_state::conformance::assert_store_conforms(|| {
        let (store, dir) = open();
        (OftenFlushed(store, Cell::new(0)), dir)
    });
}

#[test]
fn snapshots_of_any_age_read_their_own_rows_while_buffers_fill_and_drain() {
    let ((store, dir), reference) = (open(), MemoryStore::default());
    let (mut random, mut snapshots) = (StdRng::seed_from_u64(3), Vec::new());
    let tables = [Table::Item, Table::Outcome];
    let assert_same = |actual: &RocksSnapshot, wanted: &MemorySnapshot, range: KeyRange| {
        assert_eq!(actual.get(&range.start), Snapshot::get(wanted, &range.start));
        for direction in [Direction::Forward, Direction::Backward] {
            assert!(
                actual.scan(range.clone(), direction).eq(wanted.scan(range.clone(), direction))
            );
        }
    };
    let range = |random: &mut StdRng| {
        let (table, start) = (tables[random.random_range(0..2)], random.random_range(0..300));
        table.numbered(start)..table.numbered(start + 20)
    };
    for round in 0..250u8 {
        let edits = Vec::from_iter((0..20).map(|_| match (range(&mut random), random.random()) {
            (range, 0..2u8) => Edit::Clear(range),
            (range, 2..40) => Edit::Delete(range.start),
            (range, dice) => {
                Edit::Put(range.start, vec![round; [9, 8_000][dice as usize % 2]].into())
            }
        }));
        store.write(&edits).and_then(|()| reference.write(&edits)).unwrap();
        snapshots.push((store.snapshot().unwrap(), reference.snapshot().unwrap()));
        if snapshots.len() > 6 {
            snapshots.remove(random.random_range(1..6));
        }
        for (actual, wanted) in &snapshots {
            assert_same(actual, wanted, range(&mut random));
        }
    }
    drop((store, snapshots));
    let reopened = RocksStore::open_to_read(dir.path()).unwrap().snapshot().unwrap();
    for table in tables {
        assert_same(&reopened, &reference.snapshot().unwrap(), table.range());
    }
}

#[test]
fn an_old_snapshot_keeps_no_drained_buffer() {
    let (store, _dir) = open();
    let snapshots = ["old", "new"].map(|row| {
        store.write(&[Edit::Put("key".into(), row.into())]).unwrap();
        store.snapshot().unwrap()
    });
    store.flush().unwrap();
    for (snapshot, row) in snapshots.iter().zip(["old", "new"]) {
        assert_eq!(snapshot.layers.read().buffers().count(), 0);
        assert_eq!(snapshot.get(b"key").unwrap().unwrap(), row);
    }
}

#[test]
fn a_checkpoint_has_the_rows_that_were_only_buffered() {
    let ((store, _dir), copy) = (open(), TempDir::new().unwrap());
    store.write(&[Edit::Put("key".into(), "row".into())]).unwrap();
    store.checkpoint(&copy.path().join("state")).unwrap();
    let copied = RocksStore::open_to_read(&copy.path().join("state")).unwrap();
    assert_eq!(copied.snapshot().unwrap().get(b"key").unwrap().unwrap(), "row");
}

#[test]
fn a_failed_drain_fails_later_writes_and_loses_no_row_to_readers() {
    let (store, dir) = open();
    drop(store);
    let store = RocksStore::open_to_read(dir.path()).unwrap();
    let put = [Edit::Put("key".into(), "row".into())];
    store.write(&put).unwrap();
    assert!(store.flush().unwrap_err().message().contains("cannot write to"));
    assert!(store.write(&put).is_err());
    assert_eq!(store.snapshot().unwrap().get(b"key").unwrap().unwrap(), "row");
}

#[test]
fn lookups_of_absent_items_bring_a_filter_that_has_items_from_before_during_and_after_its_build() {
    let (store, _dir) = open();
    let key = |n| Table::Item.numbered(n);
    let put = |n| store.write(&[Edit::Put(key(n), vec![0; 5_000].into())]).unwrap();
    // More than one slice of a build.
    let mut count = 1_000;
    (0..count).for_each(put);
    let mut absent = (1 << 32..).map(key);
    while let snapshot @ RocksSnapshot { filter: None, .. } = store.snapshot().unwrap() {
        absent.by_ref().take(100).for_each(|key| assert_eq!(snapshot.get(&key), Ok(None)));
        put(count);
        count += 1;
    }
    put(count);
    let filter = store.snapshot().unwrap().filter.unwrap();
    assert!((0..=count).all(|n| filter.may_hold(&key(n))));
    assert!(absent.take(1_000).filter(|key| filter.may_hold(key)).count() < 10);
}

#[test]
fn large_rows_count_for_their_own_range_across_a_restart_and_until_they_go() {
    let (store, dir) = open();
    let (mut random, key) = (StdRng::seed_from_u64(1), |n: u64| Table::Item.numbered(n));
    for n in 0..2_100 {
        let mut row = vec![0; if n < 100 { 20_000 } else { 100 }];
        random.fill_bytes(&mut row);
        store.write(&[Edit::Put(key(n), row.into())]).unwrap();
    }
    let kilobytes = |store: &RocksStore| {
        store.flush().unwrap();
        [0..50, 50..100, 100..2_100]
            .map(|it| store.approximate_bytes(key(it.start)..key(it.end)) / 1_000)
    };
    assert!(matches!(kilobytes(&store), [950..1_100, 950..1_100, 180..300]));
    drop(store);

    let store = RocksStore::open(dir.path(), &Memory::within(32 << 20)).unwrap();
    assert!(matches!(kilobytes(&store), [950..1_100, 950..1_100, 180..300]));
    store.sample_large_rows();
    store.write(&Vec::from_iter((0..50).map(key).map(Edit::Delete))).unwrap();
    assert!(matches!(kilobytes(&store), [0..20, 950..1_200, 180..300]));
    assert_eq!(store.snapshot().unwrap().first(Table::Meta.range(), Direction::Forward), Ok(None));
}

#[test]
fn misses_fill_the_row_cache_with_rows_that_were_never_read_and_with_none_that_is_stale() {
    let (store, _dir) = open();
    let key = |n: u64| Table::Item.numbered(n);
    let put = |n, row: &'static str| Edit::Put(key(n), row.into());
    store.write(&Vec::from_iter((0..20_000).map(|n| put(n, "old")))).unwrap();
    store.flush().unwrap();
    store.write(&[put(15_000, "new"), Edit::Delete(key(15_001))]).unwrap();

    let (snapshot, cache) = (store.snapshot().unwrap(), &store.0.cache.rows);
    (0..10_000).for_each(|n| assert_eq!(snapshot.get(&key(n)).unwrap().unwrap(), "old"));
    let started = Instant::now();
    while cache.get(&key(19_999), cache.revision(), || Ok(None)) == Ok(None) {
        assert!(started.elapsed() < Duration::from_mins(1), "the cache is not filled");
        // The last miss may have come just before its thread began to wait.
        store.0.cache.misses.note();
        thread::sleep(Duration::from_millis(5));
    }
    assert_eq!(snapshot.get(&key(15_000)).unwrap().unwrap(), "new");
    assert_eq!(snapshot.get(&key(15_001)), Ok(None));
}
