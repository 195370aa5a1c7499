//! Issuers, whose tokens identify users. These take an administrator, at a core.

use foreshore_model::admin::Admin;
use foreshore_model::user::{IssuerStatus, NewIssuer};
use foreshore_model::{Position, Result};
use foreshore_protocol::requests;

use crate::Db;

impl Db {
    /// Accepts a provider's tokens. The leader fetches its keys first, and fails if it cannot. For a
    /// name that exists, this replaces all but the revoked users, on open connections too.
    pub async fn add_issuer(&self, issuer: NewIssuer) -> Result<Position> {
        self.administer(Admin::AddIssuer { issuer, keys: Vec::new() }).await
    }

    /// Every issuer, in order of name.
    pub async fn issuers(&self) -> Result<Vec<IssuerStatus>> {
        self.send(requests::Issuers).await
    }

    /// Ends the access of all its users, and forgets which of them were revoked.
    pub async fn remove_issuer(&self, name: &str) -> Result<Position> {
        self.administer(Admin::RemoveIssuer { name: name.into() }).await
    }

    /// Refuses every token of the user whose `sub` is `subject`, until [`Db::reinstate_user`].
    pub async fn revoke_user(&self, issuer: &str, subject: &str) -> Result<Position> {
        self.administer(Admin::RevokeUser { issuer: issuer.into(), subject: subject.into() }).await
    }

    /// Lets a revoked user in again, with any token that has not expired.
    pub async fn reinstate_user(&self, issuer: &str, subject: &str) -> Result<Position> {
        let (issuer, subject) = (issuer.into(), subject.into());
        self.administer(Admin::ReinstateUser { issuer, subject }).await
    }
}
