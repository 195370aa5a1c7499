//! One QUIC stream: pipelined requests, or a single watch, feed or conversation.

use std::sync::Arc;
use std::time::Duration;

use foreshore_model::{Error, Event, Item, Result, Watch, limits};
use foreshore_wire::{
    Context, FrameReader, FrameWriter, Reply, ReplyFrame, Request, RequestFrame, Topic, close_with,
};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout};

use crate::admission::{Admitted, Gate, request_cost};
use crate::server::Tasks;
use crate::{Identity, Node, Service, feed};

/// A peer that moves no byte for this long, while it holds something of the node's, is cut off.
const STALL_LIMIT: Duration = Duration::from_secs(30);
/// The slowest that the body of an admitted request may arrive.
const MIN_BYTES_PER_SECOND: usize = 8 << 10;
/// Replies that are ready together leave in writes of about this size.
const WRITE_BYTES: usize = 64 << 10;

pub(crate) struct Connection<N> {
    pub service: Arc<Service<N>>,
    pub identity: Identity,
    pub gate: Gate,
    pub compress: bool,
    pub quic: quinn::Connection,
    pub tasks: Tasks,
}

/// Unbounded in count, but each reply in it still holds its admitted bytes.
type Replies = mpsc::UnboundedSender<(ReplyFrame, Admitted)>;

impl<N: Node> Connection<N> {
    pub async fn serve(self: Arc<Self>, (send, receive): (quinn::SendStream, quinn::RecvStream)) {
        let (mut reader, mut writer) =
            (FrameReader::new(receive), FrameWriter::new(send, self.compress));
        let (replies, ready) = mpsc::unbounded_channel();
        let reading = async { Ok(self.read_requests(&mut reader, replies).await) };
        let Ok((ended_by, ())) = tokio::try_join!(reading, self.write_replies(&mut writer, ready))
        else {
            return;
        };
        let (id, outcome) = match ended_by {
            Ok(None) => return writer.finish(),
            Ok(Some(RequestFrame { request: Request::Converse(topic), .. })) => {
                if let Err(error) = Box::pin(self.converse(topic, &mut reader, &mut writer)).await {
                    writer.send(&Err::<(), _>(error)).await.ok();
                }
                return writer.finish();
            }
            Ok(Some(frame)) => (frame.id, self.subscription(frame, &mut writer).await),
            Err(error) => (ReplyFrame::STREAM, Err(error)),
        };
        let reply = outcome.map_or_else(Reply::Error, |()| Reply::Done);
        if writer.send(&ReplyFrame { id, reply }).await.is_ok() {
            writer.finish();
        }
    }

    /// Ends with the stream, or with a request that takes the stream over.
    async fn read_requests(
        self: &Arc<Self>,
        reader: &mut FrameReader,
        replies: Replies,
    ) -> Result<Option<RequestFrame>> {
        while let Some(len) = reader.next_len().await? {
            limits::REQUEST.check(len)?;
            let arrived = Instant::now();
            let admitted = self.gate.admit(request_cost(len)).await;
            let Some(frame) = read_body(reader, len).await? else { break };
            let answered = match &frame.request {
                request if request.takes_over_its_stream() => return Ok(Some(frame)),
                Request::Get(get) => self.service.get_now(&self.identity, get, &frame.context),
                _ => None,
            };
            if let Some(answer) = answered {
                let answer = answer.map(|(item, position)| Reply::Item { item, position });
                self.reply(&replies, frame.id, answer, admitted).await;
                continue;
            }
            let admitted = self.gate.grow(admitted, expected_reply_bytes(&frame.request)).await;
            let (connection, replies) = (self.clone(), replies.clone());
            let unanswered = self.tasks.requests.token();
            self.tasks.spawn(async move {
                let _unanswered = unanswered;
                let RequestFrame { id, timeout_ms, context, request } = frame;
                let deadline = arrived + Duration::from_millis(timeout_ms.into());
                let Self { service, identity, .. } = &*connection;
                let answer =
                    service.answer(identity, request, context, deadline, admitted.lane()).await;
                connection.reply(&replies, id, answer, admitted).await;
            });
        }
        Ok(None)
    }

    async fn reply(&self, replies: &Replies, id: u64, answer: Result<Reply>, admitted: Admitted) {
        let reply = answer.unwrap_or_else(Reply::Error);
        let admitted = self.gate.grow(admitted, reply_bytes(&reply)).await;
        // If the stream has gone, so has anyone who wanted this.
        replies.send((ReplyFrame { id, reply }, admitted)).ok();
    }

