//! Filtering the log and the stored rows down to what one edge may hold.
//!
//! An edge holds the records that it both follows and may read, the plugins that it may call, and
//! the catalog entries that concern its grant. It gets the current rows through a *copy*
//! ([`read_chunk`]), and later changes through its feed ([`Message`]). Both apply the same
//! rules, so they yield the same rows, and neither reveals anything outside the grant.

use std::ops::ControlFlow;
use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::catalog::{Member, PLUGIN_NAMESPACE, plugin_record};
use foreshore_model::codec::{Encode, Encoder};
use foreshore_model::commit::{Batch, Effect};
use foreshore_model::feed::{CopyPlan, Elided, FeedEvent, ReplicationFilter};
use foreshore_model::splice::{Choice, Splicer, StoredEffect};
use foreshore_model::{Grant, Position, Result, Role, Scope, Scopes, sort_by};

use crate::keys::{self, Scoped};
use crate::{Catalog, Entry, KeyRange, Snapshot, Table, View, fields, previous};

/// What an edge with this grant holds if it follows `wanted`: that data, and the plugins it may
/// call.
pub fn granted(wanted: &Scopes, grant: &Grant) -> ReplicationFilter {
    let plugins = if grant.calls_every_plugin() {
        vec![String::new()]
    } else {
        grant.call.iter().map(|plugin| plugin_record(plugin)).collect()
    };
    let plugins = plugins.into_iter().map(|record| Scope::new(PLUGIN_NAMESPACE, record)).collect();
    ReplicationFilter {
        scopes: wanted.intersection(&grant.read).union(&plugins),
        grant: grant.clone(),
    }
}

/// An edge's grant, and the metrics that it needs in order to search what it may read.
pub fn with_metrics(grant: &Grant, catalog: &Catalog) -> Grant {
    let readable = catalog.namespaces.values().filter(|ns| grant.read.touches(&ns.name));
    let metrics = readable.flat_map(|ns| &ns.vector_indexes).filter_map(|index| index.plugin());
    let mut extended = grant.clone();
    extended.call.extend(metrics.filter(|name| !grant.may_call(name)).map(String::from));
    extended
}

/// Whether a key is one of users' data, and inside `scopes`.
pub fn covers(scopes: &Scopes, key: &[u8]) -> bool {
    Table::SCOPED.iter().any(|table| table.holds(key))
        && Scoped::parse(key).is_ok_and(|key| scopes.covers(key.ns, &key.id))
}

/// Whether this catalog entry is replicated to the holder of `grant`.
fn shares_entry(grant: &Grant, entry: Entry) -> bool {
    match entry {
        Entry::Cluster | Entry::Epoch(_) | Entry::Member(_) => true,
        Entry::Namespace(name) => grant.touches(name),
        Entry::Plugin(name) => grant.may_call(name),
        Entry::Sink(_) => false,
    }
}

/// A shared entry as the holder of `grant` sees it. Another member's grant is narrowed to what both
/// may do, which is enough to serve that member. If that is nothing, the member is hidden, unless
/// it is an edge: its relay must still be able to tell it to drop its data.
fn shared_row(grant: &Grant, entry: Entry, row: Bytes) -> Result<Option<Bytes>> {
    let Entry::Member(_) = entry else { return Ok(Some(row)) };
    let mut member: Member = entry.decode(&row)?;
    member.grant = member.grant.intersection(grant);
    let is_known = member.grant != Grant::default() || member.role == Role::Edge;
    Ok(is_known.then(|| Entry::encode(&member)))
}

/// A change to a shared entry as the holder of `grant` sees it. None for a member that is hidden
/// both before and after, because the key would reveal its name.
fn shared_change(grant: &Grant, entry: Entry, effect: &Effect) -> Result<Option<Effect>> {
    let share =
        |row: &Option<Bytes>| row.clone().map_or(Ok(None), |row| shared_row(grant, entry, row));
    Ok(match effect {
        Effect::Member { key, row, previous } => {
            let (key, row, previous) = (key.clone(), share(row)?, share(previous)?);
            (row.is_some() || previous.is_some()).then_some(Effect::Member { key, row, previous })
        }
        Effect::Row { key, row } => Some(Effect::Row { key: key.clone(), row: share(row)? }),
        Effect::Item { .. } | Effect::RangeDeleted { .. } => None,
    })
}

/// What decides the part of the log that one edge is sent.
#[derive(Clone, Copy, Debug)]
pub struct Message<'a> {
    pub filter: &'a ReplicationFilter,
    /// Effects on rows that are still to be copied are left out.
    pub copy: Option<&'a CopyPlan>,
    /// Larger previous rows are [elided](crate::previous).
    pub max_previous: usize,
}

