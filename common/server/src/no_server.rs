//! Takes the place of the server in a browser, which cannot listen.

use std::net::SocketAddr;

use futures::future::BoxFuture;

/// There is never one.
pub enum Server {}

impl Server {
    pub fn address(&self) -> SocketAddr {
        match *self {}
    }

    pub fn close(&self) -> BoxFuture<'static, ()> {
        match *self {}
    }
}
