//! The attempts at administering issuers, and at the requests that users' tokens bring.

use foreshore::Grant;
use foreshore::admin::Admin;
use foreshore::feed::{MemberClass, Members};
use foreshore::user::{Jwt, NewIssuer};
use foreshore_protocol::Request;

use super::attempts::{Attempt, Cell, follow, says, then};
use super::stage::{EntryPoint, ISSUER, Region};

impl Cell<'_> {
    fn new_issuer(&self) -> NewIssuer {
        let (name, provider) = (self.name(), &self.stage.provider);
        NewIssuer::new(&name, provider.url(), &name, Grant::default()).jwks(provider.jwks())
    }

    pub async fn add_issuer(&self) -> Attempt {
        self.change(Admin::AddIssuer { issuer: self.new_issuer(), keys: Vec::new() })
    }

    pub async fn remove_issuer(&self) -> Attempt {
        let admin = &self.stage.cluster().admin;
        self.prepare(async { admin.add_issuer(self.new_issuer()).await.unwrap() }).await;
        self.change(Admin::RemoveIssuer { name: self.name() })
    }

    pub async fn revoke_user(&self) -> Attempt {
        let revoke = self.change(Admin::RevokeUser { issuer: ISSUER.into(), subject: self.name() });
        then(revoke.request, EntryPoint::Leader, Request::Issuers, self.name())
    }

    pub async fn reinstate_user(&self) -> Attempt {
        let (admin, subject) = (&self.stage.cluster().admin, self.name());
        self.prepare(async { admin.revoke_user(ISSUER, &subject).await.unwrap() }).await;
        says(
            self.change(Admin::ReinstateUser { issuer: ISSUER.into(), subject }).request,
            "position",
        )
    }

    pub async fn issuers(&self) -> Attempt {
        says(Request::Issuers, Region::Far.canary("subject"))
    }

    pub async fn refresh_keys(&self) -> Attempt {
        says(Request::RefreshKeys { issuer: ISSUER.into() }, "position")
    }

    pub async fn renew_token(&self) -> Attempt {
        let token = self.stage.provider.token(&self.holder.to_string());
        says(Request::RenewToken(Jwt::new(token)), "signed_in")
    }

    pub async fn renew_token_of_another(&self) -> Attempt {
        says(Request::RenewToken(Jwt::new(self.stage.provider.token("another"))), "signed_in")
    }

    /// Such an edge is sent the issuers, unless it is a user's.
    pub async fn follow_serving_all_clients(&self) -> Attempt {
        let mut attempt = follow(None, None);
        let Request::Follow(asked) = &mut attempt.request else { panic!("it asks for a feed") };
        asked.members = Members::new(MemberClass::Clients, None::<String>);
        attempt
    }
}
