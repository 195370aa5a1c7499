//! The edge's line to its upstream, and the feed that comes down it.
//!
//! Everything begins again with each session, from what the writer has on disk. Nothing about a
//! broken connection has to be remembered, and whatever was in flight is simply sent again.

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use foreshore_model::feed::{FeedEvent, Follow};
use foreshore_model::units::format_size;
use foreshore_model::{Error, ErrorKind, Result, Role, Scopes, Timestamp};
use foreshore_net::{Session, Subscription};
use foreshore_protocol::{Context, Reply, Request};
use foreshore_storage::free_bytes;
use tokio::time::{Instant, sleep};

use crate::node::EdgeNode;
use crate::uplink;

pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A relay that brings no news of the core for this long is given up, if there is another way.
const STALE_AFTER: Duration = Duration::from_secs(5);

/// Whether the edge is being fed, and if not, why.
#[derive(Clone, Debug, Default)]
pub(crate) struct Link {
    pub upstream: Option<String>,
    pub problem: Option<Error>,
}

/// Waits longer after each failure, by a random amount, so that a fleet does not return in step.
pub(crate) struct Backoff(Duration);

impl Backoff {
    pub const FIRST: Self = Self(Duration::from_millis(50));

    pub async fn wait(&mut self, cause: &Error) {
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
        note_failure(&node, &cause);
        node.try_another_upstream();
        if node.writer.end_feed(Scopes::default()).await.is_err() {
            return;
        }
        backoff.wait(&cause).await;
    }
}

fn note_failure(node: &EdgeNode, cause: &Error) {
    let down = Link { upstream: None, problem: Some(cause.clone()) };
    if std::mem::replace(&mut *node.link.lock(), down).problem.as_ref() != Some(cause) {
        tracing::warn!("not connected: {cause}");
    }
}

async fn session(node: &EdgeNode, wanted: Scopes, backoff: &mut Backoff) -> Result<Infallible> {
    let session = node.client.connect(CONNECT_TIMEOUT).await?;
    let peer = session.peer();
    *node.relay.lock() = (peer.role == Role::Edge).then(|| format!("its relay {:?}", peer.name));
    let following = async {
        let feed = loop {
            match open_feed(node, &wanted).await {
                Ok(feed) => break feed,
                // The outbox still gets through. Another upstream is tried only if it could help.
                Err(refusal)
                    if node.client.session().is_some()
                        && (refusal.kind() == ErrorKind::Invalid || !node.has_alternatives()) =>
                {
                    note_failure(node, &refusal);
                    backoff.wait(&refusal).await;
                }
                Err(failure) => return Err(failure),
            }
        };
        *backoff = Backoff::FIRST;
        follow(node, &session, feed).await
    };
    tokio::select! {
        ended = following => ended,
        ended = uplink::run(node) => ended,
    }
}

/// A refusal comes as the feed's first event.
async fn open_feed(node: &EdgeNode, wanted: &Scopes) -> Result<Subscription> {
    // Only now, with an upstream in reach. Until then, what is cached can still be read.
    node.writer.discard_damaged_state().await?;
    let follow = node.writer.end_feed(wanted.clone()).await?;
    let follow =
        Request::Follow(Box::new(Follow { has_alternatives: node.has_alternatives(), ..follow }));
    let mut feed = node.client.subscribe(follow, Context::default(), CONNECT_TIMEOUT).await?;
    take_event(node, &mut feed).await.map(|_| feed)
}

async fn follow(node: &EdgeNode, session: &Session, mut feed: Subscription) -> Result<Infallible> {
    tracing::info!("following {}", session.address());
    *node.link.lock() = Link { upstream: Some(session.address().to_string()), problem: None };
    let (mut last_news, mut known) = (Instant::now(), None);
    loop {
        let heartbeat = take_event(node, &mut feed).await?;
        if node.writer.standing.borrow().is_damaged {
            return Err(Error::unavailable("the edge needs a new copy"));
        }
        if heartbeat.is_none_or(|as_of| std::mem::replace(&mut known, as_of) != as_of) {
            last_news = Instant::now();
        } else if last_news.elapsed() > STALE_AFTER && node.has_alternatives() {
            return Err(Error::unavailable(format!("{} has lost the core", session.address())));
        }
    }
}

/// If it was a heartbeat, returns when the upstream last held all that the core had.
async fn take_event(node: &EdgeNode, feed: &mut Subscription) -> Result<Option<Option<Timestamp>>> {
    let event = match feed.next().await? {
        Some(Reply::Feed(event)) => event,
        Some(other) => return Err(other.unexpected()),
        None => return Err(Error::unavailable("the upstream ended the feed")),
    };
    let mut heartbeat = None;
    match event {
        FeedEvent::CaughtUp { as_of } => {
            as_of.into_iter().for_each(|as_of| node.clock.hear(as_of));
            heartbeat = Some(as_of);
        }
        FeedEvent::Copy { expected_bytes, .. } => check_room(&node.dir, expected_bytes)?,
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
