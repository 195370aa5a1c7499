//! The host's side of one call, independent of the version of the plugin interface.
//!
//! Every request from the plugin passes through a [`Session`], which validates it, charges it to
//! the call's budgets and forwards it to the transaction or record. An error traps the instance, so
//! a plugin cannot continue past one. It is either the transaction's own
//! [`foreshore_model::Error`], which the caller gets unchanged, or a message that says what the
//! plugin did wrong.
//!
//! For a policy, each page read resets the budgets, so a record may be of any size. The call still
//! ends, because a pass only moves forward and the number of passes is limited.

use std::any::Any;
use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use foreshore_model::plugin::{Decision, Level};
use foreshore_model::{
    Aggregate, Aggregated, ErrorKind, Get, Hit, Item, Op, Page, PageToken, Put, Query, Search,
    Value, limits,
};
use web_time::Instant;

use crate::backend::{Error, Result, bail, ensure};
use crate::call::{Allowance, Invocation, Record, Transaction};
use crate::journal::{Journal, printable};
use crate::large_values::{Loaded, MAX_WAIT, Reserve};
use crate::limits::{Budget, Limits, Memory, QUICK, WouldBlock, lower_priority};

/// Charged for each log line on top of its text, so that empty lines are not free.
const LOG_LINE_OVERHEAD: usize = 64;

/// An inline call is stopped at this tick. Not at the first, which a call of any length may meet,
/// and which is all that a call sees of the ticks that passed while its thread was descheduled.
pub(crate) const INLINE_TICKS: u32 = 2;

/// What a plugin returned. The outer error is a trap, and the inner one the plugin's own.
pub(crate) type Returned<T> = Result<Result<T, String>>;

/// A type-erased transaction, so that one linker serves every type. It is downcast after the call.
pub(crate) trait AnyTransaction: Transaction + Any {}

impl<T: Transaction> AnyTransaction for T {}

pub(crate) trait AnyRecord: Record + Any {}

impl<R: Record> AnyRecord for R {}

/// The data that a call may access.
pub(crate) enum Access {
    /// While a plugin is loaded, or checks its config.
    None,
    /// A metric gets its vectors as arguments, and accesses nothing.
    Vectors,
    Transaction(Box<dyn AnyTransaction>),
    Record(Box<dyn AnyRecord>, Vec<Pass>),
}

pub(crate) struct Session {
    pub invocation: Invocation,
    pub memory: Memory,
    /// Whether the call has its thread to itself, and that thread still has its priority.
    pub may_lower_priority: bool,
    /// For an inline call, the ticks until it is stopped.
    ticks_left: Option<u32>,
    /// Whether the call has scanned or deleted a range.
    pub has_used_range: bool,
    access: Access,
    journal: Arc<Journal>,
    reserve: Arc<Reserve>,
    time_limit: Duration,
    /// When the time limit last restarted, and how long the call had run before that. A function's
    /// limit never restarts, but moves on by the time for which it has waited for the reserve.
    started: Instant,
    time_before: Duration,
    /// Restart the time limit at the next tick. This saves a quick call from reading the clock.
    pub restarts_at_tick: bool,
    host_calls: Budget,
    host_bytes: Budget,
    log_bytes: Budget,
}

impl Session {
    pub fn new(limits: &Limits, journal: Arc<Journal>, reserve: Arc<Reserve>) -> Self {
        Self {
            invocation: Invocation::default(),
            may_lower_priority: false,
            ticks_left: None,
            has_used_range: false,
            memory: Memory {
                budget: Budget::new(limits.memory, "bytes of memory"),
                is_inline: false,
            },
            access: Access::None,
            journal,
            reserve,
            time_limit: limits.time,
            started: Instant::now(),
            time_before: Duration::ZERO,
            restarts_at_tick: false,
            host_calls: Budget::new(limits.host_calls, "reads and writes"),
            host_bytes: Budget::new(limits.host_bytes, "bytes read and written"),
            log_bytes: Budget::new(limits.log_bytes, "bytes logged"),
        }
    }

    pub fn begin(&mut self, invocation: Invocation, access: Access) {
        (self.invocation, self.access) = (invocation, access);
        (self.ticks_left, self.has_used_range, self.memory.is_inline) = (None, false, false);
        self.reset(Duration::ZERO);
    }

    /// Makes the call that has just begun fail with [`WouldBlock`] before it can take long.
    pub fn set_inline(&mut self) {
        (self.ticks_left, self.memory.is_inline) = (Some(INLINE_TICKS), true);
    }

    /// Resets every limit except memory. `time_before` is how long the call has already run.
    fn reset(&mut self, time_before: Duration) {
        (self.started, self.time_before) = (Instant::now(), time_before);
        for budget in [&mut self.host_calls, &mut self.host_bytes, &mut self.log_bytes] {
            budget.reset();
        }
    }

    pub fn time_spent(&self) -> Duration {
        self.time_before + self.started.elapsed()
    }

