//! When each member was last connected, and each edge's last report.
//!
//! This changes too often to be committed. Each core keeps it in a file, and followers copy it from the
//! leader, so that an edge that is down still shows after a restart or a failover.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use foreshore_model::catalog::Member;
use foreshore_model::{MemberStatus, Report, Timestamp};
use foreshore_server::blocking;
use foreshore_state::{Catalog, Entry};
use foreshore_storage::{read_if_there, write_atomically};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

pub(super) const TICK: Duration = Duration::from_secs(1);

const FILE: &str = "last-seen.json";
/// How old the times in the file may be. A new member or a new rejection is saved at once.
pub(super) const SAVE_INTERVAL: Duration = Duration::from_secs(5);
/// The least time between saves, for when many edges report at once.
const SAVE_PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct LastSeen {
    members: Mutex<HashMap<String, MemberRecord>>,
    path: PathBuf,
    changed: Notify,
}

#[derive(Default, Serialize, Deserialize)]
struct MemberRecord {
    time: Option<Timestamp>,
    /// Counted in ticks, so that neither a frozen core nor a jump of its clock ages anyone.
    #[serde(skip)]
    away: Duration,
    report: Option<(Timestamp, Report)>,
    /// When it was last connected to this very core.
    #[serde(skip)]
    connected_here: Option<Instant>,
}

impl LastSeen {
    /// A file that cannot be read is no reason not to start: edges report again, and until then
    /// they show as never seen.
    pub fn open(dir: &Path) -> Self {
        let path = dir.join(FILE);
        let saved = read_if_there(&path).map_err(|error| error.to_string()).and_then(|json| {
            let decoded = json.map(|json| serde_json::from_slice(&json)).transpose();
            decoded.map_err(|cause| format!("{} is damaged: {cause}", path.display()))
        });
        let saved = saved.inspect_err(|cause| tracing::warn!("{cause}")).ok().flatten();
        Self { members: Mutex::new(saved.unwrap_or_default()), path, changed: Notify::new() }
    }

    pub async fn run_saver(&self) {
        let mut saved = Vec::new();
        loop {
            timeout(SAVE_INTERVAL, self.changed.notified()).await.ok();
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

    pub fn set_report(&self, edge: &str, time: Timestamp, report: Report) {
        let mut members = self.members.lock();
        let (rejected, known) = (report.rejected, members.entry(edge.into()).or_default());
        if known.report.replace((time, report)).is_none_or(|(_, last)| last.rejected != rejected) {
            self.changed.notify_one();
        }
    }

    /// Takes on what the leader has heard. It has brought each report's lag up to `now`.
    pub fn copy(&self, statuses: Vec<MemberStatus>, now: Timestamp) {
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

    pub fn note(&self, members: impl IntoIterator<Item = String>, time: Timestamp) {
        self.mark(members, time, Some(Instant::now()));
    }

    pub fn note_elsewhere(&self, members: Vec<String>, time: Timestamp) {
        self.mark(members, time, None);
    }

    fn mark(
        &self,
        members: impl IntoIterator<Item = String>,
        time: Timestamp,
        connected_here: Option<Instant>,
    ) {
        let mut records = self.members.lock();
        for member in members {
            let record = records.entry(member).or_default();
            if record.time.replace(time).is_none() {
                self.changed.notify_one();
            }
            record.away = Duration::ZERO;
            record.connected_here = connected_here.or(record.connected_here);
        }
    }

    /// Those that the leader must not let lapse, since they have been here lately.
    pub fn ephemeral_connected(&self, catalog: &Catalog) -> Vec<String> {
        let is_connected = |(name, record): &(&String, &MemberRecord)| {
            record.connected_here.is_some_and(|at| at.elapsed() < 3 * TICK)
                && catalog.members.get(*name).is_some_and(|member| member.is_ephemeral())
        };
        self.members.lock().iter().filter(is_connected).map(|(name, _)| name.clone()).collect()
    }

    pub fn statuses(&self, catalog: &Catalog, now: Timestamp) -> Vec<MemberStatus> {
        // An edge that has fallen silent has been falling behind since.
        let aged = |(time, report): &(Timestamp, Report)| {
            let silence = Some(now.since(*time)).filter(|silence| *silence > 2 * Report::INTERVAL);
            let lag = report.lag.map(|lag| lag.saturating_add(silence.unwrap_or_default()));
            Report { lag, ..report.clone() }
        };
        let records = self.members.lock();
        let status = |member: &Arc<Member>| {
            let record = records.get(&member.name);
            MemberStatus {
                name: member.name.clone(),
                role: member.role,
                grant: member.grant.clone(),
                lapses_after: member.lapses_after,
                last_seen: record.and_then(|record| record.time),
                report: record.and_then(|record| record.report.as_ref()).map(aged),
            }
        };
        catalog.members.values().map(status).collect()
    }

    pub fn renew_leases(&self) {
        self.members.lock().values_mut().for_each(|it| it.away = Duration::ZERO);
    }

    pub fn forget_all_but(&self, catalog: &Catalog) {
        self.members.lock().retain(|name, _| catalog.members.contains_key(name));
    }

    /// Ages the ephemeral members by a tick, and returns those whose time is up.
    pub fn age(&self, catalog: &Catalog) -> Vec<Arc<Member>> {
        let mut records = self.members.lock();
        let has_lapsed = |member: &&Arc<Member>| {
            member.lapses_after.is_some_and(|limit| {
                let record = records.entry(member.name.clone()).or_default();
                record.away += TICK;
                record.away > limit
            })
        };
        catalog.members.values().filter(has_lapsed).cloned().collect()
    }
}
