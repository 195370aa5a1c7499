use std::cell::Cell;
use std::ops::Range;

use foreshore_model::steps::finish;
use foreshore_model::{Error, Result, limits};
use rand::prelude::*;

use crate::*;

/// Documents whose keys are their indexes, some in segments and the rest loose.
struct Library {
    documents: Vec<Document>,
    /// Each segment's bytes, and the index of each of its documents.
    segments: Vec<(Vec<u8>, Vec<usize>)>,
    loose: Vec<usize>,
}

fn analyse(analyzer: &Analyzer, text: &str) -> Document {
    let mut document = Document::default();
    text.split('|').for_each(|text| analyzer.add(&mut document, text));
    document
}

fn written(write: impl FnOnce(Sink<'_>) -> Result<()>) -> Vec<u8> {
    let mut bytes = Vec::new();
    write(&mut |piece| {
        bytes.extend_from_slice(piece);
        Ok(())
    })
    .unwrap();
    Segment::parse(&bytes).unwrap().verify().unwrap();
    bytes
}

/// Which documents a search covers, and which of those it may return.
struct Selection {
    ranges: Vec<Range<usize>>,
    is_deleted: fn(usize) -> bool,
    is_accepted: fn(usize) -> bool,
}

impl Selection {
    fn all() -> Self {
        let ranges = std::iter::once(0..usize::MAX).collect();
        Self { ranges, is_deleted: |_| false, is_accepted: |_| true }
    }

    fn covers(&self, index: usize) -> bool {
        self.ranges.iter().any(|range| range.contains(&index)) && !(self.is_deleted)(index)
    }
}

struct Searched<'a> {
    library: &'a Library,
    selection: &'a Selection,
    keys: Vec<[u8; 8]>,
    offered: Cell<usize>,
}

fn index_in(key: &[u8]) -> usize {
    u64::from_be_bytes(key.try_into().unwrap()) as usize
}

impl Corpus for Searched<'_> {
    fn for_each_loose(&self, visit: Visitor<'_>) -> Result<()> {
        let mut loose = self.library.loose.iter().filter(|index| self.selection.covers(**index));
        loose.try_for_each(|index| visit(&self.keys[*index], &self.library.documents[*index]))
    }

    fn key(&self, part: usize, document: u32) -> Option<&[u8]> {
        self.offered.set(self.offered.get() + 1);
        Some(&self.keys[self.library.segments[part].1[document as usize]])
    }

    fn accepts(&self, key: &[u8]) -> Result<bool> {
        Ok((self.selection.is_accepted)(index_in(key)))
    }

    fn check_time(&self) -> Result<()> {
        Ok(())
    }
}

impl Library {
    /// `place` gives each document's segment, or None to leave it loose.
    fn new(
        analyzer: &Analyzer,
        texts: &[impl AsRef<str>],
        place: impl Fn(usize) -> Option<usize>,
    ) -> Self {
        let documents = Vec::from_iter(texts.iter().map(|text| analyse(analyzer, text.as_ref())));
        let members = |at| Vec::from_iter((0..texts.len()).filter(|index| place(*index) == at));
        let count = (0..texts.len()).filter_map(&place).max().map_or(0, |last| last + 1);
        let segments = Vec::from_iter((0..count).map(|number| {
            let members = members(Some(number));
            let documents = Vec::from_iter(members.iter().map(|index| &documents[*index]));
            (written(|out| build(&documents, out)), members)
        }));
        Self { documents, segments, loose: members(None) }
    }

    /// Also returns how many documents of segments got as far as having their keys read.
    fn search(&self, query: &Query, selection: &Selection, k: usize) -> (Vec<(usize, f32)>, usize) {
        let bitmaps = Vec::from_iter(self.segments.iter().map(|(_, members)| {
            let bit =
                |(at, index): (usize, &usize)| u64::from((selection.is_deleted)(*index)) << at;
            Vec::from_iter(members.chunks(64).map(|it| it.iter().enumerate().map(bit).sum::<u64>()))
        }));
        let parts = self.segments.iter().zip(&bitmaps).map(|((bytes, members), deleted)| {
            let rank = |index: usize| members.partition_point(|it| *it < index) as u32;
            let ranges = selection.ranges.iter().map(|it| rank(it.start)..rank(it.end)).collect();
            Part { segment: Segment::parse(bytes).unwrap(), ranges, deleted }
        });
        let keys = (0..self.documents.len() as u64).map(u64::to_be_bytes).collect();
        let searched = Searched { library: self, selection, keys, offered: Cell::new(0) };
        let found = search(&searched, &Vec::from_iter(parts), query, k).unwrap();
        (found.iter().map(|it| (index_in(&it.key), it.score)).collect(), searched.offered.get())
    }
}

