//! What the HTTP clients of sinks, issuers and backups share.

use std::net::IpAddr;
use std::time::Duration;

use foreshore_model::{Error, Result};
use reqwest::{Client, Url, redirect};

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

/// A client for one address that an administrator has named. It follows no redirect to any other.
pub(crate) fn client_for(url: &Url, timeout: Duration) -> Result<Client> {
    install_tls();
    let mut client = Client::builder().timeout(timeout).redirect(redirect::Policy::none());
    if is_loopback(url) {
        client = client.no_proxy();
    }
    if url.scheme() == "http" {
        // Or a machine with no root certificates could not make a client at all.
        client = client.tls_certs_only([]);
    }
    let client = client.user_agent(concat!("foreshore/", env!("CARGO_PKG_VERSION"))).build();
    client.map_err(|error| Error::internal(explain(error)))
}

/// With its causes, which is where reqwest says what happened, and without the URL, which may hold a secret.
pub(crate) fn explain(error: reqwest::Error) -> String {
    let error = error.without_url();
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source());
    Vec::from_iter(causes.map(ToString::to_string)).join(": ")
}
