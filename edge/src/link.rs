//! The edge's line to its upstream: the feed coming down, and the outbox and reports going up.
//!
//! All three begin again with each feed, from what the writer has on disk. Nothing about a broken
//! connection has to be remembered, and whatever was in flight is simply sent again.

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use foreshore_model::feed::FeedEvent;
use foreshore_model::units::format_size;
use foreshore_model::{Error, ErrorKind, Report, Result, Scopes, Timestamp};
use foreshore_serve::{Node, free_bytes, stopping, wait_for};
use foreshore_state::Table;
use foreshore_wire::{Context, Delivery, Reply, Request, Subscription, Work};
use tokio::time::{Instant, sleep};

use crate::node::EdgeNode;
use crate::writer::rows_after;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const REQUEST_TIMEOUT: Duration = Duration::from_mins(2);
/// Deliveries are about this size, so that one crosses a slow link well within its timeout.
const DELIVERY_BYTES: usize = 512 << 10;
/// Decided entries that have not retired by now were decided in a history that has since been lost.
const RESEND_AFTER: Duration = Duration::from_secs(10);
/// A relay that brings no news of the core for this long is given up, if there is another way.
const STALE_AFTER: Duration = Duration::from_secs(5);

/// Whether the edge is being fed, and if not, why.
#[derive(Clone, Debug, Default)]
pub(crate) struct Link {
    pub upstream: Option<String>,
    pub problem: Option<Error>,
}

/// Waits longer after each failure, by a random amount, so that a fleet does not return in step.
struct Backoff(Duration);

impl Backoff {
    const FIRST: Self = Self(Duration::from_millis(50));

    async fn wait(&mut self, cause: &Error) {
        // A refusal takes a person to mend; an outage can end at any moment.
        let longest = Duration::from_millis(if cause.is_transient() { 500 } else { 5_000 });
        sleep(self.0.mul_f64(rand::random_range(0.5..1.0))).await;
        self.0 = longest.min(self.0 * 2);
    }
}

pub(crate) async fn keep_up(node: Arc<EdgeNode>) {
    let (mut wanted, mut backoff) = (node.wanted.subscribe(), Backoff::FIRST);
    loop {
        let scopes = wanted.borrow_and_update().clone();
        let cause = tokio::select! {
            Err(cause) = session(&node, scopes, &mut backoff) => cause,
            _ = wanted.changed() => continue,
        };
        let before = std::mem::replace(
            &mut *node.link.lock(),
            Link { upstream: None, problem: Some(cause.clone()) },
        );
        if before.problem.as_ref() != Some(&cause) {
            tracing::warn!("not connected: {cause}");
        }
        node.try_another_upstream();
        if node.writer.end_feed(Scopes::default()).await.is_err() {
            return;
        }
        backoff.wait(&cause).await;
    }
}

async fn session(node: &EdgeNode, wanted: Scopes, backoff: &mut Backoff) -> Result<Infallible> {
    let follow = Request::Follow(Box::new(node.writer.end_feed(wanted).await?));
    let session = node.client.connect(CONNECT_TIMEOUT).await?;
    node.clock.set(session.now());
    let mut feed = node.client.subscribe(follow, Context::default(), CONNECT_TIMEOUT).await?;
    take_event(node, &mut feed).await?;
    tracing::info!("following {}", session.address());
    *node.link.lock() = Link { upstream: Some(session.address().to_string()), problem: None };
    *backoff = Backoff::FIRST;
    let following = async {
        let (mut last_news, mut known) = (Instant::now(), None);
        loop {
            let as_of = take_event(node, &mut feed).await?;
            if as_of.is_none_or(|as_of| std::mem::replace(&mut known, as_of) != as_of) {
                last_news = Instant::now();
            } else if last_news.elapsed() > STALE_AFTER && node.addresses().len() > 1 {
                return Err(Error::unavailable(format!("{} has lost the core", session.address())));
            }
        }
    };
    tokio::select! {
        ended = following => ended,
        ended = deliver(node) => ended,
        ended = report(node) => ended,
    }
}

