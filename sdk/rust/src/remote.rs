//! Requests over the network. They are retried with backoff, and slow reads are hedged. Once an
//! attempt at a write may have taken effect, no later error says that it did not.

use std::sync::Arc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use foreshore_model::{Error, ErrorKind, ReadLevel, RequestId, Result, Role, Timestamp};
use foreshore_net::{Client, Peer, Sent};
use foreshore_protocol::{self as protocol, Context, Reply, Request};
use foreshore_runtime::time::{Instant, sleep};
use futures::future::BoxFuture;
use tokio::sync::Semaphore;

/// Jitter makes each pause up to twice as long as this says.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(5))
    .with_max_delay(Duration::from_millis(250))
    .with_jitter()
    .without_max_times();
/// An attempt with less time than this would only replace a useful error with a timeout.
const SHORTEST_ATTEMPT: Duration = Duration::from_millis(250);
/// A read is slow after this long and a few round trips. It is more than a page's time slice.
pub(crate) const HEDGE_AFTER: Duration = Duration::from_millis(100);
/// If every read is slow the node is overloaded, and hedging them all would make that worse.
const HEDGES_IN_FLIGHT: usize = 4;

#[derive(Clone)]
pub(crate) struct Remote {
    pub client: Client,
    hedges: Arc<Semaphore>,
}

/// The pauses between attempts that must end by a deadline.
pub(crate) struct Retry {
    deadline: Instant,
    backoff: ExponentialBackoff,
}

impl Retry {
    pub fn within(timeout: Duration) -> Self {
        Self::until(Instant::now() + timeout)
    }

    fn until(deadline: Instant) -> Self {
        Self { deadline, backoff: BACKOFF.build() }
    }

    pub fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    /// Pauses and returns true, unless too little time would be left for another attempt.
    pub async fn again(&mut self) -> bool {
        let pause = self.backoff.next().filter(|it| *it + SHORTEST_ATTEMPT <= self.time_left());
        let Some(pause) = pause else { return false };
        sleep(pause).await;
        true
    }
}

impl Remote {
    pub fn new(client: Client) -> Self {
        Self { client, hedges: Arc::new(Semaphore::new(HEDGES_IN_FLIGHT)) }
    }

    /// The core's time. Request ids carry it, so that a wrong local clock does no harm.
    pub async fn now(&self, timeout: Duration) -> Result<Timestamp> {
        match self.client.now() {
            Some(now) => Ok(now),
            None => self.connect_for_time(timeout).await,
        }
    }

