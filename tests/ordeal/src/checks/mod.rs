//! Judging a round's records. Porcupine judges the serial histories from outside, by their times
//! alone. The other checks hold what clients were told against the core's log, and so hold each
//! replica against every other.

mod porcupine;
mod reads;
mod watches;
mod writes;

#[cfg(test)]
mod tests;

pub use porcupine::Checker;

use crate::record::{Commit, Records, Space, State};

/// The first thing found wrong, starting with the guarantee that it breaks.
type Verdict = Result<(), String>;

pub fn against_the_log(records: &Records) -> Verdict {
    if let Some(complaint) = records.complaints.first() {
        return Err(complaint.clone());
    }
    writes::each_has_the_fate_that_it_was_promised(records)?;
    writes::an_outbox_keeps_its_order(records)?;
    writes::the_merge_rule_picks_each_winner(records)?;
    reads::the_bank_keeps_its_total(records)?;
    reads::each_shows_the_log_at_its_position(records)?;
    reads::none_goes_backwards(records)?;
    watches::each_is_a_stretch_of_the_log(records)
}

fn log(records: &Records, space: Space) -> &[Commit] {
    records.log.get(&space).map_or(&[], Vec::as_slice)
}

/// What the commits up to `seq` leave of a namespace, or of one record in it.
fn state_at(log: &[Commit], seq: u64, only: Option<&str>) -> State {
    let mut state = State::new();
    let commits = log.iter().take_while(|commit| commit.position.seq <= seq);
    for (id, value) in commits.flat_map(|commit| &commit.changes) {
        if only.is_none_or(|only| only == id) {
            match value {
                Some(value) => state.insert(id.clone(), *value),
                None => state.remove(id),
            };
        }
    }
    state
}
