//! Several paths, merged into a tree so that each object or list on the way is read once.
//!
//! A name that follows a list applies to each of its elements, so one path can reach many fields.
//! Most trees are a few plain names. Those are read by one loop over the value's members.

use smallvec::{SmallVec, smallvec};

use super::field::{Field, Step, for_each_child};
use super::syntax;
use crate::limits;

/// An index into [`Paths`].
pub(super) type PathId = usize;

/// The value itself, written `$`.
const ROOT: PathId = 0;
/// Where a path without `$` starts: the value, if it is an object. It is never a list, so an index
/// of a plain name has one field for each item.
pub(super) const OBJECT: PathId = 1;

/// Up to this many names are compared one by one, and their values held in an array.
const FEW: usize = 8;

/// A tree, in which a parent comes before its children.
pub(super) struct Paths {
    nodes: Vec<Children>,
    /// Whether any path starts with `$`.
    has_root: bool,
}

/// Both lists are sorted.
#[derive(Default)]
struct Children {
    by_name: Vec<(Box<str>, PathId)>,
    by_index: Vec<(usize, PathId)>,
}

impl Children {
    /// The position of a name in `by_name`.
    #[inline]
    fn position(&self, name: &[u8]) -> Option<usize> {
        if self.by_name.len() > FEW {
            return self.by_name.binary_search_by(|(it, _)| it.as_bytes().cmp(name)).ok();
        }
        // The length and the first byte settle most comparisons without a call.
        self.by_name.iter().position(|(it, _)| {
            let it = it.as_bytes();
            it.len() == name.len() && it.first() == name.first() && it == name
        })
    }

    fn child(&self, step: Step) -> Option<PathId> {
        match step {
            Step::Name(name) => self.position(name.as_bytes()).map(|at| self.by_name[at].1),
            Step::Index(index) => {
                let at = self.by_index.binary_search_by_key(&index, |(it, _)| *it).ok()?;
                Some(self.by_index[at].1)
            }
        }
    }

    fn named(&self) -> impl Iterator<Item = PathId> {
        self.by_name.iter().map(|(_, child)| *child)
    }

    fn indexed(&self) -> impl Iterator<Item = PathId> {
        self.by_index.iter().map(|(_, child)| *child)
    }
}

impl Paths {
    pub(super) fn new() -> Self {
        Self { nodes: vec![Children::default(), Children::default()], has_root: false }
    }

    pub(super) fn len(&self) -> usize {
        self.nodes.len()
    }

    /// Adds the path `$`.
    pub(super) fn root(&mut self) -> PathId {
        self.has_root = true;
        ROOT
    }

    pub(super) fn has_root(&self) -> bool {
        self.has_root
    }

    pub(super) fn extend(&mut self, parent: PathId, step: Step) -> PathId {
        if let Some(path) = self.nodes[parent].child(step) {
            return path;
        }
        let path = self.nodes.len();
        let Children { by_name, by_index } = &mut self.nodes[parent];
        match step {
            Step::Name(name) => {
                let at = by_name.partition_point(|(it, _)| &**it < name);
                by_name.insert(at, (name.into(), path));
            }
            Step::Index(index) => {
                let at = by_index.partition_point(|(it, _)| *it < index);
                by_index.insert(at, (index, path));
            }
        }
        self.nodes.push(Children::default());
        path
    }

