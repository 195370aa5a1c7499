//! Many requests on one stream, answered in any order.
//!
//! Gets and writes are the many small requests, and a task for each would cost more than its work.
//! So the stream's own task answers gets and waits for writes. Only the rest get tasks, of which a
//! run of calls shares one.

use std::future::{pending, ready};
use std::sync::Arc;

use foreshore_model::{Call, Error, Result, Write};
use foreshore_net::{FrameReader, FrameWriter, Frames, close_with};
use foreshore_protocol::{Context, Reply, Request, RequestFrame, RequestKind};
use futures::FutureExt;
use futures::stream::{self, FuturesUnordered, StreamExt};
use tokio::sync::oneshot;
use tokio::task::coop::{consume_budget, unconstrained};
use tokio::time::Instant;

use super::intake::{Incoming, Intake, Run};
use super::{Answer, Connection, WRITE_BYTES, flush_unless_stalled, push_result};
use crate::{Admitted, Attempt, Node};

/// About the size of the frame that answers one put.
const RECEIPT_BYTES: usize = 128;

enum TaskOutput {
    Answer(Answer),
    /// A run of calls is answered in these parts.
    Parts(Vec<oneshot::Receiver<TaskOutput>>),
}

/// Replies that QUIC has yet to take, and the admissions that they hold until it does.
struct Outgoing<'a> {
    writer: &'a mut FrameWriter,
    held: Vec<Admitted>,
}

impl Outgoing<'_> {
    fn add(&mut self, answer: Answer) {
        self.writer.append(answer.frames);
        self.held.push(answer.admitted);
    }

    /// Writes are polled meanwhile. Otherwise a client that does not read its replies would block
    /// the queues that its writes are waiting in.
    async fn flush(
        &mut self,
        writes: &mut FuturesUnordered<impl Future<Output = Answer>>,
        quic: &quinn::Connection,
    ) -> Option<()> {
        // QUIC nearly always has room, and then no timer is needed.
        if let Some(flushed) = self.writer.flush().now_or_never() {
            self.held.clear();
            return flushed.ok();
        }
        let mut answered = Vec::new();
        let answering = async {
            while let Some(answer) = writes.next().await {
                answered.push(answer);
            }
            pending().await
        };
        let moved = tokio::select! {
            biased;
            moved = flush_unless_stalled(self.writer) => moved.ok()?,
            never = answering => never,
        };
        if !moved {
            close_with(quic, &Error::unavailable("the client stopped reading its replies"));
            return None;
        }
        self.held.clear();
        answered.into_iter().for_each(|answer| self.add(answer));
        Some(())
    }
}

impl<N: Node> Connection<N> {
    /// Answers requests up to the stream's end, or one that cannot be read, or one that takes the
    /// stream over. None if the replies cannot be sent.
    pub async fn answer_requests(
        self: &Arc<Self>,
        reader: &mut FrameReader,
        writer: &mut FrameWriter,
    ) -> Option<Result<Option<RequestFrame>>> {
        let mut intake = Intake::new(self, reader);
        let mut incoming =
            Box::pin(stream::unfold(&mut intake, async |it| Some((it.next().await, it))));
        // Not a channel, which would keep room for dozens of answers on every quiet stream.
        let mut from_tasks = FuturesUnordered::<oneshot::Receiver<TaskOutput>>::new();
        let (mut is_reading, mut writes) = (true, FuturesUnordered::new());
        let (mut out, mut end) = (Outgoing { writer, held: Vec::new() }, Ok(None));
        loop {
            let is_full = out.writer.buffered() >= WRITE_BYTES;
            tokio::select! {
                biased;
                // Without `unconstrained`, tokio's task budget would make each ready write yield.
                Some(answer) = unconstrained(writes.next()), if !is_full => out.add(answer),
                Some(output) = unconstrained(from_tasks.next()), if !is_full => match output {
                    Ok(TaskOutput::Answer(answer)) => out.add(answer),
                    Ok(TaskOutput::Parts(parts)) => from_tasks.extend(parts),
                    Err(_) => {}
                },
                Some(next) = incoming.next(), if !is_full && is_reading => match next {
                    Ok(Incoming::Answered(answer)) => out.add(answer),
                    Ok(Incoming::Request(RequestFrame { id, context, request: Request::Write(write), .. }, deadline, admitted)) if context.token.is_none() => {
                        let answer = self.answer_write(id, write, context, deadline, admitted);
                        writes.push(answer.left_future());
                    }
                    Ok(Incoming::Writes(run)) => writes.push(self.answer_writes(run).right_future()),
                    Ok(Incoming::Calls(run, each)) => from_tasks.push(self.answer_calls(run, each)),
                    Ok(Incoming::Request(RequestFrame { id, context, request, .. }, deadline, admitted)) => {
                        from_tasks.push(self.answer_in_task(id, request, context, deadline, admitted));
                    }
                    Ok(Incoming::End(takeover)) => (is_reading, end) = (false, Ok(takeover)),
                    Err(error) => (is_reading, end) = (false, Err(error)),
                },
                () = ready(()), if !out.held.is_empty() => {
                    if out.flush(&mut writes, &self.quic).await.is_none() {
                        drop((out, incoming, from_tasks));
                        // A write that is on its way takes up memory, and must stay admitted.
                        writes.count().await;
                        return None;
                    }
                    if is_full {
                        // QUIC sends from a task of its own, which is next in line on this thread.
                        tokio::task::yield_now().await;
                    }
                }
                else => return Some(end),
            }
            consume_budget().await;
        }
    }

