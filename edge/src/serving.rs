//! Serving others over the network, which a program links only if it asks to.
//!
//! The server's side of TLS and of the protocol, and a relay's feeds, are a large share of an edge's
//! code, and most embedded edges use none of it. Only the making of a [`ListenAddress`] refers to that
//! code, so the linker leaves it out of a program that makes none.

use std::any::Any;
use std::net::{AddrParseError, SocketAddr};
use std::str::FromStr;
use std::sync::Arc;

use foreshore_net::{Listener, UserFolder};
use foreshore_server::{Server, Service};

use crate::node::EdgeNode;
use crate::options::{EdgeOptions, ListenAddress};

impl<A: Into<SocketAddr>> From<A> for ListenAddress {
    fn from(address: A) -> Self {
        Self {
            address: address.into(),
            bind: foreshore_net::listen,
            local_profile: UserFolder::local_profile,
            serve,
        }
    }
}

impl FromStr for ListenAddress {
    type Err = AddrParseError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse::<SocketAddr>().map(Self::from)
    }
}

fn serve(listener: Listener, service: Arc<dyn Any + Send + Sync>, options: &EdgeOptions) -> Server {
    let service = service.downcast::<Service<EdgeNode>>().expect("it is an edge's service");
    let (in_flight, connections) = (options.bytes_in_flight(), options.connection_bytes());
    Server::start(listener, service, in_flight, connections, options.urls.clone())
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[test]
    fn a_listen_address_is_made_as_a_socket_address_is() {
        let socket = SocketAddr::from((Ipv4Addr::LOCALHOST, 7400));
        let made: [ListenAddress; 3] =
            [socket.into(), (Ipv4Addr::LOCALHOST, 7400).into(), "127.0.0.1:7400".parse().unwrap()];
        assert_eq!(made.map(ListenAddress::address), [socket; 3]);
        assert!("127.0.0.1".parse::<ListenAddress>().is_err());
    }
}
