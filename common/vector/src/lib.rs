//! Nearest-neighbour search over immutable, memory-mapped files.
//!
//! Comparing a query with every vector is exact but slow. An HNSW graph links each vector to some
//! of its neighbours, so that a search can move towards the query and compare only a small
//! fraction. It may miss a true neighbour, which is why the search is called approximate.
//!
//! A segment is one or two files. [`Points`] holds exact vectors in key order. The optional
//! [`Graph`], made by [`Build`], holds the links and 8-bit codes that estimate distances cheaply.
//! [`Nearest`] searches the graph or scans the points, whichever is cheaper.
//!
//! Returned distances are always exact, and `k` points are returned whenever `k` pass the caller's
//! predicate. Files never change once written, so searches take no locks. This crate knows nothing
//! of stores, logs or plugins, and starts threads only to build a graph.
//!
//! A browser has neither threads nor mappings. So whatever takes long is written in
//! [steps](foreshore_model::steps), and there a file is read into memory.

mod build;
mod codes;
mod graph;
mod kernels;
mod metric;
mod nearest;
mod points;
mod sections;
#[cfg(test)]
mod tests;

pub use build::{Build, Progress};
pub use graph::Graph;
pub use metric::{Custom, DistanceComputer, Instance, Metric, check_deadline};
pub use nearest::Nearest;
pub use points::{Bitmap, Point, PointMeta, Points};
pub use sections::{SectionWriter, Sections};
