//! The URLs at which nodes take WebSockets, and lists that mix them with UDP addresses.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use foreshore_model::cluster::NodeUrls;
use foreshore_model::{Error, Result};

/// Where a node's HTTP port takes WebSockets.
pub const CONNECT_PATH: &str = "/v1/connect";
/// In a URL that a node gives for itself, this host stands for the host of its UDP address.
const SAME_HOST: &str = "0.0.0.0";
const MAX_BYTES: usize = 256;

/// `ws://` or `wss://`, a host, and perhaps a port and a path. With no path it means [`CONNECT_PATH`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WebSocketUrl {
    pub(super) is_secure: bool,
    /// The host and any port, as they were written.
    pub(super) authority: String,
    /// Without the brackets of an IPv6 address.
    pub(super) host: String,
    pub(super) port: u16,
    pub(super) path: String,
}

impl WebSocketUrl {
    pub(crate) fn is_loopback(&self) -> bool {
        is_loopback(&self.host)
    }
}

impl FromStr for WebSocketUrl {
    type Err = Error;

    /// What it lets through is safe in a request's head, and has no comma or bar, which lists use.
    fn from_str(text: &str) -> Result<Self> {
        if text.len() > MAX_BYTES || text.contains('@') {
            return Err(Error::invalid(format!(
                "a WebSocket URL takes no name or password, and at most {MAX_BYTES} bytes"
            )));
        }
        let parse = || {
            let (scheme, rest) =
                text.split_once("://").filter(|it| matches!(it.0, "ws" | "wss"))?;
            let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
            let (is_secure, (host, port)) = (scheme == "wss", split_authority(authority)?);
            is_made_of(path, b"/-._~%?=&:+").then(|| Self {
                is_secure,
                authority: authority.into(),
                host: host.into(),
                port: port.unwrap_or(if is_secure { 443 } else { 80 }),
                path: if path.len() > 1 { path } else { CONNECT_PATH }.into(),
            })
        };
        parse().ok_or_else(|| {
            Error::invalid(format!(
                "{text:?} is not a WebSocket URL; write it as wss://HOST[:PORT][/PATH], or with \
                 ws:// for no TLS"
            ))
        })
    }
}

impl fmt::Display for WebSocketUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = if self.is_secure { "wss" } else { "ws" };
        write!(f, "{scheme}://{}{}", self.authority, self.path)
    }
}

/// Whether an address is meant as a URL, and not as `HOST:PORT`.
pub fn is_url(address: &str) -> bool {
    address.contains("://")
}

fn is_made_of(text: &str, marks: &[u8]) -> bool {
    text.bytes().all(|it| it.is_ascii_alphanumeric() || marks.contains(&it))
}

/// The host and port of `HOST[:PORT]`.
pub(super) fn split_authority(authority: &str) -> Option<(&str, Option<u16>)> {
    let (host, port) = match authority.rsplit_once(':') {
        Some((host, port)) if !authority.ends_with(']') => {
            (host, Some(port.parse::<u16>().ok().filter(|it| *it != 0)?))
        }
        _ => (authority, None),
    };
    match host.strip_prefix('[') {
        Some(rest) => {
            rest.strip_suffix(']').filter(|it| it.parse::<Ipv6Addr>().is_ok()).map(|it| (it, port))
        }
        None => (!host.is_empty() && is_made_of(host, b"-._")).then_some((host, port)),
    }
}

pub(super) fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(|it: IpAddr| it.is_loopback())
}

/// What the URLs that a node gives for itself mean to those who reach it at the UDP `address`. The host
/// `0.0.0.0` becomes that address's host, and a URL on loopback is of use only if the address is too.
pub fn urls_at(address: &str, urls: &[String]) -> Vec<String> {
    let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
    let is_local = is_loopback(host.trim_matches(['[', ']']));
    let complete = |text: &String| {
        let url = text.parse::<WebSocketUrl>().ok().filter(|it| is_local || !it.is_loopback())?;
        Some(if url.host == SAME_HOST { text.replacen(SAME_HOST, host, 1) } else { text.clone() })
    };
    urls.iter().filter_map(complete).collect()
}

/// Reads a list in which each UDP address is followed by its node's URLs. A URL that follows no such
/// address is an address of its own.
pub(crate) fn group(list: impl Iterator<Item = String>) -> (Vec<String>, NodeUrls) {
    let (mut addresses, mut urls) = (Vec::<String>::new(), NodeUrls::default());
    for entry in list {
        match addresses.last() {
            Some(last)
                if !is_url(last) && is_url(&entry) && entry.parse::<WebSocketUrl>().is_ok() =>
            {
                urls.add(last, &entry);
            }
            _ => addresses.push(entry),
        }
    }
    (addresses, urls)
}

/// The list that [`group`] reads, with each of `urls` as `write` gives it.
pub(crate) fn flatten(
    addresses: &[String],
    urls: &NodeUrls,
    write: fn(&str) -> String,
) -> Vec<String> {
    let mut list = Vec::new();
    for address in addresses {
        list.push(address.clone());
        list.extend(urls.of(address).map(write));
    }
    list
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_gets_the_usual_port_and_path() {
        for (text, host, port, whole) in [
            ("wss://db.example", "db.example", 443, "wss://db.example/v1/connect"),
            ("ws://10.0.0.1/", "10.0.0.1", 80, "ws://10.0.0.1/v1/connect"),
            ("wss://[::1]", "::1", 443, "wss://[::1]/v1/connect"),
            ("ws://[::1]:81/db?a=b", "::1", 81, "ws://[::1]:81/db?a=b"),
        ] {
            let url: WebSocketUrl = text.parse().unwrap();
            assert_eq!(
                (url.host.as_str(), url.port, url.to_string().as_str()),
                (host, port, whole)
            );
        }
    }

    #[test]
    fn what_could_break_a_request_or_a_list_is_refused() {
        let long = format!("wss://db/{}", "a".repeat(MAX_BYTES));
        for text in [
            "https://db",
            "wss://",
            "wss://db:0",
            "wss://db:port",
            "wss://::1",
            "wss://[db]",
            "wss://db/a b",
            "wss://db/a\r\nHost:b",
            "wss://db/a,b",
            "wss://db/a|b",
            "wss://ann:SECRET@db",
            long.as_str(),
        ] {
            let error = text.parse::<WebSocketUrl>().unwrap_err().to_string();
            assert!(error.contains("WebSocket URL") && !error.contains("SECRET"), "{error}");
        }
    }

    #[test]
    fn a_nodes_own_urls_are_read_beside_its_address() {
        let urls = ["wss://0.0.0.0:8443", "ws://127.0.0.1:80", "wss://front"].map(String::from);
        assert_eq!(urls_at("db:7400", &urls), ["wss://db:8443", "wss://front"]);
        assert_eq!(
            urls_at("[::1]:7400", &urls),
            ["wss://[::1]:8443", "ws://127.0.0.1:80", "wss://front"]
        );
    }
}
