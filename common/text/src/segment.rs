//! A segment: the posting lists of some documents, which are numbered from 0.
//!
//! ```text
//! lists    each term's posting list, in the order of the terms
//! terms    each term's bytes, ascending
//! entries  for each term, where its bytes end and where its list ends (u64 each)
//! lengths  for each document, how many tokens it has (u32)
//! totals   for every 64th document, how many tokens come before it (u64)
//! footer   the bytes of lists and of terms, the numbers of terms and of documents (u64 each)
//! ```
//!
//! Numbers are little-endian and unaligned. The lists come first so that a merge can write each as
//! it is made. A segment has no checksum: whoever stores it adds one.

use std::collections::HashMap;

use foreshore_model::steps::pause;
use foreshore_model::{Error, Result};

use crate::analysis::Document;
use crate::postings::{Cursor, END, List, ListWriter, Posting};
use crate::query::Pattern;

const DOCUMENTS_PER_TOTAL: usize = 64;

/// Takes a segment's bytes, a piece at a time.
pub type Sink<'a> = &'a mut dyn FnMut(&[u8]) -> Result<()>;

#[derive(Clone, Copy)]
pub struct Segment<'a> {
    lists: &'a [u8],
    terms: &'a [u8],
    entries: &'a [[[u8; 8]; 2]],
    lengths: &'a [[u8; 4]],
    totals: &'a [[u8; 8]],
}

fn damaged(what: &str) -> Error {
    Error::internal(format!("a text segment is damaged: {what}"))
}

fn to_usize(bytes: [u8; 8]) -> usize {
    u64::from_le_bytes(bytes).try_into().unwrap_or(usize::MAX)
}

impl<'a> Segment<'a> {
    /// Finds the sections, in constant time. Bytes that have been stored must pass
    /// [`Segment::verify`] before they are searched or merged.
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        Self::split(bytes).ok_or_else(|| damaged("its sections do not add up to its size"))
    }

    fn split(bytes: &'a [u8]) -> Option<Self> {
        let (rest, footer) = bytes.split_last_chunk::<32>()?;
        let [list_bytes, term_bytes, term_count, count] =
            [0, 1, 2, 3].map(|at| to_usize(footer.as_chunks::<8>().0[at]));
        let (lists, rest) = rest.split_at_checked(list_bytes)?;
        let (terms, rest) = rest.split_at_checked(term_bytes)?;
        let (entries, rest) = rest.split_at_checked(term_count.checked_mul(16)?)?;
        let (lengths, totals) = rest.split_at_checked(count.checked_mul(4)?)?;
        let fits = count < END as usize && totals.len() == 8 * (count / DOCUMENTS_PER_TOTAL + 1);
        fits.then_some(Self {
            lists,
            terms,
            entries: entries.as_chunks::<8>().0.as_chunks::<2>().0,
            lengths: lengths.as_chunks().0,
            totals: totals.as_chunks().0,
        })
    }

    /// Reads the whole segment, and checks the structure that searches and merges rely on.
    pub fn verify(&self) -> Result<()> {
        let mut previous: &[u8] = &[];
        for number in 0..self.entries.len() {
            previous = (self.term(number).filter(|term| *term > previous))
                .ok_or_else(|| damaged("its terms are out of order"))?;
            if !List::new(self.list(number)).is_valid(self.count()) {
                return Err(damaged("a posting list is malformed"));
            }
        }
        let stored = self.totals.iter().map(|total| u64::from_le_bytes(*total));
        if !stored.eq(totals_of(self.lengths)) {
            return Err(damaged("its totals disagree with its lengths"));
        }
        Ok(())
    }

    /// How many documents it has.
    pub fn count(&self) -> u32 {
        self.lengths.len() as u32
    }

    pub(crate) fn length(&self, document: u32) -> u32 {
        u32::from_le_bytes(self.lengths[document as usize])
    }

    /// The sum of the lengths of the documents before this one.
    pub(crate) fn tokens_before(&self, document: u32) -> u64 {
        let group = document as usize / DOCUMENTS_PER_TOTAL;
        let rest = &self.lengths[group * DOCUMENTS_PER_TOTAL..document as usize];
        u64::from_le_bytes(self.totals[group]) + sum_of(rest)
    }

    /// A term's part of `section`, whose ends are in that `column` of the entries.
    fn slice(&self, section: &'a [u8], column: usize, number: usize) -> Option<&'a [u8]> {
        let end = to_usize(self.entries.get(number)?[column]);
        let start = number.checked_sub(1).map_or(0, |it| to_usize(self.entries[it][column]));
        section.get(start..end)
    }

    fn term(&self, number: usize) -> Option<&'a [u8]> {
        self.slice(self.terms, 0, number)
    }

    fn list(&self, number: usize) -> &'a [u8] {
        self.slice(self.lists, 1, number).unwrap_or_default()
    }

    /// How many terms are less than this one.
    fn rank(&self, term: &[u8]) -> usize {
        let (mut low, mut high) = (0, self.entries.len());
        while low < high {
            let middle = low.midpoint(high);
            if self.term(middle) < Some(term) { low = middle + 1 } else { high = middle }
        }
        low
    }

    /// The lists that together have each token that a pattern matches, once.
    pub(crate) fn lists_of(&self, pattern: &Pattern) -> Vec<&'a [u8]> {
        let (word, stem) = (pattern.word.as_bytes(), pattern.stem.as_bytes());
        let (mut lists, first) = (Vec::new(), self.rank(word));
        for number in first.. {
            match self.term(number).filter(|term| *term == word || pattern.selects_word(term)) {
                Some(term) => lists.extend(pattern.selects(term).then(|| self.list(number))),
                None => break,
            }
        }
        if stem != word && !pattern.selects_word(stem) {
            let number = self.rank(stem);
            lists.extend((self.term(number) == Some(stem)).then(|| self.list(number)));
        }
        lists
    }
}

