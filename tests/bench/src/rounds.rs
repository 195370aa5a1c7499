//! Measuring the sides of a comparison in turn, so that a noisy moment does not favour one.

use std::fs;
use std::time::Duration;

use serde::Serialize;

use crate::report::Bench;

const SAMPLE_TIME: Duration = Duration::from_millis(100);
/// Of 10 ms each, in a glance, on all processors together.
const QUIET_TICKS: u64 = 2;
const MAX_SAMPLES: u32 = 100;

/// One side's measurements, a round each. It stays empty for a peer that is not installed.
#[derive(Clone, Default)]
pub struct Series(Vec<f64>);

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Spread {
    pub median: f64,
    pub min: f64,
    pub max: f64,
}

impl Series {
    pub fn several<const N: usize>() -> [Self; N] {
        std::array::from_fn(|_| Self::default())
    }

    pub fn push(&mut self, value: f64) {
        self.0.push(value);
    }

    /// Adds a round, once the side before has finished what it left for later.
    pub async fn measure(&mut self, bench: &Bench, turn: impl Future<Output = f64>) {
        settle(bench).await;
        self.push(turn.await);
    }

    pub fn rounds(&self) -> &[f64] {
        &self.0
    }

    pub fn spread(&self) -> Option<Spread> {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        let (min, max) = (*sorted.first()?, *sorted.last()?);
        let median = sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2]);
        Some(Spread { median, min, max })
    }

    /// Round by round, or to the other's median if they did not take turns.
    pub fn ratios_to(&self, other: &Self) -> Self {
        match other.spread() {
            None => Self::default(),
            Some(_) if other.0.len() == self.0.len() => {
                Self(self.0.iter().zip(&other.0).map(|(ours, theirs)| ours / theirs).collect())
            }
            Some(theirs) => Self(self.0.iter().map(|ours| ours / theirs.median).collect()),
        }
    }
}

impl From<f64> for Series {
    fn from(value: f64) -> Self {
        Self(vec![value])
    }
}

impl From<Option<f64>> for Series {
    fn from(value: Option<f64>) -> Self {
        Self(value.into_iter().collect())
    }
}

impl From<&Series> for Series {
    fn from(series: &Series) -> Self {
        series.clone()
    }
}

/// Waits for write-back, compaction and the like to end, for ten seconds at most.
pub async fn settle(bench: &Bench) {
    for _ in 0..bench.scale(MAX_SAMPLES, 0) {
        let before = busy_ticks();
        tokio::time::sleep(SAMPLE_TIME).await;
        if busy_ticks().saturating_sub(before) <= QUIET_TICKS {
            break;
        }
    }
    #[cfg(target_os = "linux")]
    if bench.scale(true, false) {
        let disk = fs::File::open(std::env::temp_dir()).expect("the temporary folder opens");
        rustix::fs::syncfs(disk).expect("the disk syncs");
    }
}

/// Always zero where there is no `/proc`.
fn busy_ticks() -> u64 {
    let table = fs::read_to_string("/proc/stat").unwrap_or_default();
    let user_nice_and_system = table.split_whitespace().skip(1).take(3);
    user_nice_and_system.filter_map(|ticks| ticks.parse::<u64>().ok()).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_round_that_slows_both_sides_leaves_the_ratio_alone() {
        let (ours, theirs) = (Series(vec![20.0, 2.0, 30.0]), Series(vec![10.0, 1.0, 10.0]));
        let spread = ours.ratios_to(&theirs).spread();
        assert_eq!(spread, Some(Spread { median: 2.0, min: 2.0, max: 3.0 }));
    }

    #[test]
    fn a_missing_peer_gives_no_ratio() {
        assert_eq!(Series::from(1.0).ratios_to(&Series::default()).spread(), None);
    }
}
