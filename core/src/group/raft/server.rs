//! Answering the other cores.

use std::sync::Arc;

use foreshore_model::units::format_size;
use foreshore_model::{Error, Result};
use foreshore_net::{FrameReader, FrameWriter};
use foreshore_storage::free_bytes;
use futures::{StreamExt, stream};
use openraft::raft::{AppendEntriesRequest, TransferLeaderRequest, VoteRequest};
use tokio::sync::{Semaphore, mpsc};

use super::consensus::{Consensus, not_running};
use super::machine::Snapshot;
use super::message::{
    Append, Appended, FORMAT, HeartbeatReply, MIXED_RELEASES, Row, Rpc, RpcHeader, VoteReply,
};
use super::snapshot;
use super::types::Types;

fn refused(cause: impl std::fmt::Display) -> Error {
    Error::unavailable(cause.to_string())
}

impl Consensus {
    pub async fn serve(&self, reader: &mut FrameReader, writer: &mut FrameWriter) -> Result<()> {
        let Some(RpcHeader { to, seen_writes, format, rpc }) = reader.next().await? else {
            return Ok(());
        };
        if format != FORMAT {
            return Err(Error::unavailable(MIXED_RELEASES));
        }
        if to != self.id() {
            return Err(Error::unavailable("another core has taken this one's address"));
        }
        let (raft, log_writes) = (&self.0.raft, self.log_writes());
        log_writes.check(seen_writes)?;
        writer.set_priority(1);
        match rpc {
            Rpc::Heartbeat(append) => {
                log_writes.accepted.cancel();
                let request = AppendEntriesRequest::<Types>::from(append);
                let prev = request.prev_log_id;
                let answer = raft.append_entries(request).await.map_err(refused)?;
                let appended = Appended::from(answer.into_stream_result(prev, prev));
                let reply = HeartbeatReply { appended, applied: self.last_applied() };
                writer.send(&Result::<_>::Ok(reply)).await
            }
            Rpc::Append => {
                log_writes.accepted.cancel();
                self.append(reader, writer).await
            }
            Rpc::Vote { vote, last, is_pre_vote, is_transfer } => {
                let seen_writes = log_writes.of(vote.0.leader_id.node_id);
                let request = VoteRequest {
                    leadership_transfer: is_transfer,
                    ..VoteRequest::new(vote.0, last.0)
                };
                let vote = self.0.leadership.answer_vote(request, is_pre_vote).await;
                let reply =
                    VoteReply::new(vote.map_err(refused)?, seen_writes, self.last_applied());
                writer.send(&Result::<_>::Ok(reply)).await
            }
            Rpc::Transfer { vote, to, last } => {
                let request = TransferLeaderRequest::new(vote.0, to, last.0);
                raft.handle_transfer_leader(request)
                    .await
                    .map_err(not_running)?
                    .map_err(refused)?;
                writer.send(&Result::<_>::Ok(())).await
            }
            Rpc::Snapshot { vote, applied } => {
                let files = self.0.folders.empty_checkpoint()?;
                let received =
                    snapshot::receive(reader, &files, |it| self.check_snapshot_fits(it)).await;
                received
                    .inspect_err(|cause| tracing::warn!("no snapshot was installed: {cause}"))?;
                let snapshot = Snapshot { meta: applied.0, snapshot: Some(files) };
                let installed = raft.install_full_snapshot(vote.0, snapshot).await;
                tracing::info!("installed a snapshot");
                writer.send(&Result::<_>::Ok(Row(installed.map_err(not_running)?.vote))).await
            }
        }
    }

    pub(super) fn check_snapshot_fits(&self, bytes: u64) -> Result<()> {
        let is_too_large = free_bytes(&self.0.dir).is_some_and(|free| free < bytes);
        *self.0.refused_snapshot.lock() = is_too_large.then(|| (self.view().position(), bytes));
        self.snapshot_problem().map_or(Ok(()), |problem| Err(Error::unavailable(problem)))
    }

    /// Set from when a snapshot is refused until one fits or this core advances some other way.
    pub fn snapshot_problem(&self) -> Option<String> {
        let (position, bytes) = (*self.0.refused_snapshot.lock())?;
        (position == self.view().position()).then(|| {
            format!(
                "this core cannot catch up, because a snapshot of {} does not fit on its disk; free \
                 that much space, or `cluster remove` it and join again with an empty folder",
                format_size(bytes)
            )
        })
    }

    async fn append(&self, reader: &mut FrameReader, writer: &mut FrameWriter) -> Result<()> {
        // The most that may wait for the disk. A larger append goes alone.
        let window_bytes = self.0.in_flight_bytes;
        let window = Arc::new(Semaphore::new(window_bytes as usize));
        let ((requests, mut queued), (held, mut holding)) =
            (mpsc::channel(1), mpsc::unbounded_channel());
        let reading = async move {
            while let Some(append) = reader.next::<Append>().await? {
                let bytes = append.weight().min(window_bytes.into()) as u32;
                held.send(window.clone().acquire_many_owned(bytes).await).ok();
                requests.send(append.into()).await.ok();
            }
            drop(requests);
            std::future::pending().await
        };
        let answers = self.0.raft.stream_append(stream::poll_fn(move |cx| queued.poll_recv(cx)));
        let answering = async {
            let mut answers = std::pin::pin!(answers);
            while let Some(answer) = answers.next().await {
                drop(holding.try_recv());
                writer.send(&Result::<_>::Ok(Appended::from(answer.map_err(not_running)?))).await?;
            }
            Ok(())
        };
        tokio::select! {
            broken = reading => broken,
            done = answering => done,
        }
    }
}
