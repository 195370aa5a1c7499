//! Taking in writes: from the log while it leads on from the index, and otherwise from the namespace.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use foreshore_model::{Error, Item, Position, Query, Result, Scope, Scopes, Timestamp};
use foreshore_state::{Reader, Snapshot, View, keys};
use foreshore_vector::{Bits, Point, Points};
use imbl::OrdMap;

use super::Indexes;
use super::build::LEAST_FOR_A_GRAPH;
use super::state::{Fresh, Segment, State, stamp_of};
use super::worker::{Desk, Worker};

/// Every search measures all of the head, and it is in memory.
const HEAD_POINTS: usize = 1_024;
const HEAD_BYTES: usize = 4 << 20;
/// The most that is put into one flat segment, and so held in memory for it.
const FLAT_BYTES: usize = 32 << 20;
/// What a point takes in the head beyond its vector.
const POINT_BYTES: usize = 160;
/// About the most that a restart replays.
const SAVE_INTERVAL: Duration = Duration::from_secs(2);

impl State {
    pub fn bytes_of(&self, points: usize) -> usize {
        points * (self.spec.index.dim as usize * size_of::<f32>() + POINT_BYTES)
    }
}

impl Worker {
    /// Brings the index up to `view`. Blocks, for long if it has to go through the namespace.
    pub fn follow<S: Snapshot>(&self, indexes: &Indexes<S>, view: &View<S>) -> Result<()> {
        let mut desk = self.desk.lock();
        let (state, failure) = match self.advance(&mut desk, indexes, view) {
            Ok(state) => (Some(state), None),
            Err(failure) => (None, Some(failure)),
        };
        self.publish(state.as_ref());
        desk.state = state;
        // An edge may simply be waiting for its metric's component.
        self.news.lock().follow_failure = failure.clone().filter(|it| !it.is_transient());
        indexes.restock();
        failure.map_or(Ok(()), Err)
    }

    fn advance<S: Snapshot>(
        &self,
        desk: &mut Desk,
        indexes: &Indexes<S>,
        view: &View<S>,
    ) -> Result<State> {
        self.check_wanted()?;
        let (mut state, is_whole) = match desk.state.take() {
            Some(state) => (state, true),
            None => self.open(desk, indexes, view)?,
        };
        let (before, is_quiet) = (desk.last_number, self.news.lock().is_quiet());
        let must_read = self.must_reread.swap(false, Relaxed)
            || !is_whole
            || !state.leads_to(view)
            || state.unfit_is_stale && is_quiet && desk.take_turn_to_recount();
        if must_read {
            self.read_namespace(desk, &mut state, view)?;
        }
        while state.position != view.position() {
            desk.is_unsaved = true;
            if state.step(view)? {
                self.news.lock().changed_at = Some(Instant::now());
            }
            if state.head.len() >= HEAD_POINTS || state.bytes_of(state.head.len()) >= HEAD_BYTES {
                self.spill(desk, &mut state, true)?;
            }
        }
        let is_enough = state.head.len() >= LEAST_FOR_A_GRAPH as usize;
        desk.enough_since = is_enough.then(|| desk.enough_since.unwrap_or_else(Instant::now));
        if desk.enough_since.is_some_and(|since| self.news.lock().has_waited(since)) {
            self.spill(desk, &mut state, true)?;
        }
        // A build would drop these too, but builds may be failing.
        state.segments.retain(|it| it.live > 0 || desk.is_merging(it));
        let is_due =
            desk.is_unsaved && desk.saved_at.is_none_or(|at| at.elapsed() >= SAVE_INTERVAL);
        if is_due || must_read || desk.last_number != before {
            self.save(desk, &state)?;
        }
        Ok(state)
    }

    pub(super) fn save(&self, desk: &mut Desk, state: &State) -> Result<()> {
        self.check_wanted()?;
        (desk.saved_at, desk.is_unsaved) = (Some(Instant::now()), false);
        self.folder.save(state, desk.building.as_ref().map(|(number, _)| *number))
    }

    /// What the folder has, and whether that is all that the index had.
    fn open<S: Snapshot>(
        &self,
        desk: &mut Desk,
        indexes: &Indexes<S>,
        view: &View<S>,
    ) -> Result<(State, bool)> {
        let mut state = State {
            spec: self.spec.clone(),
            metric: indexes.metric(view, &self.spec)?,
            position: Position::ORIGIN,
            held: Arc::default(),
            segments: Vec::new(),
            head: OrdMap::new(),
            unfit: 0,
            unfit_is_stale: false,
        };
        let head = self.folder.load(&mut state)?;
        self.folder.tidy(&state, desk.building.as_ref().map(|(number, _)| *number));
        desk.last_number =
            state.segments.iter().map(|it| it.number).fold(desk.last_number, u64::max);
        // These may be newer than the manifest. Replaying the log will then come round to the same.
        let reader = committed(view);
        for key in head.iter().flatten().filter(|_| state.leads_to(view)).collect::<Vec<_>>() {
            let tombstone = reader.tombstone_over(&self.spec.ns, key)?;
            if reader.cell(key)?.is_some_and(|cell| reader.is_visible(&cell, tombstone)) {
                state.set(key, view.snapshot.get(key)?)?;
            }
        }
        Ok((state, head.is_some()))
    }

