//! Sinks, which send a scope's changes to an HTTP endpoint. These take an administrator, at a core.

use foreshore_model::admin::Admin;
use foreshore_model::{DeadLetter, Error, NewSink, Position, Result, SinkStatus};
use foreshore_net::SigningKey;
use foreshore_protocol::requests;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};

use crate::Db;

impl Db {
    /// Sends every later change. Returns the secret that its messages are signed with, which is
    /// not shown again.
    pub async fn create_sink(&self, sink: NewSink) -> Result<String> {
        let key = SigningKey::random();
        self.administer(Admin::CreateSink { sink, key: key.bytes() }).await.map(|_| key.to_string())
    }

    /// The state of each sink, in order of name.
    pub async fn sinks(&self) -> Result<Vec<SinkStatus>> {
        self.send(requests::Sinks).await
    }

    /// The messages that a sink has given up on, oldest first.
    pub fn dead_letters(&self, sink: &str) -> BoxStream<'static, Result<DeadLetter>> {
        let pages =
            stream::try_unfold((self.clone(), sink.to_owned(), 0), async |(db, sink, from)| {
                let request = requests::DeadLetters { sink: sink.clone(), from };
                let page = db.send(request).await?;
                let next = page.last().map(|last| (db, sink, last.number + 1));
                Ok::<_, Error>(next.map(|next| (stream::iter(page).map(Ok), next)))
            });
        pages.try_flatten().boxed()
    }

    /// Has a sink send its dead letters again, in the background and before anything newer.
    pub async fn replay_sink(&self, sink: &str) -> Result<Position> {
        self.administer(Admin::ReplaySink { name: sink.into() }).await
    }

    /// Forgets a sink's dead letters.
    pub async fn discard_dead_letters(&self, sink: &str) -> Result<Position> {
        self.administer(Admin::DiscardDeadLetters { name: sink.into() }).await
    }

    /// Stops a sink, and forgets its cursor and its dead letters.
    pub async fn drop_sink(&self, sink: &str) -> Result<Position> {
        self.administer(Admin::DropSink { name: sink.into() }).await
    }
}
