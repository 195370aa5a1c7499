//! The options of bearer tokens.

use std::time::Duration;

use foreshore_model::admin::{NewToken, ReplaceToken};
#[cfg(feature = "flags")]
use foreshore_model::units::parse_duration;
use foreshore_model::{Grant, Role};

use super::params::TokenLifetime;

options! {
    pub struct TokenOptions {
        /// How long the token lasts, or `never` [default: 90d]
        #[arg(value_name = "DURATION|never")]
        expires: Option<TokenLifetime>,
    }

    pub struct ManageOption {
        /// Let an admin's token change members, issuers and namespaces too; no edge accepts it
        manage: bool,
    }

    pub struct OverlapOption {
        /// How long the tokens that are replaced go on working; 0 ends them at once [default: 1d]
        #[arg(value_name = "DURATION", value_parser = parse_duration)]
        overlap: Option<Duration>,
    }
}

impl TokenOptions {
    pub fn token(
        self,
        name: String,
        role: Role,
        grant: Grant,
        shared_grant: Option<String>,
    ) -> NewToken {
        let mut new = NewToken::new(name, role, grant);
        new.shared_grant = shared_grant;
        new.expires = self.expires.map_or(new.expires, |given| given.0);
        new
    }

    pub fn replacement(self, name: String, given: OverlapOption) -> ReplaceToken {
        let mut replace = ReplaceToken::new(name);
        replace.expires = self.expires.map_or(replace.expires, |given| given.0);
        replace.overlap = given.overlap.unwrap_or(replace.overlap);
        replace
    }
}
