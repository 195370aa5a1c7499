//! Taking requests off a stream as they are admitted.
//!
//! Requests of one kind that have arrived together share what does not depend on their content: one
//! admission, one reading of the clock, and one look at the caller's grant. Such gets are answered
//! here, straight from the stream's buffer, unless they have to wait. Such writes, or calls,
//! become a run.

use std::time::Duration;

use foreshore_model::{Call, Error, Result, limits};
use foreshore_net::{FrameReader, Frames, decode_request};
use foreshore_protocol::{
    Context, GetFrame, ItemRef, Reply, ReplyFrame, ReplyRef, Request, RequestFrame, RequestKind,
};
use tokio::time::{Instant, timeout};

use super::{Answer, Connection, WRITE_BYTES, time_to_arrive};
use crate::admission::{Admitted, request_cost};
use crate::run::RUN_CALLS;
use crate::{Attempt, Node, RUN_WRITES};

/// How many gets are looked up together. A lookup mostly waits for memory, and a processor can wait
/// for about this many at once.
const LOOKAHEAD: usize = 16;
/// The most that the writes behind a run's first may cost, so that a run of large ones is short.
const RUN_COST: usize = 256 << 10;

pub(super) enum Incoming {
    Answered(Answer),
    Writes(Run<Attempt>),
    /// And how many bytes are admitted for each.
    Calls(Run<(Call, Context)>, usize),
    Request(RequestFrame, Instant, Admitted),
    /// With a request that takes the stream over, if that is why.
    End(Option<RequestFrame>),
}

/// Requests that are decided, and answered, together.
pub(super) struct Run<T> {
    pub ids: Vec<u64>,
    pub members: Vec<T>,
    pub arrived: Instant,
    /// The shortest of them all.
    timeout_ms: u32,
    pub admitted: Admitted,
}

/// A kind of request that forms runs.
trait RunMember: Sized {
    /// The most in a run.
    const MOST: usize;

    /// None if the request is of another kind.
    fn of(request: Request, context: Context) -> Option<Self>;
}

impl RunMember for Attempt {
    const MOST: usize = RUN_WRITES;

    fn of(request: Request, context: Context) -> Option<Self> {
        let Request::Write(write) = request else { return None };
        Some(Self::new(write, &context))
    }
}

impl RunMember for (Call, Context) {
    const MOST: usize = RUN_CALLS;

    fn of(request: Request, context: Context) -> Option<Self> {
        let Request::Call(call) = request else { return None };
        Some((call, context))
    }
}

impl<T> Run<T> {
    pub fn deadline(&self) -> Instant {
        self.arrived + Duration::from_millis(self.timeout_ms.into())
    }

    /// Adds a request, if it is of this run's kind.
    fn add(&mut self, RequestFrame { id, timeout_ms, context, request }: RequestFrame) -> bool
    where
        T: RunMember,
    {
        let Some(member) = T::of(request, context) else { return false };
        self.timeout_ms = self.timeout_ms.min(timeout_ms);
        self.ids.push(id);
        self.members.push(member);
        true
    }
}

pub(super) struct Intake<'a, N: Node> {
    connection: &'a Connection<N>,
    reader: &'a mut FrameReader,
}

impl<'a, N: Node> Intake<'a, N> {
    pub fn new(connection: &'a Connection<N>, reader: &'a mut FrameReader) -> Self {
        Self { connection, reader }
    }

    pub async fn next(&mut self) -> Result<Incoming> {
        let Some(len) = self.reader.next_len().await? else { return Ok(Incoming::End(None)) };
        limits::REQUEST.check(len)?;
        let (budget, arrived) = (&self.connection.budget, Instant::now());
        let admitted = budget.admit(request_cost(len)).await;
        if !self.reader.has_frame() {
            Box::pin(wait_for_body(self.reader, len)).await?;
        }
        if let Some(frames) = self.answer_gets(arrived) {
            let admitted = budget.grow(admitted, frames.bytes()).await;
            return Ok(Incoming::Answered(Answer { frames, admitted }));
        }
        let frame = self.reader.next_request().expect("all of it has arrived")?;
        if frame.request.takes_over_its_stream() {
            return Ok(Incoming::End(Some(frame)));
        }
        let takes_runs = || self.connection.service.takes_runs();
        if matches!(frame.request, Request::Write(_)) && takes_runs() {
            let views = self.connection.service.node.views();
            let validating = Some(&views.borrow().replica.catalog)
                .filter(|catalog| catalog.has_validation())
                .cloned();
            let joins = |next: &RequestFrame| {
                let Request::Write(write) = &next.request else { return false };
                Attempt::joins_a_run(write, &next.context)
                    && validating.as_ref().is_none_or(|it| !Attempt::is_slow_to_validate(write, it))
            };
            if joins(&frame) {
                let cost = (RUN_COST, |len| Some(request_cost(len)));
                return Ok(Incoming::Writes(self.take_run(frame, arrived, admitted, cost, joins)));
            }
        }
        let reply_bytes = frame.request.rules().reply_bytes;
        let admitted = budget.grow(admitted, reply_bytes).await;
        // Only small calls form runs, so each is admitted for its reply.
        let cost = |len| (request_cost(len) <= reply_bytes).then_some(reply_bytes);
        let joins = |next: &RequestFrame| {
            matches!(next.request, Request::Call(_)) && next.context.via.is_empty()
        };
        if joins(&frame) && cost(len).is_some() && self.reader.has_frame() && takes_runs() {
            let run = self.take_run(frame, arrived, admitted, (usize::MAX, cost), joins);
            return Ok(Incoming::Calls(run, reply_bytes));
        }
        let deadline = arrived + Duration::from_millis(frame.timeout_ms.into());
        Ok(Incoming::Request(frame, deadline, admitted))
    }