    fn connect_for_time(&self, timeout: Duration) -> BoxFuture<'_, Result<Timestamp>> {
        Box::pin(async move {
            let mut retry = Retry::within(timeout);
            loop {
                match self.client.connect(retry.time_left()).await {
                    Err(error) if error.is_transient() && retry.again().await => {}
                    session => return session.map(|session| session.now()),
                }
            }
        })
    }

    /// Sees a request through. `first` is its first attempt, if that has been made.
    pub fn request(
        &self,
        first: Option<Sent>,
        request: &Request,
        context: &mut Context,
        timeout: Duration,
    ) -> impl Future<Output = Result<Reply>> {
        let mut first = first.or_else(|| self.client.send_now(request, context, timeout));
        async move {
            if let Some(sent) = &mut first
                && sent.ends_within(HEDGE_AFTER).await
            {
                match sent.conclude() {
                    Err(error) if error.is_transient() || has_expired(&error) => {}
                    reply => return reply,
                }
            }
            self.retry(first, request, context, timeout).await
        }
    }

    /// Goes on with a request that could not be sent at once, is slow, or has failed. Boxed, or every
    /// request would carry room for it, and every caller its code.
    fn retry<'a>(
        &'a self,
        mut first: Option<Sent>,
        request: &'a Request,
        context: &'a mut Context,
        timeout: Duration,
    ) -> BoxFuture<'a, Result<Reply>> {
        let deadline = first.as_ref().map_or_else(|| Instant::now() + timeout, Sent::deadline);
        let (mut retry, mut in_doubt) = (Retry::until(deadline), None);
        Box::pin(async move {
            // The node that may have taken an unnamed patch.
            let mut holder = None::<Peer>;
            loop {
                let sent = match (first.take(), &holder) {
                    (Some(sent), _) => Ok(sent),
                    (None, None) => self.client.send(request, context, deadline).await,
                    (None, Some(it)) => self.repeat_patch(it, request, context, deadline).await,
                };
                let was_connected = sent.is_ok();
                let asked = match &sent {
                    Ok(sent) if is_unnamed_patch(request) => Some(sent.session().peer().clone()),
                    _ => None,
                };
                let error = match self.attempt(sent, request, context, deadline).await {
                    Ok(reply) => return Ok(reply),
                    Err(error) => error,
                };
                if error.kind() == ErrorKind::OutcomeUnknown {
                    holder = holder.or(asked);
                    in_doubt = Some(error.clone());
                    // Only the core has the outcome. An edge might run the call anew, as one that reads.
                    (context.level, context.repeat) = (Some(ReadLevel::Latest), true);
                }
                let is_worth_repeating = (error.is_transient()
                    || was_connected && has_expired(&error))
                    && (in_doubt.is_none() || request.rules().retry != protocol::Retry::Never)
                    && (in_doubt.is_some() || self.may_recover());
                if !is_worth_repeating || !retry.again().await {
                    return Err(error.after(in_doubt));
                }
            }
        })
    }

    /// An edge that answers "unavailable" has done its own waiting, and is offline or full.
    pub fn may_recover(&self) -> bool {
        self.client.session().is_none_or(|session| session.welcome().role != Role::Edge)
    }

    async fn repeat_patch(
        &self,
        holder: &Peer,
        request: &Request,
        context: &Context,
        deadline: Instant,
    ) -> Result<Sent> {
        let time_left = || deadline.saturating_duration_since(Instant::now());
        let session = self.client.connect(time_left()).await?;
        check_recognises_patch(holder, session.peer())?;
        session.start(request, context, time_left())
    }

    async fn attempt(
        &self,
        sent: Result<Sent>,
        request: &Request,
        context: &Context,
        deadline: Instant,
    ) -> Result<Reply> {
        let mut sent = sent?;
        let again = match request {
            Request::Get(get) => Request::Get(get.clone()),
            Request::Query(query) => Request::Query(query.clone()),
            _ => return sent.reply().await,
        };
        if sent.ends_within(HEDGE_AFTER).await {
            return sent.reply().await;
        }
        self.hedge(sent, again, context, deadline).await
    }

    /// On a stream of its own, a second try gets past a lost packet or a big reply ahead of it.
    fn hedge<'a>(
        &'a self,
        mut first: Sent,
        again: Request,
        context: &'a Context,
        deadline: Instant,
    ) -> BoxFuture<'a, Result<Reply>> {
        let second = async move {
            sleep(3 * self.client.session()?.rtt()).await;
            let _hedging = self.hedges.try_acquire().ok()?;
            let timeout = deadline.checked_duration_since(Instant::now())?;
            self.client.request_aside(again, context.clone(), timeout).await.ok()
        };
        Box::pin(async move {
            tokio::select! {
                biased;
                reply = first.reply() => reply,
                Some(reply) = second => Ok(reply),
            }
        })
    }
}

/// If this has ended a user's connection, the next may be made with a fresh token.
pub(crate) fn has_expired(error: &Error) -> bool {
    error.kind() == ErrorKind::Expired
}

fn is_unnamed_patch(request: &Request) -> bool {
    matches!(request, Request::Write(write)
        if write.has_patches() && !matches!(write.request, Some(RequestId::Named(_))))
}

/// Fails unless `next` would recognise an unnamed patch that `holder` may have taken. An edge may
/// keep one in its outbox for longer than the core remembers a generated id, and cannot tell
/// whether its items include one that went another way.
fn check_recognises_patch(holder: &Peer, next: &Peer) -> Result<()> {
    if holder == next || holder.role != Role::Edge && next.role != Role::Edge {
        return Ok(());
    }
    Err(Error::unavailable(format!(
        "{:?} may have taken the patch, and {:?} could count it again; give it a request id to \
         repeat it anywhere",
        holder.name, next.name
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unnamed_patch_is_repeated_only_at_the_same_edge_or_among_cores() {
        let peer = |name: &str, role| Peer { name: name.into(), role, key: name.into() };
        let [one, two] = ["one", "two"].map(|name| peer(name, Role::Core));
        let [east, west] = ["east", "west"].map(|name| peer(name, Role::Edge));
        let pairs = [(&one, &two), (&east, &east), (&one, &east), (&east, &one), (&east, &west)];
        let allowed = pairs.map(|(holder, next)| check_recognises_patch(holder, next).is_ok());
        assert_eq!(allowed, [true, true, false, false, false]);
    }
}