impl Message<'_> {
    /// The edge's part of the commits after `after` in these encoded batches, as one batch with the
    /// positions and time of `header`. None if it has no part in them.
    pub fn splice(
        &self,
        batches: &[Bytes],
        after: Position,
        header: &Batch,
    ) -> Result<Option<FeedEvent>> {
        let mut splicer = Splicer::new(batches.iter().map(Bytes::len).sum());
        let (mut sent, mut effects, mut bytes) = (0, Vec::new(), 0);
        for batch in batches {
            splicer.add(batch, after, |stored| {
                let mut choice = self.choose(stored)?;
                if matches!(choice, Choice::Keep) && stored.previous_len > self.max_previous {
                    let mut effect = stored.decode()?;
                    let saved = previous::elide(&mut effect)?;
                    effects.extend((saved > 0).then_some(sent));
                    (bytes, choice) = (bytes + saved as u32, Choice::Replace(effect));
                }
                sent += u32::from(!matches!(choice, Choice::Skip));
                Ok(choice)
            })?;
        }
        Ok(splicer.finish(header).map(|batch| match effects.is_empty() {
            true => FeedEvent::Batch(batch),
            false => FeedEvent::Elided(Elided { batch, effects, bytes }),
        }))
    }

    fn choose(&self, effect: &StoredEffect) -> Result<Choice> {
        let ReplicationFilter { scopes, grant } = self.filter;
        if let Some(entry) = Entry::parse(effect.key).filter(|it| shares_entry(grant, *it)) {
            let shared = shared_change(grant, entry, &effect.decode()?)?;
            return Ok(shared.map_or(Choice::Skip, Choice::Replace));
        }
        let indexed = fields::parse(effect.key).map(|(_, item)| item);
        let subject = indexed.as_deref().unwrap_or(effect.key);
        let is_copied = |copy: &CopyPlan| {
            *subject < *copy.cursor || copy.kept.as_ref().is_some_and(|kept| covers(kept, subject))
        };
        let is_held = covers(scopes, subject) && self.copy.is_none_or(is_copied);
        Ok(if is_held { Choice::Keep } else { Choice::Skip })
    }
}

/// The rows of `scopes`, as ascending disjoint ranges.
pub fn ranges(scopes: &Scopes, catalog: &Catalog) -> Vec<KeyRange> {
    let mut ranges = Vec::new();
    for scope in scopes.iter() {
        let namespaces = if scope.is_all() {
            catalog.namespaces.values().map(Arc::as_ref).collect()
        } else {
            Vec::from_iter(catalog.find_namespace(scope.ns()))
        };
        for ns in namespaces {
            ranges.extend(Table::SCOPED.iter().flat_map(|table| keys::within(*table, ns, scope)));
        }
    }
    sort_by(&mut ranges, |a, b| a.start.cmp(&b.start));
    ranges
}

/// What is left for a copy to send, as ascending disjoint ranges.
pub fn still_to_copy(plan: &CopyPlan, catalog: &Catalog) -> Vec<KeyRange> {
    let kept = plan.kept.as_ref().map(|kept| ranges(kept, catalog)).unwrap_or_default();
    std::iter::once(Table::Catalog.range())
        .chain(ranges(&plan.target.scopes, catalog))
        .flat_map(|range| keys::without(range.start.max(plan.cursor.clone())..range.end, &kept))
        .collect()
}

/// The next `max_bytes` or so of a copy, as an encoded list of rows, and the key that the chunk after
/// it starts at, if any.
pub fn read_chunk<S: Snapshot>(
    view: &View<S>,
    plan: &CopyPlan,
    max_bytes: usize,
) -> Result<(Bytes, Option<Bytes>)> {
    let (catalog, grant) = (view.catalog(), &plan.target.grant);
    let indexed = catalog.namespaces.values().filter(|ns| !ns.field_indexes.is_empty());
    let indexed = Vec::from_iter(indexed.map(|ns| keys::scope(Table::Item, ns, "")));
    let mut out = Encoder::with_headroom(max_bytes + max_bytes / 16);
    let (start, mut count, mut until) = (out.offset(), 0u64, None);
    for range in still_to_copy(plan, catalog) {
        let has_entries = indexed.iter().any(|items| items.contains(&range.start));
        view.snapshot.visit(range, |key, row| {
            let shared;
            let row = match Entry::parse(key) {
                Some(entry) if shares_entry(grant, entry) => {
                    shared = shared_row(grant, entry, Bytes::copy_from_slice(row))?;
                    shared.as_deref()
                }
                _ => Some(row).filter(|_| !Table::Catalog.holds(key)),
            };
            let Some(row) = row else { return Ok(ControlFlow::Continue(())) };
            if out.offset() - start >= max_bytes {
                until = Some(Bytes::copy_from_slice(key));
                return Ok(ControlFlow::Break(()));
            }
            if has_entries {
                let item = (Bytes::copy_from_slice(key), Bytes::copy_from_slice(row));
                for entry in fields::derived_from(catalog, &item)? {
                    out.put(&entry);
                    count += 1;
                }
            }
            out.put(key).put(row);
            count += 1;
            Ok(ControlFlow::Continue(()))
        })?;
        if until.is_some() {
            break;
        }
    }
    Ok((out.finish_after(|out| count.encode(out)), until))
}
