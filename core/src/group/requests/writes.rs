//! Writes and the chunks of their large values, as work for the sequencer.

use std::future::ready;

use bytes::Bytes;
use foreshore_engine::check_upload;
use foreshore_model::{LargeValue, Op, Position, Priority, Receipt, Result, Timestamp, Write};
use foreshore_protocol::ChunkId;
use foreshore_server::{RequestContext, blocking};
use futures::FutureExt;

use crate::group::Group;
use crate::group::sequencer::Cost;

/// A larger write, or one with a range delete, is evaluated on a blocking thread.
const BRIEF_OPS: usize = 8;
const BRIEF_BYTES: usize = 64 << 10;

pub(super) fn cost_of(write: &Write) -> Cost {
    let is_brief = write.ops.len() <= BRIEF_OPS
        && write.weight() <= BRIEF_BYTES
        && !write.ops.iter().any(|op| matches!(op, Op::DeleteRange(_)));
    if is_brief { Cost::Brief } else { Cost::Blocking }
}

impl Group {
    /// Submits the write at once. Thousands wait together, so the future holds none of it.
    pub fn commit_write(
        &self,
        write: Write,
        cx: RequestContext,
    ) -> impl Future<Output = Result<Receipt>> {
        if let Err(error) = write.validate().and_then(|()| self.check_disk_space_for(&write)) {
            return ready(Err(error)).right_future();
        }
        let (own, caller) = (self.member().clone(), cx.caller);
        let attempt = (cx.context.heard, cx.context.repeat);
        let class = (cx.lane, cost_of(&write));
        let evaluated = self.submit_costing(class, cx.deadline, move |sequencer| {
            sequencer.check_disk_space_for(&write)?;
            let author = caller.current_member(&own, sequencer.reader().catalog)?;
            sequencer.write(&author, &write, attempt)
        });
        evaluated.left_future()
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
