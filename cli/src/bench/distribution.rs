//! Which record an operation goes to.

use rand::Rng;

const SKEW: f64 = 0.99;
/// YCSB draws from this many ranks and hashes them onto the records, so that the hottest record's share
/// does not depend on how many there are.
const SCRAMBLED_RANKS: u64 = 10_000_000_000;
const TERMS_SUMMED: u64 = 32;

/// Ranks from 0, where rank `r` has the weight `1 / (r + 1)^SKEW`. Drawn by Gray's inversion, as in
/// YCSB: exact for the first two ranks and close for the rest.
struct Zipfian {
    ranks: u64,
    total_weight: f64,
    tail_scale: f64,
}

impl Zipfian {
    fn new(ranks: u64) -> Self {
        let total_weight = weight_of_first(ranks);
        let tail_share = 1.0 - weight_of_first(2) / total_weight;
        let tail_scale = (1.0 - (2.0 / ranks as f64).powf(1.0 - SKEW)) / tail_share;
        Self { ranks, total_weight, tail_scale }
    }

    fn draw(&self, rng: &mut impl Rng) -> u64 {
        let point: f64 = rng.random();
        let rank = match point * self.total_weight {
            weight if weight < 1.0 => 0,
            weight if weight < 1.0 + 0.5f64.powf(SKEW) => 1,
            _ => {
                let depth = (1.0 - self.tail_scale * (1.0 - point)).powf(1.0 / (1.0 - SKEW));
                (self.ranks as f64 * depth) as u64
            }
        };
        rank.min(self.ranks - 1)
    }
}

/// In constant time: past the first terms, the Euler-Maclaurin formula stands in for the sum.
fn weight_of_first(ranks: u64) -> f64 {
    let summed = ranks.min(TERMS_SUMMED);
    let head: f64 = (1..=summed).map(|rank| (rank as f64).powf(-SKEW)).sum();
    let up_to = |rank: u64| {
        let x = rank as f64;
        x.powf(-SKEW) * (x / (1.0 - SKEW) + 0.5 - SKEW / (12.0 * x))
    };
    head + (up_to(ranks) - up_to(summed))
}

/// A bijective hash, so neighbouring numbers end up far apart and none collide.
pub fn scatter(number: u64) -> u64 {
    let round = |bits: u64| (bits ^ (bits >> 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let bits = round(round(round(number.wrapping_add(1))));
    bits ^ (bits >> 32)
}

/// A few records are hot, and they lie anywhere.
pub struct Scrambled(Zipfian);

impl Scrambled {
    pub fn new() -> Self {
        Self(Zipfian::new(SCRAMBLED_RANKS))
    }

    pub fn draw(&self, records: u64, rng: &mut impl Rng) -> u64 {
        scatter(self.0.draw(rng)) % records
    }
}

/// The newest records are hot.
pub struct Latest(Zipfian);

impl Latest {
    pub fn new() -> Self {
        Self(Zipfian::new(1))
    }

    pub fn draw(&mut self, records: u64, rng: &mut impl Rng) -> u64 {
        if self.0.ranks != records {
            self.0 = Zipfian::new(records);
        }
        records - 1 - self.0.draw(rng)
    }
}

#[cfg(test)]
mod tests {
    use std::cmp::Reverse;
    use std::collections::HashSet;

    use rand::SeedableRng;
    use rand::rngs::StdRng;

    use super::*;

    const DRAWS: u32 = 200_000;

    fn shares(records: u64, mut draw: impl FnMut(&mut StdRng) -> u64) -> Vec<f64> {
        let (mut rng, mut counts) = (StdRng::seed_from_u64(7), vec![0; records as usize]);
        (0..DRAWS).for_each(|_| counts[draw(&mut rng) as usize] += 1);
        counts.into_iter().map(|count: u32| f64::from(count) / f64::from(DRAWS)).collect()
    }

    fn summed(ranks: u64) -> f64 {
        (1..=ranks).map(|rank| (rank as f64).powf(-0.99)).sum()
    }

    #[test]
    fn the_formula_for_the_weights_agrees_with_their_sum() {
        for ranks in [1, 2, 32, 33, 1000, 1_000_000] {
            assert!((weight_of_first(ranks) - summed(ranks)).abs() < 1e-6, "{ranks}");
        }
    }

    #[test]
    fn ranks_follow_zipfs_law() {
        let zipfian = Zipfian::new(1000);
        let shares = shares(1000, |rng| zipfian.draw(rng));
        for (first, within) in [(1, 0.003), (2, 0.003), (10, 0.02), (100, 0.02), (500, 0.02)] {
            let drawn: f64 = shares[..first].iter().sum();
            let expected = summed(first as u64) / summed(1000);
            assert!((drawn - expected).abs() < within, "{first}: {drawn}, not {expected}");
        }
    }

    #[test]
    fn scrambling_keeps_the_skew_and_parts_the_hot_records() {
        let scrambled = Scrambled::new();
        let shares = shares(10_000, |rng| scrambled.draw(10_000, rng));
        let mut hottest = Vec::from_iter(0..shares.len());
        hottest.sort_by_key(|record| Reverse(shares[*record].to_bits()));
        assert!((shares[hottest[0]] - 0.038).abs() < 0.002);
        assert!((shares[hottest[1]] - 0.019).abs() < 0.002);
        let tenths: HashSet<_> = hottest[..20].iter().map(|record| record / 1000).collect();
        assert!(tenths.len() >= 6, "{tenths:?}");
        assert!(shares.iter().filter(|share| **share > 0.0).count() > 9900);
    }

    #[test]
    fn the_latest_record_is_the_hottest_as_more_arrive() {
        let mut latest = Latest::new();
        for records in [1, 2, 3, 500] {
            let shares = shares(records, |rng| latest.draw(records, rng));
            assert!((shares.last().unwrap() - 1.0 / summed(records)).abs() < 0.005, "{records}");
        }
    }

    #[test]
    fn scattered_numbers_stay_distinct() {
        assert_eq!((0..100_000).map(scatter).collect::<HashSet<_>>().len(), 100_000);
    }
}
