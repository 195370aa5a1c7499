//! The file as redb sees it, which is only in order to write.
//!
//! A damaged page that redb read could be copied into a new commit under a fresh checksum, or make
//! redb panic while unwinding, which aborts the process. But redb asks for a page by its offset
//! alone, so the [`Backend`] has to find out what should be there.
//!
//! - A page of rows in the last durable commit must lie on the way from the root to its own first
//!   key, with the same offset and checksum. So nothing is remembered about such pages.
//! - A page that has been written since is compared with what was written.
//! - The pages of redb's own small tables are checked and noted at each durable commit.

use std::collections::HashMap;
use std::ops::Bound;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::{fmt, io};

use foldhash::fast::RandomState;
use parking_lot::Mutex;
use redb::{BackendError, StorageBackend};

use super::checked::CheckedFile;
use super::format::{Commit, Definition, HEADER_BYTES, PAGE, Page, Pointer, Widths, corrupt};

/// What redb's reads must find, as of one durable commit and the writes since.
struct Expected {
    commit: Commit,
    rows_root: Option<Pointer>,
    /// The CRC of the [`PAGE`] bytes at each offset, for pages that `rows_root` does not lead to.
    crcs: HashMap<u64, u32, RandomState>,
}

fn crcs(offset: u64, bytes: &[u8]) -> impl Iterator<Item = (u64, u32)> {
    (offset..).step_by(PAGE).zip(bytes.chunks(PAGE).map(crc32fast::hash))
}

impl Expected {
    fn load(file: &CheckedFile, commit: Commit) -> Result<Self, BackendError> {
        let mut expected = Self { commit, rows_root: None, crcs: HashMap::default() };
        let tables = commit.user_tables.ok_or_else(|| corrupt("it has no table"))?;
        // The file has one table.
        expected.add_tree(file, Some(tables), Widths::default(), &mut |expected, table| {
            expected.rows_root = Definition::parse(table).root;
            Ok(())
        })?;
        expected.add_tree(file, commit.system_tables, Widths::default(), &mut |it, table| {
            let Definition { root, widths } = Definition::parse(table);
            it.add_tree(file, root, widths, &mut |_, _| Ok(()))
        })?;
        Ok(expected)
    }

    /// Checks a whole tree, lets redb read it, and passes each of its values to `visit`.
    fn add_tree(
        &mut self,
        file: &CheckedFile,
        root: Option<Pointer>,
        widths: Widths,
        visit: &mut Visitor,
    ) -> Result<(), BackendError> {
        let Some(root) = root else { return Ok(()) };
        let mut bytes = vec![0; root.size()];
        let page = file.read_into(root, widths, &mut bytes)?;
        if page.is_leaf() {
            (0..page.count).try_for_each(|index| visit(self, page.value(index)))?;
        }
        page.children().try_for_each(|child| self.add_tree(file, Some(child), widths, visit))?;
        self.crcs.extend(crcs(root.offset(), &bytes));
        Ok(())
    }

    fn matches(&self, file: &CheckedFile, offset: u64, bytes: &[u8]) -> Result<bool, BackendError> {
        if self.crcs.contains_key(&offset) {
            return Ok(crcs(offset, bytes).all(|(at, crc)| self.crcs.get(&at) == Some(&crc)));
        }
        let Some(page) = Page::parse(bytes, Widths::default()) else { return Ok(false) };
        let (Some(key), Some(mut pointer)) = (page.first_key(), self.rows_root) else {
            return Ok(false);
        };
        while pointer.offset() != offset {
            let above = file.read_cached(pointer)?;
            if above.is_leaf() {
                return Ok(false);
            }
            pointer = above.child(above.position(key));
        }
        Ok(pointer.checksum == page.checksum())
    }
}

type Visitor<'a> = dyn FnMut(&mut Expected, &[u8]) -> Result<(), BackendError> + 'a;

pub struct Backend {
    pub file: CheckedFile,
    /// As it was opened or last written.
    header: Mutex<[u8; HEADER_BYTES]>,
    expected: Mutex<Expected>,
    written_bytes: AtomicU64,
    is_read_only: AtomicBool,
}

