//! The items that a fleet is sent, and the sums that show that it got just those.
//!
//! An item's id is `OWNER/NUMBER`. The owner is one edge, or the group for an item that all share.
//! Its value starts with the time at which its write was due, or with zero if it is not timed. In a
//! fleet of users the value is JSON, and names the owner too.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use foreshore::{Db, Format, Put};

use crate::items;

pub const NS: &str = "items";
const JSON_START: &str = r#"{"due":"#;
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
    let nanos = match value.strip_prefix(JSON_START.as_bytes()) {
        Some(rest) => str::from_utf8(rest).ok()?.split_once(',')?.0.parse().ok()?,
        None => u64::from_le_bytes(*value.first_chunk()?),
    };
    (nanos > 0).then(|| *ORIGIN + Duration::from_nanos(nanos))
}

pub struct Writer {
    db: Db,
    format: Format,
    count: Cell<u64>,
    written: RefCell<HashMap<String, Tally>>,
}

impl Writer {
    pub fn new(db: Db, format: Format) -> Self {
        LazyLock::force(&ORIGIN);
        Self { db, format, count: Cell::new(0), written: RefCell::default() }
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
        if self.format == Format::Json {
            let start = format!(r#"{JSON_START}{nanos},"owner":"{owner}","text":""#);
            let room = bytes.saturating_sub(start.len() + 2);
            let text = value.iter().take(room).map(|byte| b'a' + byte % 26);
            value = start.bytes().chain(text).chain(*br#""}"#).collect();
        } else {
            value[..size_of::<u64>()].copy_from_slice(&nanos.to_le_bytes());
        }
        self.written.borrow_mut().entry(owner.into()).or_default().add(&id, &value);
        self.db.write(Put::new(NS, id, value)).await.expect("the put is acknowledged");
    }
}
