//! Members' entries as an edge is given them.
//!
//! An edge gets a member's whole grant in one piece, narrowed to what both may do, which is enough
//! to serve that member. It never learns of shared grants. A change of one is a single row in the
//! core's log, and a feed turns it into a change of each member that its edge holds.

use std::sync::Arc;

use bytes::Bytes;
use foreshore_model::catalog::Member;
use foreshore_model::commit::Effect;
use foreshore_model::feed::{MemberClass, ReplicationFilter};
use foreshore_model::{Error, Grant, Position, Result, Role, limits};

use crate::{ByName, Entry, Snapshot, View};

/// The member as the holder of `grant` sees it. If their grants share nothing it is hidden, unless
/// it is an edge: its relay must still be able to tell it to drop its data. One that manages is always
/// hidden, so that its token is of no use at an edge.
pub fn member_for(grant: &Grant, member: &Member) -> Option<Member> {
    let grant = member.grant.intersection(grant);
    let is_known = !member.manages && (grant != Grant::default() || member.role == Role::Edge);
    is_known.then(|| Member { grant, key: member.key_for_edges(), shared: None, ..member.clone() })
}

/// Whether an effect changes the entry of a member that is not an edge, or was not.
pub fn concerns_client(effect: &Effect) -> bool {
    let Effect::Member { row, previous, .. } = effect else { return false };
    let is_client =
        |row: &Bytes| serde_json::from_slice::<Member>(row).is_ok_and(|it| it.role != Role::Edge);
    row.iter().chain(previous).any(is_client)
}

/// The row that an edge with this filter holds for `member`, if it holds one.
pub(super) fn row_for(filter: &ReplicationFilter, member: &Member) -> Option<Bytes> {
    let is_held = filter.members.contains(&member.name, member.role);
    is_held.then(|| member_for(&filter.grant, member))?.map(|member| Entry::encode(&member))
}

/// A member's change as the edge sees it. None for one that is hidden both before and after,
/// because the key would reveal its name.
pub(super) fn change_for(
    filter: &ReplicationFilter,
    entry: Entry,
    effect: Effect,
) -> Result<Option<Effect>> {
    let held = |row: Option<Bytes>| -> Result<Option<Bytes>> {
        let Some(row) = row else { return Ok(None) };
        Ok(row_for(filter, &entry.decode::<Member>(&row)?))
    };
    Ok(match effect {
        Effect::Member { key, row, previous } => {
            let (row, previous) = (held(row)?, held(previous)?);
            (row.is_some() || previous.is_some()).then_some(Effect::Member { key, row, previous })
        }
        Effect::Row { key, row } => Some(Effect::Row { key, row: held(row)? }),
        Effect::Item { .. } | Effect::RangeDeleted { .. } => None,
    })
}

/// The sequence number of a member's change, its name, and what it was before.
type Undo = (u64, String, Option<Arc<Member>>);

/// Turns the changes of shared grants in one message into changes of members.
pub(super) struct Expander<'a, S> {
    view: &'a View<S>,
    filter: &'a ReplicationFilter,
    /// The edge's rows may then be narrowed to an earlier grant, so even those that look the same
    /// are sent.
    is_copying: bool,
    /// The bytes that the message still has room for.
    room: usize,
    /// The members' changes since the first commit that was expanded, oldest first.
    later: Option<Vec<Undo>>,
}

impl<'a, S: Snapshot> Expander<'a, S> {
    /// `view` has reached the end of the message, whose batches have `stored_bytes`.
    pub fn new(
        view: &'a View<S>,
        filter: &'a ReplicationFilter,
        is_copying: bool,
        stored_bytes: usize,
    ) -> Self {
        let room = limits::COMMIT.max.saturating_sub(stored_bytes);
        Self { view, filter, is_copying, room, later: None }
    }

    /// What `effect`, of the commit at `position`, does to the members that the edge holds. Fails as
    /// history lost if that is too much for a message.
    pub fn expand(
        &mut self,
        name: &str,
        position: Position,
        effect: Effect,
    ) -> Result<Vec<Effect>> {
        let Effect::Member { row, previous, .. } = effect else { return Ok(Vec::new()) };
        let decode = |row: Option<Bytes>| row.map(|row| Entry::Grant(name).decode_grant(&row));
        let (new, old) = (decode(row).transpose()?, decode(previous).transpose()?);
        let mut effects = Vec::new();
        let sharers = self.sharers_at(name, position)?;
        for member in sharers.values() {
            let [row, previous] =
                [&new, &old].map(|shared| row_for(self.filter, &member.under(shared.as_ref())));
            if row != previous || self.is_copying && row.is_some() {
                let effect =
                    Effect::Member { key: Entry::Member(&member.name).key(), row, previous };
                self.room = self.room.checked_sub(effect.weight()).ok_or_else(|| {
                    Error::history_lost("a shared grant changed too many members for one message")
                })?;
                effects.push(effect);
            }
        }
        Ok(effects)
    }

    /// The members that had shared grant `name` just after the commit at `position`. The view has
    /// them as they are now, so their later changes are undone.
    fn sharers_at(&mut self, name: &str, position: Position) -> Result<ByName<Member>> {
        let later = match self.later.take() {
            Some(later) => later,
            None => self.changes_after(position)?,
        };
        let shares = |member: &&Arc<Member>| member.shared_grant() == Some(name);
        let mut sharers = ByName::default();
        for member in self.view.catalog().select(&self.filter.members).into_iter().filter(shares) {
            sharers.insert(member.name.clone(), member.clone());
        }
        for (_, changed, before) in later.iter().rev().take_while(|(seq, ..)| *seq > position.seq) {
            match before.as_ref().filter(shares) {
                Some(before) => sharers.insert(changed.clone(), before.clone()),
                None => drop(sharers.remove(changed)),
            }
        }
        self.later = Some(later);
        Ok(sharers)
    }

    fn changes_after(&self, mut position: Position) -> Result<Vec<Undo>> {
        let mut changes = Vec::new();
        // An edge that serves nobody is held to its grant of the moment, whatever its own row says,
        // and the later changes will put that row right.
        while self.filter.serves_others() && position.seq < self.view.position().seq {
            let batch = self.view.log_after(position, limits::PAGE_BYTES)?;
            for commit in &batch.commits {
                for effect in &commit.effects {
                    if let Effect::Member { key, previous, .. } = effect
                        && let Some(entry @ Entry::Member(name)) = Entry::parse(key)
                        && may_hold(self.filter, name)
                    {
                        let before = previous.as_ref().map(|row| entry.decode_member(row));
                        let before = before.transpose()?.map(Arc::new);
                        changes.push((commit.position.seq, name.to_owned(), before));
                    }
                }
            }
            position = batch.through;
        }
        Ok(changes)
    }
}

/// False if the name alone shows that the edge does not hold this member.
pub(super) fn may_hold(filter: &ReplicationFilter, name: &str) -> bool {
    filter.members.all >= MemberClass::Clients || filter.members.names.contains(name)
}
