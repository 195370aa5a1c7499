//! Deciding when an edge moves back to an upstream that it prefers to its present one.
//!
//! The edge goes on following, and now and then opens a spare connection to each upstream that comes
//! earlier in its list. One qualifies if it stays healthy for a trial period, holds all the edge's
//! scopes, and reaches a core that has the edge's position. Each time that a move fails or does not
//! last, the period doubles, so an upstream that comes and goes is soon left alone.
//!
//! An edge that has fallen back to a WebSocket also prefers the same upstream over UDP.

use std::future::pending;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use foreshore_model::feed::{CopyPlan, Follow};
use foreshore_model::{Error, Result, Rows, Scopes, Status};
use foreshore_net::Session;
use foreshore_protocol::{Request, TypedRequest, requests};
use foreshore_runtime::time::{Instant, sleep};
use foreshore_server::Node;

use crate::node::EdgeNode;

/// The edge leaves a relay that has not heard from the core for this long, if it has another
/// upstream. It does not move back to such a one.
pub(crate) const STALE_AFTER: Duration = Duration::from_secs(5);
/// For connecting to a preferred upstream, and for each of its answers.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(4);
/// Jitter makes each pause up to twice as long as this says.
const PAUSES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_secs(1))
    .with_max_delay(Duration::from_secs(15))
    .with_jitter()
    .without_max_times();
const SHORTEST_TRIAL: Duration = Duration::from_secs(3);
const LONGEST_TRIAL: Duration = Duration::from_mins(5);
/// An attempt to move that is this old no longer counts against the next.
const FORGET_AFTER: Duration = Duration::from_mins(30);

/// Remembers the edge's attempts to move, across its connections.
#[derive(Default)]
pub(crate) struct Failback {
    /// When the last one was, and the trial period that led to it.
    last_attempt: Option<(Instant, Duration)>,
}

impl Failback {
    /// A spare session with an upstream that is better than `current`, once there is one.
    pub async fn find_better(&mut self, node: &EdgeNode, current: &Session) -> Session {
        tokio::select! {
            spare = self.find_preferred(node, current) => spare,
            spare = find_udp(node, current) => spare,
        }
    }

    async fn find_preferred(&mut self, node: &EdgeNode, current: &Session) -> Session {
        let rank = node.upstreams.iter().position(|it| it == current.dialled());
        let preferred = &node.upstreams[..rank.unwrap_or(0)];
        if preferred.is_empty() {
            return pending().await;
        }
        let (mut pauses, mut stay_away) = (PAUSES.build(), Duration::ZERO);
        loop {
            // A fleet's edges have different turns, and so move one after another.
            let pause = pauses.next().expect("the pauses have no end") + current.turn();
            sleep(pause.max(std::mem::take(&mut stay_away))).await;
            for address in preferred {
                let period = self.trial_period(Instant::now());
                match run_trial(node, address, period).await {
                    Ok(spare) => {
                        self.last_attempt = Some((Instant::now(), period));
                        return spare;
                    }
                    Err(cause) => {
                        tracing::debug!("not moving back to {address}: {cause}");
                        stay_away = stay_away.max(cause.retry_after().unwrap_or_default());
                    }
                }
            }
        }
    }

    fn trial_period(&self, now: Instant) -> Duration {
        match self.last_attempt {
            Some((at, period)) if now < at + FORGET_AFTER => LONGEST_TRIAL.min(2 * period),
            _ => SHORTEST_TRIAL,
        }
    }
}

/// A spare session over UDP, if `current` has fallen back to a WebSocket. A copy is left to finish first.
async fn find_udp(node: &EdgeNode, current: &Session) -> Session {
    loop {
        let spare = node.client.find_udp(current).await;
        if node.writer.status.borrow().is_live {
            return spare;
        }
        drop(spare);
        node.writer.status.clone().wait_for(|status| status.is_live).await.ok();
    }
}

