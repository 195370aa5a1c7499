//! The paths that a filter names, merged so that each object or list on the way is read once.
//!
//! A name that follows a list applies to each of its elements, so one path can reach many fields.

use std::collections::BTreeMap;

use super::field::{Field, Step, for_each_child};
use crate::limits;

/// An index into [`Paths`].
pub(super) type PathId = usize;

/// The value itself, written `$`.
pub(super) const ROOT: PathId = 0;
/// Where a path without `$` starts: the value, if it is an object. It is never a list, so an index
/// of a plain name has one field for each item.
pub(super) const OBJECT: PathId = 1;

/// A tree, in which a parent comes before its children.
pub(super) struct Paths(Vec<Children>);

#[derive(Default)]
struct Children {
    by_name: BTreeMap<String, PathId>,
    by_index: BTreeMap<usize, PathId>,
}

impl Paths {
    pub(super) fn new() -> Self {
        Self(vec![Children::default(), Children::default()])
    }

    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn extend(&mut self, parent: PathId, step: Step) -> PathId {
        let unused = self.0.len();
        let children = &mut self.0[parent];
        let path = *match step {
            Step::Name(name) => children.by_name.entry(name.to_owned()).or_insert(unused),
            Step::Index(index) => children.by_index.entry(index).or_insert(unused),
        };
        if path == unused {
            self.0.push(Children::default());
        }
        path
    }

    /// The id in this tree of the single path in `chain`, if this tree has it.
    pub(super) fn end_of(&self, chain: &Self) -> Option<PathId> {
        let start = if chain.0[OBJECT].by_name.is_empty() { ROOT } else { OBJECT };
        chain.0.iter().try_fold(start, |at, step| {
            match (step.by_name.keys().next(), step.by_index.keys().next()) {
                (Some(name), _) => self.0[at].by_name.get(name).copied(),
                (_, Some(index)) => self.0[at].by_index.get(index).copied(),
                _ => Some(at),
            }
        })
    }

    /// Whether some name follows what could be a list.
    pub(super) fn may_cross_lists(&self) -> bool {
        self.0.iter().enumerate().any(|(path, it)| path != OBJECT && !it.by_name.is_empty())
    }

    /// Calls `visit` with each field that each path reaches, and then with `None` for each path
    /// that is missing from the value or from an element on its way. Returns whether any path went
    /// through a list, or `None` if the value is not JSON.
    pub(super) fn walk<'a>(
        &self,
        json: &'a [u8],
        visit: impl FnMut(PathId, Option<&Field<'a>>),
    ) -> Option<bool> {
        let value = Field::read(str::from_utf8(json).ok()?.trim_ascii())?;
        let slots = vec![Slot::default(); self.len()];
        let mut walk = Walk { paths: &self.0, slots, crossed_list: false, visit };
        walk.field(ROOT, &value, 0)?;
        let object = if matches!(value, Field::Object(_)) { &value } else { &Field::Null };
        walk.members(OBJECT, object, 0)?;
        for (path, children) in self.0.iter().enumerate() {
            if walk.slots[path].is_missing {
                (walk.visit)(path, None);
                for child in children.by_name.values().chain(children.by_index.values()) {
                    walk.slots[*child].is_missing = true;
                }
            }
        }
        Some(walk.crossed_list)
    }
}

struct Walk<'a, 'p, V> {
    paths: &'p [Children],
    /// One for each path.
    slots: Vec<Slot<'a>>,
    crossed_list: bool,
    visit: V,
}

#[derive(Clone, Default)]
struct Slot<'a> {
    /// Held until its parent has been read to the end, since the last of repeated names counts.
    json: Option<&'a str>,
    is_missing: bool,
}

impl<'a, V: FnMut(PathId, Option<&Field<'a>>)> Walk<'a, '_, V> {
    fn field(&mut self, path: PathId, field: &Field<'a>, depth: usize) -> Option<()> {
        (self.visit)(path, Some(field));
        self.members(path, field, depth)?;
        let by_index = &self.paths[path].by_index;
        if let Field::List(list) = field
            && !by_index.is_empty()
        {
            self.hold_children(path, list)?;
        }
        self.descend(by_index.values(), depth)
    }

    /// Follows the names under `path` into an object, or into each element of a list.
    fn members(&mut self, path: PathId, parent: &Field<'a>, depth: usize) -> Option<()> {
        let by_name = &self.paths[path].by_name;
        match parent {
            _ if depth > limits::JSON_DEPTH.max => return None,
            _ if by_name.is_empty() => return Some(()),
            Field::Object(object) => self.hold_children(path, object)?,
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
        self.descend(by_name.values(), depth)
    }

    fn hold_children(&mut self, path: PathId, parent: &'a str) -> Option<()> {
        let children = &self.paths[path];
        let hold_if_named = |step: Step, json| {
            let child = match step {
                Step::Name(name) => children.by_name.get(name),
                Step::Index(index) => children.by_index.get(&index),
            };
            if let Some(child) = child {
                self.slots[*child].json = Some(json);
            }
        };
        for_each_child(parent, hold_if_named).ok()
    }

    fn descend<'c>(
        &mut self,
        children: impl Iterator<Item = &'c PathId>,
        depth: usize,
    ) -> Option<()> {
        for &child in children {
            match self.slots[child].json.take() {
                Some(json) => self.field(child, &Field::read(json)?, depth + 1)?,
                None => self.slots[child].is_missing = true,
            }
        }
        Some(())
    }
}
