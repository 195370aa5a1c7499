//! The postings of one clause in one segment.
//!
//! A word usually has one stored list. A prefix has many, and a phrase has none, so theirs is
//! computed, in the same format without positions. BM25 needs their exact counts before it can score
//! anything, and the computed list then has impacts like any other.

use std::borrow::Cow;
use std::ops::Range;

use foreshore_model::Result;

use crate::postings::{Cursor, END, List, ListWriter, Posting};
use crate::query::Clause;
use crate::segment::Segment;

/// Postings are sorted if there is at most one for this many documents, and otherwise counted in an
/// array.
const DOCUMENTS_PER_SORTED_POSTING: u64 = 32;
/// A phrase can read a term's positions once for each of its words, so it checks the time after
/// about this many.
const POSITIONS_PER_CHECK: usize = 1 << 16;

/// The list is right for the documents `within`. It may have others.
pub(crate) fn postings<'a>(
    segment: &Segment<'a>,
    clause: &Clause,
    within: Range<u32>,
    check_time: &dyn Fn() -> Result<()>,
) -> Result<Cow<'a, [u8]>> {
    check_time()?;
    let slots = Vec::from_iter(clause.patterns.iter().map(|pattern| segment.lists_of(pattern)));
    let mut writer = ListWriter::default();
    let mut add = |document, frequency| {
        writer.push(Posting { document, frequency, length: segment.length(document) }, [])
    };
    match &slots[..] {
        _ if slots.iter().any(Vec::is_empty) => {}
        [lists] if lists.len() == 1 => return Ok(Cow::Borrowed(lists[0])),
        [lists] => union(lists, within, &mut add),
        _ => phrase(&slots, within, check_time, &mut add)?,
    }
    Ok(Cow::Owned(writer.finish()))
}

/// Calls `add` with each document that is in any of the lists, and the sum of its frequencies.
fn union(lists: &[&[u8]], within: Range<u32>, add: &mut impl FnMut(u32, u32)) {
    let total: u64 = lists.iter().map(|list| u64::from(List::new(list).count())).sum();
    if total * DOCUMENTS_PER_SORTED_POSTING <= within.len() as u64 {
        let mut all = Vec::new();
        for_each_posting(lists, &within, |it| all.push((it.document, it.frequency)));
        all.sort_unstable();
        for run in all.chunk_by(|a, b| a.0 == b.0) {
            add(run[0].0, run.iter().map(|it| it.1).sum());
        }
    } else {
        let mut sums = vec![0; within.len()];
        for_each_posting(lists, &within, |it| {
            sums[(it.document - within.start) as usize] += it.frequency;
        });
        within.zip(sums).filter(|(_, sum)| *sum > 0).for_each(|(document, sum)| add(document, sum));
    }
}

fn for_each_posting(lists: &[&[u8]], within: &Range<u32>, mut visit: impl FnMut(Posting)) {
    for list in lists {
        let mut cursor = List::new(list).cursor();
        cursor.seek(within.start);
        while cursor.document < within.end {
            visit(cursor.posting());
            cursor.advance();
        }
    }
}

/// Calls `add` with each document that has a token of each slot in turn, and how many times it has.
fn phrase(
    slots: &[Vec<&[u8]>],
    within: Range<u32>,
    check_time: &dyn Fn() -> Result<()>,
    add: &mut impl FnMut(u32, u32),
) -> Result<()> {
    let mut slots: Vec<Vec<Cursor>> = (slots.iter())
        .map(|lists| lists.iter().map(|list| List::new(list).cursor()).collect())
        .collect();
    let (mut document, mut starts, mut positions) = (within.start, Vec::new(), Vec::new());
    let mut unchecked = 0;
    while document < within.end {
        let candidate = document;
        for slot in &mut slots {
            document = slot.iter_mut().map(|cursor| cursor.seek(document)).min().unwrap_or(END);
        }
        if document != candidate {
            continue;
        }
        read_positions(&slots[0], document, &mut starts);
        for (offset, slot) in (1..).zip(&slots[1..]) {
            read_positions(slot, document, &mut positions);
            starts.retain(|start| positions.binary_search(&start.wrapping_add(offset)).is_ok());
            unchecked += positions.len();
            if unchecked >= POSITIONS_PER_CHECK {
                unchecked = 0;
                check_time()?;
            }
            if starts.is_empty() {
                break;
            }
        }
        if !starts.is_empty() {
            add(document, starts.len() as u32);
        }
        document += 1;
    }
    Ok(())
}

fn read_positions(slot: &[Cursor], document: u32, out: &mut Vec<u32>) {
    out.clear();
    for cursor in slot.iter().filter(|cursor| cursor.document == document) {
        out.extend(cursor.positions());
    }
    if slot.len() > 1 {
        out.sort_unstable();
    }
}
