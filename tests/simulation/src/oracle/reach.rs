//! G9: nothing is read or written beyond a grant, and an edge knows only the members that it serves.

use foreshore_model::catalog::PLUGIN_NAMESPACE;
use foreshore_model::codec::Decode;
use foreshore_model::commit::{Batch, Effect};
use foreshore_model::feed::{Elided, FeedEvent, MemberClass, Members};
use foreshore_model::{Position, Write};
use foreshore_state::keys::Scoped;
use foreshore_state::{Catalog, Entry, Row, Snapshot, Table, View, fields, replication};

use super::Oracle;
use super::filters::admits;
use crate::rows::rows_in;
use crate::setting::RELAY;

impl Oracle {
    /// `events` were made for edge `name`, which has `asked` for some members, by a node that has stood
    /// at each of `views`. A row must be granted at its own position, or at a later one of those.
    pub fn check_may_read(
        &self,
        (name, asked): (&str, &[Members]),
        views: &[Position],
        events: &[FeedEvent],
    ) {
        let keys = events.iter().flat_map(|event| match event.clone() {
            FeedEvent::Batch(batch) | FeedEvent::Elided(Elided { batch, .. }) => {
                let commits = Batch::from_bytes(batch).unwrap().commits;
                let effects = commits.iter().flat_map(|commit| {
                    commit.effects.iter().map(|effect| {
                        let rows = match effect.clone() {
                            Effect::Item { row, previous, .. } => {
                                row.into_iter().chain(previous).collect()
                            }
                            _ => Vec::new(),
                        };
                        (commit.position, effect.key().clone(), rows)
                    })
                });
                Vec::from_iter(effects)
            }
            FeedEvent::Chunk { position, rows, .. } => {
                let rows = Vec::<Row>::from_bytes(rows).unwrap();
                rows.into_iter().map(|(key, _)| (position, key, Vec::new())).collect()
            }
            _ => Vec::new(),
        });
        for (position, key, rows) in keys {
            let key = fields::parse(&key).map_or(key, |(_, item)| item);
            let mut later = views.iter().filter(|view| view.seq > position.seq).chain([&position]);
            let is_granted = later.any(|at| {
                let filtered = &self.history.at(*at).catalog.members[name].grant.read_where;
                self.may_read((name, asked), *at, &key)
                    || self.may_be_sent(filtered, (position, &key[..]), &rows)
            });
            assert!(is_granted, "G9: {name} was sent {key:?} at {position}");
        }
    }

    fn may_read(&self, (name, asked): (&str, &[Members]), position: Position, key: &[u8]) -> bool {
        let members = &self.history.at(position).catalog.members;
        let grant = &members[name].grant;
        match Entry::parse(key) {
            Some(Entry::Namespace(ns)) => grant.touches(ns),
            Some(Entry::Plugin(plugin)) => grant.may_call(plugin),
            Some(Entry::Member(other)) => {
                asked.iter().any(|asked| asked.contains(other, members[other].role))
            }
            Some(Entry::Issuer(_)) => asked.iter().any(|it| it.all != MemberClass::Nobody),
            Some(Entry::Grant(_) | Entry::Sink(_)) => false,
            Some(Entry::Cluster | Entry::Epoch(_)) => true,
            None if !Table::SCOPED.iter().any(|table| table.holds(key)) => false,
            None => match Scoped::parse(key).unwrap() {
                Scoped { ns: PLUGIN_NAMESPACE, id, .. } => grant.may_call(id.trim_end_matches('/')),
                Scoped { ns, id, .. } => grant.read.covers(ns, &id),
            },
        }
    }

    /// Edge `name` lets no member read more of its data than the core did at the same position, and
    /// knows of no shared grant.
    pub fn check_members(&self, name: &str, view: &View<impl Snapshot>) {
        let Some(held) = &view.held else { return };
        let (catalog, position) = (view.catalog(), view.position());
        assert!(catalog.shared_grants.is_empty(), "G9: {name} has a shared grant");
        for member in catalog.members.keys().filter_map(|other| catalog.member(other)) {
            assert_eq!(member.shared, None, "G9: {name} knows what a grant is made of");
            // An edge's own row follows its newest grant, and the relay passes its own on.
            if member.name != name && member.name != RELAY {
                let granted = &self.history.at(position).catalog.members[&member.name].grant.read;
                let readable = member.grant.read.intersection(held);
                let is_granted = readable.iter().all(|scope| granted.contains(scope));
                assert!(
                    is_granted,
                    "G9: at {position}, {name} lets {} read {readable}",
                    member.name
                );
            }
        }
    }

    /// What is wrong with the members of edge `name`, if it is at rest and serves `served`.
    pub fn members_amiss(
        &self,
        name: &str,
        served: &Members,
        view: &View<impl Snapshot>,
    ) -> Option<String> {
        let members = &self.history.at(view.position()).catalog.members;
        let held =
            members.values().filter(|it| it.name == name || served.contains(&it.name, it.role));
        let due = held.filter_map(|it| replication::member_for(&members[name].grant, it));
        let due = Vec::from_iter(due);
        let found = Vec::from_iter(view.catalog().members.values().map(|it| (**it).clone()));
        (found != due).then(|| format!("knows {found:?}, and should know {due:?}"))
    }

    /// Every member that a write came through may make it, by its grant on arrival or by now.
    pub fn check_may_write(&self, catalogs: [&Catalog; 2], chain: &[String], write: &Write) {
        for (name, op) in chain.iter().flat_map(|name| write.ops.iter().map(move |op| (name, op))) {
            let allows = |it: &&Catalog| it.members[name].grant.write.covers(op.ns(), op.id());
            assert!(catalogs.iter().any(allows), "G9: {name} may not make {op:?}");
        }
    }

    /// An edge that is at rest has no row but those of its scopes.
    pub fn check_nothing_lingers(&self, edge: usize, view: &View<impl Snapshot>) {
        let (held, state) = (view.held.as_ref().unwrap(), self.history.at(view.position()));
        let filtered = view.held_rows().filtered;
        for (key, row) in Table::SCOPED.iter().flat_map(|it| rows_in(&view.snapshot, it.range())) {
            let belongs = (replication::covers(held, &key) || admits(&filtered, &key, &row))
                && state.rows.get(&key).unwrap() == Some(row);
            assert!(belongs, "G9: edge {edge} still has {key:?}");
        }
        for (key, _) in rows_in(&view.snapshot, Table::Field.range()) {
            let (_, item) = fields::parse(&key).unwrap();
            let belongs =
                replication::covers(held, &item) || view.snapshot.get(&item).unwrap().is_some();
            assert!(belongs, "G9: edge {edge} still has {key:?}");
        }
    }
}
