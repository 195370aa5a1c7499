//! The state file, and the commits that are on their way into it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foreshore_model::feed::{CopyPlan, ReplicationFilter};
use foreshore_model::{CopyStatus, Position, Result, Scopes, Timestamp};
use foreshore_state::{Edit, Layered, SharedOverlay, Snapshot, Store, meta_key};
use serde::{Deserialize, Serialize};

use crate::options::Memory;
use crate::platform::{Background, Platform};
use crate::row_cache::{Cached, CachedSnapshot};
use crate::store::{Purpose, RedbSnapshot, RedbStore, StateSnapshot, pack, unpack};

/// The longest that commits wait for company before they are folded. Scattered rows cost a page
/// each until there are enough to share pages.
const FOLD_INTERVAL: Duration = Duration::from_secs(10);
/// After this long without a commit, no company is expected.
const LULL: Duration = Duration::from_secs(1);
/// How often a fold in progress is looked in on.
const FOLD_POLL: Duration = Duration::from_millis(20);
/// What a row takes in the overlay beyond its bytes.
const ROW_BYTES: usize = 128;

/// What a state file says about itself, written in the same transaction as its rows.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct StateMeta {
    pub position: Position,
    /// What is complete. None until the file's first copy is.
    pub held: Option<ReplicationFilter>,
    pub copy: Option<Copying>,
    /// The core's time when the first copy was complete.
    pub copied_at: Timestamp,
    /// This file was made because the core had lost the history of the one before.
    pub forked: bool,
    /// The index entries of what is held have been checked against its items.
    #[serde(default)]
    pub has_all_entries: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Copying {
    pub plan: CopyPlan,
    pub status: CopyStatus,
}

impl StateMeta {
    pub fn load(snapshot: &impl Snapshot) -> Result<Self> {
        snapshot.get(&meta_key("state"))?.map_or(Ok(Self::default()), |row| unpack(&row))
    }

    pub fn save(&self) -> Edit {
        Edit::Put(meta_key("state"), pack(self))
    }
}

pub(super) fn path(dir: &Path, generation: u64) -> PathBuf {
    dir.join(format!("state-{generation}.redb"))
}

pub(super) struct State {
    platform: Arc<dyn Platform>,
    store: Cached<RedbStore>,
    file: CachedSnapshot<RedbSnapshot>,
    meta: StateMeta,
    held: Option<Arc<Scopes>>,
    /// Being written by `fold`, which will take the file to the position beside it.
    folding: SharedOverlay,
    fold: Option<(Box<dyn Background>, Position)>,
    /// By the steady clock.
    last_fold: Duration,
    /// The newest position, and when it came.
    last_commit: (Position, Duration),
    fresh: SharedOverlay,
    fresh_bytes: usize,
    memory: Memory,
}

impl State {
    pub fn open(platform: Arc<dyn Platform>, path: &Path, memory: Memory) -> Result<Self> {
        let store = RedbStore::open(&*platform, path, memory.pages, Purpose::State)?;
        let store = Cached::new(store, memory.rows);
        let file = store.snapshot()?;
        let meta = StateMeta::load(&file)?;
        Ok(Self {
            held: meta.held.as_ref().map(|cut| Arc::new(cut.scopes.clone())),
            last_commit: (meta.position, platform.steady_clock()),
            store,
            file,
            meta,
            folding: SharedOverlay::default(),
            fold: None,
            last_fold: platform.steady_clock(),
            fresh: SharedOverlay::default(),
            fresh_bytes: 0,
            memory,
            platform,
        })
    }

    pub fn meta(&self) -> &StateMeta {
        &self.meta
    }

    /// Where the file stands, without the overlay.
    pub fn position(&self) -> Position {
        self.meta.position
    }

    pub fn held(&self) -> Option<Arc<Scopes>> {
        self.held.clone()
    }

    /// A damaged file takes no more folds. What the overlay and the caches hold is still read.
    pub fn is_damaged(&self) -> bool {
        self.store.inner.is_damaged()
    }

    pub fn memory(&self) -> Memory {
        self.memory
    }

