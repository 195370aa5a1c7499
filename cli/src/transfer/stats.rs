//! Counts the outcomes of an import's rows, and reports them.

use std::fmt;

use foreshore::{Outcome, Position};
use serde::Serialize;

#[derive(Debug, Default, PartialEq, Serialize)]
pub struct Stats {
    /// The sum of the four outcomes.
    pub rows: u64,
    pub applied: u64,
    pub superseded: u64,
    pub queued: u64,
    pub rejected: u64,
    /// Rows with the id and key of an earlier row.
    pub repeated: u64,
    /// A read at or beyond this shows the rows that were applied.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub position: Option<Position>,
}

impl Stats {
    pub fn count(&mut self, outcome: &Outcome) {
        self.rows += 1;
        *match outcome {
            Outcome::Applied(_) => &mut self.applied,
            Outcome::Superseded(_) => &mut self.superseded,
            Outcome::Queued(_) | Outcome::Buffered(_) => &mut self.queued,
            Outcome::Rejected(_) => &mut self.rejected,
        } += 1;
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { applied, superseded, queued, rejected, repeated, .. } = self;
        write!(
            f,
            "{}: {applied} applied, {superseded} superseded, {queued} queued, \
             {rejected} rejected; {repeated} repeated",
            rows(self.rows)
        )
    }
}

/// How far an import had come when it stopped.
#[derive(Default)]
pub struct Progress {
    /// The rows written before any was missed, and the line of the last.
    unbroken: (u64, u64),
    /// The rows written after one was missed.
    beyond: Option<u64>,
    /// The rows in writes that got no answer.
    unknown: u64,
    queued: bool,
}

impl Progress {
    pub fn written(&mut self, line: u64, outcome: &Outcome) {
        self.queued |= matches!(outcome, Outcome::Queued(_));
        match &mut self.beyond {
            Some(beyond) => *beyond += 1,
            None => self.unbroken = (self.unbroken.0 + 1, line),
        }
    }

    pub fn missed(&mut self) {
        self.beyond.get_or_insert(0);
    }

    pub fn unanswered(&mut self, rows: usize) {
        self.missed();
        self.unknown += rows as u64;
    }
}

impl fmt::Display for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let done = if self.queued { "Already queued on the edge" } else { "Already committed" };
        match (self.unbroken, self.beyond.unwrap_or(0)) {
            ((0, _), 0) if self.unknown == 0 => return f.write_str("Nothing was committed."),
            ((0, _), 0) => write!(f, "No row is known to be committed")?,
            ((0, _), later) => write!(f, "{done}: {} further on", rows(later))?,
            ((count, line), 0) => write!(f, "{done}: {}, up to line {line}", rows(count))?,
            ((count, line), later) => {
                write!(f, "{done}: {}, up to line {line}, and {later} further on", rows(count))?;
            }
        }
        if self.unknown > 0 {
            write!(f, "; {} got no answer and may have been", rows(self.unknown))?;
        }
        f.write_str(". It is safe to import the whole file again.")
    }
}

pub fn rows(count: u64) -> String {
    format!("{count} {}", if count == 1 { "row" } else { "rows" })
}