/// The texts that a query finds, best first. Loose documents and a segment must agree.
fn found<'a>(language: &str, texts: &[&'a str], query: &str) -> Vec<&'a str> {
    let analyzer = Analyzer::new(Some(language)).unwrap();
    let query = Query::parse(&analyzer, query);
    let [loose, indexed] = [None, Some(0)].map(|place| {
        Library::new(&analyzer, texts, |_| place).search(&query, &Selection::all(), 100).0
    });
    assert_eq!(loose, indexed);
    loose.into_iter().map(|(index, _)| texts[index]).collect()
}

fn finds(language: &str, text: &str, query: &str) -> bool {
    !found(language, &[text], query).is_empty()
}

#[test]
fn case_accents_width_and_invisible_characters_make_no_difference() {
    for language in ["none", "english", "french", "german", "greek", "turkish"] {
        for (one, other) in [
            ("Café", "CAFE"),
            ("cafe\u{301}", "café"),
            ("résumé", "resume"),
            ("Straße", "STRASSE"),
            ("Łódź", "lodz"),
            ("İstanbul", "istanbul"),
            ("οδός", "ΟΔΟΣ"),
            ("ёлка", "ЕЛКА"),
            ("ｆｕｌｌ", "full"),
            ("ﬁne", "fine"),
            ("hy\u{ad}phen", "hyphen"),
            ("Brand™", "brand"),
            ("ｶﾞｽ", "ガス"),
            ("كَتَبَ", "كتب"),
        ] {
            assert!(finds(language, one, other) && finds(language, other, one), "{language} {one}");
        }
    }
    for (one, other) in [("ガス", "カス"), ("काम", "कम"), ("мой", "мои"), ("tea", "team")]
    {
        assert!(!finds("none", one, other) && !finds("none", other, one), "{one}");
    }
}

#[test]
fn words_are_stemmed_by_the_language_and_not_without_one() {
    for (language, one, other) in [
        ("english", "running", "runs"),
        ("EN", "connections", "connected"),
        ("french", "mangées", "manger"),
        ("spanish", "información", "informaciones"),
        ("german", "Häuser", "Haus"),
        ("russian", "красный", "красная"),
    ] {
        assert!(finds(language, one, other) && finds(language, other, one), "{one}");
        assert!(!finds("none", one, other), "{one}");
    }
    let refusal = Analyzer::new(Some("elvish")).err().unwrap();
    assert!(refusal.message().contains("english, finnish"), "{refusal}");
}

#[test]
fn a_turkish_word_in_capitals_has_the_stem_of_the_same_in_lower_case() {
    for word in ["kitapları", "KİTAPLARI"] {
        assert!(finds("turkish", word, "kitap") && finds("turkish", "kitap", word), "{word}");
    }
    assert!(finds("turkish", "INTERNET", "internet"));
}

#[test]
fn every_beginning_of_a_word_finds_it_whatever_its_stem() {
    for (language, word) in [("english", "running"), ("english", "happy"), ("french", "chevaux")] {
        for end in 1..=word.len() {
            assert!(finds(language, word, &format!("{}*", &word[..end])), "{}", &word[..end]);
        }
    }
    assert!(finds("english", "runs", "running*"));
    assert!(!finds("english", "runs", "runni*") && !finds("english", "running", "runni"));
}

#[test]
fn a_prefix_counts_a_token_once_though_it_has_two_terms() {
    let analyzer = Analyzer::new(Some("english")).unwrap();
    let library = Library::new(&analyzer, &["running", "run", "walk"], |_| Some(0));
    let [by_prefix, by_word] = ["ru*", "run"]
        .map(|query| library.search(&Query::parse(&analyzer, query), &Selection::all(), 9).0);
    assert_eq!((by_prefix.len(), &by_prefix), (2, &by_word));
}

