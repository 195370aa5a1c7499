//! What must hold of each parser, whatever the input.
//!
//! Each [`Parser`] is run by libFuzzer, from `fuzz/`, and on mutations of its seeds by this crate's
//! tests. A check repairs any checksum itself, so that a mutation reaches the code behind it.

mod backup_segments;
mod batches;
mod core_sources;
mod filters;
mod frames;
mod import_rows;
mod import_vectors;
mod key_sets;
mod memory;
mod messages;
mod page_tokens;
mod raft_records;
pub mod samples;
mod stored_items;
mod text_forms;
mod text_segments;
mod tickets;
mod tokens;
mod vector_segments;

use foreshore_model::{ErrorKind, Result};

pub use self::backup_segments::BACKUP_SEGMENTS;
pub use self::batches::BATCHES;
pub use self::filters::FILTERS;
pub use self::frames::FRAMES;
pub use self::import_rows::IMPORT_ROWS;
pub use self::import_vectors::IMPORT_VECTORS;
pub use self::key_sets::KEY_SETS;
pub use self::memory::Budget;
pub use self::messages::MESSAGES;
pub use self::page_tokens::PAGE_TOKENS;
pub use self::raft_records::RAFT_RECORDS;
pub use self::stored_items::STORED_ITEMS;
pub use self::text_forms::TEXT_FORMS;
pub use self::text_segments::TEXT_SEGMENTS;
pub use self::tickets::TICKETS;
pub use self::tokens::TOKENS;
pub use self::vector_segments::VECTOR_SEGMENTS;

pub struct Parser {
    /// Inputs that it accepts. The same on every run.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// Panics at a fault. Otherwise returns whether the parser accepted the input.
    pub check: fn(&[u8]) -> bool,
}

/// A refusal must be of the kind that tells the caller what to do, and give its cause in words.
#[track_caller]
fn accepted<T>(outcome: Result<T>, kind: ErrorKind) -> Option<T> {
    let error = match outcome {
        Ok(value) => return Some(value),
        Err(error) => error,
    };
    assert_eq!(error.kind(), kind, "{error}");
    assert!(error.message().split_whitespace().count() >= 3, "{error:?} names no cause");
    None
}

/// What precedes and follows the first line end.
fn first_line(input: &[u8]) -> (&[u8], &[u8]) {
    let end = input.iter().position(|byte| *byte == b'\n');
    end.map_or((input, &[]), |end| (&input[..end], &input[end + 1..]))
}
