//! One redb file as a [`Store`], with corruption reported as an error.
//!
//! Three checks keep a damaged file from giving a wrong answer or crashing the host program. Each
//! row carries a checksum. Each page read is checked by a [`CheckedFile`]. And redb's panics are
//! caught, because it trusts the sizes in its header, which no checksum covers.

use std::io;
use std::iter::Peekable;
use std::ops::{Bound, Deref};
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

type Raw = &'static [u8];
const ROWS: TableDefinition<Raw, Raw> = TableDefinition::new("rows");
/// The row that counts a file's writes, for its [`SyncMark`].
const WRITES: &str = "writes";
/// A check reads each page once or twice, and a cache would only keep them all in memory.
const CHECK_CACHE_BYTES: usize = 1 << 20;

/// What a file is for, which decides how it is written and what a crash costs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Small, and synced often. Recovery walks the whole file, which every start does anyway. redb
    /// mistakes a corrupt last write for an unfinished one, so the file has a [`SyncMark`].
    Log,
    /// A staged copy, of any size. redb's quick repair makes recovery instant, and costs a second
    /// sync for each write.
    Copy,
    /// As `Copy`, but its writes are paced so that they do not delay the log file's syncs.
    State,
}

/// Each write is on the disk when it returns.
#[derive(Clone)]
pub struct RedbStore {
    database: Arc<PanicSafeDatabase>,
    path: Arc<PathBuf>,
    purpose: Purpose,
    damage: Damage,
    /// The sync mark, and the count of writes so far.
    mark: Option<Arc<(SyncMark, AtomicU64)>>,
}

#[derive(Clone)]
pub struct RedbSnapshot(Arc<(ReadOnlyTable<Raw, Raw>, RedbStore)>);

fn catch_panic<T>(work: impl FnOnce() -> Result<T, redb::Error>) -> Result<T, redb::Error> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(redb::Error::Corrupted("its structure is invalid".into())))
}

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

fn failed(path: &Path, cause: impl Into<redb::Error>) -> Error {
    Error::internal(format!("{}: {}", path.display(), cause.into()))
}

pub(crate) fn exists(platform: &dyn Platform, path: &Path) -> Result<bool> {
    platform.exists(path).map_err(|cause| failed(path, cause))
}

/// Opens a file, and with `check` has redb check every page. A read trusts the pages that lead to a
/// row, so damage to one could hide the row, or bring back an old one.
fn open_database(
    file: io::Result<Box<dyn StorageBackend>>,
    cache_bytes: usize,
    check: bool,
    damage: Damage,
) -> Result<PanicSafeDatabase, redb::Error> {
    let file = CheckedFile::new(file?, damage);
    // redb would make a new database of it.
    if file.len().map_err(io::Error::other)? == 0 {
        return Err(redb::Error::Corrupted("it is empty".into()));
    }
    // A check reads every page that is in use.
    if !check {
        file.read_all().map_err(io::Error::other)?;
    }
    let mut builder = Database::builder();
    builder.set_cache_size(cache_bytes).set_check_integrity_on_open(check);
    PanicSafeDatabase::open(|| builder.create_with_backend(file))
}

