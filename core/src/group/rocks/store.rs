//! The store that joins the parts, and snapshots of it.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use bytes::Bytes;
use foreshore_model::{Error, Result};
use foreshore_state::{
    BloomFilter, Direction, Edit, KeyRange, Revision, Row, Snapshot, Store, Table,
};
use rocksdb::checkpoint::Checkpoint;

use super::blob_files::{BlobCollector, BlobLimits};
use super::compaction::Footprint;
use super::database::Database;
use super::item_cache::ItemCache;
use super::item_filter::ItemFilter;
use super::layers::{FAMILIES, OUTCOMES, ROWS, family_of};
use super::tuning::{self, Memory};
use super::write_back::{SharedLayers, WriteBack};

/// One lookup of an item in this many adds what it reads to the block cache. A block that is read often
/// is soon there, and most of those that are read once cost no eviction, and pass through warm memory.
const BLOCK_ADMISSION_ODDS: u32 = 4;

/// The database closes when the last clone and the last snapshot are dropped.
#[derive(Clone)]
pub struct RocksStore(Arc<Parts>);

struct Parts {
    db: Arc<Database>,
    rows: Arc<WriteBack>,
    /// These two are of items only.
    filter: Arc<ItemFilter>,
    cache: Arc<ItemCache>,
    blobs: BlobCollector,
    threads: Vec<JoinHandle<()>>,
}

impl Parts {
    fn spawn(&mut self, name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
        let thread = thread::Builder::new().name(name.into()).spawn(work);
        let failed = |cause| Error::internal(format!("cannot start the thread {name}: {cause}"));
        self.threads.push(thread.map_err(failed)?);
        Ok(())
    }
}

