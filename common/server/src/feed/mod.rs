//! The replication feed of one edge.
//!
//! The edge is sent each commit, filtered to its scopes. If it is new, is behind the retained log, or
//! has gained scopes, it is also sent a copy of the rows in chunks, interleaved with the commits.
//!
//! A feed that is level takes its commits from the [dispatcher](crate::dispatch), on its own task. All
//! other reading is done in turns, on a few blocking threads, and what it brings is sent when the network's
//! threads have nothing else to do. No feed waits for memory that another holds.
//!
//! | File | Job |
//! | --- | --- |
//! | `follower` | What the edge is to hold |
//! | `cursor` | The messages that take it there |
//! | `machine` | The feed as a state machine, level or behind |
//! | `cadence` | When a level feed sends marks and heartbeats |
//! | `pacer` | What the cadence goes by: the number of feeds, and the edge's prompts |
//! | `catch_up` | Turns, and the pass over the log that they share |
//! | `budget` | How much each feed may hold in memory |
//! | `frames` | Encoding, and whether a frame fits in that |
//! | `spool` | Where the frames wait that do not |
//! | `throttle` | When bulk bytes may go to QUIC |
//! | `link`, `scheduler` | Streams and threads |
//!
//! Only the last four and this file wait.

mod budget;
mod cadence;
mod catch_up;
mod cursor;
mod follower;
mod frames;
mod link;
mod machine;
mod pacer;
mod scheduler;
mod spool;
#[cfg(test)]
mod tests;
mod throttle;

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use foreshore_model::feed::Follow;
use foreshore_model::{Error, ErrorKind, Position, Result};
use foreshore_net::FrameWriter;
use foreshore_protocol::EdgeCapabilities;
use foreshore_state::{KeyRange, previous};
use tokio::time::{Instant, sleep_until, timeout};

pub use self::cadence::{Cadence, Wait, quiet_among};
pub use self::catch_up::{Turn, take_turns};
pub use self::cursor::Outgoing;
pub use self::follower::Follower;
use self::link::Link;
pub use self::machine::{Feed, Room, Standing};
pub(crate) use self::pacer::{OpenFeeds, Pacer, Prompts};
pub use self::scheduler::FeedCounts;
pub(crate) use self::scheduler::FeedScheduler;
pub(crate) use self::spool::SpoolDisk;
use crate::{Identity, Node, wait_for};

/// How often a copy that waits for its link checks that the log is not moving on without it.
const AGEING_INTERVAL: Duration = Duration::from_millis(250);

/// Checks an edge's request, and works out where its feed starts.
pub(crate) async fn open<N: Node>(
    node: &Arc<N>,
    (identity, capabilities): (&Identity, EdgeCapabilities),
    follow: Box<Follow>,
    deadline: Instant,
) -> Result<Box<Feed<N::Snapshot>>> {
    let mut follower = Follower::new(node.member().clone(), identity.clone(), &follow)?;
    follower.holds_subtrees = capabilities.holds_subtrees;
    follower.names_members = capabilities.names_members;
    follower.holds_filtered = capabilities.holds_filtered;
    follower.filter(&node.view())?;
    if !follower.holds_filtered {
        follower.check_is_useful(&follow, node.view().catalog())?;
    }
    let head = |within| async move {
        node.head(within, deadline).await.map_err(|error| {
            error.context("this node is behind the edge, and cannot learn the newest position")
        })
    };
    let reaches = |position| async move {
        wait_for(&**node, deadline, |view| view.replica.has_reached(position)).await.is_some()
    };
    let forked = match follow.held {
        Some((position, _)) if !node.view().replica.has_reached(position) => {
            has_forked(position, head, reaches).await?
        }
        _ => false,
    };
    let max_previous =
        if capabilities.fills_previous { previous::SENT_WHOLE_BYTES } else { usize::MAX };
    let (dispatcher, node) = (node.dispatcher().clone(), node.clone());
    let estimate = Box::new(move |ranges: &[KeyRange]| node.approximate_bytes(ranges).unwrap_or(0));
    Feed::new(dispatcher, follower, (*follow, forked), max_previous, estimate).map(Box::new)
}

