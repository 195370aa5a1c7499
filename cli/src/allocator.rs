//! The allocator, and returning what it no longer needs.

use std::time::Duration;

#[global_allocator]
static ALLOCATOR: experiment::Split = experiment::Split;

const RELEASE_INTERVAL: Duration = Duration::from_secs(2);

// SAFETY: this is its signature in mimalloc.h, and any thread may call it at any time.
#[allow(unsafe_code)]
unsafe extern "C" {
    safe fn mi_collect(force: bool);
}

/// mimalloc returns freed memory only in the course of later work, so a node that fell idle after a
/// copy would otherwise keep its peak.
pub async fn release_freed_memory() {
    experiment::start();
    loop {
        tokio::time::sleep(RELEASE_INTERVAL).await;
        release_now();
    }
}

/// Returns what the process has freed, and what the calling thread keeps for itself.
pub fn release_now() {
    mi_collect(true);
}

// EXPERIMENT: all that follows.
#[allow(unsafe_code, clippy::all, clippy::pedantic, clippy::undocumented_unsafe_blocks)]
pub mod experiment {
    use std::alloc::{GlobalAlloc, Layout, System};
    use std::ffi::{CStr, c_char};
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use mimalloc::MiMalloc;

    unsafe extern "C" {
        fn getenv(name: *const c_char) -> *const c_char;
        fn atol(text: *const c_char) -> isize;
        fn madvise(at: usize, len: usize, advice: i32) -> i32;
        fn malloc_trim(pad: usize) -> i32;
    }

    pub struct Split;
    static LARGE: AtomicUsize = AtomicUsize::new(0);

    fn var(name: &CStr) -> Option<usize> {
        let text = unsafe { getenv(name.as_ptr()) };
        (!text.is_null()).then(|| unsafe { atol(text) } as usize)
    }

    #[cold]
    fn decide(size: usize) -> bool {
        if LARGE.load(Relaxed) == 0 {
            LARGE.store(var(c"FSX_LARGE").unwrap_or(usize::MAX), Relaxed);
        }
        size >= LARGE.load(Relaxed)
    }

    #[inline]
    fn is_large(size: usize) -> bool {
        size >= LARGE.load(Relaxed) && decide(size)
    }

    unsafe impl GlobalAlloc for Split {
        #[inline]
        unsafe fn alloc(&self, l: Layout) -> *mut u8 {
            unsafe { if is_large(l.size()) { System.alloc(l) } else { MiMalloc.alloc(l) } }
        }
        #[inline]
        unsafe fn alloc_zeroed(&self, l: Layout) -> *mut u8 {
            unsafe {
                if is_large(l.size()) { System.alloc_zeroed(l) } else { MiMalloc.alloc_zeroed(l) }
            }
        }
        #[inline]
        unsafe fn dealloc(&self, p: *mut u8, l: Layout) {
            unsafe {
                if is_large(l.size()) { System.dealloc(p, l) } else { MiMalloc.dealloc(p, l) }
            }
        }
        #[inline]
        unsafe fn realloc(&self, p: *mut u8, l: Layout, size: usize) -> *mut u8 {
            unsafe {
                match (is_large(l.size()), is_large(size)) {
                    (true, true) => System.realloc(p, l, size),
                    (false, false) => MiMalloc.realloc(p, l, size),
                    _ => {
                        let new = self.alloc(Layout::from_size_align_unchecked(size, l.align()));
                        new.copy_from_nonoverlapping(p, size.min(l.size()));
                        self.dealloc(p, l);
                        new
                    }
                }
            }
        }
    }

    pub fn start() {
        if var(c"FSX_THP").is_some() {
            let at = Box::leak(Box::new(0u64)) as *mut u64 as usize & !((2 << 20) - 1);
            unsafe { madvise(at, 960 << 20, 14) };
        }
        if let Some(ms) = var(c"FSX_TRIM") {
            std::thread::spawn(move || {
                loop {
                    std::thread::sleep(std::time::Duration::from_millis(ms as u64));
                    unsafe { malloc_trim(0) };
                }
            });
        }
    }
}
