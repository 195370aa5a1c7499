//! The members that the edge serves: those in its options, and those that have connected to it.
//!
//! [`Served`] decides. This keeps it in a file, and tells the upstream connection when the feed must
//! be opened again in order to ask for more.
//!
//! Opening the feed costs time for each member that is served already. So new members are asked for
//! in batches, at intervals that grow in step with that cost. A relay then spends the same share of
//! its time on them at any size, and a fleet that arrives at a given rate costs linear work.

use std::path::PathBuf;
use std::time::Duration;

use foreshore_edge_replica::{Served, pack, unpack};
use foreshore_model::Result;
use foreshore_model::feed::{MemberClass, Members};
use foreshore_net::Peer;
use foreshore_runtime::time::sleep;
use foreshore_server::blocking;
use foreshore_state::Catalog;
use foreshore_storage::{read_if_there, write_atomically};
use tokio::sync::watch;

use crate::options::EdgeOptions;

const EVERYONE: &str = "*";
/// A following edge has two names, so this makes a second for 10,000 of them.
const INTERVAL_PER_NAME: Duration = Duration::from_micros(50);
/// A new member must be answered within the time for an introduction.
const LONGEST_INTERVAL: Duration = Duration::from_secs(2);

pub(crate) struct ServedMembers {
    path: PathBuf,
    configured: Members,
    served: watch::Sender<Served>,
}

impl ServedMembers {
    pub fn load(options: &EdgeOptions) -> Result<Self> {
        let all = match options.serve.iter().any(|name| name == EVERYONE) {
            true => MemberClass::Everyone,
            false if options.clients_on_demand => MemberClass::Nobody,
            false => MemberClass::Clients,
        };
        let (path, configured) = (options.dir.join("served"), Members::new(all, &options.serve));
        configured.validate()?;
        if options.listen.is_none() || options.sign_in.is_some() {
            return Ok(Self {
                path,
                configured: Members::none(),
                served: watch::Sender::default(),
            });
        }
        let saved = read_if_there(&path)?.and_then(|row| {
            let served = unpack::<Served>(&row).ok();
            let served = served.filter(|it| it.wanted(&Members::none()).validate().is_ok());
            if served.is_none() {
                // It costs only the service of members that first come back during an outage.
                tracing::warn!("{} is damaged, so members are taken on anew", path.display());
            }
            served
        });
        Ok(Self { path, configured, served: watch::Sender::new(saved.unwrap_or_default()) })
    }

    pub fn add(&self, Peer { name, role, .. }: &Peer) {
        // This runs for each HTTP request, and nearly always has nothing to do.
        let is_served = self.configured.contains(name, *role) || self.served.borrow().has(name);
        if !is_served {
            self.served.send_if_modified(|served| served.add(name));
        }
    }

    pub fn add_users(&self) {
        self.served.send_if_modified(Served::add_users);
    }

    pub fn add_follower(&self, edge: &str, members: &Members, catalog: &Catalog) {
        self.served.send_if_modified(|served| served.add_follower(edge, members, catalog));
    }

    /// Whom the next feed is to ask for.
    pub fn wanted(&self, catalog: &Catalog) -> Members {
        self.served.send_if_modified(|served| served.forget_missing(catalog));
        self.served.borrow().wanted(&self.configured)
    }

    /// Resolves once the edge wants other members than it has `asked` for, and a batch is due. A member
    /// that arrives after a whole interval without any does not wait.
    pub async fn changed_from(&self, asked: &Members) {
        let mut changes = self.served.subscribe();
        changes.mark_changed();
        loop {
            sleep(self.batch_interval()).await;
            changes.changed().await.expect("the sender is in `self`");
            if changes.borrow_and_update().wanted(&self.configured) != *asked {
                return;
            }
        }
    }

    fn batch_interval(&self) -> Duration {
        let names = self.served.borrow().size() + self.configured.names.len();
        LONGEST_INTERVAL.min(INTERVAL_PER_NAME * u32::try_from(names).unwrap_or(u32::MAX))
    }

    /// Saves each change from now on.
    pub fn run_saver(&self) -> impl Future<Output = ()> + use<> {
        let (mut changes, path) = (self.served.subscribe(), self.path.clone());
        async move {
            while changes.changed().await.is_ok() {
                let (path, bytes) = (path.clone(), pack(&*changes.borrow_and_update()));
                if let Err(error) = blocking(move || write_atomically(path, bytes)).await {
                    tracing::warn!("{error}");
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use foreshore_model::Role;
    use tokio::time::Instant;

    use super::*;

    #[tokio::test]
    async fn the_names_that_a_relay_sends_follow_the_time_over_which_members_arrive() {
        let dir = tempfile::tempdir().unwrap();
        let mut options = EdgeOptions::new(dir.path());
        options.listen = Some("127.0.0.1:0".parse().unwrap());
        let (relay, count) = (ServedMembers::load(&options).unwrap(), 500);
        let wanted = || relay.served.borrow().wanted(&relay.configured);
        let arrivals = async {
            for number in 0..count {
                let (name, key) = (format!("shop-{number}"), String::new());
                relay.add(&Peer { name, role: Role::Edge, key });
                sleep(Duration::from_millis(1)).await;
            }
        };
        let feeds = async {
            let (mut asked, mut sent) = (wanted(), 0);
            while asked.names.len() < count {
                sent += asked.names.len() as u32;
                relay.changed_from(&asked).await;
                asked = wanted();
            }
            sent
        };
        let started = Instant::now();
        let ((), sent) = tokio::join!(arrivals, feeds);
        // A feed for each arrival would send about 125,000 names, in a second or so.
        assert!(INTERVAL_PER_NAME * sent <= started.elapsed(), "{sent} names were sent");
    }
}
