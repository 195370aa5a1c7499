//! One core or edge daemon.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::net::{SocketAddr, UdpSocket};
use std::path::{Path, PathBuf};
use std::process::{Child, ExitStatus, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use foreshore::Db;
use rustix::process::{Pid, Signal, kill_process};

use crate::{Cli, WAIT_LIMIT, eventually};

/// It is killed when dropped, so nothing is left running.
#[derive(Debug)]
pub struct Process {
    pub dir: PathBuf,
    /// The command line after `--data DIR`, used again by [`Process::start`].
    pub args: Vec<String>,
    /// Where it last said that it was ready.
    pub address: SocketAddr,
    kind: &'static str,
    command: Cli,
    child: Option<Child>,
}

impl Process {
    pub fn core(dir: impl AsRef<Path>, args: &[&str]) -> Self {
        Self::spawn(Cli::new(&dir), "core", dir.as_ref(), args)
    }

    pub fn edge(dir: impl AsRef<Path>, args: &[&str]) -> Self {
        Self::spawn(Cli::new(&dir), "edge", dir.as_ref(), args)
    }

    /// A `core` or an `edge`, with the environment of `command`.
    pub fn spawn(command: Cli, kind: &'static str, dir: &Path, args: &[&str]) -> Self {
        let mut args = Vec::from_iter(args.iter().map(|arg| (*arg).to_owned()));
        if !args.iter().any(|arg| arg == "--listen") {
            // With port 0, a node that has run before takes its last port again.
            let port = if dir.join("port").exists() { 0 } else { unused_port() };
            args.extend(["--listen".into(), format!("127.0.0.1:{port}")]);
        }
        let address = ([127, 0, 0, 1], 0).into();
        let mut process = Self { dir: dir.into(), args, address, kind, command, child: None };
        process.start();
        process
    }

    /// Starts it with the same command line as before, and waits until it is ready.
    pub fn start(&mut self) {
        assert!(self.child.is_none(), "it is running already");
        let log =
            File::options().create(true).append(true).open(self.log_path()).expect("the log opens");
        let mut command = self.command.command(&[self.kind, "--data"]);
        command.arg(&self.dir).args(&self.args);
        let child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log).spawn();
        let stdout = self
            .child
            .insert(child.expect("foreshore starts"))
            .stdout
            .as_mut()
            .expect("it is piped");
        let mut line = String::new();
        BufReader::new(stdout).read_line(&mut line).expect("its output is text");
        let address =
            line.trim_end().strip_prefix("ready ").and_then(|address| address.parse().ok());
        self.address =
            address.unwrap_or_else(|| panic!("the {} did not start:\n{}", self.kind, self.log()));
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            child.kill().ok();
            child.wait().ok();
        }
    }

    /// SIGTERM, after which it must exit cleanly.
    pub fn stop(&mut self) {
        self.signal(Signal::TERM);
        let status = self.child.take().and_then(|mut child| child.wait().ok());
        assert!(
            status.is_some_and(|it| it.success()),
            "the {} ended with {status:?}:\n{}",
            self.kind,
            self.log()
        );
    }

    /// Waits for it to end by itself, and gives its exit code.
    pub async fn ended(&mut self) -> Option<i32> {
        let child = self.child.as_mut().expect("it was started");
        let status = eventually("the node ends", async || child.try_wait().ok().flatten()).await;
        self.child = None;
        status.code()
    }

    /// How it ended, if it has and nobody has waited for that.
    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.as_mut()?.try_wait().ok()?
    }

    pub fn is_started(&self) -> bool {
        self.child.is_some()
    }

    /// Freezes it, with its sockets open.
    pub fn pause(&self) {
        self.signal(Signal::STOP);
    }

    /// `kill -9`, without waiting.
    pub fn doom(&self) {
        self.signal(Signal::KILL);
    }

    /// SIGTERM, without waiting.
    pub fn ask_to_stop(&self) {
        self.signal(Signal::TERM);
    }

    pub fn resume(&self) {
        self.signal(Signal::CONT);
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(self.child.as_ref().expect("it is running")), signal)
            .expect("it is ours");
    }

    pub fn pid(&self) -> u32 {
        self.child.as_ref().expect("it is running").id()
    }

    /// A test for the UDP addresses that it sends from. Only on Linux does any address pass.
    pub fn sends_from(&self) -> impl Fn(SocketAddr) -> bool + Send + use<> {
        let process = PathBuf::from(format!("/proc/{}", self.pid()));
        move |address| {
            let table = fs::read_to_string(process.join("net/udp")).unwrap_or_default();
            let port = format!(":{:04X}", address.port());
            let socket = table.lines().find_map(|line| {
                let mut columns = line.split_whitespace();
                let (local, inode) = (columns.nth(1)?, columns.nth(7)?);
                local.ends_with(&port).then(|| PathBuf::from(format!("socket:[{inode}]")))
            });
            let open = fs::read_dir(process.join("fd")).into_iter().flatten().flatten();
            let mut targets = open.filter_map(|file| fs::read_link(file.path()).ok());
            socket.is_some_and(|socket| targets.any(|target| target == socket))
        }
    }

    pub fn cli(&self) -> Cli {
        Cli::new(&self.dir)
    }

    /// A new connection, with the node's own identity.
    pub async fn db(&self) -> Db {
        Db::connect_within(&self.dir, WAIT_LIMIT).await.expect("the node answers")
    }

    /// All that it has written to stderr.
    pub fn log(&self) -> String {
        fs::read_to_string(self.log_path()).unwrap_or_default()
    }

    fn log_path(&self) -> PathBuf {
        self.dir.with_added_extension("log")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            eprintln!("--- the log of {} ---\n{}", self.dir.display(), self.log());
        }
    }
}

/// A port below those that the system hands out, so that no client's socket takes it while its node
/// is down. Each process of tests starts at a place of its own.
fn unused_port() -> u16 {
    const FIRST: u32 = 10_000;
    const COUNT: u32 = 20_000;
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    let start = std::process::id() % 10 * (COUNT / 10);
    let next = |_| (FIRST + (start + TAKEN.fetch_add(1, Ordering::Relaxed)) % COUNT) as u16;
    let is_free = |port: &u16| UdpSocket::bind(("127.0.0.1", *port)).is_ok();
    (0..COUNT).map(next).find(is_free).expect("a port is free")
}
