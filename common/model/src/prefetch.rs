//! Overlapping the processor's cache misses, which are most of what a lookup costs.
#![allow(unsafe_code)]

const CACHE_LINE: usize = 64;

/// Asks for the memory of `values` ahead of its use.
#[inline(always)]
pub fn prefetch<T>(values: &[T]) {
    for offset in (0..size_of_val(values)).step_by(CACHE_LINE) {
        let line = values.as_ptr().cast::<i8>().wrapping_add(offset);
        // SAFETY: a prefetch is a hint, which reads nothing and never faults.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(line)
        };
        // SAFETY: as above.
        #[cfg(target_arch = "aarch64")]
        unsafe {
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) line, options(nostack, readonly))
        };
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let _ = line;
    }
}
