//! What any node does for a peer: admission, grants, reads, watches and feeds.
//!
//! A core and an edge each implement [`Node`] for what only they can do, and share the rest. An
//! application with an embedded edge calls the same [`Service`] that [`Server`] puts on the network.

mod admission;
mod aggregate;
mod at_once;
mod background;
mod buffer;
mod caller;
mod disk;
mod door;
mod feed;
mod freshness;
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
mod stream;
pub mod survey;
mod sync_mark;
mod turns;
mod watch;

pub use admission::{Admitted, Gate, Pool, expected_reply_bytes, request_cost};
pub use at_once::AtOnce;
pub use background::{give_way, in_background};
pub use caller::{Caller, Identity};
pub use door::{Door, Errand, Events};
pub use feed::{Cursor, Share, Stretches, has_forked};
pub use indexer::keep_indexed;
pub use intake::time_to_arrive;
pub use meters::{Activity, Meters};
pub use node::{Ask, Lane, Node, blocking, forward, stopping, wait_for};
pub use presence::Presence;
pub use server::{Server, raise_open_file_limit};
pub use service::Service;
pub use snapshot::Pages;
pub use stream::STALL_LIMIT;
pub use sync_mark::SyncMark;
pub use turns::Turns;
pub use watch::Watching;
