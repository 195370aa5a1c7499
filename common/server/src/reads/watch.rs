//! Driving a watch: on this node's log if it holds the scope, and otherwise on the upstream's.

use std::sync::Arc;
use std::time::Duration;

use foreshore_engine::Watcher;
use foreshore_model::{Event, Position, ReadLevel, Result, Start, Watch};
use foreshore_net::Subscription;
use foreshore_protocol::{Reply, Request};
use foreshore_runtime::time::{Instant, sleep_until};
use futures::stream::{self, BoxStream, StreamExt};
use tokio::sync::Semaphore;

use super::Reads;
use super::freshness::{Subject, fresh_view, upstream_error};
use super::live_watch::{LiveWatch, WatchOwner};
use super::snapshot::run_down;
use crate::{Identity, Node, RequestContext, blocking};

/// The events of a watch, as many at a time as are ready. It ends after an error.
pub type Events = BoxStream<'static, Result<Vec<Event>>>;

/// How often a watcher of a quiet scope on a busy node is given a newer position to resume from.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

/// An open watch. It makes events only when asked, so a slow watcher has no buffer of its own.
pub struct WatchStream<N: Node> {
    node: Arc<N>,
    owner: WatchOwner,
    source: Source<N::Snapshot>,
}

enum Source<S> {
    Local(Box<Local<S>>),
    Upstream(Box<Watch>, Box<Subscription>),
}

struct Local<S> {
    watch: LiveWatch<S>,
    /// It needs one of these for each page that it reads while it is behind.
    permits: Arc<Semaphore>,
    /// The last position that the watcher was told of, and when.
    told: (Option<Position>, Instant),
}

impl<N: Node> Reads<N> {
    pub(crate) async fn watch(
        &self,
        identity: &Identity,
        mut watch: Watch,
        mut cx: RequestContext,
    ) -> Result<WatchStream<N>> {
        if let Start::After(position) = watch.start {
            cx.context.level = Some(ReadLevel::AtLeast(position));
        }
        if !watch.scope.is_all() {
            let confined = cx.caller.member.grant.confine_filtered(&watch.scope);
            watch.scope = confined.map_err(|error| cx.caller.explain_denial(error, &*self.node))?;
        }
        let rows = Watcher::<N::Snapshot>::rows(&watch, &cx.caller.member)?;
        let subject = Some(&watch.scope).filter(|scope| !scope.is_all());
        let view = fresh_view(&*self.node, subject.map(Subject::Readable), &cx).await?;
        let (own, via) = (self.node.member().clone(), cx.context.via.clone());
        let owner = WatchOwner { own, identity: identity.clone(), via };
        let source = match view.filter(|view| view.holds_rows(&rows, None)) {
            Some(view) => {
                // A finite watch only reads the log, where dropped namespaces still appear.
                if let Some(scope) = subject.filter(|_| !watch.finite) {
                    view.catalog().namespace(scope.ns())?;
                }
                let watcher = Watcher::new(watch, &view, self.node.now())?;
                watcher.lease().into_iter().for_each(run_down);
                let watch = LiveWatch::new(watcher, owner.clone(), self.node.dispatcher().clone())?;
                let (permits, told) = (self.watches.clone(), (None, Instant::now()));
                Source::Local(Box::new(Local { watch, permits, told }))
            }
            None => {
                let upstream = self
                    .node
                    .upstream(cx.deadline)
                    .await
                    .map_err(|error| upstream_error(&*self.node, error))?;
                let (watch, timeout) = (Box::new(watch), cx.time_left());
                let subscription =
                    upstream.subscribe(Request::Watch(watch.clone()), cx.onward(), timeout);
                Source::Upstream(watch, Box::new(subscription.await?))
            }
        };
        Ok(WatchStream { node: self.node.clone(), owner, source })
    }
}

/// A watch after a [poll](LiveWatch::poll), and what that gave.
type Polled<S> = (Box<Local<S>>, Option<Vec<Event>>);

/// A watch that is behind reads on a blocking thread, so that no number of them holds up the network.
async fn poll<N: Node>(
    node: &N,
    mut local: Box<Local<N::Snapshot>>,
) -> Result<Polled<N::Snapshot>> {
    if !local.watch.is_behind() {
        let events = local.watch.poll(node.now())?;
        return Ok((local, events));
    }
    let permit = local.permits.clone().acquire_owned().await;
    let now = node.now();
    blocking(move || {
        let _permit = permit;
        let events = local.watch.poll(now)?;
        Ok((local, events))
    })
    .await
}

impl<N: Node> WatchStream<N> {
    pub fn into_events(self) -> Events {
        stream::try_unfold(self, Self::next).boxed()
    }

    /// Waits for at least one event. None once a finite watch is over.
    async fn next(self) -> Result<Option<(Vec<Event>, Self)>> {
        let Self { node, owner, source } = self;
        let mut local = match source {
            Source::Local(local) => local,
            Source::Upstream(watch, mut subscription) => {
                let Some(reply) = subscription.next().await? else { return Ok(None) };
                Watcher::<N::Snapshot>::scopes(&watch, &owner.caller(&node.view())?.member)?;
                let source = Source::Upstream(watch, subscription);
                return match reply {
                    Reply::Event(event) => Ok(Some((vec![event], Self { node, owner, source }))),
                    other => Err(other.unexpected()),
                };
            }
        };
        while !local.watch.is_finished() {
            let polled;
            (local, polled) =
                poll(&*node, local).await.map_err(|error| match owner.caller(&node.view()) {
                    Ok(caller) => caller.explain_denial(error, &*node),
                    Err(_) => error,
                })?;
            let (position, progress_due) =
                (local.watch.position(), local.told.1 + PROGRESS_INTERVAL);
            let is_untold = local.told.0.is_some_and(|told| told != position);
            let events = match polled {
                Some(events) if !events.is_empty() => events,
                _ if is_untold && Instant::now() >= progress_due => vec![Event::Progress(position)],
                Some(_) => {
                    foreshore_runtime::task::yield_now().await;
                    continue;
                }
                None if local.watch.is_finished() => break,
                None => {
                    let subscription = local.watch.subscription();
                    let has_progress = async {
                        sleep_until(progress_due).await;
                        if !is_untold {
                            subscription.moved(position).await;
                        }
                    };
                    tokio::select! {
                        biased;
                        () = subscription.touched(position) => continue,
                        () = has_progress => continue,
                    }
                }
            };
            if let Some(position) = events.iter().rev().find_map(Event::position) {
                local.told = (Some(position), Instant::now());
            }
            return Ok(Some((events, Self { node, owner, source: Source::Local(local) })));
        }
        Ok(None)
    }
}
