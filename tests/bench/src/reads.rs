//! Random reads of ordered items, made in advance so that asking and checking cost next to nothing.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use foreshore::{Db, Item};

use crate::items::{VALUE_BYTES, ordered_id, value};
use crate::load::{repeat, warm_up};

const ID_BYTES: usize = 16;
const CHECKED_BYTES: usize = 8;
const MOST_READS: u64 = 16_000_000;
const MOST_WARMING_READS: u64 = 4_000_000;
const READS_PER_CLOCK_CHECK: u32 = 256;

#[derive(Clone, Copy)]
pub struct Read<'a> {
    id: &'a str,
    start: [u8; CHECKED_BYTES],
}

impl<'a> Read<'a> {
    pub fn id(self) -> &'a str {
        self.id
    }

    pub fn check(self, value: &[u8]) {
        let is_right = value.len() == VALUE_BYTES && value.starts_with(&self.start);
        assert!(is_right, "item {} has the wrong value", self.id);
    }

    pub fn check_item(self, found: foreshore::Result<Option<Item>>) {
        self.check(&found.expect("the get is answered").expect("the item is there").value);
    }

    pub async fn from(self, db: &Db, ns: &str) {
        self.check_item(db.get(ns, self.id, "").await);
    }
}

/// They repeat without end. Both lists are read in order, so they stay out of the stores' way in
/// the processor's caches.
pub struct Reads {
    ids: String,
    starts: Vec<[u8; CHECKED_BYTES]>,
    next: AtomicUsize,
}

impl Reads {
    /// Several for each item, or a cache would only have to hold the two thirds that were drawn.
    pub fn among(items: u64) -> Self {
        let (mut ids, mut starts) = (String::new(), Vec::new());
        for _ in 0..(4 * items).min(MOST_READS) {
            let n = rand::random_range(0..items);
            ids += &ordered_id(n);
            starts.push(*value(n, VALUE_BYTES).first_chunk().expect("it is longer"));
        }
        Self { ids, starts, next: AtomicUsize::new(0) }
    }

    /// For one thread at a time.
    pub fn next(&self) -> Read<'_> {
        let at = self.next.load(Relaxed);
        self.next.store(if at + 1 == self.starts.len() { 0 } else { at + 1 }, Relaxed);
        Read { id: &self.ids[at * ID_BYTES..][..ID_BYTES], start: self.starts[at] }
    }

    /// Brings a node's caches to where these reads will keep them, which a scan may not.
    pub async fn warm(&self, db: &Db, ns: &str) {
        let count = (self.starts.len() as u64).min(MOST_WARMING_READS);
        repeat(count, 256, async |_| self.next().from(db, ns).await).await;
    }

    /// Seconds a read, one after another, after a warm-up.
    pub async fn time(&self, duration: Duration, mut get: impl AsyncFnMut(Read<'_>)) -> f64 {
        let mut time = f64::NAN;
        for duration in [warm_up(duration), duration] {
            let (started, mut count) = (Instant::now(), 0);
            while started.elapsed() < duration {
                for _ in 0..READS_PER_CLOCK_CHECK {
                    get(self.next()).await;
                }
                count += READS_PER_CLOCK_CHECK;
            }
            time = started.elapsed().as_secs_f64() / f64::from(count);
        }
        time
    }
}
