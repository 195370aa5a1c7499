//! Giving a file's unused space back, by copying its rows to a new file while it is in use.
//!
//! redb reuses free pages, but can move pages only while nobody reads, and only all at once. So the
//! rows are copied in key order, a step at a time, and each write in between is repeated on the part
//! that has been copied. Once the copy is whole it is renamed over the original. A crash before that
//! leaves the original, and older snapshots go on reading it.

use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::Result;
use foreshore_state::{Direction, Edit, Snapshot};

use super::database::{Database, FileSnapshot};

/// Greater than every key, which starts with the number of a table.
const END: Bytes = Bytes::from_static(&[u8::MAX]);
/// What a row takes in memory beyond its bytes.
const ROW_BYTES: usize = size_of::<Edit>();

pub struct Compaction {
    pub target: Arc<Database>,
    /// Below this key, `target` has the same rows as the original.
    cursor: Bytes,
}

impl Compaction {
    /// `target` is empty.
    pub fn new(target: Arc<Database>) -> Self {
        Self { target, cursor: Bytes::new() }
    }

    pub fn is_complete(&self) -> bool {
        self.cursor == END
    }

    /// Copies about `bytes` more from the newest snapshot of the original.
    pub fn step(&mut self, original: &FileSnapshot, bytes: usize) -> Result<()> {
        let (mut edits, mut copied, mut next) = (Vec::new(), 0, END);
        for row in original.scan(self.cursor.clone()..END, Direction::Forward) {
            let (key, row) = row?;
            if copied >= bytes {
                next = key;
                break;
            }
            copied += key.len() + row.len() + ROW_BYTES;
            edits.push(Edit::Put(key, row));
        }
        self.cursor = next;
        self.target.write(&edits)
    }

    /// Repeats a write that the original has taken.
    pub fn repeat(&self, edits: &[Edit]) -> Result<()> {
        let is_copied = |edit: &&Edit| match edit {
            Edit::Put(key, _) | Edit::Delete(key) => *key < self.cursor,
            Edit::Clear(range) => range.start < self.cursor,
        };
        let edits = Vec::from_iter(edits.iter().filter(is_copied).cloned());
        if edits.is_empty() { Ok(()) } else { self.target.write(&edits) }
    }
}
