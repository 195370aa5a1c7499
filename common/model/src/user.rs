//! Users, who sign in with a JSON Web Token from an identity provider.
//!
//! A user has no entry in the catalog. The catalog has the [`Issuer`], with its public keys and a
//! template of a grant, and each node works out a user's [`Member`] from those and the token's
//! claims. A user's name is `ISSUER:SUBJECT`. No member's name has a colon, so whatever is kept by
//! name is kept apart for members, and for the users of each issuer.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::catalog::Member;
use crate::scope::Extent;
use crate::{Claims, Error, FilteredScopes, Grant, Result, Role, Scope, Scopes, Timestamp, limits};

const SEPARATOR: char = ':';

/// The name of the user that the issuer named `issuer` knows as `subject`.
pub fn name(issuer: &str, subject: &str) -> String {
    format!("{issuer}{SEPARATOR}{subject}")
}

/// Whether this is a user's name, and not a member's.
pub fn is_name(name: &str) -> bool {
    name.contains(SEPARATOR)
}

/// Refuses a subject that could not be shown as part of a name.
pub fn check_subject(subject: &str) -> Result<()> {
    limits::SUBJECT.check(subject.len())?;
    if subject.is_empty() || subject.contains(char::is_control) {
        return Err(Error::invalid("the subject is empty, or has a control character"));
    }
    Ok(())
}

/// The text of a JSON Web Token. Its `Debug` form leaves the text out.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Jwt(Arc<String>);

impl Jwt {
    /// White space around the token is dropped. Only a node checks the rest.
    pub fn new(text: impl AsRef<str>) -> Self {
        Self(Arc::new(text.as_ref().trim().to_owned()))
    }

    /// The token, which is a secret.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Jwt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<token>")
    }
}

/// What a user's token has said.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User {
    /// The issuer's name in the catalog.
    pub issuer: String,
    /// A JSON object.
    pub claims: Arc<str>,
    /// For passing a request on. None where it is not at hand, as when a delayed task runs.
    pub token: Option<Jwt>,
}

/// A node's answer to a token that it has accepted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SignedIn {
    /// The user's name, role and grant at that node.
    pub member: Member,
    /// A JSON object.
    pub claims: String,
    /// By the core's clock.
    pub expires_at: Timestamp,
}

/// One of an issuer's public keys.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublicKey {
    /// Its `kid`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// It serves one algorithm and no other.
    pub material: KeyMaterial,
}

/// A key's numbers, each in URL-safe base64 under its name in a JSON Web Key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "RFC 7518 and RFC 8037 define the names")]
pub enum KeyMaterial {
    #[serde(rename = "RS256")]
    Rs256 { n: String, e: String },
    #[serde(rename = "ES256")]
    Es256 { x: String, y: String },
    #[serde(rename = "EdDSA")]
    EdDsa { x: String },
}

impl KeyMaterial {
    /// The `alg` of the tokens that it signs.
    pub fn algorithm(&self) -> &'static str {
        match self {
            Self::Rs256 { .. } => "RS256",
            Self::Es256 { .. } => "ES256",
            Self::EdDsa { .. } => "EdDSA",
        }
    }
}

/// Where the leader gets an issuer's keys.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KeySource {
    /// From the `jwks_uri` in the provider's OpenID Connect discovery document.
    Discovery,
    /// From the JWKS at this URL.
    Url(String),
    /// Nowhere. They were given when the issuer was added.
    Fixed,
}

/// An identity provider to trust. Its keys are found by discovery, unless told otherwise.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct NewIssuer {
    /// It starts the name of each of its users.
    pub name: String,
    /// Exactly the `iss` of its tokens.
    pub issuer: String,
    /// What the `aud` of a token must be, or hold.
    pub audience: String,
    /// Where to fetch its keys.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub jwks_url: Option<String>,
    /// Its keys, as the JSON of a JWKS. Nothing is then fetched.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub jwks: Option<String>,
    /// What each user may do. In its scopes and filters, `{CLAIM}` stands for a claim.
    #[serde(default)]
    pub grant: Grant,
}

impl NewIssuer {
    /// An issuer whose keys are found by discovery.
    pub fn new(
        name: impl Into<String>,
        issuer: impl Into<String>,
        audience: impl Into<String>,
        grant: Grant,
    ) -> Self {
        let (name, issuer, audience) = (name.into(), issuer.into(), audience.into());
        Self { name, issuer, audience, jwks_url: None, jwks: None, grant }
    }

    /// Has the keys fetched from this URL.
    pub fn jwks_url(self, url: impl Into<String>) -> Self {
        Self { jwks_url: Some(url.into()), ..self }
    }

    /// Gives the keys, as the JSON of a JWKS.
    pub fn jwks(self, json: impl Into<String>) -> Self {
        Self { jwks: Some(json.into()), ..self }
    }

    /// Checks all but the keys and the URLs, and says where the keys come from.
    #[doc(hidden)]
    pub fn validate(&self) -> Result<KeySource> {
        limits::check_name("issuer", &self.name)?;
        for (what, text) in [("issuer", &self.issuer), ("audience", &self.audience)] {
            limits::URL.check(text.len()).map_err(|error| error.context(what))?;
            if text.is_empty() {
                return Err(Error::invalid(format!("the {what} is empty")));
            }
        }
        self.grant.validate_template()?;
        match (&self.jwks_url, &self.jwks) {
            (None, None) => Ok(KeySource::Discovery),
            (Some(url), None) => Ok(KeySource::Url(url.clone())),
            (None, Some(_)) => Ok(KeySource::Fixed),
            (Some(_), Some(_)) => Err(Error::invalid("give a JWKS or its URL, and not both")),
        }
    }
}

