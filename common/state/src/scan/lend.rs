//! A scan that lends its matches to a caller that keeps little of them, and so has no page to fill.
//!
//! It reads the same range as any scan, chooses an index in the same way, and ends with the same
//! token. Where no index serves, it reads the rows in place.

use std::ops::ControlFlow::{self, Break, Continue};

use foreshore_model::{ItemHeader, Page, Query, Result, event_name, limits};

use super::{STEPS_PER_SEEK, Scan};
use crate::keys::{Scoped, successor};
use crate::store::AnySnapshot;
use crate::{Direction, LentItem, Reader, Snapshot};

/// Takes a match, and its whole value unless the query is for keys only.
pub(crate) type Borrower<'b> = dyn FnMut(&dyn ItemHeader, &[u8]) -> Result<()> + 'b;

impl<S: Snapshot> Reader<'_, S> {
    /// As [`Reader::page`], for a query that is [unordered](Query::unordered). The matches go to
    /// `borrower`, in no particular order, and the page has none.
    pub(crate) fn lend(
        &self,
        query: &Query,
        out_of_time: &mut dyn FnMut() -> bool,
        borrower: &mut Borrower,
    ) -> Result<Page> {
        let mut page = self.scan_page(query, true, out_of_time, Some(&mut *borrower))?;
        let ns = self.catalog.namespace(query.scope.ns())?;
        // Those that an index led to.
        for mut item in std::mem::take(&mut page.items) {
            self.load(ns, &mut item)?;
            borrower(&item, &item.value)?;
        }
        Ok(page)
    }
}

impl Scan<'_, AnySnapshot<'_>> {
    /// As [`Scan::run_to_next_seek`].
    pub(super) fn lend_to_next_seek(
        &mut self,
        borrower: &mut Borrower,
    ) -> Result<ControlFlow<bool>> {
        let (reader, ns, query) = (self.reader, self.ns, self.query);
        let wants_every_key = query.keys.is_none() && query.from.is_empty() && query.to.is_none();
        let (mut outcome, mut stepped_over, mut misses) = (Break(false), 0, 0);
        reader.visit_items(ns, self.remaining.clone(), &mut |row_key, item| {
            let mut skip = None;
            if !wants_every_key {
                let record = Scoped::parse(row_key)?.record;
                skip = self.wanted.skip(record, &row_key[record.len()..], Direction::Forward);
                stepped_over = if skip.is_some() { stepped_over + 1 } else { 0 };
            }
            self.unchecked +=
                limits::ENVELOPE + item.and_then(|it| it.value).map_or(0, <[u8]>::len);
            misses += 1;
            if let Some(item) = item.filter(|_| skip.is_none())
                && self.lend_if_it_matches(item, borrower)?
            {
                misses = 0;
            }
            if self.must_stop() {
                self.advance(successor(row_key));
                outcome = Break(true);
            } else if self.returns_to_index(misses) {
                self.advance(successor(row_key));
                outcome = Continue(());
            } else if let Some(bound) = skip.filter(|_| stepped_over == STEPS_PER_SEEK) {
                self.advance(bound);
                outcome = Continue(());
            } else {
                return Ok(Continue(()));
            }
            Ok(Break(()))
        })?;
        Ok(outcome)
    }

    fn lend_if_it_matches(&mut self, item: &LentItem, borrower: &mut Borrower) -> Result<bool> {
        let Query { filter, keys_only, events_only, restriction, .. } = self.query;
        if let Some(restriction) = restriction
            && !restriction.rows.admits(&self.ns.name, &item.name()?.0, item.value)
        {
            return Ok(false);
        }
        if *events_only && event_name(item.name()?.1).is_none() {
            return Ok(false);
        }
        let mut large;
        let value: &[u8] = match item.value {
            Some(value) => value,
            None if *keys_only && filter.is_none() => &[],
            None => {
                large = item.to_item()?;
                self.reader.load(self.ns, &mut large)?;
                self.unchecked += large.value.len();
                &large.value
            }
        };
        let is_match = filter.as_ref().is_none_or(|filter| filter.matches(value));
        if is_match {
            borrower(item, value)?;
        }
        Ok(is_match)
    }
}
