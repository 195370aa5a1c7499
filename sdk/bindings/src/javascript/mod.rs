//! The JavaScript package's requests, in Node.js and in a browser alike.
//!
//! A request is bytes, and so is its reply. To cross into Rust once with one buffer costs far less
//! than to read and build JavaScript objects from here, and bytes can also be posted to a worker.
//! The other end is `sdk/js/src`, which is always of the same build.
//!
//! A host parses a [`Request`], and opens the database itself if that is what it asks for. It gives
//! every other request to the [`Connection`], and drives any [`Work`] that comes back.

mod connection;
mod data;
mod reply;
mod request;

pub use connection::Connection;
pub use reply::{Reply, Work};
pub use request::{Reader, Request};
