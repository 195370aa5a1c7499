//! Getting an identity, and getting another when the core no longer knows the first.

use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use foreshore_model::{Error, ErrorKind, Result};
use foreshore_net::{Client, Profile, Ticket};
use foreshore_storage::folder::belongs_to_user;
use foreshore_storage::write_atomically;

use crate::options::EdgeOptions;

const TIMEOUT: Duration = Duration::from_secs(10);
/// An enrolled edge must start promptly, online or not.
const CHECK_TIMEOUT: Duration = Duration::from_secs(2);
/// Holds a new identity until all of it has replaced the old one.
const NEXT: &str = "next-identity";

/// Refuses, before its folder is made, an edge that has no way to get an identity.
pub(crate) fn check_can_start(options: &EdgeOptions) -> Result<()> {
    if let Some(sign_in) = &options.sign_in {
        return crate::user::check_can_start(options, sign_in);
    }
    if belongs_to_user(&options.dir) {
        return Err(Error::denied(format!(
            "{} holds a user's edge, and opens only when that user signs in",
            options.dir.display()
        )));
    }
    if options.ticket.is_none() && !Profile::exists(&options.dir) {
        return Err(Error::invalid(format!(
            "{} holds no edge yet; its first start needs a ticket, from `foreshore invite NAME --role edge`, or a user's token",
            options.dir.display()
        )));
    }
    Ok(())
}

pub(crate) async fn enrolled_profile(options: &EdgeOptions) -> Result<Profile> {
    let dir = &options.dir;
    install_next_identity(dir)?;
    let Some(ticket) = &options.ticket else { return Profile::load(dir) };
    let ticket: Ticket = ticket.parse()?;
    let refusal = match enrol(dir, &ticket, options).await {
        Err(refusal) if Profile::exists(dir) => refusal,
        outcome => return outcome,
    };
    let old = Profile::load(dir)?;
    if old.cluster() != ticket.authority() {
        return Err(refusal);
    }
    // The core denies an edge that was revoked, has lapsed, or joined after the backup that the
    // core was restored from. Its outbox may hold the only copy of some writes, so it enrols again
    // in the same folder.
    if is_denied(&old, &ticket, options).await {
        enrol(&dir.join(NEXT), &ticket, options).await?;
        install_next_identity(dir)?;
    } else {
        tracing::warn!("ignoring the ticket, since this edge is {:?} already", old.member().name);
    }
    Profile::load(dir)
}

async fn enrol(dir: &Path, ticket: &Ticket, options: &EdgeOptions) -> Result<Profile> {
    Profile::enrol_edge(dir, ticket, &options.upstreams, TIMEOUT).await
}

async fn is_denied(profile: &Profile, ticket: &Ticket, options: &EdgeOptions) -> bool {
    let client = Client::new(profile, [&ticket.addresses[..], &options.upstreams].concat());
    let outcome = client.connect(CHECK_TIMEOUT).await;
    client.close().await;
    outcome.is_err_and(|error| error.kind() == ErrorKind::Denied)
}

/// Safe to interrupt: the files are copied, and the folder goes only once they all have been.
fn install_next_identity(dir: &Path) -> Result<()> {
    let next = dir.join(NEXT);
    if !Profile::exists(&next) {
        return Ok(());
    }
    let failed = |cause: io::Error| Error::internal(format!("{}: {cause}", next.display()));
    for file in fs::read_dir(&next).map_err(failed)? {
        let file = file.map_err(failed)?;
        write_atomically(dir.join(file.file_name()), fs::read(file.path()).map_err(failed)?)?;
    }
    fs::remove_dir_all(&next).map_err(failed)
}
