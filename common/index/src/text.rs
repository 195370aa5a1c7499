//! What a text index has in place of vectors and graphs.
//!
//! Its segments have the same file of points as those of a vector index, with keys and versions and
//! no components. Point `n` is document `n` of the segment's [`Postings`]. So following the log,
//! deleting, saving and recovering are the same for both kinds.

use std::path::Path;

use foreshore_model::{Item, Namespace, Result, TextIndex, TextReader};
use foreshore_state::{Reader, Snapshot};
use foreshore_text::{Analyzer, Document, Segment, Sink};
use foreshore_vector::{Points, SectionWriter, Sections};

/// Every way into the text crate tests this, so that without the feature none of it is linked.
pub(super) const HAS_TEXT: bool = cfg!(feature = "text");

/// Turns items into one index's documents.
pub(super) struct Extractor {
    fields: TextReader,
    pub analyzer: Analyzer,
}

impl Extractor {
    /// Fails if the index's language is unknown to this release.
    pub fn new(index: &TextIndex) -> Result<Self> {
        let analyzer = Analyzer::new(index.language.as_deref())?;
        Ok(Self { fields: TextReader::new(index), analyzer })
    }

    /// None if the item has no words. It reads a large value from `reader`.
    pub fn document<S: Snapshot>(
        &self,
        reader: &Reader<S>,
        ns: &Namespace,
        mut item: Item,
    ) -> Result<Option<Document>> {
        reader.load(ns, &mut item)?;
        Ok(self.analyzer.document(&self.fields, &item.value))
    }
}

/// A segment's inverted index, in a file with a checksum.
pub(super) struct Postings(Sections);

impl Postings {
    pub fn write(path: &Path, fill: impl FnOnce(Sink<'_>) -> Result<()>) -> Result<Self> {
        let mut out = SectionWriter::create(path)?;
        fill(&mut |bytes: &[u8]| out.append(bytes))?;
        out.section::<u8>(&[])?;
        out.finish().map(Self)
    }

    /// Refuses postings that are not of `points`.
    pub fn open(path: &Path, points: &Points) -> Result<Self> {
        let has_shape = |file: &Sections| {
            let segment = Segment::parse(file.try_get(0)?).ok()?;
            Some(segment.count() == points.count() && segment.verify().is_ok())
        };
        Sections::open(path, has_shape).map(Self)
    }

    pub fn segment(&self) -> Segment<'_> {
        Segment::parse(self.0.get(0)).expect("this node wrote it, or has checked it")
    }

    pub fn bytes(&self) -> usize {
        self.0.get::<u8>(0).len()
    }
}
