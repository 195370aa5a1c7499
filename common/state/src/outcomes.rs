//! The keys of stored request outcomes, which let a node recognise a repeated request.
//!
//! Keys sort by time, so old outcomes are dropped with one range delete, which each replica makes
//! for itself. Replicas need not agree on when, because a request's age is checked against the
//! window and not against the rows that remain.

use std::time::Duration;

use bytes::Bytes;
use foreshore_model::limits::{GENERATED_ID_WINDOW, NAMED_ID_WINDOW};
use foreshore_model::session::SessionId;
use foreshore_model::{CallOrigin, RequestId, Result, Timestamp};

use crate::keys::{prefixed, sortable};
use crate::{Edit, KeyRange, Snapshot, Table};

const GENERATED: u8 = 0;
const NAMED: u8 = 1;
const QUEUED: u8 = 2;
/// Sessions, and the quotas of generated ids. After the time comes one of the three tags below.
const SESSIONS: u8 = 3;
const DAILY_QUOTAS: u8 = 4;

const SESSION: u8 = 0;
const APART: u8 = 1;
const QUOTA: u8 = 2;
/// After the table, the kind and the time.
const TAG_AT: usize = 10;

const MINUTE: Duration = Duration::from_mins(1);
const DAY: Duration = Duration::from_hours(24);

/// A hash of a request's author, id and payload.
pub type Digest = [u8; 16];

fn key(kind: u8, time: Timestamp, rest: &[u8]) -> Bytes {
    [&[Table::Outcome as u8, kind], &sortable(time)[..], rest].concat().into()
}

fn session_table_key(time: Timestamp, tag: u8, nonce: &[u8], author: &str) -> Bytes {
    let table = [Table::Outcome as u8, SESSIONS];
    [&table[..], &sortable(time), &[tag], nonce, author.as_bytes()].concat().into()
}

fn round_down(time: Timestamp, step: Duration) -> Timestamp {
    let step = step.as_micros() as i64;
    Timestamp::from_micros(time.as_micros().div_euclid(step).saturating_mul(step))
}

/// The key of a session's row. It names the author, so no member can reach another's session.
pub fn session_key(author: &str, id: SessionId) -> Bytes {
    session_table_key(id.created, SESSION, &id.nonce.to_be_bytes(), author)
}

pub fn is_session_key(key: &[u8]) -> bool {
    key.starts_with(&[Table::Outcome as u8, SESSIONS]) && key.get(TAG_AT) == Some(&SESSION)
}

/// The key of an outcome that is too large for its session's row.
pub fn apart_key(session_key: &[u8], number: u32) -> Bytes {
    let (before, after) = (&session_key[..TAG_AT], &session_key[TAG_AT + 1..]);
    [before, &[APART], &number.to_be_bytes(), after].concat().into()
}

/// The key that counts the bytes of `author`'s outcomes, in the period to which this one belongs.
pub fn quota_key(author: &str, request: &RequestId, now: Timestamp) -> Bytes {
    match request {
        RequestId::Generated { created, .. } => {
            session_table_key(round_down(*created, MINUTE), QUOTA, &[], author)
        }
        _ => key(DAILY_QUOTAS, round_down(now, DAY), author.as_bytes()),
    }
}

/// The key of a request's own row, for an outcome decided at `now`.
pub fn key_for(request: &RequestId, digest: &Digest, now: Timestamp) -> Bytes {
    match request {
        RequestId::Generated { created, .. } => key(GENERATED, *created, digest),
        RequestId::Named(_) => key(NAMED, round_down(now, DAY), digest),
        RequestId::Queued { created, .. } => key(QUEUED, *created, digest),
    }
}

/// The keys of the own rows of the requests whose ids were generated at this time.
pub fn generated_at(created: Timestamp) -> KeyRange {
    prefixed(key(GENERATED, created, &[]))
}

/// The keys of the own rows of all generated ids, which sort by when the ids were made.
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

/// A request's own row, if it has one.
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
        (SESSIONS, GENERATED_ID_WINDOW, MINUTE),
        (DAILY_QUOTAS, DAY, DAY),
    ]
    .into_iter()
    .filter(move |(_, _, step)| round_down(before, *step) != round_down(now, *step))
    .map(move |(kind, window, step)| {
        let oldest_kept = round_down(now - window, step);
        Edit::Clear(key(kind, Timestamp::MIN, &[])..key(kind, oldest_kept, &[]))
    })
}
