//! How long each ephemeral member may stay away.
//!
//! Leases wait in a queue, by the time at which each could first end. A renewal does not touch the
//! queue: a lease that reaches the front and turns out to have been renewed is put back. So a member
//! is looked at about once in each length of its lease.
//!
//! All times here are the core's uptime.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use super::Name;

#[derive(Default)]
pub struct Leases {
    leases: HashMap<Name, Lease>,
    queue: BTreeSet<(Duration, Name)>,
    all_renewed: Duration,
}

struct Lease {
    length: Duration,
    renewed: Duration,
    /// Its place in the queue.
    queued_for: Duration,
}

impl Leases {
    pub fn grant(&mut self, name: &str, length: Duration, now: Duration) {
        self.remove(name);
        let (name, queued_for) = (Name::from(name), now.saturating_add(length));
        self.queue.insert((queued_for, name.clone()));
        self.leases.insert(name, Lease { length, renewed: now, queued_for });
    }

    pub fn remove(&mut self, name: &str) {
        if let Some((name, lease)) = self.leases.remove_entry(name) {
            self.queue.remove(&(lease.queued_for, name));
        }
    }

    pub fn renew(&mut self, name: &str, now: Duration) {
        if let Some(lease) = self.leases.get_mut(name) {
            lease.renewed = now;
        }
    }

    pub fn renew_all(&mut self, now: Duration) {
        self.all_renewed = now;
    }

    /// Those whose leases have ended. Each is returned again until it is renewed or removed.
    pub fn ended(&mut self, now: Duration) -> Vec<Name> {
        let mut due = Vec::<Name>::new();
        while self.queue.first().is_some_and(|(time, _)| *time <= now) {
            due.extend(self.queue.pop_first().map(|(_, name)| name));
        }
        due.retain(|name| {
            let lease = self.leases.get_mut(name).expect("only leases are queued");
            lease.queued_for = lease.renewed.max(self.all_renewed).saturating_add(lease.length);
            self.queue.insert((lease.queued_for, name.clone()));
            lease.queued_for <= now
        });
        due
    }
}