    pub fn is_function(&self) -> bool {
        matches!(self.access, Access::Transaction(_))
    }

    /// Fails if the call has run for too long.
    pub fn tick(&mut self) -> Result<()> {
        self.ticks_left = self.ticks_left.map(|left| left - 1);
        if self.ticks_left == Some(0) {
            return Err(WouldBlock.into());
        }
        if std::mem::take(&mut self.restarts_at_tick) {
            (self.time_before, self.started) = (self.time_spent(), Instant::now());
        }
        self.check_time("")
    }

    fn check_time(&self, during: &str) -> Result<()> {
        let allowed = self.time_limit;
        ensure!(self.started.elapsed() < allowed, "passed the time limit of {allowed:?}{during}");
        Ok(())
    }

    /// Records the call in the journal, and returns its transaction or record.
    pub fn end<T: 'static>(&mut self, failure: Option<String>) -> T {
        let Invocation { plugin, function, .. } = &self.invocation;
        self.journal.count(plugin, self.time_spent(), failure.is_some());
        if let Some(cause) = failure {
            self.journal.write(plugin, Level::Error, function, cause);
        }
        let data: Box<dyn Any> = match std::mem::replace(&mut self.access, Access::None) {
            Access::None | Access::Vectors => Box::new(()),
            Access::Transaction(transaction) => transaction,
            Access::Record(record, _) => record,
        };
        *data.downcast().expect("the type is the one given to `begin`")
    }

    fn transaction(&mut self) -> Result<&mut dyn AnyTransaction> {
        match &mut self.access {
            Access::Transaction(transaction) => Ok(&mut **transaction),
            _ => bail!("it used the transaction outside a call of one of its functions"),
        }
    }

    /// No tick interrupts the host, and a range can hold any number of rows, so an inline call stops.
    fn use_range(&mut self) -> Result<()> {
        self.has_used_range = true;
        self.ticks_left.map_or(Ok(()), |_| Err(WouldBlock.into()))
    }

    /// Makes a read of any number of rows. No tick reaches it, so it asks for the time itself.
    /// `during` ends the error if the time runs out.
    fn read_range<T>(
        &mut self,
        during: &str,
        request_bytes: usize,
        read: impl FnOnce(&mut dyn AnyTransaction, Allowance) -> foreshore_model::Result<T>,
    ) -> Result<T> {
        self.use_range()?;
        self.charge_request(request_bytes)?;
        let (started, allowed, bytes) = (self.started, self.time_limit, self.host_bytes.left());
        let may_lower_priority = Cell::new(self.may_lower_priority);
        let (reserve, may_wait) = (self.reserve.clone(), MAX_WAIT.saturating_sub(self.time_before));
        let loaded = Loaded::new(&reserve, self.memory.budget.left(), may_wait);
        let charge_chunk = |bytes: usize| loaded.add(bytes);
        let out_of_time = || {
            let spent = started.elapsed().saturating_sub(loaded.waited.get());
            if spent > QUICK && may_lower_priority.take() {
                lower_priority();
            }
            spent >= allowed
        };
        let allowance = Allowance { out_of_time: &out_of_time, bytes, charge_chunk: &charge_chunk };
        let outcome = read(self.transaction()?, allowance);
        self.may_lower_priority = may_lower_priority.get();
        // The wait is other calls' doing, so it must not use up this one's time.
        self.started += loaded.waited.get();
        self.time_before += loaded.waited.get();
        // This comes first. Were it the node's error, a queued call would be tried again for ever.
        self.check_time(during)?;
        Ok(outcome?)
    }

    pub fn get(&mut self, get: Get) -> Result<Option<Item>> {
        get.validate().map_err(bad_request)?;
        self.charge_request(get.ns.len() + get.id.len() + get.key.len())?;
        let item = self.transaction()?.get(get)?;
        item.iter().try_for_each(|item| self.charge_item(item))?;
        Ok(item)
    }

    pub fn scan(&mut self, query: Query) -> Result<Page> {
        query.validate().map_err(bad_request)?;
        let (bytes, keys_only) = (weight(&query), query.keys_only);
        let mut page =
            self.read_range(" in a scan", bytes, |data, allowance| data.scan(query, allowance))?;
        for item in &mut page.items {
            item.large.take_if(|_| keys_only);
            self.charge_item(item)?;
        }
        Ok(page)
    }

    pub fn aggregate(&mut self, asked: Aggregate) -> Result<Aggregated> {
        asked.validate().map_err(bad_request)?;
        let bytes = weight(&asked.query);
        let during = " in an aggregate";
        let done =
            self.read_range(during, bytes, |data, allowance| data.aggregate(asked, allowance))?;
        let groups = done.groups.iter().map(|it| it.group.len() + it.value.len());
        self.host_bytes.spend(done.value.len() + groups.sum::<usize>())?;
        Ok(done)
    }

    pub fn search(&mut self, search: Search) -> Result<Vec<Hit>> {
        search.validate().map_err(bad_request)?;
        let bytes = search.scope.prefix().len() + search.text.as_ref().map_or(0, String::len);
        let during = " in a keyword search, which in a function reads every item in its scope; \
                      narrow the scope, or search from the client";
        let hits =
            self.read_range(during, bytes, |data, allowance| data.search(search, allowance))?;
        hits.iter().try_for_each(|hit| self.charge_item(&hit.item))?;
        Ok(hits)
    }

    pub fn write(&mut self, op: Op) -> Result<()> {
        op.validate().map_err(bad_request)?;
        if let Op::Put(Put { id, value: Value::Inline(value), .. }) = &op
            && value.len() > limits::CHUNK.max
        {
            return Err(too_large("write", id));
        }
        if matches!(op, Op::DeleteRange(_)) {
            self.use_range()?;
        }
        self.charge_request(op.weight())?;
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

    fn charge_request(&mut self, request_bytes: usize) -> Result<()> {
        self.host_calls.spend(1)?;
        self.host_bytes.spend(request_bytes)
    }

    fn charge_item(&mut self, item: &Item) -> Result<()> {
        // A large value is stored in chunks, and would look empty to the plugin.
        if item.large.is_some() {
            return Err(too_large("read", &item.id));
        }
        self.host_bytes.spend(item.weight())
    }
}

