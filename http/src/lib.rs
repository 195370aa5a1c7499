//! A node's HTTP port: the JSON API, health, metrics and the console.
//!
//! This crate only translates. Each HTTP request becomes requests to the node's
//! [`DynService`](foreshore_server::DynService), so grants, limits, admission and errors are the
//! same as over QUIC.
//!
//! `server` accepts a connection, `connection` serves it, and `routes` picks a handler. `request`
//! authenticates the request and reads its options before the handler runs. `openapi` describes
//! each route from the same table. `connect` turns a connection into a WebSocket, which the node's
//! own server then takes over.

mod administration;
mod connect;
mod connection;
mod cors;
mod delayed;
mod events;
mod failure;
mod health;
mod issuers;
mod large;
mod live;
mod members;
mod metrics;
mod openapi;
mod port;
mod reads;
mod reports;
mod request;
mod routes;
mod schemas;
mod server;
mod sse;
mod tls;
mod watch;
mod writes;

pub use cors::Origin;
pub use server::{HttpPort, HttpServer};
pub use tls::TlsFiles;
