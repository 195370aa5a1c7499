//! The connection to the upstream core or relay: the feed comes down it, and the outbox and status
//! reports go up.
//!
//! Each session starts from what the replica has on disk. Nothing about a broken connection is
//! remembered, and whatever was in flight is sent again. The client spreads a fleet's attempts to
//! connect, `failback` decides when to return to a preferred upstream or to UDP, and `prompts` what to ask of a
//! feed that is quiet.

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use foreshore_edge_replica::{OutboxBatch, OutboxSender};
use foreshore_model::feed::{FeedEvent, Follow, Members};
use foreshore_model::units::format_size;
use foreshore_model::{Error, ErrorKind, Result, Role, Rows, Timestamp};
use foreshore_net::{Backoff, Session, Subscription};
use foreshore_protocol::{Context, ROW_FILTERS, Reply, Request, SERVED_MEMBERS, Work};
use foreshore_runtime::time::{Instant, sleep, timeout};
use foreshore_server::{Need, Node};
use foreshore_storage::free_bytes;

use crate::failback::{self, Failback, STALE_AFTER};
use crate::node::{EdgeNode, LinkStatus};
use crate::reports::Reporter;
use crate::uplink::{Uplink, wait_for_patches};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The most that a new member waits so that others can be asked for with it.
const LONGEST_MEMBER_DELAY: Duration = Duration::from_millis(500);
/// Deliveries are about this size, unless one entry is larger.
const DELIVERY_BYTES: usize = 512 << 10;
/// A delivery's timeout is this plus its transfer time on the slowest link. A dead connection is
/// detected sooner.
const DELIVERY_TIMEOUT: Duration = Duration::from_mins(1);
const SLOWEST_BYTES_PER_SECOND: usize = 1 << 10;

/// Connects, and reconnects, until the writer stops.
pub(crate) async fn run(node: Arc<EdgeNode>) {
    let (mut wanted, mut backoff) = (node.wanted.subscribe(), Backoff::default());
    let mut failback = Failback::default();
    loop {
        let scopes = wanted.borrow_and_update().clone();
        let cause = tokio::select! {
            Err(cause) = session(&node, scopes, &mut backoff, &mut failback) => cause,
            _ = wanted.changed() => continue,
        };
        note_failure(&node, &cause);
        node.try_another_upstream();
        if node.writer.end_feed(Rows::default()).await.is_err() {
            return;
        }
        backoff.wait(&cause).await;
    }
}

fn note_failure(node: &EdgeNode, cause: &Error) {
    let down = LinkStatus { problem: Some(cause.clone()), ..LinkStatus::default() };
    if std::mem::replace(&mut *node.link.lock(), down).problem.as_ref() != Some(cause) {
        tracing::warn!("not connected: {cause}");
    }
}

fn note_relay(node: &EdgeNode, session: &Session) {
    let peer = session.peer();
    *node.relay.lock() = (peer.role == Role::Edge).then(|| format!("its relay {:?}", peer.name));
}

async fn session(
    node: &EdgeNode,
    wanted: Rows,
    backoff: &mut Backoff,
    failback: &mut Failback,
) -> Result<Infallible> {
    // A timeout before its turn would put the upstream that it has just left first again.
    note_relay(node, &node.client.connect(node.client.turn() + CONNECT_TIMEOUT).await?);
    node.uplink.send_replace(Uplink::default());
    let reached = || node.view().position().seq;
    let following = async {
        loop {
            let members = node.served.wanted(node.view().catalog());
            let mut feed = match open_feed(node, &wanted, &members).await {
                Ok(feed) => feed,
                // The outbox still gets through. Another upstream is tried only if it could help.
                Err(refusal)
                    if node.client.session().is_some()
                        && (refusal.kind() == ErrorKind::Invalid || !node.has_alternatives()) =>
                {
                    note_failure(node, &refusal);
                    backoff.wait(&refusal).await;
                    continue;
                }
                Err(failure) => return Err(failure),
            };
            *backoff = Backoff::default();
            loop {
                let current = feed.session().clone();
                let spare = tokio::select! {
                    ended = follow(node, &current, feed) => return ended,
                    cause = node.prompter.run(&current, reached) => return Err(cause),
                    spare = failback.find_better(node, &current) => spare,
                    () = needs_other_members(node, &members) => break,
                };
                match move_feed(node, &spare, &wanted, &members).await {
                    Ok(moved) => {
                        note_relay(node, &spare);
                        node.adopt_upstream(spare);
                        feed = moved;
                    }
                    Err(cause) => {
                        tracing::warn!("cannot move back to {}: {cause}", spare.dialled());
                        break;
                    }
                }
            }
        }
    };
    tokio::select! {
        ended = following => ended,
        ended = run_uplink(node) => ended,
    }
}

