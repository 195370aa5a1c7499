//! Feeding one edge: the commits that touch its scopes, and a copy whenever commits will not do.

mod cursor;

use std::sync::Arc;
use std::time::Duration;

use foreshore_model::feed::{Cut, FeedEvent, Follow};
use foreshore_model::{Error, ErrorKind, Position, Result, Role, Scopes, limits};
use foreshore_state::{Catalog, View, cut};
use foreshore_wire::{FrameWriter, Reply, ReplyFrame};
use tokio::time::{Instant, sleep_until};

use self::cursor::Cursor;
use crate::node::stopping;
use crate::{Identity, Node, blocking, wait_for};

const HEARTBEAT: Duration = Duration::from_secs(1);
/// An edge syncs each position that it is sent, so one with nothing to apply gets few of them.
const MARK_INTERVAL: Duration = Duration::from_millis(100);
/// How far a feed reads ahead of its link. A copy reads further, so that the log does not move on
/// without it while the edge stores a chunk.
const LIVE_BUFFER: usize = 256 << 10;
const COPY_BUFFER: usize = 8 << 20;

struct Feed<'a, N> {
    node: &'a Arc<N>,
    identity: &'a Identity,
    wanted: Scopes,
    /// What the edge has, and will not lose to a relay's limits.
    insisted_on: Scopes,
    /// What the cut was last worked out from.
    basis: Option<(Arc<Catalog>, Arc<Scopes>)>,
}

/// Runs until the edge goes away, or can no longer be fed.
pub(crate) async fn run<N: Node>(
    node: &Arc<N>,
    identity: &Identity,
    follow: Follow,
    deadline: Instant,
    (id, writer): (u64, &mut FrameWriter),
) -> Result<()> {
    limits::SCOPES.check(follow.wanted.iter().len())?;
    let held = follow.held.as_ref().filter(|_| follow.has_alternatives);
    let insisted_on = held.map(|(_, held)| held.scopes.intersection(&follow.wanted));
    let (wanted, insisted_on) = (follow.wanted.clone(), insisted_on.unwrap_or_default());
    let mut feed = Feed { node, identity, wanted, insisted_on, basis: None };
    let cut = feed.cut(&node.view())?;
    let forked = match &follow.held {
        Some((position, _)) => has_forked(&**node, *position, deadline).await?,
        None => false,
    };
    let mut cursor = Cursor::new(follow, cut, forked, &node.view());
    let mut views = node.views().clone();
    let (mut mark_due, mut heartbeat_due) = (Instant::now(), Instant::now());
    loop {
        let (now, as_of) = (Instant::now(), node.fresh_as_of());
        let view = views.borrow_and_update().clone();
        if !feed.is_current(&view) {
            cursor.retarget(feed.cut(&view)?);
        }
        let mut events = cursor.read_log(&view, |ranges| node.approximate_bytes(ranges))?;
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
            writer.push(&ReplyFrame { id, reply: Reply::Feed(event) })?;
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

/// Only the core can say that a position is not in its history. A relay may merely be behind.
async fn has_forked<N: Node>(node: &N, position: Position, deadline: Instant) -> Result<bool> {
    if node.view().replica.has_reached(position) {
        return Ok(false);
    }
    match node.head(Some(position), deadline).await {
        Err(error) if error.kind() == ErrorKind::HistoryLost => Ok(true),
        Err(error) if node.is_core() => Err(error),
        Err(error) => Err(error.context("this relay is behind the edge, and cannot ask the core")),
        Ok(_) => match wait_for(node, deadline, |view| view.replica.has_reached(position)).await {
            Some(_) => Ok(false),
            None => Err(Error::unavailable("this relay is behind the edge")),
        },
    }
}

impl<N: Node> Feed<'_, N> {
    fn is_current(&self, view: &View<N::Snapshot>) -> bool {
        let same = |((catalog, held), now): (&(Arc<_>, Arc<_>), &Arc<_>)| {
            Arc::ptr_eq(catalog, &view.replica.catalog) && Arc::ptr_eq(held, now)
        };
        self.basis.as_ref().zip(view.held.as_ref()).is_some_and(same)
    }

    /// What the edge should hold: what it wants, may read, and can get here.
    fn cut(&mut self, view: &View<N::Snapshot>) -> Result<Cut> {
        let held = view
            .held
            .clone()
            .ok_or_else(|| Error::unavailable("this relay has not finished its first copy"))?;
        let member = self.identity.member(self.node.member(), view.catalog())?;
        if member.role != Role::Edge {
            let (name, role) = (&member.name, member.role);
            return Err(Error::denied(format!(
                "only an edge may follow the log, and {name:?} has role {role}"
            )));
        }
        let mut cut = cut::granted(&self.wanted, &cut::with_metrics(&member.grant, view.catalog()));
        let named = match self.wanted == Scopes::all() {
            true => Scopes::default(),
            false => self.wanted.intersection(&cut.scopes),
        };
        if let Some(lacking) = named.union(&self.insisted_on).iter().find(|it| !held.contains(it)) {
            return Err(Error::unavailable(format!("this relay does not follow {lacking}")));
        }
        cut.scopes = cut.scopes.intersection(&held);
        self.basis = Some((view.replica.catalog.clone(), held));
        Ok(cut)
    }
}
