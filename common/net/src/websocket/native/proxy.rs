//! The proxy that `HTTPS_PROXY` names, and the hosts that `NO_PROXY` keeps from it.
//!
//! Its URL may hold a password, so no message quotes it.

use std::net::IpAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use foreshore_model::{Error, Result};
use ipnet::IpNet;
use percent_encoding::percent_decode_str;

use super::{ByteStream, connect, exchange, host_and_port, tls};
use crate::websocket::url::{WebSocketUrl, split_authority};

pub(super) struct Proxy {
    is_secure: bool,
    host: String,
    port: u16,
    /// A name and a password, as the Basic scheme has them.
    credentials: Option<String>,
}

impl Proxy {
    /// None if `url` is to be reached directly. A proxy's loopback is not this machine's.
    pub fn for_url(url: &WebSocketUrl) -> Result<Option<Self>> {
        let no_proxy = variable(["no_proxy", "NO_PROXY"]).unwrap_or_default();
        let is_direct = url.is_loopback() || no_proxy.split([',', ' ']).any(|it| covers(it, url));
        let named = variable(["https_proxy", "HTTPS_PROXY"]).filter(|_| !is_direct);
        let Some(named) = named else { return Ok(None) };
        // Not `Invalid`, since UDP may yet work.
        Self::parse(&named).map(Some).ok_or_else(|| {
            Error::unavailable(
                "HTTPS_PROXY must be http://[NAME:PASSWORD@]HOST[:PORT], or the same with https://",
            )
        })
    }

    fn parse(text: &str) -> Option<Self> {
        let (scheme, rest) = text.trim().split_once("://").unwrap_or(("http", text.trim()));
        let is_secure = match scheme.to_ascii_lowercase().as_str() {
            "http" => false,
            "https" => true,
            _ => return None,
        };
        let (user, authority) = rest.rsplit_once('@').unwrap_or(("", rest));
        let (host, port) = split_authority(authority.trim_end_matches('/'))?;
        let credentials = (!user.is_empty()).then(|| {
            let mut pair = Vec::from_iter(percent_decode_str(user));
            pair.extend((!user.contains(':')).then_some(b':'));
            BASE64_STANDARD.encode(pair)
        });
        let port = port.unwrap_or(if is_secure { 443 } else { 80 });
        Some(Self { is_secure, host: host.into(), port, credentials })
    }

    /// A connection to the host of `url`, whose name the proxy resolves.
    pub async fn connect(&self, url: &WebSocketUrl) -> Result<Box<dyn ByteStream>> {
        let connected = self.request_tunnel(url).await;
        connected.map_err(|error| error.context(format_args!("the proxy {}", self.host)))
    }

    async fn request_tunnel(&self, url: &WebSocketUrl) -> Result<Box<dyn ByteStream>> {
        let mut stream = connect(&self.host, self.port).await?;
        if self.is_secure {
            stream = tls::connect(stream, &self.host).await?;
        }
        let target = host_and_port(&url.host, url.port);
        let mut request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n");
        if let Some(credentials) = &self.credentials {
            request += &format!("Proxy-Authorization: Basic {credentials}\r\n");
        }
        request += "\r\n";
        let status = exchange(&mut stream, &request).await?.status;
        match status {
            200..300 => Ok(stream),
            407 => Err(Error::unavailable(
                "it answered HTTP 407; give the right name and password in HTTPS_PROXY",
            )),
            _ => Err(Error::unavailable(format!("it answered HTTP {status} for {target}"))),
        }
    }
}

/// The first of these that is set and not empty.
fn variable(names: [&str; 2]) -> Option<String> {
    names.into_iter().find_map(|name| std::env::var(name).ok().filter(|it| !it.trim().is_empty()))
}

/// Whether an entry of `NO_PROXY` covers `url`. It is `*`, an address, a network, or a domain with all
/// under it. An address or a domain may have a port.
fn covers(entry: &str, url: &WebSocketUrl) -> bool {
    let ip = url.host.parse::<IpAddr>().ok();
    if let Ok(network) = entry.parse::<IpNet>() {
        return ip.is_some_and(|ip| network.contains(&ip));
    }
    let entry_host = entry.trim_start_matches(['*', '.']);
    // An IPv6 address may have no brackets.
    let (host, port) = split_authority(entry_host).unwrap_or((entry_host, None));
    let is_named = match ip {
        Some(ip) => host.parse::<IpAddr>() == Ok(ip),
        None => {
            let (name, domain) = (url.host.to_ascii_lowercase(), host.to_ascii_lowercase());
            name == domain || !domain.is_empty() && name.ends_with(&format!(".{domain}"))
        }
    };
    entry == "*" || is_named && port.is_none_or(|port| port == url.port)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proxy_is_read_with_its_credentials() {
        let read = |text| Proxy::parse(text).map(|it| (it.is_secure, it.port, it.credentials));
        let basic = |pair: &str| Some(BASE64_STANDARD.encode(pair));
        assert_eq!(read("proxy:3128"), Some((false, 3128, None)));
        assert_eq!(read("HTTPS://proxy/"), Some((true, 443, None)));
        assert_eq!(read("http://ann:p%40s@s@[::1]:81"), Some((false, 81, basic("ann:p@s@s"))));
        assert_eq!(read("http://ann@proxy"), Some((false, 80, basic("ann:"))));
        assert_eq!([read("socks5://proxy:1080"), read("http://proxy:port")], [None, None]);
    }

    #[test]
    fn no_proxy_covers_domains_addresses_and_networks() {
        for (entry, url, expected) in [
            ("*", "wss://db.example", true),
            ("", "wss://db.example.", false),
            ("example", "wss://DB.Example", true),
            (".db.example", "wss://db.example", true),
            ("*.example", "wss://a.db.example", true),
            ("b.example", "wss://db.example", false),
            ("db.example:443", "wss://db.example", true),
            ("db.example:443", "wss://db.example:8443", false),
            ("10.0.0.0/8", "wss://10.1.2.3", true),
            ("10.0.0.0/8", "wss://11.1.2.3", false),
            ("2.3", "wss://10.1.2.3", false),
            ("fd00::1", "wss://[fd00::1]", true),
        ] {
            assert_eq!(covers(entry, &url.parse().unwrap()), expected, "{entry} and {url}");
        }
    }
}
