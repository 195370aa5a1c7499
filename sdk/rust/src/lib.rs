//! One API over a remote Foreshore node or an edge embedded in the application.
//!
//! ```no_run
//! use foreshore::{Db, EdgeOptions, Put};
//!
//! # async fn example(ticket: String) -> foreshore::Result<()> {
//! let db = Db::open(EdgeOptions::new("till-data").ticket(ticket)).await?;
//! db.ready().await?;
//!
//! // Both work with the network down.
//! db.write(Put::new("sales", "shop-7/0001", r#"{"sku":"tea","pence":240}"#)).await?;
//! let price = db.get("prices", "tea", "").await?;
//! # Ok(())
//! # }
//! ```
//!
//! [`Db::connect`] gives the same API over the network, and [`blocking::Db`] gives it without async.
//! An application's users need no ticket: they give a [`SignIn`] to [`Db::sign_in`] or to an edge.

#![warn(missing_docs)]

mod administration;
#[cfg(not(target_arch = "wasm32"))]
pub mod blocking;
mod cores;
mod db;
mod delayed;
mod indexes;
mod issuers;
mod large;
mod live;
mod outbox;
mod remote;
mod search;
mod series;
mod sessions;
#[cfg(all(feature = "edge", not(target_arch = "wasm32")))]
mod sharing;
mod sign_in;
mod sinks;
mod snapshot;
mod validation;
mod watch;

pub use bytes::Bytes;
pub use db::Db;
#[cfg(feature = "edge")]
pub use foreshore_edge::{EdgeOptions, ListenAddress, LocalView};
pub use foreshore_model::*;
pub use foreshore_net::{SignIn, SignOut, TokenResult};
