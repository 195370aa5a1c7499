//! One statistic of one group, as far as the items have been read.

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::fmt;

use super::canonical::{as_json, order};
use super::sum::Sum;
use super::{ItemHeader, Measure, Statistic};
use crate::filter::{Field, Kind, MOST_DIGITS, for_each_child};
use crate::{Error, Result, limits, sort_by};

/// How much of a value an error shows.
const SHOWN_CHARS: usize = 40;

/// What all the tallies of an aggregate share.
#[derive(Default)]
pub(super) struct Progress {
    /// How many items have been added, the current one included.
    pub items: u64,
    /// Whether any path has gone through a list.
    pub crossed_list: bool,
    /// Whether [`limits::GROUPS`] applies. One statistic with no groups keeps only one value.
    is_limited: bool,
    bytes: usize,
    distinct_bytes: usize,
}

impl Progress {
    pub fn new(is_limited: bool) -> Self {
        Self { is_limited, ..Self::default() }
    }

    /// Counts memory that takes the place of `freed` bytes.
    pub fn hold(&mut self, bytes: usize, freed: usize) -> Result<()> {
        self.bytes = self.bytes + bytes - freed;
        if !self.is_limited || self.bytes <= limits::GROUPS.max {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "too many groups: the {}; group by fewer fields or by longer buckets, or narrow the \
             scope or the filter",
            limits::GROUPS.exceeded().message()
        )))
    }
}

/// Counts items, each once however many values it has.
#[derive(Default)]
pub(super) struct Counter {
    items: u64,
    /// The value of [`Progress::items`] when it last counted.
    last: u64,
}

impl Counter {
    #[inline]
    fn count(&mut self, progress: &Progress) {
        self.items += u64::from(self.last != progress.items);
        self.last = progress.items;
    }
}

pub(super) enum Tally {
    Count(Counter),
    Distinct(BTreeSet<String>),
    Sum(Sum),
    Extreme(Extreme),
}

const _: () = assert!(size_of::<Tally>() <= limits::ENVELOPE, "a group is charged this for each");

/// The least or greatest so far. To have both a number and a text is an error.
#[derive(Default)]
pub(super) struct Extreme {
    number: Option<Field<'static>>,
    texts: Option<Box<Texts>>,
}

#[derive(Default)]
struct Texts {
    best: Option<Field<'static>>,
    /// The item that has it, as an error names it.
    item: String,
    /// The extreme of the texts, read as numbers.
    best_number: Option<Field<'static>>,
    /// How many spell a number, and how many others are not blank.
    numeric: u64,
    other: u64,
}

/// A value that an aggregate cannot use, and where it is.
pub(super) struct WrongType {
    kind: Kind,
    json: String,
    item: String,
}

impl Tally {
    pub fn new(measure: &Measure) -> Self {
        match measure.statistic {
            Statistic::Count => Self::Count(Counter::default()),
            Statistic::Distinct => Self::Distinct(BTreeSet::new()),
            Statistic::Sum | Statistic::Avg => Self::Sum(Sum::default()),
            Statistic::Min | Statistic::Max => Self::Extreme(Extreme::default()),
        }
    }

    #[inline]
    pub fn add(
        &mut self,
        measure: &Measure,
        field: &Field,
        item: &dyn ItemHeader,
        progress: &mut Progress,
    ) -> Result<()> {
        match self {
            _ if matches!(field, Field::Null) => {}
            Self::Count(counter) => counter.count(progress),
            Self::Distinct(values) => add_distinct(values, field, progress)?,
            Self::Sum(sum) => {
                let was_large = sum.is_large();
                if !sum.add(field) {
                    return Err(WrongType::of(field, item)?.refuse(measure, progress, false));
                }
                if sum.is_large() != was_large {
                    progress.hold(2 * MOST_DIGITS, 0)?;
                }
            }
            Self::Extreme(extreme) => extreme.add(measure, field, item, progress)?,
        }
        Ok(())
    }

    /// Its value, as JSON.
    pub fn finish(self, measure: &Measure) -> Result<String> {
        match self {
            Self::Count(counter) => Ok(counter.items.to_string()),
            Self::Distinct(values) => Ok(in_order(&values)),
            Self::Sum(sum) if measure.statistic == Statistic::Avg => sum.average(),
            Self::Sum(sum) => sum.total(),
            Self::Extreme(Extreme { texts: Some(texts), .. }) => texts.finish(measure),
            Self::Extreme(Extreme { number, .. }) => Ok(as_json(&number.unwrap_or(Field::Null))),
        }
    }
}

fn add_distinct(
    values: &mut BTreeSet<String>,
    field: &Field,
    progress: &mut Progress,
) -> Result<()> {
    let mut add = |field: &Field| {
        // The limit also holds within one item, which can have any number of values.
        if field.kind() != Kind::Null && progress.distinct_bytes <= limits::DISTINCT.max {
            let json = as_json(field);
            let bytes = json.len() + limits::ENVELOPE;
            progress.distinct_bytes += if values.insert(json) { bytes } else { 0 };
        }
    };
    match field {
        Field::List(list) => {
            for_each_child(list, |_, json| Field::read(json).iter().for_each(&mut add))?;
        }
        _ => add(field),
    }
    limits::DISTINCT.check(progress.distinct_bytes)
}

fn in_order(values: &BTreeSet<String>) -> String {
    let mut fields =
        Vec::from_iter(values.iter().filter_map(|json| Some((Field::read(json)?, &**json))));
    sort_by(&mut fields, |(a, _), (b, _)| order(a, b));
    format!("[{}]", Vec::from_iter(fields.iter().map(|(_, json)| *json)).join(","))
}

