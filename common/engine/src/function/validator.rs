//! Rehearsing a write on a view, to get the verdicts that the sequencer needs.
//!
//! A validator is an ordinary function, called as the write's author. It reads the view with the
//! write's earlier changes on top. What all of its calls read of the view itself is one read set, which
//! the sequencer checks as it does a call's.

use std::collections::BTreeSet;
use std::mem::{replace, take};
use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::catalog::Member;
use foreshore_model::commit::Effect;
use foreshore_model::units::format_duration;
use foreshore_model::{
    Error, ErrorKind, Get, Item, Position, Result, Schema, Timestamp, Value, Version, limits,
};
use foreshore_state::{Fragment, KeyRange, Layer, Layered, Reader, Replica, Snapshot, View, keys};
use imbl::OrdMap;
use parking_lot::Mutex;
use web_time::Instant;

use super::queries::QueryReads;
use super::run::{has_changed, merged};
use crate::validation::{
    Change, Question, Returned, Source, Subject, Verdicts, awaited, breach, for_each_deletion,
    schemas,
};
use crate::{Plugins, Txn};

/// The verdicts on one write, and what they rest on.
#[derive(Debug)]
pub struct Validation {
    pub verdicts: Arc<Verdicts>,
    /// The position of the view that it was rehearsed on.
    pub position: Position,
    items: Vec<(Get, Option<Version>)>,
    queries: QueryReads,
}

impl Validation {
    /// Whether [`Validation::conflicts`] needs the effects since its position.
    pub fn has_scanned(&self) -> bool {
        !self.queries.ranges.is_empty()
    }

    /// Whether anything that a validator read is different `now`.
    pub fn conflicts<S: Snapshot>(
        &self,
        now: &Reader<S>,
        effects_since: &[Effect],
    ) -> Result<bool> {
        match has_changed((&self.items, &self.queries), now, effects_since.iter()) {
            Err(dropped) if dropped.kind() == ErrorKind::NotFound => Ok(true),
            other => other,
        }
    }
}

impl Plugins {
    /// Gets the verdicts on what `rehearse` writes, which must be what the sequencer will. Blocks.
    pub fn validate<S: Snapshot + Send + Sync + 'static>(
        self: &Arc<Self>,
        view: Arc<View<S>>,
        (author, now): (Arc<Member>, Timestamp),
        rehearse: impl FnOnce(&mut Txn<Arc<View<S>>>) -> Result<()>,
    ) -> Result<Validation> {
        let (catalog, position) = (view.replica.catalog.clone(), view.position());
        let now = now.max(view.replica.time.next());
        let rehearsal = Arc::new(Mutex::new(Rehearsal {
            plugins: self.clone(),
            view: view.clone(),
            author,
            own_rows: OwnRows::default(),
            effects_seen: 0,
            deadline: Instant::now() + limits::VALIDATION_TIME,
            verdicts: Verdicts::default(),
            reads: ReadSet::default(),
            fault: None,
        }));
        let asked = rehearsal.clone();
        let source = Source::Rehearsal(Box::new(move |question| asked.lock().answer(&question)));
        let txn = Txn::new(view, catalog, position, Position::ORIGIN, now);
        let outcome = rehearse(&mut txn.with_verdicts_from(source));
        let mut rehearsal = rehearsal.lock();
        // Any other error is the write's own, and the sequencer will meet it too.
        let broken = outcome.err().filter(|error| error.kind() == ErrorKind::Internal);
        if let Some(fault) = rehearsal.fault.take().or(broken) {
            return Err(fault);
        }
        let ReadSet { items, mut queries, .. } = take(&mut rehearsal.reads);
        queries.ranges = merged(queries.ranges);
        Ok(Validation {
            verdicts: Arc::new(take(&mut rehearsal.verdicts)),
            position,
            items,
            queries,
        })
    }
}

/// The rows that the write has changed so far. Each call of a validator gets a copy.
#[derive(Clone, Default)]
struct OwnRows(OrdMap<Bytes, Option<Bytes>>);

impl Layer for OwnRows {
    fn lookup(&self, key: &[u8]) -> Option<&Option<Bytes>> {
        self.0.get(key)
    }

    fn within(&self, range: KeyRange) -> impl DoubleEndedIterator<Item = (&Bytes, &Option<Bytes>)> {
        self.0.range(range)
    }
}

type Overlaid<S> = Layered<OwnRows, Arc<View<S>>>;

#[derive(Default)]
struct ReadSet {
    items: Vec<(Get, Option<Version>)>,
    queries: QueryReads,
    /// The bounds of each range, and the key of each item with an empty end.
    distinct: BTreeSet<(Bytes, Bytes)>,
    bytes: usize,
}

impl ReadSet {
    fn is_new(&mut self, start: &Bytes, end: &Bytes) -> bool {
        let is_new = self.distinct.insert((start.clone(), end.clone()));
        self.bytes += usize::from(is_new) * (start.len() + end.len() + limits::ENVELOPE);
        is_new
    }

    fn add_range(&mut self, range: KeyRange) {
        if self.is_new(&range.start, &range.end) {
            self.queries.ranges.push(range);
        }
    }
}

