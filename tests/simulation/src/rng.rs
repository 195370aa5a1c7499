//! The one source of chance in a run.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

#[derive(Clone)]
pub struct SeededRng(Arc<Mutex<StdRng>>);

impl SeededRng {
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(StdRng::seed_from_u64(seed))))
    }

    pub fn number(&self) -> u64 {
        self.0.lock().random()
    }

    pub fn below(&self, bound: usize) -> usize {
        self.0.lock().random_range(0..bound)
    }

    pub fn chance(&self, probability: f64) -> bool {
        self.0.lock().random_bool(probability)
    }

    pub fn pick<T: Clone>(&self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    pub fn millis(&self, Range { start, end }: Range<u64>) -> Duration {
        Duration::from_micros(self.0.lock().random_range(start * 1000..end * 1000))
    }
}
