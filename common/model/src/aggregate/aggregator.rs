//! Hash aggregation: each item is added to the tallies of its group, and the groups are sorted once
//! at the end.
//!
//! A group's key is the canonical JSON of its values, so equal values share a group however they
//! are written. An item costs one pass over its value and one lookup. It allocates nothing unless
//! it starts a group, or is grouped by a list.

use std::collections::{HashMap, HashSet};

use foldhash::fast::RandomState;
use jiff::tz::TimeZone;
use smallvec::{SmallVec, smallvec};

use super::bucket::find_zone;
use super::canonical::{as_json, order, push_json};
use super::group_by::{Source, Term};
use super::tally::{Progress, Tally, WrongType};
use super::unnest::{Reached, Unnester, beside, for_each_combination};
use super::{Aggregate, Aggregated, Group, ItemHeader, Measure};
use crate::filter::{Field, FieldReader, Kind, Mismatches};
use crate::{Error, FieldPath, Position, Result, event_name, limits, sort_by};

/// Follows each value in a group's key. Canonical JSON has none.
const SEPARATOR: u8 = b'\n';
/// What a count of items takes in place of a field.
const PRESENT: Field = Field::Bool(true);

/// The running state of an aggregate.
#[doc(hidden)]
pub struct Aggregator {
    plan: Plan,
    groups: Groups,
}

struct Plan {
    terms: Vec<Term>,
    measures: Vec<Measure>,
    zone: TimeZone,
    /// For each term and then each measure, the field that it reads.
    paths: Vec<Option<FieldPath>>,
    /// Reads those fields. None if there are none.
    reader: Option<FieldReader>,
    /// For each of the reader's fields, its position in `paths`.
    slots: Vec<usize>,
}

/// The groups are numbered in the order in which they were met.
struct Groups {
    numbers: HashMap<Box<[u8]>, usize, RandomState>,
    /// For each group, one for each measure.
    tallies: Vec<Tally>,
    /// The key that is being looked up.
    key: Vec<u8>,
    progress: Progress,
}

#[doc(hidden)]
impl Aggregator {
    pub fn new(aggregate: &Aggregate) -> Result<Self> {
        let terms = aggregate.group_by.clone().map(|it| it.0).unwrap_or_default();
        let (measures, whole) = (aggregate.measures(), "$".parse::<FieldPath>()?);
        let measured =
            |it: &Measure| it.reads_values().then(|| it.field.as_ref().unwrap_or(&whole).clone());
        let grouped = terms.iter().map(|term| term.field().cloned());
        let paths = Vec::from_iter(grouped.chain(measures.iter().map(measured)));
        let slots = Vec::from_iter((0..paths.len()).filter(|slot| paths[*slot].is_some()));
        let reader = (!slots.is_empty()).then(|| FieldReader::new(paths.iter().flatten()));
        let zone = aggregate.time_zone.as_deref().map_or(Ok(TimeZone::UTC), find_zone)?;
        let mut groups = Groups {
            numbers: HashMap::default(),
            tallies: Vec::new(),
            key: Vec::new(),
            progress: Progress::new(paths.len() > 1),
        };
        let plan = Plan { terms, measures, zone, paths, reader, slots };
        if plan.terms.is_empty() {
            // A total has a value even if nothing matches.
            groups.insert(&plan)?;
        }
        Ok(Self { plan, groups })
    }

    /// Whether the filter matches an item. Fails if that depends on a value of the wrong type.
    pub fn selects(filter: &Mismatches, item: &dyn ItemHeader, value: &[u8]) -> Result<bool> {
        filter.decide(value).or_else(|(path, field)| {
            let (other, wanted, mend) = match field.kind() {
                Kind::Text => ("a number", "number", "store them as numbers, as `import --number COL` does"),
                _ => ("text", "text", "leave out the quotes, or store them as text, as `import --text COL` does"),
            };
            Err(Error::invalid(format!(
                "the filter compares `{path}` with {other}, but {}; to take in such values, {mend}; \
                 to leave them out, add `and {path} is {wanted}`",
                WrongType::of(&field, item)?
            )))
        })
    }

