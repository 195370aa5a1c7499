//! One handle, used for one request at a time, and the recording of what it is told.

use std::time::Duration;

use foreshore::{Db, ErrorKind, Item, Position, Query, ReadLevel, Result};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use tokio::sync::watch;

use crate::record::{Answer, Journal, Operation, SeenPosition, Shown, Space};
use crate::round::Round;

/// The longest pause between requests. It keeps six debug builds within a part of one core.
const PAUSE: Duration = Duration::from_millis(600);
/// One ends within most faults, in an unknown outcome. The other is retried across a failover.
const TIMEOUTS: [Duration; 2] = [Duration::from_millis(1_500), Duration::from_secs(8)];
/// Each unknown outcome doubles the orders that the checker may have to try.
const MOST_UNKNOWN: usize = 6;

pub struct Client {
    pub name: String,
    pub round: Round,
    pub journal: Journal,
    pub random: SmallRng,
    db: Db,
    last_unique: i64,
    is_over: watch::Receiver<bool>,
}

impl Client {
    pub fn new(
        name: String,
        number: u32,
        db: Db,
        round: Round,
        journal: &Journal,
        is_over: watch::Receiver<bool>,
    ) -> Self {
        let seed = round.seed.rotate_left(32) ^ (round.number << 8) ^ u64::from(number);
        let (journal, random) = (journal.clone(), SmallRng::seed_from_u64(seed));
        Self { name, round, journal, random, db, last_unique: i64::from(number) * 100_000, is_over }
    }

    /// Waits a little, and says whether the round goes on.
    pub async fn pause(&mut self) -> bool {
        tokio::time::sleep(PAUSE.mul_f64(self.random.random())).await;
        !*self.is_over.borrow()
    }

    /// The handle, with a timeout for one request.
    pub fn db(&mut self, level: ReadLevel) -> Db {
        let timeout = TIMEOUTS[usize::from(self.random.random_bool(0.5))];
        self.db.with_timeout(timeout).with_read_level(level)
    }

    /// A number that nobody else writes in this round.
    pub fn unique(&mut self) -> i64 {
        self.last_unique += 1;
        self.last_unique
    }

    /// Counts a result, and complains of an error that no fault excuses.
    pub fn answer<T>(&self, kind: &'static str, result: &Result<T>) -> Answer {
        let mut records = self.journal.records();
        let answer = match result.as_ref().map_err(|error| (error.kind(), error)) {
            Ok(_) => Answer::Acknowledged,
            Err((ErrorKind::ConditionFailed, _)) => Answer::Refused,
            Err((ErrorKind::HistoryLost, _)) if kind == "watch" => Answer::Refused,
            Err((ErrorKind::Plugin, it)) if it.message().contains("insufficient") => {
                Answer::Refused
            }
            // A function that is frozen half way passes its time limit.
            Err((ErrorKind::Unavailable | ErrorKind::Plugin, _)) => Answer::Failed,
            Err((ErrorKind::OutcomeUnknown, _)) => Answer::Unknown,
            Err((other, error)) => {
                records.complaints.push(format!("{}: {kind} got {other:?}: {error}", self.name));
                Answer::Unknown
            }
        };
        *records.answers.entry((kind, answer)).or_default() += 1;
        answer
    }

    pub fn saw(&self, position: Position, shown: Shown) {
        let handle = self.name.clone();
        self.journal.records().sightings.push(SeenPosition { handle, position, shown });
    }

    /// Reads a namespace, or one record of it, at one position. None if that failed.
    pub async fn read(
        &mut self,
        (kind, level): (&'static str, ReadLevel),
        space: Space,
        only: Option<&str>,
    ) -> Option<Vec<Item>> {
        let query = match only {
            Some(id) => Query::record(self.round.ns(space), id),
            None => Query::scope(self.round.scope(space)),
        };
        // A node that is short of time returns part of a page, and the rest would be of a later state.
        let page = self.db(level).page(query).await.and_then(|page| match page.next {
            Some(_) => Err(foreshore::Error::unavailable("the page was cut short")),
            None => Ok(page),
        });
        self.answer(kind, &page);
        let page = page.ok()?;
        self.saw(page.position, Shown::items(space, only, &page.items));
        Some(page.items)
    }

    /// An operation that is called now.
    pub fn begin(&self, history: &str, kind: &'static str) -> Operation {
        let (history, client, call) = (history.into(), self.name.clone(), self.journal.now());
        Operation { history, client, call, kind, ..Operation::default() }
    }

    pub fn end(&self, operation: Operation, outcome: Answer) {
        let returned = self.journal.now();
        self.journal.records().operations.push(Operation { returned, outcome, ..operation });
    }

    /// Whether a history can take another write whose outcome may be unknown.
    pub fn may_write(&self, history: &str) -> bool {
        let is_unknown = |op: &&Operation| op.outcome == Answer::Unknown && op.history == history;
        self.journal.records().operations.iter().filter(is_unknown).count() < MOST_UNKNOWN
    }
}
