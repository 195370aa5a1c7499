//! A user's edge, whose tokens expire and whose claims change.
//!
//! The provider gives tokens that last a second or two, and is often down. Signatures are left out, and
//! so is the closing of a connection at its expiry: each feed and each delivery must notice by itself.
//! The user's session at the core, the times of renewal and the edge's replica are the product's own.
//!
//! The edge is sometimes fed by the relay, for the life of one token. It always delivers to a core.
//! `notes` has the part of its grant that is under row filters.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use foreshore_core::machines::{Log, QueuedWrite, decide_write};
use foreshore_edge::EdgeOptions;
use foreshore_edge::machines::{Decision, WriterHandle, WriterLoop};
use foreshore_edge_replica::{OutboxBatch, OutboxSender, rows_after};
use foreshore_engine::is_queueable;
use foreshore_model::admin::{Admin, NewNamespace};
use foreshore_model::catalog::Plugin;
use foreshore_model::feed::{FeedEvent, MemberClass};
use foreshore_model::user::{NewIssuer, User};
use foreshore_model::{
    Error, ErrorKind, Format, Grant, Mode, Outcome, Put, Result, Role, Rule, Scope, Scopes,
    Timestamp, Write,
};
use foreshore_net::renewal_delay;
use foreshore_protocol::Delivery;
use foreshore_server::{Identity, Login, Verified};
use foreshore_state::Table;
use foreshore_state::keys::Scoped;
use serde_json::json;

use crate::consensus::{SimulatedCore, VOTERS};
use crate::disk::Disk;
use crate::edges::THE_RELAY;
use crate::feeds::{self, Follows};
use crate::notes::{self, NOTES};
use crate::oracle::items_in;
use crate::rows::rows_in;
use crate::scheduler::Host;
use crate::sessions::send;
use crate::setting::{insist, member};
use crate::world::{START, World};

/// The user may write `ann/`, and read that and the records of one team. `bob/` is another user's.
const DIARIES: &str = "diaries";
const NAME: &str = "idp:ann";
const OWN: &str = "ann/";
const OTHERS: &str = "bob/";
const TEAMS: [&str; 2] = ["red", "blue"];
/// The life of the token that is given once the faults have stopped.
const LAST_LIFE: Duration = Duration::from_hours(1);
const WAIT_LIMIT: Duration = Duration::from_mins(1);

#[derive(Clone, Copy, Debug, PartialEq)]
struct Token {
    team: &'static str,
    expires_at: Timestamp,
}

impl Token {
    fn verified(self) -> Verified {
        let claims = json!({"iss": "provider", "aud": "app", "sub": "ann", "team": self.team});
        let user = User { issuer: "idp".into(), claims: claims.to_string().into(), token: None };
        Verified { name: NAME.into(), user: Arc::new(user), expires_at: self.expires_at, key: None }
    }

    fn is_last(self, world: &World) -> bool {
        self.expires_at > now(world) + LAST_LIFE / 2
    }
}

/// Tokens go by the true time.
fn now(world: &World) -> Timestamp {
    START + world.elapsed()
}

/// A connection to one core, as that core has it.
pub struct Connection {
    voter: usize,
    /// The relay feeds the edge in that core's place.
    is_relayed: bool,
    login: Arc<Login>,
    /// Kept apart from the login, in order to check it.
    expires_at: Cell<Timestamp>,
}

impl Connection {
    pub fn identity(&self) -> Identity {
        Identity::User(self.login.clone())
    }

    /// For the events that a feed has just given.
    pub fn check_may_send(&self, world: &World, events: &[FeedEvent]) {
        let is_allowed = events.is_empty() || now(world) < self.expires_at.get();
        assert!(is_allowed, "G9: a feed went on after its user's token had expired");
        events.iter().for_each(notes::check_may_send);
    }

    fn renew(&self, core: &SimulatedCore, token: Token) -> Result<()> {
        let (own, view) = (member("core", Role::Core), core.view());
        self.login.member(&own, view.catalog())?;
        self.login.renew(token.verified(), &own, view.catalog())?;
        self.expires_at.set(token.expires_at);
        Ok(())
    }

