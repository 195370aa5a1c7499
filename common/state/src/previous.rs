//! Keeping previous values off the wire.
//!
//! An item's effect carries the row that it replaces, for watchers. An edge that is sent the effect
//! holds that very row. So a feed *elides* a large one, sending it without its content, and the edge
//! *fills* it in from its own rows before it logs the batch. The edge's log is then as if the row had
//! been sent, and neither its watchers nor its own feeds know of any of this.

use std::collections::HashMap;

use bytes::Bytes;
use foreshore_model::Result;
use foreshore_model::codec::{Decode, Encode};
use foreshore_model::commit::{Batch, Effect};
use foreshore_model::feed::{Elided, FeedEvent};
use foreshore_model::merge::Cell;
use foreshore_model::splice::{self, Choice, StoredEffect};

use crate::Table;

/// A previous row up to this size is sent whole. Its bytes cost less than the edge's search of its
/// B-tree, which may read the disk while the feed waits.
pub const SENT_WHOLE_BYTES: usize = 256;

fn without_content(row: &Bytes) -> Result<Bytes> {
    Ok(Cell { content: None, ..Cell::from_bytes(row.clone())? }.to_bytes())
}

/// The key and the previous row of an effect on an item, if it has one.
fn replaced(effect: &mut Effect) -> Option<(&Bytes, &mut Bytes)> {
    match effect {
        Effect::Item { key, previous, .. } => Some((&*key, previous.as_mut()?)),
        Effect::Member { key, previous, .. } if Table::Item.holds(key) => {
            Some((&*key, previous.as_mut()?))
        }
        _ => None,
    }
}

/// Removes the content of an item's previous row. Returns how many bytes that saves.
fn elide(effect: &mut Effect) -> Result<usize> {
    let Some((_, previous)) = replaced(effect) else { return Ok(0) };
    let whole = std::mem::replace(previous, without_content(previous)?);
    Ok(whole.len() - previous.len())
}

/// As [`splice::splice`], for a feed. Previous rows over `max_previous` bytes are elided.
pub fn splice(
    effects: &[StoredEffect],
    header: &Batch,
    max_previous: usize,
    mut choose: impl FnMut(&StoredEffect) -> Result<Choice>,
) -> Result<Option<FeedEvent>> {
    let (mut sent, mut elided, mut bytes) = (0, Vec::new(), 0);
    let batch = splice::splice(effects, header, |stored| {
        let mut choice = choose(stored)?;
        if matches!(choice, Choice::Keep) && stored.previous_len > max_previous {
            let mut effect = stored.decode()?;
            let saved = elide(&mut effect)?;
            elided.extend((saved > 0).then_some(sent));
            (bytes, choice) = (bytes + saved as u32, Choice::Replace(effect));
        }
        sent += match &choice {
            Choice::Skip => 0,
            Choice::Keep | Choice::Replace(_) => 1,
            Choice::Expand(effects) => effects.len() as u32,
        };
        Ok(choice)
    })?;
    Ok(batch.map(|batch| match elided.is_empty() {
        true => FeedEvent::Batch(batch),
        false => FeedEvent::Elided(Elided { batch, effects: elided, bytes }),
    }))
}

