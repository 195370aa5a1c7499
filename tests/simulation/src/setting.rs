//! The cluster that every run begins with, and the grants and scopes that it chooses among.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use foreshore_core::machines::SYSTEM;
use foreshore_model::admin::{Admin, NewNamespace};
use foreshore_model::catalog::{Member, Plugin};
use foreshore_model::{
    FilteredScope, Format, Grant, Mode, NewSink, Priority, Role, Rows, Rule, Scope, Scopes, Value,
};
use foreshore_net::Peer;
use foreshore_server::Identity;
use foreshore_state::Entry;

use crate::consensus::VOTERS;
use crate::cores::component_of;
use crate::edges::{Edge, Route};
use crate::rng::SeededRng;
use crate::scheduler::Host;
use crate::validation::{UNIQUE, seats};
use crate::world::World;

/// Serial, with conditions.
pub const REGISTERS: &str = "registers";
/// Serial, and written by a function and by patches. Each adds a bit of its own.
pub const COUNTERS: &str = "counters";
/// As [`COUNTERS`], but in either mode, and written only by patches.
pub const TALLIES: &str = "tallies";
/// Timestamp mode, with many ties.
pub const FACTS: &str = "facts";
/// Timestamp mode, with a horizon. It is sometimes dropped and made again.
pub const EVENTS: &str = "events";
/// In either mode, with a policy.
pub const TRAIL: &str = "trail";
/// Series of events, with a retention, and indexes of their fields that come and go.
pub const VISITS: &str = "visits";
pub const NAMESPACES: [&str; 7] = [REGISTERS, COUNTERS, TALLIES, FACTS, EVENTS, TRAIL, VISITS];
pub const RETENTION: Duration = Duration::from_secs(6);

/// In either mode, and written only under row filters.
pub const OWNED: &str = "owned";

/// It sends the changes of [`FACTS`].
pub const SINK: &str = "sink";
/// Every id begins with one of these.
pub const SHOPS: [&str; 2] = ["a/", "b/"];

pub const RELAY: &str = "relay";
pub const EDGES: [&str; 4] = [RELAY, "north", "east", "south"];
/// A client that writes through edges.
pub const TILL: &str = "till";
/// A shared grant, which members come to have and give up.
pub const GROUP: &str = "group";

/// As it enrolled. The catalog has its grant of the moment.
pub fn member(name: &str, role: Role) -> Arc<Member> {
    let (name, key, grant) = (name.into(), name.into(), Grant::everything());
    Arc::new(Member::new(name, role, grant, key))
}

pub fn identity(name: &str, role: Role) -> Identity {
    Identity::Peer(Arc::new(Peer { name: name.into(), role, key: name.into() }))
}

pub fn some_scopes(rng: &SeededRng) -> Scopes {
    let shop = rng.pick(&SHOPS);
    match rng.below(6) {
        0..3 => Scopes::all(),
        3 => NAMESPACES.iter().map(|ns| Scope::new(*ns, shop)).collect(),
        _ => NAMESPACES.iter().filter(|_| rng.chance(0.6)).map(|ns| Scope::new(*ns, "")).collect(),
    }
}

/// Sometimes with the namespaces of JSON under filters, in place of all or most of them.
pub fn some_rows(rng: &SeededRng) -> Rows {
    const FILTERS: [(&str, &[&str]); 3] = [
        (VISITS, &["n = 1", "n in (0, 2)", "n > 1", "tags contains 1"]),
        (TALLIES, &["$ > 2", "$ < 9", "$ in (1, 3, 7)"]),
        (OWNED, &["owner = 'ann'", "owner = 'bob'"]),
    ];
    let whole = some_scopes(rng);
    if rng.chance(0.6) {
        return whole.into();
    }
    let others = NAMESPACES.iter().filter(|ns| FILTERS.iter().all(|(it, _)| it != *ns));
    let mut others = Vec::from_iter(others.map(|ns| Scope::new(*ns, "")));
    others.extend(rng.chance(0.3).then(|| Scope::new(VISITS, SHOPS[1])));
    let mut filtered = Vec::new();
    for (ns, filters) in FILTERS {
        for _ in 0..rng.pick(&[1, 1, 2]) {
            let scope = Scope::new(ns, rng.pick(&["", "", SHOPS[0]]));
            filtered.push(FilteredScope::new(scope, rng.pick(filters)));
        }
    }
    Rows::new(whole.intersection(&others.into()), filtered)
}