    /// Not an `async fn`, whose future would keep room for the write as long as it waits.
    fn answer_write(
        &self,
        id: u64,
        write: Write,
        context: Context,
        deadline: Instant,
        admitted: Admitted,
    ) -> impl Future<Output = Answer> {
        let unanswered = self.tasks.requests.token();
        let timing = self.service.meters.start(RequestKind::Write);
        let reply = self.service.write(&self.identity, write, context, deadline, admitted.lane());
        reply.then(move |reply| {
            timing.stop(&reply);
            self.encode(id, reply, admitted).inspect(|_| drop(unanswered))
        })
    }

    fn encode(
        &self,
        id: u64,
        reply: Result<Reply>,
        admitted: Admitted,
    ) -> impl Future<Output = Answer> {
        let mut frames = Frames::new(self.compress);
        push_result(&mut frames, id, &reply);
        async { Answer { admitted: self.budget.grow(admitted, frames.bytes()).await, frames } }
    }

    async fn answer_writes(&self, run: Run<Attempt>) -> Answer {
        let (deadline, _unanswered) = (run.deadline(), self.tasks.requests.token());
        let Run { ids, members, arrived, admitted, .. } = run;
        let replies = self.service.write_all(&self.identity, members, deadline, admitted.lane());
        let replies = ids.into_iter().zip(replies.await);
        self.encode_run(RequestKind::Write, replies, arrived, admitted).await
    }

    /// `each` is how many bytes are admitted for each call.
    fn answer_calls(
        self: &Arc<Self>,
        run: Run<(Call, Context)>,
        each: usize,
    ) -> oneshot::Receiver<TaskOutput> {
        let (mut output, receiver) = oneshot::channel();
        let (connection, unanswered) = (self.clone(), self.tasks.requests.token());
        self.tasks.spawn(async move {
            let (deadline, _unanswered) = (run.deadline(), unanswered);
            let Run { ids, members, arrived, mut admitted, .. } = run;
            let Self { service, identity, .. } = &*connection;
            let replies = service.call_all(identity, &members, deadline, admitted.lane()).await;
            let (mut answered, mut rest) = (Vec::with_capacity(ids.len()), Vec::new());
            for ((id, (call, context)), reply) in ids.into_iter().zip(members).zip(replies) {
                match reply {
                    Some(reply) => answered.push((id, reply)),
                    None => {
                        let (call, own) = (Request::Call(call), admitted.split_off(each));
                        rest.push(connection.answer_in_task(id, call, context, deadline, own));
                    }
                }
            }
            // Their replies hold room until the stream takes them, and the run's may wait for that room.
            if !rest.is_empty() {
                let (own, last_part) = oneshot::channel();
                rest.push(last_part);
                std::mem::replace(&mut output, own).send(TaskOutput::Parts(rest)).ok();
            }
            let answer =
                connection.encode_run(RequestKind::Call, answered.into_iter(), arrived, admitted);
            output.send(TaskOutput::Answer(answer.await)).ok();
        });
        receiver
    }

    fn encode_run(
        &self,
        kind: RequestKind,
        replies: impl ExactSizeIterator<Item = (u64, Result<Reply>)>,
        arrived: Instant,
        admitted: Admitted,
    ) -> impl Future<Output = Answer> {
        let meters = &self.service.meters;
        meters.record(kind, arrived.elapsed(), replies.len() as u64);
        let mut frames = Frames::with_capacity(replies.len() * RECEIPT_BYTES, self.compress);
        for (id, reply) in replies {
            if let Err(error) = &reply {
                meters.record_error(kind, error);
            }
            push_result(&mut frames, id, &reply);
        }
        async { Answer { admitted: self.budget.grow(admitted, frames.bytes()).await, frames } }
    }

    fn answer_in_task(
        self: &Arc<Self>,
        id: u64,
        request: Request,
        context: Context,
        deadline: Instant,
        admitted: Admitted,
    ) -> oneshot::Receiver<TaskOutput> {
        self.prompts.note(&request);
        let (output, receiver) = oneshot::channel();
        let (connection, unanswered) = (self.clone(), self.tasks.requests.token());
        self.tasks.spawn(async move {
            let _unanswered = unanswered;
            let timing = connection.service.meters.start(request.rules().kind);
            let reply = connection.answer(request, context, deadline, admitted.lane()).await;
            timing.stop(&reply);
            let answer = connection.encode(id, reply, admitted).await;
            // If the stream has gone, so has anyone who wanted this.
            output.send(TaskOutput::Answer(answer)).ok();
        });
        receiver
    }
}
