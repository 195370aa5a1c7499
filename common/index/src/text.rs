//! What a text index has in place of vectors and graphs.
//!
//! Its segments have the same file of points as those of a vector index, with keys and versions and
//! no components. Point `n` is document `n` of the segment's [`Postings`]. So following the log,
//! deleting, saving and recovering are the same for both kinds.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use foreshore_model::{Item, Namespace, Result, TextIndex, TextReader, Timestamp};
use foreshore_state::{Reader, Snapshot};
use foreshore_text::{Analyzer, Document, Segment, Sink};
use foreshore_vector::{Points, SectionWriter, Sections};
use parking_lot::Mutex;

/// Every way into the text crate tests this, so that without the feature none of it is linked.
pub(super) const HAS_TEXT: bool = cfg!(feature = "text");

/// The most that a [`DocumentCache`] holds, and what each entry takes beyond its words.
const CACHE_BYTES: usize = 8 << 20;
const CACHE_ENTRY_BYTES: usize = 160;

/// Turns items into one index's documents.
pub(super) struct Extractor {
    fields: TextReader,
    pub analyzer: Analyzer,
    /// The documents of the pending writes that the last search covered.
    pub pending: Mutex<Arc<DocumentCache>>,
}

impl Extractor {
    /// Fails if the index's language is unknown to this release.
    pub fn new(index: &TextIndex) -> Result<Self> {
        let analyzer = Analyzer::new(index.language.as_deref())?;
        Ok(Self { fields: TextReader::new(index), analyzer, pending: Mutex::default() })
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

/// Documents by the hashes of their values, so that no entry is ever out of date.
#[derive(Default)]
pub(super) struct DocumentCache {
    documents: HashMap<blake3::Hash, Arc<Document>>,
    bytes: usize,
}

impl DocumentCache {
    /// Adds a value's document, which may be empty. It analyses the value unless `earlier` has it.
    /// None once it is full.
    pub fn add(
        &mut self,
        earlier: &Self,
        extractor: &Extractor,
        json: &[u8],
    ) -> Option<Arc<Document>> {
        if self.bytes >= CACHE_BYTES {
            return None;
        }
        let analyse =
            || Arc::new(extractor.analyzer.document(&extractor.fields, json).unwrap_or_default());
        let document = self.documents.entry(blake3::hash(json)).or_insert_with_key(|hash| {
            let document = earlier.documents.get(hash).cloned().unwrap_or_else(analyse);
            self.bytes += CACHE_ENTRY_BYTES + document.heap_bytes();
            document
        });
        Some(Arc::clone(document))
    }
}

/// A segment's inverted index, in a file with a checksum.
pub(super) struct Postings {
    file: Sections,
    /// The documents that expire, soonest first. A search leaves the expired ones out of its
    /// statistics, and so has to find them all.
    pub by_expiry: Vec<u32>,
}

impl Postings {
    fn new(file: Sections, points: &Points) -> Self {
        let expiries = (0..points.count()).map(|point| (points.meta(point).expires_at, point));
        let mut expiring = Vec::from_iter(expiries.filter(|(at, _)| *at != Timestamp::MAX));
        foreshore_model::sort_by(&mut expiring, Ord::cmp);
        Self { file, by_expiry: expiring.iter().map(|(_, point)| *point).collect() }
    }

    pub async fn write(
        path: &Path,
        points: &Points,
        fill: impl AsyncFnOnce(Sink<'_>) -> Result<()>,
    ) -> Result<Self> {
        let mut out = SectionWriter::create(path)?;
        fill(&mut |bytes: &[u8]| out.append(bytes)).await?;
        out.section::<u8>(&[])?;
        out.finish().map(|file| Self::new(file, points))
    }

    /// Refuses postings that are not of `points`.
    pub async fn open(path: &Path, points: &Points) -> Result<Self> {
        let has_shape = |file: &Sections| {
            let segment = Segment::parse(file.try_get(0)?).ok()?;
            Some(segment.count() == points.count() && segment.verify().is_ok())
        };
        Sections::open(path, has_shape).await.map(|file| Self::new(file, points))
    }

    pub fn segment(&self) -> Segment<'_> {
        Segment::parse(self.file.get(0)).expect("this node wrote it, or has checked it")
    }

    pub fn bytes(&self) -> usize {
        self.file.get::<u8>(0).len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cache_reuses_the_documents_of_an_earlier_one_until_it_is_full() {
        let extractor = Extractor::new(&TextIndex::new("words", ["$".parse().unwrap()])).unwrap();
        let (mut first, mut second) = (DocumentCache::default(), DocumentCache::default());
        let tea = first.add(&second, &extractor, br#""green tea""#).unwrap();
        assert!(Arc::ptr_eq(&tea, &second.add(&first, &extractor, br#""green tea""#).unwrap()));
        assert_eq!(second.add(&first, &extractor, br#""tea""#).unwrap().length(), 1);
        assert_eq!(second.add(&first, &extractor, b"null").unwrap().length(), 0);

        let mut numbers = 0..CACHE_BYTES / CACHE_ENTRY_BYTES;
        assert!(
            numbers.any(|n| second.add(&first, &extractor, n.to_string().as_bytes()).is_none())
        );
    }
}
