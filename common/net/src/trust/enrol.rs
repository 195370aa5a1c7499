//! Redeeming a ticket. The joiner makes a key, recognises a core by the ticket's fingerprint, and
//! only then shows the secret, for which it gets a certificate.

use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foreshore_model::{Error, Result, Role};
use foreshore_protocol::{Enrol, Enrolled, Greeting, Hello, PROTOCOL};
use foreshore_storage::files::{self, FileLock};
use futures::future::{BoxFuture, Either, select};
use rcgen::KeyPair;
use rustls::pki_types::CertificateDer;

use super::profile::{self, Record};
use super::tls::Credentials;
use super::{Peer, Profile, Ticket, authority, certificate, secret_hash, tls};
use crate::closing;
use crate::dial::{self, Dialler, Sockets};
use crate::fallbacks::Fallbacks;

const LOCK: &str = "enrol.lock";
/// How long the ticket's addresses are tried before an edge's upstreams are too.
const TICKET_HEAD_START: Duration = Duration::from_millis(500);

/// The authority's certificate, and what a core answered.
type Redeemed = (CertificateDer<'static>, Enrolled);

impl Profile {
    /// Redeems `ticket` into `dir`, at `addresses_override` if there are any, or else at the
    /// ticket's addresses. With `role`, a ticket for another role is refused unspent.
    ///
    /// It is safe to repeat, whether it was interrupted or not: a ticket that this folder has
    /// redeemed needs no network, and only brings the stored override up to date.
    pub async fn enrol(
        dir: impl AsRef<Path>,
        ticket: &Ticket,
        addresses_override: &[String],
        role: Option<Role>,
        timeout: Duration,
    ) -> Result<Self> {
        Self::enrol_at(dir.as_ref(), ticket, addresses_override, &[], role, timeout).await
    }

    /// As [`Self::enrol`], for an edge. The ticket's addresses may be out of its reach while one of its
    /// `upstreams` is a core, so it soon tries those too.
    pub async fn enrol_edge(
        dir: &Path,
        ticket: &Ticket,
        upstreams: &[String],
        timeout: Duration,
    ) -> Result<Self> {
        Self::enrol_at(dir, ticket, &[], upstreams, Some(Role::Edge), timeout).await
    }

    async fn enrol_at(
        dir: &Path,
        ticket: &Ticket,
        addresses_override: &[String],
        upstreams: &[String],
        role: Option<Role>,
        timeout: Duration,
    ) -> Result<Self> {
        let addresses =
            if addresses_override.is_empty() { &ticket.addresses } else { addresses_override };
        dial::check_addresses(addresses)?;
        if let Some(profile) = enrolled_before(dir, ticket, addresses_override, role)? {
            return Ok(profile);
        }
        files::create_folder(dir)?;
        let _lock = FileLock::take(&dir.join(LOCK))?.ok_or_else(|| {
            Error::invalid(format!("the folder {} is in use by another enrolment", dir.display()))
        })?;
        if let Some(profile) = enrolled_before(dir, ticket, addresses_override, role)? {
            return Ok(profile);
        }

        let key = certificate::load_or_create_key(&dir.join(profile::KEY))?;
        let (credentials, record) =
            certify(key, ticket, addresses, upstreams, role, None, timeout).await?;
        Self::create(dir, &credentials.authority, &credentials.certificate, &record)
    }

    /// Redeems `ticket` for an identity that ends with this process, and so cannot be renewed. This
    /// is for a process with very many members, which [share sockets](crate::Client::share_sockets).
    pub async fn enrol_in_memory(
        ticket: &Ticket,
        sockets: &Sockets,
        timeout: Duration,
    ) -> Result<Self> {
        dial::check_addresses(&ticket.addresses)?;
        let key = certificate::new_key()?;
        let sockets = Some(sockets.clone());
        let (credentials, record) =
            certify(key, ticket, &ticket.addresses, &[], None, sockets, timeout).await?;
        Self::new(None, credentials, record)
    }
}

/// Has a core make the holder of `key` a member.
async fn certify(
    key: KeyPair,
    ticket: &Ticket,
    addresses: &[String],
    upstreams: &[String],
    role: Option<Role>,
    sockets: Option<Sockets>,
    timeout: Duration,
) -> Result<(Credentials, Record)> {
    let signing_request = Bytes::from(certificate::signing_request(&key)?);
    let enrol = Enrol { secret: Bytes::copy_from_slice(ticket.secret()), signing_request, role };
    let hello =
        Hello { protocol: PROTOCOL, capabilities: Vec::new(), enrol: Some(enrol), user: None };

    let mut dialler = Dialler::new(tls::without_certificate(ticket.authority)?);
    match sockets {
        Some(sockets) => dialler.sockets = Some(sockets),
        None => dialler.fallbacks = Arc::new(Fallbacks::given(ticket.urls.clone())),
    }
    let (addresses, (authority, enrolled)) =
        redeem_at_either([addresses, upstreams], &dialler, ticket, &hello, timeout).await?;

    if Peer::of(&enrolled.certificate)?.key != certificate::fingerprint_of_key(&key) {
        return Err(Error::internal("the core issued a certificate for another key"));
    }
    let certificate = CertificateDer::from(enrolled.certificate.to_vec());
    let redeemed = Some(secret_hash(ticket.secret()));
    let mut record = Record::new(enrolled.member, addresses.to_vec(), redeemed);
    record.urls = ticket.urls.clone();
    Ok((Credentials { authority, certificate, key: key.into() }, record))
}

/// The profile that `ticket` has already made in `dir`; an error if the folder is someone else's.
fn enrolled_before(
    dir: &Path,
    ticket: &Ticket,
    addresses_override: &[String],
    role: Option<Role>,
) -> Result<Option<Profile>> {
    let taken = |how: &str| {
        Err(Error::invalid(format!("{} {how}; use a new folder for this ticket", dir.display())))
    };
    if foreshore_storage::folder::belongs_to_user(dir) {
        return taken("holds the edge of a user who has signed in");
    }
    if !Profile::exists(dir) {
        let founded = foreshore_storage::files::may_exist(&dir.join(authority::KEY));
        return if founded { taken("holds a cluster's authority") } else { Ok(None) };
    }
    let profile = Profile::load(dir)?;
    let member = profile.member();
    if profile.cluster() != ticket.authority() {
        return taken("is enrolled in another cluster");
    }
    if profile.record().ticket != Some(secret_hash(ticket.secret())) {
        return taken(&format!("is already enrolled as {:?}, by another ticket", member.name));
    }
    if let Some(role) = role.filter(|role| *role != member.role) {
        return Err(Error::invalid(format!(
            "the ticket's role is {}; ask for one with `--role {role}`, and use a new folder",
            member.role
        )));
    }
    if addresses_override.is_empty() || addresses_override == profile.addresses() {
        return Ok(Some(profile));
    }
    let mut record = profile.record().clone();
    record.addresses = addresses_override.to_vec();
    record.save(dir)?;
    Profile::load(dir).map(Some)
}

/// Races two lists of addresses, and also gives the one that led to a core. No failure at `upstreams`
/// is final, since they may be relays.
///
/// Boxed, so that dialling is compiled only here, and not into each crate that enrols.
fn redeem_at_either<'a>(
    [addresses, upstreams]: [&'a [String]; 2],
    dialler: &'a Dialler,
    ticket: &'a Ticket,
    hello: &'a Hello,
    timeout: Duration,
) -> BoxFuture<'a, Result<(&'a [String], Redeemed)>> {
    Box::pin(async move {
        let first = pin!(redeem_at_any(addresses, dialler, ticket, hello, timeout));
        if upstreams.is_empty() {
            return first.await;
        }
        let second = redeem_at_any(upstreams, dialler, ticket, hello, timeout);
        let second = pin!(dial::after(TICKET_HEAD_START, second));
        let both = |own: Error, other: Error| match own.is_transient() {
            true => own.context(format_args!("{}; and at the ticket's address", other.message())),
            false => own,
        };
        match select(first, second).await {
            Either::Left((Err(own), second)) if own.is_transient() => {
                second.await.map_err(|other| both(own, other))
            }
            Either::Right((Err(other), first)) => first.await.map_err(|own| both(own, other)),
            Either::Left((outcome, _)) | Either::Right((outcome, _)) => outcome,
        }
    })
}

