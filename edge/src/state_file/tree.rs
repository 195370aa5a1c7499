//! The B-tree of rows at one commit, read straight from the file.
//!
//! With one cache for all pages, each leaf that a get reads costs an allocation and an eviction, and
//! pushes out branches, which then cost a second read. So a [`Tree`] keeps its branches apart, linked
//! by pointers that need no lock. A get then costs one read of a leaf, onto the stack, and one
//! checksum. The operating system's cache has the leaves, and the row cache has the rows that are
//! read often. Only a leaf that is larger than [`PAGE`] is worth the page cache.
//!
//! Pages never change while a snapshot holds them, so nothing here is ever invalidated. Each commit
//! starts with no branches, and reads the ones that it needs again.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use foreshore_state::keys::successor;
use foreshore_state::{Direction, KeyRange};
use redb::BackendError;

use super::backend::Backend;
use super::branch::Branch;
use super::cursor::Cursor;
use super::format::{PAGE, Page, Pointer, Widths};

/// The bytes that the trees of one file may still take for branches.
pub type BranchBudget = Arc<AtomicUsize>;

/// Borrows a key and its stored value.
type PairVisitor<'v> = dyn FnMut(&[u8], &[u8]) -> ControlFlow<()> + 'v;

/// It is valid only while one of redb's read transactions holds the same commit.
pub struct Tree {
    backend: Arc<Backend>,
    root: Option<Pointer>,
    kept_root: OnceLock<Node>,
    budget: BranchBudget,
    /// What this tree has taken from `budget`.
    taken: AtomicUsize,
}

/// A branch that is kept.
struct Node {
    branch: Branch,
    /// A slot for each child, once one of them has turned out to be a branch.
    below: OnceLock<Box<[OnceLock<Node>]>>,
}

/// Aligned, since copying and hashing are then faster.
#[repr(align(64))]
struct PageBuffer([u8; PAGE]);

impl Tree {
    /// The tree of the file's last durable commit.
    pub fn new(backend: &Arc<Backend>, budget: &BranchBudget) -> Self {
        Self {
            backend: backend.clone(),
            root: backend.rows_root(),
            kept_root: OnceLock::new(),
            budget: budget.clone(),
            taken: AtomicUsize::new(0),
        }
    }

    /// Passes the value stored for `key` to `found`.
    pub fn get<T>(
        &self,
        key: &[u8],
        found: impl FnOnce(&[u8]) -> T,
    ) -> Result<Option<T>, BackendError> {
        let Some(mut pointer) = self.root else { return Ok(None) };
        let (file, mut buffer) = (&self.backend.file, PageBuffer([0; PAGE]));
        // Below a branch that there was no room for, there is neither a slot nor a parent.
        let (mut slot, mut parent) = (Some(&self.kept_root), None);
        loop {
            while let Some(node) = slot.and_then(OnceLock::get) {
                let index = node.branch.position(key);
                (pointer, parent) = (node.branch.children[index], Some((node, index)));
                slot = node.below.get().map(|below| &below[index]);
            }
            let large;
            let page = if pointer.size() > PAGE {
                large = file.read_cached(pointer)?;
                large.borrowed()
            } else {
                file.read_into(pointer, Widths::default(), &mut buffer.0)?
            };
            if page.is_leaf() {
                return Ok(page.find(key).map(found));
            }
            slot = slot.or_else(|| parent.and_then(|(node, index)| self.slots(node)?.get(index)));
            if !slot.is_some_and(|slot| self.keep(slot, &page)) {
                (pointer, slot, parent) = (page.child(page.position(key)), None, None);
            }
        }
    }

