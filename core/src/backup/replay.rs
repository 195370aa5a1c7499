//! Applying the archived log to a restored state, leaving out the commits that were a mistake.
//!
//! Up to the first of those, history is kept as it was, positions and all, so that edges which got
//! no further carry on. From there it is another history: each commit is made anew, in a new epoch.

use std::collections::BTreeSet;
use std::time::SystemTime;

use bytes::Bytes;
use foreshore_engine::delayed::List;
use foreshore_engine::forget_lost_commits;
use foreshore_model::commit::{Batch, Commit, Effect};
use foreshore_model::{Error, Position, Priority, Result, Timestamp, limits};
use foreshore_state::keys::Scoped;
use foreshore_state::{Catalog, Entry, KeyRange, Table};

use crate::group::raft::Offline;
use crate::group::rocks::RocksSnapshot;
use crate::group::sequencer::{POLICY, SYSTEM, Sequencer, new_epoch};

const MAX_OVERLAPS: usize = 10_000;
const MAX_NAMES: usize = 10;

/// A commit that was kept, and that touched what a skipped one had. It may rest on the mistake.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Overlap {
    /// In the history that was backed up.
    pub position: Position,
    pub time: Timestamp,
    pub author: String,
    /// The first few of the things that both touched.
    pub touched: Vec<String>,
}

#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Overlaps {
    pub first: Vec<Overlap>,
    pub count: u64,
}

pub struct Replay {
    pub data: Offline,
    skip: Vec<Position>,
    /// Of the archive, the last commit that has been dealt with.
    pub reached: (Position, Timestamp),
    rewriting: Option<Sequencer<RocksSnapshot>>,
    skipped_keys: BTreeSet<Bytes>,
    skipped_ranges: Vec<KeyRange>,
    skipped_records: BTreeSet<Vec<u8>>,
    overlaps: Overlaps,
}

impl Replay {
    pub fn onto(data: Offline, skip: Vec<Position>) -> Result<Self> {
        let view = data.view()?;
        Ok(Self {
            data,
            skip,
            reached: (view.position(), view.replica.time),
            rewriting: None,
            skipped_keys: BTreeSet::new(),
            skipped_ranges: Vec::new(),
            skipped_records: BTreeSet::new(),
            overlaps: Overlaps::default(),
        })
    }

    pub fn apply(&mut self, mut batch: Batch, through: Position) -> Result<()> {
        let epoch = batch.through.epoch;
        let is_cut = |at: Position| at.epoch == epoch && at.seq > through.seq;
        forget_lost_commits(&mut batch, |at| is_cut(at) || self.skip.contains(&at))?;
        let (after, time) = self.reached;
        let mut unchanged = Batch::starting(after, time);
        let wanted = |it: &Commit| after.seq < it.position.seq && it.position.seq <= through.seq;
        let mut commits = batch.commits.into_iter().filter(wanted).peekable();
        while let Some(commit) =
            commits.next_if(|it| self.rewriting.is_none() && !self.skip.contains(&it.position))
        {
            self.reached = (commit.position, commit.time);
            unchanged.push(commit);
        }
        if !unchanged.commits.is_empty() {
            self.data.apply(&unchanged)?;
        }

        let Some(first) = commits.peek() else { return Ok(()) };
        let mut sequencer = match self.rewriting.take() {
            Some(sequencer) => sequencer,
            None => Sequencer::begin(self.data.view()?, new_epoch(), first.time)?,
        };
        for mut commit in commits {
            self.reached = (commit.position, commit.time);
            if self.skip.contains(&commit.position) {
                self.note_skipped(&commit);
            } else {
                if (&*commit.author, commit.priority) == (SYSTEM, Priority::Background) {
                    // The sweeper finds its work again, but a member that has lapsed stays out.
                    commit.effects.retain(|it| matches!(it, Effect::Member { .. }));
                } else if commit.author == POLICY {
                    // A policy may have dropped good items to make room for the mistake.
                    let is_tainted = |key| {
                        Scoped::parse(key).is_ok_and(|it| self.skipped_records.contains(it.record))
                    };
                    commit.effects = Vec::from_iter(
                        commit.effects.iter().filter(|it| !is_tainted(it.key())).cloned(),
                    );
                }
                self.note_overlap(&commit, sequencer.reader().catalog);
                sequencer.set_wall_clock(commit.time);
                (sequencer.transact(&commit.author, commit.priority, |txn| txn.redo(&commit)))
                    .map_err(|error| {
                        error.context(format_args!("commit {} needs --skip too", commit.position))
                    })?;
            }
        }
        sequencer.take_batch().iter().try_for_each(|batch| self.data.apply(batch))?;
        sequencer.advance(self.data.view()?);
        self.rewriting = Some(sequencer);
        Ok(())
    }

