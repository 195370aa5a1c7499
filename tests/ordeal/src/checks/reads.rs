//! What reads showed. Every node is read once more after healing, so these also check convergence.

use std::collections::HashMap;

use super::{Verdict, log, state_at};
use crate::record::{Records, SeenPosition, Shown, Space};
use crate::workload::TOTAL;

pub fn the_bank_keeps_its_total(records: &Records) -> Verdict {
    for SeenPosition { handle, position, shown } in &records.sightings {
        if let Shown::Items { space: Space::Bank, items, .. } = shown
            && items.values().sum::<i64>() != TOTAL
        {
            return Err(format!("G4: {handle} saw a bank of {items:?} at {position}"));
        }
    }
    Ok(())
}

pub fn each_shows_the_log_at_its_position(records: &Records) -> Verdict {
    let commits = records.log.values().flatten();
    let positions: HashMap<_, _> = commits.map(|it| (it.position.seq, it.position)).collect();
    for SeenPosition { handle, position, shown } in &records.sightings {
        if positions.get(&position.seq).is_some_and(|logged| logged != position) {
            return Err(format!("G4: {handle} saw {position}, which is of another history"));
        }
        let Shown::Items { space, only, items, pending } = shown else { continue };
        let logged = state_at(log(records, *space), position.seq, only.as_deref());
        let differs = |id: &&String| !pending.contains(*id) && items.get(*id) != logged.get(*id);
        if let Some(id) = items.keys().chain(logged.keys()).find(differs) {
            return Err(format!(
                "G4: at {position}, {handle} saw {id} of {space:?} as {:?}, and the log has {:?}",
                items.get(id),
                logged.get(id)
            ));
        }
    }
    Ok(())
}

/// A receipt counts as seen, so with the check above, a handle reads its committed writes.
pub fn none_goes_backwards(records: &Records) -> Verdict {
    let mut newest = HashMap::new();
    for SeenPosition { handle, position, shown } in &records.sightings {
        let newest = newest.entry(handle).or_insert(*position);
        let guarantee = match shown {
            _ if position.seq >= newest.seq => {
                *newest = *position;
                continue;
            }
            Shown::Receipt => continue,
            Shown::Status => "G4",
            Shown::Items { .. } => "G5",
        };
        return Err(format!("{guarantee}: {handle} went back from {newest} to {position}"));
    }
    Ok(())
}
