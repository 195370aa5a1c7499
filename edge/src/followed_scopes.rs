//! The scopes that the edge follows: those in its options, unless they were changed while it ran.

use std::path::{Path, PathBuf};

use foreshore_edge_replica::{pack, unpack};
use foreshore_model::{Grant, Result, Scopes};
use foreshore_storage::{read_if_there, write_atomically};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

/// A change made while the edge ran. It outlasts restarts until the options themselves change.
#[derive(Serialize, Deserialize)]
struct Change {
    configured: Scopes,
    wanted: Scopes,
}

pub(crate) struct FollowedScopes {
    path: PathBuf,
    configured: Scopes,
    scopes: watch::Sender<Scopes>,
}

fn validate(scopes: &Scopes) -> Result<()> {
    Grant { read: scopes.clone(), ..Grant::default() }.validate()
}

impl FollowedScopes {
    pub fn load(dir: &Path, configured: Scopes) -> Result<Self> {
        let configured = configured.as_prefixes();
        validate(&configured)?;
        let path = dir.join("follow");
        let change = read_if_there(&path)?.map(|row| unpack::<Change>(&row)).transpose()?;
        let wanted = Self { path, scopes: watch::Sender::new(configured.clone()), configured };
        match change {
            Some(change) if change.configured == wanted.configured => {
                drop(wanted.scopes.send_replace(change.wanted))
            }
            Some(_) => wanted.set(wanted.configured.clone())?,
            None => {}
        }
        Ok(wanted)
    }

    pub fn set(&self, wanted: Scopes) -> Result<()> {
        validate(&wanted)?;
        let change = Change { configured: self.configured.clone(), wanted };
        let mut saved = Ok(());
        // Inside the channel's lock, so that of two changes the one saved last is the one in force.
        self.scopes.send_if_modified(|scopes| {
            saved = write_atomically(&self.path, pack(&change));
            saved.is_ok() && std::mem::replace(scopes, change.wanted.clone()) != change.wanted
        });
        saved
    }

    pub fn subscribe(&self) -> watch::Receiver<Scopes> {
        self.scopes.subscribe()
    }
}
