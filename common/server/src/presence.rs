//! Which members have been connected to this node.

use std::collections::HashMap;

use parking_lot::Mutex;

/// Each member's open connections. One whose last has closed stays until `take` has returned it.
#[derive(Default)]
pub struct Presence(Mutex<HashMap<String, usize>>);

/// One open connection.
pub(crate) struct PresenceGuard<'a> {
    presence: &'a Presence,
    member: String,
}

impl Presence {
    pub(crate) fn enter(&self, member: &str) -> PresenceGuard<'_> {
        *self.0.lock().entry(member.into()).or_default() += 1;
        PresenceGuard { presence: self, member: member.into() }
    }

    /// The members that are connected, or have been since the last call.
    pub fn take(&self) -> Vec<String> {
        let mut members = self.0.lock();
        let names = members.keys().cloned().collect();
        members.retain(|_, connections| *connections > 0);
        names
    }
}

impl Drop for PresenceGuard<'_> {
    fn drop(&mut self) {
        if let Some(connections) = self.presence.0.lock().get_mut(&self.member) {
            *connections -= 1;
        }
    }
}
