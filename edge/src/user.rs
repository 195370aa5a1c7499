//! The edge of a user who has signed in: opening its folder as that user, and signing out.
//!
//! Its outbox is delivered as whoever is connected. So the folder is bound to one user before anything
//! is stored in it, and [`User`] presents nobody else's token. An expired token is only one more way
//! to be offline.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use foreshore_edge_replica::SyncStatus;
use foreshore_model::catalog::Member;
use foreshore_model::user::SignedIn;
use foreshore_model::{Error, Grant, Result, Role};
use foreshore_net::{Client, Profile, SignIn, SignOut, User, UserFolder};
use foreshore_runtime::time::timeout;
use foreshore_server::Node;
use foreshore_storage::Folder;
use foreshore_storage::folder::{belongs_to_node, belongs_to_user};

use crate::node::EdgeNode;
use crate::options::EdgeOptions;
use crate::platform::Native;
use crate::storage::lost_writes_notice;
use crate::writer::WriterHandle;

const TIMEOUT: Duration = Duration::from_secs(10);

/// Refuses, before its folder is made, an edge that cannot be a user's.
pub(crate) fn check_can_start(options: &EdgeOptions, sign_in: &SignIn) -> Result<()> {
    User::new(sign_in, Role::Edge)?;
    if options.ticket.is_some() {
        return Err(Error::invalid("an edge joins with a ticket or signs in, and not both"));
    }
    if !options.serve.is_empty() || options.listen.is_some_and(|it| !it.address.ip().is_loopback())
    {
        return Err(Error::invalid(
            "a user's edge serves nobody else, and listens only on loopback; a relay needs a ticket",
        ));
    }
    check_is_no_members(&options.dir)
}

fn check_is_no_members(dir: &Path) -> Result<()> {
    if Profile::exists(dir) {
        return Err(Error::invalid(format!(
            "{} belongs to a member that joined with a ticket, and not to a user",
            dir.display()
        )));
    }
    Ok(())
}

/// Admits the folder's user, with or without a network. A folder that has none is given to this one,
/// once a node has accepted the token.
pub(crate) async fn sign_in(
    options: &EdgeOptions,
    sign_in: &SignIn,
    folder: &Folder,
) -> Result<(User, Member)> {
    let (dir, user) = (folder.path(), User::new(sign_in, Role::Edge)?);
    check_is_no_members(dir)?;
    UserFolder::finish_wipe(folder)?;
    let owner = match UserFolder::load(dir)? {
        Some(owner) => owner.admit(dir, &user).await.map(|()| owner)?,
        None if options.is_takeover => return Err(Error::denied("its user has signed out")),
        None => {
            user.wait_for_token().await?;
            let upstreams = Some(&options.upstreams).filter(|it| !it.is_empty());
            let client = Client::new(&user, upstreams.unwrap_or(&user.url().addresses).clone());
            let connected = client.connect(TIMEOUT).await;
            client.close().await;
            connected.map_err(|error| error.context("a new edge must sign in online"))?;
            UserFolder::create(folder, &user)?
        }
    };
    Ok((user, owner.signed_in.member))
}

/// Saves the user's claims as they change, for the functions that run after a start offline.
pub(crate) async fn run_saver(node: Arc<EdgeNode>, dir: PathBuf) {
    let Some(user) = node.client.user() else { return };
    let mut changes = user.signed_in();
    // A connection may have been made already.
    changes.mark_changed();
    while changes.changed().await.is_ok() {
        let (dir, user) = (dir.clone(), user.clone());
        // On the writer's thread, which has the folder's lock.
        node.writer.call_soon(move || {
            if let Err(error) = UserFolder::update(&dir, &user) {
                tracing::warn!("{error}");
            }
        });
    }
}

/// Renews the token at once. A new grant comes with no commit, so a sync could not tell that the copy
/// for it has yet to begin. This waits until it has.
pub(crate) async fn renew_token(node: Arc<EdgeNode>, wait: Duration) -> Result<()> {
    let grant = || {
        let signed_in = node.client.user()?.signed_in();
        signed_in.borrow().as_ref().map(|it| it.member.grant.clone())
    };
    let before = grant();
    node.client.renew_token(wait).await?;
    if let Some(new) = grant().filter(|new| Some(new) != before.as_ref()) {
        let is_held = || {
            let view = node.view();
            let own = view.catalog().members.get(&node.member().name);
            // An edge may also call the metrics of its indexes.
            own.is_some_and(|own| Grant { call: new.call.clone(), ..own.grant.clone() } == new)
        };
        let mut status = node.writer.status.clone();
        timeout(wait, status.wait_for(|status| !status.is_live || is_held())).await.ok();
    }
    Ok(())
}

/// `member` as functions see it at the core: with the user's claims, which the catalog lacks.
pub(crate) fn with_claims(member: &Member, user: &User) -> Arc<Member> {
    let claims = |SignedIn { member, claims, .. }: &SignedIn| {
        let issuer = member.name.split(':').next().unwrap_or_default().to_owned();
        Arc::new(foreshore_model::user::User {
            issuer,
            claims: claims.as_str().into(),
            token: None,
        })
    };
    let user = user.signed_in().borrow().as_ref().map(claims);
    Arc::new(Member { user, ..member.clone() })
}

/// Fails if signing out would strand or destroy writes that only the edge in `data` has.
pub(crate) fn check_can_sign_out(how: SignOut, status: &SyncStatus, data: &Path) -> Result<()> {
    let (pending, rejected) = (status.pending, status.rejected);
    let obstacle = match () {
        () if how.force => None,
        () if pending > 0 => Some(format!("writes are pending ({pending} of them); sync first")),
        () if !how.wipe => None,
        () if rejected > 0 => Some(format!(
            "the core has rejected writes ({rejected} of them); retry or discard them first"
        )),
        () => lost_writes_notice(data),
    };
    obstacle.map_or(Ok(()), |obstacle| {
        Err(Error::condition_failed(format!("cannot sign out: {obstacle}, or else force it")))
    })
}

/// Wipes an edge that is not running. Blocks.
pub(crate) fn wipe_stopped(dir: &Path, force: bool) -> Result<()> {
    check_is_no_members(dir)?;
    if !belongs_to_node(dir) {
        return Err(Error::not_found(format!("{} is not an edge's folder", dir.display())));
    }
    let folder = foreshore_net::lock_folder(dir, Role::Edge)?;
    // With force, even a folder that cannot be read is wiped.
    if !force && belongs_to_user(dir) {
        let options = EdgeOptions::new(UserFolder::data(dir));
        let (writer, _writer_loop) = WriterHandle::open(&options, Arc::new(Native))?;
        let status = writer.status.borrow().clone();
        check_can_sign_out(SignOut::default(), &status, &options.dir)?;
    }
    UserFolder::wipe(&folder)
}
