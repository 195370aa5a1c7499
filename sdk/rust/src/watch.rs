//! Watches, which outlive their connections by resuming after the last event.

use foreshore_model::{Change, Event, Result, Start, Watch};
use foreshore_net::Subscription;
use foreshore_protocol::{Request, TypedRequest, requests};
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};

use crate::Db;
use crate::db::Backend;
use crate::remote::{Remote, Retry, has_expired};

impl Db {
    /// Follows a scope. The watch is in place when this returns, so it misses no later write.
    ///
    /// It reconnects by itself within the handle's timeout. After an error the stream ends; a new
    /// watch can start [`After`](Start::After) the last [`Event::position`].
    pub async fn watch(&self, watch: Watch) -> Result<BoxStream<'static, Result<Event>>> {
        let ns = watch.scope.ns().to_owned();
        let events = match self.backend() {
            Backend::Remote(remote) => {
                let resumable = Resumable {
                    db: self.clone(),
                    remote: remote.clone(),
                    watch,
                    subscription: None,
                    in_state: false,
                };
                let mut events = stream::try_unfold(resumable, async |mut it| {
                    Ok(it.next().await?.map(|event| (event, it)))
                })
                .boxed();
                let first = events.try_next().await?;
                stream::iter(first.map(Ok)).chain(events).boxed()
            }
            #[cfg(feature = "edge")]
            Backend::Embedded(edge) => edge.watch(watch, self.context(), self.timeout).await?,
        };
        let completed =
            stream::try_unfold((self.clone(), ns, events), async |(db, ns, mut events)| {
                let Some(mut event) = events.try_next().await? else { return Ok(None) };
                db.saw(event.position());
                db.fetch_values(&ns, &mut event).await?;
                Ok(Some((event, (db, ns, events))))
            });
        Ok(completed.boxed())
    }

    async fn fetch_values(&self, watched: &str, event: &mut Event) -> Result<()> {
        match event {
            Event::State(items) => {
                for item in items {
                    self.fetch(watched, item).await?;
                }
            }
            Event::Commit(commit) => {
                for change in &mut commit.changes {
                    let (ns, items) = match change {
                        Change::Put { ns, item, previous } => (ns, [Some(item), previous.as_mut()]),
                        Change::Delete { ns, previous, .. } => (ns, [None, previous.as_mut()]),
                        _ => continue,
                    };
                    for item in items.into_iter().flatten() {
                        self.fetch(ns, item).await?;
                    }
                }
            }
            _ => {}
        }
        Ok(())
    }
}

struct Resumable {
    db: Db,
    remote: Remote,
    /// Its start moves on with each event.
    watch: Watch,
    subscription: Option<Subscription>,
    /// Part of the state has been yielded, and no position yet.
    in_state: bool,
}

impl Resumable {
    async fn next(&mut self) -> Result<Option<Event>> {
        let mut retry = None;
        loop {
            let was_open = self.subscription.is_some();
            let error = match self.receive().await {
                Ok(event) => return Ok(event),
                Err(error) => error,
            };
            self.subscription = None;
            let retry = retry.get_or_insert_with(|| Retry::within(self.db.timeout));
            if !(error.is_transient() || was_open && has_expired(&error))
                || self.in_state
                || !(was_open || self.remote.may_recover())
                || !retry.again().await
            {
                return Err(error);
            }
        }
    }

    async fn receive(&mut self) -> Result<Option<Event>> {
        let subscription = match &mut self.subscription {
            Some(subscription) => subscription,
            none => {
                let request = Request::Watch(Box::new(self.watch.clone()));
                none.insert(
                    self.remote
                        .client
                        .subscribe(request, self.db.context(), self.db.timeout)
                        .await?,
                )
            }
        };
        let Some(reply) = subscription.next().await? else { return Ok(None) };
        let event = requests::Watch::output(reply)?;
        self.in_state = matches!(event, Event::State(_));
        if let Some(position) = event.position() {
            self.watch.start = Start::After(position);
        }
        Ok(Some(event))
    }
}