    /// Takes `bytes` from the budget, if it has them.
    fn take(&self, bytes: usize) -> bool {
        let taking = self.budget.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(bytes));
        taking.map(|_| self.taken.fetch_add(bytes, Relaxed)).is_ok()
    }

    /// Gives `node` the slots for its children, if the budget has room.
    fn slots<'a>(&self, node: &'a Node) -> Option<&'a [OnceLock<Node>]> {
        let count = node.branch.children.len();
        let empty = || (0..count).map(|_| OnceLock::new()).collect();
        self.take(count * size_of::<OnceLock<Node>>()).then(|| &**node.below.get_or_init(empty))
    }

    /// Puts a branch into its slot, if the budget has room.
    fn keep(&self, slot: &OnceLock<Node>, page: &Page<&[u8]>) -> bool {
        let branch = (self.budget.load(Relaxed) >= PAGE).then(|| Branch::new(page));
        let branch = branch.filter(|branch| self.take(branch.heap_bytes()));
        branch.map(|branch| slot.get_or_init(|| Node { branch, below: OnceLock::new() })).is_some()
    }

    pub fn scan(&self, range: KeyRange, direction: Direction) -> Cursor<'_> {
        Cursor::new(&self.backend.file, self.root, range, direction)
    }

    /// Lends each pair in `range` to `visit`, in order.
    pub fn visit(&self, range: &KeyRange, visit: &mut PairVisitor) -> Result<(), BackendError> {
        let root = self.root.filter(|_| !range.is_empty());
        root.map_or(Ok(()), |root| self.visit_under(root, Some(range), visit).map(drop))
    }

    /// There is no `range` for a page that lies wholly within it. Such a page is read once, so it
    /// passes the cache by. Those at the range's ends are what the next seek is likely to need.
    fn visit_under(
        &self,
        pointer: Pointer,
        range: Option<&KeyRange>,
        visit: &mut PairVisitor,
    ) -> Result<ControlFlow<()>, BackendError> {
        let file = &self.backend.file;
        let (cached, large, mut buffer);
        let page = if range.is_some() {
            cached = file.read_cached(pointer)?;
            cached.borrowed()
        } else if pointer.size() > PAGE {
            large = file.read(pointer)?;
            large.borrowed()
        } else {
            buffer = PageBuffer([0; PAGE]);
            file.read_into(pointer, Widths::default(), &mut buffer.0)?
        };
        let (start, end) =
            range.map_or((0, page.count), |it| (page.position(&it.start), page.position(&it.end)));
        if page.is_leaf() {
            return Ok((start..end).try_for_each(|index| visit(page.key(index), page.value(index))));
        }
        for index in start..=end {
            let range = range.filter(|_| index == start || index == end);
            if self.visit_under(page.child(index), range, visit)?.is_break() {
                return Ok(ControlFlow::Break(()));
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    /// Checks about `bytes` of pages on disk, in key order, starting with those that lead to `from`.
    /// Returns the key to go on from, or None at the end.
    pub fn verify(&self, from: &[u8], mut bytes: usize) -> Result<Option<Bytes>, BackendError> {
        self.root.map_or(Ok(None), |root| self.verify_under(root, from, &mut bytes))
    }

    fn verify_under(
        &self,
        pointer: Pointer,
        from: &[u8],
        bytes: &mut usize,
    ) -> Result<Option<Bytes>, BackendError> {
        *bytes = bytes.saturating_sub(pointer.size());
        let page = self.backend.file.read(pointer)?;
        for (index, child) in page.children().enumerate().skip(page.position(from)) {
            if let Some(next) = self.verify_under(child, from, bytes)? {
                return Ok(Some(next));
            }
            if *bytes == 0 && index < page.count {
                return Ok(Some(successor(page.key(index))));
            }
        }
        Ok(None)
    }

    /// The first key of a leaf that `choice` selects, and how many branches lie above that leaf.
    fn descend(&self, mut choice: u64) -> Result<(Bytes, usize), BackendError> {
        let (mut next, mut key) = (self.root, Bytes::new());
        let mut levels = 0_usize;
        while let Some(pointer) = next {
            let page = self.backend.file.read(pointer)?;
            let ways = page.count as u64 + 1;
            let way = choice % ways;
            (choice, key) = (choice / ways, Bytes::copy_from_slice(page.key(0)));
            next = page.children().nth(way as usize);
            levels += 1;
        }
        Ok((key, levels.saturating_sub(1)))
    }

    /// The first key of a leaf that is chosen by `random`.
    pub fn random_key(&self, random: u64) -> Result<Bytes, BackendError> {
        self.descend(random).map(|(key, _)| key)
    }

    /// The size of all its pages. A pointer gives its page's size, so only branches are read.
    pub fn size(&self) -> Result<u64, BackendError> {
        let (_, height) = self.descend(0)?;
        self.root.map_or(Ok(0), |root| self.size_under(root, height))
    }

    fn size_under(&self, pointer: Pointer, height: usize) -> Result<u64, BackendError> {
        let mut size = pointer.size() as u64;
        if height > 0 {
            for child in self.backend.file.read(pointer)?.children() {
                size += self.size_under(child, height - 1)?;
            }
        }
        Ok(size)
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        self.budget.fetch_add(*self.taken.get_mut(), Relaxed);
    }
}
