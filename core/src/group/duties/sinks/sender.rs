//! One sink's work: send, wait, try again, and commit its cursor.
//!
//! The cursor is committed after what it covers has been delivered or stored as a dead letter,
//! so a new leader may repeat messages, and never skips one.

use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use foreshore_engine::Txn;
use foreshore_engine::sink::{Failure, FailureKind, Progress, dead_letters};
use foreshore_model::commit::Effect;
use foreshore_model::{Position, Priority, Result, Scopes, Sink, Timestamp};
use foreshore_server::{Interest, Lane, Next, Subscription, stopping};
use foreshore_state::Table;

use super::messages::{self, WebhookMessage};
use crate::group::duties::leader::Leader;
use crate::group::sequencer::{Rows, SYSTEM};

const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(250))
    .with_max_delay(Duration::from_secs(30))
    .without_max_times();
/// Lets changes gather, so that a busy scope costs a message for many commits.
const LINGER: Duration = Duration::from_millis(10);

/// After this many deliveries without a 413, the size of messages doubles at each further step.
const DELIVERIES_BEFORE_GROWTH: u64 = 64;
const DELIVERIES_PER_STEP: u64 = 8;

/// While a sink is behind, its cursor is committed this often.
const BUSY_SAVE_INTERVAL: Duration = Duration::from_secs(1);
/// An idle sink's cursor must also advance, or the log would be trimmed past it. Each save is
/// itself a commit, so it waits for this many commits, or for the interval below.
const QUIET_COMMITS: u64 = 256;
const QUIET_SAVE_INTERVAL: Duration = Duration::from_hours(1);

const STOPPED: &str = "stopped, since the endpoint answered 410 Gone; `sink replay` resumes it";

pub trait Endpoint {
    fn post(&self, message: &WebhookMessage) -> impl Future<Output = Result<(), Failure>>;

    /// Tells the operator why the sink cannot deliver, or that it can.
    fn report(&self, problem: Option<&str>);
}

struct Sender<'a, L, E> {
    leader: &'a L,
    endpoint: &'a E,
    sink: &'a Arc<Sink>,
    /// A larger message is split before it is sent. Each 413 lowers it, and deliveries raise it again.
    max_bytes: usize,
    /// Since `max_bytes` was last lowered.
    deliveries: u64,
    backoff: ExponentialBackoff,
}

/// Goes on until the sink is dropped, or this core cannot commit.
pub async fn run_sink<L: Leader, E: Endpoint>(
    leader: &L,
    endpoint: &E,
    sink: &Arc<Sink>,
) -> Result<Infallible> {
    let mut sender = Sender {
        leader,
        endpoint,
        sink,
        max_bytes: messages::BODY_BYTES,
        deliveries: 0,
        backoff: BACKOFF.build(),
    };
    // Through the sequencer, since a new leader's view may be behind.
    let progress = sender.update(|_, progress| Ok(progress.clone())).await?;
    // Before a replay, which may take long.
    let mut subscription = subscribe(leader, sink)?;
    if progress.is_stopped(sink) {
        return sender.stop().await;
    }
    endpoint.report(None);
    if progress.replayed < sink.replays {
        sender.replay().await?;
    }
    let (mut position, mut saved) = (progress.position, (progress.position, leader.clock()));
    let mut has_sent = false;
    let mut owed = progress.owes_gap.then(|| messages::gap(sink, position, position));
    loop {
        let own = sink.clone();
        let batch = match owed.take() {
            Some(gap) => gap,
            None => leader.read(move |view| messages::next(&view, &own, position)).await?,
        };
        // Saved at once, so that a restart does not count a gap or store a dead letter twice.
        let mut must_save = batch.is_gap;
        for message in &batch.messages {
            must_save |= sender.deliver_or_store(message.clone()).await?;
        }
        (position, has_sent) = (batch.through, has_sent || !batch.messages.is_empty());
        let (head, floor) = {
            let view = leader.latest();
            (view.position(), view.log_floor())
        };
        let (is_caught_up, is_ageing) =
            (head == position, saved.0.seq < floor.seq.midpoint(position.seq));
        if must_save || is_worth_saving(saved, (position, leader.clock()), has_sent || is_ageing) {
            (saved, has_sent) = (
                (sender.save_cursor(position, is_caught_up, batch.is_gap).await?, leader.clock()),
                false,
            );
        }
        if is_caught_up || matches!(subscription.next(position), Next::Level) {
            tokio::select! {
                biased;
                () = subscription.touched(position) => leader.pause(LINGER).await,
                () = save_may_be_due(leader, position, has_sent || is_ageing) => {}
            }
        }
        let view = leader.latest();
        position = subscription.skip_within(position, &view.replica, view.held.as_ref());
        if matches!(subscription.next(position), Next::Dropped) {
            subscription = subscribe(leader, sink)?;
        }
    }
}