/// Resolves when the feed must be opened again, for other members than it `asked` for. It is first
/// left to bring those, so members that arrive together cost one more feed, and starve none.
async fn needs_other_members(node: &EdgeNode, asked: &Members) {
    let opened = Instant::now();
    node.writer.status.clone().wait_for(|status| status.is_live).await.ok();
    // While members keep arriving, the feed is still left to run for as long as it takes to start.
    sleep(opened.elapsed().min(LONGEST_MEMBER_DELAY)).await;
    node.served.changed_from(asked).await;
}

/// Subscribes and handles the first event, which is where a refusal arrives.
async fn open_feed(node: &EdgeNode, wanted: &Rows, members: &Members) -> Result<Subscription> {
    // A corrupt state file is kept until an upstream is reachable, so cached rows stay readable.
    node.writer.discard_damaged_state().await?;
    if node.writer.status.borrow().is_position_lost {
        let head = node.head(None, Instant::now() + CONNECT_TIMEOUT).await?;
        node.writer.restore_position(head).await?;
    }
    let members = node.can_name_members().then_some(members);
    let follow = follow_request(node, wanted, members).await?;
    let has_filters = follow.has_filters();
    let follow = Request::Follow(follow);
    let mut feed = node.client.subscribe(follow, Context::default(), CONNECT_TIMEOUT).await?;
    check_feeds_filters(feed.session(), has_filters)?;
    let first = next_event(&mut feed).await?;
    take_event(node, feed.session(), first).await?;
    Ok(feed)
}

/// As [`open_feed`], on a spare session. The edge has an upstream that serves it well enough, so it
/// refuses a feed that would take anything away, or begin from scratch.
async fn move_feed(
    node: &EdgeNode,
    spare: &Session,
    wanted: &Rows,
    members: &Members,
) -> Result<Subscription> {
    let members = spare.welcome().has(SERVED_MEMBERS).then_some(members);
    let follow = follow_request(node, wanted, members).await?;
    check_feeds_filters(spare, follow.has_filters())?;
    let mut feed = spare.subscribe(Request::Follow(follow.clone()), failback::TIMEOUT).await?;
    let first = timeout(failback::TIMEOUT, next_event(&mut feed)).await;
    let first = first.map_err(|_| Error::unavailable("it did not start the feed in time"))??;
    if let FeedEvent::Copy { plan, .. } = &first {
        failback::check_plan(plan, &follow)?;
    }
    take_event(node, spare, first).await.map(|_| feed)
}

/// An older upstream would overlook the filters of what the edge holds, and leave those rows to go stale.
fn check_feeds_filters(upstream: &Session, has_filters: bool) -> Result<()> {
    if !has_filters || upstream.welcome().has(ROW_FILTERS) {
        return Ok(());
    }
    let name = &upstream.peer().name;
    Err(Error::unavailable(format!(
        "node {name:?} is of a release without row filters; upgrade it"
    )))
}

/// Ends the present feed, and gives the request for one that carries on from there. `members` is
/// none for an upstream that can only send them all.
async fn follow_request(
    node: &EdgeNode,
    wanted: &Rows,
    members: Option<&Members>,
) -> Result<Box<Follow>> {
    let mut follow = node.writer.end_feed(wanted.clone()).await?;
    // Such an upstream passes on no change of an issuer, and its copy removes them.
    if members.is_none() && (follow.has_issuers() || !node.view().catalog().issuers.is_empty()) {
        follow = follow.with_stale_catalog();
    }
    let follow = follow.serving(members.map_or_else(Members::everyone, Members::clone));
    Ok(Box::new(Follow { has_alternatives: node.has_alternatives(), ..follow }))
}

async fn follow(node: &EdgeNode, session: &Session, mut feed: Subscription) -> Result<Infallible> {
    tracing::info!("following {}", session.route());
    let (upstream, transport) = (Some(session.route()), Some(session.transport()));
    *node.link.lock() = LinkStatus { upstream, transport, problem: None };
    let (mut last_progress, mut known) = (Instant::now(), None);
    loop {
        let heartbeat = take_event(node, session, next_event(&mut feed).await?).await?;
        if node.writer.status.borrow().is_damaged {
            return Err(Error::unavailable("the edge needs a new copy"));
        }
        if heartbeat.is_none_or(|as_of| std::mem::replace(&mut known, as_of) != as_of) {
            last_progress = Instant::now();
        } else if last_progress.elapsed() > STALE_AFTER && node.has_alternatives() {
            return Err(Error::unavailable(format!("{} has lost the core", session.route())));
        }
    }
}

async fn next_event(feed: &mut Subscription) -> Result<FeedEvent> {
    match feed.next().await? {
        Some(Reply::Feed(event)) => Ok(event),
        Some(other) => Err(other.unexpected()),
        None => Err(Error::unavailable("the upstream ended the feed")),
    }
}

