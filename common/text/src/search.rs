//! One search, over segments and loose documents.
//!
//! It takes two passes. The first counts the documents, their tokens, and the documents that have
//! each clause. The second scores. Both see only the documents in each part's ranges that are not
//! deleted, so nothing else in a segment can affect a score.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use foreshore_model::Result;

use crate::analysis::Document;
use crate::bm25::{Score, Statistics, Weight, to_float};
use crate::clause::postings;
use crate::max_score::{Scorer, rank};
use crate::postings::List;
use crate::query::{Clause, Query};
use crate::segment::Segment;

/// What the first pass keeps for the second: bytes of computed lists, and loose documents that
/// match. Beyond these, the second pass does the work again.
const KEPT_BYTES: usize = 16 << 20;
const KEPT_DOCUMENTS: usize = 2_048;

/// The documents of one segment that are searched. Their keys must ascend with their numbers.
pub struct Part<'a> {
    pub segment: Segment<'a>,
    /// Ascending and disjoint.
    pub ranges: Vec<Range<u32>>,
    /// A bit for each document, set if it is deleted. It may be empty.
    pub deleted: &'a [u64],
}

/// Takes a document's key, and the document.
pub type Visitor<'a> = &'a mut dyn FnMut(&[u8], &Document) -> Result<()>;

/// What a search needs to know beyond its segments.
pub trait Corpus {
    /// Visits each document that is searched and is in no segment. It may be called twice.
    fn for_each_loose(&self, visit: Visitor<'_>) -> Result<()>;

    /// The key of a document in one of the parts. None if it must not be returned.
    fn key(&self, part: usize, document: u32) -> Option<&[u8]>;

    /// Whether this document may be returned. It is asked only of those that would rank.
    fn accepts(&self, key: &[u8]) -> Result<bool>;

    /// Fails if the search should give up.
    fn check_time(&self) -> Result<()>;
}

#[derive(Clone, Debug, PartialEq)]
pub struct Match {
    pub key: Vec<u8>,
    pub score: f32,
}

/// The `k` accepted documents with the highest scores, best first. Equal scores are in key order.
pub fn search(corpus: &dyn Corpus, parts: &[Part], query: &Query, k: usize) -> Result<Vec<Match>> {
    if query.clauses.is_empty() {
        return Ok(Vec::new());
    }
    let matching = vec![0; query.clauses.len()];
    let mut statistics = Statistics { documents: 0, tokens: 0, matching };
    let lists = count_parts(corpus, parts, query, &mut statistics)?;
    let loose = count_loose(corpus, query, &mut statistics)?;
    let weights: Vec<Weight> = (query.clauses.iter().zip(&statistics.matching))
        .map(|(clause, matching)| statistics.weight(*matching, clause.repeats))
        .collect();

    let mut best = Best { corpus, k, heap: BinaryHeap::new() };
    match loose {
        Some(loose) => loose.iter().try_for_each(|it| best.offer(&it.key, it.score(&weights)))?,
        None => corpus.for_each_loose(&mut |key, document| {
            let found = Loose::new(query, key, document, &frequencies(query, document));
            found.map_or(Ok(()), |found| best.offer(key, found.score(&weights)))
        })?,
    }
    for (number, (part, lists)) in parts.iter().zip(lists).enumerate() {
        corpus.check_time()?;
        let lists = (lists.into_iter().zip(&query.clauses))
            .map(|(list, clause)| list.map_or_else(|| part.postings(clause, corpus), Ok))
            .collect::<Result<Vec<_>>>()?;
        let mut scorers: Vec<_> = (lists.iter().zip(&weights).zip(&query.clauses))
            .map(|((list, weight), it)| Scorer::new(List::new(list), *weight, it.is_required))
            .collect();
        let mut needed = best.needed_after(&[]);
        rank(&mut scorers, &part.ranges, needed, &mut |document, score| {
            if !part.is_deleted(document)
                && let Some(key) = corpus.key(number, document)
            {
                best.offer(key, score)?;
                needed = best.needed_after(key);
            }
            Ok(needed)
        })?;
    }
    let ranked = best.heap.into_sorted_vec().into_iter();
    Ok(ranked.map(|(Reverse(score), key)| Match { key, score: to_float(score) }).collect())
}

/// For each clause, its postings in one part, unless there was no room to keep them.
type KeptLists<'a> = Vec<Option<Cow<'a, [u8]>>>;

fn count_parts<'a>(
    corpus: &dyn Corpus,
    parts: &[Part<'a>],
    query: &Query,
    statistics: &mut Statistics,
) -> Result<Vec<KeptLists<'a>>> {
    let (mut all, mut computed_bytes) = (Vec::new(), 0);
    for part in parts {
        part.count_documents(statistics);
        let mut lists = Vec::new();
        for (clause, matching) in query.clauses.iter().zip(&mut statistics.matching) {
            let list = part.postings(clause, corpus)?;
            *matching += u64::from(part.count_postings(List::new(&list)));
            let is_stored = matches!(list, Cow::Borrowed(_));
            computed_bytes += if is_stored { 0 } else { list.len() };
            lists.push((is_stored || computed_bytes <= KEPT_BYTES).then_some(list));
        }
        all.push(lists);
    }
    Ok(all)
}

