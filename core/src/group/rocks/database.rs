//! A RocksDB that is reference-counted, and snapshots of it that borrow nothing.

use std::fmt::Display;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, iter, mem};

use bytes::Bytes;
use foreshore_model::{Error, Result};
use foreshore_state::{Direction, KeyRange, Row};
use rocksdb::perf::{PerfStatsLevel, set_perf_stats};
use rocksdb::{ColumnFamily, DB, ErrorKind, Options, ReadOptions};

use super::blob_damage::BlobCheck;

pub struct Database {
    // Fields drop in order: the database closes before its folder goes.
    db: DB,
    folder: Folder,
    blob_check: BlobCheck,
}

impl Database {
    pub fn open<'a>(
        dir: &Path,
        options: &Options,
        families: impl IntoIterator<Item = (&'a str, Options)>,
    ) -> Result<Arc<Self>> {
        let folder = Folder { path: dir.to_owned(), discarded: AtomicBool::new(false) };
        let db = DB::open_cf_with_opts(options, dir, families);
        let db = db.map_err(|error| folder.failed("open", &error))?;
        Ok(Arc::new(Self { db, folder, blob_check: BlobCheck::default() }))
    }

    /// The column families of the database in `dir`, if there is one.
    pub fn families(dir: &Path) -> Result<Vec<String>> {
        if !crate::files::exists(&dir.join("CURRENT"))? {
            return Ok(Vec::new());
        }
        let folder = Folder { path: dir.to_owned(), discarded: AtomicBool::new(false) };
        DB::list_cf(&Options::default(), dir).map_err(|error| folder.failed("open", &error))
    }

    pub fn drop_family(&mut self, name: &str) -> Result<()> {
        self.db.drop_cf(name).map_err(|error| self.folder.failed("write to", &error))
    }

    /// Changes nothing in the folder.
    pub fn open_to_read(dir: &Path, families: &[&str]) -> Result<Arc<Self>> {
        let folder = Folder { path: dir.to_owned(), discarded: AtomicBool::new(false) };
        let mut options = Options::default();
        options.set_max_open_files(16);
        let db = DB::open_cf_for_read_only(&options, dir, families, false);
        let db = db.map_err(|error| folder.failed("open", &error))?;
        Ok(Arc::new(Self { db, folder, blob_check: BlobCheck::default() }))
    }

    pub fn raw(&self) -> &DB {
        // RocksDB counts every comparison and lookup, unless each thread tells it not to.
        thread_local!(static NO_COUNTERS: () = set_perf_stats(PerfStatsLevel::Disable));
        NO_COUNTERS.with(|()| ());
        &self.db
    }

    pub fn family(&self, name: &str) -> &ColumnFamily {
        self.db.cf_handle(name).expect("a database opens with all its column families")
    }

    pub fn failed(&self, verb: &str, error: &rocksdb::Error) -> Error {
        if error.kind() != ErrorKind::Corruption || error.as_ref().contains(".sst") {
            return self.folder.failed(verb, error);
        }
        self.folder.failed(verb, &format!("{error}{}", self.blob_check.findings(&self.db)))
    }

    pub fn is_discarded(&self) -> bool {
        self.folder.discarded.load(Ordering::Relaxed)
    }

    pub fn discard(&self) {
        self.folder.discarded.store(true, Ordering::Relaxed);
    }
}

struct Folder {
    path: PathBuf,
    discarded: AtomicBool,
}

impl Folder {
    fn failed(&self, verb: &str, error: &impl Display) -> Error {
        Error::internal(format!("cannot {verb} {}: {error}", self.path.display()))
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        if *self.discarded.get_mut()
            && let Err(error) = fs::remove_dir_all(&self.path)
        {
            tracing::warn!("cannot remove {}: {error}", self.path.display());
        }
    }
}

/// A database as it stood at one moment.
pub struct DbSnapshot {
    // Fields drop in order, and each points into the next.
    gets: ReadOptions,
    gets_past_cache: ReadOptions,
    snapshot: rocksdb::Snapshot<'static>,
    db: Arc<Database>,
}