/// To the sink's scope, and to the namespaces in it, since the sink tells when one is dropped.
fn subscribe<L: Leader>(leader: &L, sink: &Sink) -> Result<Subscription<L::Snapshot>> {
    let scopes = Scopes::only(sink.settings.scope.clone());
    let mut interest = Interest::new(scopes.clone());
    interest.add_namespaces(&scopes);
    let (subscription, _) = leader.dispatcher().subscribe(interest).ok_or_else(stopping)?;
    Ok(subscription)
}

/// Commits that do not touch the sink move its cursor too, but wake it at most once in each interval.
async fn save_may_be_due(leader: &impl Leader, position: Position, is_pressing: bool) {
    leader.pause(BUSY_SAVE_INTERVAL).await;
    if !is_pressing {
        leader.await_commit(position, QUIET_SAVE_INTERVAL).await;
    }
}

fn is_worth_saving(
    (saved, then): (Position, Timestamp),
    (position, now): (Position, Timestamp),
    is_pressing: bool,
) -> bool {
    // A clock that has been set back must not put it off.
    let age = now.since(then).max(then.since(now));
    let has_news = is_pressing || position.seq >= saved.seq + QUIET_COMMITS;
    age >= if has_news { BUSY_SAVE_INTERVAL } else { QUIET_SAVE_INTERVAL }
}

