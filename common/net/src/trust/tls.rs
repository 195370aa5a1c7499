//! TLS 1.3 for the three parties: a node, a member that calls it, and a caller that has no
//! certificate, which is a joiner with a ticket or a user with a token.
//!
//! Trust comes from the cluster's authority alone, never from a host name, so nodes can move. No
//! session is resumed, which also rules out 0-RTT and its replays.

use std::sync::Arc;
use std::time::Duration;

use foreshore_model::{Error, Result};
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{
    Resumption, WantsClientCert, verify_server_cert_signed_by_trust_anchor, verify_server_name,
};
use rustls::crypto::{CryptoProvider, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::version::TLS13;
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, PeerIncompatible, RootCertStore,
    SignatureScheme,
};

use super::certificate::{self, Fingerprint, Peer};
use super::key_exchange::{FirstChoice, client_provider, crypto_provider};
use crate::transport::{self, Mtu};

/// The host name in the certificate of every core and edge, and of nobody else.
pub(crate) const NODE_NAME: &str = "node.foreshore.internal";
const ALPN: &[u8] = b"foreshore";
/// A moment at which every certificate of the cluster is good, since all start in 1970.
const ALWAYS_VALID: UnixTime = UnixTime::since_unix_epoch(Duration::from_secs(1));

pub(crate) struct Credentials {
    pub(super) authority: CertificateDer<'static>,
    pub(super) certificate: CertificateDer<'static>,
    pub(super) key: PrivateKeyDer<'static>,
}

impl Credentials {
    pub(super) fn client(&self) -> Result<quinn::ClientConfig> {
        let tls = client_builder(self.verifier()?)?
            .with_client_auth_cert(vec![self.certificate.clone()], self.key.clone_key())
            .map_err(unusable)?;
        over_quic(tls, Mtu::Discovered)
    }

    fn verifier(&self) -> Result<PinnedAuthority> {
        let authority = certificate::fingerprint(&self.authority)?;
        let own_key = Some(certificate::fingerprint(&self.certificate)?);
        Ok(PinnedAuthority { authority, own_key, provider: client_provider() })
    }

    /// Passes a certificate from the same authority, for the same member and key.
    pub(super) fn check_successor(&self, issued: &[u8]) -> Result<()> {
        if Peer::of(issued)? != Peer::of(&self.certificate)? {
            return Err(Error::denied("the renewed certificate is another member's"));
        }
        let verified = self.members()?.verify_client_cert(&issued.into(), &[], ALWAYS_VALID);
        verified.map(drop).map_err(unusable)
    }

    fn members(&self) -> Result<Members> {
        let roots = roots(&self.authority).map_err(unusable)?;
        let verifier =
            WebPkiClientVerifier::builder_with_provider(roots, crypto_provider()).build();
        verifier.map(Members).map_err(unusable)
    }

    pub(crate) fn server(&self) -> Result<quinn::ServerConfig> {
        let verifier = Arc::new(self.members()?);
        // The authority's certificate goes too, since a joiner has only its fingerprint.
        let chain = vec![self.certificate.clone(), self.authority.clone()];
        let mut tls = rustls::ServerConfig::builder_with_provider(crypto_provider())
            .with_protocol_versions(&[&TLS13])
            .and_then(|builder| {
                builder
                    .with_client_cert_verifier(verifier)
                    .with_single_cert(chain, self.key.clone_key())
            })
            .map_err(unusable)?;
        tls.alpn_protocols = vec![ALPN.into()];
        tls.send_tls13_tickets = 0;
        let tls = QuicServerConfig::try_from(tls).map_err(unusable)?;
        Ok(quinn::ServerConfig::with_crypto(Arc::new(tls)))
    }

    /// A secret that is the same at every start, and tells nothing of the key.
    pub(crate) fn derive_secret(&self, purpose: &str) -> [u8; 32] {
        blake3::derive_key(purpose, self.key.secret_der())
    }
}

