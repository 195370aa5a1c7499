//! Getting a request to the leader, wherever that is by the time that it is decided.
//!
//! A core that is asked waits out an election, so that its callers need not know of one. Forwarding
//! cannot go round in a circle: a core that no longer leads knows of no leader, or of a later one.

use std::time::Duration;

use foreshore_model::cluster::{ClusterChange, core_removed_error};
use foreshore_model::{Error, ErrorKind, Position, Result, Role};
use foreshore_protocol::{Context, Reply, Request, Retry};
use foreshore_server::{Caller, Lane, RequestContext};
use futures::TryFutureExt;
use tokio::time::{Instant, timeout_at};

use super::state::ClusterState;
use crate::group::raft::{Membership, NodeId, PeerClients, not_leading};

/// A leader that is handing over, or whose lease has lapsed for a moment, is still named as one.
const RETRY_PAUSE: Duration = Duration::from_millis(25);

impl ClusterState {
    /// Whether [`Self::at_leader`] would try this core first.
    pub fn routes_here(&self) -> bool {
        self.consensus.memberships().borrow().leader == Some(self.consensus.id())
            && !self.is_cut_off()
    }

    /// Gives up on an attempt once no majority can be reached. `writes` is whether it may have effects.
    pub async fn unless_cut_off<T>(
        &self,
        writes: bool,
        attempt: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let mut is_cut_off = self.is_cut_off.subscribe();
        tokio::select! {
            biased;
            outcome = attempt => outcome,
            _ = is_cut_off.wait_for(|it| *it) => Err(unanswered(writes, NO_MAJORITY)),
        }
    }

    /// Has `here` answer if this core leads, and otherwise the core that does.
    pub fn at_leader<F: Future<Output = Result<Reply>>>(
        &self,
        request: Request,
        cx: RequestContext,
        here: impl Fn(Request, RequestContext) -> F,
    ) -> impl Future<Output = Result<Reply>> {
        self.at_leader_after(None, request, cx, here)
    }

    /// As [`Self::at_leader`]. If the request has `failed_here`, that counts as its first attempt.
    pub async fn at_leader_after<F: Future<Output = Result<Reply>>>(
        &self,
        mut failed_here: Option<Error>,
        request: Request,
        mut cx: RequestContext,
        here: impl Fn(Request, RequestContext) -> F,
    ) -> Result<Reply> {
        let (mut memberships, mut in_doubt) = (self.consensus.memberships(), None);
        let (own, writes) = (self.consensus.id(), request.writes());
        loop {
            let (leader, outcome) = if let Some(error) = failed_here.take() {
                (Some(own), Err(error))
            } else if self.is_cut_off() {
                return Err(in_doubt.unwrap_or(Error::unavailable(NO_MAJORITY)));
            } else {
                let leader = memberships.borrow_and_update().leader;
                let deposed =
                    async { memberships.wait_for(|now| now.leader != leader).await.is_ok() };
                let attempt = async {
                    match leader {
                        None => Err(not_leading()),
                        Some(id) if id == own => here(request.clone(), cx.clone()).await,
                        Some(id) => tokio::select! {
                            reply = self.forward_to(id, request.clone(), &cx) => reply,
                            true = deposed => Err(unanswered(writes, "the leader has changed")),
                        },
                    }
                };
                (leader, self.unless_cut_off(writes, attempt).await)
            };
            let error = match outcome {
                Err(error) if error.is_transient() => error,
                settled => return settled.map_err(|error| error.after(in_doubt)),
            };
            let is_unknown = error.kind() == ErrorKind::OutcomeUnknown;
            let has_moved = |now: &Membership| now.leader != leader;
            let pause = cx.deadline.min(Instant::now() + RETRY_PAUSE);
            let is_worth_repeating = (!is_unknown || request.rules().retry != Retry::Never)
                && (timeout_at(pause, memberships.wait_for(has_moved)).await.is_ok()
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

    /// The leader's newest position. Fails as history lost if `within` is not in its history.
    pub async fn head(&self, within: Option<Position>, deadline: Instant) -> Result<Position> {
        let here = |_, _| self.confirmed_head(within, deadline).map_ok(Reply::Position);
        let caller = Caller { member: self.group.member().clone(), chain: Vec::new() };
        let cx =
            RequestContext { caller, context: Context::default(), deadline, lane: Lane::Light };
        match Box::pin(self.at_leader(Request::Head { within }, cx, here)).await? {
            Reply::Position(head) => Ok(head),
            other => Err(other.unexpected()),
        }
    }

    /// Waits until this core's view holds all that is committed now.
    pub async fn sync(&self, deadline: Instant) -> Result<Position> {
        let head = self.head(None, deadline).await?;
        self.group
            .reaches(head, deadline)
            .await
            .then_some(head)
            .ok_or_else(|| Error::unavailable("this core did not catch up in time"))
    }

    /// The newest position, if this core leads.
    pub async fn confirmed_head(
        &self,
        within: Option<Position>,
        deadline: Instant,
    ) -> Result<Position> {
        let confirmed = timeout_at(deadline, self.consensus.confirm_leader()).await;
        confirmed.map_err(|_| {
            Error::unavailable("no majority confirmed this core as leader in time")
        })??;
        let view = self.group.view();
        match within.filter(|position| !view.replica.has_reached(*position)) {
            None => Ok(view.position()),
            Some(position) => Err(Error::history_lost(format!(
                "position {position} is not in the core's history: the core was restored from an older copy, \
                 or the position is another cluster's"
            ))),
        }
    }

    /// For after a catch-up, since the request was authorised on an older view.
    pub fn check_grant_is_current(&self, cx: &RequestContext) -> Result<()> {
        if cx.caller.current_member(self.group.member(), self.group.view().catalog())?
            != cx.caller.member
        {
            return Err(Error::unavailable("the caller's grant has just changed; try again"));
        }
        Ok(())
    }

    async fn forward_to(
        &self,
        leader: NodeId,
        request: Request,
        cx: &RequestContext,
    ) -> Result<Reply> {
        let own_removal = ClusterChange::Remove { core: self.group.member().name.clone() };
        let removes_this_core =
            matches!(&request, Request::ChangeCluster(it) if *it == own_removal);
        match self.clients_for(leader)?.requests.request(request, cx.onward(), cx.time_left()).await
        {
            // Removing this core closes the connection, so the reply may never arrive.
            Err(error) if error == core_removed_error() && removes_this_core => Ok(Reply::Done),
            // This core was removed. The caller was not, and should try another core.
            Err(error) if error == core_removed_error() && cx.caller.member.role != Role::Core => {
                Err(Error::unavailable(error.message()))
            }
            reply => reply,
        }
    }

    /// The connections to the leader, if that is another core.
    pub fn leader_clients(&self) -> Result<PeerClients> {
        let leader = self.consensus.memberships().borrow().leader;
        self.clients_for(leader.filter(|id| *id != self.consensus.id()).ok_or_else(not_leading)?)
    }

    fn clients_for(&self, id: NodeId) -> Result<PeerClients> {
        let memberships = self.consensus.memberships();
        let membership = memberships.borrow();
        let info = membership.nodes.get(&id).ok_or_else(not_leading)?;
        Ok(self.peers.clients(id, &info.address))
    }
}

pub(super) const NO_MAJORITY: &str = "this core cannot reach a majority of the voters";

fn unanswered(writes: bool, why: &str) -> Error {
    match writes {
        true => Error::outcome_unknown(format!("{why}; the write may have taken effect")),
        false => Error::unavailable(why),
    }
}