/// An identity provider whose tokens the cluster accepts. It is an entry of the catalog.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Issuer {
    /// Unique among issuers.
    pub name: String,
    /// The `iss` of its tokens. It never changes.
    pub issuer: String,
    /// What the `aud` of a token must be, or hold.
    pub audience: String,
    /// An edge is not told a URL, which may hold a secret.
    pub source: KeySource,
    /// As they were last fetched or given.
    pub keys: Vec<PublicKey>,
    /// What each user may do. In its scopes and filters, `{CLAIM}` stands for a claim.
    pub grant: Grant,
    /// The subjects that are shut out, each under its [fingerprint](Self::fingerprint). An edge is
    /// told only the fingerprints.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub revoked: BTreeMap<String, String>,
}

impl Issuer {
    /// It stands for a user as that of a key does for a member. It has the provider in it, since an
    /// issuer's name can be given out again.
    pub fn fingerprint(&self, subject: &str) -> String {
        let mut hasher = blake3::Hasher::new_derive_key("foreshore user");
        for part in [self.name.as_str(), self.issuer.as_str(), subject] {
            hasher.update(&(part.len() as u64).to_le_bytes()).update(part.as_bytes());
        }
        format!("user:{}", &hasher.finalize().to_hex()[..32])
    }

    /// The user with these claims, as this issuer now has it. The caller has checked the token's
    /// signature and its times.
    pub fn member(&self, role: Role, user: Arc<User>) -> Result<Member> {
        let claims: Claims = serde_json::from_str(&user.claims)
            .map_err(|_| Error::denied("the token's claims are not a JSON object"))?;
        let text = |claim: &str| claims.get(claim).and_then(serde_json::Value::as_str);
        let subject = text("sub").ok_or_else(|| Error::denied("the token has no `sub`"))?;
        check_subject(subject).map_err(unusable)?;
        if !self.accepts(&claims) {
            return Err(Error::denied(format!(
                "issuer {:?} does not take tokens with this `iss` and `aud`",
                self.name
            )));
        }
        let (name, key) = (name(&self.name, subject), self.fingerprint(subject));
        if self.revoked.contains_key(&key) {
            return Err(Error::denied(format!("user {name:?} was revoked by an administrator")));
        }
        let grant = self.grant.for_claims(&claims).map_err(unusable)?;
        Ok(Member { user: Some(user), ..Member::new(name, role, grant, key) })
    }

    /// Whether a token's `iss` and `aud` are this issuer's.
    pub fn accepts(&self, claims: &Claims) -> bool {
        let is_ours = |audience: &serde_json::Value| audience.as_str() == Some(&*self.audience);
        claims.get("iss").and_then(serde_json::Value::as_str) == Some(&*self.issuer)
            && claims.get("aud").is_some_and(|audience| match audience.as_array() {
                Some(several) => several.iter().any(is_ours),
                None => is_ours(audience),
            })
    }

    /// What an edge with this grant needs in order to serve the users, and no more.
    #[doc(hidden)]
    #[must_use]
    pub fn for_edge(&self, grant: &Grant) -> Self {
        let mut narrowed = self.clone();
        let Grant { read, write, call, read_where, write_where } = &mut narrowed.grant;
        keep_overlapping((read, read_where), &grant.readable().bounds());
        keep_overlapping((write, write_where), &grant.writable().bounds());
        if !self.grant.calls_every_plugin() {
            call.retain(|plugin| grant.may_call(plugin));
        }
        if let KeySource::Url(url) = &mut narrowed.source {
            url.clear();
        }
        narrowed.revoked.values_mut().for_each(String::clear);
        narrowed
    }
}

/// Drops the scopes of a template that no claims could make overlap `bounds`.
fn keep_overlapping((whole, filtered): (&mut Scopes, &mut FilteredScopes), bounds: &Scopes) {
    let may_overlap = |scope: &Scope| {
        let widest = match scope.prefix().split_once('{') {
            Some((fixed, _)) => Scope::new(scope.ns(), fixed).with_extent(Extent::Prefix),
            None => scope.clone(),
        };
        !bounds.intersection(&Scopes::only(widest)).is_empty()
    };
    *whole = whole.iter().filter(|scope| may_overlap(scope)).cloned().collect();
    *filtered = filtered.iter().filter(|part| may_overlap(part.scope())).cloned().collect();
}

fn unusable(cause: Error) -> Error {
    Error::denied(format!("the token's claims cannot be used: {cause}"))
}

/// An issuer, and how its keys and its users' edges are doing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IssuerStatus {
    /// Its entry in the catalog.
    pub issuer: Issuer,
    /// Why the leader's last fetch of its keys failed, if it did.
    pub problem: Option<String>,
    /// The users whose edges are reporting.
    pub users: UserCounts,
}

/// One issuer's users that have an edge whose reports are arriving. A user with several edges counts
/// once, by the latest report.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct UserCounts {
    /// How many have a lag of at most a second.
    pub level: u64,
    /// How many have a greater lag, or one that is not known.
    pub behind: u64,
    /// The entries in their outboxes.
    pub pending: u64,
    /// The entries on their rejected lists.
    pub rejected: u64,
}
