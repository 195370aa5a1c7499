//! Adding and removing issuers, and shutting their users out.

use foreshore_engine::Txn;
use foreshore_model::user::{self, Issuer, NewIssuer, PublicKey};
use foreshore_model::{Error, Result, limits};
use foreshore_state::{Entry, Snapshot};

/// For a name that is taken, it replaces all but the revoked users.
pub(super) fn add(
    txn: &mut Txn<impl Snapshot>,
    new: NewIssuer,
    keys: Vec<PublicKey>,
) -> Result<()> {
    let source = new.validate()?;
    let (NewIssuer { name, issuer, audience, grant, .. }, all) =
        (new, txn.catalog().issuers.clone());
    let revoked = match all.get(&name) {
        None => limits::ISSUERS.check(all.len() + 1).map(|()| Default::default())?,
        Some(old) if old.issuer == issuer => old.revoked.clone(),
        // Its subjects would take over the names of the other provider's.
        Some(old) => {
            return Err(Error::condition_failed(format!(
                "issuer {name:?} exists already, for {:?}; use another name, or remove it first",
                old.issuer
            )));
        }
    };
    let mut others = all.values().filter(|other| other.name != name);
    if let Some(twin) = others.find(|other| other.issuer == issuer && other.audience == audience) {
        return Err(Error::condition_failed(format!(
            "issuer {:?} takes these tokens already; add it again under that name to change it",
            twin.name
        )));
    }
    let entry = Issuer { name, issuer, audience, source, keys, grant, revoked };
    txn.set_entry(Entry::Issuer(&entry.name), &entry)
}

pub(super) fn remove(txn: &mut Txn<impl Snapshot>, name: &str) -> Result<()> {
    named(txn, name)?;
    txn.set_row(Entry::Issuer(name).key(), None)
}

pub(super) fn revoke_user(txn: &mut Txn<impl Snapshot>, name: &str, subject: String) -> Result<()> {
    user::check_subject(&subject)?;
    let mut issuer = named(txn, name)?;
    if issuer.revoked.insert(issuer.fingerprint(&subject), subject).is_some() {
        return Ok(());
    }
    limits::REVOKED_USERS.check(issuer.revoked.len())?;
    txn.set_entry(Entry::Issuer(name), &issuer)
}

pub(super) fn reinstate_user(
    txn: &mut Txn<impl Snapshot>,
    name: &str,
    subject: &str,
) -> Result<()> {
    user::check_subject(subject)?;
    let mut issuer = named(txn, name)?;
    if issuer.revoked.remove(&issuer.fingerprint(subject)).is_none() {
        let user = user::name(name, subject);
        return Err(Error::not_found(format!("user {user:?} is not revoked")));
    }
    txn.set_entry(Entry::Issuer(name), &issuer)
}

fn named(txn: &Txn<impl Snapshot>, name: &str) -> Result<Issuer> {
    limits::check_name("issuer", name)?;
    txn.catalog().issuer(name).map(|issuer| Issuer::clone(issuer))
}