impl Backend {
    /// Checks the header and redb's own tables.
    pub fn open(file: CheckedFile) -> Result<Self, BackendError> {
        let mut header = [0; HEADER_BYTES];
        file.buffered.read(0, &mut header).map_err(|cause| file.damaged(cause))?;
        Ok(Self {
            expected: Expected::load(&file, Commit::last(&header)?)?.into(),
            header: header.into(),
            file,
            written_bytes: AtomicU64::new(0),
            is_read_only: AtomicBool::new(false),
        })
    }

    /// The root of the rows, as of the last durable commit.
    pub fn rows_root(&self) -> Option<Pointer> {
        self.expected.lock().rows_root
    }

    /// How much redb has written since the file was opened.
    pub fn written_bytes(&self) -> u64 {
        self.written_bytes.load(Relaxed)
    }

    /// How many pages it holds a checksum for.
    #[cfg(test)]
    pub fn noted_pages(&self) -> usize {
        self.expected.lock().crcs.len()
    }

    /// Keeps the last durable commit the last, whatever redb does from here on.
    pub fn make_read_only(&self) {
        self.is_read_only.store(true, Relaxed);
    }

    fn check_writable(&self) -> io::Result<()> {
        match self.is_read_only.load(Relaxed) {
            true => Err(io::Error::other("an earlier write to it failed")),
            false => Ok(()),
        }
    }
}

/// redb's handle on a [`Backend`].
pub struct Handle(pub Arc<Backend>);

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.file.buffered.file.fmt(f)
    }
}

macro_rules! delegate_to_file {
    ($($name:ident($($argument:ident: $type:ty),*) -> $output:ty;)+) => {$(
        fn $name(&self, $($argument: $type),*) -> Result<$output, BackendError> {
            self.0.file.buffered.file.$name($($argument),*)
        }
    )+};
}

impl StorageBackend for Handle {
    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let Backend { file, header, expected, .. } = &*self.0;
        file.buffered.read(offset, out).map_err(|cause| file.damaged(cause))?;
        let is_intact = match offset {
            0 => header.lock().starts_with(out),
            _ => expected.lock().matches(file, offset, out)?,
        };
        if is_intact { Ok(()) } else { Err(file.mismatch(offset)) }
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), BackendError> {
        let Backend { file, header, expected, written_bytes, .. } = &*self.0;
        self.0.check_writable()?;
        match offset {
            0 => header.lock().copy_from_slice(bytes),
            _ => expected.lock().crcs.extend(crcs(offset, bytes)),
        }
        written_bytes.fetch_add(bytes.len() as u64, Relaxed);
        file.buffered.write(offset, bytes);
        Ok(())
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.0.check_writable()?;
        self.0.file.buffered.set_len(len)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        let Backend { file, header, expected, .. } = &*self.0;
        self.0.check_writable()?;
        file.buffered.sync()?;
        // Not once `commit` has returned, since by then redb has written pages of the next one.
        let (commit, mut expected) = (Commit::last(&header.lock())?, expected.lock());
        if commit != expected.commit {
            *expected = Expected::load(file, commit)?;
        }
        Ok(())
    }

    delegate_to_file! {
        len() -> u64;
        close() -> ();
        try_lock_range(start: Bound<u64>, end: Bound<u64>) -> bool;
        try_lock_shared_range(start: Bound<u64>, end: Bound<u64>) -> bool;
        lock_range(start: Bound<u64>, end: Bound<u64>) -> ();
        lock_shared_range(start: Bound<u64>, end: Bound<u64>) -> ();
        unlock_range(start: Bound<u64>, end: Bound<u64>) -> ();
        query_lock_range(start: Bound<u64>, end: Bound<u64>) -> bool;
    }
}

/// A new file, which has nothing to check yet. It has no locks, since the edge holds its folder's.
#[derive(Debug)]
pub struct Unchecked(pub Box<dyn StorageBackend>);

impl StorageBackend for Unchecked {
    fn len(&self) -> Result<u64, BackendError> {
        self.0.len()
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.0.read(offset, out)
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.0.set_len(len)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        self.0.sync_data()
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), BackendError> {
        self.0.write(offset, bytes)
    }
}
