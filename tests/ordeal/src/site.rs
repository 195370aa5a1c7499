//! The nodes, and the proxies between them.
//!
//! ```text
//! shop -> relay -> three cores, each behind a proxy that it advertises
//! depot -> relay, or else the cores
//! ```

use std::net::{SocketAddr, UdpSocket};
use std::path::PathBuf;

use foreshore::catalog::PluginSettings;
use foreshore::{Db, Grant};
use foreshore_tests::{Cluster, Conditions, Cores, Process, Proxy, WAIT_LIMIT, plugin, scopes};

/// Enough for a round, which is checked against it, and little enough that a long run trims it.
const CORE_LOG: &str = "8MiB";
/// A few seconds' worth, so that an edge that was away copies anew and a watcher loses its place.
const RELAY_LOG: &str = "32KiB";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Node {
    Core(usize),
    Relay,
    Shop,
    Depot,
}

impl Node {
    pub const CORES: [Self; 3] = [Self::Core(0), Self::Core(1), Self::Core(2)];
    pub const EDGES: [Self; 3] = [Self::Relay, Self::Shop, Self::Depot];

    pub fn all() -> impl Iterator<Item = Self> {
        Self::CORES.into_iter().chain(Self::EDGES)
    }

    pub fn name(self) -> String {
        match self {
            Self::Core(number) => Cores::name(number),
            edge => format!("{edge:?}").to_lowercase(),
        }
    }

    fn place(self) -> usize {
        Self::all().position(|node| node == self).expect("there are three cores")
    }
}

/// How a client reaches the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// It has logged in, and moves among the cores.
    Roaming,
    /// It has logged in at the relay, on the shop's line.
    Relayed,
    /// It is on the node's machine, so it stays with that node whatever becomes of the network.
    Beside(Node),
}

impl Route {
    /// Also the name of the folder with its identity.
    pub fn name(self) -> String {
        match self {
            Self::Beside(node) => node.name(),
            client => format!("{client:?}").to_lowercase(),
        }
    }
}

pub struct Site {
    edges: Vec<Process>,
    pub cores: Cores,
    /// For each node: the proxy in front of a core, or an edge's to its upstreams.
    lines: Vec<Vec<Proxy>>,
}

impl Site {
    pub async fn start() -> Self {
        let (flags, front) = core_flags();
        let mut cores = Cores::around(Cluster::start_with(&borrowed(&flags)).await).await;
        let mut lines = vec![vec![front]];
        for _ in 1..Node::CORES.len() {
            let (flags, front) = core_flags();
            cores.add(&borrowed(&flags)).await;
            lines.push(vec![front]);
        }
        cores.wait_for_voters(Node::CORES.len()).await;
        let settings =
            PluginSettings { read: scopes("*"), write: scopes("*"), ..Default::default() };
        let component = std::fs::read(plugin("probe")).expect("the plugin is readable");
        cores.admin.deploy("probe", component.into(), settings).await.expect("it deploys");

        let fronts = Vec::from_iter(lines.iter().map(|line| line[0].address()));
        let mut site = Self { edges: Vec::new(), cores, lines };
        site.add_edge(Node::Relay, &fronts, &["--log-retention", RELAY_LOG]).await;
        let relay = site.edges[0].address;
        site.add_edge(Node::Shop, &[relay], &[]).await;
        site.add_edge(Node::Depot, &[&[relay], &*fronts].concat(), &[]).await;

        let (cluster, at_relay) = (&site.cores.cluster, site.lines(Node::Shop)[0].address());
        for (route, address) in
            [(Route::Roaming, None), (Route::Relayed, Some(at_relay.to_string()))]
        {
            cluster.client(&route.name(), Grant::everything(), address.as_deref()).await;
        }
        site
    }

    async fn add_edge(&mut self, edge: Node, upstreams: &[SocketAddr], more: &[&str]) {
        let lines =
            Vec::from_iter(upstreams.iter().map(|to| Proxy::start(*to, Conditions::default())));
        let mut flags = vec!["--listen".into(), lasting_address().to_string()];
        for line in &lines {
            flags.extend(["--upstream".into(), line.address().to_string()]);
        }
        let flags = [&borrowed(&flags), more].concat();
        self.edges.push(self.cores.cluster.edge(&edge.name(), Grant::everything(), &flags).await);
        self.lines.push(lines);
        let db = self.connect(Route::Beside(edge)).await;
        db.sync().await.expect("the edge makes its first copy");
    }

    pub fn process(&mut self, node: Node) -> &mut Process {
        match node {
            Node::Core(number) => &mut self.cores[number],
            edge => &mut self.edges[edge.place() - Node::CORES.len()],
        }
    }

    pub fn lines(&self, node: Node) -> &[Proxy] {
        &self.lines[node.place()]
    }

    /// A new handle, which has seen nothing.
    pub async fn connect(&self, route: Route) -> Db {
        let connected =
            Db::connect_within(self.cores.cluster.path(&route.name()), WAIT_LIMIT).await;
        connected.unwrap_or_else(|error| panic!("{} cannot connect: {error}", route.name()))
    }

    /// Fails if the node has ended by itself, or has logged a panic.
    pub fn check_health(&mut self, node: Node) -> Result<(), String> {
        let process = self.process(node);
        if let Some(status) = process.exit_status() {
            return Err(format!("{} has ended by itself, with {status}", node.name()));
        }
        let log = process.log();
        let panic = log.lines().find(|line| line.contains("panicked at"));
        panic.map_or(Ok(()), |line| Err(format!("{} has logged: {line}", node.name())))
    }

    pub fn keep(&mut self) -> PathBuf {
        self.cores.cluster.keep()
    }
}

fn core_flags() -> ([String; 6], Proxy) {
    let address = lasting_address();
    let front = Proxy::start(address, Conditions::default());
    let [listen, advertise] = [address, front.address()].map(|it| it.to_string());
    let flags = ["--listen", &listen, "--advertise", &advertise, "--log-retention", CORE_LOG];
    (flags.map(String::from), front)
}

/// A free port below those that the system hands out, so that it is still free after a kill.
fn lasting_address() -> SocketAddr {
    let any = || SocketAddr::from(([127, 0, 0, 1], rand::random_range(15_000..32_000)));
    let mut tries = std::iter::repeat_with(any).take(100);
    tries.find(|address| UdpSocket::bind(address).is_ok()).expect("a free port on loopback")
}

fn borrowed(flags: &[String]) -> Vec<&str> {
    flags.iter().map(String::as_str).collect()
}
