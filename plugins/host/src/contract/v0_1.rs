//! Version 0.1 of the contract.

mod metric;
mod policy;

use std::time::Duration;

use foreshore_model::plugin::Level;
use foreshore_model::{
    Delete, DeleteRange, Expiry, Get, Item, Op, PageToken, Put, Query, Scope, Timestamp,
};
use wasmtime::component::{HasSelf, Linker};
use wasmtime::{Error, Result, Store};

use self::bindings::foreshore::plugin::{runtime, transaction as wit};
pub use self::bindings::{FunctionPlugin, FunctionPluginPre};
pub use self::metric::{MetricPlugin, MetricPluginPre};
pub use self::policy::{PolicyPlugin, PolicyPluginPre};
use super::Returned;
use crate::session::{Session, bad_request};

mod bindings {
    wasmtime::component::bindgen!({
        path: "wit/0.1",
        world: "function-plugin",
        imports: { default: trappable },
    });
}

// The names of interfaces, up to their patch number.
pub const FUNCTIONS: &str = "foreshore:plugin/functions@0.1.";
pub const TRANSACTION: &str = "foreshore:plugin/transaction@0.1.";
pub const POLICY: &str = "foreshore:plugin/policy@0.1.";
pub const METRIC: &str = "foreshore:plugin/metric@0.1.";
pub const COMPACTION: &str = "foreshore:plugin/compaction@0.1.";

pub fn link(linker: &mut Linker<Session>) -> Result<()> {
    FunctionPlugin::add_to_linker::<_, HasSelf<_>>(linker, |session| session)?;
    policy::link(linker)
}

impl FunctionPlugin {
    pub(crate) fn names(&self, store: &mut Store<Session>) -> Result<Vec<String>> {
        self.foreshore_plugin_functions().call_names(store)
    }

    pub(crate) fn check_config(&self, store: &mut Store<Session>) -> Returned<()> {
        self.foreshore_plugin_functions().call_check_config(store)
    }

    pub(crate) fn call(
        &self,
        store: &mut Store<Session>,
        name: &str,
        argument: &str,
    ) -> Returned<String> {
        self.foreshore_plugin_functions().call_call(store, name, argument)
    }
}

impl runtime::Host for Session {
    fn log(&mut self, level: runtime::Level, message: String) -> Result<()> {
        let level = match level {
            runtime::Level::Debug => Level::Debug,
            runtime::Level::Info => Level::Info,
            runtime::Level::Warn => Level::Warn,
            runtime::Level::Error => Level::Error,
        };
        Session::log(self, level, &message)
    }

    fn config(&mut self) -> Result<Option<String>> {
        Ok(self.invocation.config.clone())
    }

    fn abort(&mut self, message: String) -> Result<()> {
        Err(Error::msg(message))
    }
}

impl wit::Host for Session {
    fn get(&mut self, ns: String, id: String, key: Vec<u8>) -> Result<Option<wit::Item>> {
        Ok(Session::get(self, Get { ns, id, key: key.into() })?.map(Into::into))
    }

    fn scan(&mut self, query: wit::Query, resume: Option<Vec<u8>>) -> Result<wit::Page> {
        let records = match query.records {
            wit::Records::Id(id) => Query::record(query.ns, id),
            wit::Records::Prefix(prefix) => Query::scope(Scope::new(query.ns, prefix)),
        };
        let query = Query {
            from: query.keys.start.into(),
            to: query.keys.end.map(Into::into),
            filter: query.filter.map(|text| text.parse()).transpose().map_err(bad_request)?,
            reverse: query.reverse,
            keys_only: query.keys_only,
            limit: query.limit,
            resume: resume.map(|token| PageToken(token.into())),
            ..records
        };
        let page = Session::scan(self, query)?;
        Ok(wit::Page {
            items: page.items.into_iter().map(Into::into).collect(),
            next: page.next.map(|token| token.0.into()),
        })
    }

    fn put(&mut self, item: wit::NewItem) -> Result<()> {
        self.write(Op::Put(Put {
            key: item.key.into(),
            vector: item.vector.as_deref().map(Into::into),
            timestamp: item.timestamp.map(Timestamp::from_micros),
            expiry: match item.expiry {
                wit::Expiry::Inherit => None,
                wit::Expiry::After(micros) => Some(Expiry::After(Duration::from_micros(micros))),
                wit::Expiry::At(micros) => Some(Expiry::At(Timestamp::from_micros(micros))),
                wit::Expiry::Never => Some(Expiry::Never),
            },
            ..Put::new(item.ns, item.id, item.value)
        }))
    }

    fn delete(
        &mut self,
        ns: String,
        id: String,
        key: Vec<u8>,
        timestamp: Option<i64>,
    ) -> Result<()> {
        let timestamp = timestamp.map(Timestamp::from_micros);
        self.write(Op::Delete(Delete { timestamp, ..Delete::new(ns, id).key(key) }))
    }

    fn delete_range(
        &mut self,
        ns: String,
        id: String,
        keys: wit::KeyRange,
        timestamp: Option<i64>,
    ) -> Result<()> {
        self.write(Op::DeleteRange(DeleteRange {
            from: keys.start.into(),
            to: keys.end.map(Into::into),
            timestamp: timestamp.map(Timestamp::from_micros),
            ..DeleteRange::record(ns, id)
        }))
    }

    fn caller(&mut self) -> Result<String> {
        Ok(self.invocation.caller.clone())
    }

    fn time(&mut self) -> Result<i64> {
        Ok(self.invocation.time.as_micros())
    }
}

impl From<Item> for wit::Item {
    fn from(item: Item) -> Self {
        Self {
            id: item.id,
            key: item.key.into(),
            value: item.value.into(),
            vector: item.vector.map(|vector| vector.components().collect()),
            timestamp: item.timestamp.as_micros(),
            expires_at: item.expires_at.map(Timestamp::as_micros),
        }
    }
}
