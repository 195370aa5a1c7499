//! The plugins under test, and a transaction for them to run in.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::path::PathBuf;
use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use foreshore_host::{Component, Invocation, Limits, Sandbox, Transaction};
use foreshore_model::{
    Error, ErrorKind, Get, Item, Op, Page, PageToken, Position, Query, Result, Value,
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

/// Items by record id, and all that was asked of them. The namespace `secret` is denied.
#[derive(Default)]
pub struct Table {
    pub items: BTreeMap<String, Item>,
    pub queries: Vec<Query>,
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
}

impl Transaction for Table {
    fn get(&mut self, get: Get) -> Result<Option<Item>> {
        Self::check(&get.ns)?;
        Ok(self.items.get(&get.id).cloned())
    }

    /// Looks at one record a page, so those outside the scope make empty pages.
    fn scan(&mut self, query: Query) -> Result<Page> {
        Self::check(query.scope.ns())?;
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