fn sum_of(lengths: &[[u8; 4]]) -> u64 {
    lengths.iter().map(|length| u64::from(u32::from_le_bytes(*length))).sum()
}

fn totals_of(lengths: &[[u8; 4]]) -> impl Iterator<Item = u64> {
    let groups = lengths.as_chunks::<DOCUMENTS_PER_TOTAL>().0.iter();
    std::iter::once(0).chain(groups.scan(0u64, |total, group| {
        *total += sum_of(group);
        Some(*total)
    }))
}

struct SegmentWriter<'a> {
    out: Sink<'a>,
    /// The postings of the next term.
    list: ListWriter,
    list_bytes: u64,
    terms: Vec<u8>,
    entries: Vec<[[u8; 8]; 2]>,
}

impl<'a> SegmentWriter<'a> {
    fn new(out: Sink<'a>) -> Self {
        let (list, terms, entries) = Default::default();
        Self { out, list, list_bytes: 0, terms, entries }
    }

    /// Writes the postings that have been pushed, unless there are none. Terms must ascend.
    fn close_term(&mut self, term: &[u8]) -> Result<()> {
        let list = self.list.finish();
        if list.is_empty() {
            return Ok(());
        }
        self.terms.extend_from_slice(term);
        self.list_bytes += list.len() as u64;
        self.entries.push([self.terms.len() as u64, self.list_bytes].map(u64::to_le_bytes));
        (self.out)(&list)
    }

    fn finish(self, lengths: &[[u8; 4]]) -> Result<()> {
        let Self { out, list_bytes, terms, entries, .. } = self;
        let footer = [list_bytes, terms.len() as u64, entries.len() as u64, lengths.len() as u64];
        out(&terms)?;
        out(entries.as_flattened().as_flattened())?;
        out(lengths.as_flattened())?;
        out(&Vec::from_iter(totals_of(lengths).chain(footer).flat_map(u64::to_le_bytes)))
    }
}

/// Writes a segment of these documents, numbered in this order.
pub fn build(documents: &[&Document], out: Sink<'_>) -> Result<()> {
    // For each term, the document and the position of each occurrence.
    let mut occurrences = HashMap::<&[u8], Vec<(u32, u32)>>::new();
    for (number, document) in (0..).zip(documents) {
        for token in &document.tokens {
            let (stem, with_word) = document.terms_of(*token);
            for term in with_word.into_iter().chain([stem]) {
                occurrences.entry(term).or_default().push((number, token.position));
            }
        }
    }
    let (mut terms, mut writer) = (Vec::from_iter(occurrences), SegmentWriter::new(out));
    terms.sort_unstable_by_key(|(term, _)| *term);
    for (term, occurrences) in terms {
        for run in occurrences.chunk_by(|a, b| a.0 == b.0) {
            let (document, frequency) = (run[0].0, run.len() as u32);
            let length = documents[document as usize].length();
            writer.list.push(Posting { document, frequency, length }, run.iter().map(|it| it.1));
        }
        writer.close_term(term)?;
    }
    writer.finish(&Vec::from_iter(documents.iter().map(|it| it.length().to_le_bytes())))
}

/// One source's postings of the term that is being merged.
struct Input<'a> {
    cursor: Cursor<'a>,
    /// The new number of each of the source's documents, or [`END`] for one that is left out.
    numbers: &'a [u32],
}

impl Input<'_> {
    /// Moves on to a document that is kept, and returns its new number.
    fn next_number(&mut self) -> u32 {
        loop {
            match self.numbers.get(self.cursor.document as usize) {
                Some(&END) => self.cursor.advance(),
                number => return number.copied().unwrap_or(END),
            }
        }
    }
}

/// Writes a segment of some of the sources' documents. `origins` has, for each in its new order, the
/// index of its source and its number there. The documents of each source must stay in order.
/// Each term is a [step](foreshore_model::steps).
pub async fn merge(sources: &[Segment<'_>], origins: &[(usize, u32)], out: Sink<'_>) -> Result<()> {
    let mut numbers = Vec::from_iter(sources.iter().map(|it| vec![END; it.lengths.len()]));
    for (number, &(source, document)) in (0..).zip(origins) {
        numbers[source][document as usize] = number;
    }
    let (mut writer, mut inputs) = (SegmentWriter::new(out), Vec::new());
    // For each source, the number of its next term.
    let mut next = vec![0; sources.len()];
    while let Some(term) = sources.iter().zip(&next).filter_map(|(it, next)| it.term(*next)).min() {
        inputs.clear();
        for ((source, next), numbers) in sources.iter().zip(&mut next).zip(&numbers) {
            if source.term(*next) == Some(term) {
                inputs.push(Input { cursor: List::new(source.list(*next)).cursor(), numbers });
                *next += 1;
            }
        }
        loop {
            let numbered = inputs.iter_mut().map(|input| (input.next_number(), input));
            let first = numbered.min_by_key(|(number, _)| *number).filter(|it| it.0 != END);
            let Some((document, Input { cursor, .. })) = first else { break };
            writer.list.push(Posting { document, ..cursor.posting() }, cursor.positions());
            cursor.advance();
        }
        writer.close_term(term)?;
        pause().await;
    }
    let length = |&(source, document): &(usize, u32)| sources[source].lengths[document as usize];
    writer.finish(&Vec::from_iter(origins.iter().map(length)))
}
