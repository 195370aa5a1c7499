//! `import` and `export`.
//!
//! An import is a pipeline whose every stage holds a bounded piece of the file:
//!
//! ```text
//! file -> foreshore_import (rows as operations) -> batches -> load -> node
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
mod repeats;
mod sheet;
mod tally;

pub use args::{ExportArgs, ImportArgs};
pub use export::export;
pub use import::import;
