//! Leader checks, with a follower whose answers the test delays or loses.

use std::collections::BTreeMap;
use std::future;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use foreshore_model::codec::Encode;
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{FutureExt, Stream, StreamExt};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, StreamAppendResult, VoteRequest,
    VoteResponse,
};
use openraft::{Config, LogIdOptionExt, RaftNetworkFactory, RaftNetworkV2, ReadPolicy};
use tempfile::TempDir;
use tokio::sync::watch;
use tokio::time::timeout;

use super::{batch, founder, log_id, open_parts};
use crate::group::raft::leadership::Leadership;
use crate::group::raft::log::WriteCount;
use crate::group::raft::machine::{Raft, Snapshot, SnapshotData};
use crate::group::raft::types::{NodeId, NodeInfo, Proposal, Types, Vote};

const WAIT_LIMIT: Duration = Duration::from_mins(1);

type Answer = Result<StreamAppendResult<Types>, RPCError<Types>>;

/// It grants every vote, and accepts every append that reaches it.
#[derive(Clone, Default)]
struct Follower {
    /// Of the furthest append that was sent to it: the index at which it ends, and its commit index.
    sent: watch::Sender<(Option<u64>, Option<u64>)>,
    /// The answer to an append that ends after this index is still on its way.
    answered_through: watch::Sender<u64>,
    /// Nothing more reaches it.
    is_cut_off: Arc<AtomicBool>,
}

impl Follower {
    async fn answer(self, append: AppendEntriesRequest<Types>) -> Answer {
        let last = append.entries.last().map(|entry| entry.log_id).or(append.prev_log_id);
        let sent = (last.index(), append.leader_commit.index());
        self.sent.send_modify(|furthest| *furthest = sent.max(*furthest));
        if self.is_cut_off.load(Ordering::Relaxed) {
            return future::pending().await;
        }
        let mut answered_through = self.answered_through.subscribe();
        answered_through.wait_for(|index| Some(*index) >= last.index()).await.unwrap();
        Ok(Ok(last))
    }

    async fn wait_for_append(&self, last: u64, committed: u64) {
        let mut sent = self.sent.subscribe();
        let sending = sent.wait_for(|it| *it == (Some(last), Some(committed)));
        timeout(WAIT_LIMIT, sending).await.expect("the append is never sent").unwrap();
    }
}

impl RaftNetworkFactory<Types> for Follower {
    type Network = Self;

    async fn new_client(&mut self, _: NodeId, _: &NodeInfo) -> Self {
        self.clone()
    }
}

impl RaftNetworkV2<Types> for Follower {
    type SnapshotData = SnapshotData;

    fn stream_append<'s, S>(
        &'s mut self,
        appends: S,
        _: RPCOption,
    ) -> BoxFuture<'s, Result<BoxStream<'s, Answer>, RPCError<Types>>>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        let follower = self.clone();
        let answers: BoxStream<'s, Answer> =
            appends.map(move |append| follower.clone().answer(append)).buffered(16).boxed();
        future::ready(Ok(answers)).boxed()
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(VoteResponse::new(request.vote, None, true))
    }

    async fn append_entries(
        &mut self,
        _: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendEntriesResponse<Types>, RPCError<Types>> {
        unreachable!("appends are streamed")
    }

    async fn full_snapshot(
        &mut self,
        _: Vote,
        _: Snapshot,
        _: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        unreachable!("the log is not purged")
    }
}

/// The leader of two voters. Entry 0 is their membership, and entry 1 is its first own entry.
async fn lead(dir: &TempDir, follower: &Follower) -> (Raft, Leadership) {
    let (log, machine) = open_parts(dir, WriteCount::default());
    let (id, limit) = (log.node(), WAIT_LIMIT.as_millis() as u64);
    let config = Config {
        enable_tick: false,
        heartbeat_interval: limit,
        election_timeout_min: limit + 1,
        election_timeout_max: limit + 2,
        ..Config::default()
    };
    let raft = Raft::new(id, Arc::new(config), follower.clone(), log, machine).await.unwrap();
    let voters = BTreeMap::from([(id, NodeInfo::default()), (id ^ 1, NodeInfo::default())]);
    raft.initialize(voters).await.unwrap();
    raft.wait(Some(WAIT_LIMIT)).metrics(|it| it.state.is_leader(), "the lead").await.unwrap();
    (raft.clone(), Leadership::new(raft, founder().0))
}

#[tokio::test]
async fn late_answers_to_earlier_appends_confirm_no_read() {
    let (dir, follower) = (TempDir::new().unwrap(), Follower::default());
    follower.answered_through.send_replace(1);
    let (raft, leadership) = lead(&dir, &follower).await;
    raft.wait(Some(WAIT_LIMIT)).applied_index(Some(1), "the first commit").await.unwrap();
    for seq in 1..=2 {
        let proposal = Proposal::from_encoded(batch(seq, 1).to_bytes());
        raft.client_write_ff(proposal, None).await.unwrap();
        follower.wait_for_append(seq + 1, 1).await;
    }

    // From here on, the follower could be following another leader.
    follower.is_cut_off.store(true, Ordering::Relaxed);
    let answer_late = async {
        // Raft takes calls in order, so both reads have begun after this.
        raft.with_raft_state(|_| ()).await.unwrap();
        follower.answered_through.send_replace(2);
        // That commit goes in an append without entries, which ends where the unanswered one does.
        follower.wait_for_append(3, 2).await;
        follower.answered_through.send_replace(3);
    };
    let unguarded = raft.ensure_linearizable(ReadPolicy::ReadIndex);
    let (is_confirmed, unguarded, ()) =
        tokio::join!(biased; leadership.confirm(), unguarded, answer_late);
    assert!(unguarded.is_ok(), "openraft is not misled, so this case tests nothing");
    assert!(!is_confirmed.unwrap());
    raft.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_leader_check_ends_if_the_leader_is_deposed_before_its_first_commit() {
    let (dir, follower) = (TempDir::new().unwrap(), Follower::default());
    let (raft, leadership) = lead(&dir, &follower).await;
    let depose = async {
        // The check's heartbeat is answered, and it goes on to wait for entry 1.
        let wait = raft.wait(Some(WAIT_LIMIT));
        wait.metrics(|it| it.last_quorum_acked.is_some(), "a majority").await.unwrap();
        let last = log_id(9, 1);
        let vote = Vote { leader_id: last.leader_id, committed: false };
        let request =
            VoteRequest { leadership_transfer: true, ..VoteRequest::new(vote, Some(last)) };
        assert!(raft.vote(request).await.unwrap().vote_granted);
    };
    let (is_confirmed, ()) = tokio::join!(timeout(WAIT_LIMIT, leadership.confirm()), depose);
    assert!(!is_confirmed.expect("the check never ends").unwrap());
    raft.shutdown().await.unwrap();
}
