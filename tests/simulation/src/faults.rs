//! What goes wrong. Each run has only some kinds of fault, so that none hides the others for ever.

use std::rc::Rc;
use std::time::Duration;

use foreshore_model::Grant;
use foreshore_model::admin::Admin;
use foreshore_model::catalog::Plugin;
use foreshore_model::feed::MemberClass;

use crate::consensus::VOTERS;
use crate::scheduler::Host;
use crate::setting::{
    EDGES, EVENTS, GROUP, TILL, events, some_grant, some_rows, some_shared_grant,
};
use crate::workload::return_to;
use crate::world::World;

const MOST_EDGES: usize = 6;

#[derive(Clone, Copy)]
enum Fault {
    Election,
    CoreCrash,
    CoreClockJump,
    Restore,
    Partition,
    LeaderCutOff,
    LeaderDeposed,
    ProposerStalled,
    MessageFaults,
    EdgeCrash,
    EdgeDiskFailure,
    EdgeRot,
    EdgeLogRot,
    EdgeClockJump,
    Clone,
    GrantChange,
    SharedGrantChange,
    ServedChange,
    ScopeChange,
    NamespaceRemade,
}

/// The more often a fault is here, the more often it comes.
const FAULTS: &[Fault] = &[
    Fault::Election,
    Fault::CoreCrash,
    Fault::CoreClockJump,
    Fault::Restore,
    Fault::Partition,
    Fault::Partition,
    Fault::LeaderCutOff,
    Fault::LeaderDeposed,
    Fault::ProposerStalled,
    Fault::MessageFaults,
    Fault::EdgeCrash,
    Fault::EdgeDiskFailure,
    Fault::EdgeDiskFailure,
    Fault::EdgeRot,
    Fault::EdgeLogRot,
    Fault::EdgeClockJump,
    Fault::Clone,
    Fault::GrantChange,
    Fault::GrantChange,
    Fault::SharedGrantChange,
    Fault::ServedChange,
    Fault::ScopeChange,
    Fault::NamespaceRemade,
];

pub async fn inject(world: &Rc<World>, duration: Duration) {
    let (end, setup_entries) = (world.elapsed() + duration, world.cluster.borrow().log_len());
    let faults: Vec<_> = FAULTS.iter().copied().filter(|_| world.rng.chance(0.6)).collect();
    let longest_pause = world.rng.pick(&[300, 800, 2000]);
    while world.elapsed() < end && !faults.is_empty() {
        world.pause(0..longest_pause).await;
        if world.rng.chance(0.3) {
            world.network.borrow_mut().mend();
        }
        inject_one(world, world.rng.pick(&faults), setup_entries);
    }
}

