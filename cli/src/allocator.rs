//! The allocator, and returning what it no longer needs.
//!
//! mimalloc is fast because each thread has pages of its own for each size. For large blocks those
//! pages are 4 MiB, and batches come in every size and pass between threads. It then holds several
//! times what is in use. So large blocks go to the C library's allocator, which RocksDB uses too. That
//! merges free neighbours, so what one buffer frees serves the next, whatever its size or thread.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::time::Duration;

use mimalloc::MiMalloc;

/// mimalloc keeps blocks up to this size in pages of 512 KiB at most.
const LARGEST_SMALL: usize = 80 << 10;
const RELEASE_INTERVAL: Duration = Duration::from_secs(2);

#[global_allocator]
static ALLOCATOR: BySize = BySize;

struct BySize;

fn is_large(size: usize) -> bool {
    size > LARGEST_SMALL
}

// SAFETY: every call gives a block's present size, so it reaches the allocator that made the block.
unsafe impl GlobalAlloc for BySize {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are passed on, here and below.
        unsafe {
            if is_large(layout.size()) { System.alloc(layout) } else { MiMalloc.alloc(layout) }
        }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        unsafe {
            match is_large(layout.size()) {
                true => System.alloc_zeroed(layout),
                false => MiMalloc.alloc_zeroed(layout),
            }
        }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe {
            match is_large(layout.size()) {
                true => System.dealloc(block, layout),
                false => MiMalloc.dealloc(block, layout),
            }
        }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above. The caller also promises that `size` makes a valid layout.
        unsafe {
            match (is_large(layout.size()), is_large(size)) {
                (true, true) => System.realloc(block, layout, size),
                (false, false) => MiMalloc.realloc(block, layout, size),
                _ => {
                    let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
                    if !moved.is_null() {
                        moved.copy_from_nonoverlapping(block, size.min(layout.size()));
                        self.dealloc(block, layout);
                    }
                    moved
                }
            }
        }
    }
}

// SAFETY: this is its signature in mimalloc.h, and any thread may call it at any time.
unsafe extern "C" {
    safe fn mi_collect(force: bool);
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod glibc {
    use std::ffi::c_int;

    pub const M_TRIM_THRESHOLD: c_int = -1;
    pub const M_MMAP_THRESHOLD: c_int = -3;
    pub const M_ARENA_MAX: c_int = -8;

    // SAFETY: these are their signatures in malloc.h.
    unsafe extern "C" {
        pub fn mallopt(parameter: c_int, value: c_int) -> c_int;
        pub safe fn malloc_trim(pad: usize) -> c_int;
    }
}

/// For a node, before it starts any thread.
pub fn configure() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    for (parameter, value) in [
        // With an arena for each thread, each would keep its own peak.
        (glibc::M_ARENA_MAX, 1),
        // Larger blocks are rare, and would leave the largest holes.
        (glibc::M_MMAP_THRESHOLD, 4 << 20),
        // Freed memory is about to be used again, until `release_now` says otherwise.
        (glibc::M_TRIM_THRESHOLD, 64 << 20),
    ] {
        // SAFETY: no other thread is allocating.
        unsafe { glibc::mallopt(parameter, value) };
    }
}

/// Both allocators return freed memory only in the course of later work, so a node that fell idle
/// after a copy would otherwise keep its peak.
pub async fn release_freed_memory() {
    loop {
        tokio::time::sleep(RELEASE_INTERVAL).await;
        release_now();
    }
}

/// Returns what the process has freed, and what the calling thread keeps for itself.
pub fn release_now() {
    mi_collect(true);
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    glibc::malloc_trim(0);
}

#[cfg(test)]
mod tests {
    use super::*;

    // SAFETY: this is its signature in mimalloc.h, and it only compares the address.
    unsafe extern "C" {
        safe fn mi_is_in_heap_region(address: *const u8) -> bool;
    }

    #[test]
    fn a_buffer_keeps_its_bytes_as_it_moves_to_the_allocator_for_its_size() {
        let mut buffer = Vec::from_iter(0..=u8::MAX);
        for capacity in [LARGEST_SMALL, LARGEST_SMALL + 1, 8 << 20, LARGEST_SMALL, 256] {
            buffer.reserve_exact(capacity - buffer.len());
            buffer.shrink_to(capacity);
            assert_eq!(mi_is_in_heap_region(buffer.as_ptr()), capacity <= LARGEST_SMALL);
            assert!(buffer.iter().copied().eq(0..=u8::MAX));
        }
    }
}
