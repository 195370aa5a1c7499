//! The public name of a cluster, for those who sign in and so have no ticket.

use std::fmt;
use std::str::FromStr;

use foreshore_model::cluster::NodeUrls;
use foreshore_model::{Error, Result};

use super::certificate::{self, Fingerprint};
use crate::dial::check_addresses;
use crate::websocket::{flatten, group};

const SCHEME: &str = "foreshore://";

/// Where a cluster is, and how to recognise it. It holds no secret, so an application can ship with
/// it.
///
/// As text it is `foreshore://HOST:PORT,HOST:PORT/FINGERPRINT`. The fingerprint is that of the
/// cluster's authority, in hex. Trust comes from it alone, so the addresses may be edited. Each may
/// be followed by its node's WebSocket URLs, and the list may also hold nothing but URLs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterUrl {
    pub addresses: Vec<String>,
    pub urls: NodeUrls,
    pub(crate) authority: Fingerprint,
}

impl ClusterUrl {
    /// `authority` is a fingerprint in hex.
    pub fn new(addresses: Vec<String>, urls: NodeUrls, authority: &str) -> Result<Self> {
        let authority = blake3::Hash::from_hex(authority).map_err(|_| {
            Error::invalid(
                "the cluster's URL must end with a fingerprint of 64 hex digits; copy the whole \
                 of it again",
            )
        })?;
        check_addresses(&addresses)?;
        Ok(Self { addresses, urls, authority: authority.into() })
    }

    /// The fingerprint of the cluster's authority, in hex.
    pub fn authority(&self) -> String {
        certificate::hex(self.authority)
    }
}

impl fmt::Display for ClusterUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = flatten(&self.addresses, &self.urls, str::to_owned);
        write!(f, "{SCHEME}{}/{}", list.join(","), self.authority())
    }
}

impl FromStr for ClusterUrl {
    type Err = Error;

    /// Text of another kind is not quoted, since it may be a token that was put in the wrong place.
    fn from_str(text: &str) -> Result<Self> {
        let word = text.replace(|c: char| c.is_whitespace() || c == '\u{feff}', "");
        let Some(rest) = word.strip_prefix(SCHEME) else {
            return Err(Error::invalid(format!(
                "this is not a cluster's URL: that starts with {SCHEME} and comes from `foreshore \
                 cluster url`"
            )));
        };
        let (list, authority) = rest.trim_end_matches('/').rsplit_once('/').unwrap_or((rest, ""));
        let (addresses, urls) = group(list.split(',').map(String::from));
        Self::new(addresses, urls, authority)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_reads_as_it_is_written() {
        let text = format!("foreshore://db.example:7400,[::1]:7401/{}", "0f".repeat(32));
        let url: ClusterUrl = format!("\u{feff} {text}/\r\n").parse().unwrap();
        assert_eq!(url.addresses, ["db.example:7400", "[::1]:7401"]);
        assert_eq!((url.authority(), url.to_string()), ("0f".repeat(32), text));
    }

    #[test]
    fn websocket_urls_belong_to_the_address_before_them() {
        let text =
            format!("foreshore://wss://all,a:1,wss://a/db,ws://a:80,b:1/{}", "0f".repeat(32));
        let url: ClusterUrl = text.parse().unwrap();
        assert_eq!(url.addresses, ["wss://all", "a:1", "b:1"]);
        assert_eq!(Vec::from_iter(url.urls.of("a:1")), ["wss://a/db", "ws://a:80"]);
        assert_eq!((url.urls.of("b:1").count(), url.to_string()), (0, text));
    }

    #[test]
    fn a_mistake_is_named_and_other_text_is_not_quoted() {
        let whole = "0f".repeat(32);
        for (text, words) in [
            ("eyJ.SECRET.c2ln".to_owned(), "not a cluster's URL"),
            ("foreshore://db.example:7400".to_owned(), "64 hex digits"),
            (format!("foreshore://db.example:7400/{}", &whole[1..]), "64 hex digits"),
            (format!("foreshore://db.example/{whole}"), "HOST:PORT"),
            (format!("foreshore:///{whole}"), "HOST:PORT"),
        ] {
            let error = text.parse::<ClusterUrl>().unwrap_err().to_string();
            assert!(error.contains(words) && !error.contains("SECRET"), "{error}");
        }
    }
}
