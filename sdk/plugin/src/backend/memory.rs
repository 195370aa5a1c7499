//! Outside WebAssembly there is no node, and a transaction is a map that unit tests fill and inspect.

#[path = "filter.rs"]
mod filter;
#[path = "values.rs"]
mod values;

use std::cell::RefCell;
use std::collections::BTreeMap;

use crate::{Delete, DeleteRange, Expiry, Hit, Item, Level, Timestamp, wit};

pub fn log(level: Level, message: &str) {
    eprintln!("{level:?}: {message}");
}

/// Namespace, record id and item key.
type Place = (String, String, Vec<u8>);

#[derive(Default)]
pub struct Backend {
    items: RefCell<BTreeMap<Place, Item>>,
    pub caller: String,
    pub claims: Option<String>,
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

    pub fn scan_v0_1(&self, query: &wit::Query, resume: Option<&[u8]>) -> wit::Page {
        let wit::Query { ids, params, order_by, select, .. } = query;
        let in_v0_2 = [&ids.start, &ids.end, params, order_by, select];
        assert!(in_v0_2.iter().all(|it| it.is_none()), "version 0.1 cannot carry {query:?}");
        self.scan(query, resume)
    }

    /// Answers in one page, so there is never anything to resume.
    pub fn scan(&self, query: &wit::Query, _resume: Option<&[u8]>) -> wit::Page {
        let wanted = |(ns, id, key): &Place| {
            let record = match &query.records {
                wit::Records::Id(wanted) => id == wanted,
                wit::Records::Prefix(prefix) => id.starts_with(prefix),
            };
            let is_in_range = query.ids.start.as_ref().is_none_or(|start| start <= id)
                && query.ids.end.as_ref().is_none_or(|end| id < end);
            *ns == query.ns && record && is_in_range && contains(&query.keys, key)
        };
        let all = self.items.borrow();
        let found = all.iter().filter(|(place, item)| wanted(place) && self.is_live(item));
        let mut items: Vec<_> = found.map(|(_, item)| item.clone()).collect();
        match (query.filter.as_deref(), query.params.as_deref()) {
            (Some(text), params) => {
                let matches = filter::parse(text, params);
                items.retain(|item| matches(&values::parse(&item.value)));
            }
            (None, params) => assert!(params.is_none(), "there are parameters, but no filter"),
        }
        if let Some(order) = &query.order_by {
            values::sort(&mut items, order);
        }
        if query.reverse {
            items.reverse();
        }
        items.truncate(query.limit.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX));
        if let Some(fields) = &query.select {
            for item in &mut items {
                (item.value, item.vector) = (values::select(&item.value, fields), None);
            }
        }
        if query.keys_only {
            items.iter_mut().for_each(|item| (item.value, item.vector) = (Vec::new(), None));
        }
        wit::Page { items, next: None }
    }

    pub fn aggregate(&self, request: &wit::Aggregation) -> Vec<wit::Group> {
        let wit::Query { order_by, select, limit, .. } = &request.query;
        assert!(
            order_by.is_none() && select.is_none() && limit.is_none(),
            "an aggregate has no order, selected fields or limit"
        );
        let query = wit::Query { keys_only: false, ..request.query.clone() };
        values::aggregate(&self.scan(&query, None).items, request)
    }

    pub fn search(&self, _request: &wit::KeywordSearch) -> Vec<Hit> {
        values::needs_a_node("a keyword search")
    }

    pub fn patch(&self, change: wit::ItemPatch) {
        let old = self.get(&change.ns, &change.id, &change.key);
        assert!(old.is_some() || !change.if_exists, "{:?} does not exist", change.id);
        let value = values::patch(old.as_ref().map(|old| &old.value[..]), &change);
        let expiry = old.as_ref().map_or(Expiry::Inherit, Item::expiry);
        let (wit::ItemPatch { ns, id, key, .. }, vector) = (change, old.and_then(|it| it.vector));
        self.put(wit::NewItem { ns, id, key, value, vector, timestamp: None, expiry });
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

    pub fn claims(&self) -> Option<String> {
        self.claims.clone()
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

    use serde_json::{Value, json};

    use crate::{Delete, DeleteRange, Patch, Put, Query, Transaction};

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

    fn with_sales() -> Transaction {
        let tx = Transaction::in_memory();
        for (id, sale) in [
            ("a", json!({"shop": "north", "total": 0.1, "till": {"n": 1, "open": true}})),
            ("b", json!({"shop": "east", "total": 10})),
            ("c", json!({"shop": "north", "total": 0.2})),
            ("d", json!({"total": 10})),
        ] {
            tx.put(Put::json("sales", id, &sale).unwrap());
        }
        tx
    }

    fn sales() -> Query {
        Query::scope("sales", "")
    }

    #[test]
    fn scans_are_ordered_narrowed_and_cut_down() {
        let tx = with_sales();
        assert_eq!(places(&tx, sales().order_by("total desc").limit(3)), "b d c");
        assert_eq!(places(&tx, sales().order_by("shop, total DESC").reverse()), "a c b d");
        assert_eq!(places(&tx, sales().from_id("b").to_id("d")), "b c");
        let first = tx.scan(sales().select("shop, till.n, gone")).next().unwrap();
        assert_eq!(first.json::<Value>().unwrap(), json!({"shop": "north", "till": {"n": 1}}));
    }

    #[test]
    fn a_filter_applies_before_the_limit_and_to_aggregates() {
        let tx = with_sales();
        assert_eq!(places(&tx, sales().filter("total > 1").limit(1)), "b");
        let north = sales().filter("shop = :shop").param("shop", "north");
        assert_eq!(places(&tx, north.clone().keys_only()), "a c");
        assert_eq!(tx.aggregate::<f64>(north, "sum(total)").unwrap(), 0.3);
    }

    #[test]
    fn statistics_are_computed_in_total_and_by_group() {
        let tx = with_sales();
        let all: Value = tx.aggregate(sales(), "count(shop), max(total), distinct(shop)").unwrap();
        assert_eq!(all, json!([3, 10, ["east", "north"]]));
        let none: Value = tx.aggregate(sales().from_id("x"), "sum(total), avg(total)").unwrap();
        assert_eq!(none, json!([0, null]));
        let groups: Vec<(Value, Value)> = tx.groups(sales(), "count, sum(total)", "shop").unwrap();
        let expected = json!([[[null], [1, 10]], [["east"], [1, 10]], [["north"], [2, 0.3]]]);
        assert_eq!(json!(groups), expected);
    }

    #[test]
    fn a_patch_merges_and_adds_and_keeps_the_vector() {
        let tx = Transaction::in_memory();
        tx.put(Put::new("ns", "a", r#"{"n":1,"old":0,"size":{"w":2}}"#).vector([0.5]));
        let patch = Patch::new("ns", "a").merge(r#"{"old":null,"size":{"h":3}}"#);
        tx.patch(patch.add("n", -3).add("new.n", 0.5));
        let item = tx.get("ns", "a").unwrap();
        let expected = json!({"n": -2, "size": {"w": 2, "h": 3}, "new": {"n": 0.5}});
        assert_eq!((item.json::<Value>().unwrap(), item.vector), (expected, Some(vec![0.5])));
    }

    #[test]
    #[should_panic(expected = "foreshore plugin test")]
    fn what_only_a_node_can_answer_is_never_guessed() {
        with_sales().groups::<Value, Value>(sales(), "count", "day(sold_at)").ok();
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
