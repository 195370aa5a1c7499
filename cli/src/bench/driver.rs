//! Sends the operations to the node, and checks what comes back.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::future::ready;
use std::time::{Duration, Instant};

use foreshore::{Db, Error, ErrorKind, Item, Mode, Outcome, Put, ReadLevel, Result, Write, limits};
use futures::stream::{self, StreamExt, TryStreamExt};

use super::args::BenchArgs;
use super::dataset::Dataset;
use super::history::{Anomaly, History};
use super::pace::Pace;
use super::stats::{Failure, Stats};
use super::values::{Key, Values};
use super::workload::{Mix, Operation, Workload};
use crate::output;

const LOAD_BATCH_BYTES: usize = 128 << 10;
const LOAD_BATCHES_IN_FLIGHT: usize = 4;
/// An edge can queue writes much faster than a distant core decides them.
const OUTBOX_TIMEOUT: Duration = Duration::from_mins(5);

pub struct Driver<'a> {
    db: Db,
    dataset: &'a Dataset,
    args: &'a BenchArgs,
    interrupted: &'a Cell<bool>,
    values: Values,
    history: RefCell<History>,
    next_record: Cell<u64>,
    inserting: RefCell<BTreeSet<u64>>,
}

/// One workload under way.
struct Run<'a> {
    pace: Pace<'a>,
    stats: RefCell<Stats>,
}

enum Completion {
    Done,
    OutOfTime,
}

impl<'a> Driver<'a> {
    pub fn new(
        db: &Db,
        dataset: &'a Dataset,
        args: &'a BenchArgs,
        interrupted: &'a Cell<bool>,
    ) -> Self {
        Self {
            db: args.freshness.apply(db.clone()),
            dataset,
            args,
            interrupted,
            values: Values::new(args.value_size, args.seed),
            history: RefCell::default(),
            next_record: Cell::new(args.records),
            inserting: RefCell::default(),
        }
    }

    /// After a failure, the batches already sent are still waited for.
    pub async fn load(&self) -> Result<()> {
        let weight = self.args.value_size + self.dataset.id.len() + limits::ENVELOPE;
        let (batch, records) = (LOAD_BATCH_BYTES.div_ceil(weight), self.args.records);
        let outcome = &RefCell::new(Ok(()));
        stream::iter((0..records).step_by(batch))
            .take_while(|_| ready(outcome.borrow().is_ok() && !self.interrupted.get()))
            .for_each_concurrent(LOAD_BATCHES_IN_FLIGHT, |first| async move {
                if let Err(error) = self.load_batch((first..records).take(batch)).await {
                    *outcome.borrow_mut() = Err(error);
                }
            })
            .await;
        outcome.replace(Ok(()))
    }

    async fn load_batch(&self, records: impl Iterator<Item = u64>) -> Result<()> {
        let attempts =
            Vec::from_iter(records.map(|it| self.history.borrow_mut().begin(Key::of(it))));
        let puts = attempts.iter().map(|it| self.put(it.key, it.generation));
        self.db.write(Write::from_iter(puts).wait()).await?;
        attempts.into_iter().for_each(|attempt| self.history.borrow_mut().acknowledged(attempt));
        Ok(())
    }

    pub async fn run(&self, workload: Workload) -> Stats {
        let (mut mix, mut begun) = (Mix::new(workload, self.args.records, self.args.seed), 0);
        let pace = Pace::start(self.args, self.interrupted);
        let run = Run { pace, stats: RefCell::new(Stats::new(workload)) };
        let begin = |due| {
            begun += 1;
            self.time(&run, mix.draw(self.settled_records()), due)
        };
        run.pace.arrivals().for_each_concurrent(usize::from(self.args.in_flight), begin).await;
        let mut stats = run.stats.into_inner();
        stats.elapsed = run.pace.started.elapsed();
        stats.unfinished += run.pace.missed(begun);
        stats
    }

    /// Lets an edge's outbox drain, so that it neither slows the next workload nor hides a refusal.
    pub async fn await_decisions(&self, rejected_before: u64) -> Result<()> {
        let synced = self.db.with_timeout(OUTBOX_TIMEOUT).sync().await;
        synced.map_err(|error| error.context("the queued writes are not all decided"))?;
        match self.db.status().await?.rejected.saturating_sub(rejected_before) {
            0 => Ok(()),
            rejected => Err(Error::internal(format!(
                "the core rejected {rejected} of the edge's queued writes; \
                 `outbox rejected` on the edge says why"
            ))),
        }
    }

    /// How many records there are before the first that is still being inserted.
    fn settled_records(&self) -> u64 {
        self.inserting.borrow().first().copied().unwrap_or(self.next_record.get())
    }

