//! Version 0.1 of the plugin interface: bindings for its three WIT worlds (function, policy and
//! metric), and conversions between their types and Foreshore's.

use std::time::Duration;

use foreshore_model::plugin::{Decision, Level};
use foreshore_model::{
    Delete, DeleteRange, Expiry, Get, Item, Op, PageToken, Put, Query, Scope, Timestamp,
};
use wasmtime::component::{HasSelf, Linker};
use wasmtime::{Error, Result, Store};

use self::bindings::foreshore::plugin::{runtime, transaction as wit};
use self::policy_bindings::exports::foreshore::plugin::policy;
use self::policy_bindings::foreshore::plugin::compaction;
use crate::call::Subject;
use crate::session::{Entry, EntryPage, Returned, Session, bad_request};

pub use self::bindings::{FunctionPlugin, FunctionPluginPre};
pub use self::metric_bindings::{MetricPlugin, MetricPluginPre};
pub use self::policy_bindings::{PolicyPlugin, PolicyPluginPre};

mod bindings {
    wasmtime::component::bindgen!({
        path: "wit/0.1",
        world: "function-plugin",
        imports: { default: trappable },
    });
}

mod policy_bindings {
    wasmtime::component::bindgen!({
        path: "wit/0.1",
        world: "policy-plugin",
        imports: { default: trappable },
        with: {
            "foreshore:plugin/runtime": crate::contract::v0_1::bindings::foreshore::plugin::runtime,
        },
    });
}

mod metric_bindings {
    wasmtime::component::bindgen!({
        path: "wit/0.1",
        world: "metric-plugin",
        imports: { default: trappable },
        with: {
            "foreshore:plugin/runtime": crate::contract::v0_1::bindings::foreshore::plugin::runtime,
        },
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
    compaction::add_to_linker::<_, HasSelf<_>>(linker, |session| session)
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

impl PolicyPlugin {
    pub(crate) fn compact(
        &self,
        store: &mut Store<Session>,
        subject: &Subject,
    ) -> Returned<Option<Timestamp>> {
        let subject = policy::Subject {
            ns: subject.ns.clone(),
            id: subject.id.clone(),
            time: subject.time.as_micros(),
            horizon: subject.horizon.map(Timestamp::as_micros),
        };
        let returned = self.foreshore_plugin_policy().call_compact(store, &subject)?;
        Ok(returned.map(|again| again.map(Timestamp::from_micros)))
    }
}

impl compaction::Host for Session {
    fn get(&mut self, key: Vec<u8>) -> Result<Option<compaction::Entry>> {
        Ok(self.get_entry(&key)?.map(Into::into))
    }

    fn begin(&mut self, reverse: bool, keys_only: bool) -> Result<u32> {
        self.begin_pass(reverse, keys_only)
    }

    fn read(&mut self, pass: u32) -> Result<compaction::Page> {
        let EntryPage { entries, more } = self.read_pass(pass)?;
        Ok(compaction::Page { entries: entries.into_iter().map(Into::into).collect(), more })
    }

    fn drop_item(&mut self, key: Vec<u8>) -> Result<()> {
        self.decide(Decision::Drop { key: key.into() })
    }

    fn rewrite(&mut self, key: Vec<u8>, value: Vec<u8>) -> Result<()> {
        self.decide(Decision::Rewrite { key: key.into(), value: value.into() })
    }

    fn summarise(&mut self, sources: Vec<Vec<u8>>, key: Vec<u8>, value: Vec<u8>) -> Result<()> {
        let sources = sources.into_iter().map(Into::into).collect();
        self.decide(Decision::Summarise { sources, key: key.into(), value: value.into() })
    }

    fn tolerate_puts(&mut self) -> Result<()> {
        Session::tolerate_puts(self)
    }
}

impl From<Entry> for compaction::Entry {
    fn from(Entry { item, keys_only }: Entry) -> Self {
        let vector = item.vector.filter(|_| !keys_only);
        Self {
            key: item.key.into(),
            size: item.large.as_ref().map_or(item.value.len() as u64, |large| large.len),
            value: (!keys_only && item.large.is_none()).then(|| item.value.into()),
            vector: vector.map(|vector| vector.components().collect()),
            timestamp: item.timestamp.as_micros(),
            expires_at: item.expires_at.map(Timestamp::as_micros),
        }
    }
}
