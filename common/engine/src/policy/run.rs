//! Running a policy on a view, and cutting its decisions into steps.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foreshore_host::{Record, Subject};
use foreshore_model::limits::Limit;
use foreshore_model::plugin::Decision;
use foreshore_model::{
    Error, ErrorKind, Format, Item, Mode, Namespace, Page, PageToken, Query, Result, Timestamp,
    json, limits,
};
use foreshore_state::{Snapshot, View};

use super::{Ending, Part, Step};
use crate::Plugins;
use crate::check::not_json;

const SUMMARY: Limit = Limit { what: "summary", unit: "items", max: 1000 };
const SUMMARY_BYTES: Limit = Limit { what: "what a summary replaces", ..limits::BATCH_BYTES };
/// What one step may change, give or take a decision. Other writes wait for it, so it is small.
const STEP_ROWS: usize = 128;
const STEP_BYTES: usize = 256 << 10;
/// No record is begun on an older view than this, on which it would likely be out of date.
const ROUND_TIME: Duration = Duration::from_millis(50);

/// Some records for a policy to look at, in one view.
pub struct Round<S> {
    pub view: Arc<View<S>>,
    pub ns: Namespace,
    /// The namespace's own, except in a dry run.
    pub policy: String,
    pub ids: Vec<String>,
    pub now: Timestamp,
}

/// Takes a step, and says whether its last part stood. It is also offered an empty step between the
/// pages of a wide record, where it may rest, or fail to call the round off.
type Taker = Box<dyn FnMut(Step) -> Result<bool> + Send>;

impl Plugins {
    /// Returns how many of the round's records it dealt with, which is at least one. Blocks.
    pub fn run_policy<S: Snapshot + Send + Sync + 'static>(
        &self,
        Round { view, ns, policy, ids, now }: Round<S>,
        take: impl FnMut(Step) -> Result<bool> + Send + 'static,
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
        let mut look = Look {
            step: Step { ns, seen: view.position(), time, parts: Vec::new() },
            filled: Load::default(),
            take: Box::new(take),
            view,
            horizon,
            current: Current::default(),
        };
        let (started, mut done) = (Instant::now(), 0);
        for id in ids {
            subject.id.clone_from(&id);
            look.current = Current { id, ..Current::default() };
            let mut outcome = Ok(Ending::Empty);
            if look.has_items()? {
                let again;
                (again, look) = component.compact(&subject, look);
                outcome = again.map(|again| Ending::Done { again });
            }
            look.end(outcome)?;
            done += 1;
            if started.elapsed() >= ROUND_TIME {
                break;
            }
        }
        look.take_step().map(|_| done)
    }
}

/// What some decisions cost the sequencer.
#[derive(Clone, Copy, Default)]
struct Load {
    rows: usize,
    bytes: usize,
}

impl Load {
    fn and(self, other: Self) -> Self {
        Self { rows: self.rows + other.rows, bytes: self.bytes + other.bytes }
    }

    fn fills_a_step(self) -> bool {
        self.rows >= STEP_ROWS || self.bytes >= STEP_BYTES
    }
}

/// The data as a running policy sees it, and the step that its decisions are gathering in.
struct Look<S> {
    view: Arc<View<S>>,
    horizon: Option<Timestamp>,
    current: Current,
    step: Step,
    filled: Load,
    take: Taker,
}

/// The record being looked at.
#[derive(Default)]
struct Current {
    id: String,
    /// Not in a step yet, so a failure takes them back.
    decisions: Vec<(Decision, Load)>,
    load: Load,
    tolerates_puts: bool,
    /// A part did not stand, so the rest must not be taken.
    is_void: bool,
}

impl<S: Snapshot> Look<S> {
    fn query(&self) -> Query {
        Query::record(&self.step.ns.name, &self.current.id)
    }