impl Extreme {
    fn add(
        &mut self,
        measure: &Measure,
        field: &Field,
        item: &dyn ItemHeader,
        progress: &mut Progress,
    ) -> Result<()> {
        let wanted =
            if measure.statistic == Statistic::Min { Ordering::Less } else { Ordering::Greater };
        match field.kind() {
            Kind::Number => {
                offer(&mut self.number, field, wanted, progress)?;
            }
            Kind::Text => {
                if self.texts.is_none() {
                    progress.hold(2 * limits::ENVELOPE, 0)?;
                }
                self.texts.get_or_insert_default().add(field, item, wanted, progress)?;
            }
            _ => {
                let has_texts = self.texts.is_some();
                return Err(WrongType::of(field, item)?.refuse(measure, progress, has_texts));
            }
        }
        match (&self.number, &self.texts) {
            (Some(_), Some(texts)) => Err(texts.wrong_type().refuse(measure, progress, false)),
            _ => Ok(()),
        }
    }
}

/// Keeps `field` if it is the best so far, and returns whether it is.
fn offer(
    best: &mut Option<Field<'static>>,
    field: &Field,
    wanted: Ordering,
    progress: &mut Progress,
) -> Result<bool> {
    let heap_bytes = |field: &Field| match field {
        Field::Decimal(_, text) | Field::Text(text) => text.len(),
        _ => 0,
    };
    let is_best = best.as_ref().is_none_or(|best| field.compare(best) == Some(wanted));
    if is_best {
        progress.hold(heap_bytes(field), best.as_ref().map_or(0, heap_bytes))?;
        *best = field.to_scalar();
    }
    Ok(is_best)
}

impl Texts {
    fn add(
        &mut self,
        text: &Field,
        item: &dyn ItemHeader,
        wanted: Ordering,
        progress: &mut Progress,
    ) -> Result<()> {
        if offer(&mut self.best, text, wanted, progress)? {
            let item = describe(item)?;
            progress.hold(item.len(), self.item.len())?;
            self.item = item;
        }
        match text.number_in_text() {
            Some(number) => {
                offer(&mut self.best_number, &number, wanted, progress)?;
                self.numeric += 1;
            }
            None if matches!(text, Field::Text(text) if text.trim().is_empty()) => {}
            None => self.other += 1,
        }
        Ok(())
    }

    fn best(&self) -> &Field<'static> {
        self.best.as_ref().unwrap_or(&Field::Null)
    }

    fn wrong_type(&self) -> WrongType {
        WrongType::new(self.best(), self.item.clone())
    }

    /// Of `"5"` and `"100"` the greater text is the lesser number, and either could be meant.
    fn finish(&self, measure: &Measure) -> Result<String> {
        let is_ambiguous = |number: &&Field| {
            self.other <= self.numeric
                && !self.best().number_in_text().is_some_and(|it| it.equals(number))
        };
        let Some(number) = self.best_number.as_ref().filter(is_ambiguous) else {
            return Ok(as_json(self.best()));
        };
        let advice = format!(
            "the field holds numbers stored as text, and as numbers the answer is {}; store them \
             as numbers, as `import --number COL` does",
            as_json(number)
        );
        Err(self.wrong_type().refuse_with(measure, &advice))
    }
}

fn describe(item: &dyn ItemHeader) -> Result<String> {
    let (id, key) = item.name()?;
    Ok(match key {
        [] => format!("id {id:?}"),
        _ => format!("id {id:?} and key {:?}", String::from_utf8_lossy(key)),
    })
}

fn path_of(measure: &Measure) -> String {
    measure.field.as_ref().map_or_else(|| "$".into(), ToString::to_string)
}

impl WrongType {
    fn new(field: &Field, item: String) -> Self {
        let whole = as_json(field);
        let mut json = format!("{whole:.SHOWN_CHARS$}");
        json += if json.len() < whole.len() { "…" } else { "" };
        Self { kind: field.kind(), json, item }
    }

    #[cold]
    pub fn of(field: &Field, item: &dyn ItemHeader) -> Result<Self> {
        describe(item).map(|item| Self::new(field, item))
    }

    #[cold]
    fn refuse(&self, measure: &Measure, progress: &Progress, has_only_texts: bool) -> Error {
        let path = path_of(measure);
        let crossed_list =
            progress.crossed_list && measure.field.as_ref().is_some_and(|it| it.may_cross_lists());
        let advice = match self.kind {
            Kind::Number => {
                format!("a sum takes numbers of at most {MOST_DIGITS} digits, written out in full")
            }
            // Other elements of the same item may be numbers, so `is number` would keep it.
            kind if crossed_list => {
                format!("to leave such items out, add the filter `{path} is not {}`", kind.name())
            }
            _ if has_only_texts => {
                format!("to take only the text, add the filter `{path} is text`")
            }
            _ => format!("to take only the numbers, add the filter `{path} is number`"),
        };
        self.refuse_with(measure, &advice)
    }

    fn refuse_with(&self, measure: &Measure, advice: &str) -> Error {
        let (statistic, path) = (measure.statistic, path_of(measure));
        Error::invalid(format!("cannot take the {statistic} of `{path}`: {self}; {advice}"))
    }
}

impl fmt::Display for WrongType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, json, item } = self;
        write!(f, "the item with {item} has the {} {json} there", kind.name())
    }
}