impl<L: Leader, E: Endpoint> Sender<'_, L, E> {
    async fn commit<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Txn<&Rows<L::Snapshot>>, &Sink) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let sink = self.sink.clone();
        self.leader
            .commit(Lane::Heavy, move |sequencer| {
                sequencer.transact(SYSTEM, Priority::Background, |txn| work(txn, &sink))
            })
            .await
    }

    async fn update<T: Send + 'static>(
        &self,
        change: impl FnOnce(&Sink, &mut Progress) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.commit(|txn, sink| txn.update_sink(sink, |_, progress| change(sink, progress))).await
    }

    /// Commits the cursor, and returns it. If nothing has happened since `position` but bookkeeping, it
    /// is put at this very commit. Otherwise a quiet log could be trimmed past it, and cause a gap.
    async fn save_cursor(
        &self,
        position: Position,
        is_caught_up: bool,
        is_gap: bool,
    ) -> Result<Position> {
        let sink = self.sink.clone();
        let saved = self.leader.commit(Lane::Heavy, move |sequencer| {
            let is_own =
                |it: &Effect| matches!(it, Effect::Row { key, .. } if Table::Sink.holds(key));
            let since = if is_caught_up { sequencer.effects_since(position)? } else { None };
            let is_quiet = since.is_some_and(|effects| effects.iter().all(is_own));
            sequencer.transact(SYSTEM, Priority::Background, |txn| {
                txn.update_sink(&sink, |txn, progress| {
                    progress.position = if is_quiet { txn.version().0 } else { position };
                    progress.gaps += u64::from(is_gap);
                    progress.owes_gap &= !is_gap;
                    Ok(progress.position)
                })
            })
        });
        saved.await
    }

    /// Sends the messages on `stack`, last first, until one fails for good. Returns that one. What the
    /// endpoint refuses is split first, so that only the changes at fault fail.
    async fn deliver(
        &mut self,
        stack: &mut Vec<WebhookMessage>,
    ) -> Result<Option<(WebhookMessage, Failure)>> {
        let mut failures = 0u32;
        while let Some(message) = stack.pop() {
            if message.body.len() > self.max_bytes
                && let Some([first, second]) = message.halves()
            {
                stack.extend([second, first]);
                continue;
            }
            let Err(failure) = self.endpoint.post(&message).await else {
                self.record_delivery();
                failures = 0;
                continue;
            };
            if failure.kind == FailureKind::Gone {
                match self.stop().await? {}
            }
            if failure.is_refusal()
                && let Some([first, second]) = message.halves()
            {
                if failure.kind == FailureKind::TooLarge {
                    (self.max_bytes, self.deliveries) = (message.body.len() * 3 / 4, 0);
                }
                stack.extend([second, first]);
                self.wait_for_retry_after(&failure).await;
                continue;
            }
            failures = failures.saturating_add(1);
            let attempts = self.sink.settings.attempts;
            if failures >= attempts && (attempts > 0 || failure.is_refusal()) {
                return Ok(Some((message, failure)));
            }
            stack.push(message);
            self.back_off(&failure).await;
        }
        Ok(None)
    }

    fn record_delivery(&mut self) {
        self.endpoint.report(None);
        self.backoff = BACKOFF.build();
        self.deliveries += 1;
        if self.deliveries >= DELIVERIES_BEFORE_GROWTH
            && self.deliveries.is_multiple_of(DELIVERIES_PER_STEP)
        {
            self.max_bytes = messages::BODY_BYTES.min(2 * self.max_bytes);
        }
    }

    async fn back_off(&mut self, failure: &Failure) {
        self.endpoint.report(Some(&failure.cause));
        let pause = self.backoff.next().expect("it has no limit on attempts");
        self.leader.pause(pause.max(failure.retry_after)).await;
    }

    async fn wait_for_retry_after(&self, failure: &Failure) {
        if !failure.retry_after.is_zero() {
            self.endpoint.report(Some(&failure.cause));
            self.leader.pause(failure.retry_after).await;
        }
    }

    /// Goes on past a message that is a dead letter.
    async fn skip(&mut self, failure: &Failure) {
        self.wait_for_retry_after(failure).await;
        self.endpoint.report((!failure.is_refusal()).then_some(&failure.cause));
        self.backoff = BACKOFF.build();
    }

    /// Waits to be started again by a replay, under this leader or a later one.
    async fn stop(&self) -> Result<Infallible> {
        self.update(|sink, progress| {
            (progress.stopped_at, progress.replayed) = (Some(sink.replays), sink.replays);
            Ok(())
        })
        .await?;
        self.endpoint.report(Some(STOPPED));
        pending().await
    }

    /// Returns whether any of it has become a dead letter.
    async fn deliver_or_store(&mut self, message: WebhookMessage) -> Result<bool> {
        let (mut stack, mut has_kept) = (vec![message], false);
        while let Some((message, failure)) = self.deliver(&mut stack).await? {
            let (WebhookMessage { id, body }, cause) = (message.clone(), failure.cause.clone());
            let is_kept =
                self.commit(|txn, sink| txn.add_dead_letter(sink, id, body, cause)).await?;
            if is_kept {
                has_kept = true;
                self.skip(&failure).await;
            } else {
                stack.push(message);
                self.back_off(&failure).await;
            }
        }
        Ok(has_kept)
    }

    /// Oldest first. One that is refused again stays, and one that runs out of attempts ends it.
    async fn replay(&mut self) -> Result<()> {
        let mut from = 0;
        'messages: loop {
            let sink = self.sink.clone();
            let messages = self.leader.read(move |view| dead_letters(&view, &sink, from)).await?;
            let Some(last) = messages.last() else { break };
            from = last.number + 1;
            for dead in messages {
                let mut stack =
                    vec![WebhookMessage { id: dead.id.clone(), body: dead.body.clone() }];
                let mut is_delivered = true;
                while let Some((_, failure)) = self.deliver(&mut stack).await? {
                    is_delivered = false;
                    self.skip(&failure).await;
                    if !failure.is_refusal() {
                        break 'messages;
                    }
                }
                if is_delivered {
                    self.commit(move |txn, sink| txn.remove_dead_letter(sink, &dead)).await?;
                }
            }
        }
        self.update(|sink, progress| {
            progress.replayed = sink.replays;
            Ok(())
        })
        .await
    }
}
