//! One open redb file of rows: its writes, and its snapshots.
//!
//! redb only writes. A snapshot reads the pages itself, and holds a read transaction so that redb does
//! not reuse them. Each row also has a checksum of its own, which detects corruption in memory.
//! redb's panics are caught, because it trusts the sizes in its header, which no checksum covers.

use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use foreshore_edge_replica::EditRef;
use foreshore_model::{Error, Result};
use foreshore_state::{Direction, Edit, KeyRange, Row, Snapshot};
use redb::{Builder, Durability, ReadTransaction, ReadableDatabase};

use super::backend::{Backend, Handle, Unchecked};
use super::format::without_checksum;
use super::piece;
use super::tree::{BranchBudget, Tree};
use crate::platform::Platform;

/// How the error for a damaged page ends.
pub const DAMAGE: &str = "is corrupt: a page cannot be read as it was written";

const LEAST_PIECE_BYTES: usize = 64 << 10;

#[derive(Clone, Copy)]
pub struct Settings {
    /// redb's cache.
    pub write_bytes: usize,
    /// The page cache, for scans and large rows.
    pub cache_bytes: usize,
    /// The branches that gets keep.
    pub branch_bytes: usize,
    /// Large writes are synced bit by bit, so that they do not delay the log's syncs.
    pub is_paced: bool,
}

pub struct Database {
    /// None only while it is dropped.
    redb: Option<redb::Database>,
    pub backend: Arc<Backend>,
    /// For errors.
    path: PathBuf,
    branch_budget: BranchBudget,
    /// How many bytes of pages one transaction dirties.
    piece_bytes: usize,
}

pub fn catch_panic<T>(work: impl FnOnce() -> Result<T, redb::Error>) -> Result<T, redb::Error> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(redb::Error::Corrupted("its structure is invalid".into())))
}

pub fn failed(path: &Path, cause: impl Into<redb::Error>) -> Error {
    Error::internal(format!("{}: {}", path.display(), cause.into()))
}

impl Database {
    /// Makes a file with no rows, in place of any other.
    pub fn create(platform: &dyn Platform, path: &Path) -> Result<(), redb::Error> {
        platform.create(path)?;
        let database = Builder::new().create_with_backend(Unchecked(platform.open(path)?))?;
        let txn = database.begin_write()?;
        txn.open_table(piece::ROWS)?;
        txn.commit()?;
        Ok(database.close()?)
    }

    /// Reads only a few pages, also after a crash. `path` is what errors call the file.
    pub fn open(backend: Backend, path: &Path, settings: Settings) -> Result<Self, redb::Error> {
        let (backend, mut builder) = (Arc::new(backend), Builder::new());
        builder.set_cache_size(settings.write_bytes);
        let redb = catch_panic(|| Ok(builder.create_with_backend(Handle(backend.clone()))?))?;
        Ok(Self {
            redb: Some(redb),
            backend,
            path: path.into(),
            branch_budget: Arc::new(settings.branch_bytes.into()),
            // redb holds dirty pages in half of its cache.
            piece_bytes: (settings.write_bytes / 4).max(LEAST_PIECE_BYTES),
        })
    }

    fn redb(&self) -> &redb::Database {
        self.redb.as_ref().expect("it is open until it is dropped")
    }

    pub fn check_intact(&self) -> Result<()> {
        match self.backend.file.is_damaged() {
            true => Err(Error::internal(format!("{} {DAMAGE}", self.path.display()))),
            false => Ok(()),
        }
    }

    /// Runs `work`, and names the file in any error or panic.
    pub fn attempt<T>(&self, work: impl FnOnce() -> Result<T, redb::Error>) -> Result<T> {
        catch_panic(work).map_err(|cause| self.explain(cause))
    }

    /// No write may be running, and the last must have been durable.
    pub fn snapshot(self: &Arc<Self>) -> Result<FileSnapshot> {
        self.attempt(|| {
            let _reading = self.redb().begin_read()?;
            let tree = Tree::new(&self.backend, &self.branch_budget);
            Ok(FileSnapshot(Arc::new(Commit { _reading, tree, database: self.clone() })))
        })
    }

    /// Atomic, and on the disk when it returns. After a failure the file takes no more writes.
    pub fn write(&self, edits: &[Edit]) -> Result<()> {
        self.commit(&Vec::from_iter(edits.iter().map(EditRef::from)), Durability::Immediate)
    }

