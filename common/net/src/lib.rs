//! How Foreshore's members talk: messages in frames, on QUIC, between holders of certificates from
//! one cluster's authority. `docs/guides/security.md` says what is checked where.
//!
//! A node binds a [`Listener`]; everyone else reaches it with a [`Client`]. A connection's first
//! stream carries a hello and its greeting. Every later one carries requests one way and replies
//! back. The messages are those of `foreshore-protocol`. Nothing here knows what a request means or
//! who may make it.
//!
//! Where UDP does not get through, the same QUIC packets travel over a WebSocket to the node's HTTP port.

#![cfg_attr(
    target_arch = "wasm32",
    allow(dead_code, unused_imports, reason = "parts that remain serve only a listener or UDP")
)]

mod backoff;
mod client;
mod closing;
mod congestion;
mod dial;
#[cfg(target_arch = "wasm32")]
mod event_loop;
mod fallbacks;
mod folder;
mod frame;
mod ids;
#[cfg_attr(target_arch = "wasm32", path = "no_listener.rs")]
mod listener;
mod liveness;
mod reports;
mod transport;
mod trust;
mod user;
mod websocket;

pub use backoff::Backoff;
pub use client::{Channel, Client, Principal, Roaming, Sent, Session, Subscription, renewal_delay};
pub use closing::close_with;
pub use dial::Sockets;
#[cfg(not(target_arch = "wasm32"))]
pub use folder::listen;
pub use folder::{lock_folder, try_lock_folder};
pub use foreshore_runtime::spawn;
pub use frame::{FrameReader, FrameWriter, Frames, MAX_FRAME, decode_request};
pub use listener::Listener;
#[cfg(not(target_arch = "wasm32"))]
pub use listener::{Accepted, Arrival, Handshake};
pub use liveness::{Watchdog, WatchdogPause};
pub use reports::ReportSchedule;
pub use trust::{
    Authority, ClusterUrl, Peer, Profile, SigningKey, Ticket, Token, crypto_provider,
    key_fingerprint, secret_hash,
};
pub use user::{SignIn, SignOut, TokenResult, User, UserFolder};
#[cfg(not(target_arch = "wasm32"))]
pub use websocket::{ByteStream, Upgraded, accept_key, tune_for_websocket};
pub use websocket::{CONNECT_PATH, WebSocketUrl, is_url, urls_at};
