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

mod admission;
mod background;
mod buffer;
mod call_limiter;
mod caller;
mod connection;
mod denial;
pub mod digests;
mod disk;
mod dispatch;
mod dyn_service;
mod feed;
mod handshakes;
mod indexer;
mod managing;
mod meters;
mod node;
mod presence;
mod reads;
mod renewal;
mod revocation;
mod run;
mod server;
mod service;
mod slots;
mod steady_clock;
mod token_expiry;
mod users;
mod views;

pub use admission::{Admitted, ConnectionBudget, Lane, Pool, request_cost};
pub use background::{in_background, lower_thread_priority, processors};
pub use call_limiter::CallLimiter;
pub use caller::{Caller, Forwarded, Identity};
pub use connection::{STALL_LIMIT, time_to_arrive};
pub use dispatch::{
    Cut, DispatchCounts, Dispatcher, Interest, Invalidation, LogRange, Next, Parcel, Point,
    Subscription,
};
pub use dyn_service::{DynService, RequestOptions};
pub use feed::{
    Cadence, Feed, FeedCounts, Follower, Outgoing, Room, Standing, Turn, Wait, has_forked,
    quiet_among, take_turns,
};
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
pub use run::RUN_WRITES;
pub use server::{Server, raise_open_file_limit};
pub use service::Service;
pub use slots::ConnectionCounts;
pub use steady_clock::steady_clock;
pub use users::{KeyRefreshes, Login, Verified};
pub use views::{ViewSender, run_dispatcher};
