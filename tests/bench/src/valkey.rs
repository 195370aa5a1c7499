//! Valkey as a peer: every write synced, and one pipelined connection, as Foreshore's SDK has.
//!
//! It is spared TLS, which Foreshore never is.

use std::io::{ErrorKind, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::process::{Command, Stdio};

use foreshore_tests::eventually;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{mpsc, oneshot};

use crate::child::Child;
use crate::items::{VALUE_BYTES, ordered_id, value};
use crate::load::repeat;

/// With the last two, a full sync waits for none of its timers.
const SETTINGS: &str = "--bind 127.0.0.1 --appendonly yes --appendfsync always \
    --auto-aof-rewrite-percentage 0 --repl-diskless-sync-delay 0 --repl-diskless-load swapdb";

type Waiter = oneshot::Sender<Vec<u8>>;

pub struct Valkey {
    server: Child,
    port: u16,
    requests: mpsc::UnboundedSender<(Vec<u8>, Waiter)>,
    _dir: TempDir,
}

impl Valkey {
    /// None if it is not installed.
    pub async fn start() -> Option<Self> {
        let dir = TempDir::with_prefix("foreshore-valkey-").expect("a temporary folder");
        let free = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|it| it.local_addr());
        let port = free.expect("a free port").port();
        let mut command = Command::new("valkey-server");
        command.args(SETTINGS.split(' ')).args(["--save", "", "--port", &port.to_string()]);
        let server = match command.current_dir(&dir).stdout(Stdio::null()).spawn() {
            Err(cause) if cause.kind() == ErrorKind::NotFound => {
                println!("  valkey-server is not on the PATH, so there is no ratio to it");
                return None;
            }
            server => Child(server.expect("Valkey starts")),
        };
        let connect = async || TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await.ok();
        let stream = eventually("Valkey listens", connect).await;
        stream.set_nodelay(true).expect("it is TCP");
        let (reader, writer) = stream.into_split();
        let (requests, to_send) = mpsc::unbounded_channel();
        let (sent, to_answer) = mpsc::unbounded_channel();
        tokio::spawn(send(writer, to_send, sent));
        tokio::spawn(receive(BufReader::with_capacity(64 << 10, reader), to_answer));
        Some(Self { server, port, requests, _dir: dir })
    }

    pub fn pid(&self) -> u32 {
        self.server.0.id()
    }

    /// Returns the reply, or the last part of one that has several.
    pub async fn call(&self, words: &[&[u8]]) -> Vec<u8> {
        let mut request = Vec::with_capacity(256);
        write!(request, "*{}\r\n", words.len()).expect("it is memory");
        for word in words {
            write!(request, "${}\r\n", word.len()).expect("it is memory");
            request.extend_from_slice(word);
            request.extend_from_slice(b"\r\n");
        }
        let (waiter, reply) = oneshot::channel();
        self.requests.send((request, waiter)).expect("Valkey is connected");
        reply.await.expect("Valkey answers")
    }

    /// As [`Valkey::call`], for words with spaces between them.
    pub async fn command(&self, words: &str) -> String {
        let reply = self.call(&words.split(' ').map(str::as_bytes).collect::<Vec<_>>()).await;
        String::from_utf8_lossy(&reply).into_owned()
    }

    pub async fn set(&self, id: &str, n: u64) {
        assert_eq!(self.call(&[b"SET", id.as_bytes(), &value(n, VALUE_BYTES)]).await, b"OK");
    }

    /// The same data as [`Items::loaded`](crate::items::Items::loaded).
    pub async fn load(&self, count: u64) {
        repeat(count, 4096, async |n| self.set(&ordered_id(n), n).await).await;
    }

    pub async fn check_count(&self, expected: u64) {
        assert_eq!(self.command("DBSIZE").await, expected.to_string(), "Valkey lacks keys");
    }

    /// Becomes a replica, and waits for the full copy.
    pub async fn follow(&self, primary: &Self) {
        self.command(&format!("REPLICAOF 127.0.0.1 {}", primary.port)).await;
        let is_up = async || self.command("INFO replication").await.find("master_link_status:up");
        eventually("Valkey's replica has its copy", is_up).await;
    }
}

async fn send(
    mut writer: OwnedWriteHalf,
    mut requests: mpsc::UnboundedReceiver<(Vec<u8>, Waiter)>,
    sent: mpsc::UnboundedSender<Waiter>,
) -> Option<()> {
    let (mut batch, mut bytes) = (Vec::new(), Vec::new());
    while requests.recv_many(&mut batch, 1024).await > 0 {
        bytes.clear();
        for (request, waiter) in batch.drain(..) {
            bytes.extend_from_slice(&request);
            sent.send(waiter).ok()?;
        }
        writer.write_all(&bytes).await.ok()?;
    }
    Some(())
}

async fn receive(
    mut reader: BufReader<OwnedReadHalf>,
    mut waiters: mpsc::UnboundedReceiver<Waiter>,
) -> Option<()> {
    let mut line = String::new();
    loop {
        let (waiter, mut parts, mut reply) = (waiters.recv().await?, 1, Vec::new());
        while parts > 0 {
            parts -= 1;
            line.clear();
            reader.read_line(&mut line).await.ok()?;
            let (kind, rest) = line.trim_end().split_at_checked(1)?;
            match (kind, rest.parse::<usize>()) {
                ("-", _) => panic!("Valkey says: {rest}"),
                ("*", Ok(count)) => parts += count,
                ("$", Ok(bytes)) => {
                    reply.resize(bytes + "\r\n".len(), 0);
                    reader.read_exact(&mut reply).await.ok()?;
                    reply.truncate(bytes);
                }
                _ => reply = rest.into(),
            }
        }
        waiter.send(reply).ok();
    }
}
