//! Whether a view has all that a read could return, on an edge that holds some scopes under filters.
//!
//! A read can return only what its caller's grant allows and its own filter matches. The edge answers
//! if those two together imply what it holds. A get is also answered if the item is there. Otherwise an
//! item that the edge lacks may exist all the same, so the read goes upstream.

use bytes::Bytes;
use foreshore_model::codec::Decode;
use foreshore_model::feed::ReplicationFilter;
use foreshore_model::merge::Cell;
use foreshore_model::{Filter, Grant, Item, Query, Result, Rows, Scope, Scopes, Search, Timestamp};

use crate::keys::{self, Scoped};
use crate::replication::Selection;
use crate::{Pending, Snapshot, Table, View};

/// What an edge holds, if it holds anything under a filter.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Partial {
    /// With its whole scopes.
    pub rows: Rows,
    /// What the edge's own grant lets it read.
    readable: Rows,
}

impl Partial {
    pub fn of(held: &ReplicationFilter) -> Option<Self> {
        (!held.filtered.is_empty())
            .then(|| Self { rows: held.rows(), readable: held.grant.readable() })
    }

    fn selection(&self) -> Selection<'_> {
        Selection { filtered: &self.rows.filtered, open: &self.readable.whole }
    }

    /// Whether it has every item of `asked` that matches `filter`. In a scope that is asked for whole, a
    /// large value can match, and the edge has those only if its own grant has that scope whole.
    fn includes(&self, asked: &Rows, filter: Option<&Filter>) -> bool {
        let has_large =
            |it: &Scope| self.rows.whole.contains(it) || self.readable.whole.contains(it);
        asked.whole.iter().all(has_large) && self.rows.includes(asked, filter)
    }

    /// Whether it has every item of the record that is in `readable`.
    fn has_record(&self, readable: &Rows, ns: &str, id: &str) -> bool {
        self.rows.filtered.reaches(ns, id)
            && (!readable.whole.covers(ns, id) && readable.filtered == self.rows.filtered
                || self.includes(&readable.within(&Scope::around(ns, id)), None))
    }
}

impl<S: Snapshot> View<S> {
    /// All that it holds. That is nothing before an edge's first copy.
    pub fn held_rows(&self) -> Rows {
        match &self.partial {
            Some(partial) => partial.rows.clone(),
            None => self.held.as_deref().cloned().unwrap_or_default().into(),
        }
    }

    /// Whether it holds the record, or those of its items that match a filter.
    pub fn reaches(&self, ns: &str, id: &str) -> bool {
        self.holds(ns, id) || self.partial.as_ref().is_some_and(|it| it.rows.reaches(ns, id))
    }

    /// As [`Self::reaches`], for the record that a scoped key is in.
    pub fn reaches_key(&self, key: &[u8]) -> bool {
        Table::SCOPED.iter().any(|table| table.holds(key))
            && Scoped::parse(key).is_ok_and(|key| self.reaches(key.ns, &key.id))
    }

    /// Whether it holds the chunks of the record's large values.
    pub fn holds_chunks(&self, ns: &str, id: &str) -> bool {
        self.holds(ns, id) || self.partial.as_ref().is_some_and(|it| it.selection().is_open(ns, id))
    }

    /// Whether a stored item is kept current. While a copy replaces a filter, others remain until the copy
    /// reaches them.
    pub fn keeps_current(&self, ns: &str, item: &Item) -> bool {
        self.holds_chunks(ns, &item.id) && item.large.is_some()
            || self.holds(ns, &item.id)
            || self.partial.as_ref().is_some_and(|it| it.rows.admits_item(ns, item))
    }

    /// Whether it holds every item of `rows` that matches `filter`.
    pub fn holds_rows(&self, rows: &Rows, filter: Option<&Filter>) -> bool {
        match &self.partial {
            Some(partial) => partial.includes(rows, filter),
            None => rows.bounds().iter().all(|scope| self.holds_all(scope)),
        }
    }

    /// Whether it holds every item that a query could return. The query has been confined to its caller's
    /// grant, and reads within `subject`.
    pub fn holds_matches(&self, subject: &Scope, query: &Query) -> bool {
        self.holds_all(subject)
            || self.partial.as_ref().is_some_and(|partial| match &query.restriction {
                Some(restriction) => partial.includes(&restriction.rows, query.filter.as_ref()),
                None => {
                    partial.includes(&Scopes::only(subject.clone()).into(), query.filter.as_ref())
                }
            })
    }

    /// As [`Self::holds_matches`], and it [shows the edge's own patches](Self::shows_patches).
    pub fn can_answer(&self, subject: &Scope, query: &Query) -> bool {
        self.holds_matches(subject, query) && self.shows_patches(subject)
    }

    /// The same for a search of `rows`.
    pub fn can_search(&self, rows: &Rows, search: &Search) -> bool {
        self.holds_rows(rows, search.filter.as_ref()) && self.shows_patches(&search.scope)
    }

    /// False if a pending patch in a filtered part of `scope` is of an item that the edge lacks. It cannot
    /// show that patch, which may bring the item in.
    pub fn shows_patches(&self, scope: &Scope) -> bool {
        let Some(ns) =
            self.partial.as_ref().and_then(|_| self.catalog().find_namespace(scope.ns()))
        else {
            return true;
        };
        let is_shown = |key: &Bytes| !self.reaches_key(key) || self.has_base(key, &self.pending);
        let mut ranges = keys::within(Table::Item, ns, scope).into_iter();
        ranges.all(|items| self.pending.patched_in(items).all(is_shown))
    }

    /// Whether it knows what a patch of the item at `key` applies to, after the writes in `pending`.
    pub fn has_base(&self, key: &Bytes, pending: &Pending) -> bool {
        Scoped::parse(key).is_ok_and(|Scoped { ns, id, .. }| {
            self.holds(ns, &id)
                || self.partial.as_ref().is_some_and(|partial| {
                    // A row under a filter that has been given up is stale. One that cannot be read
                    // counts, so that the patch fails as a read does.
                    let is_current = |row: Bytes| {
                        (Cell::from_bytes(row).ok())
                            .is_none_or(|cell| partial.selection().has(ns, &id, &cell))
                    };
                    partial.has_record(&partial.readable, ns, &id)
                        || partial.rows.reaches(ns, &id)
                            && (pending.cells_of(key).next().is_some()
                                || (self.snapshot.get(key).ok())
                                    .is_none_or(|row| row.is_some_and(is_current)))
                })
        })
    }

    /// Whether it can answer a get by the holder of `grant`.
    #[inline]
    pub fn holds_item(&self, grant: &Grant, ns: &str, id: &str, key: &[u8]) -> bool {
        // A row that cannot be read is left to the upstream.
        self.holds(ns, id) || self.holds_filtered_item(grant, (ns, id, key)).unwrap_or(false)
    }

    #[inline(never)]
    fn holds_filtered_item(
        &self,
        grant: &Grant,
        (ns, id, key): (&str, &str, &[u8]),
    ) -> Result<bool> {
        let partial = self.partial.as_ref().filter(|it| it.rows.filtered.reaches(ns, id));
        let Some((partial, namespace)) = partial.zip(self.catalog().find_namespace(ns)) else {
            return Ok(false);
        };
        if partial.has_record(&grant.readable(), ns, id) {
            return Ok(true);
        }
        let key = keys::item(namespace, id, key);
        let winner = self.reader(Timestamp::MIN).winner(&key, self.snapshot.get(&key)?)?;
        Ok(winner.is_some_and(|it| it.pending || partial.selection().has(ns, id, &it.cell)))
    }
}
