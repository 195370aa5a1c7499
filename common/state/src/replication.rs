//! Filtering the log and the stored rows down to what one edge may hold.
//!
//! An edge holds the records that it both follows and may read, the plugins that it may call, the
//! catalog entries that concern its grant, and those of itself and the members that it serves. It
//! gets the current rows through a *copy* ([`read_chunk`]), and later changes through its feed
//! ([`Message`]). Both apply the same rules, so they yield the same rows, and neither reveals
//! anything outside the grant. `filtered` has the rules for scopes with a row filter.

mod filtered;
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
use foreshore_model::{Grant, Result, Rows, Scope, Scopes, sort_by};

use self::filtered::Chooser;
pub use self::filtered::{Selection, kept_where};
use self::member_rows::Expander;
pub use self::member_rows::{concerns_client, member_for};
use crate::keys::{self, Scoped};
use crate::{Catalog, Entry, KeyRange, Snapshot, Table, View, fields, previous};

/// A chunk reads up to this many times its size, in search of the items that match a filter.
const READ_PER_BYTE_SENT: usize = 64;

/// What an edge with this grant holds if it follows `wanted`: that data, and the plugins it may
/// call. It has no members yet.
pub fn granted(wanted: &Rows, grant: &Grant) -> ReplicationFilter {
    let plugins = if grant.calls_every_plugin() {
        vec![String::new()]
    } else {
        grant.call.iter().map(|plugin| plugin_record(plugin)).collect()
    };
    let plugins = plugins.into_iter().map(|record| Scope::new(PLUGIN_NAMESPACE, record)).collect();
    let Rows { whole, filtered } = wanted.intersection(&grant.readable());
    ReplicationFilter {
        scopes: whole.union(&plugins),
        filtered,
        grant: grant.clone(),
        members: Members::none(),
        has_issuers: false,
    }
}

/// An edge's grant, and the metrics that it needs in order to search what it may read.
pub fn with_metrics(grant: &Grant, catalog: &Catalog) -> Grant {
    let rows = grant.readable();
    let readable = catalog.namespaces.values().filter(|ns| rows.touches(&ns.name));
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
    /// The edge's name.
    pub edge: &'a str,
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
    /// Fails as history lost if a shared grant changes more than a message can hold, or if the log does
    /// not say which of the edge's filtered items are gone. The edge then needs a copy.
    pub fn splice<S: Snapshot>(
        &self,
        view: &View<S>,
        effects: &[StoredEffect],
        header: &Batch,
    ) -> Result<Option<FeedEvent>> {
        let stored_bytes = effects.iter().map(StoredEffect::size).sum();
        let mut expander = Expander::new(view, self.filter, self.copy.is_some(), stored_bytes);
        let mut by_value = Chooser::new(*self);
        let choose = |it: &StoredEffect| self.choose(it, &mut expander, &mut by_value);
        previous::splice(effects, header, self.max_previous, choose)
    }

    fn choose<S: Snapshot>(
        &self,
        effect: &StoredEffect,
        expander: &mut Expander<S>,
        by_value: &mut Chooser,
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
        if !covers(scopes, subject) {
            return by_value.choose(effect);
        }
        Ok(if self.copy.is_none_or(is_copied) { Choice::Keep } else { Choice::Skip })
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

/// The stored rows that a copy has yet to read, as ascending disjoint ranges. Filtered scopes are left
/// out, since their size says nothing of what the edge will hold.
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

/// The ranges that a copy has yet to read, in order, each with whether it is of a filtered scope.
fn all_ranges_left(plan: &CopyPlan, catalog: &Catalog) -> Vec<(KeyRange, bool)> {
    let mut left = Vec::from_iter(ranges_left(plan, catalog).into_iter().map(|it| (it, false)));
    if !plan.keeps_filtered && !plan.target.filtered.is_empty() {
        let filtered = Selection::of(&plan.target).ranges(&plan.target.scopes, catalog).into_iter();
        let filtered = filtered.map(|range| range.start.max(plan.cursor.clone())..range.end);
        left.extend(filtered.filter(|range| !range.is_empty()).map(|range| (range, true)));
        sort_by(&mut left, |a, b| a.0.start.cmp(&b.0.start));
    }
    left
}

/// The next `max_bytes` or so of a copy, as an encoded list of rows, and the key that the chunk after
/// it starts at, if any.
///
/// That key tells the edge of no item outside its filters. So it may lag behind what has been read, and
/// `searched_to` is then set: no item between the two matches, and the next chunk need not read them.
pub fn read_chunk<S: Snapshot>(
    view: &View<S>,
    (plan, searched_to): (&CopyPlan, &mut Option<Bytes>),
    max_bytes: usize,
) -> Result<(Bytes, Option<Bytes>)> {
    let (catalog, grant) = (view.catalog(), &plan.target.grant);
    let indexed = catalog.namespaces.values().filter(|ns| !ns.field_indexes.is_empty());
    let indexed = Vec::from_iter(indexed.map(|ns| keys::scope(Table::Item, ns, "")));
    let mut out = Encoder::with_headroom(max_bytes + max_bytes / 16);
    let (start, mut count, mut until) = (out.offset(), 0u64, None);
    let members = Entry::Member("").key();
    let searched = searched_to.take();
    for (range, is_filtered) in all_ranges_left(plan, catalog) {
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
        } else if is_filtered {
            let from = searched.clone().filter(|key| range.contains(key));
            let (items, mut next) = (from.unwrap_or(range.start.clone())..range.end, range.start);
            let most = max_bytes.saturating_mul(READ_PER_BYTE_SENT);
            let mut add = |key: &[u8], row: &[u8]| {
                next = keys::successor(key);
                add(key, row)
            };
            *searched_to = Selection::of(&plan.target).visit(view, items, most, &mut add)?;
            if searched_to.is_some() {
                until = Some(next);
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
