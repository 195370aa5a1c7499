//! Filtering the log and the stored rows down to what one edge may hold.
//!
//! An edge holds the records that it both follows and may read, the plugins that it may call, and
//! the catalog entries that concern its grant. It gets the current rows through a *copy*
//! ([`read_chunk`]), and later changes through its feed ([`filter_commits`]). Both apply the same
//! rules, so they yield the same rows, and neither reveals anything outside the grant.

use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::catalog::{Member, PLUGIN_NAMESPACE, plugin_record};
use foreshore_model::commit::{Commit, Effect};
use foreshore_model::feed::{CopyPlan, ReplicationFilter};
use foreshore_model::{Grant, Result, Role, Scope, Scopes};

use crate::keys::{self, Scoped};
use crate::{Catalog, Direction, Entry, KeyRange, Row, Snapshot, Table, View, fields};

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

/// The effects of `commits` that pass `filter`. During a `copy`, effects on rows that are still to
/// be copied are left out.
pub fn filter_commits(
    commits: &[Commit],
    filter: &ReplicationFilter,
    copy: Option<&CopyPlan>,
) -> Result<Vec<Commit>> {
    let is_live = |key: &Bytes| {
        let Some(copy) = copy else { return true };
        *key < copy.cursor || copy.kept.as_ref().is_some_and(|kept| covers(kept, key))
    };
    let mut filtered = Vec::new();
    for commit in commits {
        let mut effects = Vec::new();
        for effect in &commit.effects {
            match Entry::parse(effect.key()) {
                Some(entry) if shares_entry(&filter.grant, entry) => {
                    effects.extend(shared_change(&filter.grant, entry, effect)?)
                }
                _ => {
                    let indexed = fields::parse(effect.key()).map(|(_, item)| item);
                    let subject = indexed.as_ref().unwrap_or(effect.key());
                    if covers(&filter.scopes, subject) && is_live(subject) {
                        effects.push(effect.clone());
                    }
                }
            }
        }
        if !effects.is_empty() {
            filtered.push(Commit { effects, author: commit.author.clone(), ..*commit });
        }
    }
    Ok(filtered)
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
    ranges.sort_by(|a, b| a.start.cmp(&b.start));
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

/// The next `max_bytes` or so of a copy, and the key that the chunk after it starts at, if any.
pub fn read_chunk<S: Snapshot>(
    view: &View<S>,
    plan: &CopyPlan,
    max_bytes: usize,
) -> Result<(Vec<Row>, Option<Bytes>)> {
    let (mut rows, mut bytes) = (Vec::new(), 0);
    for range in still_to_copy(plan, view.catalog()) {
        for row in view.snapshot.scan(range, Direction::Forward) {
            let (key, row) = row?;
            let grant = &plan.target.grant;
            let row = match Entry::parse(&key) {
                Some(entry) if shares_entry(grant, entry) => shared_row(grant, entry, row)?,
                _ => Some(row).filter(|_| !Table::Catalog.holds(&key)),
            };
            if let Some(row) = row {
                if bytes >= max_bytes {
                    return Ok((rows, Some(key)));
                }
                let row = (key, row);
                for (key, row) in
                    fields::derived_from(view.catalog(), &row)?.into_iter().chain([row])
                {
                    bytes += key.len() + row.len();
                    rows.push((key, row));
                }
            }
        }
    }
    Ok((rows, None))
}