    /// The token may expire while the entries wait for the sequencer.
    async fn deliver(&self, core: SimulatedCore, entries: Vec<Delivery>) -> Result<Vec<Decision>> {
        let own = member("core", Role::Core);
        let caller = self.identity().caller(&own, core.view().catalog(), &[])?;
        let is_allowed = now(&core.world) < self.expires_at.get();
        assert!(is_allowed, "G9: an outbox was taken after its user's token had expired");
        core.confirm_leader().await?;
        core.sequence(move |sequencer| {
            let writes = entries.into_iter().filter_map(QueuedWrite::of);
            writes.map(|write| decide_write(sequencer, (&own, &caller), &write)).collect()
        })
        .await
    }
}

pub struct Device {
    disk: Disk,
    writer: RefCell<Option<Rc<WriterHandle>>>,
    /// The newest that the provider has given. The application keeps it through a crash.
    token: Cell<Token>,
    is_provider_down: Cell<bool>,
    /// The ids whose writes the edge has acknowledged.
    written: RefCell<BTreeSet<String>>,
}

/// Ends the process before its files are dropped, as a kill does.
struct Halt<'a>(&'a Device);

impl Drop for Halt<'_> {
    fn drop(&mut self) {
        self.0.disk.halt();
        self.0.writer.take();
    }
}

/// Adds the issuer, and starts the user's edge.
pub async fn start(world: &Rc<World>) -> Rc<Device> {
    let diaries = NewNamespace::new(DIARIES).mode(Mode::Timestamp).format(Format::Bytes);
    for new in [diaries, NewNamespace::new(NOTES).mode(Mode::Timestamp)] {
        // The cores' clocks jump, and no write here may be rejected for that.
        let new = new.rule(Rule::MaxFuture(Duration::from_hours(1)));
        insist(world, Admin::CreateNamespace(new), Plugin::default()).await;
    }
    if world.rng.chance(0.3) {
        world.edge(0).serves.set(MemberClass::Clients);
    }
    let under = |prefix: &&str| Scope::new(DIARIES, *prefix);
    let read = ["{sub}/", "{team}/"].iter().map(under).collect();
    let grant = Grant { read, write: Scopes::only(under(&"{sub}/")), ..notes::template() };
    let issuer = NewIssuer::new("idp", "provider", "app", grant);
    insist(world, Admin::AddIssuer { issuer, keys: Vec::new() }, Plugin::default()).await;

    let device = Rc::new(Device {
        disk: Disk::new(world.rng.clone(), world.scheduler.time.clone()),
        writer: RefCell::default(),
        token: Cell::new(Token { team: TEAMS[0], expires_at: START }),
        is_provider_down: Cell::new(false),
        written: RefCell::default(),
    });
    world.scheduler.spawn(Host::Outside, device.clone().run(world.clone()));
    world.scheduler.spawn(Host::Outside, write_for_others(world.clone()));
    world.scheduler.spawn(Host::Outside, notes::write_at_the_core(world.clone()));
    device
}

async fn write_for_others(world: Rc<World>) {
    while !world.is_winding_down.get() {
        let id = format!("{}{}", world.rng.pick(&["red/", "blue/", OTHERS]), world.rng.below(3));
        let write = Write::from(Put::new(DIARIES, id, world.rng.number().to_string()));
        send(&world, None, async |core, it| core.write(write, it).await).await.ok();
        world.pause(100..900).await;
    }
}

impl Device {
    async fn run(self: Rc<Self>, world: Rc<World>) {
        let mut options = EdgeOptions::new("edge");
        options.memory_budget = 16 << 20;
        loop {
            let opened = WriterHandle::open(&options, Arc::new(self.disk.boot()));
            let (writer, mut writer_loop) = opened
                .unwrap_or_else(|error| panic!("G1: the user's edge does not start: {error}"));
            let (writer, halt) = (Rc::new(writer), Halt(&self));
            *self.writer.borrow_mut() = Some(writer.clone());
            tokio::select! {
                biased;
                never = run_writer(&world, &writer, &mut writer_loop) => match never {},
                never = self.run_sessions(&world, &writer) => match never {},
                () = self.write_until_crash(&world, &writer) => {}
            }
            drop(halt);
            drop((writer, writer_loop));
            self.disk.lose_power();
            world.note("user's edge lost power", "");
            world.pause(10..500).await;
        }
    }

