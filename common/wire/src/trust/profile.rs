use std::fmt;
use std::path::Path;
use std::sync::Arc;

use foreshore_model::catalog::Member;
use foreshore_model::{Error, Result};
use serde::{Deserialize, Serialize};

use super::tls::Credentials;
use super::{authority, certificate};
use crate::files;

pub(super) const KEY: &str = "member.key";
const CERTIFICATE: &str = "member.pem";
/// Written last: a folder is enrolled once it has this file.
const RECORD: &str = "profile.json";
const FORMAT: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Record {
    format: u32,
    member: Member,
    pub(super) addresses: Vec<String>,
    /// The hash of the secret that was redeemed.
    pub(super) ticket: Option<String>,
}

impl Record {
    pub(super) fn new(member: Member, addresses: Vec<String>, ticket: Option<String>) -> Self {
        Self { format: FORMAT, member, addresses, ticket }
    }

    pub(super) fn save(&self, dir: &Path) -> Result<()> {
        files::write_json(&dir.join(RECORD), self)
    }
}

/// A member's identity, loaded from the folder that holds its key and certificate.
#[derive(Clone)]
pub struct Profile(Arc<Loaded>);

struct Loaded {
    record: Record,
    cluster: String,
    credentials: Credentials,
    client: quinn::ClientConfig,
}

impl Profile {
    /// Whether `dir` has been enrolled.
    pub fn exists(dir: impl AsRef<Path>) -> bool {
        dir.as_ref().join(RECORD).exists()
    }

    pub fn load(dir: impl AsRef<Path>) -> Result<Self> {
        let dir = dir.as_ref();
        let record = files::read_json(&dir.join(RECORD), FORMAT)?.ok_or_else(|| {
            Error::invalid(format!(
                "{dir} is not a profile or a node's data folder; get a ticket from `foreshore \
                 invite`, then run `foreshore login TICKET --node {dir}`",
                dir = dir.display()
            ))
        })?;
        let credentials = Credentials {
            authority: certificate::load(&dir.join(authority::CERTIFICATE))?,
            certificate: certificate::load(&dir.join(CERTIFICATE))?,
            key: certificate::load_key(&dir.join(KEY))?.into(),
        };
        let cluster = certificate::hex(certificate::fingerprint(&credentials.authority)?);
        let client = credentials.client().map_err(|error| error.context(dir.display()))?;
        Ok(Self(Arc::new(Loaded { record, cluster, credentials, client })))
    }

    /// Completes a folder that already has its key.
    pub(super) fn create(dir: &Path, ca: &[u8], issued: &[u8], record: &Record) -> Result<Self> {
        certificate::save(&dir.join(authority::CERTIFICATE), ca)?;
        certificate::save(&dir.join(CERTIFICATE), issued)?;
        record.save(dir)?;
        Self::load(dir)
    }

    /// The member as it was enrolled. Its grant may have changed since.
    pub fn member(&self) -> &Member {
        &self.0.record.member
    }

    /// Where the cluster was to be found at enrolment.
    pub fn addresses(&self) -> &[String] {
        &self.0.record.addresses
    }

    /// The fingerprint of the cluster's authority, in hex.
    pub fn cluster(&self) -> &str {
        &self.0.cluster
    }

    /// What a [`crate::Client`] connects with, for those who need a bare QUIC connection. Every
    /// node answers to the name `node.foreshore.internal`.
    pub fn client_config(&self) -> quinn::ClientConfig {
        self.0.client.clone()
    }

    pub(super) fn record(&self) -> &Record {
        &self.0.record
    }

    pub(crate) fn credentials(&self) -> &Credentials {
        &self.0.credentials
    }
}

impl fmt::Debug for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Profile")
            .field("member", self.member())
            .field("addresses", &self.addresses())
            .finish_non_exhaustive()
    }
}
