//! Keys and certificates: what they say, and how they are kept in files.

use std::path::Path;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use foreshore_model::{Error, Result, Role, Timestamp};
use foreshore_storage::files;
use rcgen::{CertificateParams, CertificateSigningRequestParams, KeyPair, PublicKeyData};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use x509_parser::certificate::X509Certificate;

/// Who a certificate says its holder is. Whether that member is still welcome is for the catalog.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    pub name: String,
    pub role: Role,
    /// The fingerprint of its public key.
    pub key: String,
}

impl Peer {
    /// The subject's common name is the member's name, and its organisational unit the role.
    pub(crate) fn of(certificate: &[u8]) -> Result<Self> {
        let certificate = parse(certificate)?;
        let subject = certificate.subject();
        let name = subject.iter_common_name().find_map(|name| name.as_str().ok());
        let unit = subject.iter_organizational_unit().find_map(|unit| unit.as_str().ok());
        let role = [Role::Client, Role::Edge, Role::Core, Role::Admin]
            .into_iter()
            .find(|role| unit == Some(&role.to_string()));
        let (Some(name), Some(role)) = (name, role) else {
            return Err(Error::denied("the certificate does not give a member's name and role"));
        };
        Ok(Self { name: name.into(), role, key: hex(hash(certificate.public_key().raw)) })
    }
}

/// The fingerprint of the key in a PKCS #10 request, after checking that the key signed it.
pub fn key_fingerprint(signing_request: &[u8]) -> Result<String> {
    Ok(hex(hash(&requested_key(signing_request)?.subject_public_key_info())))
}

pub(super) fn requested_key(signing_request: &[u8]) -> Result<rcgen::PublicKey> {
    match CertificateSigningRequestParams::from_der(&signing_request.into()) {
        Ok(request) => Ok(request.public_key),
        Err(error) => Err(Error::invalid(format!("the signing request is not valid: {error}"))),
    }
}

pub(super) fn signing_request(key: &KeyPair) -> Result<Vec<u8>> {
    let request = CertificateParams::default().serialize_request(key).map_err(cannot_sign)?;
    Ok(request.der().to_vec())
}

/// Every certificate is valid from 1970, so its serial number says when it was issued: seconds, and
/// then eight random bytes.
pub(super) fn serial_number(issued: Duration) -> Vec<u8> {
    [issued.as_secs().to_be_bytes(), rand::random()].concat()
}

/// A third of the way through its life, so that a node can be away for most of it.
pub(super) fn renewal_time(certificate: &[u8]) -> Result<Timestamp> {
    let certificate = parse(certificate)?;
    let seconds = certificate.raw_serial().iter().rev().skip(8).rev();
    let issued = seconds.fold(0, |sum: i64, byte| sum << 8 | i64::from(*byte));
    let life = certificate.validity().not_after.timestamp().saturating_sub(issued);
    Ok(Timestamp::from_micros(issued.saturating_add(life / 3).saturating_mul(1_000_000)))
}

/// The BLAKE3 hash of a public key, as a DER `SubjectPublicKeyInfo`.
pub(super) type Fingerprint = [u8; blake3::OUT_LEN];

pub(super) fn fingerprint(certificate: &[u8]) -> Result<Fingerprint> {
    Ok(hash(parse(certificate)?.public_key().raw))
}

pub(super) fn hash(public_key: &[u8]) -> Fingerprint {
    blake3::hash(public_key).into()
}

pub(super) fn hex(fingerprint: Fingerprint) -> String {
    blake3::Hash::from(fingerprint).to_string()
}

fn parse(certificate: &[u8]) -> Result<X509Certificate<'_>> {
    match x509_parser::parse_x509_certificate(certificate) {
        Ok((_, certificate)) => Ok(certificate),
        Err(error) => Err(Error::invalid(format!("the certificate is not valid: {error}"))),
    }
}

pub(super) fn cannot_sign(error: rcgen::Error) -> Error {
    Error::internal(format!("cannot make a key or certificate: {error}"))
}

pub(super) fn load(path: &Path) -> Result<CertificateDer<'static>> {
    let pem = files::read_if_there(path)?.ok_or_else(|| missing(path))?;
    let certificate = CertificateDer::from_pem_slice(&pem).ok().filter(|der| parse(der).is_ok());
    certificate.ok_or_else(|| files::damaged(path, "it holds no certificate"))
}

pub(super) fn save(path: &Path, certificate: &[u8]) -> Result<()> {
    let mut pem = String::from("-----BEGIN CERTIFICATE-----\n");
    for line in certificate.chunks(48) {
        STANDARD.encode_string(line, &mut pem);
        pem.push('\n');
    }
    files::write_atomically(path, pem + "-----END CERTIFICATE-----\n")
}

pub(super) fn load_key(path: &Path) -> Result<KeyPair> {
    let pem = files::read_if_there(path)?.ok_or_else(|| missing(path))?;
    KeyPair::from_pem(&String::from_utf8_lossy(&pem))
        .map_err(|_| files::damaged(path, "it holds no private key"))
}

/// A new key is on disk before anyone can have heard of it.
pub(super) fn load_or_create_key(path: &Path) -> Result<KeyPair> {
    if files::may_exist(path) {
        return load_key(path);
    }
    let key = KeyPair::generate().map_err(cannot_sign)?;
    files::write_atomically(path, key.serialize_pem())?;
    Ok(key)
}

fn missing(path: &Path) -> Error {
    Error::invalid(format!("{} is missing; restore it from a copy of the folder", path.display()))
}
