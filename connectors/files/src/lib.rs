//! Imports CSV, TSV and JSON files as operations, and exports items as CSV.
//!
//! ```text
//! input -> table or json_rows -> mapping -> operations
//! (text)         (rows)          (with what infer found)
//! ```
//!
//! A file is read three times, in bounded memory, so that a mistake is found before anything is
//! written:
//!
//! 1. [`Reader::open`] infers what the flags leave unsaid: the format, the header, the type of each
//!    column, the decimal mark and the order of dates.
//! 2. [`Reader::check`] looks for rows that are ambiguous or would overwrite each other.
//! 3. [`Reader::next_op`] yields the operations.
//!
//! An ambiguous value is never guessed: the error names its line and the flag that resolves it. A
//! malformed row fails alone, and the rows after it can still be read. This crate knows nothing of
//! nodes or the network.

mod cells;
mod date;
mod delete_when;
mod encoding;
mod error;
mod header;
mod infer;
mod input;
mod json_rows;
mod mapping;
mod options;
mod presence;
mod reader;
mod repeats;
mod row;
pub mod sheet;
mod table;
#[cfg(test)]
mod tests;
mod text;
mod vectors;

pub use encoding_rs::Encoding;

pub use self::encoding::{decode, encoding_named};
pub use self::error::Notify;
pub use self::input::{Origin, Source};
pub use self::options::Options;
pub use self::reader::Reader;
