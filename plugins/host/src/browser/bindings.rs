//! The types and host functions of each version of the contract, as Wasmtime generates them natively.
//!
//! They restate `wit/`, in its order. That order is the binary layout, and a released version never
//! changes.

use super::store::with_session;
use super::{Error, Result};
use crate::contract::{self, check_version};
use crate::polyfill::abi::{
    HostFunction, Layout, Reader, Value, Writer, no_such_case, records, serve, variant,
};

/// The host function that a component imports under these names.
pub(super) fn resolve(interface: &str, function: &str) -> Result<HostFunction> {
    check_version([interface])?;
    let find = match interface.trim_end_matches(|c: char| c.is_ascii_digit()) {
        "foreshore:plugin/runtime@0.1." => v0_1::runtime::find,
        "foreshore:plugin/runtime@0.2." => v0_2::runtime::find,
        contract::v0_1::TRANSACTION => v0_1::transaction::find,
        contract::v0_2::TRANSACTION => v0_2::transaction::find,
        _ => |_: &str| None,
    };
    find(&function.replace('-', "_")).ok_or_else(|| {
        Error::msg(format!("it imports {function} from {interface}, which is not provided here"))
    })
}

/// Declares an interface's trait `Host`, and `find`, which gives one of its methods to a plugin.
macro_rules! functions {
    ($(fn $name:ident($($argument:ident: $ty:ty),*) -> $result:ty;)*) => {
        pub(crate) trait Host {
            $(fn $name(&mut self, $($argument: $ty),*) -> Result<$result>;)*
        }

        pub(crate) fn find(name: &str) -> Option<HostFunction> {
            match name {
                $(stringify!($name) => Some(|guest, flat| {
                    records! { Arguments { $($argument: $ty),* } }
                    serve(guest, flat, |Arguments { $($argument),* }| {
                        with_session(|session| Host::$name(session, $($argument),*))
                    })
                }),)*
                _ => None,
            }
        }
    };
}

/// Declares the interfaces of a version, given what its `transaction` has beyond that of every version.
macro_rules! version {
    (records { $($records:tt)* } functions { $($functions:tt)* }) => {
        pub(crate) mod runtime {
            use super::super::*;

            pub(crate) enum Level { Debug, Info, Warn, Error }
            variant!(Level { 0 => Debug, 1 => Info, 2 => Warn, 3 => Error });

            functions! {
                fn log(level: Level, message: String) -> ();
                fn config() -> Option<String>;
                fn abort(message: String) -> ();
            }
        }

        pub(crate) mod transaction {
            use super::super::*;

            pub(crate) enum Expiry { Inherit, After(u64), At(i64), Never }
            variant!(Expiry { 0 => Inherit, 1 => After(span: u64), 2 => At(time: i64), 3 => Never });

            pub(crate) enum Records { Id(String), Prefix(String) }
            variant!(Records { 0 => Id(id: String), 1 => Prefix(prefix: String) });

            records! {
                Item {
                    id: String, key: Vec<u8>, value: Vec<u8>, vector: Option<Vec<f32>>,
                    timestamp: i64, expires_at: Option<i64>,
                }
                NewItem {
                    ns: String, id: String, key: Vec<u8>, value: Vec<u8>, vector: Option<Vec<f32>>,
                    timestamp: Option<i64>, expiry: Expiry,
                }
                KeyRange { start: Vec<u8>, end: Option<Vec<u8>> }
                Page { items: Vec<Item>, next: Option<Vec<u8>> }
                $($records)*
            }

            functions! {
                fn get(ns: String, id: String, key: Vec<u8>) -> Option<Item>;
                fn scan(query: Query, resume: Option<Vec<u8>>) -> Page;
                fn put(item: NewItem) -> ();
                fn delete(ns: String, id: String, key: Vec<u8>, timestamp: Option<i64>) -> ();
                fn delete_range(ns: String, id: String, keys: KeyRange, timestamp: Option<i64>) -> ();
                fn caller() -> String;
                fn time() -> i64;
                $($functions)*
            }
        }
    };
}

pub(crate) mod v0_1 {
    version! {
        records {
            Query {
                ns: String, records: Records, keys: KeyRange, filter: Option<String>,
                reverse: bool, keys_only: bool, limit: Option<u64>,
            }
        }
        functions {}
    }
}

pub(crate) mod v0_2 {
    version! {
        records {
            Addition { field: String, by: String }
            ItemPatch {
                ns: String, id: String, key: Vec<u8>, merge: Option<String>, add: Vec<Addition>,
                if_exists: bool,
            }
            IdRange { start: Option<String>, end: Option<String> }
            Query {
                ns: String, records: Records, ids: IdRange, keys: KeyRange, filter: Option<String>,
                params: Option<String>, order_by: Option<String>, select: Option<String>,
                reverse: bool, keys_only: bool, limit: Option<u64>,
            }
            Aggregation {
                query: Query, statistics: String, group_by: Option<String>,
                time_zone: Option<String>,
            }
            Group { group: String, value: String }
            KeywordSearch {
                ns: String, prefix: String, index: Option<String>, text: String, k: u32,
                filter: Option<String>, params: Option<String>, keys_only: bool,
            }
            Hit { item: Item, score: f32 }
        }
        functions {
            fn aggregate(request: Aggregation) -> Vec<Group>;
            fn search(request: KeywordSearch) -> Vec<Hit>;
            fn patch(change: ItemPatch) -> ();
            fn claims() -> Option<String>;
        }
    }
}
