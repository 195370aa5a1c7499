//! What subscribers want to hear of, and an index from any key to those who want it.
//!
//! Every interest comes down to prefixes and whole names: of record ids within a namespace, or of
//! catalog entries. Each has an *audience*. They are kept in order, so the prefixes of an id are found
//! in a few searches, however many subscribers there are.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Included, Unbounded};

use foreshore_model::Scopes;
use foreshore_model::limits::SYSTEM_MARK;
use foreshore_state::keys::Scoped;
use foreshore_state::{Entry, Table, fields};
use smallvec::SmallVec;

/// The effects that one subscriber wants.
#[derive(Clone, Debug, Default)]
pub struct Interest {
    scopes: Scopes,
    entries: Vec<(String, Match)>,
    has_clients: bool,
    has_outbox: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Match {
    Prefix,
    Whole,
}

impl Interest {
    /// Every row of these scopes, with the field index entries of their items.
    pub fn new(scopes: Scopes) -> Self {
        Self { scopes, ..Self::default() }
    }

    /// Adds an edge's pending and undone writes in those scopes.
    #[must_use]
    pub fn with_outbox(self) -> Self {
        Self { has_outbox: true, ..self }
    }

    pub fn add_entry(&mut self, entry: Entry) {
        self.add(entry.to_string(), Match::Whole);
    }

    /// Adds every entry of the same kind as `example`.
    pub fn add_kind(&mut self, example: Entry) {
        let name = example.to_string();
        let kind = name.split_inclusive('/').next().unwrap_or_default();
        self.add(kind.to_owned(), Match::Prefix);
    }

    /// Adds the entry of each namespace that `scopes` touch, present or future.
    pub fn add_namespaces(&mut self, scopes: &Scopes) {
        for scope in scopes.iter() {
            match scope.is_all() {
                true => self.add_kind(Entry::Namespace("")),
                false => self.add_entry(Entry::Namespace(scope.ns())),
            }
        }
    }

    /// Adds the entry of each member that is not an edge, or was not until that change.
    pub fn add_clients(&mut self) {
        self.has_clients = true;
    }

    pub fn add_catalog(&mut self) {
        self.add(String::new(), Match::Prefix);
    }

    fn add(&mut self, name: String, how: Match) {
        let added = (name, how);
        if self.entries.last() != Some(&added) {
            self.entries.push(added);
        }
    }

    pub(super) fn has_outbox(&self) -> bool {
        self.has_outbox
    }
}

/// The subscribers that want the same effects, such as those under one prefix.
#[derive(Default)]
pub(super) struct Audience {
    pub subscribers: BTreeSet<usize>,
    /// Where the router last listed it. That is only a hint, so nothing has to clear it.
    pub listed_at: Cell<usize>,
}

impl Audience {
    fn set(&mut self, subscriber: usize, is_in: bool) {
        if is_in {
            self.subscribers.insert(subscriber);
        } else {
            self.subscribers.remove(&subscriber);
        }
    }
}

/// Most prefixes fit inline, so a search seldom follows a pointer to compare one.
type Name = SmallVec<[u8; 32]>;

/// For each name, an audience for each kind of [`Match`].
#[derive(Default)]
struct Names(BTreeMap<Name, [Audience; 2]>);

impl Names {
    fn set(&mut self, name: &str, how: Match, subscriber: usize, is_in: bool) {
        let audiences = self.0.entry(Name::from_slice(name.as_bytes())).or_default();
        audiences[how as usize].set(subscriber, is_in);
        if audiences.iter().all(|audience| audience.subscribers.is_empty()) {
            self.0.remove(name.as_bytes());
        }
    }

    /// The last name up to `rest` is either its longest prefix, or shows how much of `rest` a prefix
    /// could still have.
    fn visit<'a>(&'a self, name: &[u8], visit: &mut impl FnMut(&'a Audience)) {
        let mut rest = name;
        while let Some((found, [of_prefix, of_whole])) =
            self.0.range::<[u8], _>((Unbounded, Included(rest))).next_back()
        {
            let shared = found.iter().zip(rest).take_while(|(a, b)| a == b).count();
            if shared < found.len() {
                rest = &rest[..shared];
                continue;
            }
            visit(of_prefix);
            if shared == name.len() {
                visit(of_whole);
            }
            let Some(shorter) = shared.checked_sub(1) else { break };
            rest = &rest[..shorter];
        }
    }
}

#[derive(Default)]
pub(super) struct Index {
    namespaces: BTreeMap<String, Names>,
    every_namespace: Names,
    catalog: Names,
    clients: Audience,
}

impl Index {
    /// Puts a subscriber in the audiences of its interest, or takes it out of them.
    pub fn set(&mut self, subscriber: usize, interest: &Interest, is_in: bool) {
        for (name, how) in &interest.entries {
            self.catalog.set(name, *how, subscriber, is_in);
        }
        if interest.has_clients {
            self.clients.set(subscriber, is_in);
        }
        for scope in interest.scopes.iter() {
            let ids = match scope.is_all() {
                true => &mut self.every_namespace,
                false => self.namespaces.entry(scope.ns().to_owned()).or_default(),
            };
            if scope.is_subtree() {
                ids.set(scope.prefix(), Match::Whole, subscriber, is_in);
                ids.set(&format!("{}/", scope.prefix()), Match::Prefix, subscriber, is_in);
            } else {
                ids.set(scope.prefix(), Match::Prefix, subscriber, is_in);
            }
            if ids.0.is_empty() {
                self.namespaces.remove(scope.ns());
            }
        }
    }

    /// Calls `visit` once for each audience that an effect on `key` concerns. For rows, that is
    /// exactly those whose scopes cover them, and feeds rely on it to keep within their grants.
    ///
    /// `concerns_client` reads the effect's rows, so it is called only if that could matter.
    pub fn visit<'a>(
        &'a self,
        key: &[u8],
        concerns_client: impl FnOnce() -> bool,
        mut visit: impl FnMut(&'a Audience),
    ) {
        let mut visit = |audience: &'a Audience| {
            if !audience.subscribers.is_empty() {
                visit(audience);
            }
        };
        if Table::Catalog.holds(key) {
            if !self.clients.subscribers.is_empty() && concerns_client() {
                visit(&self.clients);
            }
            return self.catalog.visit(&key[1..], &mut visit);
        }
        let indexed = fields::parse(key).map(|(_, item)| item);
        let key = indexed.as_deref().unwrap_or(key);
        if Table::SCOPED.iter().any(|table| table.holds(key))
            && let Ok(Scoped { ns, id, .. }) = Scoped::parse(key)
        {
            if let Some(ids) = self.namespaces.get(ns) {
                ids.visit(id.as_bytes(), &mut visit);
            }
            if !ns.starts_with(SYSTEM_MARK) {
                self.every_namespace.visit(id.as_bytes(), &mut visit);
            }
        }
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.namespaces.is_empty() && self.every_namespace.0.is_empty() && self.catalog.0.is_empty()
    }
}