    /// The application, which also decides when the provider is down.
    async fn write_until_crash(&self, world: &World, writer: &WriterHandle) {
        let own = member(NAME, Role::Edge);
        while !world.is_winding_down.get() {
            if world.rng.chance(0.02) {
                return;
            }
            if world.rng.chance(0.1) {
                self.is_provider_down.set(!self.is_provider_down.get());
            }
            let id = format!("{OWN}{:x}", world.rng.number());
            let write = Write::from(Put::new(DIARIES, id.clone(), "dear diary"));
            let catalog = writer.views.borrow().replica.catalog.clone();
            let caller =
                Identity::Local.caller(&own, &catalog, &[]).expect("it is the edge itself");
            if is_queueable(&catalog, &write)
                && let Ok(Some(receipt)) = writer.enqueue(caller, write.into()).await
                && receipt.entry.is_some()
            {
                let has_expired = self.token.get().expires_at <= now(world);
                world.note(
                    if has_expired { "write queued while expired" } else { "user wrote" },
                    &id,
                );
                self.written.borrow_mut().insert(id);
            }
            write_note(world, writer).await;
            world.pause(0..600).await;
        }
        std::future::pending().await
    }

    /// The token callback.
    fn fetch(&self, world: &World) -> Token {
        let (old, rng) = (self.token.get(), &world.rng);
        let life = match world.is_winding_down.get() {
            true if old.is_last(world) => return old,
            true => LAST_LIFE,
            false if self.is_provider_down.get() => return old,
            false => rng.millis(400..3_000),
        };
        let team = if rng.chance(0.3) { rng.pick(&TEAMS) } else { old.team };
        self.token.set(Token { team, expires_at: now(world) + life });
        self.token.get()
    }

    async fn run_sessions(&self, world: &Rc<World>, writer: &WriterHandle) -> Infallible {
        loop {
            let held = Some(self.token.get()).filter(|token| now(world) < token.expires_at);
            let (token, time) =
                (held.unwrap_or_else(|| self.fetch(world)), world.scheduler.time.clone());
            let connection = Rc::new(Connection {
                voter: world.rng.below(VOTERS),
                is_relayed: world.edge(0).serves.get() != MemberClass::Nobody
                    && !world.is_winding_down.get()
                    && world.rng.chance(0.5),
                login: Login::new(Role::Edge, token.verified(), move || START + time.elapsed()),
                expires_at: Cell::new(token.expires_at),
            });
            let Err(cause) = tokio::select! {
                biased;
                ended = follow(world, writer, &connection) => ended,
                ended = deliver(world, writer, &connection) => ended,
                never = self.renew(world, &connection, token), if !connection.is_relayed => {
                    match never {}
                }
            };
            let has_expired = cause.kind() == ErrorKind::Expired;
            world.note(if has_expired { "token expired" } else { "user's session ended" }, cause);
            writer.end_feed(Scopes::default().into()).await.unwrap();
            world.pause(20..200).await;
        }
    }

    async fn renew(
        &self,
        world: &Rc<World>,
        connection: &Rc<Connection>,
        mut presented: Token,
    ) -> Infallible {
        loop {
            let (left, random) = (presented.expires_at.since(now(world)), world.rng.below(100));
            world.scheduler.sleep(renewal_delay(left, random as f64 / 100.0)).await;
            let (token, at_core) = (self.fetch(world), connection.clone());
            let renew = async move |core: SimulatedCore| at_core.renew(&core, token);
            if token != presented
                && world.ask_voter(Host::Outside, connection.voter, renew).await.is_ok()
            {
                let has_moved = token.team != presented.team;
                world.note(if has_moved { "claims changed" } else { "token renewed" }, token.team);
                presented = token;
            }
        }
    }

    /// Once the cluster has settled, the edge must come to hold just what its last token gives, and the
    /// core must have each write that it acknowledged.
    pub async fn converge(&self, world: &World) {
        let deadline = world.elapsed() + WAIT_LIMIT;
        while let Some(lag) = self.lag(world) {
            assert!(world.elapsed() < deadline, "no convergence: the user's edge {lag}");
            world.pause(200..400).await;
        }
        let oracle = world.oracle.lock();
        let head = oracle.history.at(oracle.history.head());
        for id in self.written.borrow().iter() {
            let is_kept = head.item(DIARIES, id).is_some() || oracle.history.restores > 0;
            assert!(is_kept, "G1: the user's write of {id} is lost");
        }
    }

