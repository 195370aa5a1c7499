//! Events stay for their retention and then go, and an index of a field changes no answer.

use foreshore_model::{Filter, Order, Query, Scope, Timestamp};
use foreshore_state::{Reader, Snapshot};

use super::Oracle;
use super::history::items_in;
use crate::setting::{RETENTION, VISITS};

const FILTERS: [&str; 3] = ["n = 1", "n > 1", "tags contains 2 or n = 0"];
/// How many items are read in order.
const FIRST: usize = 5;

pub fn check_indexes(node: &str, reader: &Reader<impl Snapshot>, scope: &Scope) {
    if reader.catalog.find_namespace(scope.ns()).is_none_or(|ns| ns.field_indexes.is_empty()) {
        return;
    }
    let all = items_in(reader, scope);
    for filter in FILTERS.map(|text| text.parse::<Filter>().unwrap()) {
        let due = Vec::from_iter(all.iter().filter(|item| filter.matches(&item.value)).cloned());
        let page =
            reader.page(&Query::scope(scope.clone()).filter(filter.clone()), || false).unwrap();
        assert_eq!(
            page.items, due,
            "G6: {node} misreads {filter} by {:?} at {}",
            page.index, reader.position
        );
    }
    let (order, mut due) = ("n desc".parse::<Order>().unwrap(), all);
    due.sort_by_cached_key(|item| order.key(&item.value));
    due.truncate(FIRST);
    let query = Query::scope(scope.clone()).order_by(order).limit(FIRST as u64);
    let page = reader.page(&query, || false).unwrap();
    assert_eq!(page.items, due, "G6: {node} misorders by {:?} at {}", page.index, reader.position);
}

impl Oracle {
    pub(super) fn check_visits(&self, reader: &Reader<impl Snapshot>) {
        let scope = Scope::new(VISITS, "");
        self.check_merge_since("the core", reader, &scope, &[], reader.now - RETENTION);
        check_indexes("the core", reader, &scope);
    }

    /// An event that is long past its retention.
    pub fn unfinished_retention(&self, now: Timestamp) -> Option<String> {
        let items =
            items_in(&self.history.at(self.history.head()).reader(), &Scope::new(VISITS, ""));
        let old = items.iter().find(|item| item.timestamp < now - 2 * RETENTION)?;
        Some(format!("G10: the event {:?} outlasts its retention", old.key))
    }
}
