//! The reports of damage, which tell the operator what an edge has lost.
//!
//! Recovery removes its own evidence as it goes. So one that is cut short finds less at the next
//! start, and the first report may be the only record of a loss. Reports are therefore numbered, and
//! none is ever written over.

use std::io;

use foreshore_model::{Error, Result};
use foreshore_storage::log::Dir;

use crate::log::{EdgeLog, Losses};
use crate::storage::Storage;

/// The folder of the reports of damage, within the edge's. Each is a text file.
pub const DAMAGE_FOLDER: &str = "damage";

/// Logs the losses, and saves them for the edge's status. The next sync stores which outcomes may
/// be gone.
pub(crate) fn report(storage: &impl Storage, log: &mut EdgeLog, losses: &Losses) -> Result<()> {
    let text = losses.to_string();
    tracing::error!("{}", text.trim_end().replace('\n', "; "));
    let dir = storage.open_dir(DAMAGE_FOLDER)?;
    save(&*dir, &text)
        .map_err(|cause| Error::internal(format!("cannot write to {dir}: {cause}")))?;

    let meta = &mut log.meta;
    if losses.end_after_entry.is_some() {
        meta.newest_request = meta.newest_request.max(meta.now);
    }
    if losses.outcomes {
        meta.outcomes_lost_through = Some(meta.newest_request);
    }
    Ok(())
}

/// Adds a report, unless the newest says it all.
fn save(dir: &dyn Dir, text: &str) -> io::Result<()> {
    let number_of = |name: &String| u64::from_str_radix(name.strip_suffix(".txt")?, 16).ok();
    let open = |number: u64| dir.open(&format!("{number:016x}.txt"));
    let mut number = dir.list()?.iter().filter_map(number_of).max().unwrap_or(0);
    // A later report may be of the same damage, with the lost entries already written off.
    let facts = text.lines().filter(|line| *line != Losses::NO_ENTRY_LOST);

    let mut file = open(number)?;
    let mut newest = vec![0; file.size()? as usize];
    if !newest.is_empty() {
        // The process that wrote it may have been killed before its sync.
        file.sync()?;
        let is_readable = file.read(0, &mut newest).is_ok();
        let newest = String::from_utf8_lossy(&newest);
        if is_readable && facts.clone().all(|fact| newest.lines().any(|line| line == fact)) {
            return dir.sync();
        }
        number += 1;
        file = open(number)?;
    }
    let later_text = String::from_iter(facts.flat_map(|fact| [fact, "\n"]));
    file.write(0, if number == 0 { text.as_bytes() } else { later_text.as_bytes() })?;
    file.sync().and_then(|()| dir.sync())
}

#[cfg(test)]
mod tests {
    use foreshore_storage::log::MemoryDir;

    use super::*;

    fn reports_after(texts: &[&str]) -> Vec<String> {
        let dir = MemoryDir::default();
        texts.iter().for_each(|text| save(&dir, text).unwrap());
        let mut names = dir.list().unwrap();
        names.sort();
        let read = |name: &String| {
            let file = dir.open(name).unwrap();
            let mut bytes = vec![0; file.size().unwrap() as usize];
            file.read(0, &mut bytes).unwrap();
            String::from_utf8(bytes).unwrap()
        };
        names.iter().map(read).collect()
    }

    #[test]
    fn a_later_report_neither_replaces_nor_contradicts_an_earlier_one() {
        let first = "a is corrupt\nlost outbox entries: 12\n";
        assert_eq!(reports_after(&[first, first]), [first]);
        assert_eq!(reports_after(&[first, "a is corrupt\nno outbox entry was lost\n"]), [first]);
        let other = "b is corrupt\nno outbox entry was lost\n";
        assert_eq!(reports_after(&[first, other, other]), [first, "b is corrupt\n"]);
    }

    #[test]
    fn a_report_that_was_cut_short_is_made_again() {
        let (torn, whole) = ("lost outbox entries: 1", "lost outbox entries: 12\n");
        assert_eq!(reports_after(&["", whole]), [whole]);
        assert_eq!(reports_after(&[torn, whole]), [torn, whole]);
    }
}
