//! The stored state of a sink: its progress, and its dead letters by number.
//!
//! A sink is a cursor over the commit log, and does not stop the log from being trimmed. So an
//! endpoint that stays down costs only the sink's dead letters, which have a size limit.

use std::time::Duration;

use bytes::Bytes;
use foreshore_model::{DeadLetter, Format, Namespace, Position, Result, Sink, limits};
use foreshore_state::keys;
use foreshore_state::{Direction, Entry, Snapshot, Table};
use serde::{Deserialize, Serialize};

use crate::gc::GcTask;
use crate::{Txn, packed};

/// A sink's durable cursor and counters.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    /// Every commit up to here has been sent, or is a dead letter.
    pub position: Position,
    /// The dead letters have numbers in this range.
    pub dead: std::ops::Range<u64>,
    /// How many numbers in `dead` are unused, because a replay has delivered their messages.
    #[serde(default)]
    vacant: u64,
    pub dead_bytes: u64,
    /// How many of the requested replays have ended.
    pub replayed: u64,
    pub gaps: u64,
    /// A gap message is still to be sent: the cluster was restored or recovered, so the endpoint
    /// may hold changes that the cluster has lost.
    pub owes_gap: bool,
    /// The number of requested replays when the endpoint said to stop. One more resumes the sink.
    #[serde(default)]
    pub stopped_at: Option<u64>,
    /// The namespaces of its scope that were dropped after `position`, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    dropped: Vec<Dropped>,
}

/// What the catalog forgets of a namespace, and a sink needs for the changes that it has yet to
/// send.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Dropped {
    name: String,
    format: Format,
    /// Of the commit that dropped it.
    seq: u64,
}

/// Why a message was not delivered.
#[derive(Clone, Debug)]
pub struct Failure {
    pub kind: FailureKind,
    /// A description for the operator.
    pub cause: String,
    /// How long the endpoint asked the sink to wait.
    pub retry_after: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureKind {
    /// Any other message would have failed too.
    Unavailable,
    TooLarge,
    /// The endpoint does not accept something in this message.
    Refused,
    /// The endpoint wants no more messages.
    Gone,
}

impl Failure {
    pub fn new(kind: FailureKind, cause: impl Into<String>) -> Self {
        Self { kind, cause: cause.into(), retry_after: Duration::ZERO }
    }

    /// Whether the message itself is the cause.
    pub fn is_refusal(&self) -> bool {
        matches!(self.kind, FailureKind::TooLarge | FailureKind::Refused)
    }
}

fn progress_key(sink: &Sink) -> Bytes {
    Table::Sink.key(&sink.number.to_be_bytes())
}

fn letter_key(sink: &Sink, number: u64) -> Bytes {
    [&progress_key(sink)[..], &number.to_be_bytes()].concat().into()
}

fn weight(letter: &DeadLetter) -> u64 {
    (letter.body.len() + letter.cause.len() + limits::ENVELOPE) as u64
}

impl Progress {
    pub fn of(rows: &impl Snapshot, sink: &Sink) -> Result<Self> {
        let fresh = || Ok(Self { position: sink.start, ..Self::default() });
        rows.get(&progress_key(sink))?.map_or_else(fresh, |row| packed::read(&row))
    }

    pub fn dead_count(&self) -> u64 {
        self.dead.end - self.dead.start - self.vacant
    }

    pub fn is_stopped(&self, sink: &Sink) -> bool {
        self.stopped_at == Some(sink.replays)
    }

    /// The format that a namespace had at `commit`, if it has been dropped since.
    pub fn dropped_format(&self, name: &str, commit: Position) -> Option<Format> {
        self.dropped.iter().find(|it| it.name == name && it.seq >= commit.seq).map(|it| it.format)
    }

