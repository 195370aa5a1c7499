//! Version 0.1 of the plugin interface: bindings for its three WIT worlds (function, policy and
//! metric), and conversions between their types and Foreshore's.

use foreshore_model::plugin::Decision;
use foreshore_model::{PageToken, Query, Timestamp};
use wasmtime::component::{HasSelf, Linker};
use wasmtime::{Result, Store};

use self::bindings::foreshore::plugin::{runtime, transaction as wit};
use self::policy_bindings::exports::foreshore::plugin::policy;
use self::policy_bindings::foreshore::plugin::compaction;
use super::common::{conversions, item_methods, runtime_methods};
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

// The version, and the names of interfaces, up to their patch number.
pub const VERSION: &str = "0.1.";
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
    runtime_methods!();
}

impl wit::Host for Session {
    item_methods!();

    fn scan(&mut self, query: wit::Query, resume: Option<Vec<u8>>) -> Result<wit::Page> {
        let query = Query {
            from: query.keys.start.into(),
            to: query.keys.end.map(Into::into),
            filter: query.filter.map(|text| text.parse()).transpose().map_err(bad_request)?,
            reverse: query.reverse,
            keys_only: query.keys_only,
            limit: query.limit,
            resume: resume.map(|token| PageToken(token.into())),
            ..query.records.into_query(query.ns)
        };
        Session::scan(self, query).map(Into::into)
    }
}

conversions!();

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
