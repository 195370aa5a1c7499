//! The paths that a filter names, merged so that each object or list on the way is read once.

use std::collections::BTreeMap;

use super::field::{Field, Step, for_each_child};

/// A path's place in [`Paths`], and in the fields that [`Paths::find`] returns.
pub(super) type PathId = usize;

/// The value itself.
pub(super) const ROOT: PathId = 0;

/// A tree, in which a parent comes before its children.
pub(super) struct Paths(Vec<Children>);

#[derive(Default)]
struct Children {
    by_name: BTreeMap<String, PathId>,
    by_index: BTreeMap<usize, PathId>,
}

impl Paths {
    pub(super) fn new() -> Self {
        Self(vec![Children::default()])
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

    /// Where the one path of `chain` ends in this tree, if the tree has it.
    pub(super) fn end_of(&self, chain: &Self) -> Option<PathId> {
        chain.0.iter().try_fold(ROOT, |at, step| {
            match (step.by_name.keys().next(), step.by_index.keys().next()) {
                (Some(name), _) => self.0[at].by_name.get(name).copied(),
                (_, Some(index)) => self.0[at].by_index.get(index).copied(),
                _ => Some(at),
            }
        })
    }

    /// The field at each path, or `None` if what had to be read was not JSON.
    pub(super) fn find<'a>(&self, json: &'a [u8]) -> Option<Vec<Field<'a>>> {
        let mut fields = vec![Field::Null; self.0.len()];
        fields[ROOT] = Field::read(str::from_utf8(json).ok()?.trim_ascii())?;
        for (path, children) in self.0.iter().enumerate() {
            let parent = match fields[path] {
                Field::Object(json) if !children.by_name.is_empty() => json,
                Field::List(json) if !children.by_index.is_empty() => json,
                _ => continue,
            };
            let keep_if_named = |step: Step, json| {
                let child = match step {
                    Step::Name(name) => children.by_name.get(name),
                    Step::Index(index) => children.by_index.get(&index),
                };
                if let Some(child) = child {
                    fields[*child] = Field::read(json).unwrap_or(Field::Null);
                }
            };
            for_each_child(parent, keep_if_named).ok()?;
        }
        Some(fields)
    }
}