    fn clear_dead(&mut self) {
        (self.dead.start, self.vacant, self.dead_bytes) = (self.dead.end, 0, 0);
    }
}

/// About a page of dead letters, from number `from` on.
pub fn dead_letters(rows: &impl Snapshot, sink: &Sink, from: u64) -> Result<Vec<DeadLetter>> {
    let dead = Progress::of(rows, sink)?.dead;
    let range = letter_key(sink, from.max(dead.start))..letter_key(sink, dead.end);
    let (mut letters, mut bytes) = (Vec::new(), 0);
    for row in rows.scan(range, Direction::Forward) {
        let (_, row) = row?;
        letters.push(packed::read(&row)?);
        bytes += row.len();
        if bytes >= limits::PAGE_BYTES {
            break;
        }
    }
    Ok(letters)
}

impl<S: Snapshot> Txn<S> {
    /// Changes a sink's progress. Fails as not found if the sink has been dropped.
    pub fn update_sink<T>(
        &mut self,
        sink: &Sink,
        change: impl FnOnce(&mut Self, &mut Progress) -> Result<T>,
    ) -> Result<T> {
        if self.catalog().sink(&sink.settings.name)?.number != sink.number {
            return Err(foreshore_model::Error::not_found("the sink has been dropped"));
        }
        let before = Progress::of(&self.rows, sink)?;
        let mut progress = before.clone();
        let value = change(self, &mut progress)?;
        progress.dropped.retain(|it| it.seq > progress.position.seq);
        if progress != before {
            self.set_row(progress_key(sink), Some(packed::row(&progress)))?;
        }
        Ok(value)
    }

    pub(crate) fn tell_sinks_of_drop(&mut self, ns: &Namespace) -> Result<()> {
        let (sinks, seq) = (self.catalog().sinks.clone(), self.version().0.seq);
        for sink in sinks.values().filter(|sink| sink.settings.scope.touches(&ns.name)) {
            self.update_sink(sink, |_, progress| {
                progress.dropped.push(Dropped { name: ns.name.clone(), format: ns.format, seq });
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Makes every sink send a gap message, after a restore or a recovery.
    pub fn schedule_gap_messages(&mut self) -> Result<()> {
        self.catalog().clone().sinks.values().try_for_each(|sink| {
            self.update_sink(sink, |_, progress| {
                progress.owes_gap = true;
                Ok(())
            })
        })
    }

    /// Returns false, and stores nothing, if the dead letters would exceed the sink's limit.
    pub fn add_dead_letter(
        &mut self,
        sink: &Sink,
        id: String,
        body: Bytes,
        cause: String,
    ) -> Result<bool> {
        self.update_sink(sink, |txn, progress| {
            let letter = DeadLetter { number: progress.dead.end, id, time: txn.now(), cause, body };
            if progress.dead_bytes + weight(&letter) > sink.settings.dead_limit {
                return Ok(false);
            }
            progress.dead.end += 1;
            progress.dead_bytes += weight(&letter);
            txn.set_row(letter_key(sink, letter.number), Some(packed::row(&letter))).map(|()| true)
        })
    }

    /// Removes a dead letter that a replay has delivered.
    pub fn remove_dead_letter(&mut self, sink: &Sink, letter: &DeadLetter) -> Result<()> {
        self.update_sink(sink, |txn, progress| {
            let key = letter_key(sink, letter.number);
            if !progress.dead.contains(&letter.number) || txn.rows.get(&key)?.is_none() {
                return Ok(());
            }
            progress.vacant += 1;
            progress.dead_bytes -= weight(letter);
            if progress.dead_count() == 0 {
                progress.clear_dead();
            }
            txn.set_row(key, None)
        })
    }

    pub fn discard_dead_letters(&mut self, sink: &Sink) -> Result<()> {
        self.update_sink(sink, |txn, progress| {
            let letters = letter_key(sink, 0)..letter_key(sink, progress.dead.end);
            progress.clear_dead();
            let now = txn.tick();
            txn.schedule(now, &GcTask::Free(vec![letters]))
        })
    }

    pub fn drop_sink(&mut self, sink: &Sink) -> Result<()> {
        let now = self.tick();
        self.schedule(now, &GcTask::Free(vec![keys::prefixed(progress_key(sink))]))?;
        self.set_row(Entry::Sink(&sink.settings.name).key(), None)
    }
}
