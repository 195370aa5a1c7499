//! The replication feed of one edge.
//!
//! The edge is sent each commit, filtered to its scopes. If it is new, is behind the retained log, or
//! has gained scopes, it is also sent a copy of the rows in chunks, interleaved with the commits.
//! A *mark* is an empty batch, which only moves the edge's position past commits that it does not
//! need. [`Cursor`] decides what to send, without I/O, and `run` drives it over a stream.

mod cursor;
mod log_range;
mod subscription;

use std::sync::Arc;
use std::time::Duration;

use foreshore_model::feed::{FeedEvent, Follow};
use foreshore_model::{Error, ErrorKind, Position, Result};
use foreshore_net::FrameWriter;
use foreshore_protocol::{EdgeCapabilities, Reply};
use foreshore_state::previous;
use tokio::time::{Instant, sleep_until};

pub use self::cursor::{Cursor, FeedLimits};
pub use self::log_range::LogRangeCache;
pub use self::subscription::FeedSubscription;
use crate::node::stopping;
use crate::{Identity, Node, blocking, wait_for};

/// About how large a batch or a chunk is.
const MESSAGE_BYTES: usize = 512 << 10;
const HEARTBEAT: Duration = Duration::from_secs(1);
/// An edge syncs each position that it is sent, so one with nothing to apply gets few of them.
const MARK_INTERVAL: Duration = Duration::from_millis(100);
/// How far a feed reads ahead of its link. A copy reads further, so that the log does not move on
/// without it while the edge stores a chunk.
const LIVE_BUFFER: usize = 256 << 10;
const COPY_BUFFER: usize = 8 << 20;

/// Runs until the edge goes away, or can no longer be fed.
pub(crate) async fn run<N: Node>(
    (node, log_ranges): (&Arc<N>, &LogRangeCache),
    (identity, capabilities): (&Identity, EdgeCapabilities),
    follow: Follow,
    deadline: Instant,
    (id, writer): (u64, &mut FrameWriter),
) -> Result<()> {
    let mut subscription = FeedSubscription::new(node.member().clone(), identity.clone(), &follow)?;
    subscription.holds_subtrees = capabilities.holds_subtrees;
    let filter = subscription.filter(&node.view())?;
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
    let limits = FeedLimits { message_bytes: MESSAGE_BYTES, max_previous };
    let edge = subscription.edge_name();
    let mut cursor = Cursor::new(edge, follow, filter, forked, &node.view(), limits);
    let mut views = node.views().clone();
    let (mut mark_due, mut heartbeat_due) = (Instant::now(), Instant::now());
    loop {
        let (now, as_of) = (Instant::now(), node.fresh_as_of());
        let view = views.borrow_and_update().clone();
        if !subscription.is_current(&view) {
            cursor.retarget(subscription.filter(&view)?, &view);
        }
        let mut events = cursor
            .read_log(&view, log_ranges, |ranges| node.approximate_bytes(ranges).unwrap_or(0))?;
        let caught_up = cursor.position() == view.position();
        if caught_up && cursor.is_copying() && writer.buffered() == 0 {
            let chunk;
            (cursor, chunk) =
                blocking(move || cursor.read_chunk(&view).map(|chunk| (cursor, chunk))).await?;
            events.extend(chunk);
            heartbeat_due = now;
        } else {
            drop(view);
            if now >= mark_due && cursor.owes_mark() {
                events.extend(cursor.mark());
                mark_due = now + MARK_INTERVAL;
            }
        }
        if caught_up && now >= heartbeat_due && !cursor.is_copying() {
            events.extend(cursor.mark());
            events.push(FeedEvent::CaughtUp { as_of });
            heartbeat_due = now + HEARTBEAT;
        }
        for event in events {
            let is_chunk = matches!(event, FeedEvent::Chunk { .. });
            let reply = Reply::Feed(event);
            if is_chunk {
                writer.push_bulk_reply(id, &reply)
            } else {
                writer.push_reply(id, &reply)
            }?;
        }

        let has_room =
            writer.buffered() < if cursor.is_copying() { COPY_BUFFER } else { LIVE_BUFFER };
        let (is_sending, is_copying) = (writer.buffered() > 0, cursor.is_copying());
        let wake = if cursor.owes_mark() { mark_due } else { heartbeat_due };
        tokio::select! {
            biased;
            flushed = writer.flush(), if is_sending => flushed?,
            () = tokio::task::yield_now(), if has_room && (!caught_up || is_copying && !is_sending) => {}
            changed = views.changed(), if has_room => changed.map_err(|_| stopping())?,
            () = sleep_until(wake), if !is_sending => {}
        }
        tokio::task::consume_budget().await;
    }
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

#[cfg(test)]
mod tests {
    use std::future::ready;

    use futures::executor::block_on;

    use super::*;

    #[test]
    fn a_forked_edge_is_not_copied_from_a_node_that_is_short_of_the_cores_head() {
        let at = |seq| Position { seq, ..Position::ORIGIN };
        let head = |asked: Option<Position>| {
            ready(asked.map_or(Ok(at(7)), |_| Err(Error::history_lost("it was restored"))))
        };
        let from_a_node_at =
            |seq| block_on(has_forked(at(9), head, |needed| ready(needed.seq <= seq)));
        assert_eq!(from_a_node_at(6).unwrap_err().kind(), ErrorKind::Unavailable);
        assert_eq!(from_a_node_at(7), Ok(true));
    }
}
