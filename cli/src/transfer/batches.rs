//! Reads the file on a thread of its own, and hands over its rows in batches.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use bytes::Bytes;
use foreshore::{Error, Op, Result};
use foreshore_files::{Origin, Reader};
use futures::executor::block_on;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

const BATCH_ROWS: usize = 1_000;
const BATCH_BYTES: usize = 512 << 10;
/// For all batches that are waiting or being written. A larger one goes alone.
const BUDGET_BYTES: usize = 16 << 20;

/// Consecutive rows.
#[derive(Default)]
pub struct Batch {
    pub ops: Vec<Op>,
    /// One for each operation.
    pub origins: Vec<Origin>,
    /// The rows among them that made no operation.
    pub rejects: Vec<(Origin, Error)>,
    bytes: usize,
    _budget: Option<OwnedSemaphorePermit>,
}

#[derive(Clone, Copy)]
pub struct Batching {
    pub rate: Option<NonZeroU32>,
    /// If false, reading stops at the first bad row.
    pub collect_rejects: bool,
}

/// What the [`Reader`] knows of a file before any of it is written.
pub struct Checked {
    pub preamble: Bytes,
    pub repeated: u64,
    pub mixed_columns: Option<String>,
}

pub struct Batches {
    receiver: mpsc::Receiver<Result<Batch>>,
    thread: Option<JoinHandle<()>>,
}

impl Batches {
    /// Returns once the whole file has been checked.
    pub async fn start(
        open: impl FnOnce() -> Result<Reader> + Send + 'static,
        batching: Batching,
    ) -> Result<(Self, Checked)> {
        let (opened, checked) = oneshot::channel();
        let (sender, receiver) = mpsc::channel(1);
        let thread = thread::spawn(move || {
            let reader = open();
            let checked = reader.as_ref().map_err(Error::clone).and_then(|reader| {
                Ok(Checked {
                    repeated: reader.check(batching.collect_rejects)?,
                    preamble: reader.preamble(),
                    mixed_columns: reader.mixed_columns(),
                })
            });
            let is_valid = checked.is_ok();
            if let (Ok(()), Ok(reader), true) = (opened.send(checked), reader, is_valid) {
                batching.send_all(reader, &sender);
            }
        });
        let checked = checked.await.map_err(|_| crashed())??;
        Ok((Self { receiver, thread: Some(thread) }, checked))
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> Result<Option<Batch>> {
        if let Some(batch) = self.receiver.recv().await {
            return batch.map(Some);
        }
        // A panic closes the channel too, and must not pass for the end of the file.
        self.thread.take().map_or(Ok(()), JoinHandle::join).map_err(|_| crashed())?;
        Ok(None)
    }
}

fn crashed() -> Error {
    Error::internal("the thread that reads the file crashed")
}

impl Batching {
    /// Ends early if the import has stopped listening.
    fn send_all(self, mut reader: Reader, sender: &mpsc::Sender<Result<Batch>>) -> Option<()> {
        let budget = Arc::new(Semaphore::new(BUDGET_BYTES));
        loop {
            let mut batch = Batch::default();
            let more = self.fill(&mut batch, &mut reader);
            let share = batch.bytes.min(BUDGET_BYTES) as u32;
            batch._budget = Some(block_on(budget.clone().acquire_many_owned(share)).ok()?);
            sender.blocking_send(Ok(batch)).ok()?;
            match more {
                Ok(true) => {}
                Ok(false) => return Some(()),
                Err(error) => return sender.blocking_send(Err(error)).ok(),
            }
        }
    }

    /// Returns whether more rows may follow.
    fn fill(self, batch: &mut Batch, reader: &mut Reader) -> Result<bool> {
        // Under `--rate`, ten batches a second keep the load even.
        let rows =
            self.rate.map_or(BATCH_ROWS, |rate| (rate.get() as usize / 10).clamp(1, BATCH_ROWS));
        while batch.ops.len() + batch.rejects.len() < rows && batch.bytes < BATCH_BYTES {
            let Some((mut origin, op)) = reader.next_op()? else { return Ok(false) };
            // The weight leaves out a value that travels in chunks, which the row's length covers.
            batch.bytes += origin.text.len().max(op.as_ref().map_or(0, Op::weight));
            match op {
                Ok(op) => {
                    if !self.collect_rejects {
                        origin.text = Bytes::new();
                    }
                    batch.ops.push(op);
                    batch.origins.push(origin);
                }
                Err(error) if self.collect_rejects => batch.rejects.push((origin, error)),
                Err(error) => return Err(bad_row(&origin, error)),
            }
        }
        Ok(true)
    }
}

pub fn bad_row(origin: &Origin, error: Error) -> Error {
    let message =
        format!("line {}: {error} (--rejects FILE sets bad rows aside and goes on)", origin.line);
    Error::new(error.kind(), message)
}
