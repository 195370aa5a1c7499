//! Starting this program again as a bare quinn server, and connecting to it.

use std::io::{BufRead, BufReader};
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::process::Command;
use std::sync::Arc;

use quinn::rustls::RootCertStore;
use quinn::rustls::pki_types::PrivatePkcs8KeyDer;
use quinn::{
    ClientConfig, Connection, Endpoint, EndpointConfig, ServerConfig, TokioRuntime, TransportConfig,
};

use crate::child::Child;

const NAME: &str = "localhost";
pub const ANY_PORT: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 0);

/// Connections are idle during the other sides' turns.
fn patient(mut transport: TransportConfig) -> Arc<TransportConfig> {
    transport.max_idle_timeout(None);
    Arc::new(transport)
}

pub fn endpoint(socket: UdpSocket, server: Option<ServerConfig>) -> Endpoint {
    Endpoint::new(EndpointConfig::default(), server, socket, Arc::new(TokioRuntime))
        .expect("the socket is usable")
}

/// For the server's process. It prints its address and certificate.
pub fn listen(socket: UdpSocket, transport: TransportConfig) -> Endpoint {
    let made = rcgen::generate_simple_self_signed([NAME.into()]).expect("a certificate");
    let key = PrivatePkcs8KeyDer::from(made.signing_key.serialize_der());
    let config = ServerConfig::with_single_cert(vec![made.cert.der().clone()], key.into());
    let mut config = config.expect("the key fits");
    config.transport_config(patient(transport));
    let endpoint = endpoint(socket, Some(config));
    let address = endpoint.local_addr().expect("it is bound");
    println!("{}", serde_json::json!([address, made.cert.der().to_vec()]));
    endpoint
}

/// Starts the server that `argument` names. `transport` is for its clients.
pub fn start(argument: &str, transport: TransportConfig) -> (Child, Remote) {
    let program = std::env::current_exe().expect("this program has a path");
    let (mut server, mut line) = (Child::start(Command::new(program).arg(argument)), String::new());
    let output = server.0.stdout.as_mut().expect("it is piped");
    BufReader::new(output).read_line(&mut line).expect("it prints text");
    let (address, certificate): (SocketAddr, Vec<u8>) =
        serde_json::from_str(&line).expect("the server starts");
    let mut roots = RootCertStore::empty();
    roots.add(certificate.into()).expect("it is a certificate");
    let mut config = ClientConfig::with_root_certificates(roots.into()).expect("there is one");
    config.transport_config(patient(transport));
    (server, Remote { address, config })
}

#[derive(Clone)]
pub struct Remote {
    address: SocketAddr,
    config: ClientConfig,
}

impl Remote {
    pub async fn connect(&self, endpoint: &Endpoint) -> Connection {
        let connecting = endpoint.connect_with(self.config.clone(), self.address, NAME);
        connecting.expect("it is an address").await.expect("the server answers")
    }
}