/// Connects to `address`, and gives the session if that node is fit to follow throughout `period`.
async fn run_trial(node: &EdgeNode, address: &str, period: Duration) -> Result<Session> {
    let spare = node.client.open_spare(address, TIMEOUT).await?;
    let end = Instant::now() + period;
    loop {
        let theirs = requests::Status::output(spare.request(Request::Status, TIMEOUT).await?)?;
        check_status(&theirs, &node.status())?;
        if Instant::now() >= end {
            break;
        }
        sleep(SHORTEST_TRIAL / 2).await;
    }
    // Only a core can answer this. If the way there leads through this edge, it is refused here.
    let within = Some(node.view().position());
    *node.probe.lock() = within;
    let _probing = Probing(node);
    spare.request(Request::Head { within }, TIMEOUT).await?;
    Ok(spare)
}

/// Ends a probe when dropped, which a lost upstream can bring about at any moment.
struct Probing<'a>(&'a EdgeNode);

impl Drop for Probing<'_> {
    fn drop(&mut self) {
        *self.0.probe.lock() = None;
    }
}

fn check_status(theirs: &Status, own: &Status) -> Result<()> {
    if own.position.is_none() || own.copy.is_some() {
        return Err(Error::unavailable("this edge is making a copy"));
    }
    if !theirs.connected || theirs.lag.is_none_or(|lag| lag >= STALE_AFTER) {
        return Err(Error::unavailable("it is not up to date with the core"));
    }
    match own.scopes.iter().find(|scope| !theirs.scopes.contains(scope)) {
        Some(lacking) => Err(Error::unavailable(format!("it does not follow {lacking}"))),
        None => Ok(()),
    }
}

/// Refuses a copy that would take away any of what the edge holds, even for a moment.
pub(crate) fn check_plan(plan: &CopyPlan, follow: &Follow) -> Result<()> {
    let held = follow.held.as_ref().map(|(_, held)| held);
    let continued = held.zip(plan.kept.as_ref());
    let Some((held, _)) = continued.filter(|(held, kept)| {
        Rows { whole: Scopes::clone(kept), filtered: plan.kept_where.clone() }
            .contains(&held.rows())
    }) else {
        return Err(Error::unavailable("it cannot carry on from all that this edge holds"));
    };
    // The edge would close the connections of the others. A relay has taken them on by being asked,
    // so it can keep them all at the next attempt.
    if !plan.kept_members.contains_all(&held.members.intersection(&follow.members)) {
        return Err(Error::unavailable("it has only just learned of this edge's own clients"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use foreshore_model::feed::{MemberClass, Members, ReplicationFilter};
    use foreshore_model::{Grant, Position};

    use super::*;

    #[test]
    fn a_move_must_keep_every_scope_and_every_member_that_is_still_served() {
        let named = |names: &[&str]| Members::new(MemberClass::Nobody, names.iter().copied());
        let members = named(&["edge", "till", "gone"]);
        let held = ReplicationFilter {
            scopes: Scopes::all(),
            grant: Grant::default(),
            members,
            ..ReplicationFilter::default()
        };
        let follow = Follow {
            wanted: Scopes::all(),
            held: Some((Position::ORIGIN, held.clone())),
            has_alternatives: true,
            members: named(&["till", "new"]),
            ..Follow::default()
        };
        let is_accepted = |kept: Option<Scopes>, kept_members: Members| {
            let plan = CopyPlan {
                target: held.clone(),
                kept,
                kept_members,
                cursor: "".into(),
                ..CopyPlan::default()
            };
            check_plan(&plan, &follow).is_ok()
        };
        assert!(is_accepted(Some(Scopes::all()), named(&["edge", "till"])));
        assert!(is_accepted(Some(Scopes::all()), Members::everyone()));
        assert!(!is_accepted(Some(Scopes::all()), named(&["edge"])));
        assert!(!is_accepted(Some(Scopes::default()), Members::everyone()));
        assert!(!is_accepted(None, Members::everyone()));
    }

    #[test]
    fn the_trial_grows_while_moves_do_not_last() {
        let (now, mut failback) = (Instant::now(), Failback::default());
        let periods = [(); 9].map(|()| {
            let period = failback.trial_period(now);
            failback.last_attempt = Some((now, period));
            period.as_secs()
        });
        assert_eq!(periods, [3, 6, 12, 24, 48, 96, 192, 300, 300]);
        assert_eq!(failback.trial_period(now + FORGET_AFTER), SHORTEST_TRIAL);
    }
}
