//! Where an issuer's keys come from, over HTTP and in Python.
//!
//! The command takes `--jwks FILE|URL` for both. These never name a file, since a node must not read
//! one of its own at a caller's word.

use foreshore_model::user::NewIssuer;

use super::params::JsonText;

crate::parameters! {
    pub struct KeyOptions {
        /// The issuer's keys, as a JWKS. Nothing is then fetched
        jwks: Option<JsonText> [not jwks_url],
        /// Where the leader fetches its keys [default: from the issuer's discovery document]
        jwks_url: Option<String>,
    }
}

impl KeyOptions {
    pub fn apply(self, issuer: NewIssuer) -> NewIssuer {
        NewIssuer { jwks: self.jwks.map(|json| json.0), jwks_url: self.jwks_url, ..issuer }
    }
}