    async fn time(&self, run: &Run<'_>, operation: Operation, due: Instant) {
        let outcome = self.perform(run, operation).await;
        let mut stats = run.stats.borrow_mut();
        match outcome {
            Ok(Completion::Done) => stats.succeeded(operation, due.elapsed()),
            Ok(Completion::OutOfTime) => stats.unfinished += 1,
            Err(failure) => {
                if stats.failed(operation, &failure) {
                    let (workload, name) = (stats.workload, operation.name());
                    output::warn(format_args!("{workload}: {name} failed: {failure}"));
                }
            }
        }
    }

    async fn perform(&self, run: &Run<'_>, operation: Operation) -> Result<Completion, Failure> {
        match operation {
            Operation::Read(record) => drop(self.read(&self.db, Key::of(record)).await?),
            Operation::Update(record) => self.write(run, Key::of(record), |put| put).await?,
            Operation::Insert => self.insert(run).await?,
            Operation::Scan { from, length } => self.scan(Key::of(from), length).await?,
            Operation::ReadModifyWrite(record) => return self.modify(run, Key::of(record)).await,
        }
        Ok(Completion::Done)
    }

    async fn read(&self, db: &Db, key: Key) -> Result<Option<Item>, Failure> {
        let expected = self.history.borrow().expect(key);
        let item = db.get(&self.dataset.ns, &self.dataset.id, key.to_string()).await?;
        let generation = item.as_ref().map_or(Ok(0), |item| self.generation(key, item))?;
        self.history.borrow().check(expected, generation)?;
        Ok(item)
    }

    async fn scan(&self, from: Key, length: usize) -> Result<(), Failure> {
        let expected = self.history.borrow().expect_scan(from, length);
        let mut items =
            self.db.scan(self.dataset.query().from(from.to_string()).limit(length as u64));
        let mut found = Vec::with_capacity(length);
        while let Some(item) = items.try_next().await? {
            let key = Key::parse(&item.key).ok_or(Anomaly::Disordered(from))?;
            found.push((key, self.generation(key, &item)?));
        }
        Ok(self.history.borrow().check_scan(from, length, &expected, &found)?)
    }

    async fn insert(&self, run: &Run<'_>) -> Result<()> {
        let record = self.next_record.replace(self.next_record.get() + 1);
        self.inserting.borrow_mut().insert(record);
        let written = self.write(run, Key::of(record), |put| put).await;
        self.inserting.borrow_mut().remove(&record);
        written
    }

    async fn modify(&self, run: &Run<'_>, key: Key) -> Result<Completion, Failure> {
        let mut item = self.read(&self.db, key).await?;
        if self.dataset.mode == Mode::Timestamp {
            // There are no conditions here. The write is stamped later than what was read.
            self.write(run, key, |put| put).await?;
            return Ok(Completion::Done);
        }
        loop {
            let version = item.ok_or(Anomaly::Missing(key))?.version;
            let conflict = match self.write(run, key, |put| put.if_version(version)).await {
                Ok(()) => return Ok(Completion::Done),
                Err(error) if error.kind() == ErrorKind::ConditionFailed => error,
                Err(error) => return Err(error.into()),
            };
            run.stats.borrow_mut().conflicts += 1;
            if run.pace.is_over() {
                return Ok(Completion::OutOfTime);
            }
            // An edge may not have the winner's write yet.
            item = self.read(&self.db.with_read_level(ReadLevel::Latest), key).await?;
            if item.as_ref().is_some_and(|item| item.version == version) {
                return Err(conflict.context("refused though nothing had changed").into());
            }
        }
    }

    async fn write(&self, run: &Run<'_>, key: Key, guard: impl FnOnce(Put) -> Put) -> Result<()> {
        let attempt = self.history.borrow_mut().begin(key);
        let put = guard(self.put(key, attempt.generation));
        let written = self.db.write(Write { wait: self.args.wait, ..put.into() }).await;
        match &written {
            Ok(receipt) => {
                self.history.borrow_mut().acknowledged(attempt);
                let is_queued = matches!(receipt.outcome(), Outcome::Queued(_));
                run.stats.borrow_mut().queued += u64::from(is_queued);
            }
            Err(error) if error.kind() == ErrorKind::OutcomeUnknown => {}
            Err(_) => self.history.borrow_mut().refused(attempt),
        }
        written.map(drop)
    }

    fn put(&self, key: Key, generation: u64) -> Put {
        self.dataset.put(key, self.values.make(key, generation))
    }

    fn generation(&self, key: Key, item: &Item) -> Result<u64, Anomaly> {
        self.values.generation(key, &item.value).ok_or(Anomaly::NeverWritten(key))
    }
}
