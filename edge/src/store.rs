//! The log file as a [`Store`], with corruption reported as an error.
//!
//! Three checks keep a damaged file from giving a wrong answer or crashing the host program. Each
//! row carries a checksum. Each page read is checked by a [`CheckedFile`]. And redb's panics are
//! caught, because it trusts the sizes in its header, which no checksum covers.

use std::io;
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use foreshore_edge_replica::{pack, unpack};
use foreshore_model::{Error, Result};
use foreshore_state::{Direction, Edit, KeyRange, Row, Snapshot, Store, meta_key};
use foreshore_storage::SyncMark;
use redb::{
    Database, DatabaseError, ReadOnlyTable, ReadableDatabase, ReadableTable, StorageBackend,
    TableDefinition,
};

use crate::backends::{CheckedFile, Damage};
use crate::platform::Platform;
use crate::state_file::{self, catch_panic, failed};

type Raw = &'static [u8];
const ROWS: TableDefinition<Raw, Raw> = TableDefinition::new("rows");
/// The row that counts a file's writes, for its [`SyncMark`].
const WRITES: &str = "writes";

/// Each write is on the disk when it returns.
#[derive(Clone)]
pub struct RedbStore {
    database: Arc<PanicSafeDatabase>,
    path: Arc<PathBuf>,
    damage: Damage,
    /// The sync mark, and the count of writes so far.
    mark: Option<Arc<(SyncMark, AtomicU64)>>,
}

#[derive(Clone)]
pub struct RedbSnapshot(Arc<(ReadOnlyTable<Raw, Raw>, RedbStore)>);

/// A database that catches panics as it opens and closes. Closing reads and writes pages, on
/// whichever thread drops the last view.
struct PanicSafeDatabase(Option<Database>);

impl PanicSafeDatabase {
    pub fn open(
        open: impl FnOnce() -> Result<Database, DatabaseError>,
    ) -> Result<Self, redb::Error> {
        catch_panic(|| Ok(Self(Some(open()?))))
    }
}

impl Deref for PanicSafeDatabase {
    type Target = Database;

    fn deref(&self) -> &Database {
        self.0.as_ref().expect("it is open until it is dropped")
    }
}

impl Drop for PanicSafeDatabase {
    fn drop(&mut self) {
        // Every write is on the disk already, and the next start names the damage.
        catch_unwind(AssertUnwindSafe(|| drop(self.0.take()))).ok();
    }
}

/// Opens a file, and has redb check every page. A read trusts the pages that lead to a
/// row, so damage to one could hide the row, or bring back an old one.
fn open_database(
    file: io::Result<Box<dyn StorageBackend>>,
    cache_bytes: usize,
    damage: Damage,
) -> Result<PanicSafeDatabase, redb::Error> {
    let file = CheckedFile::new(file?, damage);
    // redb would make a new database of it.
    if file.len().map_err(io::Error::other)? == 0 {
        return Err(redb::Error::Corrupted("it is empty".into()));
    }
    let mut builder = Database::builder();
    builder.set_cache_size(cache_bytes).set_check_integrity_on_open(true);
    PanicSafeDatabase::open(|| builder.create_with_backend(file))
}

/// Stored after each row, so it also detects corruption in redb's cache.
fn checksum(key: &[u8], row: &[u8]) -> [u8; 4] {
    let mut crc = crc32fast::Hasher::new();
    crc.update(key);
    crc.update(row);
    crc.finalize().to_le_bytes()
}

/// The row as it is stored.
fn with_checksum<'a>(key: &[u8], row: &[u8], buffer: &'a mut Vec<u8>) -> &'a [u8] {
    buffer.clear();
    buffer.extend_from_slice(row);
    buffer.extend(checksum(key, row));
    buffer
}

impl RedbStore {
    fn checked(&self, key: &[u8], stored: &[u8]) -> Result<Bytes> {
        match stored.split_last_chunk() {
            Some((row, sum)) if *sum == checksum(key, row) => Ok(Bytes::copy_from_slice(row)),
            _ => Err(Error::internal(format!(
                "{} is corrupt: a row fails its checksum; if the edge runs, try `verify --repair`",
                self.path.display()
            ))),
        }
    }

