//! Getting a request to the leader, wherever that is by the time that it is decided.
//!
//! A core that is asked waits out an election, so that its callers need not know of one. Forwarding
//! cannot go round in a circle: a core that no longer leads knows of no leader, or of a later one.

use std::time::Duration;

use foreshore_model::cluster::{ClusterChange, shut_out};
use foreshore_model::{Error, ErrorKind, Result, Role};
use foreshore_protocol::{Reply, Request, Retry};
use foreshore_server::{Node, RequestContext};
use tokio::time::{Instant, timeout_at};

use crate::node::CoreNode;
use crate::raft::{Line, NodeId, Roster, not_leading};

/// A leader that is handing over, or whose lease has lapsed for a moment, is still named as one.
const RETRY_PAUSE: Duration = Duration::from_millis(25);

impl CoreNode {
    /// Has `here` answer if this core leads, and otherwise the core that does.
    pub async fn at_leader<F: Future<Output = Result<Reply>>>(
        &self,
        request: Request,
        mut cx: RequestContext,
        here: impl Fn(Request, RequestContext) -> F,
    ) -> Result<Reply> {
        let (mut rosters, mut in_doubt) = (self.consensus.rosters(), None);
        loop {
            if self.fellowship.is_cut_off() {
                return Err(in_doubt.unwrap_or(Error::unavailable(NO_MAJORITY)));
            }
            let leader = rosters.borrow_and_update().leader;
            let deposed = async { rosters.wait_for(|now| now.leader != leader).await.is_ok() };
            let attempt = async {
                match leader {
                    None => Err(not_leading()),
                    Some(id) if id == self.consensus.id() => {
                        here(request.clone(), cx.clone()).await
                    }
                    Some(id) => tokio::select! {
                        reply = self.forward_to(id, request.clone(), &cx) => reply,
                        true = deposed => Err(unanswered(&request, "the leader has changed")),
                    },
                }
            };
            let mut is_cut_off = self.fellowship.is_cut_off.subscribe();
            let outcome = tokio::select! {
                biased;
                _ = is_cut_off.wait_for(|it| *it) => Err(unanswered(&request, NO_MAJORITY)),
                outcome = attempt => outcome,
            };
            let error = match outcome {
                Err(error) if error.is_transient() => error,
                settled => return settled.map_err(|error| error.after(in_doubt)),
            };
            let is_unknown = error.kind() == ErrorKind::OutcomeUnknown;
            let has_moved = |now: &Roster| now.leader != leader;
            let pause = cx.deadline.min(Instant::now() + RETRY_PAUSE);
            let is_worth_repeating = (!is_unknown || request.rules().retry != Retry::Never)
                && (timeout_at(pause, rosters.wait_for(has_moved)).await.is_ok()
                    || error == not_leading())
                && Instant::now() < cx.deadline;
            if is_unknown {
                (in_doubt, cx.context.repeat) = (Some(error.clone()), true);
            }
            if !is_worth_repeating {
                return Err(in_doubt.unwrap_or(error));
            }
        }
    }

    async fn forward_to(
        &self,
        leader: NodeId,
        request: Request,
        cx: &RequestContext,
    ) -> Result<Reply> {
        let own_removal = ClusterChange::Remove { core: self.member().name.clone() };
        let removes_this_core =
            matches!(&request, Request::ChangeCluster(it) if *it == own_removal);
        match self.line_to(leader)?.requests.request(request, cx.onward(), cx.time_left()).await {
            // The removal cuts the line that its answer would have come down.
            Err(error) if error == shut_out() && removes_this_core => Ok(Reply::Done),
            // That is no verdict on the caller, whom another core will serve.
            Err(error) if error == shut_out() && cx.caller.member.role != Role::Core => {
                Err(Error::unavailable(error.message()))
            }
            reply => reply,
        }
    }

    /// The way to the leader, if that is another core.
    pub fn line_to_leader(&self) -> Result<Line> {
        let leader = self.consensus.rosters().borrow().leader;
        self.line_to(leader.filter(|id| *id != self.consensus.id()).ok_or_else(not_leading)?)
    }

    fn line_to(&self, id: NodeId) -> Result<Line> {
        let rosters = self.consensus.rosters();
        let roster = rosters.borrow();
        let seat = roster.seats.get(&id).ok_or_else(not_leading)?;
        Ok(self.fellowship.peers.line(id, &seat.address))
    }
}

pub(super) const NO_MAJORITY: &str = "this core cannot reach a majority of the voters";

fn unanswered(request: &Request, why: &str) -> Error {
    match request.writes() {
        true => Error::outcome_unknown(format!("{why}; the write may have taken effect")),
        false => Error::unavailable(why),
    }
}