    /// Adds a path, which starts with `$` if `from_root`.
    pub(super) fn add<'s>(
        &mut self,
        from_root: bool,
        steps: impl Iterator<Item = Step<'s>>,
    ) -> PathId {
        let start = if from_root { self.root() } else { OBJECT };
        steps.fold(start, |parent, step| self.extend(parent, step))
    }

    /// The steps of a tree that has a single path.
    pub(super) fn steps(&self) -> impl Iterator<Item = Step<'_>> {
        self.nodes.iter().filter_map(|node| {
            let name = node.by_name.first().map(|(name, _)| Step::Name(name));
            name.or_else(|| node.by_index.first().map(|(index, _)| Step::Index(*index)))
        })
    }

    /// The id in this tree of the single path in `chain`, if this tree has it.
    pub(super) fn end_of(&self, chain: &Self) -> Option<PathId> {
        let start = if chain.has_root { ROOT } else { OBJECT };
        chain.steps().try_fold(start, |at, step| self.nodes[at].child(step))
    }

    /// Whether some name follows what could be a list.
    pub(super) fn may_cross_lists(&self) -> bool {
        self.nodes.iter().enumerate().any(|(path, it)| path != OBJECT && !it.by_name.is_empty())
    }

    /// Calls `visit` with each field that each path reaches, and once with `None` for each path
    /// that is missing from the value or from an element on its way. Returns whether any path went
    /// through a list, or `None` if the value turns out not to be JSON.
    #[inline]
    pub(super) fn walk<'a>(
        &self,
        json: &'a [u8],
        mut visit: impl FnMut(PathId, Option<&Field<'a>>),
    ) -> Option<bool> {
        let names = &self.nodes[OBJECT].by_name;
        let is_flat = !self.has_root && names.len() <= FEW && self.len() == names.len() + 2;
        if !is_flat || json.first() != Some(&b'{') {
            return self.walk_tree(json, &mut visit);
        }
        let mut found = [None; FEW];
        self.find_members(json, &mut found)?;
        for ((_, path), json) in names.iter().zip(&found) {
            let field = match *json {
                Some(json) => Some(Field::from_bytes(json)?),
                None => None,
            };
            visit(*path, field.as_ref());
        }
        Some(false)
    }

    /// Reads the object to its end, since the last of repeated names counts.
    fn find_members<'a>(
        &self,
        object: &'a [u8],
        found: &mut [Option<&'a [u8]>; FEW],
    ) -> Option<()> {
        let wanted = &self.nodes[OBJECT];
        syntax::members(object, |name, value| {
            if let Some(at) = wanted.position(name) {
                found[at] = Some(&object[value]);
            }
        })
    }

    fn walk_tree<'a>(&self, json: &'a [u8], visit: Visit<'a, '_>) -> Option<bool> {
        let value = Field::from_bytes(json.trim_ascii())?;
        let slots = smallvec![Slot::default(); self.len()];
        let mut walk = Walk { paths: &self.nodes, slots, crossed_list: false, visit };
        walk.field(ROOT, &value, 0)?;
        let object = if matches!(value, Field::Object(_)) { &value } else { &Field::Null };
        walk.members(OBJECT, object, 0)?;
        for (path, children) in self.nodes.iter().enumerate() {
            if walk.slots[path].is_missing {
                (walk.visit)(path, None);
                for child in children.named().chain(children.indexed()) {
                    walk.slots[child].is_missing = true;
                }
            }
        }
        Some(walk.crossed_list)
    }
}

type Visit<'a, 'v> = &'v mut dyn FnMut(PathId, Option<&Field<'a>>);

struct Walk<'a, 'p, 'v> {
    paths: &'p [Children],
    /// One for each path.
    slots: SmallVec<[Slot<'a>; 16]>,
    crossed_list: bool,
    visit: Visit<'a, 'v>,
}

#[derive(Clone, Default)]
struct Slot<'a> {
    /// Held until its parent has been read to the end, since the last of repeated names counts.
    json: Option<&'a str>,
    is_missing: bool,
}

impl<'a> Walk<'a, '_, '_> {
    fn field(&mut self, path: PathId, field: &Field<'a>, depth: usize) -> Option<()> {
        (self.visit)(path, Some(field));
        self.members(path, field, depth)?;
        let children = &self.paths[path];
        if let Field::List(list) = *field
            && !children.by_index.is_empty()
        {
            syntax::elements(list.as_bytes(), &mut |index, value| {
                if let Some(child) = children.child(Step::Index(index)) {
                    self.slots[child].json = list.get(value);
                }
            })?;
        }
        self.descend(children.indexed(), depth)
    }

    /// Follows the names under `path` into an object, or into each element of a list.
    fn members(&mut self, path: PathId, parent: &Field<'a>, depth: usize) -> Option<()> {
        let children = &self.paths[path];
        match *parent {
            _ if depth > limits::JSON_DEPTH.max => return None,
            _ if children.by_name.is_empty() => return Some(()),
            Field::Object(object) => syntax::members(object.as_bytes(), |name, value| {
                if let Some(at) = children.position(name) {
                    self.slots[children.by_name[at].1].json = object.get(value);
                }
            })?,
            Field::List(list) => {
                let (mut is_empty, mut read) = (true, Some(()));
                let element = |_: Step, json| {
                    is_empty = false;
                    read = read.and_then(|()| self.members(path, &Field::read(json)?, depth + 1));
                };
                for_each_child(list, element).ok()?;
                self.crossed_list = true;
                if !is_empty {
                    return read;
                }
            }
            _ => {}
        }
        self.descend(children.named(), depth)
    }

    fn descend(&mut self, children: impl Iterator<Item = PathId>, depth: usize) -> Option<()> {
        for child in children {
            match self.slots[child].json.take() {
                Some(json) => self.field(child, &Field::read(json)?, depth + 1)?,
                None => self.slots[child].is_missing = true,
            }
        }
        Some(())
    }
}
