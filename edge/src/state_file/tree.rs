//! The B-tree of rows at one commit, read straight from the file.
//!
//! redb has one cache for all pages. When the rows outgrow it, each leaf that a get reads costs an
//! allocation and an eviction, and pushes out branches, which then cost a second read. A [`Tree`]
//! keeps only branches, linked by pointers that need no lock. A get then costs one read of a leaf,
//! onto the stack, and one checksum. The operating system's cache has the leaves, and the row cache
//! has the rows that are read often.
//!
//! Pages never change while a snapshot holds them, so nothing here is ever invalidated. Each commit
//! starts with no branches, and reads the ones that it needs again.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use foreshore_model::prefetch;
use foreshore_state::keys::successor;
use redb::BackendError;
use smallvec::SmallVec;

use super::checked::CheckedFile;
use super::format::{PAGE, Page, Pointer, Widths};

/// The bytes that the trees of one file may still take for branches.
pub type BranchBudget = Arc<AtomicUsize>;

/// It is valid only while one of redb's read transactions holds the same commit.
pub struct Tree {
    file: Arc<CheckedFile>,
    root: Option<Node>,
    budget: BranchBudget,
    /// What this tree has taken from `budget`.
    taken: AtomicUsize,
}

pub enum Lookup<T> {
    Found(T),
    Absent,
    /// The way leads through a large page, which is worth redb's caching.
    LargePage,
}

struct Node {
    pointer: Pointer,
    branch: OnceLock<Box<Branch>>,
}

impl From<Pointer> for Node {
    fn from(pointer: Pointer) -> Self {
        Self { pointer, branch: OnceLock::new() }
    }
}

/// A branch, arranged so that a search touches few of the processor's cache lines.
struct Branch {
    /// What all its keys start with.
    prefix: SmallVec<[u8; 32]>,
    /// The [`head`] of each key's rest. These decide most searches.
    heads: Box<[u64]>,
    /// The rests, end to end, and the range of each.
    rests: Box<[u8]>,
    ranges: Box<[(u16, u16)]>,
    children: Box<[Node]>,
}

/// The first eight bytes, as a number. Where two heads differ, they sort as the keys do.
fn head(key: &[u8]) -> u64 {
    let (mut head, len) = ([0; 8], key.len().min(8));
    head[..len].copy_from_slice(&key[..len]);
    u64::from_be_bytes(head)
}

impl Branch {
    /// `page` is no longer than [`PAGE`].
    fn new(page: &Page) -> Self {
        let (first, last) = (page.key(0), page.key(page.count - 1));
        let shared = first.iter().zip(last).take_while(|(a, b)| a == b).count();
        let rests = Vec::from_iter((0..page.count).map(|index| &page.key(index)[shared..]));
        let ranges = rests.iter().scan(0, |end, rest| {
            let start = std::mem::replace(end, *end + rest.len() as u16);
            Some((start, *end))
        });
        Self {
            prefix: first[..shared].into(),
            heads: rests.iter().map(|rest| head(rest)).collect(),
            ranges: ranges.collect(),
            rests: rests.concat().into(),
            children: page.children().map(Node::from).collect(),
        }
    }

    fn bytes(&self) -> usize {
        let keys = self.prefix.len() + size_of_val(&*self.heads) + self.rests.len();
        size_of::<Self>() + keys + size_of_val(&*self.ranges) + size_of_val(&*self.children)
    }

    fn child_for(&self, key: &[u8]) -> &Node {
        prefetch(&self.heads);
        let Some(rest) = key.strip_prefix(&*self.prefix) else {
            return &self.children[if key < &*self.prefix { 0 } else { self.heads.len() }];
        };
        let sought = head(rest);
        let mut index = self.heads.partition_point(|head| *head < sought);
        if self.heads.get(index) == Some(&sought) {
            let is_less = |&(start, end): &(u16, u16)| &self.rests[start.into()..end.into()] < rest;
            index += self.ranges[index..].partition_point(is_less);
        }
        &self.children[index]
    }
}

impl Tree {
    /// The tree of the file's last commit. No write may be running.
    pub fn new(file: &Arc<CheckedFile>, budget: &BranchBudget) -> Result<Self, BackendError> {
        let root = file.rows_root()?.map(Node::from);
        Ok(Self { file: file.clone(), root, budget: budget.clone(), taken: AtomicUsize::new(0) })
    }

