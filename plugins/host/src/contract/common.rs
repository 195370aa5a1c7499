//! What is the same in every version of the contract.
//!
//! Each version has types of its own, so these are macros. They use `Result`, and the
//! modules `runtime` and `wit`, of the version that expands them.

/// The whole of `runtime::Host`.
macro_rules! runtime_methods {
    () => {
        fn log(&mut self, level: runtime::Level, message: String) -> Result<()> {
            use foreshore_model::plugin::Level;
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
            Err(crate::backend::Error::msg(message))
        }
    };
}

/// The methods of `wit::Host` that take no query or patch.
macro_rules! item_methods {
    () => {
        fn get(&mut self, ns: String, id: String, key: Vec<u8>) -> Result<Option<wit::Item>> {
            let get = foreshore_model::Get { ns, id, key: key.into() };
            Ok(Session::get(self, get)?.map(Into::into))
        }

        fn put(&mut self, item: wit::NewItem) -> Result<()> {
            use foreshore_model::{Expiry, Op, Put, Timestamp};
            use std::time::Duration;
            self.write(Op::Put(Put {
                key: item.key.into(),
                vector: item.vector.as_deref().map(Into::into),
                timestamp: item.timestamp.map(Timestamp::from_micros),
                expiry: match item.expiry {
                    wit::Expiry::Inherit => None,
                    wit::Expiry::After(span) => Some(Expiry::After(Duration::from_micros(span))),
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
            use foreshore_model::{Delete, Op, Timestamp};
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
            use foreshore_model::{DeleteRange, Op, Timestamp};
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
    };
}

/// Between Foreshore's types and those of `wit`.
macro_rules! conversions {
    () => {
        impl wit::Records {
            fn into_query(self, ns: String) -> foreshore_model::Query {
                use foreshore_model::{Query, Scope};
                match self {
                    Self::Id(id) => Query::record(ns, id),
                    Self::Prefix(prefix) => Query::scope(Scope::new(ns, prefix)),
                }
            }
        }

        impl From<foreshore_model::Item> for wit::Item {
            fn from(item: foreshore_model::Item) -> Self {
                Self {
                    id: item.id,
                    key: item.key.into(),
                    value: item.value.into(),
                    vector: item.vector.map(|vector| vector.components().collect()),
                    timestamp: item.timestamp.as_micros(),
                    expires_at: item.expires_at.map(|time| time.as_micros()),
                }
            }
        }

        impl From<foreshore_model::Page> for wit::Page {
            fn from(page: foreshore_model::Page) -> Self {
                Self {
                    items: page.items.into_iter().map(Into::into).collect(),
                    next: page.next.map(|token| token.0.into()),
                }
            }
        }
    };
}

pub(super) use {conversions, item_methods, runtime_methods};
