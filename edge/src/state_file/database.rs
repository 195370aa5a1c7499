//! One open redb file of rows: its writes, and its snapshots.
//!
//! Each row is stored with a checksum of its own, which also detects corruption in redb's cache.
//! redb's panics are caught, because it trusts the sizes in its header, which no checksum covers.

use std::ops::Bound;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::{Error, Result};
use foreshore_state::{Direction, Edit, KeyRange, Row, Snapshot};
use redb::{Builder, Durability, ReadOnlyTable, ReadableDatabase, ReadableTable, TableDefinition};

use super::buffered::BufferedFile;
use super::checked::{Backend, CheckedFile};
use super::format::PAGE;
use super::tree::{BranchBudget, Lookup, Tree};
use crate::platform::Platform;

type Raw = &'static [u8];
type Table<'txn> = redb::Table<'txn, Raw, Raw>;
const ROWS: TableDefinition<Raw, Raw> = TableDefinition::new("rows");

/// How the error for a damaged page ends.
pub const DAMAGE: &str = "is corrupt: a page cannot be read as it was written";

/// This many ascending puts with no stored row among them are worth a cursor.
const LEAST_RUN: usize = 32;
/// What an edit outside such a run may dirty beyond its own bytes: a leaf, and its split.
const EDIT_BYTES: usize = 2 * PAGE;
const LEAST_PIECE_BYTES: usize = 64 << 10;

#[derive(Clone, Copy)]
pub struct Settings {
    /// redb's cache, for scans and writes.
    pub cache_bytes: usize,
    /// The branches that gets keep.
    pub branch_bytes: usize,
    /// Large writes are synced bit by bit, so that they do not delay the log's syncs.
    pub is_paced: bool,
}

pub struct Database {
    /// None only while it is dropped.
    redb: Option<redb::Database>,
    pub file: Arc<CheckedFile>,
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

/// The row as it is stored: followed by the CRC of its key and itself.
fn with_checksum<'a>(key: &[u8], row: &[u8], buffer: &'a mut Vec<u8>) -> &'a [u8] {
    buffer.clear();
    buffer.extend_from_slice(key);
    buffer.extend_from_slice(row);
    buffer.extend(crc32fast::hash(buffer).to_le_bytes());
    &buffer[key.len()..]
}

/// The reverse of [`with_checksum`].
fn without_checksum(path: &Path, key: &[u8], stored: &[u8]) -> Result<Bytes> {
    let is_intact = |(row, checksum): &(&[u8], &[u8; 4])| {
        let mut crc = crc32fast::Hasher::new();
        crc.update(key);
        crc.update(row);
        crc.finalize().to_le_bytes() == **checksum
    };
    let row = stored.split_last_chunk().filter(is_intact);
    row.map(|(row, _)| Bytes::copy_from_slice(row)).ok_or_else(|| {
        Error::internal(format!(
            "{} is corrupt: a row fails its checksum; if the edge runs, try `verify --repair`",
            path.display()
        ))
    })
}

impl Database {
    /// Makes a file with no rows, in place of any other.
    pub fn create(platform: &dyn Platform, path: &Path) -> Result<(), redb::Error> {
        platform.create(path)?;
        let file = CheckedFile::empty(BufferedFile::new(platform.open(path)?, false));
        let database = Builder::new().create_with_backend(Backend(Arc::new(file)))?;
        let txn = database.begin_write()?;
        txn.open_table(ROWS)?;
        txn.commit()?;
        Ok(database.close()?)
    }

    /// Reads only a few pages, also after a crash. `path` is what errors call the file.
    pub fn open(file: CheckedFile, path: &Path, settings: Settings) -> Result<Self, redb::Error> {
        let (file, mut builder) = (Arc::new(file), Builder::new());
        builder.set_cache_size(settings.cache_bytes);
        let redb = catch_panic(|| Ok(builder.create_with_backend(Backend(file.clone()))?))?;
        Ok(Self {
            redb: Some(redb),
            file,
            path: path.into(),
            branch_budget: Arc::new(settings.branch_bytes.into()),
            // redb holds dirty pages in half of its cache.
            piece_bytes: (settings.cache_bytes / 4).max(LEAST_PIECE_BYTES),
        })
    }

    fn redb(&self) -> &redb::Database {
        self.redb.as_ref().expect("it is open until it is dropped")
    }

    pub fn check_intact(&self) -> Result<()> {
        match self.file.is_damaged() {
            true => Err(Error::internal(format!("{} {DAMAGE}", self.path.display()))),
            false => Ok(()),
        }
    }

    /// Runs `work`, and names the file in any error or panic.
    pub fn attempt<T>(&self, work: impl FnOnce() -> Result<T, redb::Error>) -> Result<T> {
        catch_panic(work).or_else(|cause| self.check_intact().and(Err(failed(&self.path, cause))))
    }

    /// No write may be running.
    pub fn snapshot(self: &Arc<Self>) -> Result<FileSnapshot> {
        self.attempt(|| {
            let rows = self.redb().begin_read()?.open_table(ROWS)?;
            let tree = Tree::new(&self.file, &self.branch_budget)?;
            Ok(FileSnapshot(Arc::new(Commit { rows, tree, database: self.clone() })))
        })
    }

    /// Atomic, and on the disk when it returns. After a failure the file takes no more writes.
    pub fn write(&self, edits: &[Edit]) -> Result<()> {
        self.check_intact()?;
        // Otherwise closing would make the finished pieces durable.
        self.attempt(|| self.write_in_pieces(edits)).inspect_err(|_| self.file.make_read_only())
    }

