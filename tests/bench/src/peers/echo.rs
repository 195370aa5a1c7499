//! The least that a request over QUIC can cost: quinn, in another process and on one thread, sending
//! back each frame of one stream.

use std::io::{BufRead, BufReader};
use std::net::{Ipv4Addr, SocketAddr};
use std::process::Command;
use std::sync::Arc;

use quinn::rustls::RootCertStore;
use quinn::rustls::pki_types::PrivatePkcs8KeyDer;
use quinn::{ClientConfig, Endpoint, RecvStream, SendStream, ServerConfig, TransportConfig};

use crate::child::Child;
use crate::items::VALUE_BYTES;

/// The argument that makes this program the server.
pub const SERVE: &str = "--serve-echo";
const NAME: &str = "localhost";
const ANY_PORT: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 0);

/// The connection is idle during the other sides' turns.
fn patient() -> Arc<TransportConfig> {
    let mut transport = TransportConfig::default();
    transport.max_idle_timeout(None);
    Arc::new(transport)
}

/// Prints its address and certificate, and serves one stream.
pub async fn serve() {
    let made = rcgen::generate_simple_self_signed([NAME.into()]).expect("a certificate");
    let key = PrivatePkcs8KeyDer::from(made.signing_key.serialize_der());
    let config = ServerConfig::with_single_cert(vec![made.cert.der().clone()], key.into());
    let mut config = config.expect("the key fits");
    config.transport_config(patient());
    let endpoint = Endpoint::server(config, ANY_PORT.into()).expect("a free port");
    let address = endpoint.local_addr().expect("it is bound");
    println!("{}", serde_json::json!([address, made.cert.der().to_vec()]));

    let connection = endpoint.accept().await.expect("it is open").await.expect("a client");
    let (mut send, mut receive) = connection.accept_bi().await.expect("a stream");
    let mut frame = [0; VALUE_BYTES];
    while receive.read_exact(&mut frame).await.is_ok() && send.write_all(&frame).await.is_ok() {}
}

pub struct Echo {
    send: SendStream,
    receive: RecvStream,
    frame: [u8; VALUE_BYTES],
    _server: Child,
}

impl Echo {
    pub async fn start() -> Self {
        let program = std::env::current_exe().expect("this program has a path");
        let (mut server, mut line) =
            (Child::start(Command::new(program).arg(SERVE)), String::new());
        let output = server.0.stdout.as_mut().expect("it is piped");
        BufReader::new(output).read_line(&mut line).expect("it prints text");
        let (address, certificate): (SocketAddr, Vec<u8>) =
            serde_json::from_str(&line).expect("the echo starts");
        let mut roots = RootCertStore::empty();
        roots.add(certificate.into()).expect("it is a certificate");
        let mut config = ClientConfig::with_root_certificates(roots.into()).expect("there is one");
        config.transport_config(patient());
        let endpoint = Endpoint::client(ANY_PORT.into()).expect("a free port");
        let connecting = endpoint.connect_with(config, address, NAME).expect("it is an address");
        let connection = connecting.await.expect("the echo answers");
        let (send, receive) = connection.open_bi().await.expect("a stream");
        Self { send, receive, frame: [0; VALUE_BYTES], _server: server }
    }

    pub async fn round_trip(&mut self) {
        let mut reply = [0; VALUE_BYTES];
        self.frame[0] = self.frame[0].wrapping_add(1);
        self.send.write_all(&self.frame).await.expect("the echo reads");
        self.receive.read_exact(&mut reply).await.expect("the echo answers");
        assert_eq!(reply, self.frame);
    }
}
