//! A cluster in a temporary folder, whose node is played by the test.

use std::fmt::Debug;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use foreshore_model::{Call, Error, ErrorKind, Result, Role, Timestamp};
use foreshore_net::{Authority, Client, FrameReader, FrameWriter, Handshake, Listener, Profile};
use foreshore_protocol::{Context, Reply, ReplyFrame, Request, RequestFrame};
use quinn::{Connection, Endpoint};
use rand::{RngCore, SeedableRng};
use tempfile::TempDir;
use tokio::task::JoinHandle;

/// For what should happen, however busy the machine.
pub const LONG: Duration = Duration::from_secs(60);
/// For what never will.
pub const SHORT: Duration = Duration::from_millis(100);

pub const TIME: Timestamp = Timestamp::from_micros(1_000_000_000);

pub struct Cluster {
    dir: TempDir,
    pub authority: Authority,
}

impl Cluster {
    pub fn new() -> Self {
        let dir = TempDir::new().unwrap();
        Self { authority: Authority::open_or_create(dir.path().join("core")).unwrap(), dir }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// A member that is named after its role.
    pub fn profile(&self, role: Role) -> Profile {
        let name = role.to_string();
        self.authority.profile_for(self.path(&name), &name, role).unwrap()
    }

    pub fn listen(&self, role: Role) -> Listener {
        Listener::bind(any_port(), &self.profile(role)).unwrap()
    }

    pub fn client(&self, address: SocketAddr) -> Client {
        Client::new(&self.profile(Role::Client), vec![address.to_string()])
    }

    /// A QUIC connection on which nothing has been said.
    pub async fn bare_connection(&self, address: SocketAddr) -> Connection {
        let config = self.profile(Role::Client).client_config();
        let endpoint = Endpoint::client(any_port()).unwrap();
        endpoint.connect_with(config, address, "node.foreshore.internal").unwrap().await.unwrap()
    }
}

pub fn any_port() -> SocketAddr {
    ([127, 0, 0, 1], 0).into()
}

/// The next peer to get as far as a hello. A client may knock more than once.
pub async fn next_handshake(listener: &Listener) -> Handshake {
    loop {
        if let Ok(handshake) = listener.accept().await.unwrap().handshake().await {
            return handshake;
        }
    }
}

pub async fn welcome(listener: &Listener) -> Connection {
    next_handshake(listener).await.welcome(Role::Core, TIME).await.unwrap().connection
}

/// Connects `client`, and gives the node's end.
pub async fn connect(client: &Client, listener: &Listener) -> Connection {
    let (session, connection) = tokio::join!(client.connect(LONG), welcome(listener));
    session.unwrap();
    connection
}

/// A client, and the node's end of its connection.
pub async fn connected() -> (Client, Connection) {
    let cluster = Cluster::new();
    let listener = cluster.listen(Role::Core);
    let client = cluster.client(listener.address());
    let connection = connect(&client, &listener).await;
    (client, connection)
}

/// The node's end of a stream of requests.
pub struct Stream {
    pub reader: FrameReader,
    pub writer: FrameWriter,
}

impl Stream {
    pub async fn accept(connection: &Connection) -> Self {
        let (send, receive) = connection.accept_bi().await.unwrap();
        Self { reader: FrameReader::new(receive), writer: FrameWriter::new(send, true) }
    }

    pub async fn request(&mut self) -> RequestFrame {
        self.reader.next().await.unwrap().unwrap()
    }

    pub async fn reply(&mut self, id: u64, reply: Reply) {
        self.writer.send(&ReplyFrame { id, reply }).await.unwrap();
    }
}

pub fn read(name: impl ToString) -> Request {
    Request::Namespace(name.to_string())
}

pub fn write(argument: impl Into<Bytes>) -> Request {
    Request::Call(Call::new("plugin", "function", argument))
}

pub fn ask(client: &Client, request: Request, timeout: Duration) -> JoinHandle<Result<Reply>> {
    let client = client.clone();
    tokio::spawn(async move { client.request(request, Context::default(), timeout).await })
}

/// Has a request answered on the next new stream of `connection`.
pub async fn round_trip(client: &Client, connection: &Connection) {
    let asked = ask(client, Request::Status, LONG);
    let mut stream = Stream::accept(connection).await;
    let id = stream.request().await.id;
    stream.reply(id, Reply::Done).await;
    assert_eq!(asked.await.unwrap(), Ok(Reply::Done));
}

/// Bytes that do not compress.
pub fn noise(len: usize) -> Bytes {
    let mut bytes = vec![0; len];
    rand::rngs::StdRng::seed_from_u64(7).fill_bytes(&mut bytes);
    bytes.into()
}

#[track_caller]
pub fn assert_fails<T: Debug>(result: Result<T>, kind: ErrorKind, words: &str) -> Error {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.message().contains(words), "{error:?}");
    error
}
