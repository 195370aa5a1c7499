//! One QUIC stream: pipelined requests, or a single watch, live query, snapshot, feed or channel.
//!
//! Each phase of a stream has a boxed future, so that a quiet feed holds no room for the others.

use std::sync::Arc;
use std::time::Duration;

use foreshore_model::feed::Follow;
use foreshore_model::{Error, Query, Result, Watch};
use foreshore_net::{FrameReader, FrameWriter};
use foreshore_protocol::{Context, Reply, ReplyFrame, Request, RequestFrame, Topic};
use futures::TryStreamExt;
use futures::stream::BoxStream;
use tokio::time::Instant;

use super::Connection;
use crate::feed::Pacer;
use crate::node::boxed;
use crate::users::StreamGuard;
use crate::{Identity, Node, feed};

impl<N: Node> Connection<N> {
    pub async fn serve(self: Arc<Self>, (send, receive): (quinn::SendStream, quinn::RecvStream)) {
        let (mut reader, mut writer) =
            (FrameReader::new(receive), FrameWriter::new(send, self.compress));
        let Some(ended_by) = Box::pin(self.answer_requests(&mut reader, &mut writer)).await else {
            return;
        };
        let (id, outcome) = match ended_by {
            Ok(None) => return writer.finish(),
            Ok(Some(RequestFrame { request: Request::OpenChannel(topic), .. })) => {
                if let Err(error) =
                    Box::pin(self.open_channel(topic, &mut reader, &mut writer)).await
                {
                    writer.send(&Err::<(), _>(error)).await.ok();
                }
                return writer.finish();
            }
            Ok(Some(frame)) => (frame.id, self.subscription(frame, &mut writer).await),
            Err(error) => (ReplyFrame::STREAM, Err(error)),
        };
        let reply = outcome.map_or_else(Reply::Error, |()| Reply::Done);
        if writer.push_reply(id, &reply).is_ok() && writer.flush().await.is_ok() {
            writer.finish();
        }
    }

    async fn open_channel(
        &self,
        topic: Topic,
        reader: &mut FrameReader,
        writer: &mut FrameWriter,
    ) -> Result<()> {
        let node = &self.service.node;
        let caller = self.identity.caller(node.member(), node.view().catalog(), &[])?;
        caller.authorise(Request::OpenChannel(topic).rules().access, &self.identity)?;
        node.open_channel(topic, reader, writer).await
    }

    /// Not an `async fn`, whose future would keep room for the request.
    fn subscription<'a>(
        &'a self,
        frame: RequestFrame,
        writer: &'a mut FrameWriter,
    ) -> impl Future<Output = Result<()>> + 'a {
        let RequestFrame { id, timeout_ms, context, request } = frame;
        let (deadline, stopped) =
            (Instant::now() + Duration::from_millis(timeout_ms.into()), writer.stopped());
        let sending = match request {
            Request::Watch(watch) => boxed(self.watch(*watch, context, deadline, (id, writer))),
            Request::Snapshot(query) => {
                boxed(self.snapshot(*query, context, deadline, (id, writer)))
            }
            Request::Live(query) => boxed(self.live(*query, context, deadline, (id, writer))),
            Request::Follow(follow) => boxed(self.follow(follow, deadline, (id, writer))),
            _ => {
                let error = Error::internal("this request has no handler for a stream of its own");
                boxed(std::future::ready(Err(error)))
            }
        };
        async move {
            tokio::select! {
                outcome = sending => outcome,
                () = stopped => Ok(()),
            }
        }
    }

    async fn follow(
        &self,
        follow: Box<Follow>,
        deadline: Instant,
        (id, writer): (u64, &mut FrameWriter),
    ) -> Result<()> {
        let (service, edge) = (&self.service, (&self.identity, self.edge));
        Box::pin(service.feeds.admit_opening()).await;
        // First, since a relay whose own feed is quiet may be short of the edge's position.
        let mut pacer = Pacer::new(
            (&*service.node, &service.open_feeds),
            (&self.prompts, &self.watchdog),
            (self.identity.name(service.node.member()), self.edge.keeps_quiet),
        );
        Box::pin(service.cover(&self.identity, &follow.members)).await;
        let opened = Box::pin(feed::open(&service.node, edge, follow, deadline)).await?;
        writer.set_link(self.quic.clone());
        Err(feed::run(&service.feeds, opened, &mut pacer, (id, writer)).await)
    }

    /// Who opens a stream with this context, and what ends it if that is a user.
    async fn opener(
        &self,
        context: &Context,
        deadline: Instant,
    ) -> Result<(Identity, StreamGuard)> {
        let forwarded = self.service.forwarded(&self.identity, context, deadline).await?;
        let identity = forwarded.unwrap_or_else(|| self.identity.clone());
        let guard = StreamGuard::new(&identity);
        Ok((identity, guard))
    }

    async fn snapshot(
        &self,
        query: Query,
        context: Context,
        deadline: Instant,
        (id, writer): (u64, &mut FrameWriter),
    ) -> Result<()> {
        let (identity, guard) = self.opener(&context, deadline).await?;
        let pages = self.service.snapshot(&identity, query, context, deadline).await?;
        send_each(guard.wrap(pages), Reply::Page, (id, writer)).await
    }

    async fn live(
        &self,
        query: Query,
        context: Context,
        deadline: Instant,
        (id, writer): (u64, &mut FrameWriter),
    ) -> Result<()> {
        let (identity, guard) = self.opener(&context, deadline).await?;
        let updates = self.service.live(&identity, query, context, deadline).await?;
        send_each(guard.wrap(updates), Reply::Live, (id, writer)).await
    }

    async fn watch(
        &self,
        watch: Watch,
        context: Context,
        deadline: Instant,
        (id, writer): (u64, &mut FrameWriter),
    ) -> Result<()> {
        let (identity, guard) = self.opener(&context, deadline).await?;
        let watching = self.service.watch(&identity, watch, context, deadline).await?;
        let mut watching = guard.wrap(watching.into_events());
        while let Some(events) = watching.try_next().await? {
            for event in events {
                writer.push_reply(id, &Reply::Event(event))?;
            }
            writer.flush().await?;
        }
        Ok(())
    }
}

/// Asks for an item only once QUIC has taken the one before, so a slow reader holds one frame.
async fn send_each<T>(
    mut items: BoxStream<'static, Result<T>>,
    reply: fn(T) -> Reply,
    (id, writer): (u64, &mut FrameWriter),
) -> Result<()> {
    while let Some(item) = items.try_next().await? {
        writer.push_reply(id, &reply(item))?;
        writer.flush().await?;
    }
    Ok(())
}