struct Rehearsal<S> {
    plugins: Arc<Plugins>,
    view: Arc<View<S>>,
    author: Arc<Member>,
    own_rows: OwnRows,
    /// How many of the transaction's effects `own_rows` has.
    effects_seen: usize,
    deadline: Instant,
    verdicts: Verdicts,
    reads: ReadSet,
    /// A failure of the node's own, which is no reason to refuse the write.
    fault: Option<Error>,
}

fn check_time(deadline: Instant) -> Result<()> {
    if Instant::now() < deadline {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "validating one write is over the limit of {}; write or delete fewer items at once",
        format_duration(limits::VALIDATION_TIME)
    )))
}

impl<S: Snapshot + Send + Sync + 'static> Rehearsal<S> {
    fn answer(&mut self, question: &Question) -> Result<()> {
        match self.decide(question) {
            Err(fault) if fault.is_transient() || fault.kind() == ErrorKind::Internal => {
                self.fault = Some(fault);
                Err(awaited())
            }
            // The sequencer could not tell two verdicts on one digest apart.
            verdict => self.verdicts.by_digest.entry(question.digest).or_insert(verdict).clone(),
        }
    }

    fn decide(&mut self, question: &Question) -> Result<()> {
        let &Question { ns, id, effects, .. } = question;
        check_time(self.deadline)?;
        let new = &effects[replace(&mut self.effects_seen, effects.len())..];
        for (key, row) in new.iter().filter_map(Effect::write) {
            self.own_rows.0.insert(key.clone(), row.clone());
        }
        match question.subject {
            Subject::Value { schema, key, value } => {
                self.check_value(question, schema, value).map_err(|it| breach(ns, id, key, it))
            }
            Subject::Item { key, before, after } => {
                let view = self.overlaid(self.own_rows.clone(), question);
                self.ask(view, &Change::new((ns, id, key), before, after), question.now)
            }
            Subject::Range { delete, stamp, only } => {
                self.load_validator(question.ns.validator().unwrap_or_default().0)?;
                self.reads.add_range(Fragment::of(ns, delete, stamp).items);
                let (mut rows, deadline) = (self.own_rows.clone(), self.deadline);
                let whole = self.overlaid(rows.clone(), question);
                let (reader, go_on) = (whole.reader(question.now), || check_time(deadline));
                for_each_deletion(&reader, ns, (delete, stamp), &go_on, &mut |change| {
                    go_on()?;
                    if only.is_some_and(|keys| keys.binary_search(&change.key).is_err()) {
                        return Ok(());
                    }
                    let view = self.overlaid(rows.clone(), question);
                    self.ask(view, &change, question.now)?;
                    rows.0.insert(keys::item(ns, id, &change.key), None);
                    Ok(())
                })
            }
        }
    }

    fn check_value(&mut self, question: &Question, schema: &Schema, value: &Value) -> Result<()> {
        let mut item = Item { id: question.id.into(), ..Item::default() };
        match value {
            Value::Inline(json) => item.value = json.clone(),
            Value::Large(large) => {
                limits::SCHEMA_VALUE.check(large.len.try_into().unwrap_or(usize::MAX))?;
                item.large = Some(large.clone());
                self.view.reader(question.now).load(question.ns, &mut item)?;
            }
        }
        if !self.verdicts.schemas.contains(schema) {
            self.verdicts.schemas.push(schema.clone());
        }
        let unusable = || Err(Error::invalid("this release cannot use the schema; set it again"));
        schemas::check(schema, &item.value).unwrap_or_else(unusable)
    }

    fn overlaid(&self, layer: OwnRows, question: &Question) -> Arc<View<Overlaid<S>>> {
        let replica = Replica { catalog: question.catalog.clone(), ..self.view.replica.clone() };
        Arc::new(View::without_log(Layered { layer, base: self.view.clone() }, replica))
    }

    /// The time that a compilation takes is not the write's.
    fn load_validator(&mut self, plugin: &str) -> Result<()> {
        let started = Instant::now();
        self.plugins.component(&self.view, self.view.catalog().plugin(plugin)?)?;
        self.deadline += started.elapsed();
        Ok(())
    }

    fn ask(&mut self, view: Arc<View<Overlaid<S>>>, change: &Change, now: Timestamp) -> Result<()> {
        limits::VALIDATOR_READS.check(self.reads.bytes)?;
        let call = change.call(&self.author);
        self.load_validator(&call.plugin)?;
        let run = match self.plugins.run(view, &self.author, (&call, None), now) {
            Ok(run) => run,
            Err(error) => {
                return change.verdict(Returned { value: Err(error), has_written: false });
            }
        };
        let returned = Returned { value: Ok(run.value.clone()), has_written: !run.is_read_only() };
        let (gets, mut queries) = run.into_reads();
        let committed = self.view.reader(now);
        for get in gets {
            let ns = committed.catalog.namespace(&get.ns)?;
            if self.reads.is_new(&keys::item(ns, &get.id, &get.key), &Bytes::new()) {
                let version = committed.get(ns, &get.id, &get.key)?.map(|item| item.version);
                self.reads.items.push((get, version));
            }
        }
        take(&mut queries.ranges).into_iter().for_each(|range| self.reads.add_range(range));
        self.reads.queries.extend(queries);
        change.verdict(returned)
    }
}
