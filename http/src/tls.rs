//! The port's certificate, which is read again whenever its files are replaced.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use foreshore_model::{Error, Result};
use foreshore_net::crypto_provider;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;

/// Both are in PEM.
#[derive(Clone, Debug)]
pub struct TlsFiles {
    /// The server's certificate, and then any intermediate ones.
    pub certificate: PathBuf,
    pub key: PathBuf,
}

pub(crate) struct Tls {
    files: TlsFiles,
    modified: [Option<SystemTime>; 2],
    acceptor: TlsAcceptor,
}

impl Tls {
    pub fn load(files: TlsFiles) -> Result<Self> {
        Ok(Self { modified: files.modified(), acceptor: files.read()?, files })
    }

    /// While one file has been replaced and the other has not, the old pair serves on.
    pub fn acceptor(&mut self) -> TlsAcceptor {
        let modified = self.files.modified();
        if std::mem::replace(&mut self.modified, modified) != modified {
            match self.files.read() {
                Ok(acceptor) => self.acceptor = acceptor,
                Err(error) => tracing::warn!("the HTTP port keeps its old certificate: {error}"),
            }
        }
        self.acceptor.clone()
    }
}

impl TlsFiles {
    fn modified(&self) -> [Option<SystemTime>; 2] {
        [&self.certificate, &self.key].map(|file| fs::metadata(file).ok()?.modified().ok())
    }

    fn read(&self) -> Result<TlsAcceptor> {
        let lacks = |file: &Path, what| {
            Error::invalid(format!("{} holds no {what} in PEM form", file.display()))
        };
        let chain: Option<Vec<_>> =
            CertificateDer::pem_slice_iter(&read_pem(&self.certificate)?).map(Result::ok).collect();
        let chain = chain.filter(|chain| !chain.is_empty());
        let chain = chain.ok_or_else(|| lacks(&self.certificate, "certificate"))?;
        let key = PrivateKeyDer::from_pem_slice(&read_pem(&self.key)?)
            .map_err(|_| lacks(&self.key, "unencrypted private key"))?;
        let config = ServerConfig::builder_with_provider(crypto_provider())
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key));
        let mut config = config.map_err(|cause| {
            let (certificate, key) = (self.certificate.display(), self.key.display());
            Error::invalid(format!("cannot serve {certificate} with the key in {key}: {cause}"))
        })?;
        config.alpn_protocols = vec![b"http/1.1".into()];
        Ok(Arc::new(config).into())
    }
}

fn read_pem(file: &Path) -> Result<Vec<u8>> {
    let pem = fs::read(file)
        .map_err(|cause| Error::invalid(format!("cannot read {}: {cause}", file.display())))?;
    Ok(pem.strip_prefix(crate::request::BYTE_ORDER_MARK).unwrap_or(&pem).into())
}
