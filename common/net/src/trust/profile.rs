use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::catalog::Member;
use foreshore_model::cluster::NodeUrls;
use foreshore_model::{Error, Result, Timestamp};
use foreshore_storage::{files, fs};
use serde::{Deserialize, Serialize};

use super::certificate;
use super::tls::Credentials;

pub(super) const KEY: &str = "member.key";
const CERTIFICATE: &str = "member.pem";
/// The certificate of the cluster's authority.
pub(super) const AUTHORITY: &str = "ca.pem";
/// Written last: a folder is enrolled once it has this file.
const RECORD: &str = "profile.json";
/// The addresses of the record on one line, and then each core that they led to.
const CORES: &str = "cores";
/// On each line, a node's address and a WebSocket URL that it was last known to have.
const URLS: &str = "urls";
const FORMAT: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Record {
    format: u32,
    member: Member,
    pub(super) addresses: Vec<String>,
    /// The ticket's.
    #[serde(default, skip_serializing_if = "NodeUrls::is_empty")]
    pub(super) urls: NodeUrls,
    /// The hash of the secret that was redeemed.
    pub(super) ticket: Option<String>,
}

impl Record {
    pub(super) fn new(member: Member, addresses: Vec<String>, ticket: Option<String>) -> Self {
        Self { format: FORMAT, member, addresses, urls: NodeUrls::default(), ticket }
    }

    pub(super) fn save(&self, dir: &Path) -> Result<()> {
        files::write_json(&dir.join(RECORD), self)
    }
}

/// A member's identity, loaded from the folder that holds its key and certificate.
#[derive(Clone)]
pub struct Profile(Arc<Loaded>);

struct Loaded {
    /// None for a profile that was [enrolled in memory](Profile::enrol_in_memory).
    dir: Option<PathBuf>,
    renewal_time: Timestamp,
    record: Record,
    cluster: String,
    credentials: Credentials,
    client: quinn::ClientConfig,
}

impl Profile {
    /// Whether `dir` has been enrolled.
    pub fn exists(dir: impl AsRef<Path>) -> bool {
        files::may_exist(&dir.as_ref().join(RECORD))
    }

    pub fn load(dir: impl AsRef<Path>) -> Result<Self> {
        Self::load_from(dir.as_ref())
    }

    /// Not generic, or each crate that loads a profile would have its own JSON parser.
    fn load_from(dir: &Path) -> Result<Self> {
        let record = files::read_json(&dir.join(RECORD), FORMAT)?.ok_or_else(|| {
            Error::invalid(format!(
                "{dir} is not a profile or a node's data folder; get a ticket from `foreshore \
                 invite`, then run `foreshore login TICKET --node {dir}`",
                dir = dir.display()
            ))
        })?;
        let credentials = Credentials {
            authority: certificate::load(&dir.join(AUTHORITY))?,
            certificate: certificate::load(&dir.join(CERTIFICATE))?,
            key: certificate::load_key(&dir.join(KEY))?.into(),
        };
        Self::new(Some(dir.into()), credentials, record)
            .map_err(|error| error.context(dir.display()))
    }

    pub(super) fn new(
        dir: Option<PathBuf>,
        credentials: Credentials,
        record: Record,
    ) -> Result<Self> {
        let cluster = certificate::hex(certificate::fingerprint(&credentials.authority)?);
        let client = credentials.client()?;
        let renewal_time = certificate::renewal_time(&credentials.certificate)?;
        Ok(Self(Arc::new(Loaded { dir, renewal_time, record, cluster, credentials, client })))
    }

    fn dir(&self) -> Result<&Path> {
        self.0.dir.as_deref().ok_or_else(|| Error::invalid("this profile has no folder"))
    }

    /// Completes a folder that already has its key.
    pub(super) fn create(dir: &Path, ca: &[u8], issued: &[u8], record: &Record) -> Result<Self> {
        certificate::save(&dir.join(AUTHORITY), ca)?;
        certificate::save(&dir.join(CERTIFICATE), issued)?;
        record.save(dir)?;
        Self::load(dir)
    }

    /// When its certificate should be replaced.
    pub fn renewal_time(&self) -> Timestamp {
        self.0.renewal_time
    }

    /// Asks for a certificate for the key that it has.
    pub fn signing_request(&self) -> Result<Bytes> {
        certificate::signing_request(&certificate::load_key(&self.dir()?.join(KEY))?)
            .map(Into::into)
    }

    /// The new certificate may have come by way of a relay, so it is checked before it is kept.
    pub(crate) fn renewed(&self, issued: &[u8]) -> Result<Self> {
        self.0.credentials.check_successor(issued)?;
        certificate::save(&self.dir()?.join(CERTIFICATE), issued)?;
        Self::load(self.dir()?)
    }

    /// Whether it redeemed a ticket, as every member does but the core that founds a cluster.
    pub fn was_invited(&self) -> bool {
        self.0.record.ticket.is_some()
    }

    /// The cores that a client was last told of, and then where it enrolled.
    pub(crate) fn known_addresses(&self) -> Vec<String> {
        let Some(dir) = &self.0.dir else { return self.addresses().to_vec() };
        let saved = fs::read_to_string(dir.join(CORES)).unwrap_or_default();
        let mut addresses = Vec::from_iter(saved.lines().map(String::from));
        // The profile has been pointed elsewhere since.
        if addresses.drain(..addresses.len().min(1)).next() != Some(self.addresses().join(" ")) {
            return self.addresses().to_vec();
        }
        let others = self.addresses().iter().filter(|it| !addresses.contains(it)).cloned();
        addresses.extend(others.collect::<Vec<_>>());
        addresses
    }

    /// A folder that cannot be written only costs the next start some time.
    pub(crate) fn remember_cores(&self, cores: &[String]) {
        if let Some(dir) = &self.0.dir
            && !self.known_addresses().starts_with(cores)
        {
            let text = format!("{}\n{}\n", self.addresses().join(" "), cores.join("\n"));
            files::write_atomically(dir.join(CORES), text).ok();
        }
    }

    pub(crate) fn record_urls(&self) -> &NodeUrls {
        &self.0.record.urls
    }

    pub(crate) fn learned_urls(&self) -> NodeUrls {
        let saved =
            self.0.dir.as_ref().and_then(|dir| files::read_if_there(&dir.join(URLS)).ok()?);
        let (saved, mut urls) = (saved.unwrap_or_default(), NodeUrls::default());
        for (address, url) in
            String::from_utf8_lossy(&saved).lines().filter_map(|it| it.split_once(' '))
        {
            urls.add(address, url);
        }
        urls
    }

    /// A folder that cannot be written leaves the next start with the ticket's URLs.
    pub(crate) fn remember_urls(&self, urls: &NodeUrls) {
        if let Some(dir) = &self.0.dir {
            let lines = urls.iter().flat_map(|(address, url)| [address, " ", url, "\n"]);
            files::write_atomically(dir.join(URLS), String::from_iter(lines)).ok();
        }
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
