//! Running an aggregate over the items of one reader, in steps or all at once.

use foreshore_model::{
    Aggregate, Aggregated, Aggregator, Error, Format, ItemHeader, Mismatches, Position, Query,
    Result, Timestamp,
};

use crate::{Catalog, KeyRange, Reader, Snapshot};

/// An aggregate that is under way. Every step must read the same view.
pub struct Aggregation {
    aggregator: Aggregator,
    /// Decides the items of a pass that checks.
    mismatches: Option<Mismatches>,
    /// The last comes first.
    passes: Vec<Pass>,
    index: Option<String>,
    first_expiry: Timestamp,
}

/// What is left of one scan.
struct Pass {
    query: Query,
    /// The query's filter is wider than the one that was asked for.
    checks: bool,
    /// Whether the matches go into the answer.
    adds: bool,
}

/// What the answer to an aggregate depends on, for a transaction's read set.
#[derive(Debug)]
pub struct AggregateReads {
    pub items: KeyRange,
    /// When the first of the items that it took in expires.
    pub first_expiry: Timestamp,
}

impl Aggregation {
    pub fn new(catalog: &Catalog, asked: &Aggregate) -> Result<Self> {
        let ns = catalog.namespace(asked.query.scope.ns())?;
        if asked.reads_values() && ns.format != Format::Json {
            return Err(Error::invalid(format!(
                "namespace {:?} holds bytes, so its items can only be counted",
                ns.name
            )));
        }
        let query = Query { keys_only: !asked.reads_values(), ..asked.query.unordered() };
        let mismatches = query.filter.as_ref().and_then(Mismatches::of);
        let mut passes = Vec::new();
        if let Some(mismatches) = &mismatches {
            // One wider scan does both jobs, unless it would spoil the lookup of a compared field.
            let is_indexed = (ns.field_indexes.iter())
                .any(|index| index.fields().fields().iter().any(|it| mismatches.involve(&it.path)));
            // With no index to choose, a wider filter would only read each value once more.
            let has_no_use = ns.field_indexes.is_empty() && ns.format == Format::Json;
            let filter = (!has_no_use).then(|| mismatches.candidates(!is_indexed)).transpose()?;
            if is_indexed {
                passes.push(Pass { query: query.clone(), checks: false, adds: true });
            }
            let query = Query { filter, keys_only: false, ..query };
            passes.push(Pass { query, checks: true, adds: !is_indexed });
        } else {
            passes.push(Pass { query, checks: false, adds: true });
        }
        let aggregator = Aggregator::new(asked)?;
        Ok(Self { aggregator, mismatches, passes, index: None, first_expiry: Timestamp::MAX })
    }

    /// Reads until `out_of_time` says to stop. Returns whether it has read everything.
    pub fn step<S: Snapshot>(
        &mut self,
        reader: &Reader<S>,
        out_of_time: &mut dyn FnMut() -> bool,
    ) -> Result<bool> {
        while let Some(Pass { query, checks, adds }) = self.passes.pop() {
            let filter = self.mismatches.as_ref().filter(|_| checks);
            let mut take = |item: &dyn ItemHeader, value: &[u8]| {
                if filter.map_or(Ok(true), |it| Aggregator::selects(it, item, value))? && adds {
                    self.first_expiry = self.first_expiry.min(item.expires_at());
                    self.aggregator.add(item, value)?;
                }
                Ok::<(), Error>(())
            };
            let page = reader.lend(&query, out_of_time, &mut take)?;
            self.index = self.index.take().or(page.index.filter(|_| adds));
            if let Some(token) = page.next {
                self.passes.push(Pass { query: query.resume(token), checks, adds });
                // A page also ends when the matches of an index fill it.
                if out_of_time() {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    pub fn finish(self, position: Position) -> Result<Aggregated> {
        self.aggregator.finish(position, self.index)
    }
}

impl<S: Snapshot> Reader<'_, S> {
    /// Computes a whole aggregate, whose query the caller has confined to its grant. It fails if
    /// `out_of_time` says to stop first.
    pub fn aggregate(
        &self,
        asked: &Aggregate,
        out_of_time: &mut dyn FnMut() -> bool,
    ) -> Result<(Aggregated, AggregateReads)> {
        asked.validate()?;
        let mut aggregation = Aggregation::new(self.catalog, asked)?;
        if !aggregation.step(self, out_of_time)? {
            return Err(Error::unavailable(
                "the aggregate did not end in time; give it a narrower scope",
            ));
        }
        let items = self.unread(&asked.query.unordered())?;
        let reads = AggregateReads { items, first_expiry: aggregation.first_expiry };
        Ok((aggregation.finish(self.position)?, reads))
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;
    use foreshore_model::codec::Encode;
    use foreshore_model::merge::{Cell, Content};
    use foreshore_model::{Mode, Namespace, Scope, Value, Version};

    use super::*;
    use crate::conformance::MemorySnapshot;
    use crate::{Entry, Layered, Overlay, keys};

    #[test]
    fn an_aggregate_reads_through_an_overlay_in_steps_or_at_once_and_says_what_it_read() {
        let (ns, at) = (Namespace::new("n", Mode::Serial, Format::Json, 1), Timestamp::from_micros);
        let mut catalog = Catalog::default();
        catalog.observe(&Entry::Namespace("n").key(), Some(&Entry::encode(&ns))).unwrap();
        let key = |n: i64| keys::item(&ns, &format!("{n:04}"), &[]);
        // Item `n` expires at time `n`.
        let row = |n: i64, total: &str| {
            let value = Bytes::from(format!(r#"{{"odd":{},"total":{total}}}"#, n % 2));
            let content = Some(Content { value: Value::Inline(value), vector: None });
            let blank = Cell::deleted(at(0), Version(Position::ORIGIN));
            Cell { expires_at: at(n), content, ..blank }.to_bytes()
        };
        let base: MemorySnapshot = (0..3_000).map(|n| (key(n), row(n, "0.1"))).collect();
        let layer = Overlay::from([(key(1_000), None), (key(3_001), Some(row(3_001, "5")))]);
        let reader = Reader {
            snapshot: &Layered { layer, base },
            catalog: &catalog,
            pending: None,
            position: Position::ORIGIN,
            now: at(999),
            is_confined: false,
            lookup_deadline: None,
        };
        let asked = Aggregate::parse(Query::scope(Scope::new("n", "")), "sum(total)", None);
        let asked = asked.unwrap().group_by("odd".parse().unwrap());

        let (done, reads) = reader.aggregate(&asked, &mut || false).unwrap();
        assert_eq!(Vec::from_iter(done.groups.iter().map(|it| &*it.value)), ["99.9", "105"]);
        assert!(reads.items.contains(&key(0)) && reads.items.contains(&key(9_999)));
        assert_eq!(reads.first_expiry, at(1_001));
        assert!(reader.aggregate(&asked, &mut || true).is_err());

        let (mut aggregation, mut steps) = (Aggregation::new(&catalog, &asked).unwrap(), 1);
        while !aggregation.step(&reader, &mut || true).unwrap() {
            steps += 1;
        }
        assert!(steps > 3);
        assert_eq!(aggregation.finish(Position::ORIGIN), Ok(done));
    }
}
