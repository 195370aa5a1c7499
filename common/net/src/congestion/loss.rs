//! Telling congestion from a link that merely drops packets.
//!
//! Cubic takes every loss for congestion, which holds it under 1 Mbit/s at 1% loss and a 230 ms
//! round trip. But a congested link either builds a queue, which shows in the round trip, or, with
//! no room for one, drops a large share. A loss with neither sign is noise, and is only resent.

use std::time::Duration;

/// A round trip that is longer than the shortest by this fraction shows a queue.
const QUEUE_FRACTION: u32 = 8;
/// One byte may be lost for this many delivered.
const DELIVERED_PER_LOSS: u64 = 32;
/// How much may be lost at once, in a window too small for a share of it to mean anything.
const BURST_BYTES: u64 = 16 << 10;

#[derive(Clone, Debug, Default)]
pub(super) struct LossClassifier {
    has_queue: bool,
    /// Lost bytes that later deliveries have yet to make up for, times [`DELIVERED_PER_LOSS`].
    debt: u64,
}

impl LossClassifier {
    pub fn delivered(&mut self, bytes: u64, round_trip: Duration, shortest: Duration) {
        self.has_queue = round_trip > shortest + shortest / QUEUE_FRACTION;
        self.debt = self.debt.saturating_sub(bytes);
    }

    /// Notes a loss, and says whether to slow down for it.
    pub fn is_congestion(&mut self, lost_bytes: u64, window: u64) -> bool {
        let allowed = window.max(BURST_BYTES * DELIVERED_PER_LOSS);
        let debt = self.debt + lost_bytes * DELIVERED_PER_LOSS;
        self.debt = debt.min(allowed);
        self.has_queue || debt > allowed
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    const PACKET: u64 = 1_400;
    const SHORTEST: Duration = Duration::from_millis(230);

    /// How many losses among 100,000 packets are taken for congestion.
    fn slowdowns(loss: f64, round_trip: Duration, window: u64) -> usize {
        let (mut to_error, mut random) = (LossClassifier::default(), SmallRng::seed_from_u64(1));
        let slows = |_: &u32| {
            if random.random_bool(loss) {
                return to_error.is_congestion(PACKET, window);
            }
            to_error.delivered(PACKET, round_trip, SHORTEST);
            false
        };
        (0..100_000).filter(slows).count()
    }

    #[test]
    fn a_little_loss_with_no_queue_is_noise() {
        for window in [10 * PACKET, 3 << 20] {
            assert_eq!(slowdowns(0.01, SHORTEST.mul_f64(1.05), window), 0);
        }
    }

    #[test]
    fn any_loss_behind_a_queue_is_congestion() {
        assert!(slowdowns(0.001, SHORTEST.mul_f64(1.2), 3 << 20) > 70);
    }

    #[test]
    fn heavy_loss_is_congestion_even_with_no_queue() {
        for window in [10 * PACKET, 3 << 20] {
            assert!(slowdowns(0.05, SHORTEST, window) > 1_000);
        }
    }
}
