//! What any node does for a peer: admission, access control, reads, watches and feeds.
//!
//! A request passes through these layers, and each knows only those below it:
//!
//! 1. [`Server`] accepts QUIC connections and authenticates them. The HTTP server comes in through
//!    [`DynService`], and an application with an embedded edge starts at step 3.
//! 2. `connection` reads requests off each stream, as the [`Pool`] of memory admits them.
//! 3. [`Service`] identifies the [`Caller`] and applies the request's access rule.
//! 4. `reads` and `feed` answer from an immutable view of the data. Anything else goes to the
//!    [`Node`], which a core and an edge each implement.
//! 5. The [`Dispatcher`] reads the log once for all watches and feeds, and wakes those that it touches.
//!
//! The build for a browser starts at step 3, and has no feeds.

#![cfg_attr(
    target_arch = "wasm32",
    allow(dead_code, unused_imports, reason = "parts that remain serve only the network's side")
)]

mod admission;
mod buffer;
mod call_limiter;
mod caller;
#[cfg(not(target_arch = "wasm32"))]
mod connection;
mod denial;
pub mod digests;
mod disk;
mod dispatch;
#[cfg(not(target_arch = "wasm32"))]
mod dyn_service;
#[cfg(not(target_arch = "wasm32"))]
mod feed;
#[cfg(not(target_arch = "wasm32"))]
mod handshakes;
mod indexer;
#[cfg(not(target_arch = "wasm32"))]
mod managing;
mod meters;
mod node;
mod presence;
mod reads;
#[cfg(not(target_arch = "wasm32"))]
mod renewal;
#[cfg(not(target_arch = "wasm32"))]
mod revocation;
#[cfg(not(target_arch = "wasm32"))]
mod run;
#[cfg_attr(target_arch = "wasm32", path = "no_server.rs")]
mod server;
mod service;
#[cfg(not(target_arch = "wasm32"))]
mod slots;
mod steps;
mod token_expiry;
mod users;
mod views;
#[cfg(not(target_arch = "wasm32"))]
mod websockets;

pub use admission::{Admitted, ConnectionBudget, Lane, Pool, request_cost};
pub use call_limiter::CallLimiter;
pub use caller::{Caller, Forwarded, Identity};
#[cfg(not(target_arch = "wasm32"))]
pub use connection::{STALL_LIMIT, time_to_arrive};
pub use dispatch::{
    Cut, DispatchCounts, Dispatcher, Interest, Invalidation, LogRange, Next, Parcel, Point,
    Subscription,
};
#[cfg(not(target_arch = "wasm32"))]
pub use dyn_service::{DynService, RequestOptions};
#[cfg(not(target_arch = "wasm32"))]
pub use feed::{
    Cadence, Feed, FeedCounts, Follower, Outgoing, Room, Standing, Turn, Wait, has_forked,
    quiet_among, take_turns,
};
pub use foreshore_runtime::processors;
#[cfg(not(target_arch = "wasm32"))]
pub use foreshore_runtime::{in_background, lower_thread_priority, steady_clock};
pub use indexer::run_indexer;
pub use meters::Meters;
pub use node::{
    Attempt, Need, Node, RequestContext, blocking, forward, stopping, wait_for, wait_for_position,
};
pub use presence::Presence;
pub use reads::freshness::freshen_for_call;
pub use reads::get::{GetView, get_for_host, get_item};
pub use reads::live_query::Updates;
pub use reads::live_subscription::LiveSubscription;
pub use reads::live_watch::{LiveWatch, WatchOwner};
pub use reads::ordered::page_for_host;
pub use reads::snapshot::Pages;
pub use reads::watch::{Events, WatchStream};
#[cfg(not(target_arch = "wasm32"))]
pub use run::RUN_WRITES;
pub use server::Server;
#[cfg(not(target_arch = "wasm32"))]
pub use server::raise_open_file_limit;
pub use service::Service;
#[cfg(not(target_arch = "wasm32"))]
pub use slots::ConnectionCounts;
pub use users::{KeyRefreshes, Login, Verified};
pub use views::{ViewSender, run_dispatcher};
#[cfg(not(target_arch = "wasm32"))]
pub use websockets::{WebSocketPermit, WebSockets};
