//! Digests of stored rows, by which an edge is compared with the core.
//!
//! The core digests a slice at a time, so no view is pinned for long and no reply is large.

use bytes::Bytes;
use foreshore_model::verify::{RangeDigests, Summary};
use foreshore_model::{Error, Grant, Result, Scopes, limits};
use foreshore_state::{Direction, KeyRange, Row, Snapshot, View, fields, replication};

/// A difference is narrowed down to, and repaired in, about this much.
const SUMMARY_BYTES: usize = 128 << 10;
const SLICE_BYTES: usize = 32 << 20;
const REPLY_BYTES: usize = 1 << 20;

/// The next slice of `scopes`, for an edge with this grant.
pub fn range_digests<S: Snapshot>(
    view: &View<S>,
    grant: &Grant,
    scopes: &Scopes,
    from: &Bytes,
) -> Result<RangeDigests> {
    let grant = &replication::with_metrics(grant, view.catalog());
    if replication::granted(scopes, grant).scopes.intersection(scopes) != *scopes {
        return Err(Error::unavailable("the edge's grant has just been narrowed; try again"));
    }
    let mut digests = RangeDigests { position: view.position(), summaries: Vec::new(), next: None };
    let (mut read, mut reply) = (0, 0);
    for range in replication::ranges(scopes, view.catalog()) {
        let mut left = range.start.max(from.clone())..range.end;
        while !left.is_empty() {
            if read >= SLICE_BYTES || reply >= REPLY_BYTES {
                return Ok(RangeDigests { next: Some(left.start), ..digests });
            }
            let (summary, bytes) = summarise(&view.snapshot, left.clone(), SUMMARY_BYTES)?;
            let ends = summary.ends.as_ref().map_or(0, |(first, last)| first.len() + last.len());
            reply += summary.range.start.len() + summary.range.end.len() + ends + limits::ENVELOPE;
            (read, left.start) = (read + bytes, summary.range.end.clone());
            digests.summaries.push(summary);
        }
    }
    Ok(digests)
}

/// Digests the first `max_bytes` or so of `range`, and says how many bytes that was.
pub fn summarise(
    snapshot: &impl Snapshot,
    range: KeyRange,
    max_bytes: usize,
) -> Result<(Summary, usize)> {
    let (mut hasher, mut rows, mut ends) = (blake3::Hasher::new(), 0, None::<(Bytes, Bytes)>);
    let (until, bytes) = walk(snapshot, range.clone(), max_bytes, |(key, row)| {
        for part in [&key, &row] {
            hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
        }
        rows += 1;
        ends = Some((ends.take().map_or_else(|| key.clone(), |(first, _)| first), key));
    })?;
    let digest = Bytes::copy_from_slice(&hasher.finalize().as_bytes()[..16]);
    Ok((Summary { range: range.start..until, rows, digest, ends }, bytes))
}

/// The first rows of `range`, for an edge with this grant, and the key that they reach up to.
pub fn rows<S: Snapshot>(
    view: &View<S>,
    grant: &Grant,
    range: KeyRange,
) -> Result<(Vec<Row>, Bytes)> {
    let grant = &replication::with_metrics(grant, view.catalog());
    let granted =
        replication::ranges(&replication::granted(&Scopes::all(), grant).scopes, view.catalog());
    if !granted.iter().any(|whole| whole.start <= range.start && range.end <= whole.end) {
        return Err(Error::denied("the edge's grant does not cover the rows that it asked for"));
    }
    let mut rows = Vec::new();
    let (until, _) = walk(&view.snapshot, range, REPLY_BYTES, |row| rows.push(row))?;
    let until = with_entries(view, &mut rows)?.unwrap_or(until);
    Ok((rows, until))
}

/// Adds the entries that go with items. If not all fit, cuts the rows short, and says at which key.
fn with_entries<S: Snapshot>(view: &View<S>, rows: &mut Vec<Row>) -> Result<Option<Bytes>> {
    let mut bytes = 0;
    for row in std::mem::take(rows) {
        if bytes >= REPLY_BYTES {
            return Ok(Some(row.0));
        }
        let entries = fields::derived_from(view.catalog(), &row)?;
        bytes += entries.iter().map(|(key, _)| key.len()).sum::<usize>();
        rows.extend(entries.into_iter().chain([row]));
    }
    Ok(None)
}

/// Visits rows until it has passed `max_bytes`. Returns where it stopped, and the bytes visited.
fn walk(
    snapshot: &impl Snapshot,
    range: KeyRange,
    max_bytes: usize,
    mut visit: impl FnMut(Row),
) -> Result<(Bytes, usize)> {
    let mut bytes = 0;
    for row in snapshot.scan(range.clone(), Direction::Forward) {
        let (key, row) = row?;
        if bytes >= max_bytes {
            return Ok((key, bytes));
        }
        bytes += key.len() + row.len();
        visit((key, row));
    }
    Ok((range.end, bytes))
}
