//! Finding a segment's best documents without scoring them all: block-max MaxScore.
//!
//! Once `k` documents have been found, another needs at least the score of the worst of them. The
//! documents are taken a window at a time. In each window, the blocks' impacts give every clause a
//! bound, and the clauses are divided in two:
//!
//! - Those with the lowest bounds, as long as together they fall short of the score needed. No
//!   document can succeed with these alone, so their lists are only *probed*.
//! - The rest, which are *essential*. Their postings in the window are all scored, and those
//!   documents are the candidates.
//!
//! Common words have low bounds, so they are soon only probed, and a window with no essential clause
//! costs nothing more. If the query has required clauses, the rarest of them is the essential one.

use std::mem::take;
use std::ops::Range;

use foreshore_model::Result;

use crate::bm25::{Score, Weight};
use crate::postings::{Cursor, END, List};

/// A smaller window has tighter bounds, and computes them more often.
const WINDOW: usize = 1_024;

/// One clause, in one segment.
pub(crate) struct Scorer<'a> {
    cursor: Cursor<'a>,
    weight: Weight,
    is_required: bool,
    count: u32,
    /// For the current window.
    bound: Score,
}

impl<'a> Scorer<'a> {
    pub fn new(list: List<'a>, weight: Weight, is_required: bool) -> Self {
        Self { cursor: list.cursor(), weight, is_required, count: list.count(), bound: 0 }
    }

    #[inline]
    fn score(&self) -> Score {
        let posting = self.cursor.posting();
        self.weight.score(posting.frequency, posting.length)
    }
}

/// Calls `offer`, in order, with each document in `ranges` that has the score `needed`. It returns
/// the score that later documents need. The ranges ascend.
pub(crate) fn rank(
    scorers: &mut [Scorer],
    ranges: &[Range<u32>],
    mut needed: Score,
    offer: &mut dyn FnMut(u32, Score) -> Result<Score>,
) -> Result<()> {
    // Both are all zeros between windows.
    let (mut sums, mut candidates) = ([0; WINDOW], [0u64; WINDOW / 64]);
    for range in ranges {
        let mut start = first_candidate(scorers, range.start);
        while start < range.end {
            let end = range.end.min(start.saturating_add(WINDOW as u32));
            let (probed, essential) = divide(scorers, start..end, needed);
            for scorer in essential {
                while scorer.cursor.document < end {
                    let at = (scorer.cursor.document - start) as usize;
                    sums[at] += scorer.score();
                    candidates[at / 64] |= 1 << (at % 64);
                    scorer.cursor.advance();
                }
            }
            let reach = probed.iter().map(|scorer| scorer.bound).sum();
            for (word, bits) in candidates.iter_mut().enumerate() {
                while *bits != 0 {
                    let at = word * 64 + bits.trailing_zeros() as usize;
                    *bits &= *bits - 1;
                    let document = start + at as u32;
                    if let Some(score) = probe(probed, document, take(&mut sums[at]), reach, needed)
                    {
                        needed = offer(document, score)?;
                    }
                }
            }
            start = first_candidate(scorers, end);
        }
    }
    Ok(())
}

/// No document from `start` up to the one returned can match.
fn first_candidate(scorers: &mut [Scorer], start: u32) -> u32 {
    let required = scorers.iter_mut().filter(|scorer| scorer.is_required);
    let latest = required.map(|scorer| scorer.cursor.seek(start)).max();
    latest.or_else(|| scorers.iter_mut().map(|it| it.cursor.seek(start)).min()).unwrap_or(END)
}

/// Moves the cursors to a window. Returns the clauses to probe, last first, and the essential ones.
fn divide<'s, 'a>(
    scorers: &'s mut [Scorer<'a>],
    window: Range<u32>,
    needed: Score,
) -> (&'s mut [Scorer<'a>], &'s mut [Scorer<'a>]) {
    for scorer in scorers.iter_mut() {
        scorer.cursor.seek(window.start);
        scorer.bound = scorer.cursor.bound(window.end, scorer.weight);
    }
    scorers.sort_unstable_by_key(|it| {
        (it.is_required, if it.is_required { -Score::from(it.count) } else { it.bound })
    });
    let (mut probed, mut sum) = (0, 0);
    while let Some(next) = scorers.get(probed).filter(|next| sum + next.bound < needed) {
        (probed, sum) = (probed + 1, sum + next.bound);
    }
    if scorers.last().is_some_and(|rarest| rarest.is_required) {
        probed = probed.max(scorers.len() - 1);
    }
    scorers.split_at_mut(probed)
}

/// Completes a candidate's `score`, unless it is sure to fall short or lacks a required clause.
/// `reach` is the sum of the scorers' bounds.
#[inline]
fn probe(
    scorers: &mut [Scorer],
    document: u32,
    mut score: Score,
    mut reach: Score,
    needed: Score,
) -> Option<Score> {
    for scorer in scorers.iter_mut().rev() {
        if score + reach < needed {
            return None;
        }
        reach -= scorer.bound;
        if scorer.cursor.seek(document) == document {
            score += scorer.score();
        } else if scorer.is_required {
            return None;
        }
    }
    (score >= needed).then_some(score)
}
