//! Holding writes to their namespace's schema and validator.
//!
//! Every change that a write makes to an item passes through [`Txn`], which needs a *verdict* on it if
//! its namespace is validated. The sequencer must not wait for a function or for a long check, so it
//! gives no verdicts, except for a small value against a compiled schema. Any other write takes three
//! steps:
//!
//! 1. The sequencer reaches a change with no verdict, and fails the write with [`awaited`].
//! 2. The write is *rehearsed* on a view, on a thread that may block. That gives the [`Verdicts`].
//! 3. The sequencer evaluates the write again, with those verdicts, if nothing that the validators read
//!    has changed since.
//!
//! A verdict is found by a digest of what was judged. So if an item or a rule has changed meanwhile, the
//! verdict is not found, and the write goes back to the second step. A caller that knows nothing of this
//! cannot commit an unchecked change.
//!
//! An edge checks a write before it queues it, in `first`, only so that most refusals come at once.

mod change;
mod first;
#[cfg_attr(not(feature = "schema"), path = "no_schemas.rs")]
pub mod schemas;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::codec::Encode;
use foreshore_model::commit::Effect;
use foreshore_model::merge::{Cell, Content};
use foreshore_model::{
    Call, DeleteRange, Error, ErrorKind, Mode, Namespace, Position, Result, Schema, Timestamp,
    Value, Version, Write,
};
use foreshore_state::keys::Scoped;
use foreshore_state::{Catalog, Fragment, Snapshot};

pub use self::change::{Change, Returned, breach, for_each_deletion};
pub use self::first::{check_first, check_puts, passes_quickly};
use crate::Txn;

/// What the checks of one write may cost on a thread that others wait for.
const QUICK_STEPS: usize = 10_000;
const AWAITED: &str = "the write has yet to be validated; nothing was written, so try again";

pub type Digest = [u8; 32];

/// The error of a write that needs verdicts which it has not brought.
pub fn awaited() -> Error {
    Error::unavailable(AWAITED)
}

pub fn is_awaited(error: &Error) -> bool {
    error.kind() == ErrorKind::Unavailable && error.message() == AWAITED
}

/// The call that the checks of `write` count as, among those that may run at once. Writes to other
/// validated namespaces count as another plugin's.
pub fn as_call(catalog: &Catalog, write: &Write) -> Call {
    let namespaces = write.ops.iter().filter_map(|op| catalog.find_namespace(op.ns()));
    let names = BTreeSet::from_iter(namespaces.filter(|ns| ns.is_validated()).map(|ns| &*ns.name));
    Call::new(Vec::from_iter(names).join(","), "", Bytes::new())
}

/// What a rehearsal of one write has decided. An error is a refusal.
#[derive(Debug, Default)]
pub struct Verdicts {
    pub by_digest: BTreeMap<Digest, Result<()>>,
    /// The schemas that it used, which are compiled.
    pub schemas: Vec<Schema>,
}

/// A change that needs a verdict.
pub struct Question<'a> {
    pub ns: &'a Namespace,
    pub id: &'a str,
    pub subject: Subject<'a>,
    pub digest: Digest,
    /// What the transaction has done so far, and its catalog and time after that.
    pub effects: &'a [Effect],
    pub catalog: &'a Arc<Catalog>,
    pub now: Timestamp,
}

