//! Making one core's data the start of a cluster of one, when no majority will ever return.

use std::path::Path;
use std::time::SystemTime;

use foreshore_model::catalog::Member;
use foreshore_model::{Error, Position, Priority, Result, Role, Timestamp};
use foreshore_state::Entry;
use foreshore_wire::{Authority, Folder, Profile};

use crate::cluster::retire;
use crate::hold::Hold;
use crate::raft::{Offline, Seat};
use crate::sequencer::{SYSTEM, Sequencer, new_epoch};

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Recovery {
    /// The last commit that was kept. Any after it is lost.
    pub position: Position,
    pub time: Timestamp,
    /// The names of the other cores.
    pub shut_out: Vec<String>,
}

/// Makes the stopped core in `dir` the only voter, with all that it ever received. Blocks.
pub fn recover(dir: &Path) -> Result<Recovery> {
    if !Authority::is_in(dir) {
        return Err(Error::invalid(format!("{} is not a core's data folder", dir.display())));
    }
    let _folder = Folder::lock(dir, Role::Core)?;
    Hold::Restoring.check(dir)?;
    let (member, mut data) = (Profile::load(dir)?.member().clone(), Offline::open(dir)?);
    if Hold::Recovering.check(dir).is_ok() {
        data.check_against_log()?;
    }
    // From here the state may hold what the other voters never committed.
    Hold::Recovering.place(dir)?;
    data.apply_whole_log()?;
    if data.view()?.position() == Position::ORIGIN {
        Hold::Recovering.lift(dir)?;
        return Err(Error::invalid(format!("{} holds no data to recover", dir.display())));
    }
    let recovery = stand_alone(data, &member)?;
    Hold::ShutOut.lift(dir).and_then(|()| Hold::Recovering.lift(dir)).map(|()| recovery)
}

/// Commits, in a new epoch, that `own` is the only core.
pub(crate) fn stand_alone(mut data: Offline, own: &Member) -> Result<Recovery> {
    let view = data.view()?;
    let members = view.catalog().members.values();
    let others =
        Vec::from_iter(members.filter(|it| it.role == Role::Core && it.key != own.key).cloned());
    let shut_out = others.iter().map(|core| core.name.clone()).collect();
    let recovery = Recovery { position: view.position(), time: view.replica.time, shut_out };

    let mut sequencer = Sequencer::begin(view, new_epoch(), SystemTime::now().into())?;
    sequencer.transact(SYSTEM, Priority::Foreground, |txn| {
        others.iter().try_for_each(|core| retire(txn, core))?;
        txn.owe_sinks_a_gap()?;
        txn.set_entry(Entry::Member(&own.name), own)
    })?;
    sequencer.seal().iter().try_for_each(|batch| data.apply(batch))?;
    drop(sequencer);
    // It records its address when it starts.
    data.found_anew(Seat { name: own.name.clone(), ..Seat::default() }).map(|()| recovery)
}
