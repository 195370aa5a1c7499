//! Outside WebAssembly there is no node, and a transaction is a map that unit tests fill and inspect.

use std::cell::RefCell;
use std::collections::BTreeMap;

use crate::{Delete, DeleteRange, Expiry, Item, Level, Timestamp, wit};

pub fn log(level: Level, message: &str) {
    eprintln!("{level:?}: {message}");
}

/// Namespace, record id and item key.
type Place = (String, String, Vec<u8>);

#[derive(Default)]
pub struct Backend {
    items: RefCell<BTreeMap<Place, Item>>,
    pub caller: String,
    pub time: Timestamp,
    pub config: Option<String>,
}

impl Backend {
    pub fn begin() -> Self {
        Self::default()
    }

    pub fn get(&self, ns: &str, id: &str, key: &[u8]) -> Option<Item> {
        let place = (ns.into(), id.into(), key.into());
        self.items.borrow().get(&place).filter(|item| self.is_live(item)).cloned()
    }

    /// Answers in one page, so there is never anything to resume.
    pub fn scan(&self, query: &wit::Query, _resume: Option<&[u8]>) -> wit::Page {
        assert!(
            query.filter.is_none(),
            "only a node evaluates filters; deploy the plugin to test this"
        );
        let wanted = |(ns, id, key): &Place| {
            let record = match &query.records {
                wit::Records::Id(wanted) => id == wanted,
                wit::Records::Prefix(prefix) => id.starts_with(prefix),
            };
            *ns == query.ns && record && contains(&query.keys, key)
        };
        let all = self.items.borrow();
        let found = all.iter().filter(|(place, item)| wanted(place) && self.is_live(item));
        let mut items: Vec<_> = found.map(|(_, item)| item.clone()).collect();
        if query.reverse {
            items.reverse();
        }
        items.truncate(query.limit.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX));
        if query.keys_only {
            items.iter_mut().for_each(|item| (item.value, item.vector) = (Vec::new(), None));
        }
        wit::Page { items, next: None }
    }

    pub fn put(&self, item: wit::NewItem) {
        let wit::NewItem { ns, id, key, value, vector, timestamp, expiry } = item;
        let timestamp = timestamp.unwrap_or(self.time);
        let expires_at = match expiry {
            Expiry::Inherit | Expiry::Never => None,
            Expiry::After(micros) => Some(timestamp.saturating_add_unsigned(micros)),
            Expiry::At(time) => Some(time),
        };
        let place = (ns, id.clone(), key.clone());
        self.items
            .borrow_mut()
            .insert(place, Item { id, key, value, vector, timestamp, expires_at });
    }

    pub fn delete(&self, Delete { ns, id, key, .. }: Delete) {
        self.items.borrow_mut().remove(&(ns, id, key));
    }

    pub fn delete_range(&self, range: DeleteRange) {
        let keys = wit::KeyRange { start: range.from, end: range.to };
        let deleted =
            |(ns, id, key): &Place| *ns == range.ns && *id == range.id && contains(&keys, key);
        self.items.borrow_mut().retain(|place, _| !deleted(place));
    }

    pub fn caller(&self) -> String {
        self.caller.clone()
    }

    pub fn time(&self) -> Timestamp {
        self.time
    }

    pub fn config(&self) -> Option<String> {
        self.config.clone()
    }

    fn is_live(&self, item: &Item) -> bool {
        item.expires_at.is_none_or(|end| self.time < end)
    }
}

fn contains(range: &wit::KeyRange, key: &[u8]) -> bool {
    range.start.as_slice() <= key && range.end.as_deref().is_none_or(|end| key < end)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use crate::{Delete, DeleteRange, Put, Query, Transaction};

    fn filled() -> Transaction {
        let tx = Transaction::in_memory();
        for (id, key) in [("a", "1"), ("a", "2"), ("a", "3"), ("ab", "1"), ("b", "1")] {
            tx.put(Put::new("ns", id, "0").key(key));
        }
        tx.put(Put::new("other", "a", "0"));
        tx
    }

    fn places(tx: &Transaction, query: Query) -> String {
        let places = tx.scan(query).map(|item| format!("{}{}", item.id, item.key.escape_ascii()));
        places.collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn scans_follow_the_query() {
        let tx = filled();
        assert_eq!(places(&tx, Query::scope("ns", "a")), "a1 a2 a3 ab1");
        assert_eq!(places(&tx, Query::record("ns", "a").from("2").to("3")), "a2");
        assert_eq!(places(&tx, Query::scope("ns", "").reverse().limit(2)), "b1 ab1");
        assert_eq!(tx.scan(Query::record("ns", "b").keys_only()).next().unwrap().value, b"");
    }

    #[test]
    fn deletes_take_only_what_they_name() {
        let tx = filled();
        tx.delete(Delete::new("ns", "b").key("1"));
        tx.delete_range(DeleteRange::record("ns", "a").to("3"));
        assert_eq!(places(&tx, Query::scope("ns", "")), "a3 ab1");
        assert!(tx.get("other", "a").is_some());
    }

    #[test]
    fn an_item_ends_with_its_ttl() {
        let tx = Transaction::in_memory().with_time(10);
        tx.put(Put::new("ns", "a", "0").ttl(Duration::from_micros(5)));
        let tx = tx.with_time(14);
        assert!(tx.get("ns", "a").is_some());
        assert!(tx.with_time(15).get("ns", "a").is_none());
    }

    #[test]
    fn a_missing_config_is_an_error_unless_optional() {
        let tx = Transaction::in_memory();
        assert_eq!(tx.config::<Option<u8>>().unwrap(), None);
        assert!(tx.config::<u8>().unwrap_err().to_string().contains("--config"));
        assert_eq!(tx.with_config("7").config::<u8>().unwrap(), 7);
    }
}
