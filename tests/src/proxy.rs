//! A bad network on loopback: a UDP proxy with delay, loss, reordering, duplication, a rate cap
//! and partition.
//!
//! One thread receives every datagram and decides at once whether and when it will arrive. Another
//! sleeps until the earliest is due and sends it, because tokio's timers are too coarse for that.

use std::collections::{BTreeMap, HashMap};
use std::io::IoSliceMut;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use quinn::udp::{RecvMeta, UdpSocketState};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use tokio::io::Interest;
use tokio::sync::oneshot;
use tokio::task::AbortHandle;

/// Datagrams that fall due this close together share one wake-up.
const TICK: Duration = Duration::from_micros(250);
/// The queue of a capped link holds a round trip's worth, and at least this.
const SHORTEST_QUEUE: Duration = Duration::from_millis(20);
/// As on Ethernet. Loopback would carry larger packets than a long link does.
const LARGEST_PAYLOAD: usize = 1_472;
const MAX_BYTES_IN_FLIGHT: usize = 256 << 20;
/// So that the kernel adds no loss of its own. It may grant less.
const SOCKET_BUFFER: usize = 8 << 20;
/// Like a NAT, the proxy forgets a client that has been silent for this long.
const CLIENT_IDLE: Duration = Duration::from_secs(120);

/// What each direction of the link is like. All clients share it. The default is a perfect link.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Conditions {
    /// One way.
    pub delay: Duration,
    /// The share of datagrams that are dropped, from 0 to 1.
    pub loss: f64,
    /// The share of datagrams that are held back, for later ones to overtake.
    pub reorder: f64,
    /// Counts UDP payloads.
    pub bits_per_second: Option<u64>,
}

/// It stops when dropped.
pub struct Proxy {
    address: SocketAddr,
    shared: Arc<Shared>,
    stop_receiving: Option<oneshot::Sender<()>>,
    threads: Vec<JoinHandle<()>>,
}

impl Proxy {
    /// Panics unless `target` is on loopback.
    pub fn start(target: SocketAddr, conditions: Conditions) -> Self {
        assert!(target.ip().is_loopback(), "the proxy only serves loopback, which {target} is not");
        let front = Socket::bind(Ipv4Addr::LOCALHOST.into());
        let address = front.udp.local_addr().expect("it is bound");
        let state = State {
            conditions,
            up: Lane::new(1),
            down: Lane::new(2),
            clients: HashMap::new(),
            in_flight: BTreeMap::new(),
            bytes_in_flight: 0,
            admitted: 0,
            duplication: 0.0,
            unwelcome: Vec::new(),
            stopped: false,
        };
        let shared =
            Arc::new(Shared { target, front, state: Mutex::new(state), sooner: Condvar::new() });
        let (stop_receiving, stopped) = oneshot::channel();
        let (receiver, sender) = (shared.clone(), shared.clone());
        let threads = vec![
            std::thread::spawn(move || {
                let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build();
                runtime.expect("a runtime").block_on(async {
                    tokio::spawn(receiver.receive_from_clients());
                    stopped.await.ok();
                });
            }),
            std::thread::spawn(move || sender.deliver()),
        ];
        Self { address, shared, stop_receiving: Some(stop_receiving), threads }
    }

    /// What clients dial in place of the target.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Applies to datagrams sent from now on.
    pub fn set(&self, conditions: Conditions) {
        self.shared.state().conditions = conditions;
    }

    /// Cuts both directions, datagrams under way included, or mends both.
    pub fn partition(&self, cut: bool) {
        let mut state = self.shared.state();
        (state.up.cut, state.down.cut) = (cut, cut);
    }

    /// Cuts only the way back, so that requests arrive and their replies do not.
    pub fn lose_replies(&self, cut: bool) {
        self.shared.state().down.cut = cut;
    }

    /// Sends this share of datagrams twice, from 0 to 1.
    pub fn duplicate(&self, share: f64) {
        self.shared.state().duplication = share;
    }

    /// Cuts both directions for the clients, present and future, whose address passes `test`.
    pub fn shut_out(&self, test: impl Fn(SocketAddr) -> bool + Send + 'static) {
        let mut state = self.shared.state();
        for (address, client) in &mut state.clients {
            client.is_shut_out |= test(*address);
        }
        state.unwelcome.push(Box::new(test));
    }

