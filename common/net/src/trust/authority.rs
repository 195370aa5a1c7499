use std::fmt;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use foreshore_model::catalog::Member;
use foreshore_model::{Error, Grant, Result, Role, Timestamp};
use foreshore_protocol::Secret;
use foreshore_runtime::wall_clock;
use foreshore_storage::files;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, PublicKeyData, date_time_ymd,
};
use rustls::pki_types::CertificateDer;

use super::certificate::{self, Fingerprint, cannot_sign};
use super::profile::{self, AUTHORITY, Profile, Record};
use super::tls;

pub(super) const KEY: &str = "ca.key";

/// The start of 2026. A core whose clock reads earlier is wrong, and must not issue what has expired.
const EARLIEST: Duration = Duration::from_secs(1_767_225_600);

/// A cluster's certificate authority. Its key is the cluster's identity.
pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    certificate: CertificateDer<'static>,
    pub(super) fingerprint: Fingerprint,
    /// How long the certificates that it issues are good for.
    pub certificate_life: Duration,
}

impl Authority {
    pub const DEFAULT_CERTIFICATE_LIFE: Duration = Duration::from_hours(365 * 24);

    pub fn is_in(dir: impl AsRef<Path>) -> bool {
        files::may_exist(&dir.as_ref().join(KEY))
    }

    /// Puts the [key](Self::key) of an existing cluster's authority into a folder.
    pub fn adopt(dir: impl AsRef<Path>, key: &Secret) -> Result<Self> {
        files::write_atomically(dir.as_ref().join(KEY), &key.0)?;
        Self::open_or_create(dir)
    }

    /// The private key, in PEM.
    pub fn key(&self) -> Secret {
        Secret(self.issuer.key().serialize_pem())
    }

    /// Opens the authority in a core's folder, or founds a cluster if the folder has none.
    pub fn open_or_create(dir: impl AsRef<Path>) -> Result<Self> {
        let dir = dir.as_ref();
        let (certificate_path, key_path) = (dir.join(AUTHORITY), dir.join(KEY));
        // A folder that has lost one of the two files must not quietly become another cluster.
        if !files::may_exist(&certificate_path) && !Profile::exists(dir) {
            files::create_folder(dir)?;
            let key = certificate::load_or_create_key(&key_path)?;
            certificate::save(&certificate_path, self_signed(&key)?.der())?;
        }
        let certificate = certificate::load(&certificate_path)?;
        let key = certificate::load_key(&key_path)?;
        let fingerprint = certificate::fingerprint(&certificate)?;
        if fingerprint != certificate::hash(&key.subject_public_key_info()) {
            return Err(files::damaged(&key_path, format_args!("it does not fit {AUTHORITY}")));
        }
        let issuer = Issuer::from_ca_cert_der(&certificate, key)
            .map_err(|error| files::damaged(&certificate_path, error))?;
        let certificate_life = Self::DEFAULT_CERTIFICATE_LIFE;
        Ok(Self { issuer, certificate, fingerprint, certificate_life })
    }

    /// The fingerprint of the authority's public key, in hex.
    pub fn fingerprint(&self) -> String {
        certificate::hex(self.fingerprint)
    }

    /// Certifies the key in a PKCS #10 request, ignoring all else that it asks for. Gives DER.
    pub fn issue(&self, name: &str, role: Role, signing_request: &[u8]) -> Result<Bytes> {
        let key = certificate::requested_key(signing_request)?;
        let serves = matches!(role, Role::Core | Role::Edge);
        let hosts = Vec::from_iter(serves.then(|| tls::NODE_NAME.to_owned()));
        let mut params = CertificateParams::new(hosts).map_err(cannot_sign)?;
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::OrganizationalUnitName, role.to_string());
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::ExplicitNoCa;
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        params.extended_key_usages.extend(serves.then_some(ExtendedKeyUsagePurpose::ServerAuth));

        // A device without a battery wakes up in 1970, and must still get in to learn the time.
        params.not_before = date_time_ymd(1970, 1, 1);
        let now = wall_clock().since(Timestamp::from_micros(0)).max(EARLIEST);
        params.not_after = params.not_before + now + self.certificate_life;
        params.serial_number = Some(certificate::serial_number(now).into());

        let issued = params.signed_by(&key, &self.issuer).map_err(cannot_sign)?;
        Ok(Bytes::copy_from_slice(issued.der()))
    }

    /// The profile in `dir`, which is made without a ticket on first use. It has no addresses.
    pub fn profile_for(&self, dir: impl AsRef<Path>, name: &str, role: Role) -> Result<Profile> {
        let dir = dir.as_ref();
        if Profile::exists(dir) {
            let profile = Profile::load(dir)?;
            if profile.cluster() != self.fingerprint() {
                let dir = dir.display();
                return Err(Error::invalid(format!("{dir} is enrolled in another cluster")));
            }
            // Others would refuse a certificate that ran out while this core was stopped.
            if profile.renewal_time() > wall_clock() {
                return Ok(profile);
            }
            let Member { name, role, .. } = profile.member();
            return profile.renewed(&self.issue(name, *role, &profile.signing_request()?)?);
        }
        files::create_folder(dir)?;
        let key = certificate::load_or_create_key(&dir.join(profile::KEY))?;
        let request = certificate::signing_request(&key)?;
        let grant = if role.administers() { Grant::everything() } else { Grant::default() };
        let key = certificate::fingerprint_of_key(&key);
        let member = Member::new(name.into(), role, grant, key);
        let record = Record::new(member, Vec::new(), None);
        Profile::create(dir, &self.certificate, &self.issue(name, role, &request)?, &record)
    }
}

impl fmt::Debug for Authority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Authority").field(&self.fingerprint()).finish()
    }
}

fn self_signed(key: &KeyPair) -> Result<rcgen::Certificate> {
    // With a name of its own, another cluster's certificate is reported as from an unknown authority, not as forged.
    let id = certificate::fingerprint_of_key(key);
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, format!("Foreshore cluster {id:.16}"));
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params.not_before = date_time_ymd(1970, 1, 1);
    params.self_signed(key).map_err(cannot_sign)
}
