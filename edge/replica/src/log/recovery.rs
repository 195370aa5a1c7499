//! Opening the log, and working out what damage has cost.
//!
//! Each record has its own checksum, so damage takes only the records that it touches. The last
//! checkpoint says what there should be. Entries are numbered in order and leave the outbox in
//! order, so it tells exactly which are missing, and which have left although the record of that is
//! gone. Only if the damage comes after every readable checkpoint is the loss unknown.

use std::fmt;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use foreshore_model::codec::Decode;
use foreshore_model::commit::Batch;
use foreshore_model::{Error, Position, Result, Timestamp};
use foreshore_state::keys::number_in;
use foreshore_state::{CommitLog, Edit, Retention, Table};
use foreshore_storage::log::{self, Address, Dir, Found, Log};

use super::own_rows::Usage;
use super::records::{Checkpoint, LoggedBatch, Payload};
use super::{Config, EdgeLog, OwnRows};
use crate::overlay::RowReader;

/// How much of the log a replay reads at a time.
const REPLAY_BYTES: u64 = 1 << 20;
/// No entry's record is smaller, which bounds how many a damaged stretch of the log can have held.
const LEAST_ENTRY_BYTES: u64 = 64;
/// A report names this many places at most.
const MOST_CAUSES: usize = 8;

/// What damage has cost. [`fmt::Display`] gives the report for the operator, a fact to a line.
#[derive(Default)]
pub(crate) struct Losses {
    /// Each names a file. Empty if there is no damage.
    pub causes: Vec<Error>,
    /// The outbox entries that cannot be read.
    pub entries: Vec<RangeInclusive<u64>>,
    /// Any that were still waiting before this entry are gone.
    pub start_before_entry: Option<u64>,
    /// The end of the log is gone. This is the last entry that is known to have come before it.
    pub end_after_entry: Option<u64>,
    /// The rejected list is not as it was. How many entries it had, and how many it has.
    pub rejected: Option<(u64, u64)>,
    /// Some outcomes may be gone.
    pub outcomes: bool,
    /// Commits that the state file lacks are gone.
    pub commits: bool,
}

impl Losses {
    /// The one line of a report that tells of no loss.
    pub const NO_ENTRY_LOST: &str = "no outbox entry was lost";
}

impl fmt::Display for Losses {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for cause in self.causes.iter().take(MOST_CAUSES) {
            writeln!(f, "{}", cause.message())?;
        }
        let name = |entries: &RangeInclusive<u64>| match entries.clone().into_inner() {
            (first, last) if first == last => first.to_string(),
            (first, last) => format!("{first}-{last}"),
        };
        if !self.entries.is_empty() {
            let names = Vec::from_iter(self.entries.iter().map(name));
            writeln!(f, "lost outbox entries: {}", names.join(", "))?;
        }
        if let Some(entry) = self.start_before_entry {
            writeln!(f, "outbox entries may be lost before entry {entry}")?;
        }
        match self.end_after_entry {
            Some(entry) => writeln!(f, "outbox entries may be lost after entry {entry}")?,
            None if self.entries.is_empty() && self.start_before_entry.is_none() => {
                writeln!(f, "{}", Self::NO_ENTRY_LOST)?;
            }
            None => {}
        }
        if let Some((expected, found)) = self.rejected {
            writeln!(
                f,
                "the rejected list has changed: it had {expected} entries, and has {found}"
            )?;
        }
        if self.commits {
            writeln!(f, "commits were lost, so the edge copies anew")?;
        }
        Ok(())
    }
}

/// What has been read of a log so far.
struct Scan {
    retention: Retention,
    commits: CommitLog,
    time: Timestamp,
    own: OwnRows,
    checkpoint: Option<Checkpoint>,
    purge_before: Address,
    causes: Vec<Error>,
    damaged: Vec<Range<Address>>,
    /// How much has been unreadable since the last checkpoint.
    unknown_bytes: u64,
}