/// For one who has no certificate, and knows the authority only by its fingerprint.
pub(crate) fn without_certificate(authority: Fingerprint) -> Result<quinn::ClientConfig> {
    let verifier = PinnedAuthority { authority, own_key: None, provider: client_provider() };
    over_quic(client_builder(verifier)?.with_no_client_auth(), Mtu::Smallest)
}

/// The certificates that the peer showed and TLS verified, its own first.
pub(crate) fn chain_of(connection: &quinn::Connection) -> Vec<CertificateDer<'static>> {
    let chain = connection.peer_identity().and_then(|identity| identity.downcast().ok());
    chain.map(|chain| *chain).unwrap_or_default()
}

pub(super) fn find_authority<'a, 'der>(
    chain: &'a [CertificateDer<'der>],
    wanted: Fingerprint,
) -> Option<&'a CertificateDer<'der>> {
    chain.iter().find(|shown| certificate::fingerprint(shown) == Ok(wanted))
}

fn roots(authority: &CertificateDer<'_>) -> Result<Arc<RootCertStore>, rustls::Error> {
    let mut roots = RootCertStore::empty();
    roots.add(authority.clone())?;
    Ok(Arc::new(roots))
}

fn client_builder(
    verifier: PinnedAuthority,
) -> Result<rustls::ConfigBuilder<rustls::ClientConfig, WantsClientCert>> {
    let builder = rustls::ClientConfig::builder_with_provider(client_provider());
    let builder = builder.with_protocol_versions(&[&TLS13]).map_err(unusable)?;
    Ok(builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier)))
}

fn over_quic(mut tls: rustls::ClientConfig, mtu: Mtu) -> Result<quinn::ClientConfig> {
    tls.alpn_protocols = vec![ALPN.into()];
    tls.resumption = Resumption::disabled();
    tls.kx_selector = &FirstChoice;
    let tls = QuicClientConfig::try_from(tls).map_err(unusable)?;
    let mut config = quinn::ClientConfig::new(Arc::new(tls));
    config.transport_config(transport::for_client(mtu, false));
    Ok(config)
}

fn unusable(error: impl std::fmt::Display) -> Error {
    Error::invalid(format!("the key and certificates cannot be used together: {error}"))
}

/// Finds the authority among the certificates that a server shows, then verifies the server
/// against it in the ordinary way.
#[derive(Debug)]
struct PinnedAuthority {
    authority: Fingerprint,
    /// A node that has been offline past its certificate's end still serves its own folder.
    own_key: Option<Fingerprint>,
    provider: Arc<CryptoProvider>,
}

impl ServerCertVerifier for PinnedAuthority {
    fn verify_server_cert(
        &self,
        server: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let ca = find_authority(others, self.authority).ok_or(CertificateError::UnknownIssuer)?;
        let is_own = self.own_key.is_some_and(|own| certificate::fingerprint(server) == Ok(own));
        let now = if is_own { ALWAYS_VALID } else { now };
        // rustls's own verifier does just this, and also links a parser of revocation lists.
        let (roots, server) = (roots(ca)?, ParsedCertificate::try_from(server)?);
        let algorithms = self.provider.signature_verification_algorithms.all;
        verify_server_cert_signed_by_trust_anchor(&server, &roots, &[], now, algorithms)?;
        verify_server_name(&server, name)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(PeerIncompatible::Tls13RequiredForQuic.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        server: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let algorithms = &self.provider.signature_verification_algorithms;
        verify_tls13_signature(message, server, signature, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}

/// Checks that a caller's certificate is the cluster's, but not its dates. Whether its key is still
/// welcome is for the catalog, which says so at once, and lets a member return from any absence.
#[derive(Debug)]
struct Members(Arc<dyn ClientCertVerifier>);

impl ClientCertVerifier for Members {
    /// A joiner has no certificate yet.
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.0.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        caller: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        self.0.verify_client_cert(caller, others, ALWAYS_VALID)
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(PeerIncompatible::Tls13RequiredForQuic.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        caller: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.0.verify_tls13_signature(message, caller, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}
