//! A text segment, without the checksum of its file. One that is accepted is searched and merged.

use foreshore_model::ErrorKind::Internal;
use foreshore_model::Result;
use foreshore_model::steps::finish;
use foreshore_text::{
    Analyzer, Corpus, Document, Match, Part, Query, Segment, Sink, Visitor, build, merge, search,
};

use crate::{Budget, Parser, accepted};

pub const TEXT_SEGMENTS: Parser = Parser { seeds, check };

/// A segment is read in place.
const BUDGET: Budget = Budget { fixed: 1 << 10, per_byte: 0 };
const QUERIES: [&str; 5] = ["tea", "running tea cup", "ru* t*", "\"tea runs\" cup", "東京"];

fn english() -> Analyzer {
    Analyzer::new(Some("english")).unwrap()
}

fn written(write: impl FnOnce(Sink<'_>) -> Result<()>) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut keep = |piece: &[u8]| -> Result<()> {
        bytes.extend_from_slice(piece);
        Ok(())
    };
    write(&mut keep).unwrap();
    bytes
}

/// The second has lists of two blocks, and the third is mostly positions.
fn seeds() -> Vec<Vec<u8>> {
    let long = "tea runs cup tea ".repeat(80);
    let many = ["tea runs", "cup of tea tea", "tea"].repeat(45);
    vec![seed(&["running 東京", "tea"]), seed(&many), seed(&[&long, "cup", &long])]
}

fn seed(texts: &[&str]) -> Vec<u8> {
    let documents = Vec::from_iter(texts.iter().map(|text| {
        let mut document = Document::default();
        english().add(&mut document, text);
        document
    }));
    written(|out| build(&Vec::from_iter(&documents), out))
}

/// Each document's key is its number.
struct Keys(Vec<[u8; 4]>);

impl Corpus for Keys {
    fn for_each_loose(&self, _: Visitor<'_>) -> Result<()> {
        Ok(())
    }

    fn key(&self, _: usize, document: u32) -> Option<&[u8]> {
        Some(&self.0[document as usize])
    }

    fn accepts(&self, _: &[u8]) -> Result<bool> {
        Ok(true)
    }

    fn check_time(&self) -> Result<()> {
        Ok(())
    }
}

/// Searches all but the first document, with the third deleted.
fn find(segment: Segment, text: &str, k: usize) -> Vec<Match> {
    let count = segment.count();
    let keys = Keys((0..count).map(u32::to_be_bytes).collect());
    let ranges = std::iter::once(count.min(1)..count).collect();
    let part = Part { segment, ranges, deleted: &[0b100] };
    search(&keys, &[part], &Query::parse(&english(), text), k).unwrap()
}

fn check(input: &[u8]) -> bool {
    let parse = || Segment::parse(input).and_then(|segment| segment.verify().map(|()| segment));
    let Some(segment) = accepted(BUDGET.hold(input.len(), parse), Internal) else { return false };
    let origins = Vec::from_iter((0..segment.count()).map(|document| (0, document)));
    let bytes = written(|out| finish(merge(&[segment], &origins, out)));
    let rewritten = Segment::parse(&bytes).unwrap();
    rewritten.verify().unwrap();
    for text in QUERIES {
        let all = find(rewritten, text, usize::MAX);
        assert!(all.is_sorted_by(|a, b| a.score >= b.score));
        assert!(all.iter().all(|it| it.key != [0, 0, 0, 0] && it.key != [0, 0, 0, 2]));
        // A merge computes the impacts anew. Wrong ones may hide a document, and never invent one.
        assert_eq!(find(rewritten, text, 3), all[..all.len().min(3)]);
        for found in find(segment, text, 3) {
            assert!(all.iter().any(|it| it.key == found.key));
        }
    }
    true
}
