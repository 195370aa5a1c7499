//! Keeping [`LastSeen`](super::last_seen::LastSeen) up to date, listing the members from it, and
//! removing the ephemeral members that have gone. A new leader gives each of those a full lease again.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use foreshore_model::catalog::Member;
use foreshore_model::feed::Quiet;
use foreshore_model::last_seen::Exchange;
use foreshore_model::{
    Fleet, MemberPage, MemberQuery, MemberStatus, Priority, Report, Result, Timestamp,
};
use foreshore_protocol::{Context, TypedRequest, requests};
use foreshore_server::{Lane, blocking};
use foreshore_state::Entry;
use futures::future::join3;
use tokio::time::{Instant, sleep};

use super::last_seen::{Listings, MemberView, Records, TICK};
use super::state::ClusterState;
use crate::group::INTERNAL_TIMEOUT;
use crate::group::sequencer::SYSTEM;

/// The pause between a follower's messages to the leader, unless either has more to tell.
const EXCHANGE_INTERVAL: Duration = Duration::from_millis(500);
const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(5);
const REMOVALS_IN_A_COMMIT: usize = 1_000;

impl ClusterState {
    pub fn take_report(&self, edge: &str, mut report: Report) {
        let interval =
            report.interval.take().unwrap_or_default().clamp(Report::INTERVAL, Quiet::LONGEST);
        let (view, now) = (self.group.view(), self.group.now());
        self.last_seen
            .with(|records| records.take_report(edge, report, interval, view.catalog(), now));
    }

    /// Answers a follower.
    pub fn exchange_last_seen(&self, theirs: Exchange) -> Result<Exchange> {
        self.with_records(|records, now| records.answer(theirs, self.seq(), now))
    }

    pub async fn member_page(self: &Arc<Self>, query: MemberQuery) -> Result<MemberPage> {
        let this = self.clone();
        blocking(move || this.with_listings(|listings, at| listings.page(&query, at))).await
    }

    pub async fn all_members(self: &Arc<Self>) -> Result<Vec<MemberStatus>> {
        let (mut all, mut rest) = (MemberPage::default(), Some(MemberQuery::default()));
        while let Some(query) = rest {
            rest = all.append(self.member_page(query.clone()).await?, query);
        }
        Ok(all.members)
    }

    pub fn fleet(&self) -> Fleet {
        self.with_listings(Listings::summary)
    }

    /// For a core that is stopping.
    pub async fn save_last_seen(&self) {
        let now = self.with_records(|_, now| now);
        self.last_seen.save_all(now).await;
    }

    pub(crate) async fn track_members(&self) {
        let saver = self.last_seen.run_saver(|| self.group.now());
        join3(self.run_ticks(), self.run_exchanges(), saver).await;
    }

    /// Gives `work` the time, and the records with who has connected and left. Those changes are
    /// taken under the records' lock, so that two callers cannot apply them out of order.
    fn with_records<T>(&self, work: impl FnOnce(&mut Records, Timestamp) -> T) -> T {
        self.last_seen.with(|records| {
            let now = self.group.now();
            for (name, is_connected) in self.presence.take_changes() {
                records.set_connected(name, is_connected, now);
            }
            work(records, now)
        })
    }

    fn with_listings<T>(&self, work: impl FnOnce(&mut Listings, MemberView<'_>) -> T) -> T {
        let mut listings = self.last_seen.listings.lock();
        let catalog = self.group.view().replica.catalog.clone();
        self.with_records(|records, now| {
            work(&mut listings, MemberView { records, catalog: &catalog, now })
        })
    }

    fn seq(&self) -> u64 {
        self.group.view().position().seq
    }

    async fn run_ticks(&self) {
        loop {
            sleep(TICK).await;
            self.last_seen.listings.lock().drop_idle_rankings(self.group.now());
            let may_remove = self.leads() && !self.is_cut_off();
            let lapsed = self.with_records(|records, _| {
                // Taken under the lock, so that it has every member that this core has noted.
                let view = self.group.view();
                records.tick(&view.replica.catalog, view.position().seq, may_remove)
            });
            for members in lapsed.chunks(REMOVALS_IN_A_COMMIT) {
                if let Err(error) = self.remove_lapsed(members.to_vec()).await {
                    tracing::warn!("lapsed members stay for now: {error}");
                    break;
                }
            }
        }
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

    /// Keeps a session with the leader, while that is another core. A new leader must hear who is
    /// connected here before their leases end, so a request to the old one is not waited for.
    async fn run_exchanges(&self) {
        let mut memberships = self.consensus.memberships();
        loop {
            let leader = memberships.borrow_and_update().leader;
            let session = async {
                if leader.is_none_or(|id| id == self.consensus.id()) {
                    return std::future::pending().await;
                }
                let Err(cause) = self.exchange_with_leader().await;
                tracing::debug!("the exchange about members will start again: {cause}");
                sleep(EXCHANGE_INTERVAL).await;
            };
            let moved = async { memberships.wait_for(|now| now.leader != leader).await.is_ok() };
            tokio::select! {
                biased;
                true = moved => {}
                () = session => {}
            }
        }
    }

    async fn exchange_with_leader(&self) -> Result<Infallible> {
        // Not with forwarded requests, whose load could hold this up until members lapsed.
        let (leader, session) = (self.leader_clients()?.control, rand::random());
        self.with_records(|records, now| records.open_session(session, now));
        loop {
            let ours = self.with_records(|records, now| records.ask(session, self.seq(), now))?;
            let (has_more, request) = (ours.has_more, requests::ExchangeLastSeen(ours.into()));
            let reply =
                leader.request(request.into(), Context::default(), EXCHANGE_TIMEOUT).await?;
            let theirs = *requests::ExchangeLastSeen::output(reply)?;
            let has_more = has_more || theirs.has_more;
            self.with_records(|records, now| records.receive(theirs, now))?;
            if !has_more {
                sleep(EXCHANGE_INTERVAL).await;
            }
        }
    }
}
