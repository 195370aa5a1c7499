//! Watches: cursors over the commit log that convert effects into changes of items.
//!
//! A watch yields the current state if it asked for it, then a progress event, then each commit in
//! order and without gaps. On an edge it also reports outbox entries as pending, and as undone if
//! they do not take effect. The caller's grant is checked on every poll. A watcher that falls
//! behind the retained log gets an error; it never holds the log back.

use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::catalog::Member;
use foreshore_model::codec::Decode;
use foreshore_model::commit::{Batch, Commit, Effect};
use foreshore_model::merge::Cell;
use foreshore_model::{
    Change, Changes, Error, ErrorKind, Event, Item, Position, Query, Restriction, Result, Rows,
    Scopes, Start, Timestamp, Values, Watch, limits,
};
use foreshore_state::keys::{Scoped, is_itemised_marker};
use foreshore_state::{
    Direction, Entry, KeyRange, Lease, OutboxPosition, Pending, PinnedQuery, Reader, Snapshot,
    Undone, View, replication,
};

use crate::watched_rows::{FindStored, WatchedRows};

/// One watch's cursor. It buffers nothing: each poll resumes where the last one stopped.
pub struct Watcher<S> {
    watch: Watch,
    /// The state still to be sent.
    state: Option<PinnedQuery<S>>,
    /// The key of the namespace's entry in the catalog.
    namespace_key: Bytes,
    position: Position,
    /// Where a finite watch ends.
    end: Option<Position>,
    opened: bool,
    dropped: bool,
    /// The last outbox entries that it has reported as pending, and as undone.
    reported: OutboxPosition,
    /// For a resumed watch, the last entry that may have been reported before it resumed.
    resumed_through: u64,
    /// Set by the first poll, if the caller's grant gives only some rows of the scope.
    filtered: Option<Arc<WatchedRows>>,
    is_polled: bool,
}

impl<S: Snapshot> Watcher<S> {
    /// `view` has reached the position that the watch starts after.
    pub fn new(watch: Watch, view: &Arc<View<S>>, now: Timestamp) -> Result<Self> {
        let keys_only = watch.values == Values::None;
        let query = Query { keys_only, ..Query::scope(watch.scope.clone()) };
        if watch.start == Start::State || !watch.scope.is_all() {
            query.validate()?;
        }
        let position = match watch.start {
            Start::Now | Start::State => view.position(),
            Start::After(position) => position,
            Start::Oldest => view.log_floor(),
        };
        view.encoded_log_after(position, 0)?;
        // Pending writes are reported separately, so that each can be undone.
        let committed = Reader { pending: None, ..view.reader(now) };
        let state =
            (watch.start == Start::State).then(|| PinnedQuery::new(view, &committed, query));
        let (outbox, last) = (&view.pending, view.pending.position());
        let (undone, resumed_through) = match watch.start {
            Start::After(_) => {
                let undone = outbox.last_undone_before(position, &view.replica, view.log_floor());
                (undone, last.pending.max(last.undone))
            }
            _ => (last.undone, 0),
        };
        let pending = if watch.start == Start::Now { last.pending } else { 0 };
        Ok(Self {
            state: state.transpose()?,
            namespace_key: Entry::Namespace(watch.scope.ns()).key(),
            position,
            end: watch.finite.then(|| view.position()),
            opened: false,
            dropped: false,
            reported: OutboxPosition { pending, undone },
            resumed_through,
            filtered: None,
            is_polled: false,
            watch,
        })
    }

    /// The scopes that `caller` is watching, if its grant still allows it. Row filters may leave out
    /// some of their items.
    pub fn scopes(watch: &Watch, caller: &Member) -> Result<Scopes> {
        Self::granted(watch, caller).map(|(scopes, _)| scopes)
    }

    /// The same, less what row filters leave out.
    pub fn rows(watch: &Watch, caller: &Member) -> Result<Rows> {
        Self::granted(watch, caller).map(|(scopes, rows)| rows.unwrap_or_else(|| scopes.into()))
    }

