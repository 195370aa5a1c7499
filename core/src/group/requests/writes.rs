//! Writes and the chunks of their large values, as work for the sequencer.
//!
//! The writes of a run are one job. They stay with the task that waits for the job, which may have to
//! send them on to another leader.

use std::iter::repeat;
use std::sync::Arc;

use bytes::Bytes;
use foreshore_engine::check_upload;
use foreshore_engine::validation::is_awaited;
use foreshore_model::catalog::Member;
use foreshore_model::{LargeValue, Op, Position, Priority, Receipt, Result, Timestamp, Write};
use foreshore_protocol::ChunkId;
use foreshore_server::{Attempt, RequestContext, blocking};
use foreshore_state::Snapshot;
use futures::future::join_all;

use crate::group::Group;
use crate::group::disk_budget::stores_data;
use crate::group::sequencer::{Cost, Sequencer};

/// A run's job ends once it has added this much to its batch, and the rest of the run gets another.
/// A small write can add much, since its commit carries the value that it replaces.
pub(super) const JOB_BYTES: usize = 512 << 10;

/// A larger write is evaluated on a blocking thread. So is one with a range delete or a patch, whose
/// work depends on what is stored.
const BRIEF_BYTES: usize = 64 << 10;

pub(super) fn cost_of(write: &Write) -> Cost {
    let is_brief = write.weight() <= BRIEF_BYTES
        && !write.ops.iter().any(|op| matches!(op, Op::DeleteRange(_) | Op::Patch(_)));
    if is_brief { Cost::of_reads(write.ops.len()) } else { Cost::Blocking }
}

/// Decides the first of `attempts`, and as many more as [`JOB_BYTES`] allows.
pub fn decide_run<'a, S: Snapshot>(
    sequencer: &mut Sequencer<S>,
    author: &Member,
    attempts: impl ExactSizeIterator<Item = &'a Attempt> + Clone,
) -> Vec<Result<Receipt>> {
    if attempts.len() > 1 {
        sequencer.prefetch(attempts.clone().filter_map(|attempt| attempt.write.ops.first()));
    }
    let (mut decided, full) =
        (Vec::with_capacity(attempts.len()), sequencer.open_bytes() + JOB_BYTES);
    for Attempt { write, heard, is_repeat } in attempts {
        let has_room = sequencer.check_disk_space_for(write);
        decided.push(has_room.and_then(|()| sequencer.write(author, write, (*heard, *is_repeat))));
        if sequencer.open_bytes() >= full {
            break;
        }
    }
    decided
}

impl Group {
    pub async fn commit_write(&self, write: Write, cx: RequestContext) -> Result<Receipt> {
        let run = Arc::new(vec![Attempt::new(write, &cx.context)]);
        self.commit_run(&run, &cx).await.pop().expect("each write has a reply")
    }

    /// Commits each write by itself, and answers them all, in order.
    pub async fn commit_run(
        &self,
        run: &Arc<Vec<Attempt>>,
        cx: &RequestContext,
    ) -> Vec<Result<Receipt>> {
        let disk_space = self.check_disk_space();
        let refusal = |Attempt { write, .. }: &Attempt| match write.validate() {
            Ok(()) => disk_space.as_ref().err().filter(|_| stores_data(write)).cloned(),
            Err(invalid) => Some(invalid),
        };
        let mut replies = Vec::from_iter(run.iter().map(|attempt| refusal(attempt).map(Err)));
        while replies.iter().any(Option::is_none) {
            let mut undecided = Vec::with_capacity(run.len());
            undecided.extend((0..run.len()).filter(|at| replies[*at].is_none()));
            let decided = self.submit_run(run.clone(), undecided, cx).await;
            let blanks = replies.iter_mut().filter(|reply| reply.is_none());
            match decided {
                Ok(decided) => blanks.zip(decided).for_each(|(it, reply)| *it = Some(reply)),
                Err(error) => blanks.zip(repeat(error)).for_each(|(it, why)| *it = Some(Err(why))),
            }
        }
        let replies = replies.into_iter().map(|reply| reply.expect("none is left blank"));
        let replies = Vec::from_iter(replies);
        if !replies.iter().any(|reply| reply.as_ref().is_err_and(is_awaited)) {
            return replies;
        }
        Box::pin(self.commit_awaited(run, replies, cx)).await
    }

