//! The first matches of a query, in order, and the changes between one list of them and the next.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::{Error, Item, LiveChange, Timestamp, limits};

use crate::KeyRange;
use crate::ordered::Place;

/// The reserve is this many items, and a quarter of the limit.
const LEAST_RESERVE: usize = 16;

#[derive(PartialEq, Eq)]
struct Row {
    place: Place,
    item: Item,
}

impl Row {
    fn weight(&self) -> usize {
        self.item.weight() + self.place.key.0.len() + self.place.row_key.len()
    }
}

/// How many of the sorted `rows` come before `row`.
fn index_of(rows: &[Arc<Row>], row: &Row) -> usize {
    rows.partition_point(|other| other.place < row.place)
}

/// It has every match that comes before `horizon`, and no other.
pub(super) struct Window {
    limit: usize,
    /// The limit and the reserve.
    capacity: usize,
    rows: Vec<Arc<Row>>,
    by_key: BTreeMap<Bytes, Arc<Row>>,
    bytes: usize,
    /// The last row that there was no room for. None while it has every match.
    horizon: Option<Arc<Row>>,
    /// No row expires before this.
    next_expiry: Timestamp,
    /// The list that the reader has been given.
    shown: Vec<Arc<Row>>,
    is_changed: bool,
}

impl Window {
    pub fn new(limit: Option<usize>) -> Self {
        Self {
            limit: limit.unwrap_or(usize::MAX),
            capacity: limit.map_or(limits::LIVE_ITEMS.max, |it| it + it / 4 + LEAST_RESERVE),
            rows: Vec::new(),
            by_key: BTreeMap::new(),
            bytes: 0,
            horizon: None,
            next_expiry: Timestamp::MAX,
            shown: Vec::new(),
            is_changed: false,
        }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// About the memory that it takes, once its changes have been taken.
    pub fn weight(&self) -> usize {
        let horizon = self.horizon.as_ref().map_or(0, |row| row.weight());
        self.bytes + horizon + self.rows.len() * size_of::<Row>()
    }

    pub fn next_expiry(&self) -> Option<Timestamp> {
        Some(self.next_expiry).filter(|time| *time != Timestamp::MAX)
    }

    /// Whether the result may have items that it lacks.
    pub fn is_short(&self) -> bool {
        self.horizon.is_some() && self.rows.len() < self.limit
    }

    /// Why it is short, though it has been offered the whole result.
    pub fn overflow(&self) -> Error {
        let is_full = self.rows.len() == self.capacity;
        let exceeded = if is_full { limits::LIVE_ITEMS } else { limits::LIVE_BYTES }.exceeded();
        let advice = if is_full { "give it a limit" } else { "lower its limit, or select fields" };
        Error::invalid(format!("{}; {advice}", exceeded.message()))
    }

    pub fn keys_in(&self, items: KeyRange) -> impl Iterator<Item = &Bytes> {
        self.by_key.range(items).map(|(key, _)| key)
    }

    /// Forgets all but what has been shown. It must then be offered the first matches again.
    pub fn clear(&mut self) {
        self.rows.clear();
        self.by_key.clear();
        (self.bytes, self.horizon, self.next_expiry) = (0, None, Timestamp::MAX);
        self.is_changed = true;
    }

    pub fn remove(&mut self, row_key: &[u8]) {
        if let Some(row) = self.by_key.remove(row_key) {
            self.rows.remove(index_of(&self.rows, &row));
            self.bytes -= row.weight();
            self.is_changed = true;
        }
    }

    pub fn remove_expired(&mut self, now: Timestamp) {
        if self.next_expiry > now {
            return;
        }
        self.next_expiry = Timestamp::MAX;
        for row in self.rows.clone() {
            match row.item.expires_at {
                Some(time) if time <= now => self.remove(&row.place.row_key),
                Some(time) => self.next_expiry = self.next_expiry.min(time),
                None => {}
            }
        }
    }

    /// Whether a match at this place belongs in it.
    pub fn admits(&self, place: &Place) -> bool {
        self.horizon.as_ref().is_none_or(|horizon| *place < horizon.place)
    }

    /// Adds an item that it admits and does not have, and drops the last rows to make room.
    pub fn insert(&mut self, place: Place, item: Item) {
        self.next_expiry = self.next_expiry.min(item.expires_at.unwrap_or(Timestamp::MAX));
        let row = Arc::new(Row { place, item });
        self.bytes += row.weight();
        self.by_key.insert(row.place.row_key.clone(), row.clone());
        self.rows.insert(index_of(&self.rows, &row), row);
        self.is_changed = true;
        while (self.rows.len() > self.capacity || self.bytes > limits::LIVE_BYTES.max)
            && let Some(last) = self.rows.last().cloned()
        {
            self.remove(&last.place.row_key);
            self.horizon = Some(last);
        }
    }

    /// The steps from the list that was shown last to the present one.
    pub fn take_changes(&mut self) -> Vec<LiveChange> {
        if !mem::take(&mut self.is_changed) {
            return Vec::new();
        }
        let new = self.rows[..self.rows.len().min(self.limit)].to_vec();
        changes(mem::replace(&mut self.shown, new), &self.shown)
    }
}

/// The steps that turn `list` into `new`. Removals come first, so no list on the way is longer than
/// both. Each step leaves `list` sorted, so every index is found by bisection.
fn changes(mut list: Vec<Arc<Row>>, new: &[Arc<Row>]) -> Vec<LiveChange> {
    let (mut gone, mut added) = (BTreeMap::new(), Vec::new());
    let mut old = list.iter().peekable();
    for row in new {
        while let Some(passed) = old.next_if(|it| !Arc::ptr_eq(it, row) && it.place < row.place) {
            gone.insert(passed.place.row_key.clone(), passed.clone());
        }
        if old.next_if(|it| *it == row).is_none() {
            added.push(row);
        }
    }
    gone.extend(old.map(|row| (row.place.row_key.clone(), row.clone())));
    let added = Vec::from_iter(added.into_iter().map(|row| (row, gone.remove(&row.place.row_key))));

    let take = |list: &mut Vec<Arc<Row>>, row: &Row| {
        let index = index_of(list, row);
        list.remove(index);
        index
    };
    let mut changes = Vec::with_capacity(gone.len() + added.len());
    for row in gone.into_values() {
        let (id, key) = (row.item.id.clone(), row.item.key.clone());
        changes.push(LiveChange::Remove { index: take(&mut list, &row), id, key });
    }
    for (row, replaced) in added {
        let from = replaced.map(|replaced| take(&mut list, &replaced));
        let (index, item) = (index_of(&list, row), row.item.clone());
        list.insert(index, row.clone());
        changes.push(match from {
            None => LiveChange::Insert { index, item },
            Some(from) if from == index => LiveChange::Update { index, item },
            Some(from) => LiveChange::Move { from, index, item },
        });
    }
    changes
}