    /// As [`Self::scopes`], with the rows of them that may be seen, unless all may.
    fn granted(watch: &Watch, Member { grant, .. }: &Member) -> Result<(Scopes, Option<Rows>)> {
        if watch.scope.is_all() {
            let rows = grant.readable();
            return Ok((rows.bounds(), Some(rows).filter(|rows| !rows.filtered.is_empty())));
        }
        Ok((Scopes::only(watch.scope.clone()), grant.rows_in(&watch.scope)?))
    }

    /// Holds the watch to `rows`. They must stay the same, since no commit would report the items that
    /// other filters show or hide.
    fn restrict(&mut self, rows: Option<Rows>, outbox: &Pending) -> Result<()> {
        if !std::mem::replace(&mut self.is_polled, true) {
            if let Some((state, rows)) = self.state.as_mut().zip(rows.clone()) {
                state.restrict(Restriction::new(rows));
            }
            self.filtered = rows.map(|rows| Arc::new(WatchedRows::new(rows)));
        } else if rows.as_ref() != self.filtered.as_ref().map(|it| &it.rows) {
            return Err(Error::history_lost(
                "the grant's row filters have changed; start again from the current state",
            ));
        }
        let has_undone = self.reported.undone < outbox.position().undone;
        self.filtered.as_mut().map_or(Ok(()), |it| Arc::make_mut(it).follow(outbox, has_undone))
    }

    pub fn watch(&self) -> &Watch {
        &self.watch
    }

    /// The lease on the view that the state is read from. The driver must run it down.
    pub fn lease(&self) -> Option<Lease<S>> {
        self.state.as_ref().map(PinnedQuery::lease)
    }

    pub fn position(&self) -> Position {
        self.position
    }

    /// Whether some of the state is still to be sent.
    pub fn has_state(&self) -> bool {
        self.state.is_some()
    }

    /// Whether it has sent the state, and has reported where its commits begin.
    pub fn is_opened(&self) -> bool {
        self.opened
    }

    pub fn is_finished(&self) -> bool {
        self.opened && self.end.is_some_and(|end| self.position.seq >= end.seq)
    }

    /// Passes the commits up to a later `position`, none of which concerns the watch. It stays where it
    /// is until it has reported where it began.
    pub fn skip_to(&mut self, position: Position) {
        if self.opened {
            self.position = position;
        }
    }

    /// Passes outbox entries that do not concern the watch.
    pub fn skip_outbox_to(&mut self, position: OutboxPosition) {
        self.reported = self.reported.furthest(position);
    }

    /// About a page of the commits after `position`. None at the end of the log.
    pub fn read_log(view: &View<S>, position: Position) -> Result<Option<Batch>> {
        let is_behind = position != view.position();
        is_behind.then(|| view.log_after(position, limits::PAGE_BYTES)).transpose()
    }

    /// About a page of events, which may be none at all. `None` once `view` has nothing more.
    pub fn poll(
        &mut self,
        view: &Arc<View<S>>,
        caller: &Member,
        now: Timestamp,
    ) -> Result<Option<Vec<Event>>> {
        self.poll_with(view, caller, now, |position| Self::read_log(view, position))
    }

