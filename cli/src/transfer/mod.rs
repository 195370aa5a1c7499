//! `import` and `export`.
//!
//! An import checks the whole file, and then writes it through a pipeline whose every stage holds a
//! bounded piece of it:
//!
//! ```text
//! file -> foreshore_files (rows as operations) -> batches -> load -> node
//!         `------------- a thread of its own -----------'
//! ```
//!
//! Only [`import`] and [`export`] know of a `Db`.

mod args;
mod batches;
mod export;
mod import;
mod load;
mod rejects;
mod stats;

pub use args::{ExportArgs, ImportArgs};
pub use export::export;
pub use import::import;
