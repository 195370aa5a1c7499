//! Keeping [`LastSeen`](super::last_seen::LastSeen) up to date, and removing the ephemeral
//! members that have gone. A new leader gives each of those a full lease again.

use std::sync::Arc;

use foreshore_model::catalog::Member;
use foreshore_model::{MemberStatus, Priority, Report, Result};
use foreshore_protocol::{Context, Reply, Request};
use foreshore_server::Lane;
use foreshore_state::Entry;
use futures::future::join3;
use tokio::time::{Instant, sleep};

use super::last_seen::{SAVE_INTERVAL, TICK};
use super::state::ClusterState;
use crate::group::INTERNAL_TIMEOUT;
use crate::group::sequencer::SYSTEM;

impl ClusterState {
    pub fn take_report(&self, edge: &str, mut report: Report) {
        let (view, now) = (self.group.view(), self.group.now());
        let served = std::mem::take(&mut report.serving).into_iter();
        let served = served.filter(|name| view.catalog().members.contains_key(name));
        self.last_seen.note(served.chain([edge.to_owned()]), now);
        self.last_seen.set_report(edge, now, report);
    }

    pub fn member_statuses(&self) -> Vec<MemberStatus> {
        let now = self.group.now();
        self.last_seen.note(self.presence.take(), now);
        self.last_seen.statuses(self.group.view().catalog(), now)
    }

    async fn remove_lapsed(&self, lapsed: Vec<Arc<Member>>) -> Result<()> {
        let removal =
            self.group.submit(Lane::Heavy, Instant::now() + INTERNAL_TIMEOUT, |sequencer| {
                sequencer.transact(SYSTEM, Priority::Background, |txn| {
                    for member in lapsed {
                        // The name may have been given to another since.
                        if txn.catalog().members.get(&member.name) == Some(&member) {
                            txn.set_row(Entry::Member(&member.name).key(), None)?;
                        }
                    }
                    Ok(())
                })
            });
        removal.await
    }

    pub(crate) async fn track_members(&self) {
        join3(self.remove_lapsed_members(), self.copy_from_leader(), self.last_seen.run_saver())
            .await;
    }

    async fn copy_from_leader(&self) {
        loop {
            sleep(Report::INTERVAL).await;
            let Some(leader) = self.leader_clients().ok().filter(|_| !self.leads()) else {
                continue;
            };
            let asked =
                leader.requests.request(Request::Members, Context::default(), SAVE_INTERVAL);
            // Once this core leads, its own reports are the newer.
            if let Ok(Reply::Members(statuses)) = asked.await
                && !self.leads()
            {
                self.last_seen.copy(statuses, self.group.now());
            }
        }
    }

    async fn remove_lapsed_members(&self) {
        loop {
            sleep(TICK).await;
            self.last_seen.note(self.presence.take(), self.group.now());
            self.last_seen.forget_all_but(self.group.view().catalog());
            if !self.leads() || self.is_cut_off() {
                self.last_seen.renew_leases();
                continue;
            }
            let lapsed = self.last_seen.age(self.group.view().catalog());
            if !lapsed.is_empty()
                && let Err(error) = self.remove_lapsed(lapsed).await
            {
                tracing::warn!("lapsed members stay for now: {error}");
            }
        }
    }
}
