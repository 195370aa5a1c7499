//! One edge for several processes. Whoever holds the folder's lock runs it, and the others are its
//! clients on loopback until they get the lock themselves.
//!
//! The edge shows and acknowledges only what it has synced, so the next owner has all of that. A
//! request that was in flight is repeated there under the same id, as after any restart.

use std::net::Ipv4Addr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use foreshore_edge::{Edge, EdgeOptions};
use foreshore_model::{Error, ErrorKind, Result, Role};
use foreshore_net::{Client, Ticket, User, UserFolder};
use foreshore_runtime::task::AbortOnDropHandle;
use tokio::time::sleep;

use crate::Db;
use crate::db::Shared;
use crate::remote::Retry;

/// Long enough for the owner to enrol, and to open its files.
const OWNER_START_TIME: Duration = Duration::from_secs(30);
const CONNECT_TIMEOUT: Duration = Duration::from_millis(500);
const LOCK_POLL: Duration = Duration::from_millis(100);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(2);

impl Db {
    /// As [`Db::open`], for a folder that other processes open too. The first runs the edge, the
    /// others attach to it, and one of those takes over when it stops. [`Db::local`] tells which
    /// this is. It needs a tokio runtime.
    pub async fn share(mut options: EdgeOptions) -> Result<Self> {
        options.ticket.as_deref().map(str::parse::<Ticket>).transpose()?;
        // A port that is only for the other processes is no reason to know of any client.
        options.clients_on_demand |= options.listen.is_none();
        options.listen.get_or_insert((Ipv4Addr::LOCALHOST, 0).into());
        let mut retry = Retry::within(OWNER_START_TIME);
        let client = loop {
            if let Some(edge) = Edge::start_unless_running(&options).await? {
                return Ok(Self::embedded(edge));
            }
            let attaching = async {
                let client = Client::for_node_folder(&options.dir)?;
                client.connect(CONNECT_TIMEOUT).await.map(|_| client)
            };
            match attaching.await {
                Err(error) if error.is_transient() && retry.again().await => {}
                attached => break attached?,
            }
        };
        // After connecting, so that the edge which answered cannot be a later user's.
        if let Some(sign_in) = options.sign_in.take() {
            let owner = UserFolder::load(&options.dir)?;
            let owner = owner.ok_or_else(|| Error::denied("the edge's user has signed out"))?;
            owner.admit(&options.dir, &User::new(&sign_in, Role::Edge)?).await?;
            (options.sign_in, options.is_takeover) = (Some(owner.restrict(sign_in)), true);
        }
        let db = Self::remote(client);
        let standing_by = tokio::spawn(stand_by(Arc::downgrade(&db.shared), options));
        *db.shared.standby.lock() = Some(AbortOnDropHandle::new(standing_by));
        Ok(db)
    }

    pub(crate) async fn stop_standing_by(&self) {
        let standby = self.shared.standby.lock().take();
        if let Some(standby) = standby {
            standby.abort();
            standby.await.ok();
        }
    }
}

/// Waits for the folder's lock, and then runs the edge. The handle's connection stays open for its
/// requests and watches, and reconnects to this edge.
async fn stand_by(shared: Weak<Shared>, mut options: EdgeOptions) {
    let edge = loop {
        match Edge::start_unless_running(&options).await {
            Ok(Some(edge)) => break edge,
            Ok(None) => sleep(LOCK_POLL).await,
            Err(error) => {
                tracing::warn!("cannot take over {}: {error}", options.dir.display());
                // Its user has signed out, and it may be another's by now.
                if options.is_takeover && error.kind() == ErrorKind::Denied {
                    return;
                }
                // The folder is enrolled already, and the ticket may be what it refuses.
                if options.ticket.take().is_none() {
                    sleep(PAUSE_AFTER_FAILURE).await;
                }
            }
        }
    };
    if let Some(shared) = shared.upgrade() {
        shared.edge.get_or_init(|| edge);
    }
}
