//! Filtering the log and the stored rows down to what one edge may hold.
//!
//! An edge holds the records that it both follows and may read, the plugins that it may call, the
//! catalog entries that concern its grant, and those of itself and the members that it serves. It
//! gets the current rows through a *copy* ([`read_chunk`]), and later changes through its feed
//! ([`Message`]). Both apply the same rules, so they yield the same rows, and neither reveals
//! anything outside the grant.

mod issuer_rows;
mod member_rows;
#[cfg(test)]
mod tests;

use std::ops::ControlFlow;
use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::catalog::{PLUGIN_NAMESPACE, plugin_record};
use foreshore_model::codec::{Encode, Encoder};
use foreshore_model::commit::Batch;
use foreshore_model::feed::{CopyPlan, FeedEvent, Members, ReplicationFilter};
use foreshore_model::splice::{Choice, StoredEffect};
use foreshore_model::{Grant, Result, Scope, Scopes, sort_by};

use self::member_rows::Expander;
pub use self::member_rows::{concerns_client, member_for};
use crate::keys::{self, Scoped};
use crate::{Catalog, Entry, KeyRange, Snapshot, Table, View, fields, previous};

/// What an edge with this grant holds if it follows `wanted`: that data, and the plugins it may
/// call. It has no members yet.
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
        members: Members::none(),
    }
}

/// An edge's grant, with the metrics that it needs in order to search what it may read, and the
/// validators of what it may write.
pub fn with_metrics(grant: &Grant, catalog: &Catalog) -> Grant {
    let readable = catalog.namespaces.values().filter(|ns| grant.read.touches(&ns.name));
    let metrics = readable.flat_map(|ns| &ns.vector_indexes).filter_map(|index| index.plugin());
    let is_writable = |ns: &str| grant.write.touches(ns) || grant.write_where.touches(ns);
    let validators = catalog.namespaces.values().filter_map(|ns| {
        ns.validator().filter(|_| is_writable(&ns.name)).map(|(plugin, _)| plugin)
    });
    let mut extended = grant.clone();
    let plugins = metrics.chain(validators);
    extended.call.extend(plugins.filter(|name| !grant.may_call(name)).map(String::from));
    extended
}

/// Whether a key is one of users' data, and inside `scopes`.
pub fn covers(scopes: &Scopes, key: &[u8]) -> bool {
    Table::SCOPED.iter().any(|table| table.holds(key))
        && Scoped::parse(key).is_ok_and(|key| scopes.covers(key.ns, &key.id))
}

/// Whether the holder of `grant` is given this catalog entry as it is stored.
fn shares_entry(grant: &Grant, entry: Entry) -> bool {
    match entry {
        Entry::Cluster | Entry::Epoch(_) => true,
        Entry::Namespace(name) => grant.touches(name),
        Entry::Plugin(name) => grant.may_call(name),
        Entry::Grant(_) | Entry::Issuer(_) | Entry::Member(_) | Entry::Sink(_) => false,
    }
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
    /// The edge's part of `effects`, as one batch with the positions and time of `header`. None if it
    /// has no part in them. `view` has reached their end.
    ///
    /// Fails as history lost if a shared grant changes more than a message can hold. The edge then
    /// needs a copy.
    pub fn splice<S: Snapshot>(
        &self,
        view: &View<S>,
        effects: &[StoredEffect],
        header: &Batch,
    ) -> Result<Option<FeedEvent>> {
        let stored_bytes = effects.iter().map(StoredEffect::size).sum();
        let mut expander = Expander::new(view, self.filter, self.copy.is_some(), stored_bytes);
        previous::splice(effects, header, self.max_previous, |it| self.choose(it, &mut expander))
    }

    fn choose<S: Snapshot>(
        &self,
        effect: &StoredEffect,
        expander: &mut Expander<S>,
    ) -> Result<Choice> {
        let ReplicationFilter { scopes, grant, .. } = self.filter;
        if let Some(entry) = Entry::parse(effect.key) {
            return Ok(match entry {
                Entry::Member(name) if member_rows::may_hold(self.filter, name) => {
                    let change = member_rows::change_for(self.filter, entry, effect.decode()?)?;
                    change.map_or(Choice::Skip, Choice::Replace)
                }
                Entry::Issuer(_) if issuer_rows::are_held(self.filter) => {
                    Choice::Replace(issuer_rows::change_for(grant, entry, effect.decode()?)?)
                }
                Entry::Grant(name) => {
                    Choice::Expand(expander.expand(name, effect.position, effect.decode()?)?)
                }
                _ if shares_entry(grant, entry) => Choice::Keep,
                _ => Choice::Skip,
            });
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

/// The stored rows that a copy has yet to read, as ascending disjoint ranges.
pub fn still_to_copy(plan: &CopyPlan, catalog: &Catalog) -> Vec<KeyRange> {
    let (mut left, members) = (ranges_left(plan, catalog), Entry::Member("").key());
    left.retain(|range| !range.start.starts_with(&members));
    left
}

/// As [`still_to_copy`], with a range of its own for the members, which are read from memory.
fn ranges_left(plan: &CopyPlan, catalog: &Catalog) -> Vec<KeyRange> {
    let [grants, members] =
        [Entry::Grant(""), Entry::Member("")].map(|it| keys::prefixed(it.key()));
    if plan.only_new_members {
        return keys::without(members.start.max(plan.cursor.clone())..members.end, &[]);
    }
    let kept = plan.kept.as_ref().map(|kept| ranges(kept, catalog)).unwrap_or_default();
    let all = Table::Catalog.range();
    [
        all.start..grants.start,
        grants.end..members.start.clone(),
        members.clone(),
        members.end..all.end,
    ]
    .into_iter()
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
    let members = Entry::Member("").key();
    for range in ranges_left(plan, catalog) {
        let has_entries = indexed.iter().any(|items| items.contains(&range.start));
        let mut add = |key: &[u8], row: &[u8]| -> Result<ControlFlow<()>> {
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
        };
        if let Some(first) = range.start.strip_prefix(&members[..]) {
            let new = plan.only_new_members.then(|| plan.target.members.beyond(&plan.kept_members));
            let due = catalog.select(new.as_ref().unwrap_or(&plan.target.members)).into_iter();
            for member in due.skip_while(|member| member.name.as_bytes() < first) {
                if let Some(row) = member_rows::row_for(&plan.target, member)
                    && add(&Entry::Member(&member.name).key(), &row)?.is_break()
                {
                    break;
                }
            }
            if let Some((key, row)) = issuer_rows::own_row(&plan.target) {
                // It is the only member's row, so nothing follows it in this range.
                let _ = add(&key, &row)?;
            }
        } else {
            view.snapshot.visit(range, |key, row| {
                if let Some(entry @ Entry::Issuer(_)) = Entry::parse(key)
                    && issuer_rows::are_held(&plan.target)
                {
                    return add(key, &issuer_rows::row_for(grant, entry, row)?);
                }
                let is_shared = !Table::Catalog.holds(key)
                    || Entry::parse(key).is_some_and(|entry| shares_entry(grant, entry));
                if is_shared { add(key, row) } else { Ok(ControlFlow::Continue(())) }
            })?;
        }
        if until.is_some() {
            break;
        }
    }
    Ok((out.finish_after(|out| count.encode(out)), until))
}