impl Scan {
    fn visit(&mut self, found: Found) -> Result<()> {
        let record = match found {
            Found::Record(record) => record,
            Found::Damage(damage) => {
                self.unknown_bytes += damage.span.end - damage.span.start;
                self.causes.push(damage.error);
                self.damaged.push(damage.span);
                return Ok(());
            }
        };
        match Payload::parse(&record)? {
            Payload::Batch(encoded) => {
                let batch = Batch::peek(&encoded)?;
                if batch.after != self.commits.through() {
                    self.commits = CommitLog::after(batch.after, self.retention);
                }
                self.commits.index(record.span, &batch);
                self.time = batch.time;
            }
            Payload::Edit(edit) => {
                self.own.apply(&edit, record.span.end);
                // So that an entry which has retired is not taken for lost, if no checkpoint follows.
                if let (Edit::Delete(key), Some(expected)) = (&edit, &mut self.checkpoint)
                    && Table::Outbox.holds(key)
                {
                    let entry = number_in(key)?;
                    expected.first_waiting = entry + 1;
                    expected.meta.last_entry = expected.meta.last_entry.max(entry);
                    expected.waiting = expected.waiting.saturating_sub(1);
                }
            }
            Payload::Checkpoint(checkpoint) => {
                if !checkpoint.has_commits || checkpoint.position != self.commits.through() {
                    if self.commits.start().is_some() {
                        self.purge_before = record.span.end;
                    }
                    self.commits = CommitLog::after(checkpoint.position, self.retention);
                }
                (self.time, self.unknown_bytes) = (checkpoint.time, 0);
                self.checkpoint = Some(checkpoint);
            }
        }
        Ok(())
    }
}

impl EdgeLog {
    /// Opens the log in `dir`, with all of it that is readable, and appends nothing durably.
    /// `must_exist` says that the edge's other files show it to have had a log.
    pub fn open(dir: Arc<dyn Dir>, config: Config, must_exist: bool) -> Result<(Self, Losses)> {
        let Config { retention, segment_bytes, salt, .. } = config;
        let mut scan = Scan {
            retention,
            commits: CommitLog::after(Position::ORIGIN, retention),
            time: Timestamp::default(),
            own: OwnRows::default(),
            checkpoint: None,
            purge_before: 0,
            causes: Vec::new(),
            damaged: Vec::new(),
            unknown_bytes: 0,
        };
        let log = Log::open(dir.clone(), log::Config { segment_bytes, salt }, |it| scan.visit(it))?;
        let Scan { commits, time, own, checkpoint, purge_before, mut causes, damaged, .. } = scan;
        let (start, expected) = (log.reader().start(), checkpoint.unwrap_or_default());
        let is_missing = must_exist && checkpoint.is_none();
        if is_missing || start > expected.start {
            causes.push(Error::internal(format!("{dir} is corrupt: files are missing from it")));
        }
        let mut opened = Self {
            log,
            config,
            meta: expected.meta,
            commits,
            time,
            own,
            reader: RowReader::default(),
            start,
            purge_before,
            damaged,
        };
        opened.renew_readers();
        let mut losses = Losses { outcomes: !causes.is_empty(), causes, ..Losses::default() };
        if !losses.causes.is_empty() {
            let unknown_bytes =
                (is_missing || scan.unknown_bytes > 0).then_some(scan.unknown_bytes);
            opened.audit(&expected, unknown_bytes, &mut losses);
        }
        Ok((opened, losses))
    }