    async fn write_replies(
        &self,
        writer: &mut FrameWriter,
        mut ready: mpsc::UnboundedReceiver<(ReplyFrame, Admitted)>,
    ) -> Result<()> {
        let mut in_flight = Vec::new();
        while let Some((frame, admitted)) = ready.recv().await {
            if let Err(error) = writer.push(&frame) {
                writer.push(&ReplyFrame { id: frame.id, reply: Reply::Error(error) })?;
            }
            in_flight.push(admitted);
            if ready.is_empty() || writer.buffered() >= WRITE_BYTES {
                if !flush_unless_stalled(writer).await? {
                    let error = Error::unavailable("the client stopped reading its replies");
                    close_with(&self.quic, &error);
                    return Err(error);
                }
                in_flight.clear();
            }
        }
        Ok(())
    }

    async fn converse(
        &self,
        topic: Topic,
        reader: &mut FrameReader,
        writer: &mut FrameWriter,
    ) -> Result<()> {
        let node = &self.service.node;
        let caller = self.identity.caller(node.member(), node.view().catalog(), &[])?;
        match topic {
            Topic::Raft => caller.check_is_core()?,
            Topic::Backup => caller.check_administers()?,
        }
        node.converse(topic, reader, writer).await
    }

    async fn subscription(&self, frame: RequestFrame, writer: &mut FrameWriter) -> Result<()> {
        let RequestFrame { id, timeout_ms, context, request } = frame;
        let (deadline, stopped) =
            (Instant::now() + Duration::from_millis(timeout_ms.into()), writer.stopped());
        let sending = async {
            match request {
                Request::Watch(watch) => self.watch(*watch, context, deadline, (id, writer)).await,
                Request::Follow(follow) => {
                    feed::run(&self.service.node, &self.identity, *follow, deadline, (id, writer))
                        .await
                }
                _ => unreachable!("no other request takes over its stream"),
            }
        };
        tokio::select! {
            outcome = sending => outcome,
            _ = stopped => Ok(()),
        }
    }

    async fn watch(
        &self,
        watch: Watch,
        context: Context,
        deadline: Instant,
        (id, writer): (u64, &mut FrameWriter),
    ) -> Result<()> {
        let mut watching = self.service.watch(&self.identity, watch, context, deadline).await?;
        while let Some(events) = watching.next().await? {
            // Sending the state pins a view. After that a watcher may be as slow as it likes.
            let pins_a_view = matches!(events.first(), Some(Event::State(_)));
            for event in events {
                writer.push(&ReplyFrame { id, reply: Reply::Event(event) })?;
            }
            if !pins_a_view {
                writer.flush().await?;
            } else if !flush_unless_stalled(writer).await? {
                return Err(Error::history_lost(
                    "the watch fell too far behind while reading the state; start again",
                ));
            }
        }
        Ok(())
    }
}

async fn read_body(reader: &mut FrameReader, len: usize) -> Result<Option<RequestFrame>> {
    if reader.has_frame() {
        return reader.next().await;
    }
    let allowed = STALL_LIMIT + Duration::from_secs((len / MIN_BYTES_PER_SECOND) as u64);
    let body = timeout(allowed, reader.next()).await;
    body.unwrap_or_else(|_| {
        Err(Error::unavailable("the rest of the request was too slow in coming"))
    })
}

async fn flush_unless_stalled(writer: &mut FrameWriter) -> Result<bool> {
    loop {
        let before = writer.buffered();
        match timeout(STALL_LIMIT, writer.flush()).await {
            Ok(flushed) => return flushed.map(|()| true),
            Err(_) if writer.buffered() == before => return Ok(false),
            Err(_) => {}
        }
    }
}

/// What to set aside before making a reply, so that few big ones are made at a time.
fn expected_reply_bytes(request: &Request) -> usize {
    match request {
        Request::GetChunk(_) => limits::CHUNK.max,
        Request::Query(query) if query.limit.is_none_or(|items| items > 100) => limits::PAGE_BYTES,
        Request::Search(search) if search.queries.len().saturating_mul(search.k as usize) > 100 => {
            limits::PAGE_BYTES
        }
        Request::Survey { .. } | Request::Rows(_) => limits::CHUNK.max,
        Request::Query(_) | Request::Get(_) | Request::Call(_) | Request::Search(_) => 32 << 10,
        _ => 0,
    }
}

fn reply_bytes(reply: &Reply) -> usize {
    match reply {
        Reply::Item { item, .. } => item.as_ref().map_or(0, Item::weight),
        Reply::Page(page) => page.items.iter().map(Item::weight).sum(),
        Reply::Found(found) => found.hits.iter().flatten().map(|hit| hit.item.weight()).sum(),
        Reply::Called(result) => result.value.len(),
        _ => 0,
    }
}