/// Each `key` is the item's own, within its record.
#[derive(Clone, Copy)]
pub enum Subject<'a> {
    /// For the schema.
    Value { schema: &'a Schema, key: &'a [u8], value: &'a Value },
    /// For the validator. Each cell is None if there is no visible item.
    Item { key: &'a [u8], before: Option<&'a Cell>, after: Option<&'a Cell> },
    /// For the validator, which is asked about each item, or about those whose keys are in `only`.
    Range { delete: &'a DeleteRange, stamp: Timestamp, only: Option<&'a [Bytes]> },
}

/// Who gives a transaction its verdicts.
#[derive(Default)]
pub enum Source {
    /// They are in its [`Workspace`](crate::Workspace), or else the write must wait for them.
    #[default]
    Workspace,
    Rehearsal(Box<dyn FnMut(Question<'_>) -> Result<()> + Send>),
    /// For a transaction that is never committed.
    Unneeded,
}

/// A transaction's validation so far.
#[derive(Default)]
pub(crate) struct Progress {
    source: Source,
    steps_spent: usize,
    /// A digest of which items the first `effects_seen` effects changed. A validator reads those
    /// changes, which follow from the write and from what it read of the committed items.
    changed: Digest,
    effects_seen: usize,
}

impl Progress {
    fn is_in_sequencer(&self) -> bool {
        matches!(self.source, Source::Workspace)
    }
}

impl fmt::Debug for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Progress").finish_non_exhaustive()
    }
}

fn digest_of(parts: &[&[u8]]) -> Digest {
    let mut hasher = blake3::Hasher::new();
    for part in parts {
        hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
    }
    hasher.finalize().into()
}

/// A cell's content alone. Its times differ between a rehearsal and the commit.
fn content_of(cell: &Cell) -> Bytes {
    let blank = Cell::deleted(Timestamp::MIN, Version(Position::ORIGIN));
    Cell { expires_at: Timestamp::MAX, content: cell.content.clone(), ..blank }.to_bytes()
}

impl<S: Snapshot> Txn<S> {
    #[must_use]
    pub fn with_verdicts_from(mut self, source: Source) -> Self {
        self.validation.source = source;
        self
    }

    /// Gets the verdicts on changing the item in `row` from `before`, if it is visible, to `new`.
    #[inline(never)]
    pub(crate) fn validate_item(
        &mut self,
        (ns, id): (&Namespace, &str),
        row: &Bytes,
        (before, new): (Option<&Cell>, Option<&Cell>),
    ) -> Result<()> {
        if matches!(self.validation.source, Source::Unneeded) {
            return Ok(());
        }
        let after = new.filter(|new| new.content.is_some());
        // A refused change has no effects, so nothing else bounds what a batch of patches reads.
        self.judge_item((ns, id), row, (before, after)).inspect_err(|_| {
            if let Some(Content { value: Value::Inline(value), .. }) =
                after.and_then(|after| after.content.as_ref())
            {
                self.bytes += value.len();
            }
        })
    }

    fn judge_item(
        &mut self,
        (ns, id): (&Namespace, &str),
        row: &Bytes,
        (before, after): (Option<&Cell>, Option<&Cell>),
    ) -> Result<()> {
        let key = Scoped::parse(row)?.rest.unwrap_or_default();
        if let Some(schema) = &ns.rules.schema
            && let Some(cell @ Cell { content: Some(Content { value, .. }), .. }) = after
        {
            let mut verdict = None;
            if self.workspace.verdicts.is_some() || !self.validation.is_in_sequencer() {
                self.adopt_compiled(schema);
                let digest = digest_of(&[schema.digest(), row, &content_of(cell)]);
                let given = self.verdict((ns, id), Subject::Value { schema, key, value }, digest);
                verdict = Some(given).filter(|given| !given.as_ref().is_err_and(is_awaited));
            }
            let verdict = verdict.or_else(|| {
                Some(self.check_quickly(schema, value)?.map_err(|it| breach(ns, id, key, it)))
            });
            verdict.unwrap_or_else(|| Err(awaited()))?;
        }
        // In timestamp mode, a delete of nothing still keeps older writes out.
        let is_a_change = before.is_some() || after.is_some() || ns.mode == Mode::Timestamp;
        if ns.rules.validator.is_none() || !is_a_change {
            return Ok(());
        }
        let replaced = before.map(|cell| match cell.version == self.version() {
            true => content_of(cell),
            false => Cell { content: None, ..*cell }.to_bytes(),
        });
        let [replaced, written] = [replaced, after.map(content_of)].map(Option::unwrap_or_default);
        let digest = digest_of(&[&self.circumstances(ns)?, row, &replaced, &written]);
        self.verdict((ns, id), Subject::Item { key, before, after }, digest)
    }

    /// Gets the verdict on a range delete, or on deleting `only` some of its keys, which are ascending.
    /// The items in the range are among what the validator reads.
    #[inline(never)]
    pub(crate) fn validate_range(
        &mut self,
        ns: &Namespace,
        (delete, stamp): (&DeleteRange, Timestamp),
        only: Option<&[Bytes]>,
    ) -> Result<()> {
        if ns.rules.validator.is_none() || matches!(self.validation.source, Source::Unneeded) {
            return Ok(());
        }
        let fragment = Fragment::of(ns, delete, stamp);
        if only.is_some_and(<[Bytes]>::is_empty) || self.is_covered(&fragment)? {
            return Ok(());
        }
        let own = delete.timestamp.map(|own| own.to_bytes()).unwrap_or_default();
        let circumstances = self.circumstances(ns)?;
        let mut parts: Vec<&[u8]> =
            vec![&circumstances[..], &fragment.items.start[..], &fragment.items.end[..], &own[..]];
        parts.extend(only.unwrap_or_default().iter().map(|key| &key[..]));
        self.verdict((ns, &delete.id), Subject::Range { delete, stamp, only }, digest_of(&parts))
    }

    /// A view has a catalog of its own, so the sequencer's schema is not the one that was compiled.
    fn adopt_compiled(&self, schema: &Schema) {
        let mut used = self.workspace.verdicts.iter().flat_map(|verdicts| &verdicts.schemas);
        if let Some(compiled) = used.find(|it| *it == schema).and_then(|it| it.compiled().get()) {
            schema.compiled().get_or_init(|| compiled.clone());
        }
    }

    /// None if it takes a rehearsal, or this is one.
    fn check_quickly(&mut self, schema: &Schema, value: &Value) -> Option<Result<()>> {
        let (true, Value::Inline(json)) = (self.validation.is_in_sequencer(), value) else {
            return None;
        };
        let mut steps = QUICK_STEPS - self.validation.steps_spent;
        let verdict = schemas::check_within(schema, json, &mut steps);
        self.validation.steps_spent = QUICK_STEPS - steps;
        verdict
    }

    /// A digest of all that a validator's verdict depends on, but for the change and what it reads.
    fn circumstances(&mut self, ns: &Namespace) -> Result<Digest> {
        let Progress { changed, effects_seen, .. } = &mut self.validation;
        let effects = self.rows.layer.list();
        for effect in &effects[std::mem::replace(effects_seen, effects.len())..] {
            match effect {
                Effect::Item { key, .. } => *changed = digest_of(&[&changed[..], key]),
                Effect::RangeDeleted { key, end, .. } => {
                    *changed = digest_of(&[&changed[..], key, end]);
                }
                Effect::Row { .. } | Effect::Member { .. } => {}
            }
        }
        let (plugin, function) = ns.validator().unwrap_or_default();
        let plugin = self.catalog().plugin(plugin)?;
        Ok(digest_of(&[
            &self.validation.changed,
            plugin.name.as_bytes(),
            function.as_bytes(),
            &plugin.deployed_at.to_bytes(),
            &ns.rules.ttl.unwrap_or_default().as_nanos().to_le_bytes(),
        ]))
    }

    fn verdict(
        &mut self,
        (ns, id): (&Namespace, &str),
        subject: Subject,
        digest: Digest,
    ) -> Result<()> {
        let (catalog, now) = (self.catalog().clone(), self.now());
        let effects = self.rows.layer.list();
        match &mut self.validation.source {
            Source::Workspace => {
                let known =
                    self.workspace.verdicts.as_ref().and_then(|it| it.by_digest.get(&digest));
                known.cloned().unwrap_or_else(|| Err(awaited()))
            }
            Source::Rehearsal(decide) => {
                decide(Question { ns, id, subject, digest, effects, catalog: &catalog, now })
            }
            Source::Unneeded => Ok(()),
        }
    }
}
