//! What the edge follows: the scopes and filters in its options, unless they were changed while it ran.

use std::path::{Path, PathBuf};

use foreshore_edge_replica::{pack, unpack};
use foreshore_model::{FilteredScopes, Result, Rows, Scopes};
use foreshore_storage::{read_if_there, write_atomically};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

/// A change made while the edge ran. It outlasts restarts until the options themselves change.
#[derive(Serialize, Deserialize)]
struct Change {
    configured: Scopes,
    wanted: Scopes,
    #[serde(default, skip_serializing_if = "FilteredScopes::is_empty")]
    configured_where: FilteredScopes,
    #[serde(default, skip_serializing_if = "FilteredScopes::is_empty")]
    wanted_where: FilteredScopes,
}

pub(crate) struct FollowedScopes {
    path: PathBuf,
    configured: Rows,
    scopes: watch::Sender<Rows>,
}

impl FollowedScopes {
    pub fn load(dir: &Path, configured: Rows) -> Result<Self> {
        configured.validate_subscription()?;
        let configured = configured.as_prefixes();
        let path = dir.join("follow");
        let change = read_if_there(&path)?.map(|row| unpack::<Change>(&row)).transpose()?;
        let wanted = Self { path, scopes: watch::Sender::new(configured.clone()), configured };
        match change {
            Some(change)
                if change.configured == wanted.configured.whole
                    && change.configured_where == wanted.configured.filtered =>
            {
                let rows = Rows { whole: change.wanted, filtered: change.wanted_where };
                drop(wanted.scopes.send_replace(rows))
            }
            Some(_) => wanted.set(wanted.configured.clone())?,
            None => {}
        }
        Ok(wanted)
    }

    pub fn set(&self, wanted: Rows) -> Result<()> {
        wanted.validate_subscription()?;
        let change = Change {
            configured: self.configured.whole.clone(),
            wanted: wanted.whole.clone(),
            configured_where: self.configured.filtered.clone(),
            wanted_where: wanted.filtered.clone(),
        };
        let mut saved = Ok(());
        // Inside the channel's lock, so that of two changes the one saved last is the one in force.
        self.scopes.send_if_modified(|scopes| {
            saved = write_atomically(&self.path, pack(&change));
            saved.is_ok() && std::mem::replace(scopes, wanted.clone()) != wanted
        });
        saved
    }

    pub fn subscribe(&self) -> watch::Receiver<Rows> {
        self.scopes.subscribe()
    }
}
