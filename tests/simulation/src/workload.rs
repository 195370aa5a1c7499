//! What clients and applications do: write, call, read and watch.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use foreshore_core::machines::Log;
use foreshore_edge::machines::WriterHandle;
use foreshore_edge_replica::{CallToQueue, rows_after};
use foreshore_engine::{Watcher, is_queueable};
use foreshore_model::admin::Admin;
use foreshore_model::{
    Append, Call, CallOrigin, Condition, Delay, Delete, DeleteRange, ErrorKind, Event, Expiry, Op,
    Patch, Put, QueuedCall, Result, Role, Scope, Task, Timestamp, Version, Watch, Write,
};
use foreshore_server::{Caller, Dispatcher, Identity, LiveWatch, WatchOwner};
use foreshore_state::{Snapshot, Table, View};
use tokio::sync::watch;

use crate::consensus::SimulatedCore;
use crate::edges::Edge;
use crate::oracle::Trace;
use crate::scheduler::Host;
use crate::sessions::{lone_id, send};
use crate::setting::{
    COUNTERS, EVENTS, FACTS, NAMESPACES, REGISTERS, SHOPS, SINK, TALLIES, TILL, TRAIL, VISITS,
    identity, member,
};
use crate::world::{START, World};

const CLIENTS: usize = 3;

pub fn start(world: &Rc<World>) {
    for _ in 0..CLIENTS {
        world.spawn(Host::Outside, async |world| {
            while !world.is_winding_down.get() {
                match world.rng.below(7) {
                    0 | 1 => use_register(&world).await,
                    2 if world.rng.chance(0.4) => patch(&world).await,
                    2 => call(&world).await,
                    3 if world.rng.chance(0.3) => administer(&world).await,
                    3 => delay(&world).await,
                    _ => write(&world).await,
                }
                world.pause(0..250).await;
            }
        });
    }
}

/// Repeats a request until it has an answer.
async fn persist<T: 'static>(
    world: &Rc<World>,
    request: impl AsyncFnOnce(SimulatedCore) -> Result<T> + Clone + 'static,
) -> Result<T> {
    loop {
        match world.ask_core(Host::Outside, request.clone()).await {
            Err(error) if error.is_transient() => world.pause(1..40).await,
            answer => return answer,
        }
    }
}

fn some_id(world: &World) -> String {
    format!("{}{}", world.rng.pick(&SHOPS), world.rng.below(2))
}

fn unique_value(world: &World) -> String {
    format!("{:016x}", world.rng.number())
}

/// Reads the latest, then writes on the condition that nothing has changed, or on none.
async fn use_register(world: &Rc<World>) {
    let (id, asked) = (some_id(world), world.oracle.lock().history_point());
    let wanted = id.clone();
    let read = persist(world, async move |seat| {
        seat.confirm_leader().await?;
        let view = seat.view();
        let item =
            view.reader(Timestamp::MIN).get(view.catalog().namespace(REGISTERS)?, &wanted, b"");
        Ok((view.position(), item?))
    });
    let (position, item) = read.await.unwrap();
    world.oracle.lock().check_latest(asked, position);
    let condition = item.map_or(Condition::Absent, |item| Condition::Version(item.version));
    let condition = Some(condition).filter(|_| world.rng.chance(0.8));
    world.pause(0..150).await;
    put_register(world, id, condition, None).await;
}

/// Writes a register, and then asks a `former` leader to write it if it is still the same.
pub async fn return_to(world: &Rc<World>, former: usize) {
    let id = some_id(world);
    let version = put_register(world, id.clone(), None, None).await;
    world.note("former leader asked", former);
    put_register(world, id, version.map(Condition::Version), Some(former)).await;
}

