//! Keyword search inside a function.
//!
//! A node's text index follows the log, so it has neither a function's own writes nor, once it has
//! moved on, the function's view. The search therefore analyses every item in its scopes, by the
//! index's definition. Scores depend only on the items searched, so they are those of the index.

use std::cell::Cell;
use std::ops::ControlFlow::Continue;

use foreshore_host::Allowance;
use foreshore_model::{Error, Hit, Item, Namespace, Result, Rows, Search, TextReader, Timestamp};
use foreshore_state::keys::Scoped;
use foreshore_state::{KeyRange, Reader, Snapshot};
use foreshore_text::{Analyzer, Corpus, Match, Query, Visitor};

use super::bounded::{check_time, too_large};

/// The items that one search covers.
struct Searched<'a, S> {
    reader: &'a Reader<'a, S>,
    ns: &'a Namespace,
    ranges: &'a [KeyRange],
    /// The items of those ranges that the call may read.
    rows: &'a Rows,
    search: &'a Search,
    fields: TextReader,
    analyzer: Analyzer,
    allowance: Allowance<'a>,
    first_expiry: Cell<Timestamp>,
}

/// The hits among these ranges of items, and when the first of those items expires.
pub(super) fn rank<S: Snapshot>(
    reader: &Reader<S>,
    (ns, ranges): (&Namespace, &[KeyRange]),
    (search, rows): (&Search, &Rows),
    allowance: Allowance,
) -> Result<(Vec<Hit>, Timestamp)> {
    let index = ns.text_index(search.index.as_deref())?;
    let (fields, analyzer) = (TextReader::new(index), Analyzer::new(index.language.as_deref())?);
    let query = Query::parse(&analyzer, search.text.as_deref().unwrap_or_default());
    let first_expiry = Cell::new(Timestamp::MAX);
    let searched =
        Searched { reader, ns, ranges, rows, search, fields, analyzer, allowance, first_expiry };

    let (mut hits, mut bytes) = (Vec::new(), 0);
    for Match { key, score } in foreshore_text::search(&searched, &[], &query, search.k as usize)? {
        let item = searched.item(&key)?;
        let item = if search.keys_only { item.without_content() } else { item };
        bytes += item.weight();
        hits.push(Hit { item, distance: Hit::UNMEASURED, score: Some(score) });
        if bytes > allowance.bytes {
            break;
        }
    }
    Ok((hits, searched.first_expiry.get()))
}

impl<S: Snapshot> Searched<'_, S> {
    fn item(&self, key: &[u8]) -> Result<Item> {
        check_time(self.allowance)?;
        let parts = Scoped::parse(key)?;
        let item = self.reader.get(self.ns, &parts.id, &key[parts.record.len()..])?;
        item.ok_or_else(|| Error::internal("an item that was searched is missing"))
    }
}

impl<S: Snapshot> Corpus for Searched<'_, S> {
    fn for_each_loose(&self, visit: Visitor<'_>) -> Result<()> {
        for range in self.ranges {
            self.reader.visit_items(self.ns, range.clone(), &mut |key, item| {
                check_time(self.allowance)?;
                let Some(item) = item else { return Ok(Continue(())) };
                if !self.rows.filtered.is_empty()
                    && !self.rows.admits(&self.ns.name, &item.name()?.0, item.value)
                {
                    return Ok(Continue(()));
                }
                let Some(value) = item.value else { return Err(too_large(&item.name()?.0)) };
                self.first_expiry.set(self.first_expiry.get().min(item.expires_at));
                if let Some(document) = self.analyzer.document(&self.fields, value) {
                    visit(key, &document)?;
                }
                Ok(Continue(()))
            })?;
        }
        Ok(())
    }

    /// There are no segments.
    fn key(&self, _part: usize, _document: u32) -> Option<&[u8]> {
        None
    }

    fn accepts(&self, key: &[u8]) -> Result<bool> {
        let Some(filter) = &self.search.filter else { return Ok(true) };
        Ok(filter.matches(&self.item(key)?.value))
    }

    fn check_time(&self) -> Result<()> {
        check_time(self.allowance)
    }
}
