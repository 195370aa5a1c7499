//! Scans of the B-tree of rows at one commit, straight from the file.

use std::ops::Range;

use foreshore_state::{Direction, KeyRange};
use redb::BackendError;

use super::checked::CheckedFile;
use super::format::Pointer;
use super::page_cache::SharedPage;

/// A key, and the value that is stored for it.
type Pair<'a> = (&'a [u8], &'a [u8]);

pub struct Cursor<'a> {
    file: &'a CheckedFile,
    range: KeyRange,
    direction: Direction,
    /// None once it has been entered.
    root: Option<Pointer>,
    /// The pages from the root down, each with its children or rows that are left in the range.
    path: Vec<(SharedPage, Range<usize>)>,
}

impl<'a> Cursor<'a> {
    pub fn new(
        file: &'a CheckedFile,
        root: Option<Pointer>,
        range: KeyRange,
        direction: Direction,
    ) -> Self {
        let root = root.filter(|_| !range.is_empty());
        Self { file, range, direction, root, path: Vec::new() }
    }

    /// The next pair. There is none after an error.
    pub fn advance(&mut self) -> Result<Option<Pair<'_>>, BackendError> {
        if let Some(root) = self.root.take() {
            self.enter(root)?;
        }
        let index = loop {
            let Some((page, left)) = self.path.last_mut() else { return Ok(None) };
            let next = self.direction.walk(left).next();
            match next {
                None => drop(self.path.pop()),
                Some(index) if page.is_leaf() => break index,
                Some(index) => {
                    let child = page.child(index);
                    self.enter(child).inspect_err(|_| self.path.clear())?;
                }
            }
        };
        Ok(self.path.last().map(|(leaf, _)| (leaf.key(index), leaf.value(index))))
    }

    fn enter(&mut self, pointer: Pointer) -> Result<(), BackendError> {
        let page = self.file.read_cached(pointer)?;
        let (start, end) = (page.position(&self.range.start), page.position(&self.range.end));
        // The child that the end lies under may have lesser keys too.
        let left = start..end + usize::from(!page.is_leaf());
        self.path.push((page, left));
        Ok(())
    }
}
