//! Where a client connects, which can change while it tries.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use foreshore_model::{Error, Result};
use foreshore_runtime::time::sleep;
use foreshore_storage::folder;
use tokio::sync::watch;

use super::session::{NodeVerifier, Session};
use crate::dial::{self, Dialler};

/// How often to look at a node's folder while waiting for it to listen, and afterwards.
const STARTING_POLL: Duration = Duration::from_millis(20);
const RUNNING_POLL: Duration = Duration::from_millis(250);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Target {
    Addresses(Vec<String>),
    /// Whichever node runs in this data folder.
    Folder(PathBuf),
}

impl Target {
    pub(super) fn no_answer(&self) -> Error {
        match self {
            Self::Addresses(addresses) => dial::no_answer(addresses),
            Self::Folder(dir) => match folder::announced(dir) {
                Ok(Some(address)) => dial::no_answer(&[address.to_string()]),
                Ok(None) => Error::unavailable(format!(
                    "the node in {} is not listening: it is starting, or is part of an application",
                    dir.display()
                )),
                Err(error) => error,
            },
        }
    }
}

/// Goes on until a node answers, starting over whenever the target changes.
pub(super) async fn connect(
    dialler: &Dialler,
    verifier: &NodeVerifier,
    mut target: watch::Receiver<Target>,
) -> Result<Session> {
    loop {
        let current = target.borrow_and_update().clone();
        let attempt = async {
            match &current {
                Target::Addresses(addresses) => connect_to_any(dialler, verifier, addresses).await,
                Target::Folder(dir) => connect_to_folder(dialler, verifier, dir).await,
            }
        };
        tokio::select! {
            outcome = attempt => return outcome,
            Ok(()) = target.changed() => {}
        }
    }
}

async fn connect_to_any(
    dialler: &Dialler,
    verifier: &NodeVerifier,
    addresses: &[String],
) -> Result<Session> {
    dial::check_addresses(addresses)?;
    dial::first_of(
        addresses.iter().map(|address| Session::open(dialler, verifier, address)).collect(),
    )
    .await
}

async fn connect_to_folder(
    dialler: &Dialler,
    verifier: &NodeVerifier,
    dir: &Path,
) -> Result<Session> {
    loop {
        let Some(address) = folder::announced(dir)? else {
            sleep(STARTING_POLL).await;
            continue;
        };
        let text = address.to_string();
        tokio::select! {
            session = Session::open(dialler, verifier, &text) => {
                // A node that is killed does not close its connections, and if it returns on another port, sends
                // no reset either.
                return session.inspect(|session| session.close_when(stops_listening(dir.into(), address)));
            }
            _ = stops_listening(dir.into(), address) => {}
        }
    }
}

/// Resolves once no node in `dir` listens at `address`.
async fn stops_listening(dir: PathBuf, address: SocketAddr) -> Error {
    loop {
        sleep(RUNNING_POLL).await;
        match folder::announced(&dir) {
            Ok(now) if now == Some(address) => {}
            // Failing to read the folder says nothing about the node.
            Err(error) if !error.is_transient() => {}
            _ => return Error::unavailable(format!("the node in {} has stopped", dir.display())),
        }
    }
}