    /// Passes the value stored for `key` to `found`.
    pub fn get<T>(
        &self,
        key: &[u8],
        found: impl FnOnce(&[u8]) -> T,
    ) -> Result<Lookup<T>, BackendError> {
        let Some(root) = &self.root else { return Ok(Lookup::Absent) };
        // Below a branch that there was no room for, there is a pointer and no node.
        let (mut node, mut pointer, mut buffer) = (Some(root), root.pointer, [0; PAGE]);
        loop {
            while let Some(branch) = node.and_then(|node| node.branch.get()) {
                let child = branch.child_for(key);
                (node, pointer) = (Some(child), child.pointer);
            }
            if pointer.size() > PAGE {
                return Ok(Lookup::LargePage);
            }
            let page = self.file.read_page(pointer, Widths::default(), &mut buffer)?;
            if page.is_leaf() {
                return Ok(page.find(key).map(found).map_or(Lookup::Absent, Lookup::Found));
            }
            if !node.is_some_and(|node| self.keep(node, &page)) {
                (node, pointer) = (None, page.child(page.position(key)));
            }
        }
    }

    /// Gives `node` its branch, if the budget has room.
    fn keep(&self, node: &Node, page: &Page) -> bool {
        if self.budget.load(Relaxed) < PAGE {
            return false;
        }
        let branch = Branch::new(page);
        let bytes = branch.bytes();
        let taking = self.budget.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(bytes));
        if taking.is_ok() {
            self.taken.fetch_add(bytes, Relaxed);
            node.branch.get_or_init(|| Box::new(branch));
        }
        taking.is_ok()
    }

    fn with_page<T>(
        &self,
        pointer: Pointer,
        visit: impl FnOnce(Page) -> Result<T, BackendError>,
    ) -> Result<T, BackendError> {
        visit(self.file.read_page(pointer, Widths::default(), &mut vec![0; pointer.size()])?)
    }

    /// Checks about `bytes` of pages on disk, in key order, starting with those that lead to `from`.
    /// Returns the key to go on from, or None at the end.
    pub fn verify(&self, from: &[u8], mut bytes: usize) -> Result<Option<Bytes>, BackendError> {
        self.root.as_ref().map_or(Ok(None), |it| self.verify_under(it.pointer, from, &mut bytes))
    }

    fn verify_under(
        &self,
        pointer: Pointer,
        from: &[u8],
        bytes: &mut usize,
    ) -> Result<Option<Bytes>, BackendError> {
        *bytes = bytes.saturating_sub(pointer.size());
        self.with_page(pointer, |page| {
            for (index, child) in page.children().enumerate().skip(page.position(from)) {
                if let Some(next) = self.verify_under(child, from, bytes)? {
                    return Ok(Some(next));
                }
                if *bytes == 0 && index < page.count {
                    return Ok(Some(successor(page.key(index))));
                }
            }
            Ok(None)
        })
    }

    /// The first key of a leaf that `choice` selects, and how many branches lie above that leaf.
    fn descend(&self, mut choice: u64) -> Result<(Bytes, usize), BackendError> {
        let (mut next, mut key) = (self.root.as_ref().map(|root| root.pointer), Bytes::new());
        let mut levels = 0_usize;
        while let Some(pointer) = next {
            next = self.with_page(pointer, |page| {
                let ways = page.count as u64 + 1;
                let way = choice % ways;
                (choice, key) = (choice / ways, Bytes::copy_from_slice(page.key(0)));
                Ok(page.children().nth(way as usize))
            })?;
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
        self.root.as_ref().map_or(Ok(0), |root| self.size_under(root.pointer, height))
    }

    fn size_under(&self, pointer: Pointer, height: usize) -> Result<u64, BackendError> {
        let below: u64 = match height {
            0 => 0,
            _ => self.with_page(pointer, |page| {
                page.children().map(|child| self.size_under(child, height - 1)).sum()
            })?,
        };
        Ok(pointer.size() as u64 + below)
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        self.budget.fetch_add(*self.taken.get_mut(), Relaxed);
    }
}
