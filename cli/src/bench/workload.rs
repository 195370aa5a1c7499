//! The six mixes, as streams of operations that a seed decides.

use std::fmt;

use clap::ValueEnum;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::distribution::{Latest, Scrambled, scatter};

const LONGEST_SCAN: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Workload {
    /// 50% reads, 50% updates
    A,
    /// 95% reads, 5% updates
    B,
    /// Only reads
    C,
    /// 95% reads, mostly of the newest records, 5% inserts
    D,
    /// 95% scans of up to 100 records, 5% inserts
    E,
    /// 50% reads, 50% read-modify-writes
    F,
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// Records are numbered in the order of their insertion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Read(u64),
    Update(u64),
    Insert,
    Scan { from: u64, length: usize },
    ReadModifyWrite(u64),
}

impl Operation {
    pub fn name(self) -> &'static str {
        match self {
            Self::Read(_) => "read",
            Self::Update(_) => "update",
            Self::Insert => "insert",
            Self::Scan { .. } => "scan",
            Self::ReadModifyWrite(_) => "rmw",
        }
    }
}

pub struct Mix {
    workload: Workload,
    /// Zipfian draws use this fixed count, because changing it would change which records are hot.
    loaded: u64,
    rng: StdRng,
    scrambled: Scrambled,
    latest: Latest,
}

impl Mix {
    pub fn new(workload: Workload, loaded: u64, seed: u64) -> Self {
        let rng = StdRng::seed_from_u64(scatter(seed) ^ workload as u64);
        Self { workload, loaded, rng, scrambled: Scrambled::new(), latest: Latest::new() }
    }

    /// `records` counts those that have been inserted by now, too.
    pub fn draw(&mut self, records: u64) -> Operation {
        let percentile = self.rng.random_range(0..100);
        let record = match self.workload {
            Workload::D => self.latest.draw(records, &mut self.rng),
            _ => self.scrambled.draw(self.loaded, &mut self.rng),
        };
        match (self.workload, percentile) {
            (Workload::A, 0..50) | (Workload::B, 0..5) => Operation::Update(record),
            (Workload::D | Workload::E, 0..5) => Operation::Insert,
            (Workload::F, 0..50) => Operation::ReadModifyWrite(record),
            (Workload::E, _) => {
                Operation::Scan { from: record, length: self.rng.random_range(1..=LONGEST_SCAN) }
            }
            _ => Operation::Read(record),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn drawn(workload: Workload, seed: u64) -> Vec<Operation> {
        let mut mix = Mix::new(workload, 1000, seed);
        (0..50_000).map(|_| mix.draw(2000)).collect()
    }

    #[test]
    fn each_workload_has_its_standard_mix() {
        for (workload, mix) in [
            (Workload::A, &[("read", 0.5), ("update", 0.5)][..]),
            (Workload::B, &[("read", 0.95), ("update", 0.05)]),
            (Workload::C, &[("read", 1.0)]),
            (Workload::D, &[("read", 0.95), ("insert", 0.05)]),
            (Workload::E, &[("scan", 0.95), ("insert", 0.05)]),
            (Workload::F, &[("read", 0.5), ("rmw", 0.5)]),
        ] {
            let drawn = drawn(workload, 1);
            for (name, share) in mix {
                let count = drawn.iter().filter(|it| it.name() == *name).count();
                let error = count as f64 / drawn.len() as f64 - share;
                assert!(error.abs() < 0.008, "{workload} {name}: {count}");
            }
        }
    }

    #[test]
    fn a_seed_replays_its_operations() {
        assert_eq!(drawn(Workload::A, 1), drawn(Workload::A, 1));
        assert_ne!(drawn(Workload::A, 1), drawn(Workload::A, 2));
    }

    #[test]
    fn d_reads_mostly_what_was_inserted_last() {
        let drawn = drawn(Workload::D, 1);
        let recent = drawn.iter().filter(|it| matches!(it, Operation::Read(1900..2000))).count();
        assert!(recent > drawn.len() / 2, "{recent}");
    }

    #[test]
    fn scans_have_every_length_up_to_a_hundred() {
        let lengths = drawn(Workload::E, 1).into_iter().filter_map(|operation| match operation {
            Operation::Scan { length, .. } => Some(length),
            _ => None,
        });
        assert_eq!(BTreeSet::from_iter(lengths), BTreeSet::from_iter(1..=100));
    }
}
