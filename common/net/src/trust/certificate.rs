//! Keys and certificates: what they say, and how they are kept in files.

use std::fmt::Display;
use std::path::Path;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use foreshore_model::{Error, Result, Role, Timestamp};
use foreshore_storage::files;
use rcgen::{CertificateParams, CertificateSigningRequestParams, KeyPair, PublicKeyData};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::server::ParsedCertificate;
use x509_parser::asn1_rs::Any;
use x509_parser::prelude::{FromDer, Validity, X509Name};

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
        let Fields { subject, key, .. } = parse(certificate)?;
        let name = subject.iter_common_name().find_map(|name| name.as_str().ok());
        let unit = subject.iter_organizational_unit().find_map(|unit| unit.as_str().ok());
        let role = [Role::Client, Role::Edge, Role::Core, Role::Admin]
            .into_iter()
            .find(|role| unit == Some(&role.to_string()));
        let (Some(name), Some(role)) = (name, role) else {
            return Err(Error::denied("the certificate does not give a member's name and role"));
        };
        Ok(Self { name: name.into(), role, key: hex(key) })
    }
}

/// The fingerprint of the key in a PKCS #10 request, after checking that the key signed it.
pub fn key_fingerprint(signing_request: &[u8]) -> Result<String> {
    Ok(hex(hash(&requested_key(signing_request)?.subject_public_key_info())))
}

pub(super) fn fingerprint_of_key(key: &KeyPair) -> String {
    hex(hash(&key.subject_public_key_info()))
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
    let Fields { serial_number, validity, .. } = parse(certificate)?;
    let seconds = serial_number.iter().rev().skip(8).rev();
    let issued = seconds.fold(0, |sum: i64, byte| sum << 8 | i64::from(*byte));
    let life = validity.not_after.timestamp().saturating_sub(issued);
    Ok(Timestamp::from_micros(issued.saturating_add(life / 3).saturating_mul(1_000_000)))
}

/// The BLAKE3 hash of a public key, as a DER `SubjectPublicKeyInfo`.
pub(crate) type Fingerprint = [u8; blake3::OUT_LEN];

pub(super) fn fingerprint(certificate: &[u8]) -> Result<Fingerprint> {
    Ok(parse(certificate)?.key)
}

pub(super) fn hash(public_key: &[u8]) -> Fingerprint {
    blake3::hash(public_key).into()
}

pub(super) fn hex(fingerprint: Fingerprint) -> String {
    blake3::Hash::from(fingerprint).to_string()
}

/// What Foreshore reads of a certificate.
struct Fields<'a> {
    serial_number: &'a [u8],
    validity: Validity,
    subject: X509Name<'a>,
    key: Fingerprint,
}

/// The key comes from the parser that TLS verifies with, so the two cannot disagree about it. That
/// parser hides the other fields. They are read one by one, since `x509_parser`'s reader of whole
/// certificates would add its code for every kind of extension to each client.
fn parse(certificate: &[u8]) -> Result<Fields<'_>> {
    let invalid =
        |why: &dyn Display| Error::invalid(format!("the certificate is not valid: {why}"));
    let der = CertificateDer::from(certificate);
    let parsed = ParsedCertificate::try_from(&der).map_err(|why| invalid(&why))?;
    read_fields(certificate, hash(&parsed.subject_public_key_info()))
        .ok_or_else(|| invalid(&"its dates or its subject cannot be read"))
}

/// The fields are in the order of RFC 5280, section 4.1.
fn read_fields(certificate: &[u8], key: Fingerprint) -> Option<Fields<'_>> {
    let element = |der| Any::from_der(der).ok().map(|(rest, it)| (rest, it.data));
    let (_, certificate) = element(certificate)?;
    let (_, signed) = element(certificate)?;
    let (rest, _version) = element(signed)?;
    let (rest, serial_number) = element(rest)?;
    let (rest, _algorithm) = element(rest)?;
    let (rest, _issuer) = element(rest)?;
    let (rest, validity) = Validity::from_der(rest).ok()?;
    let (_, subject) = X509Name::from_der(rest).ok()?;
    Some(Fields { serial_number, validity, subject, key })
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
    let key = new_key()?;
    files::write_atomically(path, key.serialize_pem())?;
    Ok(key)
}

/// rcgen's default is P-384, for which ring has no fast arithmetic.
pub(super) fn new_key() -> Result<KeyPair> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).map_err(cannot_sign)
}

fn missing(path: &Path) -> Error {
    Error::invalid(format!("{} is missing; restore it from a copy of the folder", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Authority;

    #[test]
    fn a_new_key_is_of_the_documented_curve() {
        let dir = tempfile::tempdir().unwrap();
        let key = load_or_create_key(&dir.path().join("key")).unwrap();
        assert_eq!(key.algorithm(), &rcgen::PKCS_ECDSA_P256_SHA256);
    }

    #[test]
    fn fields_are_those_of_the_whole_certificate_and_a_cut_one_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        let authority = Authority::open_or_create(dir.path()).unwrap();
        let request = signing_request(&KeyPair::generate().unwrap()).unwrap();
        let issued = authority.issue("till", Role::Edge, &request).unwrap();

        let (_, whole) = x509_parser::parse_x509_certificate(&issued).unwrap();
        let fields = parse(&issued).unwrap();
        assert_eq!(fields.serial_number, whole.raw_serial());
        assert_eq!(&fields.validity, whole.validity());
        assert_eq!(&fields.subject, whole.subject());
        assert_eq!(fields.key, hash(whole.public_key().raw));
        assert!((0..issued.len()).all(|len| parse(&issued[..len]).is_err()));
    }
}