    /// When a transaction dirties more pages than redb's cache holds, redb writes them, reads them
    /// back for their checksums, and writes them again. So a large write is made as several small
    /// transactions. Only the last is durable, and no snapshot is taken between them.
    fn write_in_pieces(&self, mut edits: &[Edit]) -> Result<(), redb::Error> {
        loop {
            let mut txn = self.redb().begin_write()?;
            let piece = Piece { edits, room: self.piece_bytes, stored: Vec::new() };
            edits = piece.apply(&mut txn.open_table(ROWS)?)?;
            if edits.is_empty() {
                // It costs a second sync, and spares the start after a crash a walk of the file.
                txn.set_quick_repair(true);
                return Ok(txn.commit()?);
            }
            txn.set_durability(Durability::None)?;
            txn.commit()?;
            if self.file.buffered.buffered_bytes() >= self.piece_bytes / 2 {
                self.file.buffered.spill()?;
            }
        }
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        // Closing reads and writes pages. Every write is on the disk already, and the next start
        // names any damage.
        catch_unwind(AssertUnwindSafe(|| drop(self.redb.take()))).ok();
    }
}

/// The edits that are left, and how many bytes of pages this transaction may still dirty.
struct Piece<'a> {
    edits: &'a [Edit],
    room: usize,
    stored: Vec<u8>,
}

impl<'a> Piece<'a> {
    /// Returns the edits that there was no room for.
    fn apply(mut self, rows: &mut Table) -> Result<&'a [Edit], redb::Error> {
        while !self.edits.is_empty() && self.room > 0 {
            let run =
                Vec::from_iter(ascending_puts(self.edits).take(LEAST_RUN).map(|(key, _)| key));
            if let (LEAST_RUN, [first, .., last]) = (run.len(), &run[..]) {
                let next = rows.range(*first..)?.next().transpose()?;
                let end = next.map(|(key, _)| key.value().to_vec());
                if end.as_deref().is_none_or(|end| *last < end) {
                    self.fill_gap(rows, first, end.as_deref())?;
                    continue;
                }
            }
            for _ in 0..run.len().max(1) {
                if self.room > 0 {
                    self.apply_one(rows)?;
                }
            }
        }
        Ok(self.edits)
    }

    fn advance(&mut self, dirtied: usize) {
        (self.edits, self.room) = (&self.edits[1..], self.room.saturating_sub(dirtied));
    }

    fn apply_one(&mut self, rows: &mut Table) -> Result<(), redb::Error> {
        self.stored.clear();
        match &self.edits[0] {
            Edit::Put(key, row) => {
                rows.insert(&key[..], with_checksum(key, row, &mut self.stored))?;
            }
            Edit::Delete(key) => drop(rows.remove(&key[..])?),
            Edit::Clear(range) if range.is_empty() => {}
            Edit::Clear(range) => rows.retain_in(&range.start[..]..&range.end[..], |_, _| false)?,
        }
        self.advance(EDIT_BYTES + self.stored.len());
        Ok(())
    }

    /// Makes the ascending puts from `start` up to `end`, between which there is no row, as in a
    /// copy. A cursor builds full pages, whereas each insert would descend the tree and rewrite one.
    fn fill_gap(
        &mut self,
        rows: &mut Table,
        start: &[u8],
        end: Option<&[u8]>,
    ) -> Result<(), redb::Error> {
        let mut cursor = rows.lower_bound_mut(Bound::Included(start))?;
        for (key, row) in ascending_puts(self.edits) {
            if self.room == 0 || end.is_some_and(|end| key >= end) {
                break;
            }
            cursor.insert_before(key, with_checksum(key, row, &mut self.stored))?;
            self.advance(self.stored.len());
        }
        Ok(cursor.close()?)
    }
}

/// The keys and rows of the leading edits, for as long as they are puts of ascending keys.
fn ascending_puts(edits: &[Edit]) -> impl Iterator<Item = (&[u8], &[u8])> {
    edits.iter().scan(None, |last, edit| match edit {
        Edit::Put(key, row) if last.replace(key) < Some(key) => Some((&key[..], &row[..])),
        _ => None,
    })
}

/// The rows as of one commit. While it lives, the file stays open and cannot reuse their pages.
#[derive(Clone)]
pub struct FileSnapshot(Arc<Commit>);

struct Commit {
    rows: ReadOnlyTable<Raw, Raw>,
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
        let Commit { rows, tree, database } = &*self.0;
        let row = |stored: &[u8]| without_checksum(&database.path, key, stored);
        let found = database.attempt(|| {
            Ok(match tree.get(key, row)? {
                Lookup::Found(row) => Some(row),
                Lookup::Absent => None,
                Lookup::LargePage => rows.get(key)?.map(|stored| row(stored.value())),
            })
        });
        found?.transpose()
    }

    fn scan(&self, range: KeyRange, direction: Direction) -> impl Iterator<Item = Result<Row>> {
        let Commit { rows, database, .. } = &*self.0;
        let open = || database.attempt(|| Ok(rows.range(&range.start[..]..&range.end[..])?));
        let (found, failure) = match (!range.is_empty()).then(open).transpose() {
            Ok(found) => (found, None),
            Err(cause) => (None, Some(Err(cause))),
        };
        let mut walk = found.map(|found| direction.walk(found));
        failure.into_iter().chain(std::iter::from_fn(move || {
            let step = database.attempt(|| {
                let Some((key, row)) = walk.as_mut().and_then(Iterator::next).transpose()? else {
                    return Ok(None);
                };
                let row = without_checksum(&database.path, key.value(), row.value());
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
