//! Requests that have a stream to themselves: subscriptions, and two-way channels.

use foreshore_model::{Error, LiveUpdate, Page, Result};
use foreshore_protocol::{Context, Reply, ReplyFrame, Request};
use foreshore_runtime::time::{Instant, timeout_at};
use futures::stream::{self, BoxStream, StreamExt};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::pipeline::{Failure, explained};
use super::session::Session;
use crate::frame::{FrameReader, FrameWriter};

/// The replies to one request, on a stream of its own. A reader that falls behind slows the node's
/// writer; dropping it tells the node to stop.
#[derive(Debug)]
pub struct Subscription {
    reader: FrameReader,
    /// Kept open, so that the node does not take its end for a loss of interest.
    writer: FrameWriter,
    session: Session,
    done: bool,
}

/// A stream on which both sides send frames. The node's are each a `Result`.
#[derive(Debug)]
pub struct Channel {
    pub reader: FrameReader,
    pub writer: FrameWriter,
    /// Keeps the connection open.
    pub session: Session,
}

impl Channel {
    /// Sends one message, and reads its answer.
    pub async fn request<T: DeserializeOwned>(&mut self, message: &impl Serialize) -> Result<T> {
        let sent = self.writer.send(message).await;
        // A node that has refused the topic stops reading, and its reason is the better one.
        match self.reader.next::<Result<T>>().await {
            Ok(Some(answer)) => answer,
            Ok(None) => Err(sent.err().unwrap_or(Error::unavailable("the node gave no answer"))),
            Err(error) => Err(self.session.explain(error)),
        }
    }
}

impl Subscription {
    pub(super) fn into_channel(self) -> Channel {
        Channel { reader: self.reader, writer: self.writer, session: self.session }
    }

    pub(super) async fn open(
        session: Session,
        request: &Request,
        context: &Context,
        deadline: Instant,
    ) -> Result<Self> {
        let (reader, writer) = session.send_aside(request, context, deadline).await?;
        Ok(Self { reader, writer, session, done: false })
    }

    /// For a request that has one reply. `writes` says whether it may change data.
    pub(super) async fn only_reply(mut self, writes: bool, deadline: Instant) -> Result<Reply> {
        let cause = match timeout_at(deadline, self.read()).await {
            Ok(Ok(Some(Reply::Error(error)))) => return Err(error),
            Ok(Ok(Some(reply))) => return Ok(reply),
            Ok(Ok(None)) => Error::unavailable("the stream ended without a reply"),
            Ok(Err(error)) => error,
            Err(_) => Failure::no_reply(),
        };
        Err(self.session.to_error(&Failure::sent(cause), writes))
    }

    /// The next reply, or None once the node has finished. Cancel-safe.
    pub async fn next(&mut self) -> Result<Option<Reply>> {
        if self.done {
            return Ok(None);
        }
        match self.read().await.map_err(|error| self.session.explain(error))? {
            Some(Reply::Error(error)) => Err(error),
            Some(Reply::Done) | None => {
                self.done = true;
                Ok(None)
            }
            reply => Ok(reply),
        }
    }

    /// The replies to a snapshot. The last page is the one with no token, so a stream that ends
    /// before it is an error.
    pub fn into_pages(self) -> BoxStream<'static, Result<Page>> {
        let pages = stream::try_unfold(Some(self), async |replies| {
            let Some(mut replies) = replies else { return Ok(None) };
            match replies.next().await? {
                Some(Reply::Page(page)) => {
                    let rest = page.next.is_some().then_some(replies);
                    Ok(Some((page, rest)))
                }
                Some(other) => Err(other.unexpected()),
                None => Err(Error::unavailable("the node ended the snapshot early")),
            }
        });
        pages.boxed()
    }

    /// The replies to a live query. They have no end but an error.
    pub fn into_updates(self) -> BoxStream<'static, Result<LiveUpdate>> {
        let updates = stream::try_unfold(self, async |mut replies| {
            match replies.next().await.map_err(explained)? {
                Some(Reply::Live(update)) => Ok(Some((update, replies))),
                Some(other) => Err(other.unexpected()),
                None => Err(Error::unavailable("the node ended the live query")),
            }
        });
        updates.boxed()
    }

    /// Whether a reply has arrived, so that [`Self::next`] will not wait.
    pub fn has_reply(&self) -> bool {
        self.reader.has_frame()
    }

    /// The session that carries it.
    pub fn session(&self) -> &Session {
        &self.session
    }

    async fn read(&mut self) -> Result<Option<Reply>> {
        self.reader.wait_for_frame().await?;
        self.decode()
    }

    /// Apart from [`Self::read`], which as an `async fn` is compiled into each crate that awaits it.
    fn decode(&mut self) -> Result<Option<Reply>> {
        Ok(self.reader.next_now::<ReplyFrame>().transpose()?.map(|frame| frame.reply))
    }
}
