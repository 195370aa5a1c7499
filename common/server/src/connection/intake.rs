//! Taking requests off a stream as they are admitted. A get that need not wait is answered here.

use std::collections::VecDeque;
use std::time::Duration;

use foreshore_model::{Error, Get, Result, limits};
use foreshore_net::{FrameReader, Frames};
use foreshore_protocol::{ItemReply, Reply, Request, RequestFrame, RequestKind};
use tokio::time::{Instant, timeout};

use super::{Answer, Connection, WRITE_BYTES, push_reply, time_to_arrive};
use crate::Node;
use crate::admission::{Admitted, request_cost};

/// A request this small may be decoded before it is admitted, to see whether it is another get.
const SMALL_REQUEST: usize = 512;
/// How many such gets are decoded together. A lookup mostly waits for memory, and a processor can
/// wait for about this many at once.
const LOOKAHEAD: usize = 16;

pub(super) enum Incoming {
    Answered(Answer),
    Request(RequestFrame, Instant, Admitted),
    /// With a request that takes the stream over, if that is why.
    End(Option<RequestFrame>),
}

pub(super) struct Intake<'a, N> {
    connection: &'a Connection<N>,
    reader: &'a mut FrameReader,
    /// Requests that have been decoded, but not yet admitted. All but the last are gets.
    ahead: VecDeque<Result<RequestFrame>>,
}

impl<'a, N: Node> Intake<'a, N> {
    pub fn new(connection: &'a Connection<N>, reader: &'a mut FrameReader) -> Self {
        Self { connection, reader, ahead: VecDeque::new() }
    }

    pub async fn next(&mut self) -> Result<Incoming> {
        let len = match self.ahead.front() {
            Some(_) => SMALL_REQUEST,
            None => match self.reader.next_len().await? {
                Some(len) => len,
                None => return Ok(Incoming::End(None)),
            },
        };
        limits::REQUEST.check(len)?;
        let (budget, arrived) = (&self.connection.budget, Instant::now());
        let admitted = budget.admit(request_cost(len)).await;
        let frame = match self.ahead.pop_front().or_else(|| self.reader.next_now(len)) {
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
        while frames.bytes() < WRITE_BYTES {
            if self.ahead.is_empty() && self.decode_ahead() > 1 {
                view.prefetch(self.ahead.iter().filter_map(as_get));
            }
            let Some(Ok(next)) = self.ahead.front() else { break };
            if answer(next, &mut frames).is_none() {
                break;
            }
            // Unlike `pop_front`, this does not move it first.
            self.ahead.drain(..1);
        }
        service.meters.record(RequestKind::Get, arrived.elapsed(), count);
        Some(frames)
    }

    /// Decodes small requests that have arrived, up to one that is no get, and counts them.
    fn decode_ahead(&mut self) -> usize {
        while self.ahead.len() < LOOKAHEAD
            && self.ahead.back().is_none_or(|last| as_get(last).is_some())
            && let Some(next) = self.reader.next_now(SMALL_REQUEST)
        {
            self.ahead.push_back(next);
        }
        self.ahead.len()
    }
}

fn as_get(frame: &Result<RequestFrame>) -> Option<&Get> {
    if let Ok(RequestFrame { request: Request::Get(get), .. }) = frame { Some(get) } else { None }
}

async fn read_body(reader: &mut FrameReader, len: usize) -> Result<Option<RequestFrame>> {
    let body = timeout(time_to_arrive(len), reader.next()).await;
    body.unwrap_or_else(|_| {
        Err(Error::unavailable("the rest of the request was too slow in coming"))
    })
}
