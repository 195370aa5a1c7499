//! A file that never hands out a damaged page.
//!
//! redb stores a checksum for every page, but compares them only in a check of the whole file. Here
//! a page is read through the pointer that its parent has to it, and is compared with the checksum in
//! that pointer. So each page vouches for its children, and the header for them all.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use redb::BackendError;

use super::buffered::BufferedFile;
use super::format::{PAGE, Page, Pointer, Widths, corrupt};
use super::page_cache::{PageCache, SharedPage};

/// Only pages of a durable commit may be read, since others may still be in the buffer.
pub struct CheckedFile {
    pub buffered: BufferedFile,
    cache: PageCache,
    is_damaged: AtomicBool,
    on_damage: Box<dyn Fn() + Send + Sync>,
}

impl CheckedFile {
    /// `on_damage` is called when damage is first found.
    pub fn new(
        buffered: BufferedFile,
        cache_bytes: usize,
        on_damage: impl Fn() + Send + Sync + 'static,
    ) -> Self {
        let (cache, on_damage) = (PageCache::new(cache_bytes), Box::new(on_damage));
        Self { buffered, cache, is_damaged: AtomicBool::new(false), on_damage }
    }

    /// Reads a page into `buffer`, which has its size. It takes no lock.
    pub fn read_into<'a>(
        &self,
        pointer: Pointer,
        widths: Widths,
        buffer: &'a mut [u8],
    ) -> Result<Page<&'a [u8]>, BackendError> {
        self.fill(pointer.offset(), buffer)?;
        self.check(pointer, Page::parse(&*buffer, widths))
    }

    /// Reads a page of rows from the file, whether or not it is cached.
    pub fn read(&self, pointer: Pointer) -> Result<Page<Vec<u8>>, BackendError> {
        let mut bytes = vec![0; PAGE];
        self.fill(pointer.offset(), &mut bytes)?;
        // Up to half of a larger page is unused.
        let len = Page::used_bytes(&bytes).map_or(pointer.size(), |it| it.min(pointer.size()));
        if len > PAGE {
            bytes.resize(len, 0);
            self.fill(pointer.offset() + PAGE as u64, &mut bytes[PAGE..])?;
        }
        self.check(pointer, Page::parse(bytes, Widths::default()))
    }

    /// A page of rows, by way of the cache.
    pub fn read_cached(&self, pointer: Pointer) -> Result<SharedPage, BackendError> {
        if let Some(page) = self.cache.get(pointer.checksum) {
            return Ok(page);
        }
        let page = Arc::new(self.read(pointer)?);
        self.cache.insert(pointer.checksum, page.clone());
        Ok(page)
    }

    fn fill(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.buffered.file.read(offset, out).map_err(|cause| self.damaged(cause))
    }

    fn check<B: AsRef<[u8]>>(
        &self,
        pointer: Pointer,
        page: Option<Page<B>>,
    ) -> Result<Page<B>, BackendError> {
        let page = page.filter(|page| page.checksum() == pointer.checksum);
        page.ok_or_else(|| self.mismatch(pointer.offset()))
    }

    pub fn mismatch(&self, offset: u64) -> BackendError {
        self.damaged(format_args!("page {} fails its checksum", offset / PAGE as u64))
    }

    /// Any failed read counts: it is a bad sector, or a file that has been cut short.
    pub fn damaged(&self, cause: impl fmt::Display) -> BackendError {
        if !self.is_damaged.swap(true, Relaxed) {
            (self.on_damage)();
        }
        corrupt(cause.to_string()).into()
    }

    pub fn is_damaged(&self) -> bool {
        self.is_damaged.load(Relaxed)
    }
}