async fn put_register(
    world: &Rc<World>,
    id: String,
    condition: Option<Condition>,
    first_asked: Option<usize>,
) -> Option<Version> {
    let put = Put { condition, ..Put::new(REGISTERS, id, unique_value(world)) };
    let asked = world.oracle.lock().will_put(&put);
    let write = Write::from(put.clone());
    let answer = send(world, first_asked, async |seat, it| seat.write(write, it).await).await;
    world.note(if answer.is_ok() { "register written" } else { "condition failed" }, &put.id);
    let version = answer.as_ref().ok().and_then(|receipt| receipt.version);
    world.oracle.lock().check_put(asked, &put, answer);
    version
}

fn some_call(world: &World) -> (Call, (String, i64)) {
    let (id, bit) = world.oracle.lock().new_bit(world.rng.pick(&SHOPS));
    let argument = format!(r#"{{"ns":"{COUNTERS}","id":"{id}","by":{bit}}}"#);
    (Call { request: Some(lone_id(world)), ..Call::new("counter", "add", argument) }, (id, bit))
}

async fn call(world: &Rc<World>) {
    let ((call, bit), asked) = (some_call(world), world.oracle.lock().history_point());
    let result = send(world, None, async |seat, it| seat.call(call, it).await).await.unwrap();
    world.note("call answered", result.position);
    world.oracle.lock().check_call(asked, &bit, &result);
}

fn some_patch(world: &World) -> Patch {
    let (id, bit) = world.oracle.lock().new_bit(world.rng.pick(&SHOPS));
    Patch::new(world.rng.pick(&[TALLIES, TALLIES, COUNTERS]), id).add("$", bit)
}

async fn patch(world: &Rc<World>) {
    let patch = some_patch(world);
    let write = Write::from(patch.clone());
    let receipt = send(world, None, async |seat, it| seat.write(write, it).await).await.unwrap();
    world.note("patch answered", receipt.position);
    world.oracle.lock().check_patched(&patch, receipt.position);
}

/// Has a register written or a counter added to later, and sometimes calls that off.
async fn delay(world: &Rc<World>) {
    let (task, trace): (Task, _) = if world.rng.chance(0.5) {
        let put = Put::new(REGISTERS, some_id(world), unique_value(world));
        world.oracle.lock().will_put(&put);
        (
            Write { request: Some(lone_id(world)), ..put.clone().into() }.into(),
            Trace::Put(put.into()),
        )
    } else {
        let (call, bit) = some_call(world);
        (call.into(), Trace::Bit(bit))
    };
    let delay = Delay::after(world.rng.millis(0..2_000)).jitter(world.rng.millis(0..500));
    let kept = persist(world, async move |seat| {
        seat.as_admin(move |txn, admin| txn.delay((admin, Vec::new()), task, delay)).await
    });
    let kept = kept.await.unwrap();
    world.note("task delayed", kept.id);
    let mut must_run = Some(true);
    if world.rng.chance(0.3) {
        world.pause(0..1_000).await;
        let cancel = async move |seat: SimulatedCore| {
            seat.as_admin(move |txn, admin| txn.cancel_delayed((admin, &[]), kept.id)).await
        };
        must_run = world.ask_core(Host::Outside, cancel).await.is_ok().then_some(false);
        world.note("task cancelled", must_run.is_some());
    }
    world.oracle.lock().delayed(kept, trace, must_run);
}

/// Creates or drops an index, or has the sink replay.
async fn administer(world: &Rc<World>) {
    let (ns, name) = (VISITS.to_owned(), world.rng.pick(&["n", "tags"]).to_owned());
    let change = match world.rng.below(5) {
        0 => Admin::DropIndex { ns, name },
        1 => Admin::ReplaySink { name: SINK.into() },
        _ => Admin::CreateFieldIndex { ns, field: name.parse().unwrap(), name },
    };
    let change = async |seat: SimulatedCore| seat.administer(change, Default::default()).await;
    world.note("catalog changed", world.ask_core(Host::Outside, change).await.is_ok());
}

/// Events often repeat, and not always with the same value.
fn some_event(world: &World) -> Write {
    let rng = &world.rng;
    let time = START + Duration::from_secs(world.elapsed().as_secs())
        - Duration::from_secs(rng.below(8) as u64);
    let value = format!(r#"{{"n":{},"tags":[{},{}]}}"#, rng.below(4), rng.below(3), rng.below(3));
    let event = Append::new(VISITS, some_id(world), (time, rng.pick(&["a", "b"])), value).unwrap();
    Write { request: Some(lone_id(world)), ..event.into() }
}

/// Timestamps and expiries come from few values, so that they often tie.
fn some_write(world: &World) -> Write {
    if world.rng.chance(0.25) {
        return some_event(world);
    }
    if world.rng.chance(0.25) {
        return crate::validation::some_write(world);
    }
    let (rng, seconds) = (&world.rng, |count: usize| Duration::from_secs(count as u64));
    let (ns, id) = (rng.pick(&[FACTS, FACTS, EVENTS, TRAIL]), some_id(world));
    let key = || rng.pick(&["", "k", "l", "m"]);
    let around_now = START + seconds(world.elapsed().as_secs() as usize / 2 * 2 + 2);
    let timestamp =
        (ns != TRAIL && rng.chance(0.7)).then(|| around_now - seconds(2 * rng.below(3)));
    let op: Op = match rng.below(12) {
        0 => {
            let items = [("k", unique_value(world)), ("m", unique_value(world))];
            return Write { request: Some(lone_id(world)), ..Write::replace(ns, &id, None, items) };
        }
        1 => DeleteRange { timestamp, ..DeleteRange::record(ns, id).from(key()) }.into(),
        2 | 3 => Delete { timestamp, ..Delete::new(ns, id).key(key()) }.into(),
        _ => {
            let expires = ns != TRAIL && rng.chance(0.3);
            let expiry = expires.then(|| Expiry::After(seconds(2 + 2 * rng.below(3))));
            Put { timestamp, expiry, ..Put::new(ns, id, unique_value(world)).key(key()) }.into()
        }
    };
    Write { request: Some(lone_id(world)), ..Write::new().and(op) }
}

async fn write(world: &Rc<World>) {
    let write = some_write(world);
    if let Ok(receipt) = send(world, None, async |seat, it| seat.write(write, it).await).await {
        world.note("write answered", format_args!("{:?}", receipt.outcomes));
        world.oracle.lock().check_committed(receipt.position);
    }
}

/// An application on an edge, and a till that writes through it. It outlives the edge's crashes, so
/// that it hears an acknowledgement given just before one.
pub async fn use_edge(world: Rc<World>, edge: Rc<Edge>) {
    while !world.is_winding_down.get() {
        if let Some(writer) = edge.writer() {
            let identity = match world.rng.chance(0.3) {
                true => {
                    edge.served.borrow_mut().add(TILL);
                    identity(TILL, Role::Client)
                }
                false => Identity::Local,
            };
            let caller = identity.caller(&edge.member, writer.views.borrow().catalog(), &[]);
            let queued = match (caller, world.rng.below(13)) {
                (Err(_), _) => Ok(None),
                (_, 0) => dismiss(&world, &writer).await.map(|()| None),
                (Ok(caller), 1..4) => queue_call(&world, &writer, caller).await,
                (Ok(caller), 4..7) => queue_patch(&world, &writer, caller).await,
                (Ok(caller), _) => queue_write(&world, &writer, caller).await,
            };
            match queued {
                Ok(Some(entry)) => edge.observer.borrow_mut().acknowledged(entry),
                Err(error) => assert_ne!(error.kind(), ErrorKind::Internal, "{error}"),
                Ok(None) => {}
            }
        }
        world.pause(0..500).await;
    }
}

async fn queue_write(world: &World, writer: &WriterHandle, caller: Caller) -> Result<Option<u64>> {
    let write = some_write(world);
    if !is_queueable(writer.views.borrow().catalog(), &write) {
        return Ok(None);
    }
    let Some(receipt) = writer.enqueue(caller, write.into()).await? else {
        world.note("outbox full", "");
        return Ok(None);
    };
    world.note("write queued", format_args!("{:?}", receipt.entry));
    Ok(receipt.entry)
}

/// Some have no id of the client's, which the core would have forgotten after a long outage.
async fn queue_patch(world: &World, writer: &WriterHandle, caller: Caller) -> Result<Option<u64>> {
    let request = world.rng.chance(0.5).then(|| lone_id(world));
    let write = Write { request, ..some_patch(world).queued().into() };
    let entry = writer.enqueue(caller, write.into()).await?.and_then(|receipt| receipt.entry);
    world.note("patch queued", format_args!("{entry:?}"));
    Ok(entry)
}

async fn queue_call(world: &World, writer: &WriterHandle, caller: Caller) -> Result<Option<u64>> {
    let ((call, _), view) = (some_call(world), writer.views.borrow().clone());
    caller.member.grant.check_call(&call.plugin)?;
    let plugin = view.catalog().plugin(&call.plugin)?.clone();
    let hash = plugin.hash.clone();
    let origin =
        CallOrigin::new(writer.clock.now().max(view.replica.time.next()), hash, world.rng.number());
    let (value, write) = match world.components.plugins.run_speculatively(
        view,
        (&plugin, &caller.member),
        &call,
        origin.at,
    )? {
        Some(speculative) => (speculative.value?, speculative.write),
        None => Default::default(),
    };
    let call = CallToQueue { queued: QueuedCall { call, origin }, write, value };
    let entry = writer.enqueue_call(caller, call.into()).await?.and_then(|result| result.entry);
    world.note("call queued", format_args!("{entry:?}"));
    Ok(entry)
}

/// A call or a patch is not tried again, since a clone of the edge might try it too.
async fn dismiss(world: &World, writer: &WriterHandle) -> Result<()> {
    let view = writer.views.borrow().clone();
    let first = rows_after(&view.snapshot, Table::Rejected, 0).next().transpose()?;
    let Some((entry, rejected)) = first else { return Ok(()) };
    world.note("rejected entry dismissed", entry);
    let retry = rejected.call.is_none() && rejected.id.is_none() && world.rng.chance(0.5);
    writer.dismiss(Some(entry), retry, None).await.map(drop)
}

/// Watches one scope after another on a node, slowly.
pub async fn watch<S: Snapshot>(
    world: Rc<World>,
    views: watch::Receiver<Arc<View<S>>>,
    dispatcher: Arc<Dispatcher<S>>,
) {
    tokio::join!(biased; watch_commits(&world, &dispatcher), crate::snapshots::read_slowly(&world, &views));
}

async fn watch_commits<S: Snapshot>(world: &World, dispatcher: &Arc<Dispatcher<S>>) {
    let own = member("admin", Role::Admin);
    let owner = WatchOwner { own, identity: Identity::Local, via: Vec::new() };
    loop {
        world.pause(50..300).await;
        let scope = Scope::new(world.rng.pick(&NAMESPACES), world.rng.pick(&["", "a/"]));
        let view = dispatcher.view();
        if !view.holds(scope.ns(), scope.prefix()) {
            continue;
        }
        let watcher = Watcher::new(Watch::new(scope.clone()), &view, START).unwrap();
        let mut watcher = LiveWatch::new(watcher, owner.clone(), dispatcher.clone()).unwrap();
        drop(view);
        loop {
            world.pause(if world.rng.chance(0.2) { 10..1000 } else { 0..20 }).await;
            let after = watcher.position();
            let events = match watcher.poll(START) {
                Ok(events) => events.unwrap_or_default(),
                Err(end) => {
                    assert_ne!(end.kind(), ErrorKind::Internal, "{end}");
                    break world.note("watch ended", end);
                }
            };
            let commits = events.iter().filter(|event| matches!(event, Event::Commit(_)));
            let told: Vec<_> = commits.filter_map(Event::position).collect();
            world.oracle.lock().check_watch(&scope, (after, watcher.position()), &told);
        }
    }
}