    pub(crate) fn open(platform: &dyn Platform, path: &Path, cache_bytes: usize) -> Result<Self> {
        if !platform.exists(path).map_err(|cause| failed(path, cause))? {
            state_file::create(platform, path).map_err(|cause| failed(path, cause))?;
        }
        let damage = Damage::default();
        let database = open_database(platform.open(path), cache_bytes, damage.clone());
        let database = Arc::new(database.map_err(|cause| failed(path, cause))?);
        let mut store = Self { database, path: Arc::new(path.into()), damage, mark: None };
        let count = store.snapshot()?.get(&meta_key(WRITES))?;
        let count = count.map_or(Ok(0), |row| unpack(&row))?;
        store.mark = platform.sync_mark(path, count)?.map(|it| Arc::new((it, count.into())));
        Ok(store)
    }

    pub fn check_intact(&self) -> Result<()> {
        match self.damage.is_found() {
            true => Err(Error::internal(format!(
                "{} is corrupt: a page cannot be read as it was written",
                self.path.display()
            ))),
            false => Ok(()),
        }
    }

    fn attempt<T>(&self, work: impl FnOnce() -> Result<T, redb::Error>) -> Result<T> {
        catch_panic(work).or_else(|cause| self.check_intact().and(Err(failed(&self.path, cause))))
    }

    fn try_write<'a>(&self, edits: impl Iterator<Item = &'a Edit>) -> Result<(), redb::Error> {
        let txn = self.database.begin_write()?;
        let mut rows = txn.open_table(ROWS)?;
        let mut stored = Vec::new();
        for edit in edits {
            match edit {
                Edit::Put(key, row) => {
                    drop(rows.insert(&key[..], with_checksum(key, row, &mut stored))?)
                }
                Edit::Delete(key) => drop(rows.remove(&key[..])?),
                Edit::Clear(range) if range.is_empty() => {}
                Edit::Clear(range) => {
                    rows.retain_in(&range.start[..]..&range.end[..], |_, _| false)?;
                }
            }
        }
        drop(rows);
        Ok(txn.commit()?)
    }
}

impl Store for RedbStore {
    type Snapshot = RedbSnapshot;

    fn snapshot(&self) -> Result<RedbSnapshot> {
        let rows = self.attempt(|| Ok(self.database.begin_read()?.open_table(ROWS)?))?;
        Ok(RedbSnapshot(Arc::new((rows, self.clone()))))
    }

    fn write(&self, edits: &[Edit]) -> Result<()> {
        let Some((mark, count)) = self.mark.as_deref() else {
            return self.attempt(|| self.try_write(edits.iter()));
        };
        let count = count.fetch_add(1, Ordering::Relaxed) + 1;
        let counting = Edit::Put(meta_key(WRITES), pack(&count));
        self.attempt(|| self.try_write(edits.iter().chain([&counting])))?;
        mark.advance(count);
        Ok(())
    }
}

impl Snapshot for RedbSnapshot {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        let (rows, store) = &*self.0;
        store.attempt(|| Ok(rows.get(key)?.map(|row| store.checked(key, row.value()))))?.transpose()
    }

    fn scan(&self, range: KeyRange, direction: Direction) -> impl Iterator<Item = Result<Row>> {
        let (rows, store) = &*self.0;
        let open = || store.attempt(|| Ok(rows.range(&range.start[..]..&range.end[..])?));
        let (found, failure) = match (!range.is_empty()).then(open).transpose() {
            Ok(found) => (found, None),
            Err(cause) => (None, Some(Err(cause))),
        };
        let mut walk = found.map(|found| direction.walk(found));
        failure.into_iter().chain(std::iter::from_fn(move || {
            let step = store.attempt(|| {
                let Some((key, row)) = walk.as_mut().and_then(Iterator::next).transpose()? else {
                    return Ok(None);
                };
                let row = store.checked(key.value(), row.value());
                Ok(Some(row.map(|row| (Bytes::copy_from_slice(key.value()), row))))
            });
            step.unwrap_or_else(|cause| {
                // redb's iterator is not usable after an error.
                walk = None;
                Some(Err(cause))
            })
        }))
    }
}
