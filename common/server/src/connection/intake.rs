//! Taking requests off a stream as they are admitted. A get that need not wait is answered here.

use std::time::Duration;

use foreshore_model::{Error, Result, limits};
use foreshore_net::{FrameReader, Frames};
use foreshore_protocol::{ItemReply, Reply, Request, RequestFrame, RequestKind};
use tokio::time::{Instant, timeout};

use super::{Answer, Connection, WRITE_BYTES, push_reply, time_to_arrive};
use crate::Node;
use crate::admission::{Admitted, request_cost};

/// A request this small may be decoded before it is admitted, to see whether it is another get.
const SMALL_REQUEST: usize = 512;

pub(super) enum Incoming {
    Answered(Answer),
    Request(RequestFrame, Instant, Admitted),
    /// With a request that takes the stream over, if that is why.
    End(Option<RequestFrame>),
}

pub(super) struct Intake<'a, N> {
    pub connection: &'a Connection<N>,
    pub reader: &'a mut FrameReader,
    /// The request that followed a run of gets. It has been decoded, but not yet admitted.
    pub ahead: Option<Box<Result<RequestFrame>>>,
}

impl<N: Node> Intake<'_, N> {
    pub async fn next(&mut self) -> Result<Incoming> {
        let len = match self.ahead {
            Some(_) => SMALL_REQUEST,
            None => match self.reader.next_len().await? {
                Some(len) => len,
                None => return Ok(Incoming::End(None)),
            },
        };
        limits::REQUEST.check(len)?;
        let (budget, arrived) = (&self.connection.budget, Instant::now());
        let admitted = budget.admit(request_cost(len)).await;
        let frame = match self.ahead.take().map(|it| *it).or_else(|| self.reader.next_now(len)) {
            Some(frame) => frame?,
            None => match Box::pin(read_body(self.reader, len)).await? {
                Some(frame) => frame,
                None => return Ok(Incoming::End(None)),
            },
        };
        if frame.request.takes_over_its_stream() {
            return Ok(Incoming::End(Some(frame)));
        }
        if let Some(frames) = self.answer_gets(&frame, arrived) {
            let admitted = budget.grow(admitted, frames.bytes()).await;
            return Ok(Incoming::Answered(Answer { frames, admitted }));
        }
        let admitted = budget.grow(admitted, frame.request.rules().reply_bytes).await;
        let deadline = arrived + Duration::from_millis(frame.timeout_ms.into());
        Ok(Incoming::Request(frame, deadline, admitted))
    }

    /// Answers `first` and the gets right behind it, if it is a get that need not wait. They have
    /// all arrived, so one view is fresh enough for them all. They also share one admission and one
    /// reading of the clock, until their replies fill a write.
    fn answer_gets(&mut self, first: &RequestFrame, arrived: Instant) -> Option<Frames> {
        let Request::Get(_) = first.request else { return None };
        let Connection { service, identity, compress, .. } = self.connection;
        let room = if self.reader.has_frame() { WRITE_BYTES } else { 0 };
        let (view, mut frames) =
            (service.get_view(identity), Frames::with_capacity(room, *compress));
        let mut count = 0;
        let mut answer = |frame: &RequestFrame, frames: &mut Frames| {
            let Request::Get(get) = &frame.request else { return None };
            let item = view.get(&get.ns, &get.id, &get.key, &frame.context)?;
            if let Err(error) = &item {
                service.meters.record_error(RequestKind::Get, error);
            }
            count += 1;
            let reply = item.map(|item| Reply::Item(ItemReply { item, position: view.position() }));
            push_reply(frames, frame.id, reply);
            Some(())
        };
        answer(first, &mut frames)?;
        while frames.bytes() < WRITE_BYTES
            && let Some(next) = self.reader.next_now(SMALL_REQUEST)
        {
            if next.as_ref().ok().and_then(|next| answer(next, &mut frames)).is_none() {
                self.ahead = Some(Box::new(next));
                break;
            }
        }
        service.meters.record(RequestKind::Get, arrived.elapsed(), count);
        Some(frames)
    }
}

async fn read_body(reader: &mut FrameReader, len: usize) -> Result<Option<RequestFrame>> {
    let body = timeout(time_to_arrive(len), reader.next()).await;
    body.unwrap_or_else(|_| {
        Err(Error::unavailable("the rest of the request was too slow in coming"))
    })
}
