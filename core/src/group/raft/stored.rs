//! Opening a core's state and its log, and checking that they belong together.

use foreshore_model::Result;
use openraft::LogIdOptionExt;

use super::folders::{Folders, LOG_DIR, STATE_DIR, lost_part};
use super::log::{Extent, HardState, LogLimits, Scan};
use super::migration::{Migration, RaftLog};
use super::state::StoredState;

pub struct Stored {
    pub state: StoredState,
    pub scan: Scan,
    pub extent: Extent,
    pub hard: HardState,
}

impl Stored {
    /// A folder with no log gets an empty one, under a new id.
    pub fn open(folders: &Folders, limits: LogLimits, raft_log: RaftLog) -> Result<Self> {
        let generation = *folders.generation();
        Migration { folders, limits, raft_log }.run()?;
        folders.check_log_exists(generation)?;
        let state = StoredState::open(&folders.state(generation), &folders.memory)?;
        let (found, applied) = (HardState::load(&folders.hard_state())?, state.applied.last_log_id);
        let hard = found.unwrap_or_else(HardState::new);
        if applied.index() < hard.purged.index() {
            return Err(lost_part(&folders.dir, STATE_DIR));
        }
        let (log_dir, first_index) = (folders.log(generation), hard.purged.next_index());
        let mut scan = Scan::open(&log_dir, limits, (&state.replica, applied), first_index)?;
        let extent = scan.take_extent(applied, hard.purged)?;
        let extent = extent.ok_or_else(|| lost_part(&folders.dir, LOG_DIR))?;
        if found.is_none() {
            hard.save(&folders.hard_state())?;
        }
        folders.remove_leftovers(generation)?;
        Ok(Self { state, scan, extent, hard })
    }
}
