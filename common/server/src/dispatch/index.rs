//! What subscribers want to hear of, and an index from any key to those who want it.
//!
//! Every interest comes down to prefixes and whole names: of record ids within a namespace, or of
//! catalog entries. Each has an *audience*. They are kept in order, so the prefixes of an id are found
//! in a few searches, however many subscribers there are.
//!
//! An interest may also have an [`Equality`], as from `shop = 7`. Those on the same fields share a map
//! from each key to its prefixes. So an item's values are read once for all of them, and a thousand
//! filters that differ only in the shop cost one search.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Included, Unbounded};

use bytes::Bytes;
use foreshore_model::codec::Decode;
use foreshore_model::commit::Effect;
use foreshore_model::feed::{MemberClass, Members};
use foreshore_model::limits::SYSTEM_MARK;
use foreshore_model::merge::{self, Content};
use foreshore_model::{Equality, FieldPath, Filter, FilteredScope, Scope, Scopes, Value};
use foreshore_state::keys::Scoped;
use foreshore_state::{Entry, Pending, Table, fields};
use smallvec::SmallVec;

/// Each set of fields costs a reading of every value. Beyond this many in one namespace, an interest
/// gets all of its scopes.
const MOST_FIELD_SETS: usize = 16;
/// An interest in the patches of more members than this gets everyone's.
const MOST_AUTHORS: usize = 16;

/// The effects that one subscriber wants.
#[derive(Clone, Debug, Default)]
pub struct Interest {
    scopes: Scopes,
    equality: Option<Equality>,
    /// Further scopes, each with an equality of its own.
    keyed: Vec<(Scope, Equality)>,
    /// Whose patch markers it wants in the namespaces of those, whatever the values.
    authors: Vec<(String, Match)>,
    entries: Vec<(String, Match)>,
    has_clients: bool,
    has_outbox: bool,
    is_live_query: bool,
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

    /// Lets the dispatcher leave out the effects on items that have none of these keys, before or
    /// after, and all rows but items and range deletes. It need not, so the subscriber still filters.
    #[must_use]
    pub fn with_equality(self, equality: Option<Equality>) -> Self {
        Self { equality, ..self }
    }

    /// Asks for invalidations in place of parcels, from pending writes as well as from commits.
    #[must_use]
    pub fn for_live_query(self) -> Self {
        Self { is_live_query: true, ..self }
    }

    /// Adds the items that match before or after, with their records' patch markers, and whatever may
    /// concern any filter. It may be given much more of the scope, so the subscriber still filters.
    pub fn add_filtered(&mut self, part: &FilteredScope) {
        let equality = match Vec::from_iter(part.filters())[..] {
            [only] => only.equality(),
            _ => part.filter_text().parse::<Filter>().ok().and_then(|all| all.equality()),
        };
        let scope = part.scope().clone();
        match equality.filter(|_| !scope.is_all()) {
            Some(equality) => self.keyed.push((scope, equality)),
            None => self.scopes = self.scopes.union(&Scopes::only(scope)),
        }
    }

    /// Adds the markers of these members' patches, in the filtered scopes that have been added.
    pub fn add_patches_by(&mut self, members: &Members) {
        if self.keyed.is_empty() {
            return;
        }
        self.authors =
            match members.all == MemberClass::Nobody && members.names.len() <= MOST_AUTHORS {
                true => members.names.iter().map(|name| (name.clone(), Match::Whole)).collect(),
                false => vec![(String::new(), Match::Prefix)],
            };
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

    pub(super) fn is_live_query(&self) -> bool {
        self.is_live_query
    }
}

/// The values that the items of an effect have, before it and after.
pub(super) enum Values {
    Known(SmallVec<[Bytes; 2]>),
    /// For a range, a large value, or one that the commit left out. It concerns every equality.
    Unknown,
    /// For a patch marker: those of the items that its commit wrote in its record, and the commit's author.
    Marked(Box<Values>, String),
}

impl Values {
    pub fn of(effect: &Effect) -> Self {
        let none = Self::Known(SmallVec::new());
        let (row, previous) = match effect {
            Effect::Item { row, previous, .. } => (row, previous),
            Effect::Member { key, row, previous } if Table::Item.holds(key) => (row, previous),
            Effect::RangeDeleted { .. } => return Self::Unknown,
            Effect::Row { .. } | Effect::Member { .. } => return none,
        };
        let cell = |row: &Option<Bytes>| row.clone().map(merge::Cell::from_bytes).transpose();
        let (Ok(new), Ok(old)) = (cell(row), cell(previous)) else { return Self::Unknown };
        // A previous row is there only if it had content.
        if old.as_ref().is_some_and(|old| old.content.is_none()) {
            return Self::Unknown;
        }
        new.iter().chain(&old).fold(none, Self::and)
    }

    /// Adds those of the pending writes that reads may show at `key`.
    pub fn and_pending(self, pending: &Pending, key: &Bytes) -> Self {
        pending.latest_writes(key).fold(self, Self::and)
    }

    pub fn join(self, other: Self) -> Self {
        let (Self::Known(mut ours), Self::Known(theirs)) = (self, other) else {
            return Self::Unknown;
        };
        ours.extend(theirs);
        Self::Known(ours)
    }

    fn and(self, cell: &merge::Cell) -> Self {
        match (self, &cell.content) {
            (values, None) => values,
            (Self::Known(mut values), Some(Content { value: Value::Inline(value), .. })) => {
                if !values.contains(value) {
                    values.push(value.clone());
                }
                Self::Known(values)
            }
            _ => Self::Unknown,
        }
    }

