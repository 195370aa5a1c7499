//! The plugins under test, and a transaction for them to run in.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::path::PathBuf;
use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use foreshore_host::{Allowance, Component, Invocation, Limits, Sandbox, Transaction};
use foreshore_model::{
    Aggregate, Aggregated, Aggregator, Error, ErrorKind, Get, Hit, Item, Op, Page, PageToken,
    Position, Query, Result, Search, Value,
};
use serde_json::Value as Json;

/// Has time enough that a slow machine never trips that limit in place of another.
pub static SANDBOX: LazyLock<Sandbox> = LazyLock::new(|| {
    Sandbox::new(Limits { time: Duration::from_mins(5), ..Limits::default() }).unwrap()
});
pub static COUNTER: Shared = Shared("counter", OnceLock::new());
pub static PROBE: Shared = Shared("probe", OnceLock::new());

/// Compiled once for all tests. Unlike a `LazyLock`, it tells each of them why that failed.
pub struct Shared(&'static str, OnceLock<Component>);

impl Deref for Shared {
    type Target = Component;

    fn deref(&self) -> &Component {
        self.1.get_or_init(|| SANDBOX.compile(&built(self.0)).unwrap())
    }
}

pub fn built(name: &str) -> Vec<u8> {
    let default = || concat!(env!("CARGO_MANIFEST_DIR"), "/../../target/plugins").into();
    let folder = PathBuf::from(std::env::var_os("FORESHORE_PLUGINS").unwrap_or_else(default));
    let path = folder.join(format!("{name}.wasm"));
    std::fs::read(&path).unwrap_or_else(|cause| {
        panic!("cannot read {}: {cause}; run ./x test, which builds it", path.display())
    })
}

pub fn invocation(function: &str, argument: Json) -> Invocation {
    let (function, argument) = (function.into(), argument.to_string().into());
    Invocation { plugin: "tested".into(), function, argument, ..Invocation::default() }
}

/// Asserts that a call failed through the plugin's fault, and says so.
#[track_caller]
pub fn assert_blamed(outcome: Result<Json>, cause: &str) {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Plugin, "{error}");
    assert!(error.message().starts_with("plugin \"tested\", function "), "{error}");
    assert!(error.message().contains(cause), "{error}");
}

/// Items by record id, and all that was asked of them. The namespace `secret` is denied, and a query
/// of `endless` uses all the time that it is allowed.
#[derive(Default)]
pub struct Table {
    pub items: BTreeMap<String, Item>,
    pub queries: Vec<Query>,
    pub aggregates: Vec<Aggregate>,
    pub searches: Vec<Search>,
    pub writes: Vec<Op>,
}

impl Table {
    pub fn of(values: &[(&str, &str)]) -> Self {
        let mut table = Self::default();
        values.iter().for_each(|(id, value)| table.set(id, value.to_string().into()));
        table
    }

    pub fn item(&mut self, id: &str) -> &mut Item {
        self.items.get_mut(id).unwrap()
    }

    pub fn call(&mut self, plugin: &Component, function: &str, argument: Json) -> Result<Json> {
        let outcome;
        (outcome, *self) = plugin.call(invocation(function, argument), std::mem::take(self));
        outcome.map(|result| serde_json::from_slice(&result).unwrap())
    }

    pub fn denial() -> Error {
        Error::denied("not for plugins")
    }

    fn set(&mut self, id: &str, value: Bytes) {
        self.items.insert(id.into(), Item { id: id.into(), value, ..Item::default() });
    }

    fn check(ns: &str) -> Result<()> {
        if ns == "secret" { Err(Self::denial()) } else { Ok(()) }
    }

    fn check_query(ns: &str, allowance: Allowance) -> Result<()> {
        if ns != "endless" {
            return Self::check(ns);
        }
        while !(allowance.out_of_time)() {
            std::thread::yield_now();
        }
        Err(Error::unavailable("gave up"))
    }
}

impl Transaction for Table {
    fn get(&mut self, get: Get) -> Result<Option<Item>> {
        Self::check(&get.ns)?;
        Ok(self.items.get(&get.id).cloned())
    }

    /// Looks at one record a page, so those outside the scope make empty pages.
    fn scan(&mut self, query: Query, allowance: Allowance) -> Result<Page> {
        Self::check_query(query.scope.ns(), allowance)?;
        let at = query.resume.as_ref().map_or(0, |token| token.0[0]);
        let item = self.items.values().nth(at.into());
        let next = item.map(|_| PageToken(vec![at + 1].into()));
        let items = item.filter(|item| item.id.starts_with(query.scope.prefix())).cloned();
        self.queries.push(query);
        Ok(Page {
            items: Vec::from_iter(items),
            next,
            position: Position::default(),
            index: None,
            sort: None,
        })
    }

    /// Takes in every item, whatever the query.
    fn aggregate(&mut self, asked: Aggregate, allowance: Allowance) -> Result<Aggregated> {
        Self::check_query(asked.query.scope.ns(), allowance)?;
        let mut aggregator = Aggregator::new(&asked)?;
        self.items.values().try_for_each(|item| aggregator.add(item, &item.value))?;
        self.aggregates.push(asked);
        aggregator.finish(Position::default(), None)
    }

    /// Finds every item.
    fn search(&mut self, search: Search, allowance: Allowance) -> Result<Vec<Hit>> {
        Self::check_query(search.scope.ns(), allowance)?;
        self.searches.push(search);
        let hit = |item| Hit { item, distance: Hit::UNMEASURED, score: Some(0.5) };
        Ok(self.items.values().cloned().map(hit).collect())
    }

    fn write(&mut self, op: Op) -> Result<()> {
        Self::check(op.ns())?;
        if let Op::Put(put) = &op
            && let Value::Inline(value) = &put.value
        {
            self.set(&put.id, value.clone());
        }
        self.writes.push(op);
        Ok(())
    }
}