/// What a query is charged, before its answer.
fn weight(query: &Query) -> usize {
    let ids = query.from_id.iter().chain(&query.to_id).map(String::len).sum::<usize>();
    let keys = query.from.len() + query.to.as_ref().map_or(0, |to| to.len());
    let token = query.resume.as_ref().map_or(0, |token| token.0.len());
    query.scope.ns().len() + query.scope.prefix().len() + ids + keys + token
}

/// Reports an invalid request as the plugin's error.
pub(crate) fn bad_request(cause: foreshore_model::Error) -> Error {
    Error::msg(format!("made a bad request: {cause}"))
}

fn too_large(verb: &str, id: &str) -> Error {
    let max = limits::CHUNK.max;
    Error::msg(format!("tried to {verb} a value in {id:?} over a function's limit of {max} bytes"))
}

const MAX_PASSES: usize = 8;

pub(crate) struct Pass {
    reverse: bool,
    keys_only: bool,
    resume: Option<PageToken>,
    ended: bool,
}

/// An item, and whether the policy asked to go without its value.
pub(crate) struct Entry {
    pub item: Item,
    pub keys_only: bool,
}

pub(crate) struct EntryPage {
    pub entries: Vec<Entry>,
    pub more: bool,
}

impl Session {
    fn record(&mut self) -> Result<(&mut dyn AnyRecord, &mut Vec<Pass>)> {
        match &mut self.access {
            Access::Record(record, passes) => Ok((&mut **record, passes)),
            _ => bail!("it used the record outside a call of its policy"),
        }
    }

    pub fn get_entry(&mut self, key: &[u8]) -> Result<Option<Entry>> {
        limits::KEY.check(key.len()).map_err(bad_request)?;
        self.charge_request(key.len())?;
        let item = self.record()?.0.get(key)?;
        self.host_bytes.spend(item.as_ref().map_or(0, Item::weight))?;
        Ok(item.map(|item| Entry { item, keys_only: false }))
    }

    pub fn begin_pass(&mut self, reverse: bool, keys_only: bool) -> Result<u32> {
        let (_, passes) = self.record()?;
        ensure!(passes.len() < MAX_PASSES, "passed the limit of {MAX_PASSES} passes over a record");
        passes.push(Pass { reverse, keys_only, resume: None, ended: false });
        Ok(passes.len() as u32 - 1)
    }

    pub fn read_pass(&mut self, pass: u32) -> Result<EntryPage> {
        let ran = self.time_spent();
        let (record, passes) = self.record()?;
        let Some(pass) = passes.get_mut(pass as usize).filter(|pass| !pass.ended) else {
            bail!("read from a pass that has ended, or was never begun");
        };
        let page = record.page(pass.reverse, pass.resume.take());
        let page = page.map(|page| {
            (pass.ended, pass.resume) = (page.next.is_none(), page.next);
            let entry = |item| Entry { item, keys_only: pass.keys_only };
            EntryPage { entries: page.items.into_iter().map(entry).collect(), more: !pass.ended }
        });
        self.reset(ran);
        Ok(page?)
    }

    pub fn decide(&mut self, decision: Decision) -> Result<()> {
        self.charge_request(decision.weight())?;
        self.record()?.0.decide(decision).map_err(|error| match error.kind() {
            ErrorKind::Invalid => bad_request(error),
            _ => Error::from(error),
        })
    }

    pub fn tolerate_puts(&mut self) -> Result<()> {
        self.record().map(|(record, _)| record.tolerate_puts())
    }
}
