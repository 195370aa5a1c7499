//! Which members are connected to this node, and which have come or gone.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;

#[derive(Default)]
pub struct Presence(Mutex<State>);

#[derive(Default)]
struct State {
    /// The number of open connections, for each member that has any.
    connections: HashMap<Arc<str>, usize>,
    /// Those that have opened a connection, or closed their last, since these were last taken.
    changed: HashSet<Arc<str>>,
}

/// One open connection.
pub(crate) struct PresenceGuard<'a> {
    presence: &'a Presence,
    member: Arc<str>,
}

impl Presence {
    pub(crate) fn enter(&self, member: &str) -> PresenceGuard<'_> {
        let (member, mut state) = (Arc::<str>::from(member), self.0.lock());
        *state.connections.entry(member.clone()).or_default() += 1;
        state.changed.insert(member.clone());
        PresenceGuard { presence: self, member }
    }

    /// The members that are connected, or have been since the last call. This is for an edge's
    /// report. A node uses either this or [`Presence::take_changes`].
    pub fn take(&self) -> Vec<String> {
        let mut state = self.0.lock();
        let changed = std::mem::take(&mut state.changed);
        let gone = changed.iter().filter(|name| !state.connections.contains_key(*name));
        state.connections.keys().chain(gone).map(ToString::to_string).collect()
    }

    /// The members that have come or gone since the last call, and whether each is connected.
    pub fn take_changes(&self) -> Vec<(Arc<str>, bool)> {
        let mut state = self.0.lock();
        let changed = std::mem::take(&mut state.changed);
        changed.iter().map(|name| (name.clone(), state.connections.contains_key(name))).collect()
    }
}

impl Drop for PresenceGuard<'_> {
    fn drop(&mut self) {
        let mut state = self.presence.0.lock();
        match state.connections.get_mut(&self.member) {
            Some(connections) if *connections > 1 => *connections -= 1,
            _ => {
                state.connections.remove(&self.member);
                state.changed.insert(self.member.clone());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_member_that_has_come_or_gone_is_a_change() {
        let presence = Presence::default();
        let (first, second) = (presence.enter("a"), presence.enter("a"));
        assert_eq!(presence.take_changes(), [(Arc::<str>::from("a"), true)]);
        drop(first);
        assert!(presence.take_changes().is_empty());
        drop(second);
        assert_eq!(presence.take_changes(), [(Arc::<str>::from("a"), false)]);
    }

    #[test]
    fn a_visit_between_two_reports_is_in_one() {
        let presence = Presence::default();
        let _stays = presence.enter("stays");
        drop(presence.enter("visits"));
        assert_eq!(presence.take(), ["stays", "visits"]);
        assert_eq!(presence.take(), ["stays"]);
    }
}
