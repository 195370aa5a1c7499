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
use super::tally::{Progress, Tally};

const IN_FLIGHT: usize = 4;
/// Under `--rate`, any more time that a slow node has cost is not made up in a burst.
const CATCH_UP: Duration = Duration::from_millis(100);
/// How many causes of rejected rows are shown as they come.
const SHOWN_REJECTS: u64 = 5;

pub trait Observer {
    fn note(&self, note: &str);
    /// The rows in the first `file_bytes` have been dealt with.
    fn advanced(&self, tally: &Tally, file_bytes: u64);
}

pub struct Load<'a> {
    rate: Option<NonZeroU32>,
    rejects: Option<Rejects>,
    observer: &'a dyn Observer,
    tally: Tally,
    progress: Progress,
    /// When the rate last let a batch go.
    last_due: Instant,
    /// Set once the file has given all that it will.
    end_of_input: Option<Result<()>>,
    /// The first to come back. It concerns an earlier row than any failure of the input.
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
        let (tally, progress) = Default::default();
        Self {
            rate,
            rejects,
            observer,
            tally,
            progress,
            last_due: Instant::now(),
            end_of_input: None,
            write_failure: None,
        }
    }

    /// After a failure no more is sent, but the writes in flight are seen out, so that the error
    /// can say what was committed.
    pub async fn run(
        mut self,
        mut batches: Batches,
        write: impl AsyncFn(Write) -> Result<Receipt>,
        interrupted: impl Future<Output = ()>,
    ) -> Result<Tally> {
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
                    self.settle(batch, receipt);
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

    fn finish(self) -> Result<Tally> {
        let failure = self.write_failure.or(self.end_of_input.and_then(Result::err));
        match failure {
            None => Ok(self.tally),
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

    fn settle(&mut self, mut batch: Batch, receipt: Option<Result<Receipt>>) {
        let mut rejects = std::mem::take(&mut batch.rejects);
        let ends = batch.origins.last().into_iter().chain(rejects.last().map(|(origin, _)| origin));
        let end = ends.map(|origin| origin.end).max();
        let mut outcomes = Vec::new();
        match receipt {
            None => {}
            Some(Ok(receipt)) => {
                let latest = self.tally.position.filter(|known| known.seq > receipt.position.seq);
                self.tally.position = latest.or(Some(receipt.position));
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
                // A node that cannot take a row just now has found no fault in it.
                Outcome::Rejected(error) if self.rejects.is_none() || error.is_transient() => {
                    self.progress.missed();
                    self.write_failure.get_or_insert_with(|| match error.is_transient() {
                        true => error.context(format!("line {}", origin.line)),
                        false => bad_row(&origin, error),
                    });
                }
                Outcome::Rejected(error) => rejects.push((origin, error)),
                outcome => {
                    self.tally.count(&outcome);
                    self.progress.written(origin.line, &outcome);
                }
            }
        }
        rejects.sort_by_key(|(origin, _)| origin.line);
        if let Some(Err(error)) = self.rejects.as_mut().map(|file| file.add(&rejects)) {
            self.write_failure.get_or_insert(error);
        }
        for (origin, error) in rejects {
            if self.tally.rejected < SHOWN_REJECTS {
                self.observer.note(&format!("line {}: {error}", origin.line));
            }
            self.tally.count(&Outcome::Rejected(error));
        }
        if let Some(end) = end {
            self.observer.advanced(&self.tally, end);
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
