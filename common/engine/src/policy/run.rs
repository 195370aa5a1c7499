//! Running a policy on a view, and batching its decisions into steps.

use std::sync::Arc;
use std::time::Duration;

use foreshore_host::{Record, Subject};
use foreshore_model::limits::Limit;
use foreshore_model::plugin::Decision;
use foreshore_model::{
    Error, ErrorKind, Format, Item, Mode, Namespace, Page, PageToken, Query, Result, Timestamp,
    json, limits,
};
use foreshore_state::{Snapshot, View};
use web_time::Instant;

use super::{RecordDecisions, RunOutcome, Step};
use crate::Plugins;
use crate::prepare::not_json;

const SUMMARY: Limit = Limit { what: "summary", unit: "items", max: 1000 };
const SUMMARY_BYTES: Limit = Limit { what: "what a summary replaces", ..limits::BATCH_BYTES };
/// The approximate limits of one step. They are small because other writes wait for a step.
const STEP_ROWS: usize = 128;
const STEP_BYTES: usize = 256 << 10;
/// A round starts no record after this long, because its view is likely to be out of date.
const ROUND_TIME: Duration = Duration::from_millis(50);

/// A batch of records to run a policy on, and the view to read them from.
pub struct Round<S> {
    pub view: Arc<View<S>>,
    pub ns: Namespace,
    /// The policy's name. It is the namespace's own, except in a dry run.
    pub policy: String,
    pub ids: Vec<String>,
    pub now: Timestamp,
}

/// Commits a step, and returns whether its last part was applied. Between the pages of a large
/// record it is also given an empty step, so that it can pause the round, or cancel it with an
/// error.
type CommitStep = Box<dyn FnMut(Step) -> Result<bool> + Send>;

impl Plugins {
    /// Runs the policy, and passes each step to `commit`. Returns how many records it processed,
    /// which is at least one. Blocks.
    pub fn run_policy<S: Snapshot + Send + Sync + 'static>(
        &self,
        Round { view, ns, policy, ids, now }: Round<S>,
        commit: impl FnMut(Step) -> Result<bool> + Send + 'static,
    ) -> Result<usize> {
        let plugin = view.catalog().plugin(&policy)?.clone();
        let (component, time) =
            (self.component(&view, &plugin)?, now.max(view.replica.time.next()));
        let horizon = if ns.mode == Mode::Serial { Some(time) } else { ns.horizon_at(time) };
        let mut subject = Subject {
            plugin: policy,
            ns: ns.name.clone(),
            id: String::new(),
            time,
            horizon,
            config: plugin.settings.config.clone(),
        };
        let mut txn = PolicyTxn {
            step: Step { ns, seen: view.position(), time, parts: Vec::new() },
            filled: Cost::default(),
            commit: Box::new(commit),
            view,
            horizon,
            current: CurrentRecord::default(),
        };
        let (started, mut done) = (Instant::now(), 0);
        for id in ids {
            subject.id.clone_from(&id);
            txn.current = CurrentRecord { id, ..CurrentRecord::default() };
            let mut outcome = Ok(RunOutcome::Empty);
            if txn.has_items()? {
                let again;
                (again, txn) = component.compact(&subject, txn);
                outcome = again.map(|again| RunOutcome::Done { again });
            }
            txn.end(outcome)?;
            done += 1;
            if started.elapsed() >= ROUND_TIME {
                break;
            }
        }
        txn.commit_step().map(|_| done)
    }
}

/// What some decisions cost the sequencer.
#[derive(Clone, Copy, Default)]
struct Cost {
    rows: usize,
    bytes: usize,
}

impl Cost {
    fn and(self, other: Self) -> Self {
        Self { rows: self.rows + other.rows, bytes: self.bytes + other.bytes }
    }

    fn fills_a_step(self) -> bool {
        self.rows >= STEP_ROWS || self.bytes >= STEP_BYTES
    }
}

/// The data as a running policy sees it, and the step that collects its decisions.
struct PolicyTxn<S> {
    view: Arc<View<S>>,
    horizon: Option<Timestamp>,
    current: CurrentRecord,
    step: Step,
    filled: Cost,
    commit: CommitStep,
}

/// The record that the policy is running on.
#[derive(Default)]
struct CurrentRecord {
    id: String,
    /// Not yet in a step, so they are discarded if the policy fails.
    decisions: Vec<(Decision, Cost)>,
    cost: Cost,
    tolerates_puts: bool,
    /// An earlier part conflicted with a write, so the remaining decisions must be discarded.
    has_conflict: bool,
}

impl<S: Snapshot> PolicyTxn<S> {
    fn query(&self) -> Query {
        Query::record(&self.step.ns.name, &self.current.id)
    }

    /// Reads backwards, because tombstones mostly gather at the start of a record.
    fn has_items(&self) -> Result<bool> {
        let last = self.query().reverse().keys_only().limit(1);
        Ok(!self.view.reader(self.step.time).page(&last, || false)?.items.is_empty())
    }

    fn item(&self, key: &[u8]) -> Result<Option<Item>> {
        self.view.reader(self.step.time).get(&self.step.ns, &self.current.id, key)
    }

