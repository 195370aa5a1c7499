//! Holds a parser to the memory that its input justifies, by counting each thread's allocations.
//! What a C library takes from `malloc`, as zstd does for its contexts, is not seen.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

/// The most memory that a parser may hold at once.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub fixed: usize,
    pub per_byte: usize,
}

impl Budget {
    /// Panics if `parse` goes over the budget for an input of `len` bytes.
    #[track_caller]
    pub fn hold<T>(self, len: usize, parse: impl FnOnce() -> T) -> T {
        let (before, earlier_peak) = (HELD.get(), PEAK.replace(HELD.get()));
        let parsed = parse();
        let used = PEAK.replace(PEAK.get().max(earlier_peak)).abs_diff(before);
        let allowed = self.fixed + self.per_byte * len;
        assert!(used <= allowed, "{len} bytes of input took {used} of memory, over {self:?}");
        parsed
    }
}

thread_local! {
    /// Negative if the thread has freed what others allocated.
    static HELD: Cell<isize> = const { Cell::new(0) };
    static PEAK: Cell<isize> = const { Cell::new(0) };
}

fn count(bytes: isize) {
    HELD.set(HELD.get().wrapping_add(bytes));
    PEAK.set(PEAK.get().max(HELD.get()));
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[allow(unsafe_code)]
// SAFETY: every call goes to the system's allocator unchanged, and counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size().cast_signed());
        // SAFETY: the caller's promises are those that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        count(-layout.size().cast_signed());
        // SAFETY: as above.
        unsafe { System.dealloc(memory, layout) }
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(size.cast_signed() - layout.size().cast_signed());
        // SAFETY: as above.
        unsafe { System.realloc(memory, layout, size) }
    }
}
