//! G9: nothing is read or written beyond a grant.

use foreshore_model::catalog::PLUGIN_NAMESPACE;
use foreshore_model::codec::Decode;
use foreshore_model::commit::Batch;
use foreshore_model::feed::{Elided, FeedEvent};
use foreshore_model::{Position, Write};
use foreshore_state::keys::Scoped;
use foreshore_state::{Catalog, Entry, Row, Snapshot, Table, View, fields, replication};

use super::Oracle;
use crate::rows::rows_in;

impl Oracle {
    /// `events` were made for edge `name` by a node that stood at `position`.
    pub fn check_may_read(&self, name: &str, position: Position, events: &[FeedEvent]) {
        let grant = &self.history.at(position).catalog.members[name].grant;
        let keys = events.iter().flat_map(|event| match event.clone() {
            FeedEvent::Batch(batch) | FeedEvent::Elided(Elided { batch, .. }) => {
                Batch::from_bytes(batch).unwrap().effects().map(|it| it.key().clone()).collect()
            }
            FeedEvent::Chunk { rows, .. } => {
                Vec::<Row>::from_bytes(rows).unwrap().into_iter().map(|(key, _)| key).collect()
            }
            _ => Vec::new(),
        });
        for key in keys {
            let key = fields::parse(&key).map_or(key, |(_, item)| item);
            let is_granted = match Entry::parse(&key) {
                Some(Entry::Namespace(ns)) => grant.touches(ns),
                Some(Entry::Plugin(plugin)) => grant.may_call(plugin),
                Some(Entry::Sink(_)) => false,
                Some(_) => true,
                None if !Table::SCOPED.iter().any(|table| table.holds(&key)) => false,
                None => match Scoped::parse(&key).unwrap() {
                    Scoped { ns: PLUGIN_NAMESPACE, id, .. } => {
                        grant.may_call(id.trim_end_matches('/'))
                    }
                    Scoped { ns, id, .. } => grant.read.covers(ns, &id),
                },
            };
            assert!(is_granted, "G9: {name} was sent {key:?} at {position}");
        }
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
        for (key, row) in Table::SCOPED.iter().flat_map(|it| rows_in(&view.snapshot, it.range())) {
            let belongs =
                replication::covers(held, &key) && state.rows.get(&key).unwrap() == Some(row);
            assert!(belongs, "G9: edge {edge} still has {key:?}");
        }
        for (key, _) in rows_in(&view.snapshot, Table::Field.range()) {
            let (_, item) = fields::parse(&key).unwrap();
            assert!(replication::covers(held, &item), "G9: edge {edge} still has {key:?}");
        }
    }
}