    /// Makes the link perfect again, for every client.
    pub fn mend(&self) {
        let mut state = self.shared.state();
        (state.conditions, state.duplication) = Default::default();
        (state.up.cut, state.down.cut) = (false, false);
        state.unwelcome.clear();
        state.clients.values_mut().for_each(|client| client.is_shut_out = false);
    }

    /// How many datagrams have been dropped on arrival, delayed or sent twice.
    pub fn disturbed(&self) -> u64 {
        let state = self.shared.state();
        state.up.disturbed + state.down.disturbed
    }

    /// Gives every client a new address in the target's eyes. The old ones go dead.
    pub fn rebind(&self) {
        self.shared.state().clients.clear();
    }

    /// Bytes delivered to clients.
    pub fn bytes_down(&self) -> u64 {
        self.shared.state().down.delivered
    }

    /// Bytes delivered to the target.
    pub fn bytes_up(&self) -> u64 {
        self.shared.state().up.delivered
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.stop_receiving.take();
        self.shared.state().stopped = true;
        self.shared.sooner.notify_one();
        for thread in self.threads.drain(..) {
            thread.join().ok();
        }
    }
}

struct Shared {
    target: SocketAddr,
    front: Arc<Socket>,
    state: Mutex<State>,
    /// Tells the sending thread that something is due sooner than it thought.
    sooner: Condvar,
}

struct State {
    conditions: Conditions,
    up: Lane,
    down: Lane,
    clients: HashMap<SocketAddr, Client>,
    /// By time of arrival, then by order of admission.
    in_flight: BTreeMap<(Instant, u64), Datagram>,
    bytes_in_flight: usize,
    admitted: u64,
    duplication: f64,
    unwelcome: Vec<Box<dyn Fn(SocketAddr) -> bool + Send>>,
    stopped: bool,
}

#[derive(Clone, Copy)]
enum Direction {
    Up,
    Down,
}

struct Datagram {
    direction: Direction,
    from: Arc<Socket>,
    to: SocketAddr,
    payload: Box<[u8]>,
}

struct Client {
    upstream: Arc<Socket>,
    receiver: AbortHandle,
    last_heard: Instant,
    is_shut_out: bool,
}

impl Drop for Client {
    fn drop(&mut self) {
        self.receiver.abort();
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no thread of the proxy has panicked")
    }

    async fn receive_from_clients(self: Arc<Self>) {
        self.front
            .receive(|client, payloads| {
                let upstream = self.upstream_of(client);
                self.admit(Direction::Up, &upstream, client, payloads);
            })
            .await;
    }

    fn upstream_of(self: &Arc<Self>, address: SocketAddr) -> Arc<Socket> {
        let State { clients, unwelcome, .. } = &mut *self.state();
        if let Some(client) = clients.get_mut(&address) {
            client.last_heard = Instant::now();
            return client.upstream.clone();
        }
        clients.retain(|_, client| client.last_heard.elapsed() < CLIENT_IDLE);
        let upstream = Socket::bind(self.target.ip());
        let (shared, socket) = (self.clone(), upstream.clone());
        let receiver = tokio::spawn(async move {
            socket
                .receive(|from, payloads| {
                    if from == shared.target {
                        shared.admit(Direction::Down, &shared.front, address, payloads);
                    }
                })
                .await;
        });
        let (receiver, last_heard) = (receiver.abort_handle(), Instant::now());
        let is_shut_out = unwelcome.iter().any(|test| test(address));
        let client = Client { upstream: upstream.clone(), receiver, last_heard, is_shut_out };
        clients.insert(address, client);
        upstream
    }

    fn admit(
        &self,
        direction: Direction,
        from: &Arc<Socket>,
        client: SocketAddr,
        payloads: Payloads,
    ) {
        let now = Instant::now();
        let to = if let Direction::Up = direction { self.target } else { client };
        let mut state = self.state();
        if state.clients.get(&client).is_some_and(|client| client.is_shut_out) {
            state.lane(direction).disturbed += payloads.len() as u64;
            return;
        }
        let (conditions, duplication) = (state.conditions, state.duplication);
        let first_due = state.first_due();
        for payload in payloads.filter(|payload| payload.len() <= LARGEST_PAYLOAD) {
            let lane = state.lane(direction);
            let copies = 1 + u64::from(duplication > 0.0 && lane.random.random_bool(duplication));
            for copy in 0..copies {
                let has_room = state.bytes_in_flight + payload.len() <= MAX_BYTES_IN_FLIGHT;
                let lane = state.lane(direction);
                let due = has_room.then(|| lane.arrival(now, payload.len(), &conditions)).flatten();
                lane.disturbed += u64::from(copy > 0 || due != Some(now));
                let Some(due) = due else { continue };
                state.admitted += 1;
                state.bytes_in_flight += payload.len();
                let key = (due, state.admitted);
                let (from, payload) = (from.clone(), payload.into());
                state.in_flight.insert(key, Datagram { direction, from, to, payload });
            }
        }
        if state.first_due() != first_due {
            self.sooner.notify_one();
        }
    }

