//! Keeping the issuers' keys in the catalog up to date.
//!
//! Only the leader talks to a provider. It fetches each issuer's keys on a schedule, and also when a
//! node has met a key that it does not know, as far as a small allowance goes. It commits only if the
//! keys have changed. A fetch that fails leaves the catalog as it is, so a provider that is down stops
//! nobody whose key is known.

mod jwks;
mod provider;
mod reports;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use foreshore_model::user::{Issuer, IssuerStatus, KeySource, NewIssuer, PublicKey};
use foreshore_model::{Position, Priority, Report, Result};
use foreshore_server::{KeyRefreshes, Lane};
use foreshore_state::Entry;
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use self::reports::UserReports;
use super::leader::{Leader, OnDrop};
use crate::group::Group;
use crate::group::sequencer::SYSTEM;

/// How long a key that the provider has withdrawn may still be accepted.
const REFRESH_INTERVAL: Duration = Duration::from_mins(5);
/// How soon a fetch that failed, or was given up, is made again.
const RETRY_INTERVAL: Duration = Duration::from_secs(30);
/// Unknown keys can cause this many fetches at once, and then one in each interval.
const ON_DEMAND_BURST: u32 = 3;
const ON_DEMAND_INTERVAL: Duration = Duration::from_secs(10);

pub(crate) struct Issuers {
    group: Arc<Group>,
    refreshes: KeyRefreshes,
    fetches: Mutex<HashMap<String, LastFetch>>,
    reports: Mutex<UserReports>,
}

#[derive(Default)]
struct LastFetch {
    /// None unless it has succeeded.
    at: Option<Instant>,
    problem: Option<String>,
}

impl Issuers {
    pub fn new(group: Arc<Group>) -> Self {
        let refreshes = KeyRefreshes::new(ON_DEMAND_INTERVAL, ON_DEMAND_BURST);
        Self { group, refreshes, fetches: Mutex::default(), reports: Mutex::default() }
    }

    /// Refreshes keys as they fall due, until it is dropped.
    pub async fn run(&self) {
        let _reset = OnDrop(|| {
            self.fetches.lock().clear();
            *self.reports.lock() = UserReports::default();
        });
        loop {
            let catalog = self.group.view().replica.catalog.clone();
            self.fetches.lock().retain(|name, _| catalog.issuers.contains_key(name));
            self.reports.lock().drop_old(self.group.now());
            let mut refreshing = Vec::new();
            for name in catalog.issuers.keys().filter(|name| self.is_due(name)) {
                refreshing.push(self.refreshes.run(&catalog, name, self.refresh(name)));
            }
            join_all(refreshing).await;
            drop(catalog);
            sleep(RETRY_INTERVAL).await;
        }
    }

    fn is_due(&self, name: &str) -> bool {
        let at = self.fetches.lock().get(name).and_then(|last| last.at);
        at.is_none_or(|at| at.elapsed() + RETRY_INTERVAL >= REFRESH_INTERVAL)
    }

    /// The keys of an issuer that is about to be added. So a mistaken address shows at once.
    pub async fn first_keys(&self, new: &NewIssuer) -> Result<Vec<PublicKey>> {
        let source = new.validate()?;
        let keys = match &new.jwks {
            Some(json) => jwks::parse(json.as_bytes())?,
            None => provider::fetch(&new.issuer, &source).await?,
        };
        let last = LastFetch { at: Some(Instant::now()), problem: None };
        self.fetches.lock().insert(new.name.clone(), last);
        Ok(keys)
    }

    /// For a node that has met an unknown key.
    pub async fn refresh_on_demand(&self, name: &str) -> Result<Position> {
        let catalog = self.group.view().replica.catalog.clone();
        self.refreshes.run_limited(&catalog, name, self.refresh(name)).await?;
        // The asker may lack keys that came by another way than the last fetch.
        Ok(self.group.view().position())
    }

    async fn refresh(&self, name: &str) -> Result<Position> {
        let issuer = self.group.view().catalog().issuer(name)?.clone();
        if issuer.source != KeySource::Fixed {
            // Left due, in case the caller gives up.
            self.fetches.lock().entry(name.into()).or_default().at = None;
            let fetched = provider::fetch(&issuer.issuer, &issuer.source).await;
            let problem = fetched.as_ref().err().map(ToString::to_string);
            let before = self.fetches.lock().insert(name.into(), LastFetch { at: None, problem });
            let keys = fetched.inspect_err(|cause| {
                if before.is_none_or(|before| before.problem.is_none()) {
                    tracing::warn!("issuer {name:?} keeps the keys that it has: {cause}");
                }
            })?;
            if keys != issuer.keys {
                self.store(issuer, keys).await?;
            }
            self.fetches.lock().entry(name.into()).or_default().at = Some(Instant::now());
        }
        Ok(self.group.view().position())
    }

    async fn store(&self, fetched_for: Arc<Issuer>, keys: Vec<PublicKey>) -> Result<()> {
        let stored = self.group.commit(Lane::Light, move |sequencer| {
            sequencer.transact(SYSTEM, Priority::Foreground, |txn| {
                let Issuer { name, issuer, source, .. } = &*fetched_for;
                // An administrator may have changed it meanwhile.
                match txn.catalog().issuers.get(name).cloned() {
                    Some(now) if now.issuer == *issuer && now.source == *source => {
                        txn.set_entry(Entry::Issuer(name), &Issuer { keys, ..Issuer::clone(&now) })
                    }
                    _ => Ok(()),
                }
            })
        });
        stored.await
    }

    /// `issuer` and `user` name whose edge has sent it.
    pub fn take_report(&self, issuer: &str, user: &str, report: &Report) {
        self.reports.lock().take(issuer, user, report, self.group.now());
    }

    pub fn statuses(&self) -> Vec<IssuerStatus> {
        let (view, now) = (self.group.view(), self.group.now());
        let status = |issuer: &Arc<Issuer>| IssuerStatus {
            issuer: Issuer::clone(issuer),
            problem: self.fetches.lock().get(&issuer.name).and_then(|last| last.problem.clone()),
            users: self.reports.lock().counts(&issuer.name, now),
        };
        view.catalog().issuers.values().map(status).collect()
    }

    /// For `status`. Only the leader has one.
    pub fn problem(&self) -> Option<String> {
        let (view, fetches) = (self.group.view(), self.fetches.lock());
        let fails = |name: &&String| fetches.get(*name).is_some_and(|last| last.problem.is_some());
        let count = view.catalog().issuers.keys().filter(fails).count();
        (count > 0)
            .then(|| format!("issuers whose keys cannot be fetched: {count}; see `auth list`"))
    }
}