impl Drop for Parts {
    /// RocksDB flushes as it closes, so the next start has nothing to replay.
    fn drop(&mut self) {
        self.filter.misses.close();
        self.cache.misses.close();
        if !self.db.is_discarded()
            && let Err(error) = self.rows.drain()
        {
            tracing::warn!("the newest rows are only in the log: {error}");
        }
        self.rows.close();
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

impl RocksStore {
    /// Opens the store in `dir`, or makes an empty one.
    pub fn open(dir: &Path, memory: &Memory) -> Result<Self> {
        Self::open_with(dir, memory, &[])
    }

    /// For a store that has `other` column families too.
    pub(crate) fn open_with(dir: &Path, memory: &Memory, other: &[&str]) -> Result<Self> {
        let own = [(ROWS, memory.rows()), (OUTCOMES, memory.family())];
        let families = own.into_iter().chain(other.iter().map(|name| (*name, memory.rows())));
        Self::over(Database::open(dir, &tuning::database(), families)?, memory)
    }

    pub fn open_to_read(dir: &Path) -> Result<Self> {
        Self::over(Database::open_to_read(dir, &FAMILIES)?, &Memory::within(0))
    }

    fn over(db: Arc<Database>, memory: &Memory) -> Result<Self> {
        let rows = Arc::new(WriteBack::new(db.clone(), memory.buffer_bytes())?);
        let filter = Arc::new(ItemFilter::new(memory.filter_bytes()));
        let cache = Arc::new(ItemCache::new(memory.row_cache_bytes()));
        let (blobs, threads) = Default::default();
        let mut parts = Parts { db, rows, filter, cache, blobs, threads };

        let rows = parts.rows.clone();
        parts.spawn("write-back", move || rows.run())?;
        let (rows, filter) = (parts.rows.clone(), parts.filter.clone());
        parts.spawn("item-filter", move || filter.run(&rows))?;
        let (rows, filter, cache) = (parts.rows.clone(), parts.filter.clone(), parts.cache.clone());
        parts.spawn("item-cache", move || {
            cache.run(&rows, || {
                let _between_writes = filter.filters.lock();
                (rows.layers(), cache.rows.revision())
            });
        })?;
        Ok(Self(Arc::new(parts)))
    }

    /// There must be no clone or snapshot.
    pub(crate) fn drop_family(self, name: &str) -> Result<()> {
        let db = self.0.db.clone();
        drop(self);
        Arc::into_inner(db).expect("nothing else has the store open").drop_family(name)
    }

    /// Like [`Store::write`], but writes nothing and says so if it would have to wait for a flush
    /// or a compaction to catch up.
    pub fn try_write(&self, edits: &[Edit]) -> Result<bool> {
        let Parts { rows, filter, cache, .. } = &*self.0;
        let filters = filter.filters.lock();
        if !rows.try_write(edits)? {
            return Ok(false);
        }
        filters.add(edits);
        cache.rows.update(edits.iter().filter(|edit| match edit {
            Edit::Put(key, _) | Edit::Delete(key) => Table::Item.holds(key),
            Edit::Clear(range) => Table::Item.holds(&range.start),
        }));
        Ok(true)
    }

    /// Returns once every earlier write is on disk.
    pub fn flush(&self) -> Result<()> {
        self.0.rows.drain().and_then(|()| self.0.rows.flush_memtables())
    }

    /// Makes `dir` a store that holds every earlier write. The two share files by hard links.
    pub fn checkpoint(&self, dir: &Path) -> Result<()> {
        self.0.rows.drain()?;
        Checkpoint::new(self.0.db.raw())
            .and_then(|checkpoint| checkpoint.create_checkpoint(dir))
            .map_err(|error| self.0.db.failed("take a checkpoint of", &error))
    }

    /// Roughly the space that `range` takes: compressed for rows on disk, in full for the newest.
    ///
    /// It walks the rows that are not yet flushed, which can take tens of milliseconds.
    pub fn approximate_bytes(&self, range: KeyRange) -> u64 {
        if range.is_empty() {
            return 0;
        }
        let Parts { db, rows, .. } = &*self.0;
        let buffered = rows.layers().buffered_within(&range, Direction::Forward);
        let buffered: usize = buffered.filter_map(|(key, row)| Some(key.len() + row?.len())).sum();
        let in_memtables = db.memtable_bytes(family_of(&range.start), &range);
        buffered as u64 + in_memtables + rows.file_bytes(&range)
    }

    /// Reads every row, so that [`Self::approximate_bytes`] knows of large ones that were stored before
    /// any sample of them was kept. It comes before any write, and the next flush stores the result.
    pub(crate) fn sample_large_rows(&self) {
        if let Err(error) = self.0.rows.resample() {
            tracing::warn!("the sizes of namespaces may be too low: {error}");
        }
    }

    /// See [`BlobCollector::adjust`].
    pub(crate) fn collect_blobs(&self, limits: BlobLimits) -> Result<bool> {
        self.0.blobs.adjust(&self.0.db, limits)
    }

    /// The disk to keep free for [`Self::collect_blobs`].
    pub(crate) fn bytes_to_collect_blobs(&self) -> Result<u64> {
        Ok(self.0.blobs.needed_bytes(&self.0.db.blob_files(ROWS)?))
    }

    /// The write buffers count as the rows'.
    pub(crate) fn footprint(&self, family: &str) -> Result<Footprint> {
        let layers = (family == ROWS).then(|| self.0.rows.layers());
        let buffered: usize = layers.iter().flat_map(|it| it.buffers()).map(|it| it.bytes()).sum();
        let mut footprint = self.0.db.footprint(family)?;
        footprint.unflushed += buffered as u64;
        Ok(footprint)
    }

    /// It lacks the writes since the last [`flush`](Self::flush).
    pub(crate) fn database(&self) -> &Arc<Database> {
        &self.0.db
    }

    /// Has the store's folder removed when it closes. Its remaining readers do without the cache.
    pub(crate) fn discard(&self) {
        self.0.db.discard();
        self.0.cache.rows.clear();
    }
}

impl Store for RocksStore {
    type Snapshot = RocksSnapshot;

    fn snapshot(&self) -> Result<RocksSnapshot> {
        let filters = self.0.filter.filters.lock();
        Ok(RocksSnapshot {
            layers: self.0.rows.snapshot(),
            filter: filters.current.clone(),
            revision: self.0.cache.rows.revision(),
            store: self.clone(),
        })
    }

    /// The edits reach the disk by the end of the next [`flush`](Self::flush).
    fn write(&self, edits: &[Edit]) -> Result<()> {
        while !self.try_write(edits)? {
            self.0.rows.wait_for_room();
        }
        Ok(())
    }
}

/// Keeps its store open.
pub struct RocksSnapshot {
    layers: SharedLayers,
    filter: Option<Arc<BloomFilter>>,
    revision: Revision,
    store: RocksStore,
}

impl RocksSnapshot {
    /// The store that this is a snapshot of.
    pub(crate) fn store(&self) -> RocksStore {
        self.store.clone()
    }

    fn get_uncached(&self, key: &[u8]) -> Result<Option<Bytes>> {
        // The lock is not held while the disk is read.
        let base = {
            let layers = self.layers.read();
            if let Some(row) = layers.buffered(key) {
                return Ok(row);
            }
            layers.base.clone()
        };
        if !Table::Item.holds(key) {
            return base.get(family_of(key), key);
        }
        let is_admitted = rand::random_ratio(1, BLOCK_ADMISSION_ODDS);
        let row = if is_admitted { base.get(ROWS, key) } else { base.get_past_cache(ROWS, key) }?;
        match row {
            Some(_) => self.store.0.cache.misses.note(),
            None => self.store.0.filter.misses.note(),
        }
        Ok(row)
    }
}

impl Snapshot for RocksSnapshot {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        if !Table::Item.holds(key) {
            return self.get_uncached(key);
        }
        self.store.0.cache.rows.get(key, self.revision, || match &self.filter {
            Some(filter) if !filter.may_hold(key) => Ok(None),
            _ => self.get_uncached(key),
        })
    }

    fn prefetch(&self, keys: impl Iterator<Item = impl AsRef<[u8]>>) {
        self.store.0.cache.rows.prefetch(keys.inspect(|key| {
            self.filter.iter().for_each(|filter| filter.prefetch(key.as_ref()));
        }));
    }

    /// The items that it passes are cached while there is free room, as their blocks are.
    fn scan(&self, range: KeyRange, direction: Direction) -> impl Iterator<Item = Result<Row>> {
        let Parts { db, cache, .. } = &*self.store.0;
        let layers = self.layers.read().clone();
        layers.scan(db, range, direction).inspect(move |row| {
            if let Ok((key, row)) = row
                && Table::Item.holds(key)
            {
                cache.rows.offer(key, row, self.revision);
            }
        })
    }

    fn visit(
        &self,
        range: KeyRange,
        visit: impl FnMut(&[u8], &[u8]) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let layers = self.layers.read().clone();
        layers.visit(range, visit)
    }
}

#[cfg(test)]
mod tests;
