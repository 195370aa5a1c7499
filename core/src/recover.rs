//! Making one core's data the start of a cluster of one, when no majority will ever return.

use std::path::Path;

use foreshore_engine::Txn;
use foreshore_model::catalog::{Invitation, Member};
use foreshore_model::{Error, Position, Priority, Result, Role, Timestamp};
use foreshore_net::{Authority, Profile};
use foreshore_state::{Direction, Entry, Snapshot, Table};

use crate::clock::Clock;
use crate::cluster::retire;
use crate::group::raft::{NodeInfo, Offline};
use crate::group::sequencer::{SYSTEM, Sequencer, new_epoch};
use crate::start_block::StartBlock;

/// The member name of a core that founds a cluster, or is restored from a backup.
pub(crate) const FOUNDER: &str = "core";

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Recovery {
    /// The last commit that was kept. Any after it is lost.
    pub position: Position,
    pub time: Timestamp,
    /// The names of the other cores.
    pub shut_out: Vec<String>,
    /// How many tickets could still have been used.
    pub voided_tickets: u64,
}

/// Makes the stopped core in `dir` the only voter, with all that it ever received. Blocks.
pub fn recover(dir: &Path) -> Result<Recovery> {
    if !Authority::is_in(dir) {
        return Err(Error::invalid(format!("{} is not a core's data folder", dir.display())));
    }
    let _folder = foreshore_net::lock_folder(dir, Role::Core)?;
    StartBlock::Restoring.check(dir)?;
    let (member, mut data) = (Profile::load(dir)?.member().clone(), Offline::open(dir)?);
    // From here the state may hold what the other voters never committed.
    StartBlock::Recovering.create(dir)?;
    data.apply_whole_log()?;
    if data.view()?.position() == Position::ORIGIN {
        StartBlock::Recovering.remove(dir)?;
        return Err(Error::invalid(format!("{} holds no data to recover", dir.display())));
    }
    let recovery = become_only_core(data, &member, &Clock::open(dir)?)?;
    StartBlock::ShutOut
        .remove(dir)
        .and_then(|()| StartBlock::Recovering.remove(dir))
        .map(|()| recovery)
}

/// Commits, in a new epoch, that `own` is the only core.
pub(crate) fn become_only_core(mut data: Offline, own: &Member, clock: &Clock) -> Result<Recovery> {
    let view = data.view()?;
    let members = view.catalog().members.values();
    let others =
        Vec::from_iter(members.filter(|it| it.role == Role::Core && it.key != own.key).cloned());
    let shut_out = others.iter().map(|core| core.name.clone()).collect();
    let (position, time) = (view.position(), view.replica.time);

    let mut sequencer = Sequencer::begin(view, new_epoch(), clock.now())?;
    let voided_tickets = sequencer.transact(SYSTEM, Priority::Foreground, |txn| {
        others.iter().try_for_each(|core| retire(txn, core))?;
        txn.schedule_gap_messages()?;
        txn.set_entry(Entry::Member(&own.name), own)?;
        void_tickets(txn)
    })?;
    sequencer.take_batch().iter().try_for_each(|batch| data.apply(batch))?;
    drop(sequencer);
    // It records its address when it starts.
    data.bootstrap(NodeInfo { name: own.name.clone(), ..NodeInfo::default() })?;
    Ok(Recovery { position, time, shut_out, voided_tickets })
}

/// Any of them may have been used or revoked in the commits that are lost. Returns how many were unspent.
fn void_tickets(txn: &mut Txn<impl Snapshot>) -> Result<u64> {
    let rows: Result<Vec<_>> =
        txn.snapshot().scan(Table::Invitation.range(), Direction::Forward).collect();
    let mut unspent = 0;
    for (key, row) in rows? {
        let is_unspent = |it: Invitation| it.is_usable(txn.now());
        unspent += u64::from(serde_json::from_slice(&row).is_ok_and(is_unspent));
        txn.set_row(key, None)?;
    }
    Ok(unspent)
}