/// Returns the documents that match, unless they are too many to keep.
fn count_loose(
    corpus: &dyn Corpus,
    query: &Query,
    statistics: &mut Statistics,
) -> Result<Option<Vec<Loose>>> {
    let mut kept = Vec::new();
    corpus.for_each_loose(&mut |key, document| {
        statistics.documents += 1;
        statistics.tokens += u64::from(document.length());
        let frequencies = frequencies(query, document);
        for (matching, frequency) in statistics.matching.iter_mut().zip(&frequencies) {
            *matching += u64::from(*frequency > 0);
        }
        if kept.len() <= KEPT_DOCUMENTS {
            kept.extend(Loose::new(query, key, document, &frequencies));
        }
        Ok(())
    })?;
    Ok((kept.len() <= KEPT_DOCUMENTS).then_some(kept))
}

fn frequencies(query: &Query, document: &Document) -> Vec<u32> {
    query.clauses.iter().map(|clause| clause.frequency_in(document)).collect()
}

/// A loose document that matches the query.
struct Loose {
    key: Vec<u8>,
    length: u32,
    /// For each clause.
    frequencies: Vec<u32>,
}

impl Loose {
    fn new(query: &Query, key: &[u8], document: &Document, frequencies: &[u32]) -> Option<Self> {
        let is_match = frequencies.iter().any(|frequency| *frequency > 0)
            && query
                .clauses
                .iter()
                .zip(frequencies)
                .all(|(it, count)| !it.is_required || *count > 0);
        let length = document.length();
        is_match.then(|| Self { key: key.to_vec(), length, frequencies: frequencies.to_vec() })
    }

    fn score(&self, weights: &[Weight]) -> Score {
        let present = self.frequencies.iter().zip(weights).filter(|(count, _)| **count > 0);
        present.map(|(frequency, weight)| weight.score(*frequency, self.length)).sum()
    }
}

impl<'a> Part<'a> {
    fn postings(&self, clause: &Clause, corpus: &dyn Corpus) -> Result<Cow<'a, [u8]>> {
        postings(&self.segment, clause, self.span(), &|| corpus.check_time())
    }

    /// From the first range's start to the last one's end.
    fn span(&self) -> Range<u32> {
        self.ranges.first().map_or(0, |it| it.start)..self.ranges.last().map_or(0, |it| it.end)
    }

    fn is_deleted(&self, document: u32) -> bool {
        let word = self.deleted.get(document as usize / 64);
        word.is_some_and(|word| (word >> (document % 64)) & 1 == 1)
    }

    fn first_deleted(&self, within: Range<u32>) -> Option<u32> {
        let (first, skipped) = (within.start as usize / 64, within.start % 64);
        let end = self.deleted.len().min((within.end as usize).div_ceil(64));
        let (&partial, rest) = self.deleted.get(first..end)?.split_first()?;
        let found = match partial >> skipped {
            0 => {
                let at = rest.iter().position(|word| *word != 0)?;
                (first + 1 + at) as u32 * 64 + rest[at].trailing_zeros()
            }
            bits => within.start + bits.trailing_zeros(),
        };
        (found < within.end).then_some(found)
    }

    fn count_documents(&self, statistics: &mut Statistics) {
        for &Range { mut start, end } in &self.ranges {
            statistics.documents += u64::from(end - start);
            statistics.tokens +=
                self.segment.tokens_before(end) - self.segment.tokens_before(start);
            while let Some(deleted) = self.first_deleted(start..end) {
                statistics.documents -= 1;
                statistics.tokens -= u64::from(self.segment.length(deleted));
                start = deleted + 1;
            }
        }
    }

    /// It reads only the postings at the ranges' ends and near deleted documents.
    fn count_postings(&self, list: List) -> u32 {
        let (mut cursor, mut count) = (list.cursor(), 0);
        for range in &self.ranges {
            cursor.seek(range.start);
            let mut left_out = cursor.passed();
            while let Some(deleted) = self.first_deleted(cursor.document..range.end) {
                if cursor.seek(deleted) == deleted {
                    left_out += 1;
                    cursor.advance();
                }
            }
            cursor.seek(range.end);
            count += cursor.passed() - left_out;
        }
        count
    }
}

/// The best documents so far, with the worst of them on top.
struct Best<'a> {
    corpus: &'a dyn Corpus,
    k: usize,
    heap: BinaryHeap<(Reverse<Score>, Vec<u8>)>,
}

impl Best<'_> {
    /// The score that a document needs, if its key is this one or a greater.
    fn needed_after(&self, key: &[u8]) -> Score {
        match self.heap.peek().filter(|_| self.heap.len() >= self.k) {
            Some((Reverse(score), worst)) => score + Score::from(key >= worst.as_slice()),
            None => 1,
        }
    }

    fn offer(&mut self, key: &[u8], score: Score) -> Result<()> {
        if score >= self.needed_after(key) && self.corpus.accepts(key)? {
            self.heap.push((Reverse(score), key.to_vec()));
            if self.heap.len() > self.k {
                self.heap.pop();
            }
        }
        Ok(())
    }
}
