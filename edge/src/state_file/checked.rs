//! A file that never hands out a damaged page.
//!
//! redb stores a checksum for every page, but compares them only in a check of the whole file. A
//! damaged page that it read could hide a row, or make it panic while unwinding, which aborts the
//! process. So [`CheckedFile`] sits beneath it and compares them as pages are read.
//!
//! redb reaches a page only through its parent. Opening therefore checks just the header and redb's
//! own small tables, which vouch for the root of the rows. Each branch that passes then vouches for
//! its children. A page that has been written since is compared with what was written.

use std::ops::Bound;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::{fmt, io};

use parking_lot::Mutex;
use redb::{BackendError, StorageBackend};

use super::buffered::BufferedFile;
use super::format::{
    Checksum, Commit, Definition, HEADER_BYTES, PAGE, Page, Pointer, Widths, corrupt,
};

/// What redb's next read of a page must find.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Expected {
    /// Nothing that has been read points to it.
    #[default]
    Nothing,
    /// A page of rows whose checksum starts with these bytes.
    Rows([u8; 4]),
    /// [`PAGE`] bytes with this CRC.
    Bytes(u32),
}

impl Expected {
    fn rows(checksum: Checksum) -> Self {
        Self::Rows(*checksum.first_chunk().expect("it is longer"))
    }

    fn bytes(page: &[u8]) -> Self {
        Self::Bytes(crc32fast::hash(page))
    }
}

/// By page number. It takes two bytes for each KiB of the file.
#[derive(Default)]
struct Expectations(Vec<Expected>);

impl Expectations {
    fn at(&mut self, offset: u64) -> &mut Expected {
        let page = (offset / PAGE as u64) as usize;
        if page >= self.0.len() {
            self.0.resize(page + 1, Expected::Nothing);
        }
        &mut self.0[page]
    }

    fn add_pointer(&mut self, pointer: Pointer) {
        if let unknown @ Expected::Nothing = self.at(pointer.offset()) {
            *unknown = Expected::rows(pointer.checksum);
        }
    }
}

pub struct CheckedFile {
    pub buffered: BufferedFile,
    expected: Mutex<Expectations>,
    /// As it was opened or last written.
    header: Mutex<[u8; HEADER_BYTES]>,
    written_bytes: AtomicU64,
    is_damaged: AtomicBool,
    is_read_only: AtomicBool,
    on_damage: Box<dyn Fn() + Send + Sync>,
}

impl CheckedFile {
    /// For a file that has yet to be written.
    pub fn empty(buffered: BufferedFile) -> Self {
        Self {
            buffered,
            expected: Mutex::default(),
            header: Mutex::new([0; HEADER_BYTES]),
            written_bytes: AtomicU64::new(0),
            is_damaged: AtomicBool::new(false),
            is_read_only: AtomicBool::new(false),
            on_damage: Box::new(|| ()),
        }
    }

    /// `on_damage` is called when damage is first found.
    pub fn open(
        buffered: BufferedFile,
        on_damage: impl Fn() + Send + Sync + 'static,
    ) -> Result<Self, BackendError> {
        let mut file = Self { on_damage: Box::new(on_damage), ..Self::empty(buffered) };
        file.buffered.read(0, file.header.get_mut()).map_err(|cause| file.damaged(cause))?;
        let commit = Commit::last(file.header.get_mut())?;
        file.trust_tree(commit.user_tables, Widths::default(), &mut |_| Ok(()))?;
        file.trust_tree(commit.system_tables, Widths::default(), &mut |table| {
            let Definition { root, widths } = Definition::parse(table);
            file.trust_tree(root, widths, &mut |_| Ok(()))
        })?;
        file.rows_root()?.into_iter().for_each(|root| file.expected.lock().add_pointer(root));
        Ok(file)
    }

    /// Checks a whole tree, lets redb read it, and passes each of its values to `visit`.
    fn trust_tree(
        &self,
        root: Option<Pointer>,
        widths: Widths,
        visit: &mut dyn FnMut(&[u8]) -> Result<(), BackendError>,
    ) -> Result<(), BackendError> {
        let Some(root) = root else { return Ok(()) };
        let mut bytes = vec![0; root.size()];
        let page = self.read_page(root, widths, &mut bytes)?;
        match page.is_leaf() {
            true => (0..page.count).try_for_each(|index| visit(page.value(index)))?,
            false => page.children().try_for_each(|it| self.trust_tree(Some(it), widths, visit))?,
        }
        self.expect_bytes(root.offset(), &bytes);
        Ok(())
    }

