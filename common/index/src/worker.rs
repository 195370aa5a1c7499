//! Keeps one index up to date.
//!
//! Two jobs run side by side, each on a thread that the node provides, or in a browser by turns.
//! Catching up applies new commits to the head and flushes a full head to a flat segment; if the log
//! does not reach back far enough, it scans the namespace instead. Merging combines segments and builds
//! their graph or their posting lists.
//!
//! The `writer` lock guards the mutable state. Catching up holds it throughout, and a merge only at
//! its start and end. The `status` lock is held briefly, and never while waiting for `writer`,
//! nor across a pause.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use foreshore_model::steps::{finish, pause};
use foreshore_model::{
    Error, IndexStage, IndexStatus, Item, Position, Query, Result, Rows, Scope, Timestamp, sort_by,
};
use foreshore_state::{Reader, Snapshot, View, keys};
use foreshore_vector::{Bitmap, Build, Metric, Point, PointMeta, Points, Progress};
use imbl::OrdMap;
use parking_lot::{Mutex, MutexGuard};
use web_time::Instant;

use crate::folder::Folder;
use crate::merge::{MIN_GRAPH_POINTS, Origin, install, next_merge, quick_text_merge, unbuilt};
use crate::state::{HeadPoint, Segment, SkipLog, Spec, State, meta_of};
use crate::text::{Extractor, Postings};

/// A burst of writes counts as over after this long without one.
const IDLE_DELAY: Duration = Duration::from_millis(300);
/// The longest that a build waits for a burst to end.
const MAX_BUILD_DELAY: Duration = Duration::from_secs(5);
/// Counting the unfit items again takes a scan of the namespace.
const RECOUNT_INTERVAL: Duration = Duration::from_mins(1);

/// The head is in memory and every search scans it, so it is flushed at either limit.
const HEAD_POINTS: usize = 1_024;
const HEAD_BYTES: usize = 4 << 20;
/// The most that is put into one flat segment, and so held in memory for it. Its posting lists are
/// made in one step.
const FLAT_BYTES: usize = if cfg!(target_arch = "wasm32") { HEAD_BYTES } else { 32 << 20 };
/// How often the manifest is saved, which bounds what a restart replays.
const SAVE_INTERVAL: Duration = Duration::from_secs(2);

pub struct Worker {
    pub(super) spec: Arc<Spec>,
    folder: Folder,
    /// Held while the state is being changed, which can take long.
    writer: Mutex<Writer>,
    status: Mutex<Status>,
    progress: Progress,
    /// How many points the scan of the namespace has read.
    read: AtomicU64,
    must_reread: AtomicBool,
}

/// The state being changed, and the bookkeeping for saving and merging it.
#[derive(Default)]
struct Writer {
    state: Option<State>,
    last_number: u64,
    /// The segment being built, and those that it will replace.
    building: Option<(u64, Vec<u64>)>,
    saved_at: Option<Instant>,
    is_unsaved: bool,
    /// Since when the head has had enough points for a graph.
    buildable_since: Option<Instant>,
    recounted_at: Option<Instant>,
}

impl Writer {
    fn is_merging(&self, segment: &Segment) -> bool {
        self.building.as_ref().is_some_and(|(_, sources)| sources.contains(&segment.number))
    }

    fn start_recount_if_due(&mut self) -> bool {
        let is_due = self.recounted_at.is_none_or(|at| at.elapsed() >= RECOUNT_INTERVAL);
        if is_due {
            self.recounted_at = Some(Instant::now());
        }
        is_due
    }
}

/// What can be read without waiting for the `writer` lock.
#[derive(Default)]
struct Status {
    state: Option<Arc<State>>,
    changed_at: Option<Instant>,
    waiting_since: Option<Instant>,
    has_been_ready: bool,
    follow_failure: Option<Error>,
    build_failure: Option<Error>,
    first_unfit: Option<String>,
}

impl Status {
    fn is_idle(&self) -> bool {
        self.changed_at.is_none_or(|at| at.elapsed() >= IDLE_DELAY)
    }

    fn has_waited(&self, since: Instant) -> bool {
        self.is_idle() || since.elapsed() >= MAX_BUILD_DELAY
    }
}

impl Worker {
    pub(super) fn new(dir: &Path, disk_reserve: u64, spec: Spec) -> Arc<Self> {
        Arc::new(Self {
            folder: Folder { path: dir.join(&spec.folder), disk_reserve },
            spec: Arc::new(spec),
            writer: Mutex::default(),
            status: Mutex::default(),
            progress: Progress::default(),
            read: AtomicU64::new(0),
            must_reread: AtomicBool::new(false),
        })
    }

