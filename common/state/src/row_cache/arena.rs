//! The row cache's memory: blocks that are cut in order from large mappings.
//!
//! A get touches memory at random, so with small pages each touch also waits for the page table, and
//! under a hypervisor for two. Huge pages spare it that, but are resident whole. So all shards take
//! their blocks from one arena, which has only one huge page that is partly used.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use memmap2::{MmapMut, MmapRaw};
use parking_lot::Mutex;

pub(super) const BLOCK_BYTES: usize = 32 << 10;
/// The first mapping has small pages, so that a cache with few rows takes little memory.
const FIRST_MAPPING_BYTES: usize = 4 << 20;
const MAPPING_BYTES: usize = 32 << 20;

pub(super) struct Arena {
    max_bytes: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The newest mapping, and the offset of its next block.
    open: Option<(Arc<MmapRaw>, usize)>,
    mapped_bytes: usize,
}

impl Arena {
    /// Its users keep to `max_bytes` by themselves.
    pub fn new(max_bytes: usize) -> Self {
        Self { max_bytes, state: Mutex::default() }
    }

    /// A block of zeros. None if the system has no memory to give.
    pub fn take(&self) -> Option<Block> {
        let State { open, mapped_bytes } = &mut *self.state.lock();
        if open.as_ref().is_none_or(|(mapping, next)| *next == mapping.len()) {
            let is_first = *mapped_bytes == 0;
            let most = if is_first { FIRST_MAPPING_BYTES } else { MAPPING_BYTES };
            let bytes = self.max_bytes.saturating_sub(*mapped_bytes).clamp(1, most);
            let mapping = MmapMut::map_anon(bytes.next_multiple_of(BLOCK_BYTES)).ok()?;
            #[cfg(target_os = "linux")]
            if !is_first {
                // A hint, which a kernel without huge pages refuses.
                mapping.advise(memmap2::Advice::HugePage).ok();
            }
            *mapped_bytes += mapping.len();
            *open = Some((Arc::new(mapping.into()), 0));
        }
        let (mapping, next) = open.as_mut()?;
        let bytes = NonNull::new(mapping.as_mut_ptr().wrapping_add(*next).cast())?;
        *next += BLOCK_BYTES;
        Some(Block { bytes, _mapping: mapping.clone() })
    }

    /// Starts anew. Each mapping is freed with the last of its blocks.
    pub fn reset(&self) {
        *self.state.lock() = State::default();
    }
}

/// A part of a mapping that no other block has, and that nothing else refers to.
pub(super) struct Block {
    bytes: NonNull<[u8; BLOCK_BYTES]>,
    _mapping: Arc<MmapRaw>,
}

// SAFETY: it owns its bytes, as a `Box` does.
unsafe impl Send for Block {}

impl Deref for Block {
    type Target = [u8; BLOCK_BYTES];

    #[inline]
    fn deref(&self) -> &Self::Target {
        // SAFETY: the bytes lie within a writable mapping that `self` keeps, and are its alone.
        unsafe { self.bytes.as_ref() }
    }
}

impl DerefMut for Block {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        // SAFETY: as above.
        unsafe { self.bytes.as_mut() }
    }
}
