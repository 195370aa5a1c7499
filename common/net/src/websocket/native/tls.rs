//! The TLS of `wss://` and of a proxy, which trusts the system's root certificates.
//!
//! It lets the WebSocket through networks and servers that expect HTTPS. Secrecy and the node's
//! identity do not rest on it, but on the TLS of the QUIC connection inside.

use std::sync::{Arc, LazyLock};

use foreshore_model::{Error, Result};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::ring::kx_group::{SECP256R1, SECP384R1, X25519};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio_rustls::TlsConnector;

use super::ByteStream;
use crate::trust::key_exchange::{FirstChoice, classical_provider};

static CONFIG: LazyLock<Arc<ClientConfig>> = LazyLock::new(|| {
    let (mut roots, mut provider) = (RootCertStore::empty(), classical_provider());
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    provider.kx_groups = vec![X25519, SECP256R1, SECP384R1];
    let verifier = SystemRoots { roots, algorithms: provider.signature_verification_algorithms };
    let mut config = ClientConfig::builder_with_provider(Arc::new(provider))
        .with_safe_default_protocol_versions()
        .expect("ring has suites for them")
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_no_client_auth();
    config.alpn_protocols = vec![b"http/1.1".into()];
    config.resumption = Resumption::disabled();
    config.kx_selector = &FirstChoice;
    Arc::new(config)
});

pub(super) async fn connect(
    stream: Box<dyn ByteStream>,
    host: &str,
) -> Result<Box<dyn ByteStream>> {
    let failed = |cause: &dyn std::error::Error| {
        Error::unavailable(format!(
            "TLS failed: {cause}; the certificate must name {host}, and come from an authority that \
             this system trusts or that SSL_CERT_FILE holds"
        ))
    };
    let name = ServerName::try_from(host.to_owned()).map_err(|it| failed(&it))?;
    // The first use reads hundreds of files.
    let config = tokio::task::spawn_blocking(|| CONFIG.clone()).await;
    let connector = TlsConnector::from(config.map_err(|it| failed(&it))?);
    let secured = connector.connect(name, stream).await.map_err(|it| failed(&it))?;
    Ok(Box::new(secured))
}

/// Makes the checks of rustls's own verifier, which would also link a parser of revocation lists.
#[derive(Debug)]
struct SystemRoots {
    roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for SystemRoots {
    fn verify_server_cert(
        &self,
        server: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let (server, algorithms) = (ParsedCertificate::try_from(server)?, self.algorithms.all);
        verify_server_cert_signed_by_trust_anchor(&server, &self.roots, others, now, algorithms)?;
        verify_server_name(&server, name)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        server: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, server, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        server: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, server, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