/// Passes an event to the writer. For a heartbeat, returns the time at which the upstream was last
/// up to date with the core.
async fn take_event(
    node: &EdgeNode,
    session: &Session,
    event: FeedEvent,
) -> Result<Option<Option<Timestamp>>> {
    let mut heartbeat = None;
    match event {
        FeedEvent::CaughtUp { as_of, quiet } => {
            node.prompter.set_quiet(session, quiet);
            heartbeat = Some(as_of);
        }
        FeedEvent::Copy { expected_bytes, .. } => check_disk_space(&node.dir, expected_bytes)?,
        FeedEvent::Chunk { until: None, .. } => {
            let held_up = |cause: Error| {
                if node.has_alternatives() {
                    return Err(cause);
                }
                node.link.lock().problem = Some(cause);
                Ok(())
            };
            wait_for_patches(&node.writer, node.uplink.subscribe(), held_up).await?;
        }
        _ => {}
    }
    node.writer.feed(event).await.map(|()| heartbeat)
}

/// Refuses a copy that would not fit on the disk. A B-tree takes about twice the size of its rows.
fn check_disk_space(dir: &Path, copy_bytes: u64) -> Result<()> {
    let needed = copy_bytes.saturating_mul(2);
    match free_bytes(dir).filter(|free| *free < needed) {
        None => Ok(()),
        Some(free) => Err(Error::invalid(format!(
            "the copy needs about {} in {}, which has {} free; make room, or follow less",
            format_size(needed),
            dir.display(),
            format_size(free)
        ))),
    }
}

/// Delivers the outbox, and reports the status at intervals.
async fn run_uplink(node: &EdgeNode) -> Result<Infallible> {
    // Nothing is delivered with stamps from a clock that the core has not checked.
    let (mut reporter, mut backoff) = (Reporter::new(node), Backoff::default());
    while let Err(cause) = reporter.report().await {
        if cause.kind() == ErrorKind::Denied {
            return Err(cause);
        }
        node.uplink.send_modify(|uplink| uplink.failure = Some(cause.clone()));
        backoff.wait(&cause).await;
    }
    node.uplink.send_replace(Uplink::default());
    node.writer.correct_stamps().await?;
    tokio::select! {
        ended = deliver(node) => ended,
        ended = reporter.run() => ended,
    }
}

async fn deliver(node: &EdgeNode) -> Result<Infallible> {
    let (mut sender, mut backoff) = (OutboxSender::default(), Backoff::default());
    loop {
        let OutboxBatch { entries, mut deliveries, bytes } =
            node.writer.next_batch(&mut sender, DELIVERY_BYTES, sleep).await?;
        // An upstream that takes no patches still gets what was queued before the first.
        if let Some(first) = deliveries.iter().position(|it| matches!(it.work, Work::Patch { .. }))
            && node.client.session().is_some_and(|it| it.check_takes_patches().is_err())
        {
            deliveries.truncate(first.max(1));
        }
        let timeout =
            DELIVERY_TIMEOUT + Duration::from_secs((bytes / SLOWEST_BYTES_PER_SECOND) as u64);
        let reply = node.client.request(Request::Deliver(deliveries), Context::default(), timeout);
        let decided = reply.await.and_then(|reply| match reply {
            Reply::Delivered(decisions) => sender.delivered(entries, decisions),
            other => Err(other.unexpected()),
        });
        match decided {
            Ok(decisions) => {
                // An entry leaves the outbox at its commit, which may not concern this edge.
                for decided in decisions.iter().filter_map(|(_, decision)| decision.as_ref().ok()) {
                    node.note_need(Need::Position(decided.position()));
                }
                let decided = decisions.last().map_or(0, |(entry, _)| *entry);
                node.writer.record_decisions(decisions).await?;
                node.uplink.send_replace(Uplink { decided, failure: None });
                backoff = Backoff::default();
                note_delivery_problem(node, None);
            }
            // The upstream may be a relay that has lost the core and still feeds us.
            Err(cause) => {
                note_delivery_problem(node, Some(cause.clone().context("the outbox is held up")));
                node.uplink.send_modify(|uplink| uplink.failure = Some(cause.clone()));
                backoff.wait(&cause).await;
            }
        }
    }
}

/// Records why deliveries fail, unless the feed is down too, which is the problem to show.
fn note_delivery_problem(node: &EdgeNode, cause: Option<Error>) {
    let mut link = node.link.lock();
    if link.upstream.is_some() {
        link.problem = cause;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_that_cannot_fit_is_refused_before_it_starts() {
        let dir = tempfile::tempdir().unwrap();
        assert_eq!(check_disk_space(dir.path(), 1_000), Ok(()));
        let refusal = check_disk_space(dir.path(), 1 << 60).unwrap_err();
        assert!(refusal.message().contains("make room, or follow less"), "{refusal}");
    }
}