    /// As [`Self::poll`], but `commits` gives what follows a position, if anything does. It may leave
    /// out the effects that do not concern the watch, and must not go beyond `view`.
    pub fn poll_with(
        &mut self,
        view: &Arc<View<S>>,
        caller: &Member,
        now: Timestamp,
        commits: impl FnOnce(Position) -> Result<Option<Batch>>,
    ) -> Result<Option<Vec<Event>>> {
        let (scopes, rows) = Self::granted(&self.watch, caller)?;
        self.restrict(rows, &view.pending)?;
        if self.dropped {
            return Err(Error::not_found(format!(
                "namespace {:?} was dropped",
                self.watch.scope.ns()
            )));
        }
        let is_held = match &self.filtered {
            Some(filtered) => view.holds_rows(&filtered.rows, None),
            None => scopes.iter().all(|it| view.holds_all(it)),
        };
        if !view.replica.has_reached(self.position) || !is_held {
            return Err(Error::history_lost(
                "this node no longer holds what the watch was following; start again from the current state",
            ));
        }
        if let Some(state) = &mut self.state {
            let items = state.next_page(view, || true)?.into_iter().flat_map(|page| page.items);
            let items = Vec::from_iter(items.map(|item| trim(item, self.watch.values)));
            self.state.take_if(|state| state.is_finished());
            return Ok(Some(Vec::from_iter((!items.is_empty()).then_some(Event::State(items)))));
        }
        if !std::mem::replace(&mut self.opened, true) {
            return Ok(Some(vec![Event::Progress(self.position)]));
        }
        let find_stored = |rows: &WatchedRows, items: KeyRange, direction: Direction| {
            rows.find_stored(&view.snapshot, items, direction)
        };
        let builder = ChangeBuilder {
            scopes,
            filtered: self.filtered.clone(),
            find_stored: &find_stored,
            is_finite: self.watch.finite,
            previous: self.watch.previous,
            values: self.watch.values,
        };
        // Undone entries go before the log, so that a resumed watch can tell from its position
        // which ones it has been sent.
        if self.end.is_none()
            && let Some(events) = self.next_undone(&view.pending, &builder, now)?
        {
            return Ok(Some(events));
        }
        if let Some(batch) = commits(self.position)? {
            let with_catalog = self.watch.has_catalog_for(caller.role);
            let patched = self.patched_over(&mut batch.effects(), &view.pending, &builder, now)?;
            let mut events = self.convert(batch, &builder, with_catalog)?;
            events.extend(patched);
            return Ok(Some(events));
        }
        // A finite watch has only commits, and gets this far if it has just skipped to its end.
        if self.end.is_some() || self.position != view.position() {
            return Ok(None);
        }
        self.next_pending(&view.pending, &builder, now)
    }

    fn convert(
        &mut self,
        batch: Batch,
        builder: &ChangeBuilder,
        with_catalog: bool,
    ) -> Result<Vec<Event>> {
        let drop = Effect::Row { key: self.namespace_key.clone(), row: None };
        let mut events = Vec::new();
        for Commit { position, time, author, priority, effects } in batch.commits {
            if self.end.is_none() && effects.contains(&drop) {
                self.dropped = true;
                return Ok(events);
            }
            let by_another = self.watch.by.as_ref().is_some_and(|by| *by != author);
            if by_another
                || self.watch.since > Some(time)
                || self.end.is_some_and(|end| position.seq > end.seq)
            {
                continue;
            }
            let mut changes = builder.changes(&effects, time, false)?;
            if with_catalog {
                changes.extend(effects.iter().filter_map(catalog_change));
            }
            if !changes.is_empty() {
                let author = author.into();
                events.push(Event::Commit(Changes { position, time, author, priority, changes }));
            }
            self.position = position;
        }
        self.position = batch.through;
        Ok(events)
    }

    /// The next entry that the watcher may have shown, and that has been undone since.
    fn next_undone(
        &mut self,
        outbox: &Pending,
        builder: &ChangeBuilder,
        now: Timestamp,
    ) -> Result<Option<Vec<Event>>> {
        for (&entry, Undone { effects, cause, .. }) in outbox.undone_after(self.reported.undone)? {
            self.reported.undone = entry;
            let changes = builder.changes(effects, now, true)?;
            if entry <= self.reported.pending.max(self.resumed_through) && !changes.is_empty() {
                let mut events = vec![Event::Undone { entry, changes, cause: cause.clone() }];
                events.extend(self.patched_over(&mut effects.iter(), outbox, builder, now)?);
                return Ok(Some(events));
            }
        }
        Ok(None)
    }

    /// Reports again the pending patches of the items that `effects` change, since their results
    /// have changed too.
    fn patched_over(
        &self,
        effects: &mut dyn Iterator<Item = &Effect>,
        outbox: &Pending,
        builder: &ChangeBuilder,
        now: Timestamp,
    ) -> Result<Vec<Event>> {
        let mut events = Vec::new();
        for (entry, puts) in outbox.patched_over(effects) {
            let changes = builder.changes(&puts, now, true)?;
            if self.end.is_none() && entry <= self.reported.pending && !changes.is_empty() {
                events.push(Event::Pending { entry, changes });
            }
        }
        Ok(events)
    }

