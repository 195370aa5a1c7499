//! The keys of stored request outcomes, which let a node recognise a repeated request.
//!
//! Keys sort by time, so old outcomes are dropped with one range delete, which each replica makes
//! for itself. Replicas need not agree on when, because a request's age is checked against the
//! window and not against the rows that remain.

use std::time::Duration;

use bytes::Bytes;
use foreshore_model::limits::{GENERATED_ID_WINDOW, NAMED_ID_WINDOW};
use foreshore_model::{CallOrigin, RequestId, Result, Timestamp};

use crate::keys::{prefixed, sortable};
use crate::{Edit, KeyRange, Snapshot, Table};

const GENERATED: u8 = 0;
const NAMED: u8 = 1;
const QUEUED: u8 = 2;
const MINUTE: Duration = Duration::from_mins(1);
const DAY: Duration = Duration::from_hours(24);

/// A hash of a request's author, id and payload.
pub type Digest = [u8; 16];

fn key(kind: u8, time: Timestamp, digest: &[u8]) -> Bytes {
    [&[Table::Outcome as u8, kind], &sortable(time)[..], digest].concat().into()
}

fn round_down(time: Timestamp, step: Duration) -> Timestamp {
    let step = step.as_micros() as i64;
    Timestamp::from_micros(time.as_micros().div_euclid(step).saturating_mul(step))
}

/// The key for the outcome of a request decided at `now`.
pub fn key_for(request: &RequestId, digest: &Digest, now: Timestamp) -> Bytes {
    match request {
        RequestId::Generated { created, .. } => key(GENERATED, *created, digest),
        RequestId::Named(_) => key(NAMED, round_down(now, DAY), digest),
        RequestId::Queued { created, .. } => key(QUEUED, *created, digest),
    }
}

/// The keys of all outcomes of requests with generated ids, which sort by when the ids were made.
pub fn of_generated_ids() -> KeyRange {
    prefixed(Table::Outcome.key(&[GENERATED]))
}

/// Whether an earlier outcome of this request, if it had one, is sure to be found at `now`.
pub fn within_window(request: &RequestId, now: Timestamp) -> bool {
    match request {
        RequestId::Generated { created, .. } => {
            (now - GENERATED_ID_WINDOW..=now + GENERATED_ID_WINDOW).contains(created)
        }
        RequestId::Named(_) => true,
        RequestId::Queued { created, .. } => *created >= now - CallOrigin::WINDOW,
    }
}

/// The stored outcome of a request, if there is one.
pub fn find(
    snapshot: &impl Snapshot,
    request: &RequestId,
    digest: &Digest,
    now: Timestamp,
) -> Result<Option<Bytes>> {
    // A caller's own id says nothing of its age, so each day of the window is tried.
    let days = match request {
        RequestId::Generated { .. } | RequestId::Queued { .. } => 0,
        RequestId::Named(_) => (NAMED_ID_WINDOW.as_secs() / DAY.as_secs()) as u32,
    };
    let on_day = |day| snapshot.get(&key_for(request, digest, now - DAY * day)).transpose();
    (0..=days).find_map(on_day).transpose()
}

/// The edits that drop what leaves the windows as time moves from `before` to `now`.
pub(crate) fn expire(before: Timestamp, now: Timestamp) -> impl Iterator<Item = Edit> {
    [
        (GENERATED, GENERATED_ID_WINDOW, MINUTE),
        (NAMED, NAMED_ID_WINDOW, DAY),
        (QUEUED, CallOrigin::WINDOW, DAY),
    ]
    .into_iter()
    .filter(move |(_, _, step)| round_down(before, *step) != round_down(now, *step))
    .map(move |(kind, window, step)| {
        let oldest_kept = round_down(now - window, step);
        Edit::Clear(key(kind, Timestamp::MIN, &[])..key(kind, oldest_kept, &[]))
    })
}
