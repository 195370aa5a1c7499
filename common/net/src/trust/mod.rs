//! Who is who. A cluster's [`Authority`] signs a certificate for each member, which keeps it in a
//! [`Profile`]. A [`Ticket`] lets a newcomer recognise the cluster, and the cluster the newcomer.

mod authority;
mod certificate;
mod enrol;
mod profile;
mod signing_key;
mod ticket;
pub(crate) mod tls;
mod token;

pub use authority::Authority;
pub use certificate::{Peer, key_fingerprint};
pub use profile::Profile;
pub use signing_key::SigningKey;
pub use ticket::{Ticket, secret_hash};
pub use token::Token;
