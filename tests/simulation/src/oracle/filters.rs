//! G4 and G9 under row filters: an edge has each item that matches, and is sent nothing of any other.

use std::fmt::Display;

use bytes::Bytes;
use foreshore_model::codec::Decode;
use foreshore_model::commit::Effect;
use foreshore_model::merge::{Cell, Content};
use foreshore_model::{FilteredScopes, Position, Query, Rows, Scopes, Value};
use foreshore_state::keys::{self, Scoped};
use foreshore_state::{Reader, Snapshot, Table, View};

use super::Oracle;
use super::history::items_in;

/// Whether a row is of an item that is under the filters.
pub(super) fn admits(filtered: &FilteredScopes, key: &[u8], row: &Bytes) -> bool {
    if !Table::Item.holds(key) {
        return false;
    }
    let Scoped { ns, id, .. } = Scoped::parse(key).unwrap();
    match Cell::from_bytes(row.clone()).unwrap().content {
        Some(Content { value: Value::Inline(value), .. }) => filtered.admits(ns, &id, &value),
        _ => false,
    }
}

impl Oracle {
    /// Whether the holder of these filters may be sent something of `key` at `position`. `rows` are what
    /// came with it. With no value, the item must match there, or have matched until that commit.
    pub(super) fn may_be_sent(
        &self,
        filtered: &FilteredScopes,
        (position, key): (Position, &[u8]),
        rows: &[Bytes],
    ) -> bool {
        let state = self.history.at(position);
        if keys::patch_marked_by(key).is_some() {
            let Scoped { ns, id, .. } = Scoped::parse(key).unwrap();
            return filtered.reaches(ns, &id);
        } else if rows.iter().any(|row| Cell::from_bytes(row.clone()).unwrap().content.is_some()) {
            return rows.iter().all(|row| admits(filtered, key, row));
        }
        let replaced = state.effects.iter().filter_map(|effect| match effect {
            Effect::Item { key: written, previous, .. }
            | Effect::Member { key: written, previous, .. }
                if written[..] == *key =>
            {
                previous.clone()
            }
            _ => None,
        });
        replaced.chain(state.rows.get(key).unwrap()).any(|row| admits(filtered, key, &row))
    }

    /// Under each of its filters, an edge reads what the core had at its position, by any index too.
    pub fn check_filtered(&self, edge: impl Display, view: &View<impl Snapshot>) {
        let (position, core) = (view.position(), self.history.at(view.position()).reader());
        let committed = Reader { pending: None, ..view.reader(view.replica.time) };
        for part in view.held_rows().filtered.iter() {
            let rows = Rows::new(Scopes::default(), [part.clone()]);
            let (scope, filter) = (part.scope(), part.filters().next().cloned());
            let query = Query { filter, ..Query::scope(scope.clone()) };
            let mut found =
                [committed.page(&query, || false).unwrap().items, items_in(&core, scope)];
            for items in &mut found {
                items.retain(|item| rows.admits_item(scope.ns(), item));
            }
            let [ours, theirs] = found;
            assert_eq!(ours, theirs, "G4: edge {edge} has other items of {part} at {position}");
        }
    }
}