    /// The name of the namespace that it indexes.
    pub fn namespace(&self) -> &str {
        &self.spec.ns.name
    }

    /// Lets the worker, and searches of its index, pass over commits that do not concern it.
    pub fn skip_log_with(&self, skip: SkipLog) {
        *self.spec.skip_log.write() = Some(skip);
    }

    /// Stops the worker permanently. Work in progress ends soon after.
    pub fn cancel(&self) {
        self.progress.cancelled.store(true, Relaxed);
    }

    fn check_cancelled(&self) -> Result<()> {
        if self.progress.cancelled.load(Relaxed) {
            Err(Error::unavailable("the index was stopped"))
        } else {
            Ok(())
        }
    }

    pub(super) fn state(&self) -> Option<Arc<State>> {
        self.status.lock().state.clone()
    }

    pub(super) fn has_been_ready(&self) -> bool {
        self.status.lock().has_been_ready
    }

    pub(super) fn reread(&self) {
        self.folder.remove_manifest();
        self.must_reread.store(true, Relaxed);
        self.status.lock().state = None;
    }

    fn publish(&self, state: Option<&State>) {
        let mut status = self.status.lock();
        let is_built = state.is_some_and(|state| next_merge(state).is_empty());
        status.state = state.filter(|_| !self.must_reread.load(Relaxed)).cloned().map(Arc::new);
        status.has_been_ready |= is_built;
        status.waiting_since =
            (!is_built).then(|| status.waiting_since.unwrap_or_else(Instant::now));
    }

    pub fn wants_to_build(&self) -> bool {
        let status = self.status.lock();
        status.state.is_some() && status.waiting_since.is_some_and(|since| status.has_waited(since))
    }

    pub(super) fn describe<S: Snapshot>(&self, view: &View<S>, status: &mut IndexStatus) {
        let latest = self.status.lock();
        let state = latest.state.clone();
        let failure = latest.follow_failure.clone().or(latest.build_failure.clone());
        let first_unfit = latest.first_unfit.clone();
        drop(latest);
        status.items = self.read.load(Relaxed);
        // Catch up with the view, so that writes made before the request are counted.
        let is_ahead = |state: &Arc<State>| state.position.seq > view.position().seq;
        let caught_up = |state: Arc<State>| {
            if is_ahead(&state) { Some(state) } else { state.at(view, None).ok()? }
        };
        if let Some(state) = state.and_then(caught_up) {
            let unbuilt = unbuilt(&state);
            (status.items, status.unfit) = (state.count(), state.unfit);
            status.built =
                status.items - unbuilt.saturating_sub(self.progress.linked.load(Relaxed).into());
            let is_ready = unbuilt == 0 && next_merge(&state).is_empty();
            status.stage = if is_ready { IndexStage::Ready } else { IndexStage::Building };
            status.problem = first_unfit.filter(|_| state.unfit > 0);
        }
        if let Some(failure) = failure.filter(|_| status.stage != IndexStage::Ready) {
            (status.stage, status.problem) = (IndexStage::Failed, Some(failure.to_string()));
        }
    }

