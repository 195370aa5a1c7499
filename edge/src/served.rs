//! The members that the edge serves: those in its options, and those that have connected to it.
//!
//! [`Served`] decides. This keeps it in a file, and tells the upstream connection when the feed must
//! be opened again in order to ask for more.

use std::path::PathBuf;

use foreshore_edge_replica::{Served, pack, unpack};
use foreshore_model::Result;
use foreshore_model::feed::{MemberClass, Members};
use foreshore_net::Peer;
use foreshore_server::blocking;
use foreshore_state::Catalog;
use foreshore_storage::{read_if_there, write_atomically};
use tokio::sync::watch;

use crate::options::EdgeOptions;

const EVERYONE: &str = "*";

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
        if options.listen.is_none() {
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

    pub fn add_follower(&self, edge: &str, members: &Members, catalog: &Catalog) {
        self.served.send_if_modified(|served| served.add_follower(edge, members, catalog));
    }

    /// Whom the next feed is to ask for.
    pub fn wanted(&self, catalog: &Catalog) -> Members {
        self.served.send_if_modified(|served| served.forget_missing(catalog));
        self.served.borrow().wanted(&self.configured)
    }

    /// Resolves once the edge wants other members than it has `asked` for.
    pub async fn changed_from(&self, asked: &Members) {
        let mut changes = self.served.subscribe();
        changes.wait_for(|served| served.wanted(&self.configured) != *asked).await.ok();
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
