//! G9 for writes under a row filter: two owners write the same few items, and neither may change the
//! other's, nor make one that is not its own.

use std::rc::Rc;

use foreshore_engine::Txn;
use foreshore_model::{
    Delete, DeleteRange, ErrorKind, Grant, Item, Op, Patch, Priority, Put, Query, Result, Scope,
    Write,
};
use foreshore_state::Snapshot;

use crate::consensus::SimulatedCore;
use crate::scheduler::Host;
use crate::setting::OWNED;
use crate::world::World;

const OWNERS: [&str; 2] = ["ann", "bob"];

pub fn start(world: &Rc<World>) {
    world.spawn(Host::Outside, async |world| {
        while !world.is_winding_down.get() {
            let author = world.rng.pick(&OWNERS);
            let op = some_op(&world);
            let write = async move |seat: SimulatedCore| {
                let written = seat.sequence(move |sequencer| {
                    sequencer
                        .transact(author, Priority::Foreground, |txn| write_as(txn, author, op))
                });
                written.await
            };
            match world.ask_core(Host::Outside, write).await {
                Ok(_) => world.note("filtered write made", author),
                Err(error) if error.kind() == ErrorKind::Denied => {
                    world.note("filtered write denied", author);
                }
                Err(_) => {}
            }
            world.pause(100..700).await;
        }
    });
}

fn value_for(owner: &str) -> String {
    format!(r#"{{"owner":"{owner}"}}"#)
}

fn some_op(world: &World) -> Op {
    let (id, key) = ("a/0", world.rng.pick(&["x", "y"]));
    let value = value_for(world.rng.pick(&OWNERS));
    match world.rng.below(8) {
        0 => Op::Delete(Delete::new(OWNED, id).key(key)),
        1 => Op::DeleteRange(DeleteRange::record(OWNED, id)),
        2 | 3 => Op::Patch(Patch::new(OWNED, id).key(key).merge(value)),
        _ => Op::Put(Put::new(OWNED, id, value).key(key)),
    }
}

fn write_as(txn: &mut Txn<impl Snapshot>, author: &str, op: Op) -> Result<()> {
    let (scope, filter) = (Scope::new(OWNED, ""), format!("owner = '{author}'"));
    let grant = Grant::default().read_where(scope.clone(), &filter).write_where(scope, &filter);
    let (before, write) = (anothers(txn, author)?, Write::new().and(op));
    txn.apply(&grant, &write)?;
    assert_eq!(before, anothers(txn, author)?, "G9: {author} may not make {write:?}");
    Ok(())
}

fn anothers(txn: &Txn<impl Snapshot>, owner: &str) -> Result<Vec<Item>> {
    let mut items = txn.reader().page(&Query::scope(Scope::new(OWNED, "")), || false)?.items;
    items.retain(|item| item.value != value_for(owner));
    Ok(items)
}
