//! Turning text into tokens.
//!
//! A *word* is a run of letters, digits and their marks, after Unicode's compatibility
//! normalisation (NFKC). It is *folded*, which removes case and accents, and then has a *stem*,
//! which is what "running" and "runs" have in common.
//!
//! A token is indexed under its stem. Where the stem is not enough to find it, it is also indexed
//! under its folded word: "runni" begins "running", and does not begin "run". That second term is
//! `word\0stem`, so that a query can tell which tokens it has already counted by their stems.
//!
//! In scripts that put no spaces between words, each character is a token. Its stem is the
//! character, and its word is the character with the next one. So a text is found by its overlapping
//! pairs of characters (bigrams), with no dictionary.

use std::borrow::Cow;

use foreshore_model::{Error, Result, TextReader, limits};
use frostem::{Algorithm, Stemmer};
use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::{decompose_canonical, is_combining_mark};

/// Changes whenever a text could give other terms, or a segment other bytes. Raise the number for
/// any such change here, and for a new version of the stemmers.
pub const VERSION: (u32, [(u8, u8, u8); 2]) =
    (2, [char::UNICODE_VERSION, unicode_normalization::UNICODE_VERSION]);

/// Divides a term's word from its stem.
pub(crate) const SEPARATOR: u8 = 0;
/// The rest of a longer word is ignored.
const WORD_BYTES: usize = 128;
/// Names of languages whose words need no stemming.
const UNSTEMMED: [&str; 9] =
    ["none", "chinese", "zh", "japanese", "ja", "korean", "ko", "thai", "th"];

/// The rules by which one index reads texts and queries.
#[derive(Clone, Copy)]
pub struct Analyzer {
    stemmer: Option<Stemmer>,
}

/// What a text is split into.
#[derive(Clone, Copy)]
pub(crate) enum Piece<'a> {
    /// In lower case, and whether a `*` follows it.
    Word(&'a str, bool),
    /// Of a script without spaces, and the next one if that is too.
    Character(char, Option<char>),
}

impl Analyzer {
    /// `language` is an English name, or an ISO 639 code. Without one, words are not stemmed.
    pub fn new(language: Option<&str>) -> Result<Self> {
        let is_stemmed = |name: &&str| !UNSTEMMED.iter().any(|it| it.eq_ignore_ascii_case(name));
        let Some(name) = language.filter(is_stemmed) else { return Ok(Self { stemmer: None }) };
        let stemmer = Stemmer::try_from_name(name).map_err(|_| {
            let known = Vec::from_iter(Algorithm::all().iter().map(|it| it.name())).join(", ");
            Error::invalid(format!("there is no stemmer for \"{name:.64}\"; use {known} or none"))
        })?;
        Ok(Self { stemmer: Some(stemmer) })
    }

    /// The stemmers of most languages read accents, so a word that is typed without them may get
    /// another stem. In English the accents are dropped first.
    fn stems_with_accents(&self) -> bool {
        self.stemmer.is_some_and(|stemmer| stemmer.algorithm() != Algorithm::English)
    }

    /// In Turkish, `I` is the capital of `ı`, and the stemmer reads that as another vowel than `i`.
    fn lower(&self, c: char) -> Option<char> {
        if c == 'I' && self.stemmer.is_some_and(|it| it.algorithm() == Algorithm::Turkish) {
            return Some('ı');
        }
        // Only the dotted capital I has a second character in lower case, which is the dot.
        c.to_lowercase().next()
    }

    /// A word's folded form and its stem. None if folding leaves nothing.
    pub(crate) fn forms<'a>(&self, word: &'a str) -> Option<(Cow<'a, str>, Cow<'a, str>)> {
        let folded = Some(fold(word)).filter(|folded| !folded.is_empty())?;
        let stem = self.stemmer.map(|stemmer| {
            let stem = stemmer.stem(if self.stems_with_accents() { word } else { &folded });
            fold(&stem).into_owned()
        });
        let stem = stem.filter(|stem| !stem.is_empty()).map_or_else(|| folded.clone(), Cow::Owned);
        Some((folded, stem))
    }

    /// The words in some fields of a JSON value. None if they have none.
    pub fn document(&self, fields: &TextReader, json: &[u8]) -> Option<Document> {
        let mut document = Document::default();
        fields.visit(json, &mut |text| self.add(&mut document, text));
        (document.length() > 0).then_some(document)
    }

    /// Adds a text to a document. No phrase runs on from one text into the next.
    pub fn add(&self, document: &mut Document, text: &str) {
        let mut position = document.tokens.last().map_or(0, |last| last.position + 2);
        split(self, text, &mut |piece| {
            if document.tokens.len() == limits::INDEXED_WORDS {
                return false;
            }
            match piece {
                Piece::Word(word, _) => {
                    let Some((word, stem)) = self.forms(word) else { return true };
                    let needs_word = word != stem || self.stems_with_accents();
                    document.push(position, if needs_word { &word } else { "" }, &stem);
                }
                Piece::Character(first, next) => {
                    let pair = next.map(|next| String::from_iter([first, next]));
                    let pair = pair.as_deref().unwrap_or_default();
                    document.push(position, pair, first.encode_utf8(&mut [0; 4]));
                }
            }
            position += 1;
            true
        });
    }
}

