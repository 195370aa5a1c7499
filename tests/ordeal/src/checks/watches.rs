//! What watchers were told.

use super::{Verdict, log};
use crate::record::{Commit, Records, WatchSpan};

pub fn each_is_a_stretch_of_the_log(records: &Records) -> Verdict {
    for WatchSpan { handle, space, after, through, commits } in &records.stretches {
        let is_covered = |commit: &&Commit| (after + 1..=*through).contains(&commit.position.seq);
        let logged = Vec::from_iter(log(records, *space).iter().filter(is_covered));
        let pair = |place| (commits.get(place), logged.get(place).copied());
        let mut pairs = (0..commits.len().max(logged.len())).map(pair);
        if let Some((told, logged)) = pairs.find(|(told, logged)| told != logged) {
            return Err(format!("G4: {handle} was told {told:?} where the log has {logged:?}"));
        }
    }
    Ok(())
}