    /// Compares the entries with the last checkpoint. `unknown_bytes` is the damage after that.
    fn audit(&mut self, expected: &Checkpoint, unknown_bytes: Option<u64>, losses: &mut Losses) {
        let retired = Table::Outbox.numbered(0)..Table::Outbox.numbered(expected.first_waiting);
        self.edit(Edit::Clear(retired));

        let end = expected.meta.last_entry + 1;
        let found = Vec::from_iter(self.own.entries(Table::Outbox).take_while(|it| *it < end));
        // Otherwise any gap is from earlier damage.
        if (found.len() as u64) < expected.waiting {
            let mut next = expected.first_waiting;
            for entry in found.into_iter().chain([end]) {
                losses.entries.extend((next < entry).then(|| next..=entry - 1));
                next = entry + 1;
            }
        }
        let Usage { rows, digest, .. } = self.own.usage(Table::Rejected);
        let has_changed = (rows, digest) != (expected.rejected, expected.rejected_digest);
        losses.rejected = has_changed.then_some((expected.rejected, rows));

        if let Some(bytes) = unknown_bytes {
            losses.end_after_entry = Some(expected.meta.last_entry);
            // A caller may hold the number of a lost entry, so none is used again.
            let newest = |table| self.own.entries(table).next_back().unwrap_or(0);
            let known = newest(Table::Outbox).max(newest(Table::Rejected));
            self.meta.last_entry = known.max(self.meta.last_entry) + bytes / LEAST_ENTRY_BYTES;
        }
    }

    /// Reads every own row from the disk. One that is damaged there is appended again if it is still
    /// in memory, and otherwise removed. Nothing may be waiting for a sync.
    pub fn remove_unreadable(&mut self) -> Result<Losses> {
        let (mut losses, mut unreadable) = (Losses::default(), Vec::new());
        for (key, location) in self.own.iter() {
            if let Err(cause) = self.reader.read_synced(location) {
                losses.causes.push(cause);
                unreadable.push((key.to_bytes(), self.reader.read(location).ok()));
            }
        }
        let expected = self.own.usage(Table::Rejected).rows;
        for (key, in_memory) in unreadable {
            if let Some(row) = in_memory {
                self.edit(Edit::Put(key, row));
                continue;
            }
            if Table::Outbox.holds(&key) {
                let entry = number_in(&key)?;
                let run = losses.entries.pop_if(|run| run.end() + 1 == entry);
                losses.entries.push(run.map_or(entry, |run| *run.start())..=entry);
            }
            losses.outcomes |= Table::Outcome.holds(&key);
            self.edit(Edit::Delete(key));
        }
        let rejected = self.own.usage(Table::Rejected).rows;
        losses.rejected = (rejected != expected).then_some((expected, rejected));
        Ok(losses)
    }

    /// Whether the log has every commit after `position`.
    pub fn can_replay_from(&self, position: Position) -> bool {
        (self.commits.floor().seq..=self.position().seq).contains(&position.seq)
    }

    /// Gives `visit` each batch after `position`, which is where one of them starts.
    pub fn replay(&self, mut position: Position, mut visit: impl FnMut(LoggedBatch)) -> Result<()> {
        let mut next = self.commits.address_of(position).unwrap_or(self.log.reader().end());
        while position != self.position() {
            let damage = self.damaged.iter().find(|span| span.start >= next);
            if let Some(damage) = damage.filter(|span| span.start == next) {
                next = damage.end;
                continue;
            }
            // The disk may refuse a read that runs on into the damage.
            let bytes = damage.map_or(REPLAY_BYTES, |span| REPLAY_BYTES.min(span.start - next));
            let records = self.log.reader().read(next, bytes as usize)?;
            let gap = || Error::internal(format!("the commit log has a gap after {position}"));
            next = records.last().ok_or_else(gap)?.span.end;
            for record in records {
                if let Payload::Batch(encoded) = Payload::parse(&record)?
                    && Batch::peek(&encoded)?.extends(position)
                {
                    let batch = Batch::from_bytes(encoded.clone())?;
                    position = batch.through;
                    let address = record.span.end - encoded.len() as u64;
                    visit(LoggedBatch { batch, encoded, address });
                }
            }
        }
        Ok(())
    }
}