    /// As [`Database::write`], but it need not be on the disk until the next one of those is.
    pub fn stage(&self, edits: &[EditRef]) -> Result<()> {
        self.commit(edits, Durability::None)
    }

    fn commit(&self, edits: &[EditRef], durability: Durability) -> Result<()> {
        self.check_intact()?;
        let committed = self.attempt(|| self.commit_in_pieces(edits, durability));
        // Otherwise closing would make the finished pieces durable.
        committed.inspect_err(|_| self.backend.make_read_only())
    }

    /// When a transaction dirties more pages than redb's cache holds, redb writes them, reads them
    /// back for their checksums, and writes them again. So a large write is made as several small
    /// transactions. Only the last can be durable, and no snapshot is taken between them.
    fn commit_in_pieces<'a>(
        &self,
        mut edits: &'a [EditRef<'a>],
        durability: Durability,
    ) -> Result<(), redb::Error> {
        loop {
            let mut txn = self.redb().begin_write()?;
            edits = piece::apply(&txn, edits, self.piece_bytes)?;
            if edits.is_empty() && matches!(durability, Durability::Immediate) {
                // It costs a second sync, and spares the start after a crash a walk of the file.
                txn.set_quick_repair(true);
                return Ok(txn.commit()?);
            }
            txn.set_durability(Durability::None)?;
            txn.commit()?;
            self.backend.file.buffered.spill_if_over(self.piece_bytes / 2)?;
            if edits.is_empty() {
                return Ok(());
            }
        }
    }

    /// The row in a stored value.
    fn row<'a>(&self, key: &[u8], stored: &'a [u8]) -> Result<&'a [u8]> {
        without_checksum(key, stored).ok_or_else(|| {
            Error::internal(format!(
                "{} is corrupt: a row fails its checksum; if the edge runs, try `verify --repair`",
                self.path.display()
            ))
        })
    }

    fn explain(&self, cause: impl Into<redb::Error>) -> Error {
        self.check_intact().err().unwrap_or_else(|| failed(&self.path, cause))
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        // Closing reads and writes pages. Every durable write is on the disk already, and the next
        // start names any damage.
        catch_unwind(AssertUnwindSafe(|| drop(self.redb.take()))).ok();
    }
}

/// The rows as of one commit. While it lives, the file stays open and cannot reuse their pages.
#[derive(Clone)]
pub struct FileSnapshot(Arc<Commit>);

struct Commit {
    _reading: ReadTransaction,
    tree: Tree,
    database: Arc<Database>,
}

impl FileSnapshot {
    pub(super) fn database(&self) -> &Arc<Database> {
        &self.0.database
    }

    pub(super) fn with_tree<T>(
        &self,
        read: impl FnOnce(&Tree) -> Result<T, redb::BackendError>,
    ) -> Result<T> {
        self.0.database.attempt(|| Ok(read(&self.0.tree)?))
    }
}

impl Snapshot for FileSnapshot {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        let Commit { tree, database, .. } = &*self.0;
        let found = tree.get(key, |stored| database.row(key, stored).map(Bytes::copy_from_slice));
        found.map_err(|cause| database.explain(cause))?.transpose()
    }

    fn scan(&self, range: KeyRange, direction: Direction) -> impl Iterator<Item = Result<Row>> {
        let Commit { tree, database, .. } = &*self.0;
        let mut cursor = tree.scan(range, direction);
        std::iter::from_fn(move || {
            let pair = cursor.advance().map_err(|cause| database.explain(cause)).transpose()?;
            Some(pair.and_then(|(key, stored)| {
                let row = database.row(key, stored)?;
                Ok((Bytes::copy_from_slice(key), Bytes::copy_from_slice(row)))
            }))
        })
    }

    fn visit(
        &self,
        range: KeyRange,
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let (Commit { tree, database, .. }, mut outcome) = (&*self.0, Ok(()));
        let read = tree.visit(&range, &mut |key, stored| {
            database.row(key, stored).and_then(|row| visit(key, row)).unwrap_or_else(|error| {
                outcome = Err(error);
                ControlFlow::Break(())
            })
        });
        read.map_err(|cause| database.explain(cause)).and(outcome)
    }
}
