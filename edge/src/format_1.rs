//! Reading the `log.redb` of format 1, whole or damaged.
//!
//! redb refuses a file that has one bad page, so this walks the B-tree itself, and writes nothing.
//! A damaged branch still leads to each child that matches its pointer, and a damaged leaf still has
//! each row that matches its own checksum.
//!
//! The file has its last two commits. The newer may be unfinished, which looks like damage. A sync
//! mark beside the file counts the writes that were acknowledged, and so tells the two cases apart.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use foreshore_edge_replica::{Config, Format1Log, Storage, migrate_format_1, unpack};
use foreshore_model::{Error, Result};
use foreshore_state::{Row, Table, meta_key};
use foreshore_storage::log::decode_sync_mark;
use redb::StorageBackend;

use crate::platform::Platform;
use crate::state_file::failed;
use crate::state_file::format::{
    Commit, Definition, HEADER_BYTES, Page, Pointer, Widths, without_checksum,
};

/// What a file is renamed to if some of it could not be read.
const DAMAGED: &str = "log.redb.damaged";

/// Moves what the folder `dir` has in `log.redb` to the log. Removing that file is what completes
/// the migration.
pub(crate) fn migrate(
    (platform, dir): (&dyn Platform, &Path),
    storage: &impl Storage,
    config: Config,
) -> Result<()> {
    let (path, mark) = (dir.join("log.redb"), dir.join("log.synced"));
    // No browser has a folder of format 1, so none of this is linked there.
    if cfg!(target_arch = "wasm32")
        || !platform.exists(&path).map_err(|cause| failed(&path, cause))?
    {
        return Ok(());
    }
    let backend = platform.open(&path).map_err(|cause| failed(&path, cause))?;
    let bytes = backend.len().map_err(|cause| failed(&path, cause))?;
    let file = File { backend, bytes, path: path.clone() };
    let synced = read_mark(platform, &mark).map_err(|cause| failed(&mark, cause))?;
    let (root, lost_end) = file.last_commit(synced)?;
    let old = Format1Log { rows: file.rows(root), lost_end };
    let was_whole = migrate_format_1(storage, config, old, platform.wall_clock())?;
    drop(file);
    let removed =
        if was_whole { platform.remove(&path) } else { platform.rename(&path, &dir.join(DAMAGED)) };
    removed.and_then(|()| platform.remove(&mark)).map_err(|cause| failed(&path, cause))
}

/// How many writes are known to have been synced. A mark is empty until the first.
fn read_mark(platform: &dyn Platform, path: &Path) -> Result<u64, redb::Error> {
    let mut halves = [[0; 8]; 2];
    if platform.exists(path)? {
        let mark = platform.open(path)?;
        if mark.len()? >= size_of_val(&halves) as u64 {
            mark.read(0, halves.as_flattened_mut())?;
        }
    }
    Ok(decode_sync_mark(halves))
}

struct File {
    backend: Box<dyn StorageBackend>,
    bytes: u64,
    path: PathBuf,
}

impl File {
    /// The root of the least damaged commit that has the `synced` writes. If none has, it is the one
    /// with the most entries that can be read, with an error that says what may be lost.
    fn last_commit(&self, synced: u64) -> Result<(Option<Pointer>, Option<Error>)> {
        let (mut current, mut behind, counter) = (Vec::new(), Vec::new(), meta_key("writes"));
        for root in self.roots() {
            let (mut rows, mut writes, mut entries) = (self.rows(root), 0_u64, 0_usize);
            for (key, row) in rows.by_ref().flatten() {
                entries += usize::from(Table::Outbox.holds(&key) || Table::Rejected.holds(&key));
                if key == counter {
                    writes = unpack(&row)?;
                }
            }
            match rows.damaged_pages {
                _ if writes < synced => behind.push((Reverse(entries), root)),
                0 => return Ok((root, None)),
                damaged => current.push((damaged, root)),
            }
        }
        if let Some((_, root)) = current.into_iter().min_by_key(|(damaged, _)| *damaged) {
            return Ok((root, None));
        }
        let corrupt = |how| Error::internal(format!("{} is corrupt: {how}", self.path.display()));
        match behind.into_iter().min_by_key(|(entries, _)| *entries) {
            Some((_, root)) => {
                let how =
                    format!("it may have lost writes that were synced; it is kept as {DAMAGED}");
                Ok((root, Some(corrupt(how))))
            }
            None => Err(corrupt(
                "none of its rows can be found; to start without its queued writes, move it out \
                 of the folder"
                    .into(),
            )),
        }
    }