    fn deliver(&self) {
        let mut state = self.state();
        while !state.stopped {
            let now = Instant::now();
            let wait = state.first_due().map_or(CLIENT_IDLE, |due| due.duration_since(now));
            if !wait.is_zero() {
                state = self.sooner.wait_timeout(state, wait.max(TICK)).expect("as above").0;
            } else if let Some(Datagram { from, to, payload, .. }) = state.take_first() {
                drop(state);
                // A datagram that cannot be sent is lost, as on any network.
                from.udp.send_to(&payload, to).ok();
                state = self.state();
            }
        }
    }
}

impl State {
    fn lane(&mut self, direction: Direction) -> &mut Lane {
        match direction {
            Direction::Up => &mut self.up,
            Direction::Down => &mut self.down,
        }
    }

    fn first_due(&self) -> Option<Instant> {
        self.in_flight.first_key_value().map(|((due, _), _)| *due)
    }

    /// The earliest datagram, unless its lane has been cut meanwhile.
    fn take_first(&mut self) -> Option<Datagram> {
        let (_, datagram) = self.in_flight.pop_first()?;
        self.bytes_in_flight -= datagram.payload.len();
        let lane = self.lane(datagram.direction);
        if lane.cut {
            return None;
        }
        lane.delivered += datagram.payload.len() as u64;
        Some(datagram)
    }
}

/// One direction of the link.
pub struct Lane {
    cut: bool,
    delivered: u64,
    disturbed: u64,
    /// When a capped link will have sent all that is queued.
    busy_until: Instant,
    random: SmallRng,
}

impl Lane {
    pub fn new(seed: u64) -> Self {
        let random = SmallRng::seed_from_u64(seed);
        Self { cut: false, delivered: 0, disturbed: 0, busy_until: Instant::now(), random }
    }

    /// When a datagram that is sent `now` arrives, if it does.
    pub fn arrival(&mut self, now: Instant, bytes: usize, link: &Conditions) -> Option<Instant> {
        if self.cut {
            return None;
        }
        let mut sent = now;
        if let Some(rate) = link.bits_per_second {
            if self.busy_until > now + (2 * link.delay).max(SHORTEST_QUEUE) {
                return None;
            }
            let on_the_wire = Duration::from_nanos(bytes as u64 * 8_000_000_000 / rate.max(1));
            self.busy_until = self.busy_until.max(now) + on_the_wire;
            sent = self.busy_until;
        }
        if self.random.random::<f64>() < link.loss {
            return None;
        }
        if self.random.random::<f64>() < link.reorder {
            sent += (link.delay / 4).max(Duration::from_millis(2));
        }
        Some(sent + link.delay)
    }
}

/// Datagrams from one sender, which the kernel may hand over several at a time.
type Payloads<'a> = std::slice::Chunks<'a, u8>;

struct Socket {
    udp: UdpSocket,
    offload: UdpSocketState,
}

impl Socket {
    fn bind(ip: IpAddr) -> Arc<Self> {
        let udp = UdpSocket::bind((ip, 0)).expect("a free port on loopback");
        let offload = UdpSocketState::new((&udp).into()).expect("the socket takes its options");
        offload.set_recv_buffer_size((&udp).into(), SOCKET_BUFFER).ok();
        Arc::new(Self { udp, offload })
    }

    async fn receive(&self, mut each: impl FnMut(SocketAddr, Payloads)) {
        let watched = self.udp.try_clone().and_then(tokio::net::UdpSocket::from_std);
        let watched = watched.expect("the socket can be polled");
        let mut buffer = vec![0; 1 << 16];
        let mut meta = [RecvMeta::default()];
        loop {
            let received = watched.async_io(Interest::READABLE, || {
                let buffers = &mut [IoSliceMut::new(&mut buffer)];
                self.offload.recv((&self.udp).into(), buffers, &mut meta)
            });
            if received.await.is_ok() {
                let [RecvMeta { addr, len, stride, .. }] = meta;
                each(addr, buffer[..len].chunks(stride.max(1)));
            }
        }
    }
}
