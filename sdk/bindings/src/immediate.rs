//! The reads that an embedded edge answers on the calling thread. Each gives None if it cannot.

use foreshore::{Db, Found, Item, Search};

/// Nothing interrupts a search on the calling thread, so only a short one runs there.
const SHORT_SEARCH_HITS: usize = 1_000;

#[inline]
pub fn get(db: &Db, ns: &str, id: &str, key: &[u8]) -> Option<Option<Item>> {
    let item = db.get_now(ns, id, key)?.ok()?;
    item.as_ref().is_none_or(|item| item.large.is_none()).then_some(item)
}

pub fn search(db: &Db, search: &Search) -> Option<Found> {
    // The cost of a text grows with the items that have its words, however few are returned.
    let is_short = !search.exact
        && search.filter.is_none()
        && search.text.is_none()
        && search.max_hits() <= SHORT_SEARCH_HITS;
    if is_short { db.search_now(search) } else { None }
}