/// No restore goes back beyond the first `setup_entries` entries.
fn inject_one(world: &Rc<World>, fault: Fault, setup_entries: usize) {
    let (rng, edges) = (&world.rng, world.edges.borrow().len());
    let (voter, edge) = (rng.below(VOTERS), world.edge(rng.below(edges)));
    let hosts: Vec<_> = (0..VOTERS).map(Host::Core).chain((0..edges).map(Host::Edge)).collect();
    match fault {
        Fault::Election => world.hold_election(),
        Fault::CoreCrash => crash_core(world, voter),
        Fault::CoreClockJump => {
            let skew = rng.millis(0..rng.pick(&[500, 5_000, 100_000]));
            world.note("core's clock jumped", format_args!("{voter} to +{skew:?}"));
            world.cluster.borrow_mut().voters[voter].skew = skew;
        }
        Fault::Restore if rng.chance(0.5) => {
            (0..VOTERS).for_each(|voter| crash_core(world, voter));
            let entries = world.cluster.borrow().log_len().saturating_sub(rng.below(60));
            world.note("restore", entries.max(setup_entries));
            world.restore(entries.max(setup_entries));
        }
        Fault::Partition => {
            let (cut_off, share) = (rng.pick(&hosts), rng.pick(&[0.5, 1.0]));
            world.note("partition", format_args!("{cut_off:?}"));
            for other in hosts.into_iter().filter(|it| *it != cut_off && rng.chance(share)) {
                world.network.borrow_mut().cut(cut_off, other);
            }
        }
        Fault::LeaderCutOff => _ = cut_off_leader(world),
        // One that is merely cut off is soon stuck behind a batch that cannot commit, and so never
        // has the chance to give a stale answer.
        Fault::LeaderDeposed => {
            let former = cut_off_leader(world);
            (0..VOTERS).for_each(|_| world.hold_election());
            world.spawn(Host::Outside, async move |world| return_to(&world, former).await);
        }
        Fault::ProposerStalled => world.cluster.borrow_mut().stalls_next_proposal = true,
        Fault::MessageFaults => world.network.borrow_mut().mischief = rng.pick(&[0.0, 0.02, 0.1]),
        Fault::EdgeCrash if edge.writer().is_some() => {
            edge.will_lose_power.set(rng.chance(0.5));
            edge.stop(world);
        }
        Fault::EdgeDiskFailure => {
            edge.will_lose_power.set(rng.chance(0.8));
            edge.disk.fail_after(Some(2 + rng.below(rng.pick(&[20, 300]))));
        }
        Fault::EdgeRot if edge.writer().is_some() => {
            edge.stop(world);
            world.note("edge's file rotted", edge.index);
            edge.observer.borrow_mut().has_rotted = true;
            edge.disk.rot();
        }
        Fault::EdgeLogRot if edge.writer().is_some() && !edge.will_lose_power.get() => {
            edge.stop(world);
            world.note("edge's log rotted", edge.index);
            edge.observer.borrow_mut().has_rotten_log = true;
            edge.disk.rot_log(&edge.options.dir.join("log"));
        }
        Fault::EdgeClockJump => {
            let hours = rng.pick(&[-24 * 400, -1, 0, 1, 24 * 400]);
            world.note("edge's clock jumped", format_args!("{} by {hours} h", edge.index));
            edge.disk.skew_wall_clock(hours * 3_600_000_000);
        }
        Fault::Clone if edges < MOST_EDGES && edge.index > 0 => {
            world.note("edge cloned", format_args!("{} as {edges}", edge.index));
            world.oracle.lock().cloned(edge.index, edges);
            edge.duplicate(world).start(world);
        }
        Fault::GrantChange => {
            let member = if rng.chance(0.2) { TILL } else { rng.pick(&EDGES) }.to_owned();
            let shared_grant = rng.chance(0.3).then(|| GROUP.to_owned());
            let has_own = shared_grant.is_none() || rng.chance(0.3);
            let grant = if has_own { some_grant(rng) } else { Grant::default() };
            world.note("grant changed", format_args!("{member} {grant:?} {shared_grant:?}"));
            attempt(world, vec![Admin::SetGrant { member, grant, shared_grant }]);
        }
        Fault::SharedGrantChange => {
            let grant = some_shared_grant(rng);
            world.note("shared grant changed", format_args!("{grant:?}"));
            attempt(world, vec![Admin::SetSharedGrant { name: GROUP.into(), grant }]);
        }
        Fault::ServedChange => {
            use MemberClass::{Clients, Everyone, Nobody, Users};
            let all = rng.pick(&[Nobody, Users, Clients, Everyone]);
            world.note("served members changed", format_args!("{} {all:?}", edge.index));
            edge.serves.set(all);
            // As when its list of them is damaged.
            if rng.chance(0.5) {
                edge.served.take();
            }
        }
        Fault::ScopeChange => {
            let scopes = some_rows(rng);
            world.note("scopes changed", format_args!("{} {scopes}", edge.index));
            *edge.wanted.borrow_mut() = scopes;
        }
        Fault::NamespaceRemade => {
            world.note("namespace remade", EVENTS);
            let drop = Admin::DropNamespace { name: EVENTS.into() };
            attempt(world, vec![drop, Admin::CreateNamespace(events())]);
        }
        Fault::Restore | Fault::EdgeCrash | Fault::EdgeRot | Fault::EdgeLogRot | Fault::Clone => {}
    }
}

fn cut_off_leader(world: &World) -> usize {
    let leader = world.cluster.borrow().leader;
    world.note("leader cut off", leader);
    for other in (0..VOTERS).filter(|other| *other != leader) {
        world.network.borrow_mut().cut(Host::Core(leader), Host::Core(other));
    }
    leader
}

fn crash_core(world: &Rc<World>, voter: usize) {
    if world.is_up(Host::Core(voter)) {
        world.note("core crashed", voter);
        world.stop_core(voter);
        world.spawn(Host::Outside, async move |world| {
            world.pause(10..1000).await;
            world.start_core(voter);
        });
    }
}

fn attempt(world: &Rc<World>, changes: Vec<Admin>) {
    world.spawn(Host::Outside, async |world| {
        for change in changes {
            let change = async |core: crate::consensus::SimulatedCore| {
                core.administer(change, Plugin::default()).await
            };
            for _ in 0..3 {
                if world.ask_core(Host::Outside, change.clone()).await.is_ok() {
                    break;
                }
            }
        }
    });
}
