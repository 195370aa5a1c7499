//! The outcomes of the requests that the edge has queued, by which it recognises a repeat.
//!
//! An outcome is appended to the log with its entry. There can be millions, and some are kept for a
//! week, so they cannot all stay in the log's index in memory. Every few thousand are moved to the
//! *outcome file*, a B-tree, which exists only while it has rows.

use foreshore_model::{Error, RequestId, Result, limits};
use foreshore_state::{Direction, Edit, KeyRange, Snapshot, Store, Table};

use crate::log::{EdgeLog, Meta};
use crate::overlay::INDEX_ENTRY_BYTES;
use crate::storage::{StateFileSnapshot, Storage};

pub(crate) struct OutcomeFile<S: Storage> {
    storage: S,
    file: Option<(S::StateFile, StateFileSnapshot<S>)>,
    /// What the outcomes in the log may weigh before they are moved.
    limit: u64,
    /// Ranges that the log has dropped, and the file has yet to.
    expired: Vec<KeyRange>,
}

impl<S: Storage> OutcomeFile<S> {
    /// Removes the file unless `keep`.
    pub fn open(storage: &S, limit: u64, keep: bool) -> Result<Self> {
        let mut opened = Self { storage: storage.clone(), file: None, limit, expired: Vec::new() };
        if keep { opened.open_file().map(drop) } else { storage.remove_outcomes() }?;
        Ok(opened)
    }

    fn open_file(&mut self) -> Result<&mut (S::StateFile, StateFileSnapshot<S>)> {
        let file = match self.file.take() {
            Some(file) => file,
            None => {
                let store = self.storage.open_outcomes()?;
                let snapshot = store.snapshot()?;
                (store, snapshot)
            }
        };
        Ok(self.file.insert(file))
    }

    pub fn snapshot(&self) -> Option<StateFileSnapshot<S>> {
        self.file.as_ref().map(|(_, snapshot)| snapshot.clone())
    }

    pub fn check_intact(&self) -> Result<()> {
        self.file.as_ref().map_or(Ok(()), |(store, _)| self.storage.check_intact(store))
    }

    pub fn expire(&mut self, range: KeyRange) {
        self.expired.extend(self.file.is_some().then_some(range));
    }

    /// Moves the log's outcomes to the file if there are enough, and drops the expired ones.
    /// Returns whether it changed anything. Nothing may be waiting for a sync.
    pub fn flush(&mut self, log: &mut EdgeLog) -> Result<bool> {
        let mut edits = Vec::new();
        for range in std::mem::take(&mut self.expired) {
            edits.extend(self.has_any(range.clone())?.then_some(Edit::Clear(range)));
        }
        let in_log = log.own().usage(Table::Outcome);
        if edits.is_empty() && in_log.bytes + in_log.rows * (INDEX_ENTRY_BYTES as u64) < self.limit
        {
            return Ok(false);
        }
        for row in log.scan(Table::Outcome.range(), Direction::Forward) {
            edits.push(row.map(|(key, row)| Edit::Put(key, row))?);
        }
        let (store, snapshot) = self.open_file()?;
        store.write(&edits)?;
        *snapshot = store.snapshot()?;

        log.edit(Edit::Clear(Table::Outcome.range()));
        log.meta.has_outcome_file = self.has_any(Table::Outcome.range())?;
        log.sync()?;
        if !log.meta.has_outcome_file {
            self.remove()?;
        }
        Ok(true)
    }

    fn has_any(&self, range: KeyRange) -> Result<bool> {
        let Some((_, snapshot)) = &self.file else { return Ok(false) };
        Ok(snapshot.first(range, Direction::Forward)?.is_some())
    }

    pub fn remove(&mut self) -> Result<()> {
        self.file = None;
        self.storage.remove_outcomes()
    }
}

/// Notes that `request` has a stored outcome.
pub(crate) fn note_stored(meta: &mut Meta, request: &RequestId) {
    if let RequestId::Generated { created, .. } = request {
        // The bound undoes the effect of a clock that was once far ahead.
        meta.newest_request =
            meta.newest_request.max(*created).min(meta.now + limits::GENERATED_ID_WINDOW);
    }
}

/// Refuses a request that has no stored outcome, if damage may be the reason. An id that the caller
/// named needs no such care, because it goes on to the core, which recognises the repeat.
pub(crate) fn check_not_lost(meta: &Meta, request: &RequestId) -> Result<()> {
    match (request, meta.outcomes_lost_through) {
        (RequestId::Generated { created, .. }, Some(lost))
            if (*created..=meta.now + limits::GENERATED_ID_WINDOW).contains(&lost) =>
        {
            Err(Error::outcome_unknown(
                "the edge's files were damaged after the request's id was made, so an earlier \
                 attempt may have been forgotten; it was not run again",
            ))
        }
        _ => Ok(()),
    }
}
