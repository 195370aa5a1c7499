//! The row cache's memory in a browser, which has no mappings: blocks from the heap.

use std::ops::{Deref, DerefMut};

pub(super) const BLOCK_BYTES: usize = 32 << 10;

pub(super) struct Arena;

impl Arena {
    /// Its users keep to `max_bytes` by themselves.
    pub fn new(_max_bytes: usize) -> Self {
        Self
    }

    /// A block of zeros. None if the module has no memory to give.
    pub fn take(&self) -> Option<Block> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(BLOCK_BYTES).ok()?;
        bytes.resize(BLOCK_BYTES, 0);
        bytes.try_into().ok().map(Block)
    }

    /// Each block frees itself.
    pub fn reset(&self) {}
}

pub(super) struct Block(Box<[u8; BLOCK_BYTES]>);

impl Deref for Block {
    type Target = [u8; BLOCK_BYTES];

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for Block {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}
