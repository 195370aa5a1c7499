//! What the HTTP clients of sinks and of backups share.

use std::net::IpAddr;

use reqwest::Url;

/// Has HTTP clients use the TLS that QUIC does.
pub(crate) fn install_tls() {
    // It fails only if the process has one already.
    #[allow(
        deprecated,
        reason = "ring lacks post-quantum key exchange, as docs/guides/security.md says"
    )]
    rustls::crypto::ring::default_provider().install_default().ok();
}

pub(crate) fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}