    /// From the end, since it is mostly the first keys that leave tombstones.
    fn has_items(&self) -> Result<bool> {
        let last = self.query().reverse().keys_only().limit(1);
        Ok(!self.view.reader(self.step.time).page(&last, || false)?.items.is_empty())
    }

    fn item(&self, key: &[u8]) -> Result<Option<Item>> {
        self.view.reader(self.step.time).get(&self.step.ns, &self.current.id, key)
    }

    fn end(&mut self, outcome: Result<Ending>) -> Result<()> {
        match outcome {
            _ if self.current.is_void => Ok(()),
            Ok(ending) => self.hand_over(Some(ending)),
            Err(error) if error.kind() == ErrorKind::Plugin => {
                (self.current.decisions, self.current.load) = Default::default();
                self.hand_over(Some(Ending::Failed(error)))
            }
            Err(error) => Err(error),
        }
    }

    /// Moves the record's decisions into steps. Those that fit in one are never split.
    fn hand_over(&mut self, ending: Option<Ending>) -> Result<()> {
        let load = std::mem::take(&mut self.current.load);
        if !self.step.parts.is_empty() && self.filled.and(load).fills_a_step() {
            self.take_step()?;
        }
        let (id, tolerates_puts) = (self.current.id.clone(), self.current.tolerates_puts);
        let part = |decisions, ending| Part { id: id.clone(), decisions, tolerates_puts, ending };
        let mut gathered = Vec::new();
        for (decision, load) in std::mem::take(&mut self.current.decisions) {
            if self.filled.fills_a_step() {
                self.step.parts.push(part(std::mem::take(&mut gathered), None));
                if !self.take_step()? {
                    self.current.is_void = true;
                    return Ok(());
                }
            }
            self.filled = self.filled.and(load);
            gathered.push(decision);
        }
        let is_last = ending.is_some();
        self.step.parts.push(part(gathered, ending));
        self.filled.rows += 1;
        if !is_last {
            self.current.is_void = !self.take_step()?;
        }
        Ok(())
    }

    fn take_step(&mut self) -> Result<bool> {
        let parts = std::mem::take(&mut self.step.parts);
        self.filled = Load::default();
        (self.take)(Step { parts, ..self.step.clone() })
    }

    /// Refuses a decision that cannot be carried out. None for one that would change nothing.
    fn weigh(&self, decision: &Decision) -> Result<Option<Load>> {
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
                    self.check_settled(&item)?;
                    bytes += item.value.len();
                    SUMMARY_BYTES.check(bytes)?;
                }
            }
        }
        Ok(Some(Load { rows: decision.keys().count(), bytes }))
    }

    fn existing(&self, key: &[u8]) -> Result<Item> {
        limits::KEY.check(key.len())?;
        self.item(key)?.ok_or_else(|| {
            Error::invalid(format!("the record has no item with key \"{}\"", key.escape_ascii()))
        })
    }

    /// Above the horizon, a late write could still correct or delete what has gone into a summary.
    fn check_settled(&self, item: &Item) -> Result<()> {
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

impl<S: Snapshot + Send + Sync + 'static> Record for Look<S> {
    fn get(&mut self, key: &[u8]) -> Result<Option<Item>> {
        self.item(key)
    }

    fn page(&mut self, reverse: bool, resume: Option<PageToken>) -> Result<Page> {
        if self.current.load.fills_a_step() {
            self.hand_over(None)?;
        } else if resume.is_some() {
            self.take_step()?;
        }
        if self.current.is_void {
            return Err(Error::condition_failed("the record was written to meanwhile"));
        }
        let query = Query { reverse, resume, ..self.query() };
        self.view.reader(self.step.time).page(&query, || true)
    }

    fn decide(&mut self, decision: Decision) -> Result<()> {
        if let Some(load) = self.weigh(&decision)? {
            self.current.load = self.current.load.and(load);
            self.current.decisions.push((decision, load));
        }
        Ok(())
    }

    fn tolerate_puts(&mut self) {
        self.current.tolerates_puts = true;
    }
}
