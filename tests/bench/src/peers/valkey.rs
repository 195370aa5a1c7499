//! Valkey as a peer, with every write synced. It is driven over one pipelined connection, as
//! Foreshore is, and by its own `valkey-benchmark`.
//!
//! It is spared TLS, which Foreshore never is.

use std::cell::Cell;
use std::io::Write;
use std::net::Ipv4Addr;
use std::process::{Command, Stdio};
use std::time::Duration;

use foreshore_tests::eventually;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{mpsc, oneshot};

use super::{free_port, is_installed};
use crate::child::Child;
use crate::items::{VALUE_BYTES, scattered_id, value};
use crate::load::{repeat, throughput};
use crate::reads::Reads;

/// With the last two, a full sync waits for none of its timers.
const SETTINGS: &str = "--bind 127.0.0.1 --appendonly yes --appendfsync always \
    --auto-aof-rewrite-percentage 0 --repl-diskless-sync-delay 0 --repl-diskless-load swapdb";

type Waiter = oneshot::Sender<Vec<u8>>;

pub struct Valkey {
    server: Child,
    port: u16,
    requests: mpsc::UnboundedSender<(Vec<u8>, Waiter)>,
    /// How many items have been added by number.
    written: Cell<u64>,
    tool_runs: Cell<u32>,
    _dir: TempDir,
}

impl Valkey {
    /// None if it is not installed.
    pub async fn start() -> Option<Self> {
        is_installed("valkey-server").then_some(())?;
        let dir = TempDir::with_prefix("foreshore-valkey-").expect("a temporary folder");
        let (port, mut command) = (free_port(), Command::new("valkey-server"));
        command.args(SETTINGS.split(' ')).args(["--save", "", "--port", &port.to_string()]);
        let server = command.current_dir(&dir).stdout(Stdio::null()).spawn();
        let server = Child(server.expect("Valkey starts"));
        let connect = async || TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await.ok();
        let stream = eventually("Valkey listens", connect).await;
        stream.set_nodelay(true).expect("it is TCP");
        let (reader, writer) = stream.into_split();
        let (requests, to_send) = mpsc::unbounded_channel();
        let (sent, to_answer) = mpsc::unbounded_channel();
        tokio::spawn(send(writer, to_send, sent));
        tokio::spawn(receive(BufReader::with_capacity(64 << 10, reader), to_answer));
        Some(Self {
            server,
            port,
            requests,
            written: Cell::new(0),
            tool_runs: Cell::new(0),
            _dir: dir,
        })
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

    /// The same data as [`Items::load`](crate::items::Items::load) writes.
    pub async fn loaded(count: u64, id: fn(u64) -> String) -> Option<Self> {
        let valkey = Self::start().await?;
        repeat(count, 4096, async |n| valkey.set(&id(n), n).await).await;
        valkey.written.set(count);
        assert_eq!(valkey.count().await, count, "Valkey lacks keys");
        Some(valkey)
    }

    pub async fn count(&self) -> u64 {
        self.command("DBSIZE").await.parse().expect("a number")
    }

    /// Random gets a second among the ordered items, from whichever client is fastest.
    pub async fn gets(&self, in_flight: usize, duration: Duration, reads: &Reads) -> f64 {
        let get = async || {
            let read = reads.next();
            read.check(&self.call(&[b"GET", read.id().as_bytes()]).await);
        };
        let mut best = throughput(in_flight, duration, get).await;
        for connections in connections_for(in_flight) {
            let get = ["GET", "0000__rand_int__"];
            best = best.max(self.own_tool(in_flight, connections, self.written.get(), &get).await);
        }
        assert!(self.command("INFO stats").await.contains("keyspace_misses:0\r"), "a get missed");
        best
    }

    /// Puts of new, scattered items a second, from whichever client is fastest.
    pub async fn puts(&self, in_flight: usize, duration: Duration) -> f64 {
        let others = self.count().await - self.written.get();
        let put = async || {
            let n = self.written.replace(self.written.get() + 1);
            self.set(&scattered_id(n), n).await;
        };
        let mut best = throughput(in_flight, duration, put).await;
        assert_eq!(self.count().await, others + self.written.get(), "Valkey lacks keys");
        for connections in connections_for(in_flight) {
            // The tool seeds itself with the time XOR its process id, so two runs can draw the same keys.
            let key =
                format!("t{:03x}__rand_int__", self.tool_runs.replace(self.tool_runs.get() + 1));
            let (before, set) = (self.count().await, ["SET", &key, "__data__"]);
            let rate = self.own_tool(in_flight, connections, i32::MAX as u64, &set).await;
            assert!((self.count().await - before) as f64 > 0.9 * rate, "Valkey lacks keys");
            best = best.max(rate);
        }
        best
    }

    /// Requests a second, over one second. `__rand_int__` becomes twelve digits, below `keys`.
    async fn own_tool(
        &self,
        in_flight: usize,
        connections: usize,
        keys: u64,
        words: &[&str],
    ) -> f64 {
        let (port, depth) = (self.port, in_flight / connections);
        let flags = format!(
            "-h 127.0.0.1 -p {port} -c {connections} -P {depth} -r {keys} -d {VALUE_BYTES} --duration 1 --csv"
        );
        let mut command = Command::new("valkey-benchmark");
        let table = Child::start(command.args(flags.split(' ')).args(words)).finish().await;
        let rate = table.lines().last().and_then(|row| row.split('"').nth(3)?.parse().ok());
        rate.unwrap_or_else(|| panic!("valkey-benchmark gave no rate: {table}"))
    }

    /// Becomes a replica, and waits for the full copy.
    pub async fn follow(&self, primary: &Self) {
        self.command(&format!("REPLICAOF 127.0.0.1 {}", primary.port)).await;
        let is_up = async || self.command("INFO replication").await.find("master_link_status:up");
        eventually("Valkey's replica has its copy", is_up).await;
    }
}

/// The tool sends each connection's requests as a batch, so which split is best depends on the work.
fn connections_for(in_flight: usize) -> impl Iterator<Item = usize> {
    [1, 2, 8].into_iter().filter(move |connections| *connections <= in_flight)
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
