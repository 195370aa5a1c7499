//! One redb file as a [`Store`], and the snapshot that an edge makes of two of them.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use foreshore_model::{Error, Result};
use foreshore_serve::SyncMark;
use foreshore_state::{
    Direction, Edit, KeyRange, Layered, Row, SharedOverlay, Snapshot, Store, Table, meta_key,
};
use futures::future::Either;
use redb::{Database, ReadOnlyTable, ReadableDatabase, ReadableTable, TableDefinition};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::platform::Platform;

type Raw = &'static [u8];
const ROWS: TableDefinition<Raw, Raw> = TableDefinition::new("rows");
/// The row that counts a file's writes, for its [`SyncMark`].
const WRITES: &str = "writes";
/// A check reads each page once or twice, and a cache would only keep them all in memory.
const CHECK_CACHE_BYTES: usize = 1 << 20;

/// What a restart after a crash costs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Recovery {
    /// Nothing, at the price of a second sync for each write. For a file of any size.
    Instant,
    /// One walk over the file, which every start makes. For a file that is small and synced often.
    /// redb takes a damaged last write for an unfinished one, so the file has a [`SyncMark`].
    Walk,
}

/// Each write is on the disk when it returns.
#[derive(Clone)]
pub(crate) struct RedbStore {
    database: Arc<Database>,
    path: Arc<PathBuf>,
    recovery: Recovery,
    /// With the count of writes so far.
    mark: Option<Arc<(SyncMark, AtomicU64)>>,
}

#[derive(Clone)]
pub(crate) struct RedbSnapshot(Arc<(ReadOnlyTable<Raw, Raw>, RedbStore)>);

fn failed(path: &Path, cause: impl Into<redb::Error>) -> Error {
    Error::internal(format!("{}: {}", path.display(), cause.into()))
}

/// Opens a file and checks every page. A read trusts the pages that lead to a row, so damage to
/// one could hide the row, or bring back an old one.
fn open_checked(
    platform: &dyn Platform,
    path: &Path,
    cache_bytes: usize,
) -> Result<Database, redb::Error> {
    let mut builder = Database::builder();
    builder.set_cache_size(cache_bytes).set_check_integrity_on_open(true);
    // No checksum covers the sizes in redb's header.
    match catch_unwind(AssertUnwindSafe(|| platform.open(path, &builder))) {
        Ok(opened) => Ok(opened?),
        Err(_) => Err(redb::Error::Corrupted("its layout makes no sense".into())),
    }
}

/// Checks every page of a file that can be copied again, and removes it if one is damaged.
pub(crate) fn discard_if_corrupt(platform: &dyn Platform, path: &Path) -> Result<()> {
    let is_damage = |cause: &redb::Error| match cause {
        redb::Error::Io(cause) => {
            matches!(cause.kind(), io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof)
        }
        cause => matches!(cause, redb::Error::Corrupted(_)),
    };
    match platform.exists(path).then(|| open_checked(platform, path, CHECK_CACHE_BYTES)) {
        Some(Err(cause)) if is_damage(&cause) => {
            tracing::error!("{} is corrupt, so the edge copies anew: {cause}", path.display());
            platform.remove(path).map_err(|cause| failed(path, cause))
        }
        Some(Err(cause)) => Err(failed(path, cause)),
        _ => Ok(()),
    }
}

