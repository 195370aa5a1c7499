//! The pauses between an edge's attempts at anything: connecting, following or delivering.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use foreshore_model::Error;
use foreshore_runtime::time::{Sleep, sleep};

/// Jitter makes each pause up to twice as long as this says.
const AFTER_OUTAGE: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(25))
    .with_max_delay(Duration::from_millis(250))
    .with_jitter()
    .without_max_times();
/// A refusal lasts until an operator acts, whereas an outage can end at any time.
const AFTER_REFUSAL: ExponentialBuilder = AFTER_OUTAGE.with_max_delay(Duration::from_millis(2_500));

/// Pauses that grow with each failure. They can be short however large the fleet is, because an
/// [edge's client](crate::Client::for_edge) also waits for its turn before it connects.
#[derive(Debug)]
pub struct Backoff {
    outage: ExponentialBackoff,
    refusal: ExponentialBackoff,
}

impl Default for Backoff {
    fn default() -> Self {
        Self { outage: AFTER_OUTAGE.build(), refusal: AFTER_REFUSAL.build() }
    }
}

impl Backoff {
    pub fn wait(&mut self, cause: &Error) -> Sleep {
        let pauses = if cause.is_transient() { &mut self.outage } else { &mut self.refusal };
        sleep(pauses.next().expect("the pauses have no end"))
    }
}
