//! What the core has heard from each member, and the removal of ephemeral ones that have gone.
//!
//! None of it is worth a commit. Each core keeps it in a file, and a follower copies it from the
//! leader, so that an edge that is down still shows after a restart or a failover. A new leader gives
//! every ephemeral member a new lease.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use foreshore_model::catalog::Member;
use foreshore_model::{MemberStatus, Priority, Report, Result, Timestamp};
use foreshore_protocol::{Context, Reply, Request};
use foreshore_server::{Lane, Node, blocking};
use foreshore_state::{Catalog, Entry};
use foreshore_storage::{read_if_there, write_atomically};
use futures::future::join3;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use crate::node::{CoreNode, OWN_PATIENCE};
use crate::sequencer::SYSTEM;

const TICK: Duration = Duration::from_secs(1);

const FILE: &str = "last-seen.json";
/// How old the times in the file may be. A new member or a new rejection is saved at once.
const SAVE_INTERVAL: Duration = Duration::from_secs(5);
/// Keeps a whole fleet's news from rewriting the file without a break.
const SAVE_PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct Sightings {
    members: Mutex<HashMap<String, Sighting>>,
    path: PathBuf,
    news: Notify,
}

#[derive(Default, Serialize, Deserialize)]
struct Sighting {
    time: Option<Timestamp>,
    /// Counted in ticks, so that neither a frozen core nor a jump of its clock ages anyone.
    #[serde(skip)]
    away: Duration,
    report: Option<(Timestamp, Report)>,
    /// When it was last connected to this very core.
    #[serde(skip)]
    visited: Option<Instant>,
}

impl Sightings {
    /// A file that cannot be read is no reason not to start: edges report again, and until then
    /// they show as never seen.
    pub fn open(dir: &Path) -> Self {
        let path = dir.join(FILE);
        let saved = read_if_there(&path).map_err(|error| error.to_string()).and_then(|json| {
            let decoded = json.map(|json| serde_json::from_slice(&json)).transpose();
            decoded.map_err(|cause| format!("{} is damaged: {cause}", path.display()))
        });
        let saved = saved.inspect_err(|cause| tracing::warn!("{cause}")).ok().flatten();
        Self { members: Mutex::new(saved.unwrap_or_default()), path, news: Notify::new() }
    }

    async fn keep_saved(&self) {
        let mut saved = Vec::new();
        loop {
            timeout(SAVE_INTERVAL, self.news.notified()).await.ok();
            let json = Entry::encode(&*self.members.lock());
            if json != saved {
                let (path, bytes) = (self.path.clone(), json.clone());
                match blocking(move || write_atomically(path, bytes)).await {
                    Ok(()) => saved = json.into(),
                    Err(error) => tracing::warn!("{error}"),
                }
            }
            sleep(SAVE_PAUSE).await;
        }
    }

    fn set_report(&self, edge: &str, time: Timestamp, report: Report) {
        let mut members = self.members.lock();
        let (rejected, known) = (report.rejected, members.entry(edge.into()).or_default());
        if known.report.replace((time, report)).is_none_or(|(_, last)| last.rejected != rejected) {
            self.news.notify_one();
        }
    }

    /// Takes on what the leader has heard. It has brought each report's lag up to `now`.
    fn copy(&self, statuses: Vec<MemberStatus>, now: Timestamp) {
        for MemberStatus { name, last_seen, report, .. } in statuses {
            report.into_iter().for_each(|report| self.set_report(&name, now, report));
            let mut members = self.members.lock();
            let known = members.entry(name).or_default();
            known.time = known.time.max(last_seen);
        }
    }

    /// For the core's status, if any edge has reported such writes.
    pub fn rejected_writes(&self) -> Option<String> {
        let members = self.members.lock();
        let reports = members.values().filter_map(|it| it.report.as_ref());
        let count = reports.fold(0u64, |sum, (_, report)| sum.saturating_add(report.rejected));
        (count > 0).then(|| format!("edges hold rejected writes ({count}); see `member list`"))
    }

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
        let mut sightings = self.members.lock();
        for member in members {
            let sighting = sightings.entry(member).or_default();
            if sighting.time.replace(time).is_none() {
                self.news.notify_one();
            }
            sighting.away = Duration::ZERO;
            sighting.visited = visited.or(sighting.visited);
        }
    }

    /// Those that the leader must not let lapse, since they have been here lately.
    pub fn ephemeral_visitors(&self, catalog: &Catalog) -> Vec<String> {
        let is_visitor = |(name, sighting): &(&String, &Sighting)| {
            sighting.visited.is_some_and(|at| at.elapsed() < 3 * TICK)
                && catalog.members.get(*name).is_some_and(|member| member.is_ephemeral())
        };
        self.members.lock().iter().filter(is_visitor).map(|(name, _)| name.clone()).collect()
    }

    fn forget_all_but(&self, catalog: &Catalog) {
        self.members.lock().retain(|name, _| catalog.members.contains_key(name));
    }

    /// Ages the ephemeral members by a tick, and returns those whose time is up.
    fn age(&self, catalog: &Catalog) -> Vec<Arc<Member>> {
        let mut sightings = self.members.lock();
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
        self.sightings.set_report(edge, now, report);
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
        let sightings = self.sightings.members.lock();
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
    join3(remove_lapsed_members(&node), copy_from_leader(&node), node.sightings.keep_saved()).await;
}

async fn copy_from_leader(node: &CoreNode) {
    loop {
        sleep(Report::INTERVAL).await;
        let Some(leader) = node.line_to_leader().ok().filter(|_| !node.leads()) else { continue };
        let asked = leader.requests.request(Request::Members, Context::default(), SAVE_INTERVAL);
        // Once this core leads, its own reports are the newer.
        if let Ok(Reply::Members(statuses)) = asked.await
            && !node.leads()
        {
            node.sightings.copy(statuses, node.now());
        }
    }
}

async fn remove_lapsed_members(node: &CoreNode) {
    loop {
        sleep(TICK).await;
        node.sightings.note(node.presence().take(), node.now());
        node.sightings.forget_all_but(node.view().catalog());
        if !node.leads() || node.fellowship.is_cut_off() {
            node.sightings.members.lock().values_mut().for_each(|it| it.away = Duration::ZERO);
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
