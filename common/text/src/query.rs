//! Queries, as people type them into a search box.
//!
//! Any text is a query. Its words are alternatives, words in double quotes are a phrase that must
//! be present, and a `*` after a word makes it a prefix. All other punctuation only divides words,
//! and so does a quote that is never closed, or that would open straight after a word.

use std::iter::successors;

use foreshore_model::limits;

use crate::analysis::{Analyzer, Document, Piece, SEPARATOR, Token, is_unspaced, split};

/// Phones put in the curved ones by themselves.
const QUOTES: [char; 4] = ['"', '“', '”', '„'];

/// What to search for. One without words matches nothing.
#[derive(Default)]
pub struct Query {
    pub(crate) clauses: Vec<Clause>,
}

/// A word, a prefix or a phrase. Each adds its own BM25 score.
pub(crate) struct Clause {
    /// They match consecutive tokens. There is at least one.
    pub patterns: Vec<Pattern>,
    pub is_required: bool,
    /// How many times the query has it.
    pub repeats: u32,
}

/// Matches a token that has this stem or this word. A prefix also matches one whose stem or word
/// starts with this word.
#[derive(PartialEq)]
pub(crate) struct Pattern {
    pub word: String,
    /// Empty for a pair of characters.
    pub stem: String,
    pub is_prefix: bool,
}

impl Query {
    /// Ignores all after the first [`limits::QUERY_WORDS`] words.
    pub fn parse(analyzer: &Analyzer, text: &str) -> Self {
        let (mut query, mut room) = (Self::default(), limits::QUERY_WORDS);
        let thirds = successors(Some(around_phrase(text)), |&(_, _, rest)| {
            (!rest.is_empty()).then(|| around_phrase(rest))
        });
        let parts = thirds.flat_map(|(words, phrase, _)| [(words, false), (phrase, true)]);
        for (part, is_phrase) in parts {
            let patterns = patterns_in(analyzer, part, is_phrase, room);
            room -= patterns.len();
            if !is_phrase {
                patterns.into_iter().for_each(|pattern| query.add(vec![pattern], false));
            } else if !patterns.is_empty() {
                query.add(patterns, true);
            }
            if room == 0 {
                break;
            }
        }
        query
    }

    fn add(&mut self, patterns: Vec<Pattern>, is_required: bool) {
        match self.clauses.iter_mut().find(|clause| clause.patterns == patterns) {
            Some(same) => {
                same.repeats += 1;
                same.is_required |= is_required;
            }
            None => self.clauses.push(Clause { patterns, is_required, repeats: 1 }),
        }
    }
}

/// The text before the first phrase, the phrase, and the rest. Without one, it is all before.
///
/// A quote straight after a word opens none: it means inches, or is inside a Hebrew abbreviation.
fn around_phrase(text: &str) -> (&str, &str, &str) {
    let is_spaced = |c: char| c.is_alphanumeric() && !is_unspaced(c);
    let opening = text.match_indices(QUOTES).find(|(at, _)| !text[..*at].ends_with(is_spaced));
    let found = opening.and_then(|(at, quote)| {
        let (phrase, rest) = text[at + quote.len()..].split_once(QUOTES)?;
        Some((&text[..at], phrase, rest))
    });
    found.unwrap_or((text, "", ""))
}

/// At most `room` patterns, where `room` is not zero.
fn patterns_in(analyzer: &Analyzer, text: &str, is_phrase: bool, room: usize) -> Vec<Pattern> {
    let (mut patterns, mut follows_pair) = (Vec::new(), false);
    let whole = |word, stem| Pattern { word, stem, is_prefix: false };
    split(analyzer, text, &mut |piece| {
        patterns.extend(match piece {
            Piece::Word(word, is_starred) => analyzer.forms(word).map(|(word, stem)| Pattern {
                word: word.into_owned(),
                stem: stem.into_owned(),
                is_prefix: is_starred && !is_phrase,
            }),
            Piece::Character(first, Some(next)) => {
                Some(whole(String::from_iter([first, next]), String::new()))
            }
            // The pair before has it already. Only a phrase needs a pattern for every position.
            Piece::Character(_, None) if follows_pair && !is_phrase => None,
            Piece::Character(only, None) => Some(whole(only.to_string(), only.to_string())),
        });
        follows_pair = matches!(piece, Piece::Character(_, Some(_)));
        patterns.len() < room
    });
    patterns
}

impl Clause {
    /// How many times a document has it.
    pub fn frequency_in(&self, document: &Document) -> u32 {
        let is_match = |tokens: &&[Token]| {
            (tokens[0].position..).zip(*tokens).zip(&self.patterns).all(
                |((position, token), pattern)| {
                    let (stem, with_word) = document.terms_of(*token);
                    token.position == position
                        && (pattern.selects_stem(stem)
                            || with_word.is_some_and(|term| pattern.selects_word(term)))
                },
            )
        };
        document.tokens.windows(self.patterns.len()).filter(is_match).count() as u32
    }
}

impl Pattern {
    /// Whether it reads this term's postings. It reads no token under both of its terms.
    pub fn selects(&self, term: &[u8]) -> bool {
        match term.iter().position(|byte| *byte == SEPARATOR) {
            None => self.selects_stem(term),
            Some(end) => self.selects_word(term) && !self.selects_stem(&term[end + 1..]),
        }
    }

    fn selects_stem(&self, stem: &[u8]) -> bool {
        stem == self.stem.as_bytes() || self.is_prefix && stem.starts_with(self.word.as_bytes())
    }

    /// Whether a term starts with the word and, unless that is a prefix, then the separator. Such
    /// terms are together in a sorted list.
    pub fn selects_word(&self, term: &[u8]) -> bool {
        let rest = term.strip_prefix(self.word.as_bytes());
        rest.is_some_and(|rest| self.is_prefix || rest.first() == Some(&SEPARATOR))
    }
}