pub fn some_grant(rng: &SeededRng) -> Grant {
    let call = rng.pick(&[&["*"][..], &["*"], &["counter", UNIQUE], &[UNIQUE]]);
    let call = call.iter().map(|plugin| plugin.to_string()).collect();
    let Rows { whole: read, filtered: read_where } = some_rows(rng);
    let write = if rng.chance(0.6) { read.clone() } else { some_scopes(rng) };
    Grant { read, write, call, read_where, ..Grant::default() }
}

pub fn some_shared_grant(rng: &SeededRng) -> Grant {
    let by_name = Scopes::from_iter([Scope::new(FACTS, "{name}/")]);
    some_grant(rng).union(&Grant { read: by_name, ..Grant::default() })
}

fn namespace(name: &str, mode: Mode) -> NewNamespace {
    NewNamespace::new(name).mode(mode).format(Format::Bytes)
}

pub fn events() -> NewNamespace {
    namespace(EVENTS, Mode::Timestamp).rule(Rule::PurgeAfter(Some(Duration::from_secs(4))))
}

/// Makes a change, unless it has been made.
pub async fn insist(world: &Rc<World>, change: Admin, checked: Plugin) {
    let change =
        async move |seat: crate::consensus::SimulatedCore| seat.administer(change, checked).await;
    while world.ask_core(Host::Outside, change.clone()).await.is_err_and(|it| it.is_transient()) {
        world.pause(5..50).await;
    }
}

pub async fn found(world: &Rc<World>) {
    world.scheduler.spawn(Host::Outside, world.clone().keep_consensus());
    world.scheduler.spawn(Host::Outside, world.clone().keep_leases());
    (0..VOTERS).for_each(|voter| world.start_core(voter));
    for plugin in world.components.checked.iter().map(|checked| checked.plugin.clone()) {
        let (name, settings) = (plugin.name.clone(), plugin.settings.clone());
        let component = Value::Inline(component_of(&plugin));
        insist(world, Admin::Deploy { name, component, settings }, plugin).await;
    }
    let trail = namespace(TRAIL, world.rng.pick(&[Mode::Serial, Mode::Timestamp]));
    let namespaces = [
        namespace(REGISTERS, Mode::Serial),
        NewNamespace::new(COUNTERS),
        NewNamespace::new(TALLIES).mode(world.rng.pick(&[Mode::Serial, Mode::Timestamp])),
        NewNamespace::new(OWNED).mode(world.rng.pick(&[Mode::Serial, Mode::Timestamp])),
        namespace(FACTS, Mode::Timestamp),
        events(),
        seats(),
        NewNamespace::new(VISITS).mode(Mode::Timestamp).rule(Rule::Retention(Some(RETENTION))),
        trail.rule(Rule::Policy(Some("keep-latest".into()))),
    ];
    for new in namespaces {
        insist(world, Admin::CreateNamespace(new), Plugin::default()).await;
    }
    let mut sink = NewSink::new(SINK, Scope::new(FACTS, ""), "https://endpoint.invalid");
    (sink.attempts, sink.dead_limit) = (world.rng.pick(&[0, 0, 2]), 3_000);
    insist(world, Admin::CreateSink { sink, key: vec![0; 32].into() }, Plugin::default()).await;
    let group = Admin::SetSharedGrant { name: GROUP.into(), grant: Grant::everything() };
    insist(world, group, Plugin::default()).await;
    let enrol = async |seat: crate::consensus::SimulatedCore| {
        let edges = EDGES.map(|name| member(name, Role::Edge));
        let mut members = edges.into_iter().chain([member(TILL, Role::Client)]);
        let enrolled = seat.sequence(move |sequencer| {
            sequencer.transact(SYSTEM, Priority::Foreground, |txn| {
                members.try_for_each(|it| txn.set_entry(Entry::Member(&it.name), &it))
            })
        });
        enrolled.await
    };
    while world.ask_core(Host::Outside, enrol).await.is_err() {}
    for name in EDGES.into_iter().chain([TILL]).filter(|_| world.rng.chance(0.3)) {
        let (member, shared_grant) = (name.into(), Some(GROUP.into()));
        let share = Admin::SetGrant { member, grant: Grant::default(), shared_grant };
        insist(world, share, Plugin::default()).await;
    }
    for (name, route) in
        EDGES.into_iter().zip([Route::Cores, Route::Cores, Route::Relay, Route::Either])
    {
        Edge::add(world, name, route).start(world);
    }
}
