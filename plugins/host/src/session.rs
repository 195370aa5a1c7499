//! The host's side of one call, in terms that no version of the contract owns.
//!
//! An error from here traps the instance, so a plugin cannot carry on past one. Two sorts travel
//! that way: the transaction's own [`foreshore_model::Error`], which the caller gets unchanged, and
//! a plain message saying what the plugin did wrong.

mod record;

use std::any::Any;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foreshore_model::plugin::Level;
use foreshore_model::{Get, Item, Op, Page, Put, Query, Value, limits};
use wasmtime::{Error, Result, bail, ensure};

use self::record::Pass;
pub(crate) use self::record::{Entry, EntryPage};
use crate::limits::{Allowance, Memory};
use crate::text::printable;
use crate::{Invocation, Journal, Limits, Record, Transaction};

/// What a log line weighs beyond its text, so that empty lines are not free.
const LOG_LINE_OVERHEAD: usize = 64;

/// A transaction whose type is forgotten for the length of a call, so that one linker serves all.
pub(crate) trait LentTransaction: Transaction + Any {}

impl<T: Transaction> LentTransaction for T {}

pub(crate) trait LentRecord: Record + Any {}

impl<R: Record> LentRecord for R {}

/// A call's way to the data.
pub(crate) enum Access {
    /// While a plugin is loaded, or checks its config.
    None,
    /// A metric is given all that it needs.
    Vectors,
    Transaction(Box<dyn LentTransaction>),
    Record(Box<dyn LentRecord>, Vec<Pass>),
}

pub(crate) struct Session {
    pub invocation: Invocation,
    pub memory: Memory,
    /// Whether the call has its thread to itself, and that thread still has its priority.
    pub may_step_down: bool,
    access: Access,
    journal: Arc<Journal>,
    time_limit: Duration,
    /// Since when the limit counts, and how long the call had run before that.
    started: Instant,
    time_before: Duration,
    /// The limit is to count afresh from the next tick, which spares a quick call reading the clock.
    pub restarts_at_tick: bool,
    host_calls: Allowance,
    host_bytes: Allowance,
    log_bytes: Allowance,
}

impl Session {
    pub fn new(limits: &Limits, journal: Arc<Journal>) -> Self {
        Self {
            invocation: Invocation::default(),
            may_step_down: false,
            memory: Memory(Allowance::new(limits.memory, "bytes of memory")),
            access: Access::None,
            journal,
            time_limit: limits.time,
            started: Instant::now(),
            time_before: Duration::ZERO,
            restarts_at_tick: false,
            host_calls: Allowance::new(limits.host_calls, "reads and writes"),
            host_bytes: Allowance::new(limits.host_bytes, "bytes read and written"),
            log_bytes: Allowance::new(limits.log_bytes, "bytes logged"),
        }
    }

    pub fn begin(&mut self, invocation: Invocation, access: Access) {
        (self.invocation, self.access) = (invocation, access);
        self.renew(Duration::ZERO);
    }

    /// Starts every limit afresh but that on memory, for a call that has run this long.
    fn renew(&mut self, time_before: Duration) {
        (self.started, self.time_before) = (Instant::now(), time_before);
        for allowance in [&mut self.host_calls, &mut self.host_bytes, &mut self.log_bytes] {
            allowance.renew();
        }
    }

    pub fn time_spent(&self) -> Duration {
        self.time_before + self.started.elapsed()
    }

    pub fn is_function(&self) -> bool {
        matches!(self.access, Access::Transaction(_))
    }

    pub fn check_time(&mut self) -> Result<()> {
        if std::mem::take(&mut self.restarts_at_tick) {
            (self.time_before, self.started) = (self.time_spent(), Instant::now());
        }
        let allowed = self.time_limit;
        ensure!(self.started.elapsed() < allowed, "passed the time limit of {allowed:?}");
        Ok(())
    }