    /// Answers the gets at the front of the buffer, until one has to wait or their replies fill a
    /// write. They have all arrived, so one view is fresh enough for them all.
    fn answer_gets(&mut self, arrived: Instant) -> Option<Frames> {
        let Connection { service, identity, compress, .. } = self.connection;
        let mut bodies = self.reader.bodies().peekable();
        let first = GetFrame::parse(bodies.next()?)?;
        let room = if bodies.peek().is_some() { 2 * WRITE_BYTES } else { 0 };
        let (view, mut frames) =
            (service.get_view(identity), Frames::with_capacity(room, *compress));
        let answer = |GetFrame { id, context, get }: &GetFrame<'_>, frames: &mut Frames| {
            let mut push = |item: Option<&ItemRef<'_>>| {
                let reply = ReplyRef::Item { item, position: view.position() };
                if let Err(error) = frames.push(&ReplyFrame { id: *id, reply }) {
                    frames.push_reply(*id, &Reply::Error(error));
                }
            };
            match view.get(*get, context, |item| push(Some(item))) {
                None => return false,
                Some(Ok(true)) => {}
                Some(Ok(false)) => push(None),
                Some(Err(error)) => {
                    service.meters.record_error(RequestKind::Get, &error);
                    frames.push_reply(*id, &Reply::Error(error));
                }
            }
            true
        };
        // Alone, since if it has to wait then so do those behind it, as a rule.
        if !answer(&first, &mut frames) {
            return None;
        }
        let (mut gets, mut ahead, mut count) = (bodies.map_while(GetFrame::parse), Vec::new(), 1);
        while frames.bytes() < WRITE_BYTES {
            ahead.clear();
            ahead.extend(gets.by_ref().take(LOOKAHEAD));
            if ahead.len() > 1 {
                view.prefetch(ahead.iter().map(|GetFrame { get, .. }| (get.ns, get.id, get.key)));
            }
            let fits = |get: &&GetFrame<'_>| frames.bytes() < room && answer(get, &mut frames);
            let answered = ahead.iter().take_while(fits).count();
            count += answered;
            if answered < LOOKAHEAD {
                break;
            }
        }
        drop(gets);
        self.reader.skip(count);
        service.meters.record(RequestKind::Get, arrived.elapsed(), count as u64);
        Some(frames)
    }

    /// The run that starts with `first`. It takes only requests for which there is room at once, since
    /// a wait for them all would hold up those that could go ahead alone. `cost_of` a frame's length
    /// is None if the frame is too long for a run. It ends at a request that `joins` turns down.
    fn take_run<T: RunMember>(
        &mut self,
        first: RequestFrame,
        arrived: Instant,
        admitted: Admitted,
        (most_cost, cost_of): (usize, impl Fn(usize) -> Option<usize>),
        joins: impl Fn(&RequestFrame) -> bool,
    ) -> Run<T> {
        let (room, timeout_ms) = (admitted.room_beside().min(most_cost), first.timeout_ms);
        // Each frame that fits, with the cost of all up to it.
        let behind = || {
            self.reader.bodies().take(T::MOST - 1).scan(0, |cost, body| {
                *cost += cost_of(body.len())?;
                (*cost <= room).then_some((body, *cost))
            })
        };
        let most = 1 + behind().count();
        let (ids, members) = (Vec::with_capacity(most), Vec::with_capacity(most));
        let mut run = Run { ids, members, arrived, timeout_ms, admitted };
        run.add(first);
        // The frame that ends the run stays in the buffer, to be read again or refused.
        let joined = behind().take_while(|(body, _)| match decode_request(body) {
            Ok(next) if next.timeout_ms.abs_diff(timeout_ms) <= timeout_ms / 32 => {
                joins(&next) && run.add(next)
            }
            _ => false,
        });
        if joined.last().is_some_and(|(_, cost)| !run.admitted.try_extend(cost)) {
            // Another stream has just taken the room.
            run.ids.truncate(1);
            run.members.truncate(1);
        }
        self.reader.skip(run.ids.len() - 1);
        run
    }
}

async fn wait_for_body(reader: &mut FrameReader, len: usize) -> Result<bool> {
    let body = timeout(time_to_arrive(len), reader.wait_for_frame()).await;
    body.unwrap_or_else(|_| {
        Err(Error::unavailable("the rest of the request was too slow in coming"))
    })
}
