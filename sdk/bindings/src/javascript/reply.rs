//! Writing a reply, for `Reader` in `sdk/js/src/wire.ts`.
//!
//! Its first byte says whether it is an error. Bytes, text and lists follow as in a request.
//! Integers are little-endian. Items are laid out so that JavaScript can step over one, and decode
//! only the parts that are asked for.

use std::fmt::Display;
use std::io::Write;

use foreshore::{
    Change, Error, Event, Found, Item, LiveChange, LiveResult, Priority, Result, Timestamp,
};
use foreshore_json::changes::{self, Origin};
use futures::future::BoxFuture;

use super::request::ABSENT;

/// A reply that is not ready yet. To drop it cancels the request.
pub type Work = BoxFuture<'static, Result<Reply>>;

const SUCCEEDED: u8 = 0;
const FAILED: u8 = 1;

const PENDING: u8 = 1;
const OMITTED: u8 = 2;
const EXPIRES: u8 = 4;

/// What comes first in a reply about a subscription.
pub(super) enum Step {
    Ended,
    /// This connection does not know it, so the package opens it again.
    Unknown,
    Value,
}

pub struct Reply(Vec<u8>);

/// A success with no content.
impl Default for Reply {
    fn default() -> Self {
        Self(vec![SUCCEEDED])
    }
}

impl From<Error> for Reply {
    fn from(error: Error) -> Self {
        let mut reply = Self(vec![FAILED]);
        reply.error(&error);
        reply
    }
}

impl Reply {
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// As [`Reply::default`], with the memory that it has.
    pub(super) fn clear(&mut self) {
        self.0.clear();
        self.0.push(SUCCEEDED);
    }

    pub(super) fn with(write: impl FnOnce(&mut Self)) -> Self {
        let mut reply = Self::default();
        write(&mut reply);
        reply
    }

    pub fn of_json(json: impl AsRef<[u8]>) -> Self {
        Self::with(|reply| reply.bytes(json))
    }

    pub(super) fn of_step(step: Step) -> Self {
        Self(vec![SUCCEEDED, step as u8])
    }

    fn header(&mut self, header: u32) {
        self.0.extend_from_slice(&header.to_le_bytes());
    }

    pub(super) fn bytes(&mut self, bytes: impl AsRef<[u8]>) {
        let bytes = bytes.as_ref();
        self.header(bytes.len() as u32);
        self.0.extend_from_slice(bytes);
    }

    pub(super) fn optional_bytes(&mut self, bytes: Option<impl AsRef<[u8]>>) {
        match bytes {
            Some(bytes) => self.bytes(bytes),
            None => self.header(ABSENT),
        }
    }

    /// As text, without allocating.
    fn display(&mut self, value: &dyn Display) {
        self.header(0);
        let start = self.0.len();
        write!(self.0, "{value}").expect("it writes to memory");
        let len = (self.0.len() - start) as u32;
        self.0[start - 4..start].copy_from_slice(&len.to_le_bytes());
    }

    pub(super) fn time(&mut self, time: Timestamp) {
        self.0.extend_from_slice(&time.as_micros().to_le_bytes());
    }

    pub(super) fn list<T>(&mut self, list: &[T], mut write: impl FnMut(&mut Self, &T)) {
        self.header(list.len() as u32);
        for element in list {
            write(self, element);
        }
    }

    fn error(&mut self, error: &Error) {
        self.bytes(error.kind().name());
        self.bytes(error.message());
    }

    pub(super) fn item(&mut self, item: &Item) {
        let flag = |is_set, flag| if is_set { flag } else { 0 };
        let expires = flag(item.expires_at.is_some(), EXPIRES);
        self.0.push(flag(item.pending, PENDING) | flag(item.omitted, OMITTED) | expires);
        self.time(item.timestamp);
        self.time(item.expires_at.unwrap_or_default());
        self.bytes(&item.id);
        self.bytes(&item.key);
        self.display(&item.version);
        self.bytes(&item.value);
        self.optional_bytes(item.vector.as_ref().map(|vector| vector.packed()));
    }

    pub(super) fn optional_item(&mut self, item: Option<&Item>) {
        self.0.push(item.is_some().into());
        if let Some(item) = item {
            self.item(item);
        }
    }

    pub(super) fn found(&mut self, found: &Found) {
        self.list(&found.hits, |reply, hits| {
            reply.list(hits, |reply, hit| {
                reply.item(&hit.item);
                reply.optional_bytes(hit.measured_distance().map(f32::to_le_bytes));
                reply.optional_bytes(hit.score.map(f32::to_le_bytes));
            });
        });
    }

    /// Only its changes. JavaScript keeps the list, so that an unchanged item stays the same object.
    pub(super) fn of_live_result(result: LiveResult) -> Self {
        let mut reply = Self::of_step(Step::Value);
        reply.display(&result.position);
        reply.list(&result.changes, |reply, change| {
            reply.bytes(change.name());
            match change {
                LiveChange::Insert { index, item } | LiveChange::Update { index, item } => {
                    reply.header(*index as u32);
                    reply.item(item);
                }
                LiveChange::Move { from, index, item } => {
                    reply.header(*index as u32);
                    reply.header(*from as u32);
                    reply.item(item);
                }
                LiveChange::Remove { index, .. } => reply.header(*index as u32),
            }
        });
        reply
    }

    /// An event of a watch on `ns`. None for a kind that a later release has added.
    pub(super) fn of_event(event: Event, ns: &str) -> Option<Self> {
        let mut reply = Self::of_step(Step::Value);
        if let Event::Progress(position) = &event {
            reply.bytes("progress");
            reply.display(position);
            reply.header(0);
            return Some(reply);
        }
        let (origin, mut changes) = Origin::split(event, ns)?;
        match origin {
            Origin::State => reply.bytes("state"),
            Origin::Commit(commit) => {
                reply.bytes("commit");
                reply.display(&commit.position);
                reply.time(commit.time);
                reply.bytes(&commit.author);
                reply.0.push((commit.priority == Priority::Background).into());
            }
            Origin::Pending { entry } => {
                reply.bytes("pending");
                reply.display(&entry);
            }
            Origin::Undone { entry, cause } => {
                reply.bytes("undone");
                reply.display(&entry);
                reply.bytes(cause);
            }
        }
        changes.retain(|change| {
            matches!(
                change,
                Change::Put { .. } | Change::Delete { .. } | Change::DeleteRange { .. }
            )
        });
        reply.list(&changes, Self::change);
        Some(reply)
    }

    fn change(&mut self, change: &Change) {
        self.bytes(changes::op(change));
        match change {
            Change::Put { ns, item, previous } => {
                self.bytes(ns);
                self.item(item);
                self.optional_item(previous.as_ref());
            }
            Change::Delete { ns, id, key, timestamp, previous } => {
                self.bytes(ns);
                self.bytes(id);
                self.time(*timestamp);
                self.bytes(key);
                self.optional_item(previous.as_ref());
            }
            Change::DeleteRange { ns, id, from, to, timestamp } => {
                self.bytes(ns);
                self.bytes(id);
                self.time(*timestamp);
                self.bytes(from);
                self.optional_bytes(to.as_ref());
            }
            _ => {}
        }
    }
}