/// Restores the previous rows of the effects with these ascending indexes. `row_before` reads the
/// edge's rows as they are before `batch`.
///
/// A row that is missing, or is of another write, means that the edge's copy is damaged. That
/// previous row stays without its content, so watchers are told that its value is omitted.
pub fn fill(
    batch: &mut Batch,
    elided: &[u32],
    mut row_before: impl FnMut(&[u8]) -> Result<Option<Bytes>>,
) -> Result<()> {
    let (mut elided, mut written) = (elided.iter().peekable(), HashMap::new());
    let effects = batch.commits.iter_mut().flat_map(|commit| &mut commit.effects);
    for (index, effect) in (0..).zip(effects) {
        if elided.next_if_eq(&&index).is_some()
            && let Some((key, previous)) = replaced(effect)
            && let Some(row) = written.remove(key).map_or_else(|| row_before(key), Ok)?
            && without_content(&row).is_ok_and(|header| header == *previous)
        {
            *previous = row;
        }
        if elided.peek().is_none() {
            break;
        }
        written.extend(effect.write().map(|(key, row)| (key.clone(), row.clone())));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use foreshore_model::commit::Commit;
    use foreshore_model::merge::Content;
    use foreshore_model::splice::Outline;
    use foreshore_model::{Format, Mode, Namespace, Position, Priority, Timestamp, Value, Version};
    use proptest::prelude::*;

    use super::*;
    use crate::conformance::{MemorySnapshot, seeded};
    use crate::{Snapshot, keys};

    fn key(record: u8) -> Bytes {
        keys::item(&Namespace::new("n", Mode::Serial, Format::Bytes, 1), &record.to_string(), b"")
    }

    fn row(stamp: usize, len: usize) -> Bytes {
        let content =
            Some(Content { value: Value::Inline(vec![stamp as u8; len].into()), vector: None });
        let deleted =
            Cell::deleted(Timestamp::from_micros(stamp as i64), Version(Position::ORIGIN));
        Cell { content, expires_at: Timestamp::MAX, ..deleted }.to_bytes()
    }

    fn batch_of(effects: &[Effect]) -> Batch {
        let mut batch = Batch::starting(Position::ORIGIN, Timestamp::MIN);
        for (seq, effects) in (1..).zip(effects.chunks(3)) {
            let (position, time) = (Position { seq, ..Position::ORIGIN }, Timestamp::MIN);
            let (author, priority) = ("till".into(), Priority::Foreground);
            batch.push(Commit { position, time, author, priority, effects: effects.into() });
        }
        batch
    }

    /// What an edge with these rows logs, and the size of what it was sent.
    fn received(batch: &Batch, rows: &MemorySnapshot) -> (Batch, usize) {
        let outline = Outline::new(vec![batch.to_bytes()], batch.after).unwrap();
        let effects = Vec::from_iter(outline.effects());
        let event =
            splice(&effects, batch, SENT_WHOLE_BYTES, |_| Ok(Choice::Keep)).unwrap().unwrap();
        assert_eq!(event.weight().abs_diff(batch.to_bytes().len()) / 128, 0);
        let (sent, elided) = match event {
            FeedEvent::Batch(sent) => (sent, Vec::new()),
            FeedEvent::Elided(elided) => (elided.batch, elided.effects),
            other => panic!("{other:?}"),
        };
        let mut filled = Batch::from_bytes(sent.clone()).unwrap();
        fill(&mut filled, &elided, |key| Snapshot::get(rows, key)).unwrap();
        (filled, sent.len())
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn an_edge_logs_what_the_core_did_however_often_a_batch_writes_a_key(
            writes in prop::collection::vec((0..4u8, 0..4usize, 0..6u8), 1..30),
        ) {
            let before = MemorySnapshot::from_iter((0..3).map(|n| (key(n), row(0, 1_000))));
            let (mut rows, mut effects, mut new_bytes) = (before.clone(), Vec::new(), 0);
            for (stamp, (record, size, kind)) in (1..).zip(writes) {
                let (key, row) = (key(record), (size > 0).then(|| row(stamp, 100 * size * size)));
                new_bytes += row.as_ref().map_or(0, Bytes::len);
                let old = match &row {
                    Some(row) => rows.insert(key.clone(), row.clone()),
                    None => rows.remove(&key),
                };
                effects.push(match kind {
                    0 => Effect::Row { key, row },
                    // The old row is hidden; the commit is at its limit.
                    1 => Effect::Item { key, row, previous: None },
                    2 => Effect::Item { key, row, previous: old.map(|it| without_content(&it).unwrap()) },
                    _ => Effect::Item { key, row, previous: old },
                });
            }
            let batch = batch_of(&effects);
            let (logged, sent) = received(&batch, &before);
            prop_assert_eq!(logged, batch);
            prop_assert!(sent < new_bytes + 200 * effects.len() + 50);
        }
    }

    #[test]
    fn a_missing_or_different_row_is_never_passed_off_as_the_previous_one() {
        let delete = |previous| batch_of(&[Effect::Item { key: key(0), row: None, previous }]);
        let (sent, expected) = (row(1, 1_000), without_content(&row(1, 1_000)).ok());
        for held in [None, Some(row(2, 1_000)), Some("no cell".into())] {
            let rows = MemorySnapshot::from_iter(held.map(|row| (key(0), row)));
            assert_eq!(received(&delete(Some(sent.clone())), &rows).0, delete(expected.clone()));
        }
    }
}