    /// Validates and commits each write of a run whose reply says that it awaits that.
    async fn commit_awaited(
        &self,
        run: &[Attempt],
        replies: Vec<Result<Receipt>>,
        cx: &RequestContext,
    ) -> Vec<Result<Receipt>> {
        let mut all = Vec::with_capacity(run.len());
        for (attempt, reply) in run.iter().zip(replies) {
            all.push(self.commit_if_awaited(attempt, reply, cx));
        }
        join_all(all).await
    }

    async fn commit_if_awaited(
        &self,
        attempt: &Attempt,
        reply: Result<Receipt>,
        cx: &RequestContext,
    ) -> Result<Receipt> {
        if !reply.as_ref().is_err_and(is_awaited) {
            return reply;
        }
        let (own, caller) = (self.member().clone(), cx.caller.clone());
        let author = caller.current_member(&own, self.view().catalog())?;
        let (write, context) =
            (Arc::new(attempt.write.clone()), (attempt.heard, attempt.is_repeat));
        let rehearsed = (author, write.clone(), None);
        let committing =
            self.commit_validated(rehearsed, (cx.lane, cx.deadline), move |sequencer| {
                let author = caller.current_member(&own, sequencer.reader().catalog)?;
                sequencer.check_disk_space_for(&write)?;
                sequencer.write(&author, &write, context)
            });
        committing.await
    }

    /// One job for the writes at `indexes`. See [`decide_run`].
    fn submit_run(
        &self,
        run: Arc<Vec<Attempt>>,
        indexes: Vec<usize>,
        cx: &RequestContext,
    ) -> impl Future<Output = Result<Vec<Result<Receipt>>>> {
        let cost =
            indexes.iter().map(|at| cost_of(&run[*at].write)).fold(Cost::Brief(0), Cost::and);
        let (own, caller) = (self.member().clone(), cx.caller.clone());
        self.submit_costing((cx.lane, cost, indexes.len()), cx.deadline, move |sequencer| {
            let author = caller.current_member(&own, sequencer.reader().catalog)?;
            Ok(decide_run(sequencer, &author, indexes.iter().map(|at| &run[*at])))
        })
    }

    pub async fn put_chunk(
        &self,
        chunk: ChunkId,
        bytes: Bytes,
        cx: RequestContext,
    ) -> Result<Position> {
        self.check_disk_space()?;
        let ChunkId { ns, id, upload, index } = chunk;
        let evaluated = self.submit(cx.lane, cx.deadline, move |sequencer| {
            sequencer.check_disk_space()?;
            sequencer.transact(&cx.caller.member.name, Priority::Background, |txn| {
                txn.put_chunk(&ns, &id, upload, index, bytes).map(|()| txn.position())
            })
        });
        evaluated.await
    }

    pub async fn finish_upload(
        &self,
        ns: String,
        id: String,
        value: LargeValue,
        cx: RequestContext,
    ) -> Result<Position> {
        let view = self.view();
        let (ns, id, value) = blocking(move || {
            let ns = view.catalog().namespace(&ns)?;
            check_upload(&view.reader(Timestamp::MIN), ns, &id, &value)
                .map(|()| (ns.clone(), id, value))
        })
        .await?;
        let evaluated = self.submit(cx.lane, cx.deadline, move |sequencer| {
            sequencer.transact(&cx.caller.member.name, Priority::Background, |txn| {
                txn.finish_upload(&ns, &id, value).map(|()| txn.position())
            })
        });
        evaluated.await
    }
}

#[cfg(test)]
mod tests {
    use foreshore_model::{Patch, Put};

    use super::*;

    #[test]
    fn a_small_patch_is_not_brief_since_it_may_parse_a_large_value() {
        assert_eq!(cost_of(&Put::new("n", "a", "1").into()), Cost::Brief(1));
        assert_eq!(cost_of(&Patch::new("n", "a").add("n", 1).into()), Cost::Blocking);
    }
}