    /// Enters the call in the journal, and gives back the transaction or record that it was lent.
    pub fn end<T: 'static>(&mut self, failure: Option<String>) -> T {
        let Invocation { plugin, function, .. } = &self.invocation;
        self.journal.count(plugin, self.time_spent(), failure.is_some());
        if let Some(cause) = failure {
            self.journal.write(plugin, Level::Error, function, cause);
        }
        let lent: Box<dyn Any> = match std::mem::replace(&mut self.access, Access::None) {
            Access::None | Access::Vectors => Box::new(()),
            Access::Transaction(transaction) => transaction,
            Access::Record(record, _) => record,
        };
        *lent.downcast().expect("a session keeps what it was lent")
    }

    fn transaction(&mut self) -> Result<&mut dyn LentTransaction> {
        match &mut self.access {
            Access::Transaction(transaction) => Ok(&mut **transaction),
            _ => bail!("it used the transaction outside a call of one of its functions"),
        }
    }

    pub fn get(&mut self, get: Get) -> Result<Option<Item>> {
        get.validate().map_err(bad_request)?;
        self.admit(get.ns.len() + get.id.len() + get.key.len())?;
        let item = self.transaction()?.get(get)?;
        item.iter().try_for_each(|item| self.hand_over(item))?;
        Ok(item)
    }

    pub fn scan(&mut self, query: Query) -> Result<Page> {
        query.validate().map_err(bad_request)?;
        let keys = query.from.len() + query.to.as_ref().map_or(0, |to| to.len());
        let token = query.resume.as_ref().map_or(0, |token| token.0.len());
        self.admit(query.scope.ns().len() + query.scope.prefix().len() + keys + token)?;
        let keys_only = query.keys_only;
        let mut page = self.transaction()?.scan(query)?;
        for item in &mut page.items {
            item.large.take_if(|_| keys_only);
            self.hand_over(item)?;
        }
        Ok(page)
    }

    pub fn write(&mut self, op: Op) -> Result<()> {
        op.validate().map_err(bad_request)?;
        if let Op::Put(Put { id, value: Value::Inline(value), .. }) = &op
            && value.len() > limits::CHUNK.max
        {
            return Err(too_large("write", id));
        }
        self.admit(op.weight())?;
        Ok(self.transaction()?.write(op)?)
    }

    pub fn log(&mut self, level: Level, message: &str) -> Result<()> {
        let line = printable(message);
        self.log_bytes.spend(line.len() + LOG_LINE_OVERHEAD)?;
        let Invocation { plugin, function, .. } = &self.invocation;
        match level {
            Level::Error => tracing::error!(target: "plugin", plugin, function, "{line}"),
            Level::Warn => tracing::warn!(target: "plugin", plugin, function, "{line}"),
            Level::Info => tracing::info!(target: "plugin", plugin, function, "{line}"),
            Level::Debug => tracing::debug!(target: "plugin", plugin, function, "{line}"),
        }
        if !matches!(self.access, Access::None) {
            self.journal.write(plugin, level, function, line);
        }
        Ok(())
    }

    fn admit(&mut self, request_bytes: usize) -> Result<()> {
        self.host_calls.spend(1)?;
        self.host_bytes.spend(request_bytes)
    }

    fn hand_over(&mut self, item: &Item) -> Result<()> {
        // Its value is still in chunks, and would pass for an empty one.
        if item.large.is_some() {
            return Err(too_large("read", &item.id));
        }
        self.host_bytes.spend(item.weight())
    }
}

/// Blames the plugin for a request that no client could have made either.
pub(crate) fn bad_request(cause: foreshore_model::Error) -> Error {
    Error::msg(format!("made a bad request: {cause}"))
}

fn too_large(verb: &str, id: &str) -> Error {
    let max = limits::CHUNK.max;
    Error::msg(format!("tried to {verb} a value in {id:?} over a function's limit of {max} bytes"))
}
