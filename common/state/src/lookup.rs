//! Planning: which entries of a namespace's field indexes a filter needs.
//!
//! It depends only on the catalog and the filter, so a plan tells nothing of any item.

use bytes::Bytes;
use foreshore_model::sort_key::{self, Cut, ValueRange};
use foreshore_model::{
    FieldIndex, Filter, MOST_RANGES, Namespace, SORTED, SortField, Span, UNINDEXED, sort_by,
};

use crate::KeyRange;
use crate::fields::prefix_of;
use crate::keys::prefixed;

/// One set of entries, in which every item that a filter matches has at least one.
#[derive(Default)]
pub(crate) struct IndexLookup<'a> {
    /// Sorted by name.
    pub indexes: Vec<&'a FieldIndex>,
    /// The entries that start with one of these are in the order of their items.
    pub terms: Vec<Bytes>,
    pub ranges: Vec<KeyRange>,
    /// Whether it has a range other than that of all texts. `contains` adds that one, and it is
    /// empty for a field of lists.
    pub has_bounds: bool,
}

impl<'a> IndexLookup<'a> {
    /// The alternatives for a filter. Those without a range come first.
    pub fn all(ns: &'a Namespace, filter: &Filter) -> Vec<Self> {
        let ready = || ns.field_indexes.iter().filter(|index| index.is_ready());
        let mut all = Vec::from_iter(ready().filter_map(|it| Self::of_compound(ns, it, filter)));
        let single = Vec::from_iter(ready().filter(|index| index.compound().is_none()));
        if !single.is_empty() {
            let lookups = filter.lookups(single.iter().map(|index| &index.field));
            all.extend(lookups.iter().map(|spans| Self::of_spans(ns, &single, spans)));
        }
        sort_by(&mut all, |a, b| b.ranges.is_empty().cmp(&a.ranges.is_empty()));
        all
    }

    /// The names of its indexes, separated by commas.
    pub fn names(&self) -> String {
        Vec::from_iter(self.indexes.iter().map(|index| &*index.name)).join(", ")
    }

    /// Notes that it reads this index, and returns what that one's entries start with.
    fn add_index(&mut self, ns: &Namespace, index: &'a FieldIndex) -> Vec<u8> {
        let prefix = prefix_of(ns, index);
        if let Err(at) = self.indexes.binary_search_by(|it| it.name.cmp(&index.name)) {
            self.indexes.insert(at, index);
            self.terms.push(joined(&prefix, UNINDEXED));
        }
        prefix
    }

    fn of_spans(ns: &Namespace, indexes: &[&'a FieldIndex], spans: &[Span]) -> Self {
        let mut lookup = Self::default();
        for span in spans {
            let (Span::Term(index, _) | Span::Between(index, ..)) = span;
            let prefix = lookup.add_index(ns, indexes[*index]);
            match span {
                Span::Term(_, term) => lookup.terms.push(joined(&prefix, term)),
                Span::Between(_, from, to) => {
                    lookup.ranges.push(joined(&prefix, from)..prefixed(joined(&prefix, to)).end);
                    lookup.has_bounds |= from.len() + to.len() > 2;
                }
            }
        }
        lookup
    }

    fn of_compound(ns: &Namespace, index: &'a FieldIndex, filter: &Filter) -> Option<Self> {
        let fields = index.compound()?.fields();
        let Fixed { starts, count } = Fixed::by(Some(filter), fields);
        let values = fields.get(count).and_then(|next| filter.ranges_of(&next.path));
        if count == 0 && values.is_none() {
            return None;
        }
        let mut lookup = Self::default();
        let prefix = lookup.add_index(ns, index);
        let values = values.filter(|values| values.len() * starts.len() <= MOST_RANGES);
        for start in &starts {
            let start = [&prefix[..], SORTED, &start[..]].concat();
            match fields.get(count) {
                Some(next) => lookup.ranges.extend(key_ranges(&start, next, values.as_deref())),
                None => lookup.terms.push(joined(&start, &[0])),
            }
        }
        lookup.has_bounds = !lookup.ranges.is_empty();
        Some(lookup)
    }
}

pub(crate) fn joined(start: &[u8], rest: &[u8]) -> Bytes {
    [start, rest].concat().into()
}

/// The leading fields of an index that a filter holds to one value, or to one of a few.
pub(crate) struct Fixed {
    /// What the sort keys of its matches start with.
    pub starts: Vec<Vec<u8>>,
    /// How many fields that is.
    pub count: usize,
}

impl Fixed {
    pub fn by(filter: Option<&Filter>, fields: &[SortField]) -> Self {
        let mut fixed = Self { starts: vec![Vec::new()], count: 0 };
        for field in fields {
            let Some(starts) = filter.and_then(|filter| fixed.extended(filter, field)) else {
                break;
            };
            fixed = Self { starts, count: fixed.count + 1 };
        }
        fixed
    }

    fn extended(&self, filter: &Filter, field: &SortField) -> Option<Vec<Vec<u8>>> {
        let values = filter.ranges_of(&field.path)?;
        if values.len() * self.starts.len() > MOST_RANGES {
            return None;
        }
        let mut starts = Vec::new();
        for value in &values {
            let part = value.only_part()?;
            starts.extend(self.starts.iter().map(|start| with_part(start, part, field)));
        }
        Some(starts)
    }
}

/// `start` and then an ascending part, as `field` stores that.
fn with_part(start: &[u8], part: &[u8], field: &SortField) -> Vec<u8> {
    let mut key = [start, part].concat();
    if field.is_descending {
        sort_key::invert(&mut key[start.len()..]);
    }
    key
}

/// The key just before, or just after, all that start so.
pub(crate) fn bound(start: Bytes, is_after: bool) -> Bytes {
    if is_after { prefixed(start).end } else { start }
}

/// The entries in which `start` is followed by one of these values of `field`, or with none, by any.
pub(crate) fn key_ranges(
    start: &[u8],
    field: &SortField,
    values: Option<&[ValueRange]>,
) -> Vec<KeyRange> {
    // A zero there is the mark of a key that was too long to store.
    let any = || joined(start, &[1])..prefixed(Bytes::copy_from_slice(start)).end;
    let key = |cut: &Cut| {
        bound(with_part(start, &cut.start, field).into(), cut.is_after != field.is_descending)
    };
    let range = |ValueRange { low, high }: &ValueRange| match field.is_descending {
        false => key(low)..key(high),
        true => key(high)..key(low),
    };
    values.map_or_else(|| vec![any()], |values| values.iter().map(range).collect())
}
