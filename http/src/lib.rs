//! A node's HTTP port: the JSON API, health, metrics and the console.
//!
//! It only translates. Each request goes through the node's [`DynService`](foreshore_server::Door), so
//! grants, limits, admission and errors are those of QUIC.

mod administration;
mod connection;
mod delayed;
mod events;
mod exchange;
mod failure;
mod health;
mod large;
mod metrics;
mod params;
mod reads;
mod reports;
mod routes;
mod server;
mod tls;
mod watch;
mod writes;

pub use server::{HttpPort, HttpServer};
pub use tls::TlsFiles;