/// Follows each row, since redb checks its own only when a file is opened.
fn checksum(key: &[u8], row: &[u8]) -> [u8; 4] {
    let mut crc = crc32fast::Hasher::new();
    crc.update(key);
    crc.update(row);
    crc.finalize().to_le_bytes()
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

    pub fn open(
        platform: &dyn Platform,
        path: &Path,
        cache_bytes: usize,
        recovery: Recovery,
    ) -> Result<Self> {
        if !platform.exists(path) {
            Self::create(platform, path).map_err(|cause| failed(path, cause))?;
        }
        let database = match recovery {
            Recovery::Walk => open_checked(platform, path, cache_bytes),
            Recovery::Instant => platform
                .open(path, Database::builder().set_cache_size(cache_bytes))
                .map_err(redb::Error::from),
        };
        let database = Arc::new(database.map_err(|cause| failed(path, cause))?);
        let mut store = Self { database, path: Arc::new(path.into()), recovery, mark: None };
        if recovery == Recovery::Walk {
            let count = store.snapshot()?.get(&meta_key(WRITES))?;
            let count = count.map_or(Ok(0), |row| unpack(&row))?;
            store.mark = platform.sync_mark(path, count)?.map(|it| Arc::new((it, count.into())));
        }
        Ok(store)
    }

    /// Under another name at first, so that a crash never leaves a half-made file.
    fn create(platform: &dyn Platform, path: &Path) -> Result<(), redb::Error> {
        let draft = path.with_extension("new");
        let database = platform.create(&draft)?;
        let txn = database.begin_write()?;
        txn.open_table(ROWS)?;
        txn.commit()?;
        drop(database);
        Ok(platform.rename(&draft, path)?)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    fn try_write<'a>(&self, edits: impl Iterator<Item = &'a Edit>) -> Result<(), redb::Error> {
        let mut txn = self.database.begin_write()?;
        txn.set_quick_repair(self.recovery == Recovery::Instant);
        let mut rows = txn.open_table(ROWS)?;
        let mut stored = Vec::new();
        for edit in edits {
            match edit {
                Edit::Put(key, row) => {
                    stored.clear();
                    stored.extend_from_slice(row);
                    stored.extend(checksum(key, row));
                    rows.insert(&key[..], &stored[..])?;
                }
                Edit::Delete(key) => drop(rows.remove(&key[..])?),
                Edit::Clear(range) if range.is_empty() => {}
                Edit::Clear(range) => {
                    rows.retain_in(&range.start[..]..&range.end[..], |_, _| false)?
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
        let open =
            || -> Result<_, redb::Error> { Ok(self.database.begin_read()?.open_table(ROWS)?) };
        Ok(RedbSnapshot(Arc::new((
            open().map_err(|cause| failed(&self.path, cause))?,
            self.clone(),
        ))))
    }

    fn write(&self, edits: &[Edit]) -> Result<()> {
        let failed = |cause| failed(&self.path, cause);
        let Some((mark, count)) = self.mark.as_deref() else {
            return self.try_write(edits.iter()).map_err(failed);
        };
        let count = count.fetch_add(1, Ordering::Relaxed) + 1;
        let counting = Edit::Put(meta_key(WRITES), pack(&count));
        self.try_write(edits.iter().chain([&counting])).map_err(failed)?;
        mark.advance(count);
        Ok(())
    }
}

impl Snapshot for RedbSnapshot {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        let (rows, store) = &*self.0;
        let row = rows.get(key).map_err(|cause| failed(&store.path, cause))?;
        row.map(|row| store.checked(key, row.value())).transpose()
    }

    fn scan(&self, range: KeyRange, direction: Direction) -> impl Iterator<Item = Result<Row>> {
        let (rows, store) = &*self.0;
        let opened =
            (!range.is_empty()).then(|| rows.range(&range.start[..]..&range.end[..])).transpose();
        let (found, failure) =
            opened.map_or_else(|cause| (None, Some(Err(cause))), |found| (found, None));
        direction.walk(found.into_iter().flatten()).chain(failure).map(|row| {
            let (key, row) = row.map_err(|cause| failed(&store.path, cause))?;
            Ok((Bytes::copy_from_slice(key.value()), store.checked(key.value(), row.value())?))
        })
    }
}

/// The state file, under the commits being folded into it, under the commits since.
pub(crate) type StateSnapshot = Layered<SharedOverlay, Layered<SharedOverlay, RedbSnapshot>>;

/// Replicated rows come from the state; the edge's own, from the log file.
#[derive(Clone)]
pub struct EdgeSnapshot {
    /// None once the edge has stopped, so that a view left behind does not keep the files open.
    pub(crate) files: Option<(StateSnapshot, RedbSnapshot)>,
}

pub(crate) fn is_replicated(key: &[u8]) -> bool {
    key.first().is_some_and(|table| *table < Table::Outcome as u8)
}

impl Snapshot for EdgeSnapshot {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        let (state, log) = self.files.as_ref().ok_or_else(foreshore_serve::stopping)?;
        if is_replicated(key) { state.get(key) } else { log.get(key) }
    }

    fn scan(&self, range: KeyRange, direction: Direction) -> impl Iterator<Item = Result<Row>> {
        let mut rows = self.files.as_ref().map(|(state, log)| match is_replicated(&range.start) {
            true => Either::Left(state.scan(range, direction)),
            false => Either::Right(log.scan(range, direction)),
        });
        std::iter::from_fn(move || match &mut rows {
            Some(Either::Left(rows)) => rows.next(),
            Some(Either::Right(rows)) => rows.next(),
            None => Some(Err(foreshore_serve::stopping())),
        })
    }
}

/// The edge's own records are MessagePack with named fields, so that they can gain some.
pub(crate) fn pack(record: &impl Serialize) -> Bytes {
    rmp_serde::to_vec_named(record).expect("records are plain data").into()
}

pub(crate) fn unpack<T: DeserializeOwned>(row: &[u8]) -> Result<T> {
    rmp_serde::from_slice(row)
        .map_err(|cause| Error::internal(format!("one of the edge's records is damaged: {cause}")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::platform::Native;

    #[test]
    fn redb_holds_to_a_btreemap() {
        foreshore_state::conformance::holds_to_a_btreemap(|| {
            let dir = tempfile::tempdir().unwrap();
            let path = dir.path().join("rows.redb");
            (RedbStore::open(&Native, &path, 1 << 20, Recovery::Instant).unwrap(), dir)
        });
    }
}
