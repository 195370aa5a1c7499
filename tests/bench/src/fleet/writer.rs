//! The items that a fleet is sent, and the sums that show that it got just those.
//!
//! An item's id is `OWNER/NUMBER`. The owner is one edge, or the group for an item that all share.
//! Its value starts with the time at which its write was due, or with zero if it is not timed.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use foreshore::{Db, Put};

use crate::items;

pub const NS: &str = "items";
/// The times in values are nanoseconds since this.
static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);

/// A summary of some items, in any order. It changes if one is missing, repeated or altered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub items: u64,
    checksum: u64,
}

impl Tally {
    pub fn add(&mut self, id: &str, value: &[u8]) {
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(id.as_bytes());
        hasher.update(value);
        self.items += 1;
        self.checksum += u64::from(hasher.finalize());
    }
}

/// When the write of this value was due, if it is timed.
pub fn due_time(value: &[u8]) -> Option<Instant> {
    let nanos = u64::from_le_bytes(*value.first_chunk()?);
    (nanos > 0).then(|| *ORIGIN + Duration::from_nanos(nanos))
}

pub struct Writer {
    db: Db,
    count: Cell<u64>,
    written: RefCell<HashMap<String, Tally>>,
}

impl Writer {
    pub fn new(db: Db) -> Self {
        LazyLock::force(&ORIGIN);
        Self { db, count: Cell::new(0), written: RefCell::default() }
    }

    /// With the puts that are still in flight.
    pub fn written(&self, owner: &str) -> Tally {
        self.written.borrow().get(owner).copied().unwrap_or_default()
    }

    /// Adds one item, as a commit of its own.
    pub async fn put(&self, owner: &str, bytes: usize, due: Option<Instant>) {
        let number = self.count.replace(self.count.get() + 1);
        let (id, mut value) = (format!("{owner}/{number:08}"), items::value(number, bytes));
        let nanos = due.map_or(0, |due| due.duration_since(*ORIGIN).as_nanos() as u64);
        value[..size_of::<u64>()].copy_from_slice(&nanos.to_le_bytes());
        self.written.borrow_mut().entry(owner.into()).or_default().add(&id, &value);
        self.db.write(Put::new(NS, id, value)).await.expect("the put is acknowledged");
    }
}
