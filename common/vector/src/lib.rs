//! Nearest-neighbour search over immutable, memory-mapped files.
//!
//! [`Points`] are exact vectors in key order. A [`Graph`] over them is built by `hnsw_rs` and then
//! frozen flat, with 8-bit codes to walk it by. [`Nearest`] walks the graph or scans, whichever is
//! cheaper for what it may return, and ranks what it finds by exact distance.
//!
//! Nothing here knows of stores, logs or plugins. It starts threads only to build a graph.

mod bits;
mod build;
mod codes;
mod graph;
mod kernels;
mod metric;
mod nearest;
mod points;
mod reach;
mod sections;
#[cfg(test)]
mod tests;

pub use bits::Bits;
pub use build::{Build, Progress};
pub use graph::Graph;
pub use metric::{Custom, Instance, Metric, Ruler, check_deadline};
pub use nearest::Nearest;
pub use points::{Point, Points, Stamp};
pub use sections::{SectionWriter, Sections};