    /// Makes the state match the view, keeping every point that is still right, and so its graph.
    fn read_namespace<S: Snapshot>(
        &self,
        desk: &mut Desk,
        state: &mut State,
        view: &View<S>,
    ) -> Result<()> {
        let held =
            view.held.clone().ok_or_else(|| Error::unavailable("the edge has no copy yet"))?;
        let (ns, reader) = (&self.spec.ns, committed(view));
        let mut confirmed: Vec<_> =
            state.segments.iter().map(|it| Bits::new(it.points.count())).collect();
        (state.head, state.unfit, state.unfit_is_stale) = (OrdMap::new(), 0, false);
        self.read.store(0, Relaxed);
        for scope in held.intersection(&Scopes::from(vec![Scope::new(&ns.name, "")])).iter() {
            let mut rest = Some(Query::scope(scope.clone()));
            while let Some(query) = rest {
                self.check_wanted()?;
                let page = reader.page(&query, || false)?;
                page.items.iter().for_each(|item| self.take_in(state, &mut confirmed, item));
                if state.bytes_of(state.head.len()) >= FLAT_BYTES {
                    self.spill(desk, state, false)?;
                }
                rest = page.next.map(|token| query.resume(token));
            }
        }
        for (segment, confirmed) in state.segments.iter_mut().zip(confirmed) {
            (0..segment.points.count())
                .filter(|it| !confirmed.contains(*it))
                .for_each(|it| segment.kill(it));
            segment.must_shed |= state.held != held && segment.live < segment.points.count();
        }
        (state.position, state.held) = (view.position(), held);
        Ok(())
    }

    /// `confirmed` is for the segments that were there when the reading began.
    fn take_in(&self, state: &mut State, confirmed: &mut [Bits], item: &Item) {
        let Some(vector) = &item.vector else { return };
        if let Err(misfit) = self.spec.index.check(vector) {
            if state.unfit == 0 {
                self.news.lock().first_unfit = Some(format!("item {:?}: {misfit}", item.id));
            }
            state.unfit += 1;
            return;
        }
        self.read.fetch_add(1, Relaxed);
        let (key, fresh) =
            (keys::item(&self.spec.ns, &item.id, &item.key), Fresh::new(vector, stamp_of(item)));
        for (segment, confirmed) in state.segments.iter().zip(confirmed) {
            let is_same = |point: &u32| {
                (segment.points.stamp(*point), segment.points.vector(*point))
                    == (fresh.stamp, &*fresh.vector)
            };
            if let Some(point) = segment.find_live(&key).filter(is_same) {
                confirmed.insert(point);
                return;
            }
        }
        state.head.insert(key, fresh);
    }

    /// Writes the head to a flat segment. With `merge`, the newest flat segments that are no larger
    /// go with it, so that there are few of them however long a build takes.
    fn spill(&self, desk: &mut Desk, state: &mut State, merge: bool) -> Result<()> {
        let (mut merged, mut count) = (Vec::new(), state.head.len());
        while let Some(last) =
            state.segments.last().filter(|it| merge && it.graph.is_none() && !desk.is_merging(it))
            && (last.live <= LEAST_FOR_A_GRAPH || last.live as usize <= count)
            && state.bytes_of(count + last.live as usize) <= FLAT_BYTES
        {
            count += last.live as usize;
            merged.extend(state.segments.pop());
        }
        self.folder.check_room(state.bytes_of(count))?;
        let head = std::mem::take(&mut state.head);
        let older = merged.iter().flat_map(|it| it.living().map(|point| it.points.point(point)));
        let mut points: Vec<Point> =
            head.iter().map(|(key, fresh)| fresh.point(key)).chain(older).collect();
        points.sort_by_key(|point| point.key);
        desk.last_number += 1;
        let (number, dim) = (desk.last_number, self.spec.index.dim as usize);
        let points = Points::write(&self.folder.points(number), dim, points.into_iter())?;
        state.segments.push(Segment::new(number, points));
        Ok(())
    }
}

/// Expiry is left to each search, since an edge's clock can be set back.
fn committed<S: Snapshot>(view: &View<S>) -> Reader<'_, S> {
    Reader { pending: None, ..view.reader(Timestamp::MIN) }
}