impl DbSnapshot {
    pub fn of(db: &Arc<Database>) -> Self {
        #[expect(unsafe_code)]
        // SAFETY: The snapshot borrows from the `Arc`'s allocation, which does not move and which
        // the field `db` keeps until the snapshot has dropped. No method lets the lifetime out.
        let snapshot = unsafe {
            mem::transmute::<rocksdb::Snapshot<'_>, rocksdb::Snapshot<'static>>(db.db.snapshot())
        };
        let [gets, gets_past_cache] = [true, false].map(|fills_cache| {
            let mut options = ReadOptions::default();
            options.set_snapshot(&snapshot);
            options.fill_cache(fills_cache);
            options
        });
        Self { gets, gets_past_cache, snapshot, db: db.clone() }
    }

    pub fn database(&self) -> &Arc<Database> {
        &self.db
    }

    pub fn get(&self, family: &str, key: &[u8]) -> Result<Option<Bytes>> {
        self.get_with(&self.gets, family, key)
    }

    /// As [`Self::get`], but it adds nothing to the block cache.
    pub fn get_past_cache(&self, family: &str, key: &[u8]) -> Result<Option<Bytes>> {
        self.get_with(&self.gets_past_cache, family, key)
    }

    fn get_with(&self, options: &ReadOptions, family: &str, key: &[u8]) -> Result<Option<Bytes>> {
        match self.db.raw().get_pinned_cf_opt(self.db.family(family), key, options) {
            Ok(row) => Ok(row.as_deref().map(Bytes::copy_from_slice)),
            Err(error) => Err(self.db.failed("read", &error)),
        }
    }

    fn scan_options(&self, range: &KeyRange) -> ReadOptions {
        // Without both bounds, a step could read through deleted rows beyond the range.
        let mut options = ReadOptions::default();
        options.set_iterate_range(&range.start[..]..&range.end[..]);
        options.set_snapshot(&self.snapshot);
        options
    }

    pub fn visit(
        &self,
        family: &str,
        range: KeyRange,
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<ControlFlow<()>>,
    ) -> Result<ControlFlow<()>> {
        if range.is_empty() {
            return Ok(ControlFlow::Continue(()));
        }
        let mut options = self.scan_options(&range);
        options.fill_cache(false);
        let mut cursor = self.db.raw().raw_iterator_cf_opt(self.db.family(family), options);
        cursor.seek_to_first();
        while let Some((key, row)) = cursor.item() {
            if visit(key, row)?.is_break() {
                return Ok(ControlFlow::Break(()));
            }
            cursor.next();
        }
        cursor.status().map(ControlFlow::Continue).map_err(|error| self.db.failed("read", &error))
    }

    pub fn scan(
        &self,
        family: &'static str,
        range: KeyRange,
        direction: Direction,
    ) -> impl Iterator<Item = Result<Row>> {
        self.scan_in(&self.db, family, range, direction)
    }

    /// As [`Self::scan`], but it borrows only the snapshot's database. A cursor that has been made
    /// keeps what it reads by itself.
    pub fn scan_in<'db>(
        &self,
        db: &'db Database,
        family: &'static str,
        range: KeyRange,
        direction: Direction,
    ) -> impl Iterator<Item = Result<Row>> + use<'db> {
        assert!(std::ptr::eq(db, &*self.db), "a snapshot is read in its own database");
        let mut cursor = (!range.is_empty())
            .then(|| db.raw().raw_iterator_cf_opt(db.family(family), self.scan_options(&range)));
        let mut started = false;
        // The cursor moves only when a row is asked for, so that taking one never reads two.
        iter::from_fn(move || {
            let at = cursor.as_mut()?;
            match (mem::replace(&mut started, true), direction) {
                (false, Direction::Forward) => at.seek_to_first(),
                (false, Direction::Backward) => at.seek_to_last(),
                (true, Direction::Forward) => at.next(),
                (true, Direction::Backward) => at.prev(),
            }
            if let Some((key, row)) = at.item() {
                return Some(Ok((Bytes::copy_from_slice(key), Bytes::copy_from_slice(row))));
            }
            let error = cursor.take()?.status().err()?;
            Some(Err(db.failed("read", &error)))
        })
    }
}
