//! Counts the rows that name the same item as an earlier row, in flat memory.
//!
//! Each row leaves a 64-bit fingerprint. They are sorted in runs that spill to a temporary file,
//! and merging the runs brings equal ones together.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use foreshore::Op;

const RUN_LEN: usize = 256 << 10;
/// How much of each run the merge holds.
const BLOCK_BYTES: u64 = 4 << 10;

pub fn fingerprint(op: &Op) -> u64 {
    let mut hasher = DefaultHasher::new();
    (op.id(), op.key()).hash(&mut hasher);
    hasher.finish()
}

pub struct Repeats {
    run_len: usize,
    fresh: Vec<u64>,
    file: Option<File>,
    runs: Vec<Run>,
}

/// The part of a sorted run that is still to be merged.
struct Run {
    unread: Range<u64>,
    /// Greatest first.
    block: Vec<u64>,
}

impl Default for Repeats {
    fn default() -> Self {
        Self { run_len: RUN_LEN, fresh: Vec::new(), file: None, runs: Vec::new() }
    }
}

impl Repeats {
    pub fn add(&mut self, fingerprint: u64) -> io::Result<()> {
        self.fresh.push(fingerprint);
        if self.fresh.len() < self.run_len { Ok(()) } else { self.spill() }
    }

    fn spill(&mut self) -> io::Result<()> {
        self.fresh.sort_unstable();
        let file = match &mut self.file {
            Some(file) => file,
            None => self.file.insert(tempfile::tempfile()?),
        };
        let bytes: Vec<_> = self.fresh.drain(..).flat_map(u64::to_le_bytes).collect();
        file.write_all(&bytes)?;
        let start = self.runs.last().map_or(0, |run| run.unread.end);
        self.runs.push(Run { unread: start..start + bytes.len() as u64, block: Vec::new() });
        Ok(())
    }

    pub fn count(mut self) -> io::Result<u64> {
        self.fresh.sort_unstable_by_key(|fingerprint| Reverse(*fingerprint));
        self.runs.push(Run { unread: 0..0, block: self.fresh });
        let mut heads = BinaryHeap::new();
        for (at, run) in self.runs.iter_mut().enumerate() {
            heads.extend(run.next(self.file.as_ref())?.map(|head| Reverse((head, at))));
        }
        let (mut repeats, mut previous) = (0, None);
        while let Some(Reverse((least, at))) = heads.pop() {
            repeats += u64::from(previous.replace(least) == Some(least));
            heads.extend(self.runs[at].next(self.file.as_ref())?.map(|head| Reverse((head, at))));
        }
        Ok(repeats)
    }
}

impl Run {
    fn next(&mut self, file: Option<&File>) -> io::Result<Option<u64>> {
        if let Some(file) = file.filter(|_| self.block.is_empty()) {
            let len = BLOCK_BYTES.min(self.unread.end - self.unread.start);
            let mut bytes = vec![0; len as usize];
            file.read_exact_at(&mut bytes, self.unread.start)?;
            self.unread.start += len;
            self.block
                .extend(bytes.as_chunks().0.iter().rev().map(|bytes| u64::from_le_bytes(*bytes)));
        }
        Ok(self.block.pop())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeats_are_found_within_and_across_runs() {
        for run_len in [7, 1_000, 5_000, RUN_LEN] {
            let mut repeats = Repeats { run_len, ..Repeats::default() };
            for row in 0..5_000u64 {
                repeats.add((row % 1_300).wrapping_mul(0x9e37_79b9_7f4a_7c15)).unwrap();
                assert!(repeats.fresh.len() < run_len);
            }
            assert_eq!(repeats.count().unwrap(), 5_000 - 1_300, "runs of {run_len}");
        }
    }
}
