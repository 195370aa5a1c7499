//! What the core has heard from each member, and the removal of ephemeral ones that have gone.
//!
//! None of it is worth a commit, so it starts empty, and a new leader gives every member a new lease.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use foreshore_model::catalog::Member;
use foreshore_model::{MemberStatus, Priority, Report, Result, Timestamp};
use foreshore_serve::{Lane, Node};
use foreshore_state::{Catalog, Entry};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::node::{CoreNode, OWN_PATIENCE};
use crate::sequencer::SYSTEM;

const TICK: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Sightings(Mutex<HashMap<String, Sighting>>);

#[derive(Default)]
struct Sighting {
    time: Option<Timestamp>,
    /// Counted in ticks, so that neither a frozen core nor a jump of its clock ages anyone.
    away: Duration,
    report: Option<(Timestamp, Report)>,
    /// When it was last connected to this very core.
    visited: Option<Instant>,
}

impl Sightings {
    fn note(&self, members: impl IntoIterator<Item = String>, time: Timestamp) {
        self.mark(members, time, Some(Instant::now()));
    }

    pub fn note_elsewhere(&self, members: Vec<String>, time: Timestamp) {
        self.mark(members, time, None);
    }

    fn mark(
        &self,
        members: impl IntoIterator<Item = String>,
        time: Timestamp,
        visited: Option<Instant>,
    ) {
        let mut sightings = self.0.lock();
        for member in members {
            let sighting = sightings.entry(member).or_default();
            (sighting.time, sighting.away) = (Some(time), Duration::ZERO);
            sighting.visited = visited.or(sighting.visited);
        }
    }

    /// Those that the leader must not let lapse, since they have been here lately.
    pub fn ephemeral_visitors(&self, catalog: &Catalog) -> Vec<String> {
        let is_visitor = |(name, sighting): &(&String, &Sighting)| {
            sighting.visited.is_some_and(|at| at.elapsed() < 3 * TICK)
                && catalog.members.get(*name).is_some_and(|member| member.is_ephemeral())
        };
        self.0.lock().iter().filter(is_visitor).map(|(name, _)| name.clone()).collect()
    }

    fn forget_all_but(&self, catalog: &Catalog) {
        self.0.lock().retain(|name, _| catalog.members.contains_key(name));
    }

    /// Ages the ephemeral members by a tick, and returns those whose time is up.
    fn age(&self, catalog: &Catalog) -> Vec<Arc<Member>> {
        let mut sightings = self.0.lock();
        let has_lapsed = |member: &&Arc<Member>| {
            member.lapses_after.is_some_and(|limit| {
                let sighting = sightings.entry(member.name.clone()).or_default();
                sighting.away += TICK;
                sighting.away > limit
            })
        };
        catalog.members.values().filter(has_lapsed).cloned().collect()
    }
}

impl CoreNode {
    pub fn take_report(&self, edge: &str, mut report: Report) {
        let (view, now) = (self.view(), self.now());
        let served = std::mem::take(&mut report.serving).into_iter();
        let served = served.filter(|name| view.catalog().members.contains_key(name));
        self.sightings.note(served.chain([edge.to_owned()]), now);
        self.sightings.0.lock().entry(edge.into()).or_default().report = Some((now, report));
    }

    pub fn member_statuses(&self) -> Vec<MemberStatus> {
        let now = self.now();
        self.sightings.note(self.presence().take(), now);
        // An edge that has fallen silent has been falling behind since.
        let aged = |(time, report): &(Timestamp, Report)| {
            let silence = Some(now.since(*time)).filter(|silence| *silence > 2 * Report::INTERVAL);
            let lag = report.lag.map(|lag| lag.saturating_add(silence.unwrap_or_default()));
            Report { lag, ..report.clone() }
        };
        let sightings = self.sightings.0.lock();
        let status = |member: &Arc<Member>| {
            let sighting = sightings.get(&member.name);
            MemberStatus {
                name: member.name.clone(),
                role: member.role,
                grant: member.grant.clone(),
                lapses_after: member.lapses_after,
                last_seen: sighting.and_then(|sighting| sighting.time),
                report: sighting.and_then(|sighting| sighting.report.as_ref()).map(aged),
            }
        };
        self.view().catalog().members.values().map(status).collect()
    }

    async fn remove_lapsed(&self, lapsed: Vec<Arc<Member>>) -> Result<()> {
        let removal = self.inbox.run(Lane::Heavy, Instant::now() + OWN_PATIENCE, |sequencer| {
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
}

pub(crate) async fn keep_watch(node: Arc<CoreNode>) {
    loop {
        sleep(TICK).await;
        node.sightings.note(node.presence().take(), node.now());
        node.sightings.forget_all_but(node.view().catalog());
        if !node.leads() || node.fellowship.is_cut_off() {
            node.sightings.0.lock().values_mut().for_each(|it| it.away = Duration::ZERO);
            continue;
        }
        let lapsed = node.sightings.age(node.view().catalog());
        if !lapsed.is_empty()
            && let Err(error) = node.remove_lapsed(lapsed).await
        {
            tracing::warn!("lapsed members stay for now: {error}");
        }
    }
}