    /// With one thread, a job that has paused with the lock needs more turns before it lets go.
    async fn lock_writer(&self) -> MutexGuard<'_, Writer> {
        while cfg!(target_arch = "wasm32") && self.writer.is_locked() {
            pause().await;
        }
        self.writer.lock()
    }

    /// Applies the commits up to `view`. `metric` is called only if the state has to be loaded.
    #[expect(clippy::await_holding_lock, reason = "`lock_writer` allows for it")]
    pub(super) async fn catch_up<S: Snapshot>(
        &self,
        view: &View<S>,
        metric: impl FnOnce() -> Result<Metric>,
    ) -> Result<()> {
        let mut writer = self.lock_writer().await;
        let (state, failure) = match self.advance(&mut writer, view, metric).await {
            Ok(state) => (Some(state), None),
            Err(failure) => (None, Some(failure)),
        };
        self.publish(state.as_ref());
        writer.state = state;
        // An edge may simply be waiting for its metric's component.
        self.status.lock().follow_failure = failure.clone().filter(|it| !it.is_transient());
        failure.map_or(Ok(()), Err)
    }

    async fn advance<S: Snapshot>(
        &self,
        writer: &mut Writer,
        view: &View<S>,
        metric: impl FnOnce() -> Result<Metric>,
    ) -> Result<State> {
        self.check_cancelled()?;
        let (mut state, is_whole) = match writer.state.take() {
            Some(state) => (state, true),
            None => self.open(writer, view, metric).await?,
        };
        let position = state.unchanged_through(view);
        writer.is_unsaved |= position != state.position;
        state.position = position;
        let (before, is_idle) = (writer.last_number, self.status.lock().is_idle());
        let must_reread = self.must_reread.swap(false, Relaxed);
        if must_reread && self.spec.text().is_some() {
            // A scan knows a document only by its version, which a repair need not change.
            state.segments.clear();
        }
        let must_scan = must_reread
            || !is_whole
            || !state.leads_to(view)
            || state.unfit_is_stale && is_idle && writer.start_recount_if_due();
        if must_scan {
            self.scan_namespace(writer, &mut state, view).await?;
        }
        while state.position != view.position() {
            writer.is_unsaved = true;
            let mut flush =
                |state: &mut State| finish(self.flush(writer, state, true)).map(|()| true);
            if state.step(view, None, &mut flush)? == Some(true) {
                self.status.lock().changed_at = Some(Instant::now());
            }
            if state.head.len() >= HEAD_POINTS || state.head_bytes() >= HEAD_BYTES {
                self.flush(writer, &mut state, true).await?;
            }
            pause().await;
        }
        let is_buildable = state.head.len() >= MIN_GRAPH_POINTS as usize;
        writer.buildable_since =
            is_buildable.then(|| writer.buildable_since.unwrap_or_else(Instant::now));
        if writer.buildable_since.is_some_and(|since| self.status.lock().has_waited(since)) {
            self.flush(writer, &mut state, true).await?;
        }
        // A build would drop these too, but builds may be failing.
        state.segments.retain(|it| it.live > 0 || writer.is_merging(it));
        let is_due =
            writer.is_unsaved && writer.saved_at.is_none_or(|at| at.elapsed() >= SAVE_INTERVAL);
        if is_due || must_scan || writer.last_number != before {
            self.save(writer, &state)?;
        }
        Ok(state)
    }

    fn save(&self, writer: &mut Writer, state: &State) -> Result<()> {
        self.check_cancelled()?;
        (writer.saved_at, writer.is_unsaved) = (Some(Instant::now()), false);
        self.folder.save(state, writer.building.as_ref().map(|(number, _)| *number))
    }

    /// Loads the state from the folder. Also returns whether nothing was missing.
    async fn open<S: Snapshot>(
        &self,
        writer: &mut Writer,
        view: &View<S>,
        metric: impl FnOnce() -> Result<Metric>,
    ) -> Result<(State, bool)> {
        let mut state = State {
            spec: self.spec.clone(),
            metric: metric()?,
            position: Position::ORIGIN,
            held: Rows::default(),
            segments: Vec::new(),
            head: OrdMap::new(),
            document_bytes: 0,
            unfit: 0,
            unfit_is_stale: false,
        };
        let head = self.folder.load(&mut state).await?;
        self.folder
            .remove_unused_files(&state, writer.building.as_ref().map(|(number, _)| *number));
        writer.last_number =
            state.segments.iter().map(|it| it.number).fold(writer.last_number, u64::max);
        // The store's rows may be newer than the manifest. Replaying the log gives the same result.
        let reader = committed(view);
        for key in head.iter().flatten().filter(|_| state.leads_to(view)).collect::<Vec<_>>() {
            let tombstone = reader.tombstone_over(&self.spec.ns, key)?;
            if reader.cell(key)?.is_some_and(|cell| reader.is_visible(&cell, tombstone)) {
                state.set(view, key, view.snapshot.get(key)?)?;
            }
            pause().await;
        }
        Ok((state, head.is_some()))
    }

    /// Scans the namespace to make the state match the view. Points that are still correct stay in
    /// their segments, so their graphs need no rebuild.
    async fn scan_namespace<S: Snapshot>(
        &self,
        writer: &mut Writer,
        state: &mut State,
        view: &View<S>,
    ) -> Result<()> {
        let held = view.held.as_ref().map(|_| view.held_rows());
        let held = held.ok_or_else(|| Error::unavailable("the edge has no copy yet"))?;
        let (ns, reader) = (&self.spec.ns, committed(view));
        let mut confirmed: Vec<_> =
            state.segments.iter().map(|it| Bitmap::new(it.points.count())).collect();
        state.take_head();
        (state.unfit, state.unfit_is_stale) = (0, false);
        self.read.store(0, Relaxed);
        for scope in held.within(&Scope::new(&ns.name, "")).bounds().iter() {
            let mut rest = Some(Query::scope(scope.clone()));
            while let Some(query) = rest {
                self.check_cancelled()?;
                let page = reader.page(&query, || false)?;
                for item in page.items.into_iter().filter(|it| view.keeps_current(&ns.name, it)) {
                    // A page's size leaves out its large values, so it bounds neither time nor memory.
                    self.check_cancelled()?;
                    match self.spec.text() {
                        Some(text) => self.add_text(state, &mut confirmed, text, &reader, item)?,
                        None => self.add_vector(state, &mut confirmed, &item),
                    }
                    if state.head_bytes() >= FLAT_BYTES {
                        self.flush(writer, state, false).await?;
                    }
                    pause().await;
                }
                rest = page.next.map(|token| query.resume(token));
            }
        }
        for (segment, confirmed) in state.segments.iter_mut().zip(confirmed) {
            (0..segment.points.count())
                .filter(|it| !confirmed.contains(*it))
                .for_each(|it| segment.delete(it));
            segment.must_rewrite |= state.held != held && segment.live < segment.points.count();
        }
        (state.position, state.held) = (view.position(), held);
        Ok(())
    }

    /// Marks the item's point in `confirmed` if an older segment has it, or adds it to the head.
    fn add_vector(&self, state: &mut State, confirmed: &mut [Bitmap], item: &Item) {
        let Some(vector) = &item.vector else { return };
        if let Err(mismatch) = self.spec.check(vector) {
            if state.unfit == 0 {
                self.status.lock().first_unfit = Some(format!("item {:?}: {mismatch}", item.id));
            }
            state.unfit += 1;
            return;
        }
        self.read.fetch_add(1, Relaxed);
        let (key, head_point) =
            (keys::item(&self.spec.ns, &item.id, &item.key), HeadPoint::new(vector, meta_of(item)));
        if !confirm(state, confirmed, &key, head_point.meta, &head_point.vector) {
            state.add_to_head(key, head_point);
        }
    }

    /// As [`Self::add_vector`], for a text index.
    fn add_text<S: Snapshot>(
        &self,
        state: &mut State,
        confirmed: &mut [Bitmap],
        text: &Extractor,
        reader: &Reader<S>,
        item: Item,
    ) -> Result<()> {
        let (key, meta) = (keys::item(&self.spec.ns, &item.id, &item.key), meta_of(&item));
        if !confirm(state, confirmed, &key, meta, &[]) {
            let Some(document) = text.document(reader, &self.spec.ns, item)? else { return Ok(()) };
            state.add_to_head(key, HeadPoint::of_text(document, meta));
        }
        self.read.fetch_add(1, Relaxed);
        Ok(())
    }

    /// Writes the head to a segment. With `merge`, small segments are merged too, so that there are
    /// few of them however long a build takes: the newest flat ones that are no larger than the head,
    /// or text segments by their usual policy.
    async fn flush(&self, writer: &mut Writer, state: &mut State, merge: bool) -> Result<()> {
        let (mut merged, mut count) = (Vec::new(), state.head.len());
        while let Some(last) =
            state.segments.last().filter(|it| merge && it.is_flat() && !writer.is_merging(it))
            && (last.live <= MIN_GRAPH_POINTS || last.live as usize <= count)
            && state.bytes_of(count + last.live as usize) <= FLAT_BYTES
        {
            count += last.live as usize;
            merged.extend(state.segments.pop());
        }
        self.folder.check_free_space(state.bytes_of(count) + 2 * state.document_bytes)?;
        let head = state.take_head();
        let older =
            merged.iter().flat_map(|it| it.live_points().map(|point| it.points.point(point)));
        let mut points: Vec<Point> =
            head.iter().map(|(key, head_point)| head_point.point(key)).chain(older).collect();
        sort_by(&mut points, |a, b| a.key.cmp(b.key));
        writer.last_number += 1;
        let (number, dim) = (writer.last_number, self.spec.dim());
        let points = Points::write(&self.folder.points(number), dim, points.into_iter()).await?;
        let mut segment = Segment::new(number, points);
        if self.spec.text().is_some() {
            let documents = Vec::from_iter(head.values().filter_map(|it| it.document.as_ref()));
            let path = self.folder.postings(number);
            let postings = Postings::write(&path, &segment.points, async |out| {
                foreshore_text::build(&documents, out)
            })
            .await?;
            segment.postings = Some(Arc::new(postings));
        }
        state.segments.push(segment);
        while merge
            && self.spec.text().is_some()
            && let Some(sources) = quick_text_merge(
                state.segments.iter().filter(|it| !writer.is_merging(it)).collect(),
            )
        {
            writer.last_number += 1;
            self.folder.check_free_space(room_to_merge(state, &sources))?;
            let (segment, origins) =
                self.merge(writer.last_number, &sources, &state.metric, 1).await?;
            install(state, &sources, segment, &origins);
        }
        Ok(())
    }

    /// Merges the segments that the policy picks. The lock is released while the graph is built.
    pub(super) async fn merge_next(&self, threads: usize) -> Result<()> {
        let (number, sources, metric, room) = {
            let mut writer = self.lock_writer().await;
            let Some(state) = &writer.state else { return Ok(()) };
            let (sources, metric): (Vec<_>, _) =
                (next_merge(state).into_iter().cloned().collect(), state.metric.clone());
            let room = room_to_merge(state, &sources);
            writer.last_number += 1;
            writer.building =
                Some((writer.last_number, sources.iter().map(|it| it.number).collect()));
            (writer.last_number, sources, metric, room)
        };
        let built = match self.folder.check_free_space(room) {
            Ok(()) => self.merge(number, &sources, &metric, threads).await,
            Err(error) => Err(error),
        };
        let mut writer = self.lock_writer().await;
        writer.building = None;
        self.progress.linked.store(0, Relaxed);
        let Some(mut state) = writer.state.take() else { return built.map(drop) };
        let outcome =
            built.map(|(segment, origins)| install(&mut state, &sources, segment, &origins));
        let outcome = outcome.and(self.save(&mut writer, &state));
        self.status.lock().build_failure = outcome.clone().err();
        self.publish(Some(&state));
        writer.state = Some(state);
        outcome
    }

    /// The new segment, and for each of its points, the source and the point that it came from.
    async fn merge(
        &self,
        number: u64,
        sources: &[Segment],
        metric: &Metric,
        threads: usize,
    ) -> Result<(Segment, Vec<Origin>)> {
        let live_points = |(source, it): (usize, &Segment)| {
            it.live_points().map(|point| (source, point)).collect::<Vec<_>>()
        };
        let mut origins: Vec<_> = sources.iter().enumerate().flat_map(live_points).collect();
        let key = |&(source, point): &(usize, u32)| sources[source].points.key(point);
        sort_by(&mut origins, |a, b| key(a).cmp(key(b)));
        let merged = origins.iter().map(|&(source, point)| sources[source].points.point(point));
        let points = Points::write(&self.folder.points(number), self.spec.dim(), merged).await?;
        let mut segment = Segment::new(number, points);
        if self.spec.text().is_some() {
            let inputs = Vec::from_iter(sources.iter().map(Segment::text));
            let postings =
                Postings::write(&self.folder.postings(number), &segment.points, async |out| {
                    foreshore_text::merge(&inputs, &origins, &mut |bytes: &[u8]| {
                        self.check_cancelled().and_then(|()| out(bytes))
                    })
                    .await
                })
                .await?;
            segment.postings = Some(Arc::new(postings));
        } else if let Some(index) = self.spec.vectors().filter(|_| segment.live >= MIN_GRAPH_POINTS)
        {
            let (points, progress) = (&*segment.points, &self.progress);
            let build = Build { points, metric, quantise: index.quantise, threads, progress };
            segment.graph = Some(Arc::new(build.run(&self.folder.graph(number)).await?));
        }
        Ok((segment, origins))
    }
}

/// Marks the live point at `key`, if a segment has one that is the same. Returns whether it did.
fn confirm(
    state: &State,
    confirmed: &mut [Bitmap],
    key: &[u8],
    meta: PointMeta,
    vector: &[f32],
) -> bool {
    for (segment, confirmed) in state.segments.iter().zip(confirmed) {
        let is_same = |point: &u32| {
            (segment.points.meta(*point), segment.points.vector(*point)) == (meta, vector)
        };
        if let Some(point) = segment.find_live(key).filter(is_same) {
            confirmed.insert(point);
            return true;
        }
    }
    false
}

/// The most disk space that a merge takes. Codes and links take less than the points.
fn room_to_merge(state: &State, sources: &[Segment]) -> usize {
    let points = state.bytes_of(sources.iter().map(|it| it.live as usize).sum());
    2 * (points + sources.iter().map(Segment::postings_bytes).sum::<usize>())
}

/// Expiry is left to each search, since an edge's clock can be set back.
fn committed<S: Snapshot>(view: &View<S>) -> Reader<'_, S> {
    Reader { pending: None, ..view.reader(Timestamp::MIN) }
}
