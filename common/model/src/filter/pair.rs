//! Tests of two fields: a comparison of one with the other, and the distance of the point that they
//! give.
//!
//! Both fields are read from the part of the value that their paths share. So in
//! `lines.sent < lines.qty` they come from the same line, and a latitude is never paired with the
//! longitude of another element.

use std::cmp::Ordering;

use smallvec::SmallVec;

use super::Operand;
use super::field::{Field, Kind, Step, for_each_child};
use super::paths::{PathId, Paths};
use crate::{limits, sort_by};

/// The Earth's mean radius, in metres.
const EARTH_RADIUS: f64 = 6_371_008.8;

pub(super) struct Pair {
    pub(super) operands: [Operand; 2],
    /// The part that both paths share, in the filter's tree. The test is given this field.
    pub(super) shared: PathId,
    /// The rest of each path, from there.
    rest: Paths,
    ends: [PathId; 2],
    /// Both go on with a name, so a list is taken one element at a time.
    is_by_element: bool,
    pub(super) relation: Relation,
    pub(super) ignores_case: bool,
}

pub(super) enum Relation {
    Equal,
    Order(fn(Ordering) -> bool),
    /// The fields are a latitude and a longitude, whose distance is compared with `metres`.
    Distance {
        from: Point,
        accepts: fn(Ordering) -> bool,
        metres: f64,
    },
}

/// In degrees.
#[derive(Clone, Copy)]
pub(super) struct Point {
    pub(super) latitude: f64,
    pub(super) longitude: f64,
}

/// The values of the two fields. Each has several if its own part of the path crosses a list.
type Sides<'a> = [SmallVec<[Field<'a>; 1]>; 2];

impl Pair {
    /// `chains` are the operands' paths, each of at least one step. Adds the shared part to `tree`.
    pub(super) fn new(
        operands: [Operand; 2],
        chains: [&Paths; 2],
        relation: Relation,
        tree: &mut Paths,
    ) -> Self {
        let steps = chains.map(|chain| Vec::from_iter(chain.steps()));
        let alike = steps[0].iter().zip(&steps[1]).take_while(|(a, b)| a == b).count();
        let len = alike.min(steps[0].len() - 1).min(steps[1].len() - 1);
        let from_root = chains[0].has_root();
        let shared = tree.add(from_root || len == 0, steps[0][..len].iter().copied());
        let are_names = steps.iter().all(|steps| matches!(steps[len], Step::Name(_)));
        let mut rest = Paths::new();
        let ends = steps.map(|steps| rest.add(!are_names, steps[len..].iter().copied()));
        let is_by_element = are_names && (from_root || len > 0);
        Self { operands, shared, rest, ends, is_by_element, relation, ignores_case: false }
    }

    pub(super) fn holds(&self, shared: &Field) -> bool {
        self.any(shared, 0, &mut |sides| {
            if self.ignores_case {
                sides.iter_mut().flatten().for_each(Field::fold_case);
            }
            let [left, right] = sides;
            self.relation.holds(left, right)
        })
    }

    /// A text that spells a number where a number is needed, and its operand.
    pub(super) fn number_as_text(&self, shared: &Field) -> Option<(&Operand, Field<'static>)> {
        let mut found = None;
        self.any(shared, 0, &mut |sides| {
            found = (0..2_usize).find_map(|side| {
                let text = sides[side].iter().find(|it| it.number_in_text().is_some())?;
                let needs_number = matches!(self.relation, Relation::Distance { .. })
                    || sides[1 - side].iter().any(|it| it.kind() == Kind::Number);
                Some((&self.operands[side], text.to_scalar().filter(|_| needs_number)?))
            });
            found.is_some()
        });
        found
    }

    /// Whether `test` passes for the shared field or, if that is a list, for one of its elements.
    fn any<'a>(
        &self,
        shared: &Field<'a>,
        depth: usize,
        test: &mut dyn FnMut(&mut Sides<'a>) -> bool,
    ) -> bool {
        let json = match *shared {
            _ if depth > limits::JSON_DEPTH.max => return false,
            Field::List(list) if self.is_by_element => {
                let (mut is_empty, mut passes) = (true, false);
                let element = |_: Step, json: &'a str| {
                    is_empty = false;
                    if !passes && let Some(element) = Field::read(json) {
                        passes = self.any(&element, depth + 1, test);
                    }
                };
                for_each_child(list, element).ok();
                if !is_empty {
                    return passes;
                }
                "null"
            }
            Field::List(json) | Field::Object(json) => json,
            _ => "null",
        };
        let mut sides: Sides<'a> = Default::default();
        let read = self.rest.walk(json.as_bytes(), |path, field| {
            for (side, _) in sides.iter_mut().zip(self.ends).filter(|(_, end)| *end == path) {
                side.push(field.cloned().unwrap_or(Field::Null));
            }
        });
        read.is_some() && test(&mut sides)
    }
}

impl Relation {
    /// Whether it holds of some value on the left and some value on the right.
    fn holds(&self, left: &[Field], right: &mut [Field]) -> bool {
        // Sorting one side keeps two long lists from taking the product of their lengths.
        sort_by(right, |a, b| a.total_order(b));
        match *self {
            Self::Equal => {
                left.iter().any(|ours| right.binary_search_by(|it| it.total_order(ours)).is_ok())
            }
            Self::Order(accepts) => left.iter().filter(|it| it.kind() != Kind::Null).any(|ours| {
                let start = right.partition_point(|it| it.kind() < ours.kind());
                let end = right.partition_point(|it| it.kind() <= ours.kind());
                let extremes = [right[start..end].first(), right[start..end].last()];
                extremes.into_iter().flatten().any(|it| ours.compare(it).is_some_and(accepts))
            }),
            Self::Distance { from, accepts, metres } => Point::of(left, right)
                .and_then(|point| point.metres_to(from).partial_cmp(&metres))
                .is_some_and(accepts),
        }
    }
}

impl Point {
    fn of(latitudes: &[Field], longitudes: &[Field]) -> Option<Self> {
        let ([latitude], [longitude]) = (latitudes, longitudes) else { return None };
        let latitude = latitude.float().filter(|degrees| degrees.abs() <= 90.0)?;
        Some(Self { latitude, longitude: longitude.float().filter(|it| it.is_finite())? })
    }

    /// The great-circle distance, by the haversine formula.
    fn metres_to(self, other: Self) -> f64 {
        let haversine = |degrees: f64| (degrees.to_radians() / 2.0).sin().powi(2);
        let widths = self.latitude.to_radians().cos() * other.latitude.to_radians().cos();
        let of_angle = haversine(self.latitude - other.latitude)
            + widths * haversine(self.longitude - other.longitude);
        2.0 * EARTH_RADIUS * of_angle.sqrt().min(1.0).asin()
    }

    /// The latitudes between which every point within `metres` lies, with room for rounding.
    pub(super) fn latitudes_within(self, metres: f64) -> [f64; 2] {
        let degrees = (metres.max(0.0) / EARTH_RADIUS).to_degrees() + 1e-5;
        [(self.latitude - degrees).max(-90.0), (self.latitude + degrees).min(90.0)]
    }
}
