//! The dispatcher: one reading of the log, for all of a node's feeds, watches, sinks and indexes.
//!
//! If each of them read the log for itself, a commit would cost as much as there are subscribers.
//! So each states its [`Interest`], and the dispatcher reads each range of the log once, looks every
//! effect up in an index of those interests, and puts a [`Parcel`] in the mailbox of each subscriber
//! that it finds. The others are not visited at all. They learn how far the log has come only when
//! they ask.
//!
//! A subscriber keeps its own position, and asks its [`Subscription`] what comes [`Next`]. The
//! dispatcher is only a shortcut through the log. Where it cannot help, because the subscriber
//! started further back or was too slow, the subscriber reads the log by itself. So the dispatcher
//! never waits for anybody, and may forget anything.
//!
//! A live query has no use for the commits themselves. Its mailbox gets an [`Invalidation`] in place of
//! a parcel, and if it is dropped, it runs its query again.
//!
//! | File | Job |
//! | --- | --- |
//! | `index` | Which subscribers a key and its values concern |
//! | `router` | Groups the subscribers that are to get the same effects |
//! | `parcel` | A range of the log, and one group's part of it |
//! | `live` | What a commit or a pending write makes stale for each live query |
//! | `mailbox` | What waits for one subscriber |
//! | `machine` | The state machine, which is given views and ranges of the log |
//! | `driver` | The lock around it, the loop that drives it, and the subscriber's handle |

mod driver;
mod index;
mod live;
mod machine;
mod mailbox;
mod parcel;
mod router;
#[cfg(test)]
pub(crate) mod tests;

pub use self::driver::{Dispatcher, Subscription};
pub use self::index::Interest;
pub use self::live::Invalidation;
pub use self::machine::DispatchCounts;
pub use self::mailbox::Next;
pub use self::parcel::{Cut, FrameKey, LogRange, Parcel, Point};
pub(crate) use self::router::Router;