    pub fn add(&mut self, item: &dyn ItemHeader, value: &[u8]) -> Result<()> {
        let Self { plan, groups } = self;
        groups.progress.items += 1;
        let terms = plan.terms.len();
        let mut fields: SmallVec<[Field; 6]> = smallvec![PRESENT; plan.paths.len()];
        let (mut keys_read, mut has_several_keys, mut crossed_list) = (0_u64, false, false);
        if let Some(reader) = &plan.reader {
            plan.slots.iter().for_each(|slot| fields[*slot] = Field::Null);
            crossed_list = reader.visit(value, |position, field| {
                let slot = plan.slots[position];
                if slot < terms {
                    has_several_keys |=
                        keys_read >> slot & 1 != 0 || matches!(field, Some(Field::List(_)));
                    keys_read |= 1 << slot;
                }
                fields[slot] = field.cloned().unwrap_or(Field::Null);
            });
            groups.progress.crossed_list |= crossed_list;
        }
        if has_several_keys {
            return groups.add_unnested(plan, item, value);
        }
        let group = groups.enter(plan, fields[..terms].iter(), item)?;
        let Some(reader) = plan.reader.as_ref().filter(|_| crossed_list) else {
            let mut values = fields[terms..].iter().enumerate();
            return values.try_for_each(|(at, field)| groups.add(plan, (group, at), field, item));
        };
        // Some measure has several values, and only its last was kept.
        let mut outcome = Ok(());
        reader.visit(value, |position, field| {
            if let (Some(at), Some(field), Ok(())) =
                (plan.slots[position].checked_sub(terms), field, &outcome)
            {
                outcome = groups.add(plan, (group, at), field, item);
            }
        });
        outcome?;
        let mut counts = (0..plan.measures.len()).filter(|at| plan.paths[terms + at].is_none());
        counts.try_for_each(|at| groups.add(plan, (group, at), &PRESENT, item))
    }

    pub fn finish(self, position: Position, index: Option<String>) -> Result<Aggregated> {
        let Self { plan, groups: Groups { numbers, tallies, progress, .. } } = self;
        let mut keys = vec![Box::<[u8]>::default(); numbers.len()];
        numbers.into_iter().for_each(|(key, number)| keys[number] = key);
        let (mut tallies, mut rows) = (tallies.into_iter(), Vec::with_capacity(keys.len()));
        for key in &keys {
            let values = plan.measures.iter().zip(&mut tallies).map(|(it, tally)| tally.finish(it));
            let value = match &mut values.collect::<Result<Vec<_>>>()?[..] {
                [only] => std::mem::take(only),
                several => format!("[{}]", several.join(",")),
            };
            let parts = str::from_utf8(key).unwrap_or_default().lines();
            let fields = Vec::from_iter(parts.filter_map(Field::read));
            let group = Group { group: plan.label(&fields), value };
            rows.push((fields, group));
        }
        sort_by(&mut rows, |(ours, a), (theirs, b)| {
            let first = ours.iter().zip(theirs).map(|(a, b)| order(a, b)).find(|it| it.is_ne());
            first.unwrap_or_else(|| a.group.cmp(&b.group))
        });
        let mut groups = Vec::from_iter(rows.into_iter().map(|(_, group)| group));
        let total = groups.pop_if(|_| plan.terms.is_empty());
        let value = total.map_or_else(|| "null".into(), |total| total.value);
        Ok(Aggregated { value, matched: progress.items, skipped: 0, position, index, groups })
    }
}

impl Plan {
    /// Appends a term's part of a group's key. `field` matters only if the term reads one.
    #[inline]
    fn push_key(
        &self,
        key: &mut Vec<u8>,
        term: &Term,
        field: &Field,
        item: &dyn ItemHeader,
    ) -> Result<()> {
        let own;
        let field = if matches!(term.source, Source::Field(_)) {
            field
        } else {
            own = header_field(term, item)?;
            &own
        };
        match term.bucket {
            Some(bucket) => match bucket.start(field, &self.zone) {
                Ok(start) => {
                    push_json(key, &start.map_or(Field::Null, |it| Field::Integer(it.into())))
                }
                Err(advice) => return Err(refuse(term, field, item, advice)),
            },
            None if matches!(field, Field::List(_) | Field::Object(_)) => {
                return Err(refuse(term, field, item, "group by what is inside it"));
            }
            None => push_json(key, field),
        }
        key.push(SEPARATOR);
        Ok(())
    }

