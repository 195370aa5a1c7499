//! What any node does for a peer: admission, grants, reads, watches and feeds.
//!
//! A core and an edge each implement [`Node`] for what only they can do, and share the rest. An
//! application with an embedded edge calls the same [`Service`] that [`Server`] puts on the network.

mod admission;
mod aggregate;
mod background;
mod buffer;
mod call_limiter;
mod caller;
pub mod digests;
mod disk;
mod dyn_service;
mod feed;
mod freshness;
mod get;
mod indexer;
mod intake;
mod meters;
mod node;
mod pipeline;
mod presence;
mod reads;
mod renewal;
mod search;
mod server;
mod service;
mod snapshot;
mod steady_clock;
mod stream;
mod watch;

pub use admission::{Admitted, ConnectionBudget, Pool, request_cost};
pub use background::{give_way, in_background};
pub use call_limiter::CallLimiter;
pub use caller::{Caller, Identity};
pub use dyn_service::{DynService, Events, RequestOptions};
pub use feed::{Cursor, FeedSubscription, LogRangeCache, has_forked};
pub use get::GetView;
pub use indexer::run_indexer;
pub use intake::time_to_arrive;
pub use meters::Meters;
pub use node::{Lane, Node, RequestContext, blocking, forward, stopping, wait_for};
pub use presence::Presence;
pub use server::{Server, raise_open_file_limit};
pub use service::Service;
pub use snapshot::Pages;
pub use steady_clock::steady_clock;
pub use stream::STALL_LIMIT;
pub use watch::WatchStream;