/// Runs until the edge can no longer be fed, and says why.
pub(crate) async fn run<N: Node>(
    scheduler: &Arc<FeedScheduler<N::Snapshot>>,
    feed: Box<Feed<N::Snapshot>>,
    pacer: &mut Pacer<'_, N>,
    (id, writer): (u64, &mut FrameWriter),
) -> Error {
    let mut link = Link::new(id, writer, &scheduler.shared);
    let Err(cause) = send_all(scheduler, feed, pacer, &mut link).await;
    pacer.interrupt(false);
    // The error follows the last whole frame.
    link.drain().await.ok();
    cause
}

/// Ten thousand of these may be waiting while level, so the futures of the other states are boxed.
async fn send_all<N: Node>(
    scheduler: &Arc<FeedScheduler<N::Snapshot>>,
    mut feed: Box<Feed<N::Snapshot>>,
    pacer: &mut Pacer<'_, N>,
    link: &mut Link<'_>,
) -> Result<Infallible> {
    let mut timer = pin!(sleep_until(Instant::now()));
    loop {
        let now = Instant::now();
        let standing = match link.room(now) {
            Some(room) => feed.poll_sharing(room, |cut| link.can_share(cut))?,
            None => Standing::Full,
        };
        if standing == Standing::Level {
            link.note_level(feed.outgoing_bytes() > 0);
            let (until, or_moved) = pacer.send(&mut feed, link, now);
            if timer.deadline() != until {
                timer.as_mut().reset(until);
            }
            let has_work = pin!(async {
                tokio::select! {
                    biased;
                    () = feed.touched() => {}
                    () = feed.regranted() => {}
                    () = &mut timer => {}
                    () = pacer.prompted() => {}
                    () = feed.moved(), if or_moved => {}
                }
            });
            link.wait_for(has_work).await?;
        } else {
            let is_behind = standing == Standing::Behind;
            link.send(feed.take_outgoing());
            pacer.interrupt(is_behind);
            feed = match is_behind {
                true => Box::pin(scheduler.take_turn(feed, link, true)).await?,
                false => Box::pin(wait_for_room::<N>(scheduler, feed, link)).await?,
            };
        }
        tokio::task::consume_budget().await;
    }
}

/// A copy goes on reading the log meanwhile if it must. Most commits are not for the part that it has
/// sent, so it can finish under more writes than its link could carry.
async fn wait_for_room<N: Node>(
    scheduler: &Arc<FeedScheduler<N::Snapshot>>,
    mut feed: Box<Feed<N::Snapshot>>,
    link: &mut Link<'_>,
) -> Result<Box<Feed<N::Snapshot>>> {
    while feed.is_copying() {
        if let Ok(outcome) = timeout(AGEING_INTERVAL, link.wait_for_room()).await {
            return outcome.map(|()| feed);
        }
        if feed.is_ageing() && !link.is_at_limit() {
            feed = scheduler.take_turn(feed, link, false).await?;
        }
    }
    link.wait_for_room().await.map(|()| feed)
}

/// Whether the core has lost `position`, which this node has not reached. Only the core can say so,
/// through `head`: a relay may merely be behind. `reaches` waits a while for a position to arrive.
pub async fn has_forked<H: Future<Output = Result<Position>>, R: Future<Output = bool>>(
    position: Position,
    head: impl Fn(Option<Position>) -> H,
    reaches: impl Fn(Position) -> R,
) -> Result<bool> {
    let (forked, needed) = match head(Some(position)).await {
        // A copy from before the fork would take the edge back in the history that both share.
        Err(error) if error.kind() == ErrorKind::HistoryLost => (true, head(None).await?),
        known => (false, known.map(|_| position)?),
    };
    match reaches(needed).await {
        true => Ok(forked),
        false => Err(Error::unavailable("this node is behind the edge")),
    }
}