    /// A group's values as a JSON list. In its key, a bucket is the number that it sorts by.
    fn label(&self, fields: &[Field]) -> String {
        let part = |(term, field): (&Term, &Field)| match (term.bucket, field) {
            (Some(bucket), Field::Integer(start)) => {
                format!("\"{}\"", bucket.label(*start as i64, &self.zone))
            }
            _ => as_json(field),
        };
        format!("[{}]", Vec::from_iter(self.terms.iter().zip(fields).map(part)).join(","))
    }
}

/// What a term that reads no field takes from an item.
fn header_field<'i>(term: &Term, item: &'i dyn ItemHeader) -> Result<Field<'i>> {
    if matches!(term.source, Source::Timestamp) {
        return Ok(Field::Integer(item.timestamp().as_micros().into()));
    }
    let (id, key) = item.name()?;
    Ok(match term.source {
        Source::Id => Field::Text(id),
        Source::Key => match str::from_utf8(key) {
            Ok(key) => Field::Text(key.into()),
            Err(_) => {
                let key = Field::Text(key.escape_ascii().to_string().into());
                return Err(refuse(term, &key, item, "a key must be UTF-8 to name a group"));
            }
        },
        _ => {
            event_name(key).map_or(Field::Null, |(time, _)| Field::Integer(time.as_micros().into()))
        }
    })
}

#[cold]
fn refuse(term: &Term, field: &Field, item: &dyn ItemHeader, advice: &str) -> Error {
    match WrongType::of(field, item) {
        Ok(wrong) => Error::invalid(format!("cannot group by `{}`: {wrong}; {advice}", term.text)),
        Err(error) => error,
    }
}

impl Groups {
    /// The number of the group that has these fields, which is started if it is new.
    #[inline]
    fn enter<'f, 'v: 'f>(
        &mut self,
        plan: &Plan,
        fields: impl Iterator<Item = &'f Field<'v>>,
        item: &dyn ItemHeader,
    ) -> Result<usize> {
        if plan.terms.is_empty() {
            return Ok(0);
        }
        self.key.clear();
        for (term, field) in plan.terms.iter().zip(fields) {
            plan.push_key(&mut self.key, term, field, item)?;
        }
        match self.numbers.get(&self.key[..]) {
            Some(number) => Ok(*number),
            None => self.insert(plan),
        }
    }

    /// Starts a group for the current key.
    fn insert(&mut self, plan: &Plan) -> Result<usize> {
        self.progress.hold(self.key.len() + plan.paths.len() * limits::ENVELOPE, 0)?;
        let number = self.numbers.len();
        self.numbers.insert(self.key[..].into(), number);
        self.tallies.extend(plan.measures.iter().map(Tally::new));
        Ok(number)
    }

    /// Adds a field to one measure of one group.
    #[inline]
    fn add(
        &mut self,
        plan: &Plan,
        (group, measure): (usize, usize),
        field: &Field,
        item: &dyn ItemHeader,
    ) -> Result<()> {
        let tally = &mut self.tallies[group * plan.measures.len() + measure];
        tally.add(&plan.measures[measure], field, item, &mut self.progress)
    }

    /// Adds an item that is in the group of each element of some list.
    #[inline(never)]
    fn add_unnested(&mut self, plan: &Plan, item: &dyn ItemHeader, value: &[u8]) -> Result<()> {
        let (mut unnester, mut reached) = (Unnester::new(value), Vec::new());
        for (slot, path) in plan.paths.iter().enumerate() {
            reached.push(match path {
                Some(path) => unnester.reach(path, slot < plan.terms.len())?,
                None => Reached::alone(PRESENT),
            });
        }
        let (keys, measured) = reached.split_at(plan.terms.len());
        // Two elements may name one group, and a value beside both counts once in it.
        let (mut added, mut offered) = (HashSet::with_hasher(RandomState::default()), 0);
        for_each_combination(keys, &mut Vec::new(), &mut |chosen| {
            let group = self.enter(plan, chosen.iter().map(|it| &it.field), item)?;
            for (measure, values) in measured.iter().enumerate() {
                for position in beside(values, chosen) {
                    offered += 1;
                    limits::GROUPED_VALUES.check(offered)?;
                    if added.insert((group, measure, position)) {
                        self.add(plan, (group, measure), &values[position].field, item)?;
                    }
                }
            }
            Ok(())
        })
    }
}