    fn end(&mut self, outcome: Result<RunOutcome>) -> Result<()> {
        match outcome {
            _ if self.current.has_conflict => Ok(()),
            Ok(outcome) => self.flush_decisions(Some(outcome)),
            Err(error) if error.kind() == ErrorKind::Plugin => {
                (self.current.decisions, self.current.cost) = Default::default();
                self.flush_decisions(Some(RunOutcome::Failed(error)))
            }
            Err(error) => Err(error),
        }
    }

    /// Moves the record's decisions into steps. They are split only if they do not fit in one.
    fn flush_decisions(&mut self, outcome: Option<RunOutcome>) -> Result<()> {
        let cost = std::mem::take(&mut self.current.cost);
        if !self.step.parts.is_empty() && self.filled.and(cost).fills_a_step() {
            self.commit_step()?;
        }
        let (id, tolerates_puts) = (self.current.id.clone(), self.current.tolerates_puts);
        let part = |decisions, outcome| RecordDecisions {
            id: id.clone(),
            decisions,
            tolerates_puts,
            outcome,
        };
        let mut gathered = Vec::new();
        for (decision, cost) in std::mem::take(&mut self.current.decisions) {
            if self.filled.fills_a_step() {
                self.step.parts.push(part(std::mem::take(&mut gathered), None));
                if !self.commit_step()? {
                    self.current.has_conflict = true;
                    return Ok(());
                }
            }
            self.filled = self.filled.and(cost);
            gathered.push(decision);
        }
        let is_last = outcome.is_some();
        self.step.parts.push(part(gathered, outcome));
        self.filled.rows += 1;
        if !is_last {
            self.current.has_conflict = !self.commit_step()?;
        }
        Ok(())
    }

    fn commit_step(&mut self) -> Result<bool> {
        let parts = std::mem::take(&mut self.step.parts);
        self.filled = Cost::default();
        (self.commit)(Step { parts, ..self.step.clone() })
    }

    /// Validates a decision and returns its cost. None if it would change nothing.
    fn cost_of(&self, decision: &Decision) -> Result<Option<Cost>> {
        if let Some(value) = decision.value() {
            limits::CHUNK.check(value.len())?;
            if self.step.ns.format == Format::Json {
                json::validate(value).map_err(|error| not_json(&self.step.ns, error))?;
            }
        }
        let mut bytes = decision.weight();
        match decision {
            Decision::Drop { key } => bytes += self.existing(key)?.value.len(),
            Decision::Rewrite { key, value } => match self.existing(key)? {
                old if old.value == value && old.large.is_none() => return Ok(None),
                old => bytes += old.weight(),
            },
            Decision::Summarise { sources, key, .. } => {
                limits::KEY.check(key.len())?;
                SUMMARY.check(sources.len())?;
                if sources.is_empty() {
                    return Err(Error::invalid("a summary needs at least one item to replace"));
                }
                let sources = sources.iter().map(|source| self.existing(source));
                for item in sources.chain(self.item(key).transpose()) {
                    let item = item?;
                    self.check_below_horizon(&item)?;
                    bytes += item.value.len();
                    SUMMARY_BYTES.check(bytes)?;
                }
            }
        }
        Ok(Some(Cost { rows: decision.keys().count(), bytes }))
    }

    fn existing(&self, key: &[u8]) -> Result<Item> {
        limits::KEY.check(key.len())?;
        self.item(key)?.ok_or_else(|| {
            Error::invalid(format!("the record has no item with key \"{}\"", key.escape_ascii()))
        })
    }

    /// Refuses to summarise an item above the horizon, which a late write could still correct or
    /// delete.
    fn check_below_horizon(&self, item: &Item) -> Result<()> {
        let why = match self.horizon {
            Some(horizon) if item.timestamp < horizon => return Ok(()),
            Some(horizon) => format!("it is not older than the horizon ({horizon})"),
            None => {
                "the namespace has no horizon; give it one with `ns alter --purge-after`".into()
            }
        };
        Err(Error::invalid(format!("cannot summarise \"{}\": {why}", item.key.escape_ascii())))
    }
}

impl<S: Snapshot + Send + Sync + 'static> Record for PolicyTxn<S> {
    fn get(&mut self, key: &[u8]) -> Result<Option<Item>> {
        self.item(key)
    }

    fn page(&mut self, reverse: bool, resume: Option<PageToken>) -> Result<Page> {
        if self.current.cost.fills_a_step() {
            self.flush_decisions(None)?;
        } else if resume.is_some() {
            self.commit_step()?;
        }
        if self.current.has_conflict {
            return Err(Error::condition_failed("the record was written to meanwhile"));
        }
        let query = Query { reverse, resume, ..self.query() };
        self.view.reader(self.step.time).page(&query, || true)
    }

    fn decide(&mut self, decision: Decision) -> Result<()> {
        if let Some(cost) = self.cost_of(&decision)? {
            self.current.cost = self.current.cost.and(cost);
            self.current.decisions.push((decision, cost));
        }
        Ok(())
    }

    fn tolerate_puts(&mut self) {
        self.current.tolerates_puts = true;
    }
}