/// Checks every page of a file that can be copied again, and removes it if one is damaged.
pub(crate) fn discard_if_corrupt(platform: &dyn Platform, path: &Path) -> Result<()> {
    let is_damage = |cause: &redb::Error| match cause {
        redb::Error::Io(cause) => {
            matches!(cause.kind(), io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof)
        }
        cause => matches!(cause, redb::Error::Corrupted(_)),
    };
    let check = || open_database(platform.open(path), CHECK_CACHE_BYTES, true, Damage::default());
    match exists(platform, path)?.then(check) {
        Some(Err(cause)) if is_damage(&cause) => {
            tracing::error!("{} is corrupt, so the edge copies anew: {cause}", path.display());
            platform.remove(path).map_err(|cause| failed(path, cause))
        }
        Some(Err(cause)) => Err(failed(path, cause)),
        _ => Ok(()),
    }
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

/// Inserts the next edits for as long as they are ascending puts into the `empty` range, as in a
/// copy. A cursor builds whole pages, whereas each insert would descend the tree and rewrite one.
fn bulk_insert<'a>(
    rows: &mut redb::Table<Raw, Raw>,
    empty: &KeyRange,
    edits: &mut Peekable<impl Iterator<Item = &'a Edit>>,
) -> Result<(), redb::Error> {
    let mut cursor = rows.lower_bound_mut(Bound::Included(&empty.start[..]))?;
    let (mut last, mut stored) = (None, Vec::new());
    while let Some(Edit::Put(key, row)) = edits.peek()
        && empty.contains(key)
        && last < Some(key)
    {
        cursor.insert_before(&key[..], with_checksum(key, row, &mut stored))?;
        last = Some(key);
        edits.next();
    }
    Ok(cursor.close()?)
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

    pub(crate) fn open(
        platform: &dyn Platform,
        path: &Path,
        cache_bytes: usize,
        purpose: Purpose,
    ) -> Result<Self> {
        if !exists(platform, path)? {
            Self::create(platform, path).map_err(|cause| failed(path, cause))?;
        }
        let file = match purpose {
            Purpose::Log | Purpose::Copy => platform.open(path),
            Purpose::State => platform.open_paced(path),
        };
        let damage = Damage::default();
        let database = open_database(file, cache_bytes, purpose == Purpose::Log, damage.clone());
        let database = Arc::new(database.map_err(|cause| failed(path, cause))?);
        let mut store = Self { database, path: Arc::new(path.into()), purpose, damage, mark: None };
        if purpose == Purpose::Log {
            let count = store.snapshot()?.get(&meta_key(WRITES))?;
            let count = count.map_or(Ok(0), |row| unpack(&row))?;
            store.mark = platform.sync_mark(path, count)?.map(|it| Arc::new((it, count.into())));
        }
        Ok(store)
    }

    /// Creates the file under a temporary name, so that a crash never leaves a partial one.
    fn create(platform: &dyn Platform, path: &Path) -> Result<(), redb::Error> {
        let temporary = path.with_extension("new");
        let database = platform.create(&temporary)?;
        let txn = database.begin_write()?;
        txn.open_table(ROWS)?;
        txn.commit()?;
        drop(database);
        Ok(platform.rename(&temporary, path)?)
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
        let mut txn = self.database.begin_write()?;
        txn.set_quick_repair(self.purpose != Purpose::Log);
        let mut rows = txn.open_table(ROWS)?;
        let (mut edits, mut stored) = (edits.peekable(), Vec::new());
        while let Some(edit) = edits.next() {
            match edit {
                Edit::Put(key, row) => {
                    drop(rows.insert(&key[..], with_checksum(key, row, &mut stored))?)
                }
                Edit::Delete(key) => drop(rows.remove(&key[..])?),
                Edit::Clear(range) if range.is_empty() => {}
                Edit::Clear(range) => {
                    rows.retain_in(&range.start[..]..&range.end[..], |_, _| false)?;
                    bulk_insert(&mut rows, range, &mut edits)?;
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

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::FileExt;

    use super::*;
    use crate::platform::Native;

    #[test]
    fn redb_holds_to_a_btreemap() {
        foreshore_state::conformance::assert_store_conforms(|| {
            let dir = tempfile::tempdir().unwrap();
            let path = dir.path().join("rows.redb");
            (RedbStore::open(&Native, &path, 1 << 20, Purpose::State).unwrap(), dir)
        });
    }

    #[test]
    fn damage_to_any_page_of_an_open_file_is_named_and_changes_no_answer() {
        const PAGE: usize = 4096;
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("rows.redb");
        let open = || RedbStore::open(&Native, &path, 0, Purpose::State).unwrap();
        let (key, row) = (|n: u8| Bytes::from(vec![1, n]), |n: u8| Bytes::from(vec![n; 100]));
        let rows: Vec<_> = (0..60).map(|n| Edit::Put(key(n), row(n))).collect();
        open().write(&rows).unwrap();
        let whole = fs::read(&path).unwrap();
        let open_and_damage = |offset: usize| {
            fs::write(&path, &whole).unwrap();
            let store = open();
            let snapshot = store.snapshot().unwrap();
            let file = fs::OpenOptions::new().write(true).open(&path).unwrap();
            file.write_all_at(&[whole[offset] ^ 0x10], offset as u64).unwrap();
            (snapshot, store)
        };

        // How often the damage was met in a get, a scan and a write.
        let mut named = [0; 3];
        let pages = (0..).step_by(PAGE).zip(whole.chunks(PAGE)).skip(1);
        // A page starts with its kind, then its count and offsets. Some are redb's lists of free pages.
        let offsets = pages.filter(|(_, page)| page[0] != 0);
        for offset in offsets.flat_map(|(start, _)| [0, 3, 6, 10].map(|within| start + within)) {
            // Only a file that no write has failed on is tidied as it closes.
            drop(open_and_damage(offset));
            for (kind, named) in named.iter_mut().enumerate() {
                let (snapshot, store) = open_and_damage(offset);
                let outcome = match kind {
                    0 => (0..60).try_for_each(|n| {
                        snapshot.get(&key(n)).map(|found| assert_eq!(found, Some(row(n))))
                    }),
                    1 => Result::from_iter(snapshot.scan(key(0)..key(60), Direction::Forward)).map(
                        |all: Vec<_>| {
                            assert_eq!(all, Vec::from_iter((0..60).map(|n| (key(n), row(n)))))
                        },
                    ),
                    _ => store.write(&rows),
                };
                if let Err(error) = outcome {
                    assert!(error.message().contains("rows.redb is corrupt: a page"), "{error}");
                    *named += 1;
                }
            }
        }
        assert!(!named.contains(&0), "too little was damaged: {named:?}");
    }
}
