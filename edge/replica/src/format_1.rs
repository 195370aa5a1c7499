//! Migrating a folder of format 1, which has the commit log and the edge's own rows in one B-tree.
//!
//! The old file is only read, and the driver removes it afterwards. So after a crash the migration
//! starts again from the beginning. If the file is damaged, every row that can be read is kept, and
//! the rest is reported as damage to the log is.

use std::time::Duration;

use bytes::Bytes;
use foreshore_model::codec::Decode;
use foreshore_model::commit::Batch;
use foreshore_model::{Error, Position, Result, Timestamp};
use foreshore_state::keys::successor;
use foreshore_state::{Edit, KeyRange, Row, Table, meta_key};
use serde::Deserialize;

use crate::damage_report::report;
use crate::log::{self, EdgeLog, Losses, Meta};
use crate::machine::{CLUSTER, Config};
use crate::outbox::FORGOTTEN;
use crate::outcomes::OutcomeFile;
use crate::state::State;
use crate::storage::{Storage, unpack};

const COUNTERS: &str = "edge";
const POSITIONS: &str = "replica";
/// How many entry numbers are skipped if the last is unknown, since a caller may hold a lost one.
const SKIPPED_ENTRIES: u64 = 1 << 32;

/// What can be read of the old file.
pub struct Format1Log<R> {
    /// In the order of their keys, with an error wherever some are unreadable.
    pub rows: R,
    /// Set if they may lack the last writes that were synced.
    pub lost_end: Option<Error>,
}

/// The meta row [`COUNTERS`].
#[derive(Default, Deserialize)]
struct Counters {
    generation: u64,
    last_entry: u64,
    clock_correction: i64,
    time: Timestamp,
}

/// The meta row [`POSITIONS`]: the position and its time, then the commit log's floor and its size.
type Positions = ((Position, Timestamp), (Position, u64));

/// What a pass over the old rows has found, apart from what it has copied.
#[derive(Default)]
struct Found {
    counters: Option<Counters>,
    positions: Option<Positions>,
    damage: Option<Error>,
    /// The keys between two readable rows that have damage between them.
    gaps: Vec<KeyRange>,
}

/// Makes a log with all that `old` holds, in place of any log that `storage` has. Returns whether
/// `old` was whole.
pub fn migrate_format_1(
    storage: &impl Storage,
    config: Config,
    old: Format1Log<impl Iterator<Item = Result<Row>>>,
    wall_clock: Timestamp,
) -> Result<bool> {
    let dir = storage.open_dir(log::FOLDER)?;
    let empty = || dir.list()?.iter().try_for_each(|name| dir.remove(name));
    empty().map_err(|cause| Error::internal(format!("cannot empty {dir}: {cause}")))?;
    let (mut log, _) = EdgeLog::open(dir.clone(), config.log(), false)?;
    let mut outcomes = OutcomeFile::open(storage, config.outcome_bytes(), false)?;
    let mut found = copy_rows(old.rows, &mut log, &mut outcomes)?;

    let mut losses = found.losses(&log, old.lost_end);
    let Counters { generation, last_entry, clock_correction, time: now } =
        found.counters.take().unwrap_or_default();
    let newest_request = now;
    log.meta = Meta { generation, last_entry, clock_correction, now, newest_request, ..log.meta };
    let (mut position, time) = found.positions.unwrap_or_default().0;
    if let Some(known) = losses.end_after_entry {
        (log.meta.last_entry, log.meta.newest_request) =
            (known + SKIPPED_ENTRIES, now.max(wall_clock));
        (position, log.meta.is_position_lost, losses.commits) = (Position::ORIGIN, true, true);
    }
    if log.position() != position {
        log.restart(position, time)?;
    }
    if !losses.commits && found.may_lack(Table::Log.range()) {
        storage.remove_state_if_corrupt(generation)?;
        let state = State::open(storage, generation, config.state(), Duration::ZERO)?;
        losses.commits = !log.can_replay_from(state.position());
    }
    if !losses.causes.is_empty() {
        report(storage, &mut log, &losses)?;
    }
    if losses.commits {
        storage.state_generations()?.into_iter().try_for_each(|it| storage.remove_state(it))?;
    }
    log.sync().map(|()| losses.causes.is_empty())
}

fn copy_rows<S: Storage>(
    rows: impl Iterator<Item = Result<Row>>,
    log: &mut EdgeLog,
    outcomes: &mut OutcomeFile<S>,
) -> Result<Found> {
    let [counters, positions, cluster, forgotten] =
        [COUNTERS, POSITIONS, CLUSTER, FORGOTTEN].map(meta_key);
    let (mut found, mut previous, mut gap_start) = (Found::default(), Bytes::new(), None);
    for row in rows {
        let (key, row) = match row {
            Ok(row) => row,
            Err(damage) => {
                (found.damage, gap_start) = (Some(damage), Some(successor(&previous)));
                continue;
            }
        };
        found.gaps.extend(gap_start.take().map(|start| start..key.clone()));
        previous = key.clone();
        if Table::Log.holds(&key) {
            let batch = Batch::peek(&row)?;
            // It is the first, or it follows damage.
            if !batch.extends(log.position()) {
                log.restart(batch.after, batch.time)?;
            }
            log.append_batch(&batch, &Bytes::copy_from_slice(&row));
        } else if key == counters {
            found.counters = Some(unpack(&row)?);
        } else if key == positions {
            found.positions = Some(Positions::from_bytes(row)?);
        } else if !Table::Meta.holds(&key) || key == cluster || key == forgotten {
            log.edit(Edit::Put(key, row));
        }
        if log.is_write_full() {
            log.sync()?;
            outcomes.flush(log)?;
        }
    }
    found.gaps.extend(gap_start.map(|start| start..Table::Undone.range().end));
    Ok(found)
}

impl Found {
    fn may_lack(&self, keys: KeyRange) -> bool {
        self.gaps.iter().any(|gap| gap.start < keys.end && keys.start < gap.end)
    }

    /// Entries are numbered in order and leave the outbox in order. So every number from the first
    /// that was found to the last that was given out should be there.
    fn losses(&self, log: &EdgeLog, lost_end: Option<Error>) -> Losses {
        let may_lack_meta = |name| self.may_lack(meta_key(name)..successor(&meta_key(name)));
        let is_end_lost = lost_end.is_some() || may_lack_meta(COUNTERS) || may_lack_meta(POSITIONS);
        let newest = log.own().entries(Table::Outbox).next_back();
        let last_entry = newest.max(self.counters.as_ref().map(|it| it.last_entry)).unwrap_or(0);
        let first = log.own().entries(Table::Outbox).next().unwrap_or(last_entry + 1);
        let earlier = Table::Outbox.numbered(1)..Table::Outbox.numbered(first);
        let mut losses = Losses {
            causes: self.damage.clone().into_iter().chain(lost_end).collect(),
            start_before_entry: (first > 1 && self.may_lack(earlier)).then_some(first),
            end_after_entry: is_end_lost.then_some(last_entry),
            outcomes: is_end_lost || self.may_lack(Table::Outcome.range()),
            ..Losses::default()
        };
        let mut next = first;
        for entry in log.own().entries(Table::Outbox).chain([last_entry + 1]) {
            losses.entries.extend((next < entry).then(|| next..=entry - 1));
            next = entry + 1;
        }
        if self.may_lack(Table::Rejected.range()) {
            losses.causes.push(Error::internal("entries of the rejected list may be lost"));
        }
        losses
    }
}
