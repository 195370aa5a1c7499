//! Overlapping the processor's cache misses, which are most of what a get costs.

const CACHE_LINE: usize = 64;

/// Starts to load all of `items`. A search or a copy would wait for one cache line after another.
#[inline]
pub fn prefetch<T: Copy>(items: &[T]) {
    for item in items.iter().step_by(CACHE_LINE / size_of::<T>()) {
        std::hint::black_box(*item);
    }
}
