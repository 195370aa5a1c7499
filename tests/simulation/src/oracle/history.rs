//! Every state that was ever committed, those that a restore has since undone included.

use std::collections::HashMap;
use std::sync::Arc;

use foreshore_model::commit::{Commit, Effect};
use foreshore_model::{Epoch, Item, Position, Query, Scope, Timestamp};
use foreshore_state::{Catalog, Edit, Reader, Snapshot, Table};

use crate::rows::Rows;

#[derive(Clone, Default)]
pub struct State {
    pub position: Position,
    pub time: Timestamp,
    pub rows: Rows,
    pub catalog: Arc<Catalog>,
    /// Of the commit that led here.
    pub effects: Vec<Effect>,
    /// Of each commit up to here.
    epochs: imbl::Vector<Epoch>,
}

impl State {
    pub fn reader(&self) -> Reader<'_, Rows> {
        let Self { rows, catalog, position, time, .. } = self;
        Reader {
            snapshot: rows,
            catalog,
            pending: None,
            position: *position,
            now: *time,
            is_confined: false,
            lookup_deadline: None,
        }
    }

    pub fn item(&self, ns: &str, id: &str) -> Option<Item> {
        self.reader().get(self.catalog.find_namespace(ns)?, id, b"").unwrap()
    }
}

pub fn items_in(reader: &Reader<impl Snapshot>, scope: &Scope) -> Vec<Item> {
    let page = reader.page(&Query::scope(scope.clone()), || false).unwrap();
    assert!(page.next.is_none(), "a simulated namespace fits in a page");
    page.items
}

pub struct History {
    states: HashMap<Position, State>,
    head: Position,
    pub restores: u32,
}

impl Default for History {
    fn default() -> Self {
        let states = [(Position::ORIGIN, State::default())].into();
        Self { states, head: Position::ORIGIN, restores: 0 }
    }
}

impl History {
    pub fn head(&self) -> Position {
        self.head
    }

    pub fn at(&self, position: Position) -> &State {
        let state = self.states.get(&position);
        state.unwrap_or_else(|| panic!("G1: {position} was shown, and was never committed"))
    }

    pub fn append(&mut self, commit: &Commit) {
        let State { mut rows, mut catalog, mut epochs, time, .. } = self.at(self.head).clone();
        let Commit { position, effects, .. } = commit.clone();
        assert_eq!(position.seq, self.head.seq + 1, "commits are counted");
        assert!(commit.time > time, "the core's time went back at {position}");
        for (key, row) in effects.iter().filter_map(Effect::write) {
            rows.edit(Edit::set(key.clone(), row.clone()));
        }
        let shapes_catalog = |key: &[u8]| Table::Catalog.holds(key) || Table::Range.holds(key);
        if effects.iter().any(|effect| shapes_catalog(effect.key())) {
            catalog = Arc::new(Catalog::load(&rows).unwrap());
        }
        epochs.push_back(position.epoch);
        let state = State { position, time: commit.time, rows, catalog, effects, epochs };
        assert!(self.states.insert(position, state).is_none(), "{position} was used twice");
        self.head = position;
    }

    pub fn go_back_to(&mut self, position: Position) {
        (self.head, self.restores) = (position, self.restores + 1);
    }

    /// Whether `later` is `earlier`, or comes after it in one history.
    pub fn leads_to(&self, earlier: Position, later: Position) -> bool {
        let Some(index) = earlier.seq.checked_sub(1) else { return true };
        self.at(later).epochs.get(index as usize) == Some(&earlier.epoch)
    }

    /// Whether it was committed, and then undone by a restore.
    pub fn has_lost(&self, position: Position) -> bool {
        self.states.contains_key(&position) && !self.leads_to(position, self.head)
    }

    /// The states that follow `after`, up to `through`.
    pub fn between(&self, after: Position, through: Position) -> impl Iterator<Item = &State> {
        let epochs = (1..).zip(&self.at(through).epochs).skip(after.seq as usize);
        epochs.map(|(seq, epoch)| self.at(Position { epoch: *epoch, seq }))
    }
}