#[test]
fn a_phrase_is_required_and_stays_in_order_within_one_text() {
    let texts = ["red apples", "apples, red", "red | apples", "red ripe apples", "a red apple pie"];
    assert_eq!(found("english", &texts, r#""red apple""#), ["red apples", "a red apple pie"]);
    assert_eq!(found("english", &texts, "“red apple” pie"), ["a red apple pie", "red apples"]);
    assert_eq!(found("english", &texts, r#""pie" "apples red""#), [] as [&str; 0]);
    assert_eq!(found("english", &texts, r#""red apple"#).len(), texts.len());
    assert!(finds("spanish", "más información aquí", r#""mas informacion aqui""#));
}

#[test]
fn a_quote_straight_after_a_word_opens_no_phrase() {
    assert!(finds("none", "a monitor", r#"24" or 27" monitor"#));
    assert!(finds("none", r#"צה"ל"#, r#"צה"ל ארה"ב"#));
    let texts = ["wide 27 monitor", "monitor, wide 27"];
    assert_eq!(found("none", &texts, r#"24" "27 monitor""#), [texts[0]]);
    assert!(!finds("none", "京都の寺", r#"寺"東京都""#));
}

#[test]
fn fractions_and_apostrophes_divide_words_however_they_are_typed() {
    assert!(finds("none", "1½ cups", r#""1 1/2 cups""#) && !finds("none", "1½ cups", "11"));
    assert!(finds("ukrainian", "п\u{2bc}ять", "п'ять") && finds("none", "п’ять", "п\u{2bc}ять"));
}

#[test]
fn a_long_phrase_gives_up_within_one_document_once_its_time_is_over() {
    let analyzer = Analyzer::new(None).unwrap();
    let library = Library::new(&analyzer, &["a ".repeat(10_000)], |_| Some(0));
    let segment = Segment::parse(&library.segments[0].0).unwrap();
    let query = Query::parse(&analyzer, &format!("\"{}\"", "a ".repeat(100)));
    let has_started = Cell::new(false);
    let check_time = || match has_started.replace(true) {
        true => Err(Error::unavailable("out of time")),
        false => Ok(()),
    };
    assert!(crate::clause::postings(&segment, &query.clauses[0], 0..1, &check_time).is_err());
}

#[test]
fn text_without_spaces_is_found_by_any_part() {
    let texts =
        ["東京都に住んでいます", "京都の寺", "我喜欢吃苹果", "新しいiPhoneを2024年度に買う"];
    assert_eq!(found("japanese", &texts, "東京"), [texts[0]]);
    assert_eq!(found("japanese", &texts, "東京都"), [texts[0], texts[1]]);
    assert_eq!(found("japanese", &texts, r#""東京都""#), [texts[0]]);
    assert_eq!(found("english", &texts, "寺"), [texts[1]]);
    assert_eq!(found("chinese", &texts, "苹果"), [texts[2]]);
    assert_eq!(found("chinese", &texts, "果苹"), [] as [&str; 0]);
    assert_eq!(found("japanese", &texts, r#""iphoneを2024年""#), [texts[3]]);
    assert!(finds("korean", "서울에서 만나요", "서울") && finds("thai", "ภาษาไทยง่าย", "ไทย"));
}

#[test]
fn any_text_is_a_query() {
    for query in ["", " ", "*", "\"", "\"\"", "\" \"", "()", "-", "\0", "\u{301}", "ـ", "🌊"] {
        assert!(!finds("english", "tea", query), "{query:?}");
    }
    for query in ["tea\"", "*tea", "(tea", "-tea", "tea AND", "title:tea", "tea**", "'tea\\"] {
        assert!(finds("english", "tea", query), "{query:?}");
    }
    let long = "x".repeat(10_000);
    assert!(finds("english", &long, &long));
    let padding = |words| "pad ".repeat(words) + "tea";
    assert!(finds("none", "tea", &padding(limits::QUERY_WORDS - 1)));
    assert!(!finds("none", "tea", &padding(limits::QUERY_WORDS)));

    let alphabet: Vec<char> =
        "aeisyßİ \"*'\0\u{301}\u{200d}αντιθεςéкиيا東カ가ก½ﷺ".chars().collect();
    let mut random = StdRng::seed_from_u64(1);
    for language in frostem::Algorithm::all() {
        for _ in 0..100 {
            let text: String = (0..12).map(|_| *alphabet.choose(&mut random).unwrap()).collect();
            let analyzer = Analyzer::new(Some(language.name())).unwrap();
            let has_words = analyse(&analyzer, &text).length() > 0;
            assert_eq!(finds(language.name(), &text, &text), has_words, "{text:?}");
        }
    }
}

/// Lower numbers are far commoner, as with real words.
fn word(random: &mut StdRng) -> String {
    format!("w{}", 2_000f64.powf(random.random::<f64>()) as u32)
}

fn texts(count: usize, random: &mut StdRng) -> Vec<String> {
    let text = |_| {
        let longest = if random.random_bool(0.05) { 200 } else { 12 };
        Vec::from_iter((0..random.random_range(1..longest)).map(|_| word(random))).join(" ")
    };
    (0..count).map(text).collect()
}

/// BM25 as it is defined, for clauses that are a word, a `prefix*` or a `"quoted phrase"`.
fn by_definition(texts: &[String], clauses: &[String], selection: &Selection) -> Vec<(usize, f64)> {
    let covered = (0..texts.len()).filter(|index| selection.covers(*index));
    let documents = Vec::from_iter(covered.map(|it| (it, Vec::from_iter(texts[it].split(' ')))));
    let count = documents.len() as f64;
    let average = documents.iter().map(|(_, words)| words.len()).sum::<usize>() as f64 / count;
    let mut scores = vec![Some(0.0); documents.len()];
    for clause in clauses {
        let phrase = Vec::from_iter(clause.trim_matches('"').split(' '));
        let frequencies =
            Vec::from_iter(documents.iter().map(|(_, words)| match clause.strip_suffix('*') {
                Some(prefix) => words.iter().filter(|word| word.starts_with(prefix)).count(),
                None => words.windows(phrase.len()).filter(|run| **run == *phrase).count(),
            }));
        let matching = frequencies.iter().filter(|frequency| **frequency > 0).count() as f64;
        let idf = (1.0 + (count - matching + 0.5) / (matching + 0.5)).ln();
        for ((score, frequency), (_, words)) in scores.iter_mut().zip(frequencies).zip(&documents) {
            let (f, norm) = (frequency as f64, 0.25 + 0.75 * words.len() as f64 / average);
            let is_missing = frequency == 0 && clause.starts_with('"');
            *score =
                score.filter(|_| !is_missing).map(|sum| sum + idf * f * 2.2 / (f + 1.2 * norm));
        }
    }
    let scored = documents.iter().zip(scores).filter_map(|((index, _), it)| Some((*index, it?)));
    let mut all = Vec::from_iter(scored.filter(|it| it.1 > 0.0 && (selection.is_accepted)(it.0)));
    all.sort_by(|a, b| b.1.total_cmp(&a.1));
    all
}

#[test]
fn scores_are_bm25_of_the_searched_documents_alone_however_they_are_stored() {
    let (analyzer, mut random) = (Analyzer::new(None).unwrap(), StdRng::seed_from_u64(2));
    let texts = texts(5_000, &mut random);
    let layouts: [fn(usize) -> Option<usize>; 3] =
        [|_| Some(0), |index| (index % 7 > 0).then_some(index % 3), |_| None];
    let libraries = layouts.map(|place| Library::new(&analyzer, &texts, place));
    let selections = [
        Selection::all(),
        Selection { is_deleted: |index| index % 5 == 1, ..Selection::all() },
        Selection {
            ranges: vec![3..70, 70..71, 900..900, 1_500..4_100],
            is_deleted: |index| index % 401 == 3,
            is_accepted: |index| index % 2 == 1,
        },
    ];
    for round in 0..120 {
        let clause = |_| match random.random_range(0..8) {
            0 => format!("{}*", word(&mut random)),
            1 => format!("\"w{} {}\"", random.random_range(1..4), word(&mut random)),
            _ => word(&mut random),
        };
        let clauses = Vec::from_iter((0..=round % 5).map(clause));
        let (selection, k) = (&selections[round % 3], [1, 10, 10, 300][round % 4]);
        let query = Query::parse(&analyzer, &clauses.join(" "));
        let [one, several, loose] =
            libraries.each_ref().map(|it| it.search(&query, selection, k).0);
        assert!(one == several && one == loose, "{clauses:?}");

        let expected = by_definition(&texts, &clauses, selection);
        assert_eq!(one.len(), expected.len().min(k), "{clauses:?}");
        for ((index, score), (_, at_this_rank)) in one.iter().zip(&expected) {
            let (_, own) = expected.iter().find(|it| it.0 == *index).expect("it matches");
            let is_close = |other: &f64| (f64::from(*score) / other - 1.0).abs() < 1e-5;
            assert!(is_close(own) && is_close(at_this_rank), "{clauses:?}: {score} for {own}");
        }
    }
}

#[test]
fn among_equal_scores_the_first_keys_win_and_the_rest_are_passed_over() {
    let analyzer = Analyzer::new(None).unwrap();
    let library = Library::new(&analyzer, &["tea"; 3_000], |index| Some(2 - index % 3));
    let (found, offered) = library.search(&Query::parse(&analyzer, "tea"), &Selection::all(), 5);
    assert!(found.iter().map(|it| it.0).eq(0..5));
    assert!(offered <= 15, "{offered} were offered");
}

#[test]
fn a_merge_gives_the_bytes_that_a_build_of_the_kept_documents_does() {
    let (analyzer, mut random) = (Analyzer::new(None).unwrap(), StdRng::seed_from_u64(3));
    let library = Library::new(&analyzer, &texts(2_000, &mut random), |index| Some(index % 3));
    let sources = Vec::from_iter(library.segments.iter().map(|it| Segment::parse(&it.0).unwrap()));
    for share in [0.0, 0.1, 1.0] {
        let kept = Vec::from_iter((0..2_000usize).filter(|_| random.random_bool(share)));
        let origins = Vec::from_iter(kept.iter().map(|index| (index % 3, (index / 3) as u32)));
        let documents = Vec::from_iter(kept.iter().map(|index| &library.documents[*index]));
        let merged = written(|out| finish(merge(&sources, &origins, out)));
        assert!(merged == written(|out| build(&documents, out)));
    }
}
