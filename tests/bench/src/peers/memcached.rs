//! memcached as a peer. It comes with no load tool, so this one works as Valkey's does: each
//! connection sends a batch of gets, and the next when all are answered.

use std::io::{Read as _, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::process::Command;
use std::time::{Duration, Instant};

use foreshore_tests::eventually;

use super::{free_port, is_installed};
use crate::child::Child;
use crate::items::{VALUE_BYTES, ordered_id, value};
use crate::load::warm_up;
use crate::reads::{Read, Reads};

/// `-R` lets it answer a whole batch before it turns to another connection.
const SETTINGS: &str = "-l 127.0.0.1 -U 0 -u nobody -m 4096 -R 1024";
const HEAD_BYTES: usize = "VALUE 0123456789abcdef 0 100\r\n".len();
const REPLY_BYTES: usize = HEAD_BYTES + VALUE_BYTES + "\r\nEND\r\n".len();
const LOAD_BATCH: usize = 1_000;

pub struct Memcached {
    port: u16,
    _server: Child,
}

impl Memcached {
    /// The same data as [`Items::loaded`](crate::items::Items::loaded).
    pub async fn loaded(count: u64) -> Option<Self> {
        is_installed("memcached").then_some(())?;
        let (port, threads) = (free_port(), std::thread::available_parallelism().expect("known"));
        let flags = format!("{SETTINGS} -p {port} -t {threads}");
        let server = Child::start(Command::new("memcached").args(flags.split(' ')));
        let memcached = Self { port, _server: server };
        let mut stream = eventually("memcached listens", async || memcached.connect()).await;
        for first in (0..count).step_by(LOAD_BATCH) {
            let (mut sets, mut expected) = (Vec::new(), Vec::<u8>::new());
            for n in (first..count).take(LOAD_BATCH) {
                let head = format!("set {} 0 0 {VALUE_BYTES}\r\n", ordered_id(n));
                sets.extend([head.as_bytes(), &value(n, VALUE_BYTES), b"\r\n"].concat());
                expected.extend_from_slice(b"STORED\r\n");
            }
            let mut replies = vec![0; expected.len()];
            stream.write_all(&sets).expect("memcached reads");
            stream.read_exact(&mut replies).expect("memcached answers");
            assert!(replies == expected, "memcached refused an item");
        }
        Some(memcached)
    }

    fn connect(&self) -> Option<TcpStream> {
        let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).ok()?;
        stream.set_nodelay(true).ok()?;
        // A miss is shorter than the reply that is waited for.
        stream.set_read_timeout(Some(foreshore_tests::WAIT_LIMIT)).ok()?;
        Some(stream)
    }

    /// Random gets a second, over whichever number of connections is best.
    pub fn gets(&self, in_flight: usize, duration: Duration, reads: &Reads) -> f64 {
        let rates = [1, 2, 8].map(|connections| {
            self.gets_over(connections, in_flight / connections, duration / 2, reads)
        });
        rates.into_iter().fold(0.0, f64::max)
    }

    fn gets_over(
        &self,
        connections: usize,
        depth: usize,
        duration: Duration,
        reads: &Reads,
    ) -> f64 {
        let open = |_| (self.connect().expect("memcached listens"), Vec::<Read>::new());
        let mut connections = Vec::from_iter((0..connections).map(open));
        let start = Instant::now() + warm_up(duration);
        let (measured, mut answered, mut bytes) = (start..start + duration, 0, Vec::new());
        while Instant::now() < measured.end {
            for (stream, asked) in &mut connections {
                bytes.resize(asked.len() * REPLY_BYTES, 0);
                stream.read_exact(&mut bytes).expect("memcached has every item");
                if measured.contains(&Instant::now()) {
                    answered += asked.len();
                }
                for (read, reply) in asked.drain(..).zip(bytes.chunks(REPLY_BYTES)) {
                    read.check(&reply[HEAD_BYTES..][..VALUE_BYTES]);
                }
                asked.extend((0..depth).map(|_| reads.next()));
                bytes.clear();
                for part in asked.iter().flat_map(|read| ["get ", read.id(), "\r\n"]) {
                    bytes.extend_from_slice(part.as_bytes());
                }
                stream.write_all(&bytes).expect("memcached reads");
            }
        }
        answered as f64 / duration.as_secs_f64()
    }
}
