//! Digests of stored rows, by which an edge is compared with the core.
//!
//! The core digests a slice at a time, so no view is pinned for long and no reply is large. Of a filtered
//! scope it digests just the rows that the edge should hold, and each range ends at one of those.

use std::ops::ControlFlow;

use bytes::Bytes;
use foreshore_model::codec::Encode;
use foreshore_model::feed::ReplicationFilter;
use foreshore_model::verify::{RangeDigests, Summary};
use foreshore_model::{Error, Grant, Result, Rows, Scopes, limits, sort_by};
use foreshore_protocol::{Reply, Request, RowsReply};
use foreshore_state::replication::{self, Selection};
use foreshore_state::{Direction, KeyRange, Row, Snapshot, View, fields, keys};

/// A difference is narrowed down to, and repaired in, about this much.
const SUMMARY_BYTES: usize = 128 << 10;
const SLICE_BYTES: usize = 32 << 20;
const REPLY_BYTES: usize = 1 << 20;
/// The most that is read in search of the next items that match a filter.
const SEARCHED_BYTES: usize = 1 << 30;

/// Answers a request for digests or for rows, from an edge with this grant.
pub fn answer<S: Snapshot>(view: &View<S>, grant: &Grant, request: Request) -> Result<Reply> {
    let grant = &replication::with_metrics(grant, view.catalog());
    let digests = |asked: Rows, from: Bytes| -> Result<Reply> {
        Ok(Reply::RangeDigests(range_digests(view, &allowed(&asked, grant)?, &from)?.into()))
    };
    let (asked, range) = match request {
        Request::RangeDigests { scopes, from } => return digests(scopes.into(), from),
        Request::FilteredDigests { scopes, filtered, from } => {
            return digests(Rows { whole: scopes, filtered }, from);
        }
        Request::Rows(range) => {
            (replication::granted(&Scopes::all().into(), grant).scopes.into(), range)
        }
        Request::FilteredRows { filtered, range } => {
            (Rows { whole: Scopes::default(), filtered }, range)
        }
        _ => return Err(Error::invalid("this request is not for digests or rows")),
    };
    let (rows, until) = rows(view, &allowed(&asked, grant)?, range)?;
    Ok(Reply::Rows(RowsReply { position: view.position(), rows: rows.to_bytes(), until }))
}

/// `asked` as an edge with this grant would hold it, if it may.
fn allowed(asked: &Rows, grant: &Grant) -> Result<ReplicationFilter> {
    let granted = replication::granted(asked, grant);
    if !granted.rows().contains(asked) {
        return Err(Error::unavailable("the edge's grant has just been narrowed; try again"));
    }
    Ok(ReplicationFilter {
        scopes: asked.whole.clone(),
        filtered: asked.filtered.clone(),
        ..granted
    })
}

/// The ranges of what an edge holds, in order. Those of filtered scopes come with what selects their rows.
fn ranges_of<'a, S: Snapshot>(
    view: &View<S>,
    held: &'a ReplicationFilter,
) -> Vec<(KeyRange, Option<Selection<'a>>)> {
    let (whole, selection) =
        (replication::ranges(&held.scopes, view.catalog()), Selection::of(held));
    let filtered = selection.ranges(&held.scopes, view.catalog());
    let mut ranges = Vec::from_iter(whole.into_iter().map(|range| (range, None)));
    ranges.extend(filtered.into_iter().map(|range| (range, Some(selection))));
    sort_by(&mut ranges, |a, b| a.0.start.cmp(&b.0.start));
    ranges
}

/// The next slice of what an edge holds.
fn range_digests<S: Snapshot>(
    view: &View<S>,
    held: &ReplicationFilter,
    from: &Bytes,
) -> Result<RangeDigests> {
    let mut digests = RangeDigests { position: view.position(), summaries: Vec::new(), next: None };
    let (mut read, mut reply) = (0, 0);
    for (range, selection) in ranges_of(view, held) {
        let mut left = range.start.max(from.clone())..range.end;
        while !left.is_empty() {
            if read >= SLICE_BYTES || reply >= REPLY_BYTES {
                return Ok(RangeDigests { next: Some(left.start), ..digests });
            }
            let (summary, bytes) = digest(left.start.clone(), |visit| {
                walk_held(view, (left.clone(), selection), SUMMARY_BYTES, visit)
            })?;
            let ends = summary.ends.as_ref().map_or(0, |(first, last)| first.len() + last.len());
            reply += summary.range.start.len() + summary.range.end.len() + ends + limits::ENVELOPE;
            // Much more may have been read than matched.
            let bytes = if selection.is_some() { 16 * bytes } else { bytes };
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
    digest(range.start.clone(), |visit| walk(snapshot, range, max_bytes, visit))
}

/// Digests the rows that `walk` visits from `start` on.
fn digest(
    start: Bytes,
    walk: impl FnOnce(&mut dyn FnMut(Row)) -> Result<(Bytes, usize)>,
) -> Result<(Summary, usize)> {
    let (mut hasher, mut rows, mut ends) = (blake3::Hasher::new(), 0, None::<(Bytes, Bytes)>);
    let (until, bytes) = walk(&mut |(key, row): Row| {
        for part in [&key, &row] {
            hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
        }
        rows += 1;
        ends = Some((ends.take().map_or_else(|| key.clone(), |(first, _)| first), key));
    })?;
    let digest = Bytes::copy_from_slice(&hasher.finalize().as_bytes()[..16]);
    Ok((Summary { range: start..until, rows, digest, ends }, bytes))
}

/// The first rows of `range` that an edge holds, and the key that they reach up to.
fn rows<S: Snapshot>(
    view: &View<S>,
    held: &ReplicationFilter,
    range: KeyRange,
) -> Result<(Vec<Row>, Bytes)> {
    let mut ranges = ranges_of(view, held).into_iter();
    let Some((_, selection)) =
        ranges.find(|(it, _)| it.start <= range.start && range.end <= it.end)
    else {
        return Err(Error::denied("the edge's grant does not cover the rows that it asked for"));
    };
    let mut rows = Vec::new();
    let (until, _) = walk_held(view, (range, selection), REPLY_BYTES, &mut |row| rows.push(row))?;
    let until = with_entries(view, &mut rows)?.unwrap_or(until);
    Ok((rows, until))
}

/// As [`walk`], over only the rows that are selected.
fn walk_held<S: Snapshot>(
    view: &View<S>,
    (range, selection): (KeyRange, Option<Selection>),
    max_bytes: usize,
    visit: &mut dyn FnMut(Row),
) -> Result<(Bytes, usize)> {
    let Some(selection) = selection else { return walk(&view.snapshot, range, max_bytes, visit) };
    let (mut until, mut bytes, mut last) = (range.end.clone(), 0, None);
    let unread = selection.visit(view, range, SEARCHED_BYTES, &mut |key, row| {
        let key = Bytes::copy_from_slice(key);
        if bytes >= max_bytes {
            until = key;
            return Ok(ControlFlow::Break(()));
        }
        (bytes, last) = (bytes + key.len() + row.len(), Some(key.clone()));
        visit((key, Bytes::copy_from_slice(row)));
        Ok(ControlFlow::Continue(()))
    })?;
    match (unread, last) {
        (None, _) => Ok((until, bytes)),
        (Some(_), Some(last)) => Ok((keys::successor(&last), SLICE_BYTES)),
        (Some(_), None) => Err(Error::invalid(
            "too many items do not match the edge's filter to verify it; index the filter's field",
        )),
    }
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