    /// Reports the next outbox entry that this watcher has not seen.
    fn next_pending(
        &mut self,
        outbox: &Pending,
        builder: &ChangeBuilder,
        now: Timestamp,
    ) -> Result<Option<Vec<Event>>> {
        for (entry, effects) in outbox.entries_after(self.reported.pending) {
            self.reported.pending = entry;
            let changes = builder.changes(&outbox.as_shown(effects), now, true)?;
            if !changes.is_empty() {
                return Ok(Some(vec![Event::Pending { entry, changes }]));
            }
        }
        Ok(None)
    }
}

/// Converts a commit's effects into the changes that one watcher may see.
struct ChangeBuilder<'a> {
    scopes: Scopes,
    filtered: Option<Arc<WatchedRows>>,
    find_stored: FindStored<'a>,
    is_finite: bool,
    previous: bool,
    values: Values,
}

impl ChangeBuilder<'_> {
    fn changes(&self, effects: &[Effect], time: Timestamp, pending: bool) -> Result<Vec<Change>> {
        let watched =
            effects.iter().filter(|effect| replication::covers(&self.scopes, effect.key()));
        let Some(filtered) = &self.filtered else {
            return watched.filter_map(|it| self.change(it, time, pending).transpose()).collect();
        };
        let (mut changes, mut follows_marker) = (Vec::new(), false);
        for effect in watched {
            // Each item of an itemised range delete has been reported by itself.
            if std::mem::replace(&mut follows_marker, is_itemised_marker(effect.key()))
                && !replication::covers(&filtered.rows.whole, effect.key())
            {
                continue;
            }
            match filtered.narrow(effect, pending.then_some(self.find_stored)) {
                Ok(Some(effect)) => changes.extend(self.change(&effect, time, pending)?),
                Ok(None) => {}
                // A reader of the log keeps no state, and could never get past this commit.
                Err(error) if self.is_finite && error.kind() == ErrorKind::HistoryLost => {}
                Err(error) => return Err(error),
            }
        }
        Ok(changes)
    }

    fn change(&self, effect: &Effect, time: Timestamp, pending: bool) -> Result<Option<Change>> {
        let parts = Scoped::parse(effect.key())?;
        let (ns, id) = (parts.ns.to_owned(), parts.id.into_owned());
        let key = effect.key().slice(parts.record.len()..);
        Ok(match effect {
            Effect::Row { .. } | Effect::Member { .. } => None,
            Effect::RangeDeleted { end, timestamp, .. } => {
                let to = Scoped::parse(end)?.rest.map(Bytes::copy_from_slice);
                Some(Change::DeleteRange { ns, id, from: key, to, timestamp: *timestamp })
            }
            Effect::Item { row, previous, .. } => {
                let item = |cell: Cell| -> Option<Item> {
                    cell.into_item(id.clone(), key.clone(), pending).map(|it| trim(it, self.values))
                };
                // Past a size limit, a commit carries the replaced cells without their content.
                let replaced = |cell: Cell| {
                    let (timestamp, version) = (cell.timestamp, cell.version);
                    let known =
                        Item { timestamp, version, expires_at: cell.expiry(), ..Item::default() };
                    item(cell).unwrap_or_else(|| {
                        Item { id: id.clone(), key: key.clone(), ..known }.without_content()
                    })
                };
                let previous = previous.clone().filter(|_| self.previous).map(Cell::from_bytes);
                let previous = previous.transpose()?.map(replaced);
                let cell = row.clone().map(Cell::from_bytes).transpose()?;
                let timestamp = cell.as_ref().map_or(time, |cell| cell.timestamp);
                Some(match cell.and_then(item) {
                    Some(item) => Change::Put { ns, item, previous },
                    None => Change::Delete { ns, id, key, timestamp, previous },
                })
            }
        })
    }
}

fn trim(item: Item, values: Values) -> Item {
    match values {
        Values::All => item,
        Values::Small if item.large.is_none() => item,
        Values::Small | Values::None => item.without_content(),
    }
}

fn catalog_change(effect: &Effect) -> Option<Change> {
    let (key, row) = effect.write()?;
    Some(Change::Catalog { entry: Entry::parse(key)?.to_string(), removed: row.is_none() })
}