    fn expect_bytes(&self, offset: u64, bytes: &[u8]) {
        for (offset, page) in (offset..).step_by(PAGE).zip(bytes.chunks(PAGE)) {
            let expected = Expected::bytes(page);
            *self.expected.lock().at(offset) = expected;
        }
    }

    /// The root of the file's one table, as of the last durable commit. No write may be running.
    pub fn rows_root(&self) -> Result<Option<Pointer>, BackendError> {
        let tables = Commit::last(&self.header.lock())?.user_tables;
        let tables = tables.ok_or_else(|| corrupt("it has no table"))?;
        let mut bytes = vec![0; tables.size()];
        Ok(Definition::parse(self.read_page(tables, Widths::default(), &mut bytes)?.value(0)).root)
    }

    /// Reads a page of a durable commit into `buffer`, which has its size. It takes no lock.
    pub fn read_page<'a>(
        &self,
        pointer: Pointer,
        widths: Widths,
        buffer: &'a mut [u8],
    ) -> Result<Page<'a>, BackendError> {
        self.buffered.file.read(pointer.offset(), buffer).map_err(|cause| self.damaged(cause))?;
        let page = Page::parse(buffer, widths).filter(|page| page.checksum() == pointer.checksum);
        page.ok_or_else(|| self.mismatch(pointer.offset()))
    }

    fn is_as_expected(&self, offset: u64, bytes: &[u8]) -> bool {
        let expected = |offset| *self.expected.lock().at(offset);
        let first = expected(offset);
        if !matches!(first, Expected::Rows(_)) {
            let mut pages = (offset..).step_by(PAGE).zip(bytes.chunks(PAGE));
            return pages.all(|(offset, page)| expected(offset) == Expected::bytes(page));
        }
        let page = Page::parse(bytes, Widths::default());
        let Some(page) = page.filter(|page| Expected::rows(page.checksum()) == first) else {
            return false;
        };
        let mut expected = self.expected.lock();
        page.children().for_each(|child| expected.add_pointer(child));
        true
    }

    fn mismatch(&self, offset: u64) -> BackendError {
        self.damaged(format_args!("page {} fails its checksum", offset / PAGE as u64))
    }

    /// Any failed read counts: it is a bad sector, or a file that has been cut short.
    fn damaged(&self, cause: impl fmt::Display) -> BackendError {
        if !self.is_damaged.swap(true, Relaxed) {
            (self.on_damage)();
        }
        corrupt(cause.to_string()).into()
    }

    pub fn is_damaged(&self) -> bool {
        self.is_damaged.load(Relaxed)
    }

    /// How much redb has written since the file was opened.
    pub fn written_bytes(&self) -> u64 {
        self.written_bytes.load(Relaxed)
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

/// redb's handle on a [`CheckedFile`].
pub struct Backend(pub Arc<CheckedFile>);

impl fmt::Debug for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.buffered.file.fmt(f)
    }
}

macro_rules! delegate_to_file {
    ($($name:ident($($argument:ident: $type:ty),*) -> $output:ty;)+) => {$(
        fn $name(&self, $($argument: $type),*) -> Result<$output, BackendError> {
            self.0.buffered.file.$name($($argument),*)
        }
    )+};
}

impl StorageBackend for Backend {
    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let file = &self.0;
        file.buffered.read(offset, out).map_err(|cause| file.damaged(cause))?;
        let is_intact = match offset {
            0 => file.header.lock().starts_with(out),
            _ => file.is_as_expected(offset, out),
        };
        if is_intact { Ok(()) } else { Err(file.mismatch(offset)) }
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), BackendError> {
        let file = &self.0;
        file.check_writable()?;
        match offset {
            0 => file.header.lock().copy_from_slice(bytes),
            _ => file.expect_bytes(offset, bytes),
        }
        file.written_bytes.fetch_add(bytes.len() as u64, Relaxed);
        file.buffered.write(offset, bytes);
        Ok(())
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        self.0.check_writable()?;
        self.0.expected.lock().0.truncate((len / PAGE as u64) as usize);
        self.0.buffered.set_len(len)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        self.0.check_writable()?;
        self.0.buffered.sync()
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
