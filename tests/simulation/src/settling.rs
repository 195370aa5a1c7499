//! Once the faults stop, everything must converge.

use std::rc::Rc;
use std::time::Duration;

use foreshore_model::admin::Admin;
use foreshore_model::catalog::Plugin;
use foreshore_model::{Grant, Position, Scopes};
use foreshore_server::Need;
use foreshore_state::replication;

use crate::edges::Edge;
use crate::setting::{RELAY, SINK, insist};
use crate::world::World;

/// Longer than any message or retry is on its way.
const DRAIN_TIME: Duration = Duration::from_secs(5);
const WAIT_LIMIT: Duration = Duration::from_mins(1);

pub async fn converge(world: &Rc<World>) {
    world.note("faults stopped", "");
    world.is_winding_down.set(true);
    *world.network.borrow_mut() = Default::default();
    world.edges.borrow().iter().for_each(|edge| edge.disk.fail_after(None));
    // What was filed under a fast clock is not due before the others have caught up with it.
    world.cluster.borrow_mut().voters.iter_mut().for_each(|it| it.skew = Duration::from_secs(101));
    world.scheduler.sleep(DRAIN_TIME).await;
    // Edges that name what their only relay lacks would wait for ever, and rightly.
    *world.edge(0).wanted.borrow_mut() = Scopes::all().into();
    let widen =
        Admin::SetGrant { member: RELAY.into(), grant: Grant::everything(), shared_grant: None };
    insist(world, widen, Plugin::default()).await;

    let deadline = world.elapsed() + WAIT_LIMIT;
    let edges = world.edges.borrow().clone();
    loop {
        let head = world.oracle.lock().history.head();
        // A quiet feed brings a position only if something waits for it.
        edges.iter().for_each(|edge| edge.prompter.note(world, Need::Position(head)));
        world.pause(900..1000).await;
        let lagging = edges.iter().find_map(|edge| lag_of(world, edge, head));
        if world.oracle.lock().sink_needs_replay() {
            world.note("dead letters replayed", "");
            insist(world, Admin::ReplaySink { name: SINK.into() }, Plugin::default()).await;
        }
        let unfinished = || {
            let oracle = world.oracle.lock();
            oracle
                .unfinished_policy()
                .or(oracle.unfinished_duty())
                .or(oracle.unfinished_retention(world.core_clock(0)))
        };
        let Some(lag) = lagging.or_else(unfinished) else { break };
        assert!(world.elapsed() < deadline, "no convergence: {lag}");
    }
    let oracle = world.oracle.lock();
    oracle.check_rejected_calls();
    oracle.check_rejected_patches();
    oracle.check_delayed();
    for edge in edges {
        oracle.check_nothing_lingers(edge.index, &edge.writer().unwrap().views.borrow());
    }
}

/// What an edge has yet to do.
fn lag_of(world: &World, edge: &Edge, head: Position) -> Option<String> {
    let lag = |what: String| Some(format!("edge {} {what}", edge.index));
    let Some(writer) = edge.writer() else { return lag("is down".into()) };
    let (view, status) = (writer.views.borrow().clone(), writer.status.borrow().clone());
    let oracle = world.oracle.lock();
    let grant = &oracle.history.at(head).catalog.members[&edge.member.name].grant;
    let due = replication::granted(&edge.wanted.borrow(), grant).rows();
    if !status.is_live || status.pending > 0 || status.copy.is_some() {
        lag(format!("stands thus: {status:?}"))
    } else if !oracle.history.leads_to(head, view.position()) {
        lag(format!("is at {}, and not yet at {head}", view.position()))
    } else if view.held.is_none() || view.held_rows() != due {
        lag(format!("holds {}, and should hold {due}", view.held_rows()))
    } else {
        let served = edge.wanted_members();
        oracle.members_amiss(&edge.member.name, &served, &view).and_then(lag)
    }
}