    /// The keys that they have in these fields, each once. None if they could be any.
    fn keys(&self, fields: &[FieldPath]) -> Option<Vec<Vec<u8>>> {
        let Self::Known(values) = self else { return None };
        let mut keys = Vec::new();
        for value in values {
            keys.append(&mut Equality::keys_in(fields, value)?);
        }
        keys.sort_unstable();
        keys.dedup();
        Some(keys)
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

    fn set_scope(&mut self, scope: &Scope, subscriber: usize, is_in: bool) {
        if scope.is_subtree() {
            self.set(scope.prefix(), Match::Whole, subscriber, is_in);
            self.set(&format!("{}/", scope.prefix()), Match::Prefix, subscriber, is_in);
        } else {
            self.set(scope.prefix(), Match::Prefix, subscriber, is_in);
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

/// The subscribers of one namespace that have equalities on the same fields.
struct FieldSet {
    fields: Vec<FieldPath>,
    by_key: BTreeMap<Vec<u8>, Names>,
    /// All of them, for an effect whose values are unknown.
    all: Names,
}

/// The subscribers of one namespace.
#[derive(Default)]
struct Records {
    ids: Names,
    field_sets: Vec<FieldSet>,
    /// Those with equalities, by the members whose patch markers they want.
    authors: Names,
}

impl Records {
    fn set(&mut self, scope: &Scope, equality: Option<&Equality>, subscriber: usize, is_in: bool) {
        let field_set = equality.and_then(|it| Some((self.field_set(&it.fields)?, &it.keys)));
        let is_by_key = field_set.is_some();
        if let Some((FieldSet { by_key, all, .. }, keys)) = field_set {
            all.set_scope(scope, subscriber, is_in);
            for key in keys {
                let ids = by_key.entry(key.clone()).or_default();
                ids.set_scope(scope, subscriber, is_in);
                if ids.0.is_empty() {
                    by_key.remove(key);
                }
            }
        }
        // One that is leaving may have come while there was no room for its fields.
        if !is_by_key || !is_in {
            self.ids.set_scope(scope, subscriber, is_in);
        }
        self.field_sets.retain(|set| !set.all.0.is_empty());
    }

    /// None if it would be new, and there is no room for it.
    fn field_set(&mut self, fields: &[FieldPath]) -> Option<&mut FieldSet> {
        let sets = &mut self.field_sets;
        if sets.len() < MOST_FIELD_SETS && !sets.iter().any(|set| set.fields == fields) {
            let (by_key, all) = Default::default();
            sets.push(FieldSet { fields: fields.to_vec(), by_key, all });
        }
        sets.iter_mut().find(|set| set.fields == fields)
    }

    fn visit_by_key<'a>(
        &'a self,
        id: &[u8],
        values: &Values,
        visit: &mut impl FnMut(&'a Audience),
    ) {
        if let Values::Marked(items, author) = values {
            self.authors.visit(author.as_bytes(), visit);
            return self.visit_by_key(id, items, visit);
        }
        for FieldSet { fields, by_key, all } in &self.field_sets {
            let Some(keys) = values.keys(fields) else {
                all.visit(id, visit);
                continue;
            };
            for ids in keys.iter().filter_map(|key| by_key.get(key)) {
                ids.visit(id, visit);
            }
        }
    }
}

#[derive(Default)]
pub(super) struct Index {
    namespaces: BTreeMap<String, Records>,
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
        let keyed = interest.keyed.iter().map(|(scope, equality)| (scope, Some(equality)));
        let scopes = interest.scopes.iter().map(|scope| (scope, interest.equality.as_ref()));
        for (scope, equality) in scopes.chain(keyed) {
            if scope.is_all() {
                self.every_namespace.set_scope(scope, subscriber, is_in);
                continue;
            }
            let records = self.namespaces.entry(scope.ns().to_owned()).or_default();
            for (name, how) in interest.authors.iter().filter(|_| equality.is_some()) {
                records.authors.set(name, *how, subscriber, is_in);
            }
            records.set(scope, equality, subscriber, is_in);
            if records.ids.0.is_empty() && records.field_sets.is_empty() {
                self.namespaces.remove(scope.ns());
            }
        }
    }

    /// Calls `visit` once for each audience that an effect on `key` concerns. For rows, that is
    /// only those whose scopes cover them, and feeds rely on it to keep within their grants. It is all
    /// of those that have no equality.
    ///
    /// `concerns_client` and `values` read the effect's rows, so they are called only if that could
    /// matter.
    pub fn visit<'a>(
        &'a self,
        key: &[u8],
        concerns_client: impl FnOnce() -> bool,
        values: impl FnOnce() -> Values,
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
        let is_of_items = [Table::Item, Table::Range, Table::Chunk].iter().any(|it| it.holds(key));
        let indexed = fields::parse(key).map(|(_, item)| item);
        let key = indexed.as_deref().unwrap_or(key);
        if Table::SCOPED.iter().any(|table| table.holds(key))
            && let Ok(Scoped { ns, id, .. }) = Scoped::parse(key)
        {
            if let Some(records) = self.namespaces.get(ns) {
                records.ids.visit(id.as_bytes(), &mut visit);
                if is_of_items && !records.field_sets.is_empty() {
                    records.visit_by_key(id.as_bytes(), &values(), &mut visit);
                }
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
