//! Holding reads and writes to the row filters of a grant.
//!
//! Confining a query to a grant attaches a [`Restriction`] to it, which every way of running a query
//! obeys. It is never sent: each node works it out from its own catalog. A get, a search and a watch
//! are given the grant itself.

use std::sync::Arc;

use crate::scope::Access;
use crate::{
    Error, Filter, FilteredScope, Grant, Item, Query, Result, Rows, Scope, Search, limits,
};

/// The rows that a caller may read, where its grant gives only some of those that it asked for.
#[derive(Debug, PartialEq)]
#[doc(hidden)]
pub struct Restriction {
    pub rows: Rows,
    /// Every one of the rows matches it. It is for choosing an index, and decides nothing.
    pub implied: Option<Filter>,
}

impl Restriction {
    pub fn new(rows: Rows) -> Arc<Self> {
        let implied = match rows.filtered.iter().as_slice() {
            _ if !rows.whole.is_empty() => None,
            [only] if only.filters.len() == 1 => only.filters().next().cloned(),
            parts => {
                let text = |part: &FilteredScope| format!("({})", part.filter_text());
                Vec::from_iter(parts.iter().map(text)).join(" or ").parse().ok()
            }
        };
        Arc::new(Self { rows, implied })
    }
}

impl Query {
    /// Whether the caller's grant lets it see this item, which has its value.
    #[doc(hidden)]
    pub fn may_see(&self, item: &Item) -> bool {
        self.restriction.as_ref().is_none_or(|it| it.rows.admits_item(self.scope.ns(), item))
    }

    /// A filter that every item of the answer matches, for choosing an index.
    #[doc(hidden)]
    pub fn filter_for_planning(&self) -> Option<Filter> {
        match (self.restriction.as_ref().and_then(|it| it.implied.as_ref()), &self.filter) {
            (Some(implied), Some(own)) => {
                Some(format!("({implied}) and ({own})").parse().unwrap_or_else(|_| own.clone()))
            }
            (implied, own) => implied.or(own.as_ref()).cloned(),
        }
    }
}

#[doc(hidden)]
impl Grant {
    /// Checks that some item of record `id` could be read. [`Self::hides`] must then be asked of each.
    pub fn check_reads_some(&self, ns: &str, id: &str) -> Result<()> {
        if self.read_where.reaches(ns, id) { Ok(()) } else { self.check_read(ns, id) }
    }

    /// Whether a row filter keeps an item from the holder. `value` is none if it is large.
    #[inline]
    pub fn hides(&self, ns: &str, id: &str, value: Option<&[u8]>) -> bool {
        !self.read_where.is_empty()
            && !self.read.covers(ns, id)
            && !value.is_some_and(|value| self.read_where.admits(ns, id, value))
    }

    /// As [`Self::hides`], for an item that has its value.
    #[inline]
    pub fn hides_item(&self, ns: &str, item: &Item) -> bool {
        self.hides(ns, &item.id, item.large.is_none().then_some(&item.value[..]))
    }

    /// As [`Self::confine`], but filtered scopes count too. The read must keep to [`Self::rows_in`].
    pub fn confine_filtered(&self, scope: &Scope) -> Result<Scope> {
        if !self.read_where.touches(scope.ns()) {
            return self.confine(scope);
        }
        let confined = self.readable().bounds().confine(scope);
        confined.ok_or_else(|| self.denial(Access::Read(scope.clone())))
    }

    /// The rows of `scope` that may be read, or none if all may. It is denied unless every record of
    /// the scope is granted, with or without a filter.
    pub fn rows_in(&self, scope: &Scope) -> Result<Option<Rows>> {
        if self.read.contains(scope) {
            return Ok(None);
        }
        let readable = self.readable();
        match readable.bounds().contains(scope) {
            true => Ok(Some(readable.within(scope))),
            false => Err(self.denial(Access::Read(scope.clone()))),
        }
    }

    /// Restricts a query to the grant, and returns a scope that contains all that it reads.
    pub fn confine_query(&self, query: &mut Query) -> Result<Scope> {
        query.validate()?;
        let subject = if query.one_record {
            self.confine_filtered(&Scope::around(query.scope.ns(), query.scope.prefix()))?
        } else {
            query.scope = self.confine_filtered(&query.scope)?;
            query.scope.clone()
        };
        query.restriction = self.rows_in(&subject)?.map(Restriction::new);
        Ok(subject)
    }

    /// Checks that a query which was confined to `subject` would be restricted as it was then.
    pub fn check_unchanged(&self, subject: &Scope, then: Option<&Restriction>) -> Result<()> {
        if self.rows_in(subject)?.as_ref() == then.map(|it| &it.rows) {
            return Ok(());
        }
        Err(Error::unavailable("the grant's row filters have changed; run the query again"))
    }

    /// As much of a search's scope as may be read. It is denied only if that is nothing.
    pub fn confine_search(&self, search: &Search) -> Result<Rows> {
        search.validate()?;
        let rows = self.readable().within(&search.scope);
        if rows.is_empty() {
            self.check_scope(&search.scope)?;
        }
        Ok(rows)
    }

    /// Checks that some item of record `id` could be written. The value before the write and the one
    /// after it must then each pass [`Self::may_write`].
    pub fn check_writes_some(&self, ns: &str, id: &str) -> Result<()> {
        if self.write_where.reaches(ns, id) { Ok(()) } else { self.check_write(ns, id) }
    }

    /// Whether the holder may write an item that has this value. `value` is none if it is large.
    pub fn may_write(&self, ns: &str, id: &str, value: Option<&[u8]>) -> bool {
        self.write.covers(ns, id) || value.is_some_and(|it| self.write_where.admits(ns, id, it))
    }

    /// Checks the value that a write would leave in record `id`. It is none if it is large.
    pub fn check_new_value(&self, ns: &str, id: &str, value: Option<&[u8]>) -> Result<()> {
        if self.may_write(ns, id, value) {
            return Ok(());
        }
        let parts = self.write_where.iter().filter(|part| part.scope.covers(ns, id));
        let filters = Vec::from_iter(parts.map(FilteredScope::filter_text)).join(" or ");
        let why = match value {
            Some(_) => format!("the value must match {filters:.500}"),
            None => format!("a value over {} bytes matches no row filter", limits::CHUNK.max),
        };
        Err(Error::denied(format!(
            "the grant does not allow this write of {id:?} in namespace {ns:?}: {why}"
        )))
    }
}