    pub fn snapshot(&self) -> StateSnapshot {
        Layered {
            layer: self.fresh.clone(),
            base: Layered { layer: self.folding.clone(), base: self.file.clone() },
        }
    }

    pub fn lay(&mut self, key: Bytes, row: Option<Bytes>) {
        self.fresh_bytes += key.len() + row.as_ref().map_or(0, Bytes::len) + ROW_BYTES;
        self.fresh.insert(key, row);
    }

    /// How long the writer may sleep before there is folding to see to. `shown` is its position.
    pub fn next_look(&self, shown: Position) -> Option<Duration> {
        match self.fold {
            _ if self.is_damaged() => None,
            Some(_) => Some(FOLD_POLL),
            None => (shown != self.position()).then(|| self.until_next_fold()),
        }
    }

    fn until_next_fold(&self) -> Duration {
        let due = (self.last_fold + FOLD_INTERVAL).min(self.last_commit.1 + LULL);
        due.saturating_sub(self.platform.steady_clock())
    }

    /// Collects a finished fold and starts the next if it is due. The overlay stands at `synced`.
    /// With the overlay full it waits, which holds back the feed. Returns whether a fold finished.
    pub fn fold_in_background(&mut self, synced: Position) -> Result<bool> {
        if synced != self.last_commit.0 {
            self.last_commit = (synced, self.platform.steady_clock());
        }
        let is_full = self.fresh_bytes >= self.memory.overlay;
        let finished = self.fold.as_ref().is_some_and(|(fold, _)| is_full || fold.is_finished());
        let collected = if finished { self.finish_fold() } else { Ok(()) };
        if self.is_damaged() {
            return Ok(false);
        }
        collected?;
        let is_due =
            self.fresh_bytes >= self.memory.overlay / 2 || self.until_next_fold().is_zero();
        if self.fold.is_none() && is_due {
            self.start_fold(synced)?;
        }
        Ok(finished)
    }

    /// Brings the file up to `synced`, and waits for that.
    pub fn fold_now(&mut self, synced: Position) -> Result<()> {
        self.finish_fold()?;
        self.start_fold(synced)?;
        self.finish_fold()
    }

    fn start_fold(&mut self, position: Position) -> Result<()> {
        self.store.inner.check_sound()?;
        if position == self.position() {
            return Ok(());
        }
        (self.folding, self.fresh_bytes) = (std::mem::take(&mut self.fresh), 0);
        let (store, rows, meta) =
            (self.store.clone(), self.folding.clone(), StateMeta { position, ..self.meta.clone() });
        let fold = self.platform.spawn(Box::new(move || {
            let rows = rows.iter().map(|(key, row)| Edit::set(key.clone(), row.clone()));
            store.write(&rows.chain([meta.save()]).collect::<Vec<_>>())
        }))?;
        self.fold = Some((fold, position));
        Ok(())
    }

    fn finish_fold(&mut self) -> Result<()> {
        if let Some((fold, position)) = self.fold.take() {
            fold.join()?;
            (self.file, self.folding) = (self.store.snapshot()?, SharedOverlay::default());
            (self.meta.position, self.last_fold) = (position, self.platform.steady_clock());
        }
        Ok(())
    }

    /// Writes to the file directly. Only after [`State::fold_now`], or the overlay would hide it.
    pub fn rewrite(
        &mut self,
        mut edits: Vec<Edit>,
        change: impl FnOnce(&mut StateMeta),
    ) -> Result<()> {
        assert!(self.fold.is_none() && self.fresh.is_empty(), "the overlay is not folded");
        change(&mut self.meta);
        edits.push(self.meta.save());
        self.store.write(&edits)?;
        self.file = self.store.snapshot()?;
        let held = self.meta.held.as_ref().map(|cut| &cut.scopes);
        if held != self.held.as_deref() {
            self.held = held.cloned().map(Arc::new);
        }
        Ok(())
    }

    pub fn file_path(&self) -> &Path {
        self.store.inner.path()
    }
}

impl Drop for State {
    fn drop(&mut self) {
        // Whoever opens the folder next must find the file closed. The log covers a failed fold.
        self.finish_fold().ok();
    }
}
