//! Who is who. A cluster's [`Authority`] signs a certificate for each member, which keeps it in a
//! [`Profile`]. A [`Ticket`] lets a newcomer recognise the cluster, and the cluster the newcomer.

mod authority;
mod certificate;
mod enrol;
pub(crate) mod key_exchange;
mod profile;
mod signing_key;
mod ticket;
pub(crate) mod tls;
mod token;
mod url;

pub use authority::Authority;
pub use certificate::{Peer, key_fingerprint};
pub use key_exchange::crypto_provider;
pub use profile::Profile;
pub use signing_key::SigningKey;
pub use ticket::{Ticket, secret_hash};
pub use token::Token;
pub use url::ClusterUrl;