/// Calls `visit` with each piece of a text, until it returns false.
pub(crate) fn split(analyzer: &Analyzer, text: &str, visit: &mut dyn FnMut(Piece<'_>) -> bool) {
    // Symbols go first, or normalisation would add "tm" to the word before a trade mark sign.
    let blank = |c: char| if c.is_ascii() || is_in_word(c) { c } else { ' ' };
    // Normalisation would also turn "1½" into eleven halves.
    let set_apart = |c: char| is_fraction(c).then_some(' ').into_iter().chain([blank(c)]);
    let visible = text.chars().filter(|c| !is_invisible(*c));
    let mut normal = visible.flat_map(set_apart).stream_safe().nfkc();
    let mut ascii = text.chars();
    let chars: &mut dyn Iterator<Item = char> =
        if text.is_ascii() { &mut ascii } else { &mut normal };
    let (mut chars, mut word) = (chars.peekable(), String::new());
    while let Some(first) = chars.next() {
        let piece = if is_unspaced(first) {
            Piece::Character(first, chars.peek().copied().filter(|next| is_unspaced(*next)))
        } else if first.is_alphanumeric() {
            word.clear();
            let mut next = Some(first);
            while let Some(c) = next {
                word.extend(analyzer.lower(c).filter(|_| word.len() < WORD_BYTES));
                next = chars.next_if(|c| is_in_word(*c) && !is_unspaced(*c));
            }
            Piece::Word(&word, chars.peek() == Some(&'*'))
        } else {
            continue;
        };
        if !visit(piece) {
            return;
        }
    }
}

/// Unicode counts the apostrophe of Ukrainian keyboards as a letter, unlike the other apostrophes.
fn is_in_word(c: char) -> bool {
    c.is_alphanumeric() && c != '\u{2bc}' || !c.is_ascii() && is_combining_mark(c)
}

fn is_fraction(c: char) -> bool {
    matches!(c, '¼'..='¾' | '⅐'..='⅟')
}

/// Soft hyphens, joiners and variation selectors, which do not divide a word.
fn is_invisible(c: char) -> bool {
    matches!(
        u32::from(c),
        0xAD | 0x200C..=0x200D | 0x2060 | 0xFE00..=0xFE0F | 0xFEFF | 0xE0100..=0xE01EF
    )
}

/// Korean has spaces, but joins particles to its words.
pub(crate) fn is_unspaced(c: char) -> bool {
    matches!(
        u32::from(c),
        0x0E00..=0x0EFF // Thai and Lao
            | 0x1000..=0x109F // Myanmar
            | 0x1780..=0x17FF // Khmer
            | 0x3005..=0x3007 // Repetition marks, and the ideographic zero
            | 0x3040..=0x312F // Hiragana, Katakana and Bopomofo
            | 0x31F0..=0x31FF // More Katakana
            | 0x3400..=0x9FFF // Han
            | 0xAC00..=0xD7AF // Hangul
            | 0xF900..=0xFAFF // More Han
            | 0x20000..=0x3FFFF // Rare Han
    )
}

/// The marks that writers often leave out. Others, such as Indic vowel signs, are kept.
fn is_accent(c: char) -> bool {
    matches!(
        u32::from(c),
        0x0300..=0x036F // Latin, Greek and Cyrillic
            | 0x0591..=0x05C7 // Hebrew points
            | 0x0640 | 0x064B..=0x065F | 0x0670 // Arabic stretching and vowels
            | 0x1AB0..=0x1AFF | 0x1DC0..=0x1DFF | 0x20D0..=0x20FF | 0xFE20..=0xFE2F
    )
}

/// Removes the accents from a word in lower case.
fn fold(word: &str) -> Cow<'_, str> {
    if word.is_ascii() {
        return word.into();
    }
    let mut folded = String::with_capacity(word.len());
    for c in word.chars() {
        // Unicode gives it an accent, but it is a letter of its own.
        if c == 'й' {
            folded.push(c);
            continue;
        }
        decompose_canonical(c, |part| match part {
            'ß' => folded.push_str("ss"),
            'æ' => folded.push_str("ae"),
            'œ' => folded.push_str("oe"),
            'þ' => folded.push_str("th"),
            'đ' | 'ð' => folded.push('d'),
            'ħ' => folded.push('h'),
            'ı' => folded.push('i'),
            'ł' => folded.push('l'),
            'ø' => folded.push('o'),
            'ς' => folded.push('σ'),
            _ if is_accent(part) => {}
            _ => folded.push(part),
        });
    }
    folded.into()
}

/// The tokens of one item's texts.
#[derive(Default)]
pub struct Document {
    /// For each token, `stem` or `word\0stem`.
    terms: Vec<u8>,
    pub(crate) tokens: Vec<Token>,
}

#[derive(Clone, Copy)]
pub(crate) struct Token {
    pub position: u32,
    /// Where its bytes start in [`Document::terms`], and how many there are before and in its stem.
    start: u32,
    before_stem: u16,
    stem_len: u16,
}

impl Document {
    fn push(&mut self, position: u32, word: &str, stem: &str) {
        let start = self.terms.len();
        if !word.is_empty() {
            self.terms.extend_from_slice(word.as_bytes());
            self.terms.push(SEPARATOR);
        }
        let (before_stem, stem_len) = ((self.terms.len() - start) as u16, stem.len() as u16);
        self.terms.extend_from_slice(stem.as_bytes());
        self.tokens.push(Token { position, start: start as u32, before_stem, stem_len });
    }

    /// How many tokens it has.
    pub fn length(&self) -> u32 {
        self.tokens.len() as u32
    }

    /// The memory that it has allocated.
    pub fn heap_bytes(&self) -> usize {
        self.terms.capacity() + self.tokens.capacity() * size_of::<Token>()
    }

    /// A token's stem, and its second term if it has one.
    pub(crate) fn terms_of(&self, token: Token) -> (&[u8], Option<&[u8]>) {
        let len = usize::from(token.before_stem + token.stem_len);
        let whole = &self.terms[token.start as usize..][..len];
        (&whole[usize::from(token.before_stem)..], (token.before_stem > 0).then_some(whole))
    }
}
