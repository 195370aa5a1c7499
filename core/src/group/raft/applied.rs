//! Keeps a restarted core from showing an older state than it showed before.
//!
//! The state is flushed only now and then, and Raft does not store which entries are committed. So:
//!
//! - An entry is applied only once this core's own log has synced it. The end of the log is then a
//!   bound on all that was ever shown.
//! - Before it is applied, it is noted in a file that is never synced. A start replays the log as
//!   far as that mark.
//! - A power cut can leave the mark behind. Entries after it may have been shown, or may never have
//!   been committed, so the core is *recovering* until a leader has settled them. A clean stop says
//!   in the file that the mark is exact.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use foreshore_model::Result;
use openraft::impls::leader_id_adv::LeaderId;

use super::log::{LogStore, Synced};
use super::types::LogId;
use crate::files::failed;

const FILE: &str = "applied";

pub struct AppliedMark {
    file: File,
    synced: Synced,
    last: Option<LogId>,
    /// No earlier run showed a later entry.
    shown_bound: Option<LogId>,
    is_recovering: Arc<AtomicBool>,
}

impl AppliedMark {
    /// Opens the mark in the log's folder, and tells `log` how far a start may replay.
    pub fn open(dir: &Path, log: &mut LogStore, flushed: Option<LogId>) -> Result<Self> {
        let path = dir.join(FILE);
        let file = File::options().read(true).write(true).create(true).truncate(false).open(&path);
        let file = file.map_err(failed("open", &path))?;
        let found = read(&file);
        if let Some((last, true)) = found {
            // From here on the mark can fall behind again.
            let reopened = write(&file, last, false).and_then(|()| file.sync_data());
            reopened.map_err(failed("write", &path))?;
        }
        let found = found.filter(|(last, _)| Some(*last) <= log.last());
        let last = found.map(|(last, _)| last).max(flushed);
        let shown_bound =
            if found.is_some_and(|(_, is_exact)| is_exact) { last } else { log.last() };
        log.replay_through(last);
        let is_recovering = Arc::new(AtomicBool::new(flushed < shown_bound));
        Ok(Self { file, synced: log.synced(), last, shown_bound, is_recovering })
    }

    pub fn recovering(&self) -> Arc<AtomicBool> {
        self.is_recovering.clone()
    }

    /// Returns once the entries through `last` may be applied, and so become visible.
    pub async fn before_apply(&mut self, last: LogId) -> Result<()> {
        self.synced.wait(last.index + 1).await?;
        if Some(last) > self.last {
            self.last = Some(last);
            // If this fails the mark is behind, which is safe.
            write(&self.file, last, false).ok();
        }
        Ok(())
    }

    /// Log ids sort by leader first, so any entry of a later leader passes a tail that it replaced.
    pub fn after_apply(&mut self, last: Option<LogId>) {
        self.last = self.last.max(last);
        if last >= self.shown_bound {
            self.is_recovering.store(false, Ordering::Release);
        }
    }
}

impl Drop for AppliedMark {
    fn drop(&mut self) {
        if let Some(last) = self.last.filter(|last| Some(*last) >= self.shown_bound) {
            write(&self.file, last, true).and_then(|()| self.file.sync_data()).ok();
        }
    }
}

/// For a log whose ids start anew.
pub fn remove(dir: &Path) -> Result<()> {
    let path = dir.join(FILE);
    match std::fs::remove_file(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.map_err(failed("remove", &path)),
    }
}

/// The fields, and then a checksum of them.
fn encode(fields: [u64; 4]) -> [[u8; 8]; 5] {
    let mut words = [[0; 8]; 5];
    words[..4].copy_from_slice(&fields.map(u64::to_le_bytes));
    let hash = blake3::hash(words[..4].as_flattened());
    words[4].copy_from_slice(&hash.as_bytes()[..8]);
    words
}

fn write(file: &File, last: LogId, is_exact: bool) -> io::Result<()> {
    let fields = [last.leader_id.term, last.leader_id.node_id, last.index, is_exact.into()];
    file.write_all_at(encode(fields).as_flattened(), 0)
}

/// None if the mark is new or damaged.
fn read(file: &File) -> Option<(LogId, bool)> {
    let mut words = [[0; 8]; 5];
    file.read_exact_at(words.as_flattened_mut(), 0).ok()?;
    let [term, node_id, index, is_exact, _] = words.map(u64::from_le_bytes);
    let last = LogId::new(LeaderId { term, node_id }, index);
    (words == encode([term, node_id, index, is_exact])).then_some((last, is_exact == 1))
}
