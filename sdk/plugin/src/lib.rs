//! Write Foreshore plugins in Rust.
//!
//! A function takes a [`Transaction`] and an argument that serde can read, and returns a result
//! that serde can write. Its writes commit together if it returns `Ok`; an error or a panic commits
//! nothing, and its message goes to the caller.
//!
//! ```
//! use foreshore_plugin::{Put, Result, Transaction};
//!
//! fn sell(tx: &Transaction, sku: String) -> Result<u32> {
//!     let stock: u32 = tx.get("stock", &sku).ok_or("no such product")?.json()?;
//!     let left = stock.checked_sub(1).ok_or("sold out")?;
//!     tx.put(Put::json("stock", sku, &left)?);
//!     Ok(left)
//! }
//!
//! foreshore_plugin::functions!(sell);
//!
//! // Outside WebAssembly the same code runs on a transaction in memory, for `cargo test`.
//! let tx = Transaction::in_memory();
//! tx.put(Put::new("stock", "tea", "1"));
//! assert_eq!(sell(&tx, "tea".into()).unwrap(), 0);
//! assert_eq!(sell(&tx, "tea".into()).unwrap_err().to_string(), "sold out");
//! ```
//!
//! A namespace's validator is a function that takes a [`Change`]. A compaction policy takes a
//! [`Record`] and its config. A [`metric!`] takes its config and two vectors.

#![warn(missing_docs)]

mod aggregate;
mod change;
#[doc(hidden)]
pub mod export;
mod log;
mod policy;
mod read;
mod search;
mod transaction;
mod write;

#[cfg_attr(target_arch = "wasm32", path = "backend/node.rs")]
#[cfg_attr(not(target_arch = "wasm32"), path = "backend/memory.rs")]
mod backend;

#[doc(hidden)]
pub mod bindings {
    wit_bindgen::generate!({
        path: "wit/0.1",
        world: "function-plugin",
        pub_export_macro: true,
        export_macro_name: "export_plugin",
        additional_derives: [PartialEq],
    });
}

#[doc(hidden)]
pub mod query_bindings {
    wit_bindgen::generate!({
        path: "wit/0.2",
        world: "function-imports",
        additional_derives: [PartialEq],
    });
}

#[doc(hidden)]
pub mod policy_bindings {
    wit_bindgen::generate!({
        path: "wit/0.1",
        world: "policy-plugin",
        pub_export_macro: true,
        export_macro_name: "export_policy",
        additional_derives: [PartialEq],
        with: { "foreshore:plugin/runtime@0.1.0": crate::bindings::foreshore::plugin::runtime },
    });
}

#[doc(hidden)]
pub mod metric_bindings {
    wit_bindgen::generate!({
        path: "wit/0.1",
        world: "metric-plugin",
        pub_export_macro: true,
        export_macro_name: "export_metric",
        with: { "foreshore:plugin/runtime@0.1.0": crate::bindings::foreshore::plugin::runtime },
    });
}

use bindings::foreshore::plugin::runtime;
use query_bindings::foreshore::plugin::transaction as wit;

pub use aggregate::GroupBy;
pub use change::{Change, Content};
pub use log::log;
pub use policy::{Entry, Items, Record};
pub use read::{Query, Scan};
pub use runtime::Level;
pub use search::Search;
pub use transaction::Transaction;
pub use wit::{Expiry, Hit, Item, Timestamp};
pub use write::{Delete, DeleteRange, Patch, Put};

/// Any error at all: `?` converts other errors, and `.into()` a message.
pub type Error = Box<dyn std::error::Error>;

/// What a plugin's functions return.
pub type Result<T, E = Error> = std::result::Result<T, E>;