    fn lag(&self, world: &World) -> Option<String> {
        let Some(writer) = self.writer.borrow().clone() else { return Some("is down".into()) };
        let (view, status) = (writer.views.borrow().clone(), writer.status.borrow().clone());
        let token = self.token.get();
        if !token.is_last(world) || !status.is_live || status.pending > 0 || status.copy.is_some() {
            return Some(format!("has {token:?}, and stands thus: {status:?}"));
        }
        let (oracle, team) = (world.oracle.lock(), format!("{}/", token.team));
        let head = oracle.history.at(oracle.history.head());
        let mut due = Vec::new();
        for prefix in [OWN, &team] {
            let scope = Scope::new(DIARIES, prefix);
            if !view.holds_all(&scope) {
                return Some(format!("lacks {scope}"));
            }
            let items = items_in(&head.reader(), &scope);
            if items != items_in(&view.reader(head.time), &scope) {
                return Some(format!("has other rows in {scope} than the core"));
            }
            due.extend(items.into_iter().map(|item| item.id));
        }
        let anns = notes::anns_in(&head.reader());
        if !view.reaches(NOTES, "") || anns != notes::anns_in(&view.reader(head.time)) {
            return Some("has other notes than the core".into());
        }
        due.extend(anns.into_iter().map(|item| item.id));
        let stray = stored_ids(&writer).into_iter().find(|id| !due.contains(id));
        stray.map(|id| format!("breaks G9: it still has {id}"))
    }
}

async fn write_note(world: &World, writer: &WriterHandle) {
    let (view, op) = (writer.views.borrow().clone(), notes::some_op(world, "ann", None));
    let caller = Identity::Local.caller(&member(NAME, Role::Edge), view.catalog(), &[]);
    let (id, write) = (op.id().to_owned(), Write::from(op));
    if is_queueable(view.catalog(), &write)
        && let Ok(Some(receipt)) = writer.enqueue(caller.unwrap(), write.into()).await
        && let [Outcome::Queued(stamp)] = receipt.outcomes[..]
    {
        notes::check_stamp(world, &view, &id, stamp);
    }
}

fn stored_ids(writer: &WriterHandle) -> Vec<String> {
    let view = writer.views.borrow().clone();
    let rows = rows_in(&view.snapshot, Table::Item.range());
    rows.iter().map(|(key, _)| Scoped::parse(key).unwrap().id.to_string()).collect()
}

async fn run_writer(
    world: &World,
    writer: &WriterHandle,
    writer_loop: &mut WriterLoop,
) -> Infallible {
    let mut views = writer.views.clone();
    loop {
        world.pause(1..60).await;
        writer_loop.step().unwrap_or_else(|error| panic!("the user's edge has stopped: {error}"));
        if views.has_changed().unwrap() {
            let view = views.borrow_and_update().clone();
            for row in rows_after(&view.snapshot, Table::Rejected, 0) {
                let (_, rejected) = row.unwrap();
                let is_bobs = rejected.write.ops[0].ns() == NOTES
                    && rejected.cause.is_some_and(|cause| cause.kind() == ErrorKind::Denied);
                assert!(is_bobs, "G1: a write that the user may make was rejected");
            }
            notes::check_view(world, &view);
            let stray = stored_ids(writer).into_iter().find(|id| id.starts_with(OTHERS));
            assert_eq!(stray, None, "G9: the user's edge has another user's row");
        }
    }
}

async fn follow(
    world: &Rc<World>,
    writer: &WriterHandle,
    connection: &Rc<Connection>,
) -> Result<Infallible> {
    let follow = writer.end_feed(Scopes::all().into()).await?;
    let follows = Follows { to: Host::Outside, name: NAME.into(), user: Some(connection.clone()) };
    let upstream = if connection.is_relayed { THE_RELAY } else { Host::Core(connection.voter) };
    let (mut feed, _prompts) = feeds::open_for(world, (follows, upstream), follow).await?;
    loop {
        let event = world.within(2_000, feed.recv()).await.flatten();
        writer.feed(event.ok_or_else(|| Error::unavailable("the feed broke"))??).await?;
        if connection.is_relayed {
            world.note("user's edge fed by the relay", "");
        }
    }
}

async fn deliver(
    world: &Rc<World>,
    writer: &WriterHandle,
    connection: &Rc<Connection>,
) -> Result<Infallible> {
    let mut sender = OutboxSender::default();
    let sleep = |time| world.scheduler.sleep(time);
    loop {
        let OutboxBatch { entries, deliveries, .. } =
            writer.next_batch(&mut sender, 2 << 10, sleep).await?;
        let at_core = connection.clone();
        let deliver = async move |core: SimulatedCore| at_core.deliver(core, deliveries).await;
        match world.ask_core(Host::Outside, deliver).await {
            Ok(decisions) => writer.record_decisions(sender.delivered(entries, decisions)?).await?,
            Err(_) => world.pause(20..200).await,
        }
    }
}
