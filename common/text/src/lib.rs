//! Keyword search: words, inverted segments and BM25 ranking.
//!
//! ```text
//! text --Analyzer--> Document --build--> Segment --merge--> Segment
//! text --Analyzer--> Query ----search(segments, loose documents)--> the best k keys
//! ```
//!
//! An [`Analyzer`] splits text into words, and reduces each to a form that ignores case, accents
//! and endings. A [`Segment`] is an immutable *inverted index* of some [`Document`]s: for each
//! *term*, a *posting list* of the documents that have it. [`search()`] ranks the documents of any
//! number of segments, together with those that are in none yet.
//!
//! A score depends only on the query and on the documents that are searched. It is the same however
//! they are divided among segments, and whatever else those segments hold. So every node gives the
//! same scores, and a score tells nothing of documents that the caller may not read.
//!
//! This crate does no I/O, reads no clock and starts no thread. A segment is a slice of bytes.

mod analysis;
mod bm25;
mod clause;
mod max_score;
mod postings;
mod query;
mod search;
mod segment;
#[cfg(test)]
mod tests;

pub use analysis::{Analyzer, Document, VERSION};
pub use query::Query;
pub use search::{Corpus, Match, Part, Visitor, search};
pub use segment::{Segment, Sink, build, merge};
