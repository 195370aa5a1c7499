use std::collections::BTreeMap;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::*;
use crate::conformance::{MemorySnapshot, MemoryStore, assert_store_conforms};
use crate::{Direction, KeyRange, Row, Snapshot, Store};

const BYTES: usize = 100 << 10;

/// A store whose gets go through a cache.
struct Cached {
    inner: MemoryStore,
    cache: Arc<RowCache>,
}

struct CachedSnapshot {
    inner: MemorySnapshot,
    cache: Arc<RowCache>,
    revision: Revision,
}

impl Cached {
    fn new(inner: MemoryStore, bytes: usize) -> Self {
        Self { inner, cache: Arc::new(RowCache::new(bytes)) }
    }
}

impl Store for Cached {
    type Snapshot = CachedSnapshot;

    fn snapshot(&self) -> Result<CachedSnapshot> {
        let (inner, cache) = (self.inner.snapshot()?, self.cache.clone());
        Ok(CachedSnapshot { inner, revision: cache.revision(), cache })
    }

    fn write(&self, edits: &[Edit]) -> Result<()> {
        self.inner.write(edits).map(|()| self.cache.update(edits))
    }
}

impl Snapshot for CachedSnapshot {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        self.cache.get(key, self.revision, || Snapshot::get(&self.inner, key))
    }

    fn scan(&self, range: KeyRange, direction: Direction) -> impl Iterator<Item = Result<Row>> {
        self.inner.scan(range, direction)
    }
}

fn key(n: u32) -> Bytes {
    Bytes::copy_from_slice(&n.to_be_bytes())
}

fn holds(store: &Cached, key: &[u8]) -> bool {
    let (shard, hash) = store.cache.shard(key);
    shard.lock().get(hash, key, store.cache.revision()).is_some()
}

#[test]
fn a_cached_store_holds_to_a_btreemap() {
    assert_store_conforms(|| (Cached::new(MemoryStore::default(), BYTES), ()));
}

#[test]
fn old_and_new_snapshots_read_their_own_rows_while_the_cache_overflows() {
    let (store, mut random) =
        (Cached::new(MemoryStore::default(), BYTES), StdRng::seed_from_u64(9));
    let (mut snapshots, mut hits) = (Vec::new(), 0);
    for round in 0..200u8 {
        let mut edit = || match (random.random_range(0..600), random.random_range(0..2_000)) {
            (n, 0) => Edit::Clear(key(n)..key(n + 50)),
            (n, 1..200) => Edit::Delete(key(n)),
            (n, dice) => Edit::Put(key(n), vec![round; [0, 300, 300, 700, 3_000][dice % 5]].into()),
        };
        store.write(&Vec::from_iter((0..40).map(|_| edit()))).unwrap();
        snapshots.push((store.snapshot().unwrap(), store.inner.snapshot().unwrap()));
        for _ in 0..500 {
            let age = [0, 0, 1, 5][random.random_range(0..4)].min(snapshots.len() - 1);
            let (cached, plain) = &snapshots[snapshots.len() - 1 - age];
            let key = key(random.random_range(0..600));
            hits += u32::from(holds(&store, &key));
            assert_eq!(cached.get(&key).unwrap().as_ref(), BTreeMap::get(plain, &key));
        }
    }
    assert!((10_000..90_000).contains(&hits), "{hits} hits do not try both ways");
}

#[test]
fn a_row_in_use_outlasts_a_flood_and_a_write_and_the_cache_keeps_to_its_size() {
    let store = Cached::new(MemoryStore::default(), BYTES);
    let put = |n, row: &'static str| Edit::Put(key(n), row.into());
    store.write(&Vec::from_iter((0..200_000).map(|n| put(n, "old")))).unwrap();
    let snapshot = store.snapshot().unwrap();
    snapshot.get(&key(0)).unwrap();
    for n in 1..200_000 {
        assert!(holds(&store, &key(0)));
        snapshot.get(&key(n)).unwrap();
    }
    let admitted = (199_000..200_000).filter(|n| holds(&store, &key(*n))).count();
    assert!(!holds(&store, &key(1)) && (30..120).contains(&admitted), "{admitted} were admitted");
    (0..100).for_each(|_| drop(snapshot.get(&key(1))));
    assert!(holds(&store, &key(1)));
    assert!(store.cache.shards[0].lock().bytes() <= BYTES);

    store.write(&[put(0, "new")]).unwrap();
    assert!(holds(&store, &key(0)));
    assert_eq!(snapshot.get(&key(0)).unwrap().unwrap(), "old");
    assert_eq!(store.snapshot().unwrap().get(&key(0)).unwrap().unwrap(), "new");
}

#[test]
fn an_offered_row_takes_only_free_room_and_only_from_the_newest_revision() {
    let store = Cached::new(MemoryStore::default(), BYTES);
    let old = store.cache.revision();
    store.write(&[Edit::Delete(key(0))]).unwrap();
    store.cache.offer(&key(0), b"deleted since", old);
    assert!(!holds(&store, &key(0)));

    (1..100_000).for_each(|n| store.cache.offer(&key(n), b"row", store.cache.revision()));
    assert!(holds(&store, &key(1)) && !holds(&store, &key(99_999)));
}

#[test]
fn rows_stay_found_while_the_index_grows_overflows_and_loses_others() {
    let store = Cached::new(MemoryStore::default(), 12 << 20);
    let (cache, all) = (&store.cache, 0..290_000);
    all.clone().for_each(|n| cache.offer(&key(n), &key(!n), cache.revision()));
    cache.update(&Vec::from_iter(all.clone().step_by(3).map(|n| Edit::Delete(key(n)))));
    for n in all {
        let found = cache.get(&key(n), cache.revision(), || Ok(None)).unwrap();
        assert_eq!(found, (n % 3 != 0).then(|| key(!n)));
    }
}

#[test]
fn an_index_that_outgrows_a_full_cache_takes_the_room_of_rows() {
    let store = Cached::new(MemoryStore::default(), 4 * BYTES);
    let read = |n, row: Bytes| {
        let found = store.cache.get(&key(n), store.cache.revision(), || Ok(Some(row.clone())));
        assert_eq!(found.unwrap(), Some(row));
    };
    (0..1_000).for_each(|n| read(n, vec![7; 1_000].into()));
    (1_000..400_000).for_each(|n| read(n, key(!n)));
    let held = (0..400_000).filter(|n| holds(&store, &key(*n))).count();
    assert!(held > 10_000 && store.cache.shards[0].lock().bytes() <= 4 * BYTES, "{held} are held");
}