async fn redeem_at_any<'a>(
    addresses: &'a [String],
    dialler: &Dialler,
    ticket: &Ticket,
    hello: &Hello,
    timeout: Duration,
) -> Result<(&'a [String], Redeemed)> {
    let attempts = Vec::from_iter(addresses.iter().map(|it| redeem(it, dialler, ticket, hello)));
    let redeemed = foreshore_runtime::time::timeout(timeout, dial::first_of(attempts)).await;
    let redeemed =
        redeemed.map_err(|_| dialler.fallbacks.explain(dial::no_answer(addresses)))??;
    Ok((addresses, redeemed))
}

async fn redeem(
    address: &str,
    dialler: &Dialler,
    ticket: &Ticket,
    hello: &Hello,
) -> Result<Redeemed> {
    let reached = dialler.reach(address).await?;
    let chain = tls::chain_of(&reached.connection);
    let (Some(node), Some(ca)) = (chain.first(), tls::find_authority(&chain, ticket.authority))
    else {
        return Err(Error::denied(format!("{address} is untrusted: it is of another cluster")));
    };
    // An edge is in the cluster, but could use a secret that it was shown.
    if Peer::of(node)?.role != Role::Core {
        return Err(Error::denied(format!(
            "{address} is an edge, and only a core redeems tickets; give a core's address"
        )));
    }
    let greeting = dial::greet(&reached, address, hello).await;
    closing::close_and_flush(&reached.connection).await;
    match greeting? {
        Greeting::Enrolled(enrolled) => Ok((ca.clone(), enrolled)),
        Greeting::Refused(error) => Err(error),
        Greeting::Welcome(_) => Err(Error::internal(format!("{address} ignored the ticket"))),
    }
}
