use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use foreshore_model::cluster::NodeUrls;
use foreshore_model::{Error, Result};

use super::Authority;
use super::certificate::{self, Fingerprint};
use crate::websocket::{WebSocketUrl, flatten, group};

/// Names the layout, and keeps a ticket from starting with a dash.
const MARK: &str = "fst1";
const SECRET: usize = 20;
const CHECKSUM: usize = 4;
/// Ends the line of a URL.
const URL_PORT: &str = ":1";

/// An invitation to a cluster: where it is, how to recognise it, and a secret to show it.
///
/// As text it is `fst1` and then, in URL-safe base64: the authority's fingerprint, the secret, the
/// addresses with a newline after each, and a checksum. `Display` shows all of it; `Debug` hides
/// the secret.
///
/// A core's URLs follow its address. Each is written as a `HOST:PORT` whose host cannot be resolved,
/// with bars for its colons, so a reader that knows nothing of URLs passes over it.
#[derive(Clone, PartialEq, Eq)]
pub struct Ticket {
    pub addresses: Vec<String>,
    pub urls: NodeUrls,
    pub(super) authority: Fingerprint,
    secret: [u8; SECRET],
}

impl Ticket {
    /// A ticket with a new random secret.
    pub fn new(addresses: Vec<String>, authority: &Authority) -> Self {
        let urls = NodeUrls::default();
        Self { addresses, urls, authority: authority.fingerprint, secret: rand::random() }
    }

    /// The fingerprint of the cluster's authority, in hex.
    pub fn authority(&self) -> String {
        certificate::hex(self.authority)
    }

    pub fn secret(&self) -> &[u8] {
        &self.secret
    }

    fn decode(text: &str) -> Option<Self> {
        let bytes = URL_SAFE_NO_PAD.decode(text).ok()?;
        let (body, sum) = bytes.split_last_chunk::<CHECKSUM>()?;
        if !blake3::hash(body).as_bytes().starts_with(sum) {
            return None;
        }
        let (authority, rest) = body.split_first_chunk()?;
        let (secret, addresses) = rest.split_first_chunk()?;
        let lines = str::from_utf8(addresses).ok()?.split_terminator('\n');
        let (addresses, urls) = group(lines.map(read_line));
        Some(Self { addresses, urls, authority: *authority, secret: *secret })
    }
}

fn url_line(url: &str) -> String {
    url.replace(':', "|") + URL_PORT
}

fn read_line(line: &str) -> String {
    let url = line.strip_suffix(URL_PORT).filter(|it| it.contains("|//"));
    let url = url.map(|it| it.replace('|', ":")).filter(|it| it.parse::<WebSocketUrl>().is_ok());
    url.unwrap_or_else(|| line.into())
}

/// What is stored in place of a ticket's secret, in hex.
pub fn secret_hash(secret: &[u8]) -> String {
    certificate::hex(blake3::derive_key("foreshore ticket secret", secret))
}

impl fmt::Display for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut bytes = [self.authority.as_slice(), &self.secret].concat();
        for address in flatten(&self.addresses, &self.urls, url_line) {
            bytes.extend(address.bytes().chain(*b"\n"));
        }
        let sum = blake3::hash(&bytes);
        bytes.extend(&sum.as_bytes()[..CHECKSUM]);
        write!(f, "{MARK}{}", URL_SAFE_NO_PAD.encode(bytes))
    }
}

impl FromStr for Ticket {
    type Err = Error;

    /// Forgives what mail and editors add: white space, wrapped lines and a byte order mark.
    fn from_str(text: &str) -> Result<Self> {
        let word = text.replace(|c: char| c.is_whitespace() || c == '\u{feff}', "");
        let Some(encoded) = word.strip_prefix(MARK) else {
            return Err(Error::invalid(format!(
                "this is not a ticket, or it is cut short or mistyped: a ticket starts with \
                 {MARK} and comes from `foreshore invite`"
            )));
        };
        Self::decode(encoded).ok_or_else(|| {
            Error::invalid("the ticket is cut short or mistyped; copy the whole of it again")
        })
    }
}

impl fmt::Debug for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ticket")
            .field("addresses", &self.addresses)
            .field("authority", &self.authority())
            .finish_non_exhaustive()
    }
}
