//! Writes batches, several at a time, and accounts for every row.
//!
//! Concurrent writes are not ordered among themselves, so a batch waits while one in flight names
//! any of its items. The outcome is then the one that writing row by row would give.

use std::collections::{HashSet, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::num::NonZeroU32;
use std::time::Duration;

use foreshore::{Error, ErrorKind, Op, Outcome, Receipt, Result, Write};
use futures::StreamExt;
use futures::stream::FuturesOrdered;
use tokio::time::{Instant, sleep_until};

use super::batches::{Batch, Batches, bad_row};
use super::rejects::Rejects;
use super::stats::{Progress, Stats};

const IN_FLIGHT: usize = 4;
/// Under `--rate`, the most lost time that is made up with a burst after a slow node.
const CATCH_UP: Duration = Duration::from_millis(100);
/// How many causes of rejected rows are shown as they come.
const SHOWN_REJECTS: u64 = 5;

pub trait Observer {
    fn note(&self, note: &str);
    /// The rows in the first `file_bytes` have been dealt with.
    fn advanced(&self, stats: &Stats, file_bytes: u64);
}

pub struct Load<'a> {
    rate: Option<NonZeroU32>,
    rejects: Option<Rejects>,
    observer: &'a dyn Observer,
    stats: Stats,
    progress: Progress,
    /// When the last batch was due, under `--rate`.
    last_due: Instant,
    /// Set once the input has ended or failed.
    end_of_input: Option<Result<()>>,
    /// The first failed write. It concerns an earlier row than any failure of the input.
    write_failure: Option<Error>,
}

/// A batch that is ready to go.
struct Next {
    batch: Batch,
    items: HashSet<u64>,
    due: Instant,
}

impl<'a> Load<'a> {
    pub fn new(
        rate: Option<NonZeroU32>,
        rejects: Option<Rejects>,
        observer: &'a dyn Observer,
    ) -> Self {
        let (stats, progress) = Default::default();
        Self {
            rate,
            rejects,
            observer,
            stats,
            progress,
            last_due: Instant::now(),
            end_of_input: None,
            write_failure: None,
        }
    }

    /// After a failure no more is sent, but the writes in flight are awaited, so that the error
    /// can say what was committed.
    pub async fn run(
        mut self,
        mut batches: Batches,
        write: impl AsyncFn(Write) -> Result<Receipt>,
        interrupted: impl Future<Output = ()>,
    ) -> Result<Stats> {
        let send = async |mut batch: Batch| {
            let ops = Write::from_iter(batch.ops.drain(..)).independent().background();
            let receipt = if ops.ops.is_empty() { None } else { Some(write(ops).await) };
            (batch, receipt)
        };
        let mut interrupted = std::pin::pin!(interrupted);
        let mut writes = FuturesOrdered::new();
        // The items and the number of rows of each write.
        let mut busy = VecDeque::<(HashSet<u64>, usize)>::new();
        let mut next: Option<Next> = None;
        while self.is_sending() || !writes.is_empty() {
            let is_clear = |next: &&Next| {
                let conflicts = busy.iter().any(|(items, _)| !items.is_disjoint(&next.items));
                self.is_sending() && busy.len() < IN_FLIGHT && !conflicts
            };
            let due = next.as_ref().filter(is_clear).map(|next| next.due);
            tokio::select! {
                biased;
                () = &mut interrupted => {
                    self.progress.unanswered(busy.iter().map(|(_, rows)| rows).sum());
                    self.end_of_input = Some(Err(Error::internal("interrupted")));
                    break;
                }
                Some((batch, receipt)) = writes.next() => {
                    busy.pop_front();
                    self.record_outcome(batch, receipt);
                }
                () = sleep_until(due.unwrap_or(self.last_due)), if due.is_some() => {
                    let Next { batch, items, due } = next.take().expect("it is due");
                    self.last_due = due.max(Instant::now() - CATCH_UP);
                    busy.push_back((items, batch.ops.len()));
                    writes.push_back(send(batch));
                }
                batch = batches.next(), if self.is_sending() && next.is_none() => {
                    match self.prepare(batch).transpose() {
                        Some(Ok(batch)) => next = Some(batch),
                        Some(Err(error)) => self.end_of_input = Some(Err(error)),
                        None => self.end_of_input = Some(Ok(())),
                    }
                }
            }
        }
        self.finish()
    }

    fn is_sending(&self) -> bool {
        self.end_of_input.is_none() && self.write_failure.is_none()
    }

    fn finish(self) -> Result<Stats> {
        let failure = self.write_failure.or(self.end_of_input.and_then(Result::err));
        match failure {
            None => Ok(self.stats),
            Some(error) => Err(Error::new(error.kind(), format!("{error}. {}", self.progress))),
        }
    }

    fn prepare(&self, batch: Result<Option<Batch>>) -> Result<Option<Next>> {
        let Some(batch) = batch? else { return Ok(None) };
        let items = batch.ops.iter().map(fingerprint).collect();
        let rows = batch.ops.len() as u64;
        let pause = self.rate.map_or(Duration::ZERO, |rate| Duration::from_secs(rows) / rate.get());
        Ok(Some(Next { batch, items, due: self.last_due + pause }))
    }

    fn record_outcome(&mut self, mut batch: Batch, receipt: Option<Result<Receipt>>) {
        let mut rejects = std::mem::take(&mut batch.rejects);
        let ends = batch.origins.last().into_iter().chain(rejects.last().map(|(origin, _)| origin));
        let end = ends.map(|origin| origin.end).max();
        let mut outcomes = Vec::new();
        match receipt {
            None => {}
            Some(Ok(receipt)) => {
                let latest = self.stats.position.filter(|known| known.seq > receipt.position.seq);
                self.stats.position = latest.or(Some(receipt.position));
                outcomes = receipt.outcomes;
            }
            Some(Err(error)) => {
                match error.kind() {
                    ErrorKind::OutcomeUnknown | ErrorKind::Internal => {
                        self.progress.unanswered(batch.origins.len())
                    }
                    _ => self.progress.missed(),
                }
                self.write_failure.get_or_insert(error);
            }
        }
        for (origin, outcome) in batch.origins.drain(..).zip(outcomes) {
            match outcome {
                // A transient error says nothing about the row, so it is not a rejection.
                Outcome::Rejected(error) if self.rejects.is_none() || error.is_transient() => {
                    self.progress.missed();
                    self.write_failure.get_or_insert_with(|| match error.is_transient() {
                        true => error.context(format!("line {}", origin.line)),
                        false => bad_row(&origin, error),
                    });
                }
                Outcome::Rejected(error) => rejects.push((origin, error)),
                outcome => {
                    self.stats.count(&outcome);
                    self.progress.written(origin.line, &outcome);
                }
            }
        }
        rejects.sort_by_key(|(origin, _)| origin.line);
        if let Some(Err(error)) = self.rejects.as_mut().map(|file| file.add(&rejects)) {
            self.write_failure.get_or_insert(error);
        }
        for (origin, error) in rejects {
            if self.stats.rejected < SHOWN_REJECTS {
                self.observer.note(&format!("line {}: {error}", origin.line));
            }
            self.stats.count(&Outcome::Rejected(error));
        }
        if let Some(end) = end {
            self.observer.advanced(&self.stats, end);
        }
    }
}

fn fingerprint(op: &Op) -> u64 {
    let mut hasher = DefaultHasher::new();
    (op.id(), op.key()).hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests;
