//! Keeping one index up to date. Its driver calls [`Worker::follow`] as the node's view moves, and
//! beside that, [`Worker::build`] whenever [`Worker::wants_to_build`].

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use foreshore_model::{Error, IndexStage, IndexStatus, Result};
use foreshore_state::{Snapshot, View};
use foreshore_vector::Progress;
use parking_lot::Mutex;

use super::files::Folder;
use super::state::{Segment, State};
use super::{Spec, build};

/// How long the namespace must be left alone before a burst of writes counts as over.
const QUIET: Duration = Duration::from_millis(300);
/// The longest that flat segments wait for that.
const LONGEST_WAIT: Duration = Duration::from_secs(5);
/// Counting the unfit items anew takes a pass over the namespace.
const RECOUNT_INTERVAL: Duration = Duration::from_mins(1);

pub struct Worker {
    pub(super) spec: Arc<Spec>,
    pub(super) folder: Folder,
    /// Held while the state is being changed, which can take long.
    pub(super) desk: Mutex<Desk>,
    pub(super) news: Mutex<News>,
    pub(super) progress: Progress,
    /// The vectors met so far in going through the namespace.
    pub(super) read: AtomicU64,
    pub(super) must_reread: AtomicBool,
}

#[derive(Default)]
pub(super) struct Desk {
    pub state: Option<State>,
    pub last_number: u64,
    /// The segment being built, and those that it will replace.
    pub building: Option<(u64, Vec<u64>)>,
    pub saved_at: Option<Instant>,
    pub is_unsaved: bool,
    /// Since when the head has had enough points for a graph.
    pub enough_since: Option<Instant>,
    recounted_at: Option<Instant>,
}

impl Desk {
    pub fn is_merging(&self, segment: &Segment) -> bool {
        self.building.as_ref().is_some_and(|(_, sources)| sources.contains(&segment.number))
    }

    pub fn take_turn_to_recount(&mut self) -> bool {
        let is_due = self.recounted_at.is_none_or(|at| at.elapsed() >= RECOUNT_INTERVAL);
        if is_due {
            self.recounted_at = Some(Instant::now());
        }
        is_due
    }
}

/// What others may know without waiting for the desk.
#[derive(Default)]
pub(super) struct News {
    pub state: Option<Arc<State>>,
    pub changed_at: Option<Instant>,
    waiting_since: Option<Instant>,
    has_been_ready: bool,
    pub follow_failure: Option<Error>,
    pub build_failure: Option<Error>,
    pub first_unfit: Option<String>,
}

impl News {
    pub fn is_quiet(&self) -> bool {
        self.changed_at.is_none_or(|at| at.elapsed() >= QUIET)
    }

    pub fn has_waited(&self, since: Instant) -> bool {
        self.is_quiet() || since.elapsed() >= LONGEST_WAIT
    }
}

impl Worker {
    pub(super) fn new(dir: &Path, disk_reserve: u64, spec: Spec) -> Arc<Self> {
        Arc::new(Self {
            folder: Folder { path: dir.join(&spec.folder), disk_reserve },
            spec: Arc::new(spec),
            desk: Mutex::default(),
            news: Mutex::default(),
            progress: Progress::default(),
            read: AtomicU64::new(0),
            must_reread: AtomicBool::new(false),
        })
    }

    /// Makes what it is doing end soon, for good.
    pub fn cancel(&self) {
        self.progress.cancelled.store(true, Relaxed);
    }

    pub(super) fn check_wanted(&self) -> Result<()> {
        if self.progress.cancelled.load(Relaxed) {
            Err(Error::unavailable("the index was stopped"))
        } else {
            Ok(())
        }
    }

    pub(super) fn state(&self) -> Option<Arc<State>> {
        self.news.lock().state.clone()
    }

    pub(super) fn has_been_ready(&self) -> bool {
        self.news.lock().has_been_ready
    }

    pub(super) fn reread(&self) {
        self.folder.distrust();
        self.must_reread.store(true, Relaxed);
        self.news.lock().state = None;
    }

    pub(super) fn publish(&self, state: Option<&State>) {
        let mut news = self.news.lock();
        let is_built = state.is_some_and(|state| build::choose(state).is_empty());
        news.state = state.filter(|_| !self.must_reread.load(Relaxed)).cloned().map(Arc::new);
        news.has_been_ready |= is_built;
        news.waiting_since = (!is_built).then(|| news.waiting_since.unwrap_or_else(Instant::now));
    }

    pub fn wants_to_build(&self) -> bool {
        let news = self.news.lock();
        news.state.is_some() && news.waiting_since.is_some_and(|since| news.has_waited(since))
    }

    pub(super) fn describe<S: Snapshot>(&self, view: &View<S>, status: &mut IndexStatus) {
        let news = self.news.lock();
        let state = news.state.clone();
        let failure = news.follow_failure.clone().or(news.build_failure.clone());
        let first_unfit = news.first_unfit.clone();
        drop(news);
        status.items = self.read.load(Relaxed);
        // Brought up to the view, so that what was written before the question is counted.
        let is_ahead = |state: &Arc<State>| state.position.seq > view.position().seq;
        let caught_up =
            |state: Arc<State>| if is_ahead(&state) { Some(state) } else { state.at(view).ok()? };
        if let Some(state) = state.and_then(caught_up) {
            let unbuilt = build::unbuilt(&state);
            (status.items, status.unfit) = (state.count(), state.unfit);
            status.built =
                status.items - unbuilt.saturating_sub(self.progress.linked.load(Relaxed).into());
            let is_ready = unbuilt == 0 && build::choose(&state).is_empty();
            status.stage = if is_ready { IndexStage::Ready } else { IndexStage::Building };
            status.problem = first_unfit.filter(|_| state.unfit > 0);
        }
        if let Some(failure) = failure.filter(|_| status.stage != IndexStage::Ready) {
            (status.stage, status.problem) = (IndexStage::Failed, Some(failure.to_string()));
        }
    }
}