    pub fn finish(self) -> (Offline, Overlaps) {
        (self.data, self.overlaps)
    }

    fn note_skipped(&mut self, commit: &Commit) {
        for effect in &commit.effects {
            if !matches!(effect, Effect::Row { .. }) {
                self.skipped_records
                    .extend(Scoped::parse(effect.key()).map(|it| it.record.to_vec()));
            }
            match effect {
                Effect::RangeDeleted { key, end, .. } => {
                    self.skipped_ranges.push(key.clone()..end.clone())
                }
                Effect::Row { key, .. } if !Table::Catalog.holds(key) => {}
                other => _ = self.skipped_keys.insert(other.key().clone()),
            }
        }
    }

    fn note_overlap(&mut self, commit: &Commit, catalog: &Catalog) {
        let overlaps = |effect: &Effect| match effect {
            Effect::RangeDeleted { key, end, .. } => {
                self.skipped_keys.range(key.clone()..).next().is_some_and(|it| it < end)
                    || self.skipped_ranges.iter().any(|it| it.start < *end && *key < it.end)
            }
            Effect::Item { key, .. } => {
                self.skipped_keys.contains(key)
                    || self.skipped_ranges.iter().any(|it| it.contains(key))
            }
            Effect::Row { key, .. } | Effect::Member { key, .. } => self.skipped_keys.contains(key),
        };
        let is_lost = |effect: &Effect| {
            let is_gone = |at: Scoped| catalog.namespace_of(&at).is_none();
            !matches!(effect, Effect::Row { .. }) && Scoped::parse(effect.key()).is_ok_and(is_gone)
        };
        let touched = commit.effects.iter().filter_map(|effect| match is_lost(effect) {
            true => Some(describe(effect) + " (LOST: its namespace was made by a skipped commit)"),
            false => overlaps(effect).then(|| describe(effect)),
        });
        let touched = Vec::from_iter(touched.take(MAX_NAMES));
        if touched.is_empty() {
            return;
        }
        self.overlaps.count += 1;
        if self.overlaps.first.len() < MAX_OVERLAPS {
            let Commit { position, time, .. } = *commit;
            self.overlaps.first.push(Overlap {
                position,
                time,
                author: commit.author.to_string(),
                touched,
            });
        }
    }
}

/// Lists as failed the delayed tasks that are overdue. One of them may be the very mistake that the
/// restore undoes, and would run again as soon as the core started. Returns how many there were.
pub(super) fn fail_overdue_tasks(data: &mut Offline) -> Result<u64> {
    let (before, now, mut count) = (data.view()?, SystemTime::now().into(), 0);
    let cause = Error::condition_failed(
        "it fell due in history that a restore left out, and was not run again",
    );
    let mut sequencer = Sequencer::begin(before.clone(), new_epoch(), now)?;
    for list in [List::Writes, List::Calls] {
        for slot in list.slots(&before, Bytes::new()) {
            let slot = slot?;
            let Some(part) = sequencer.due_task(&slot)? else { break };
            sequencer.fail_task(&slot, part, cause.clone())?;
            count += 1;
            if sequencer.open_bytes() >= limits::CHUNK.max {
                sequencer.take_batch().iter().try_for_each(|batch| data.apply(batch))?;
                sequencer.advance(data.view()?);
            }
        }
    }
    sequencer
        .take_batch()
        .iter()
        .filter(|_| count > 0)
        .try_for_each(|batch| data.apply(batch))
        .map(|()| count)
}

fn describe(effect: &Effect) -> String {
    let key = effect.key();
    match (Entry::parse(key).filter(|_| Table::Catalog.holds(key)), Scoped::parse(key)) {
        (Some(Entry::Namespace(name)), _) => format!("namespace {name}"),
        (Some(Entry::Member(name)), _) => format!("member {name}"),
        (Some(Entry::Grant(name)), _) => format!("shared grant {name}"),
        (Some(Entry::Issuer(name)), _) => format!("issuer {name}"),
        (Some(Entry::Plugin(name)), _) => format!("plugin {name}"),
        (Some(Entry::Sink(name)), _) => format!("sink {name}"),
        (None, Ok(Scoped { ns, id, rest, .. })) => match (effect, rest.unwrap_or_default()) {
            (Effect::RangeDeleted { .. }, _) | (_, []) => format!("{ns}/{id}"),
            (_, key) => format!("{ns}/{id} key {}", String::from_utf8_lossy(key)),
        },
        _ => "the cluster's settings".into(),
    }
}