    /// The root of the rows in each commit that says where that is, the newest first.
    fn roots(&self) -> Vec<Option<Pointer>> {
        let root = |commit: Commit| {
            let tables = commit.user_tables?;
            let bytes = self.read(tables)?;
            let page = Page::parse(&bytes[..], Widths::default())?;
            let definition = page.entry(0).filter(|(_, it)| it.len() >= Definition::BYTES)?.1;
            let root = Definition::parse(definition).root;
            (matches(&page, tables) || self.is_intact(root?)).then_some(root)
        };
        let mut header = [0; HEADER_BYTES];
        let commits = self.backend.read(0, &mut header).map(|()| Commit::readable(&header));
        commits.unwrap_or_default().into_iter().filter_map(root).collect()
    }

    fn is_intact(&self, pointer: Pointer) -> bool {
        let bytes = self.read(pointer).unwrap_or_default();
        Page::parse(&bytes[..], Widths::default()).is_some_and(|page| matches(&page, pointer))
    }

    fn read(&self, pointer: Pointer) -> Option<Vec<u8>> {
        let is_within = pointer.offset() + pointer.size() as u64 <= self.bytes;
        let mut page = is_within.then(|| vec![0; pointer.size()])?;
        self.backend.read(pointer.offset(), &mut page).ok().map(|()| page)
    }

    fn rows(&self, root: Option<Pointer>) -> Rows<'_> {
        let ahead = Vec::from_iter(root.map(|pointer| Part::Page { pointer, is_trusted: true }));
        Rows { file: self, ahead, damaged_pages: 0 }
    }
}

/// Half of the checksum is proof enough, and the pointer may be damaged in the other.
fn matches(page: &Page<&[u8]>, pointer: Pointer) -> bool {
    page.checksum().chunks(8).zip(pointer.checksum.chunks(8)).any(|(found, kept)| found == kept)
}

/// The rows of one commit in the order of their keys, with an error wherever some are unreadable.
struct Rows<'a> {
    file: &'a File,
    /// The next is last.
    ahead: Vec<Part>,
    damaged_pages: usize,
}

enum Part {
    /// A pointer in a damaged branch is not trusted: it may lead anywhere, even back.
    Page {
        pointer: Pointer,
        is_trusted: bool,
    },
    Row(Row),
    Unreadable,
}

impl Rows<'_> {
    /// None if nothing in the page can be believed.
    fn parts_of(&mut self, pointer: Pointer, is_trusted: bool) -> Option<Vec<Part>> {
        let bytes = self.file.read(pointer).map(Bytes::from).unwrap_or_default();
        let page = Page::parse(&bytes[..], Widths::default());
        let is_intact = page.as_ref().is_some_and(|page| matches(page, pointer));
        self.damaged_pages += usize::from(!is_intact);
        let page = page.filter(|_| is_intact || is_trusted)?;
        if !page.is_leaf() {
            let child = |pointer| Part::Page { pointer, is_trusted: is_intact };
            // It may be from another commit, and so lack children at either end.
            let doubt = || (!is_intact).then_some(Part::Unreadable).into_iter();
            return Some(doubt().chain(page.children().map(child)).chain(doubt()).collect());
        }
        let row = |index| {
            let (key, stored) = page.entry(index)?;
            let row = without_checksum(key, stored)?;
            Some(Part::Row((bytes.slice_ref(key), bytes.slice_ref(row))))
        };
        let rows = Vec::from_iter((0..page.count).map(|it| row(it).unwrap_or(Part::Unreadable)));
        // A wrong page of sound rows is from another commit, and its entries may have retired.
        let is_stale = !is_intact && rows.iter().all(|it| matches!(it, Part::Row(_)));
        (!is_stale).then_some(rows)
    }
}

impl Iterator for Rows<'_> {
    type Item = Result<Row>;

    fn next(&mut self) -> Option<Result<Row>> {
        loop {
            match self.ahead.pop()? {
                Part::Page { pointer, is_trusted } => {
                    let parts = self.parts_of(pointer, is_trusted);
                    self.ahead.extend(parts.unwrap_or(vec![Part::Unreadable]).into_iter().rev());
                }
                Part::Row(row) => return Some(Ok(row)),
                Part::Unreadable => {
                    return Some(Err(Error::internal(format!(
                        "{} is corrupt: some of its rows cannot be read; it is kept as {DAMAGED}",
                        self.file.path.display()
                    ))));
                }
            }
        }
    }
}