/// If it was a heartbeat, returns when the upstream last held all that the core had.
async fn take_event(node: &EdgeNode, feed: &mut Subscription) -> Result<Option<Option<Timestamp>>> {
    let mut event = match feed.next().await? {
        Some(Reply::Feed(event)) => event,
        Some(other) => return Err(other.unexpected()),
        None => return Err(Error::unavailable("the upstream ended the feed")),
    };
    let mut heartbeat = None;
    match &mut event {
        FeedEvent::CaughtUp { now, as_of } => {
            heartbeat = Some(*as_of);
            node.clock.hear(*now + feed.session().rtt() / 2);
            *now = node.clock.now();
        }
        FeedEvent::Copy { expected_bytes, .. } => check_room(&node.dir, *expected_bytes)?,
        _ => {}
    }
    node.writer.feed(event).await.map(|()| heartbeat)
}

/// A B-tree takes about twice what its rows do.
fn check_room(dir: &Path, copy_bytes: u64) -> Result<()> {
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

/// Sends the outbox from its oldest entry. One delivery is in flight at a time, which keeps the order.
async fn deliver(node: &EdgeNode) -> Result<Infallible> {
    let (mut sent_through, mut backoff) = (0, Backoff::FIRST);
    loop {
        let (entries, deliveries) = next_delivery(node, sent_through)?;
        if entries.is_empty() {
            let oldest = node.view().pending.span().map(|entries| *entries.start());
            let has_news = |view: &foreshore_state::View<_>| {
                view.pending.span().is_some_and(|it| *it.end() > sent_through)
            };
            if wait_for(node, Instant::now() + RESEND_AFTER, has_news).await.is_none() {
                node.views().has_changed().map_err(|_| stopping())?;
                let is_stuck = node
                    .view()
                    .pending
                    .span()
                    .is_some_and(|entries| Some(*entries.start()) == oldest);
                if is_stuck && node.writer.standing.borrow().is_live {
                    sent_through = 0;
                }
            }
            continue;
        }
        match node
            .client
            .request(Request::Deliver(deliveries), Context::default(), REQUEST_TIMEOUT)
            .await
        {
            Ok(Reply::Delivered(decisions)) if (1..=entries.len()).contains(&decisions.len()) => {
                let last = entries[decisions.len() - 1];
                node.writer.decide(entries.into_iter().zip(decisions).collect()).await?;
                (sent_through, backoff, node.link.lock().problem) = (last, Backoff::FIRST, None);
            }
            // The upstream may be a relay that has lost the core and still feeds us.
            failure => {
                let cause = failure.map_or_else(|cause| cause, Reply::unexpected);
                node.link.lock().problem = Some(cause.clone().context("the outbox is held up"));
                backoff.wait(&cause).await;
            }
        }
    }
}

fn next_delivery(node: &EdgeNode, after: u64) -> Result<(Vec<u64>, Vec<Delivery>)> {
    let (view, mut bytes) = (node.view(), 0);
    let (mut entries, mut deliveries) = (Vec::new(), Vec::new());
    for row in rows_after(&view.snapshot, Table::Outbox, after) {
        let (entry, queued) = row?;
        bytes += queued.weight();
        if bytes > DELIVERY_BYTES && !entries.is_empty() {
            break;
        }
        entries.push(entry);
        let work = queued.call.map_or(Work::Write(queued.write), Work::Call);
        deliveries.push(Delivery { via: queued.via, work });
    }
    Ok((entries, deliveries))
}

async fn report(node: &EdgeNode) -> Result<Infallible> {
    loop {
        let status = node.status();
        if let Some(copy) = status.copy {
            tracing::info!("copying: {copy}");
        }
        let (mut serving, members) =
            (node.presence().take(), node.view().catalog().members.clone());
        serving.retain(|name| members.get(name).is_some_and(|member| member.is_ephemeral()));
        let report = Report {
            version: status.version,
            upstream: status.upstream,
            lag: status.lag,
            pending: status.pending,
            rejected: status.rejected,
            problem: status.problem,
            serving,
        };
        match node
            .client
            .request(Request::Report(report), Context::default(), CONNECT_TIMEOUT)
            .await
        {
            Err(cause) if cause.kind() == ErrorKind::Denied => return Err(cause),
            // A report that is lost is soon out of date anyway.
            _ => sleep(Report::INTERVAL).await,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_that_cannot_fit_is_refused_before_it_starts() {
        let dir = tempfile::tempdir().unwrap();
        assert_eq!(check_room(dir.path(), 1_000), Ok(()));
        let refusal = check_room(dir.path(), 1 << 60).unwrap_err();
        assert!(refusal.message().contains("make room, or follow less"), "{refusal}");
    }
}
