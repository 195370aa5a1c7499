//! Finds rows that name the same item as an earlier row, in bounded memory.
//!
//! This is an external merge sort. Each row adds a small entry; entries are sorted in runs that
//! spill to a temporary file; and merging the runs makes the entries of one item adjacent.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use foreshore_model::{Error, Mode, Op, Result, Value};

use crate::error::at_line;
use crate::input::temp_file_message;
use crate::options::Options;

const RUN_LEN: usize = 32 << 10;
/// How much of each run the merge holds.
const BLOCK_BYTES: u64 = 32 * size_of::<Entry>() as u64;

/// Two hashes of the id and key, so that different items never pass for one; then the timestamp,
/// the line, and a hash of what the row stores.
type Entry = [u64; 5];

pub struct Repeats {
    mode: Mode,
    run_len: usize,
    buffer: Vec<Entry>,
    file: Option<File>,
    runs: Vec<Run>,
}

/// The part of a sorted run that is still to be merged.
struct Run {
    unread: Range<u64>,
    /// Greatest first.
    block: Vec<Entry>,
}

/// Two rows that differ and name one item, with no timestamps to say which is the newer.
#[derive(Debug, PartialEq)]
pub struct Conflict {
    line: u64,
    earlier: u64,
}

impl Conflict {
    pub fn error(&self, options: &Options) -> Error {
        let same = if options.timestamp.is_some() { "id, key and timestamp" } else { "id and key" };
        let keep = match options.id.is_empty() {
            true => "remove one of them",
            false => "to keep both, add a column to --id or name one with --key",
        };
        let why = format!(
            "the row has the same {same} as line {}, so one would overwrite the other; {keep}, \
             or pass --allow-repeats to keep only one",
            self.earlier
        );
        at_line(self.line, why)
    }
}

impl Repeats {
    pub fn new(mode: Mode) -> Self {
        Self { mode, run_len: RUN_LEN, buffer: Vec::new(), file: None, runs: Vec::new() }
    }

    pub fn add(&mut self, op: &Op, line: u64) -> Result<()> {
        let [high, low] = [0u8, 1].map(|salt| hash((salt, op.id(), op.key())));
        // A serial namespace takes the last row whatever its timestamp.
        let time = op.timestamp().filter(|_| self.mode == Mode::Timestamp);
        let content = match op {
            Op::Put(put) => {
                let value = if let Value::Inline(value) = &put.value { Some(value) } else { None };
                hash((value, put.vector.as_ref().map(|vector| vector.packed())))
            }
            _ => 0,
        };
        self.buffer.push([high, low, hash(time), line, content]);
        if self.buffer.len() < self.run_len {
            Ok(())
        } else {
            self.spill().map_err(temp_file_error)
        }
    }

    fn spill(&mut self) -> io::Result<()> {
        self.buffer.sort_unstable();
        let file = match &mut self.file {
            Some(file) => file,
            None => self.file.insert(tempfile::tempfile()?),
        };
        let bytes: Vec<_> = self.buffer.drain(..).flatten().flat_map(u64::to_le_bytes).collect();
        file.write_all(&bytes)?;
        let start = self.runs.last().map_or(0, |run| run.unread.end);
        self.runs.push(Run { unread: start..start + bytes.len() as u64, block: Vec::new() });
        Ok(())
    }

    /// How many rows repeat an item, and the first in the file that conflicts with another.
    pub fn finish(mut self) -> Result<(u64, Option<Conflict>)> {
        self.buffer.sort_unstable_by_key(|entry| Reverse(*entry));
        self.runs.push(Run { unread: 0..0, block: self.buffer });
        let (mut heads, runs) = (BinaryHeap::new(), self.runs.len());
        let mut head = |at: usize| -> Result<_> {
            let entry = self.runs[at].next(self.file.as_ref()).map_err(temp_file_error)?;
            Ok(entry.map(|entry| Reverse((entry, at))))
        };
        for at in 0..runs {
            heads.extend(head(at)?);
        }
        let (mut count, mut conflict, mut previous) = (0, None::<Conflict>, None);
        while let Some(Reverse((entry, at))) = heads.pop() {
            heads.extend(head(at)?);
            let Some(before) = previous.replace(entry).filter(|it| it[..2] == entry[..2]) else {
                continue;
            };
            count += 1;
            let ([.., time, line, content], [.., other_time, earlier, other]) = (entry, before);
            let is_first = conflict.as_ref().is_none_or(|known| line < known.line);
            if time == other_time && content != other && is_first {
                conflict = Some(Conflict { line, earlier });
            }
        }
        Ok((count, conflict))
    }
}

impl Run {
    fn next(&mut self, file: Option<&File>) -> io::Result<Option<Entry>> {
        if let Some(file) = file.filter(|_| self.block.is_empty()) {
            let len = BLOCK_BYTES.min(self.unread.end - self.unread.start);
            let mut bytes = vec![0; len as usize];
            file.read_exact_at(&mut bytes, self.unread.start)?;
            self.unread.start += len;
            let words = Vec::from_iter(bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes));
            self.block.extend(words.as_chunks::<5>().0.iter().rev());
        }
        Ok(self.block.pop())
    }
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn temp_file_error(cause: io::Error) -> Error {
    Error::internal(temp_file_message(cause))
}

#[cfg(test)]
mod tests {
    use foreshore_model::Put;

    use super::*;

    #[test]
    fn repeats_are_found_within_and_across_runs() {
        for run_len in [7, 1_000, 5_000, RUN_LEN] {
            let mut repeats = Repeats { run_len, ..Repeats::new(Mode::Serial) };
            for line in 0..5_000u64 {
                let put = Put::new("ns", (line % 1_300).to_string(), (line / 4_000).to_string());
                repeats.add(&put.into(), line).unwrap();
                assert!(repeats.buffer.len() < run_len);
            }
            let conflict = Conflict { line: 4_000, earlier: 2_700 };
            assert_eq!(repeats.finish().unwrap(), (3_700, Some(conflict)), "runs of {run_len}");
        }
    }
}
