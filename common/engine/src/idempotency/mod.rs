//! Idempotency, which makes a retried request take effect once.
//!
//! A request's outcome is stored with its effects, and a repeat finds it and gets that answer. It is
//! stored in one of two places:
//!
//! - A request that is numbered in a [session](foreshore_model::session) has a slot in the session's
//!   row. That row is written once for a batch, and drops the outcomes that the client has heard.
//! - Any other request has a row of its own, under a hash of its author, id and payload.
//!
//! The attempts of one request may go by different routes, and only some may arrive as numbered. So
//! a generated id is looked for in both places.
//!
//! An outcome is dropped only when its request can no longer run: the client has heard it, or the id
//! is too old. To bound the rest, each member has a quota of bytes for each period. A member that has
//! used it up is refused, which takes nothing from any other.

mod key;
mod outcome;
mod session;
mod store;

use bytes::Bytes;
use foreshore_model::{CallResult, Result};
use foreshore_state::Snapshot;

pub use self::key::IdempotencyKey;
pub use self::outcome::StoredOutcome;
pub use self::session::forget_lost_commits;
pub(crate) use self::store::Numbered;
pub use self::store::{OutcomeStore, Quota};
use crate::Txn;

impl<S: Snapshot> Txn<S> {
    /// The outcome of an earlier attempt, if there was one. If not, it fails unless the request may
    /// run: its outcome cannot have been dropped, and there is room to store it.
    pub fn recall(&mut self, key: &IdempotencyKey) -> Result<Option<StoredOutcome>> {
        let now = self.now();
        self.workspace.outcomes.recall(&self.rows, key, now)
    }

    /// Stores the outcome of a request for which [`Txn::recall`] found none, as part of this commit.
    pub fn remember(&mut self, key: &IdempotencyKey, outcome: &StoredOutcome) -> Result<()> {
        let (now, position) = (self.now(), self.version().0);
        let outcomes = &mut self.workspace.outcomes;
        let storing = match outcomes.place_in_session(key, outcome, position) {
            Some(storing) if self.numbered.is_none() => storing,
            _ => outcomes.place_in_own_row(&self.rows, key, outcome, now)?,
        };
        self.is_commit = true;
        if storing.numbered.is_some() {
            self.numbered = storing.numbered;
        }
        storing.rows.into_iter().try_for_each(|(key, row)| self.set_row(key, row))
    }

    /// Runs `change` and stores the value that it returns. For a repeat, returns the stored value
    /// instead.
    pub fn run_idempotent(
        &mut self,
        key: Option<&IdempotencyKey>,
        change: impl FnOnce(&mut Self) -> Result<Bytes>,
    ) -> Result<CallResult> {
        if let Some(stored) = key.map_or(Ok(None), |key| self.recall(key))? {
            return stored.into_result();
        }
        let value = change(self)?;
        let mut result = CallResult { position: self.position(), value, entry: None };
        let Some(key) = key else { return Ok(result) };
        result.position = self.version().0;
        self.remember(key, &StoredOutcome::Result(result.clone()))?;
        Ok(result)
    }
}
