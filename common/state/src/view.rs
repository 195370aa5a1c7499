//! The unit that every read works on: a snapshot, with the catalog and pending writes that match
//! it.

use std::ops::ControlFlow;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use foreshore_model::catalog::PLUGIN_NAMESPACE;
use foreshore_model::codec::Decode;
use foreshore_model::commit::Batch;
use foreshore_model::{Error, Position, Result, Scope, Scopes, Timestamp};

use crate::{
    Catalog, CommitLog, Direction, KeyRange, Partial, Pending, Reader, Replica, Retention, Row,
    Snapshot,
};

static EVERYTHING: LazyLock<Arc<Scopes>> = LazyLock::new(|| {
    Arc::new([Scope::all(), Scope::new(PLUGIN_NAMESPACE, "")].into_iter().collect())
});

/// A node's whole state at one position. It is immutable, so readers share it freely.
#[derive(Debug)]
pub struct View<S> {
    pub snapshot: S,
    pub replica: Replica,
    /// Ends at the replica's position.
    pub log: CommitLog,
    /// The scopes of which the snapshot holds everything. None before an edge's first copy.
    pub held: Option<Arc<Scopes>>,
    /// What it holds besides, under row filters. Whenever this changes, `held` is allocated anew.
    pub partial: Option<Arc<Partial>>,
    pub pending: Pending,
}

impl<S: Snapshot> View<S> {
    /// The view of a core, which holds everything and has nothing pending.
    pub fn new(snapshot: S, replica: Replica, log: CommitLog) -> Self {
        let held = Some(EVERYTHING.clone());
        Self { snapshot, replica, log, held, partial: None, pending: Pending::default() }
    }

    /// As [`Self::new`], with no history before the replica's position.
    pub fn without_log(snapshot: S, replica: Replica) -> Self {
        let log = CommitLog::after(replica.position, Retention::default());
        Self::new(snapshot, replica, log)
    }

    pub fn position(&self) -> Position {
        self.replica.position
    }

    pub fn catalog(&self) -> &Catalog {
        &self.replica.catalog
    }

    /// Whether this view can answer for record `id` of `ns`.
    pub fn holds(&self, ns: &str, id: &str) -> bool {
        self.held.as_ref().is_some_and(|held| held.covers(ns, id))
    }

    /// Whether it can answer for every record of `scope`.
    pub fn holds_all(&self, scope: &Scope) -> bool {
        self.held.as_ref().is_some_and(|held| held.contains(scope))
    }

    /// Reads items as they are at `now`, or at the last commit's time if that is later.
    pub fn reader(&self, now: Timestamp) -> Reader<'_, S> {
        Reader {
            snapshot: &self.snapshot,
            catalog: self.catalog(),
            pending: Some(&self.pending).filter(|pending| !pending.is_empty()),
            position: self.position(),
            now: now.max(self.replica.time),
            is_confined: false,
            lookup_deadline: None,
        }
    }

    /// As [`Self::reader`], for a caller that may read only `readable`, and asks about `ns`.
    pub fn reader_for(&self, readable: &Scopes, ns: &str, now: Timestamp) -> Reader<'_, S> {
        let mut held = self.held.iter().flat_map(|held| held.iter());
        let is_confined = !readable.covers(ns, "")
            && held.any(|it| it.is_all() || it.ns() == ns && !readable.contains(it));
        Reader { is_confined, ..self.reader(now) }
    }

    /// The position just before the oldest commit that the log retains.
    pub fn log_floor(&self) -> Position {
        self.log.floor()
    }

    /// The commits after `position`, which this view has reached, up to about `max_bytes` of them.
    pub fn log_after(&self, position: Position, max_bytes: usize) -> Result<Batch> {
        let mut batch = Batch::starting(position, self.replica.time);
        for encoded in self.encoded_log_after(position, max_bytes)? {
            let Batch { through, time, commits, .. } = Batch::from_bytes(encoded)?;
            batch.commits.extend(commits.into_iter().filter(|it| it.position.seq > position.seq));
            (batch.through, batch.time) = (through, time);
        }
        Ok(batch)
    }

    /// As [`Self::log_after`], but the batches as they are stored. So the first may start before
    /// `position`.
    pub fn encoded_log_after(&self, position: Position, max_bytes: usize) -> Result<Vec<Bytes>> {
        if position == self.position() {
            return Ok(Vec::new());
        }
        let batches = self.log.read(position, max_bytes)?;
        if batches.is_empty() {
            return Err(Error::internal(format!("the commit log has a gap after {position}")));
        }
        Ok(batches)
    }
}

/// The replicated rows alone, for readers that must own what they read.
impl<S: Snapshot> Snapshot for Arc<View<S>> {
    fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        self.snapshot.get(key)
    }

    fn scan(&self, range: KeyRange, direction: Direction) -> impl Iterator<Item = Result<Row>> {
        self.snapshot.scan(range, direction)
    }

    fn visit(
        &self,
        range: KeyRange,
        visit: impl FnMut(&[u8], &[u8]) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        self.snapshot.visit(range, visit)
    }
}
