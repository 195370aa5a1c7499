//! Which values of an item belong together, when it is grouped by a list or through one.
//!
//! Such an item is in the group of each element. Two values belong together unless their paths go
//! through different elements of one list. So `sum lines.qty` by `lines.sku` adds each line's
//! quantity to its own product, and `sum total` by `lines.sku` adds the sale's total to each.
//!
//! Places in the value are told by the addresses of their text, which ascend in the order in which
//! they are reached. So those within one element are found by a binary search.

use std::ops::Range;

use smallvec::SmallVec;

use crate::filter::{Field, Step, for_each_child};
use crate::{FieldPath, Result, limits};

/// A field that a path reaches. It is null where the path ends early, so each element of a list on
/// the way yields at least one.
pub(super) struct Reached<'a> {
    pub field: Field<'a>,
    address: usize,
    /// The lists that the path went through, from the outermost.
    through: Crossings,
}

type Crossings = SmallVec<[Crossing; 2]>;

#[derive(Clone)]
struct Crossing {
    list: usize,
    element: Range<usize>,
}

fn address(json: &str) -> usize {
    json.as_ptr().addr()
}

impl<'a> Reached<'a> {
    /// For what belongs to the item as a whole.
    pub fn alone(field: Field<'a>) -> Vec<Self> {
        vec![Self { field, address: 0, through: Crossings::new() }]
    }
}

/// Follows paths into one value.
pub(super) struct Unnester<'a> {
    value: &'a str,
    through: Crossings,
    reached: Vec<Reached<'a>>,
    /// How many fields all the paths have reached.
    count: usize,
}

impl<'a> Unnester<'a> {
    pub fn new(value: &'a [u8]) -> Self {
        let value = str::from_utf8(value).unwrap_or_default().trim_ascii();
        Self { value, through: Crossings::new(), reached: Vec::new(), count: 0 }
    }

    /// With `opens_list`, a list at the end of the path stands for its elements.
    pub fn reach(&mut self, path: &FieldPath, opens_list: bool) -> Result<Vec<Reached<'a>>> {
        if path.has_root() || self.value.starts_with('{') {
            self.follow(self.value, &Vec::from_iter(path.steps()), opens_list);
        } else {
            self.push(self.value, None);
        }
        limits::GROUPED_VALUES.check(self.count).map(|()| std::mem::take(&mut self.reached))
    }

    fn follow(&mut self, json: &'a str, steps: &[Step], opens_list: bool) {
        let is_list = json.starts_with('[');
        match steps {
            _ if self.count > limits::GROUPED_VALUES.max => {}
            [] if is_list && opens_list => self.cross(json, steps, false),
            [] => self.push(json, Field::read(json)),
            [Step::Name(_), ..] if is_list => self.cross(json, steps, opens_list),
            [wanted, rest @ ..] => {
                let mut found = None;
                // It fails for what is neither a list nor an object, and so has no children.
                let _ = for_each_child(json, |step, child| {
                    if step == *wanted {
                        found = Some(child);
                    }
                });
                match found {
                    Some(child) => self.follow(child, rest, opens_list),
                    None => self.push(json, None),
                }
            }
        }
    }

    fn cross(&mut self, list: &'a str, steps: &[Step], opens_list: bool) {
        let before = self.count;
        let _ = for_each_child(list, |_, json| {
            let element = address(json)..address(json) + json.len();
            self.through.push(Crossing { list: address(list), element });
            self.follow(json, steps, opens_list);
            self.through.pop();
        });
        if self.count == before {
            self.push(list, None);
        }
    }

    fn push(&mut self, json: &str, field: Option<Field<'a>>) {
        let (field, through) = (field.unwrap_or(Field::Null), self.through.clone());
        self.reached.push(Reached { field, address: address(json), through });
        self.count += 1;
    }
}

/// The positions of those among `reached` that belong with all of `chosen`.
pub(super) fn beside(reached: &[Reached], chosen: &[&Reached]) -> Range<usize> {
    let mut left = 0..reached.len();
    let first_from = |address| reached.partition_point(|it| it.address < address);
    for Crossing { list, element } in chosen.iter().flat_map(|it| &it.through) {
        let inside = first_from(element.start)..first_from(element.end);
        let crosses_too = |it: &Reached| it.through.iter().any(|it| it.list == *list);
        if reached[inside.clone()].first().is_some_and(crosses_too) {
            left = left.start.max(inside.start)..left.end.min(inside.end);
        }
    }
    left
}

/// Calls `visit` with each way to extend `chosen` by one field of each of `rest`, such that they
/// all belong together.
pub(super) fn for_each_combination<'r, 'a>(
    rest: &'r [Vec<Reached<'a>>],
    chosen: &mut Vec<&'r Reached<'a>>,
    visit: &mut dyn FnMut(&[&Reached]) -> Result<()>,
) -> Result<()> {
    let Some((next, rest)) = rest.split_first() else { return visit(chosen) };
    for position in beside(next, chosen) {
        chosen.push(&next[position]);
        for_each_combination(rest, chosen, visit)?;
        chosen.pop();
    }
    Ok(())
}
