//! Turning a range of the commit log into the messages of a sink.

use std::sync::Arc;

use bytes::Bytes;
use foreshore_engine::Watcher;
use foreshore_engine::sink::Progress;
use foreshore_json::changes::{self, Formats, Origin};
use foreshore_model::catalog::Member;
use foreshore_model::{
    Change, Grant, Position, Result, Role, Scope, Scopes, Sink, Start, Timestamp, Values, Watch,
};
use foreshore_state::{Entry, Snapshot, Table, View};
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;

/// Only a message of one change is larger. Many endpoints take no more than 100 KB.
pub(super) const BODY_BYTES: usize = 64 << 10;

/// One message.
#[derive(Clone, Debug)]
pub struct WebhookMessage {
    /// The same only for the same body.
    pub id: String,
    pub body: Bytes,
}

impl WebhookMessage {
    /// `ordinal` tells it from others with the same body, since one commit can repeat a change.
    fn new(sink: &str, changes: &[&[u8]], ordinal: &str) -> Self {
        let head = format!(r#"{{"sink":{},"changes":["#, json!(sink));
        let body = [head.as_bytes(), &changes.join(&b','), b"]}"].concat();
        let hash = blake3::Hasher::new().update(ordinal.as_bytes()).update(&body).finalize();
        Self { id: format!("msg_{}", &hash.to_hex()[..32]), body: body.into() }
    }

    /// Two messages that share its changes, in order. None if it has only one.
    pub(super) fn halves(&self) -> Option<[Self; 2]> {
        #[derive(Deserialize)]
        struct Body<'a> {
            sink: String,
            #[serde(borrow)]
            changes: Vec<&'a RawValue>,
        }

        let Body { sink, changes } = serde_json::from_slice(&self.body).ok()?;
        let changes = Vec::from_iter(changes.iter().map(|change| change.get().as_bytes()));
        let (first, second) = changes.split_at(changes.len() / 2);
        let half = |changes, side| Self::new(&sink, changes, &format!("{}/{side}", self.id));
        (!first.is_empty()).then(|| [half(first, 0), half(second, 1)])
    }
}

/// What there is to send for the commits after a position.
pub(super) struct MessageBatch {
    pub messages: Vec<WebhookMessage>,
    pub through: Position,
    pub is_gap: bool,
}

/// The messages for the next commits after `after`, which may have nothing for this sink.
pub(super) fn next<S: Snapshot>(
    view: &Arc<View<S>>,
    sink: &Sink,
    after: Position,
) -> Result<MessageBatch> {
    let floor = view.log_floor();
    if after.seq < floor.seq || !view.replica.has_reached(after) {
        // Not from the floor, which would move on again while this is being sent.
        return Ok(gap(sink, after, view.position()));
    }
    // As an administrator's watch of all that it may read, it hears of a dropped namespace and goes on.
    let grant = Grant { read: Scopes::only(sink.settings.scope.clone()), ..Grant::default() };
    let reader = Member::new(String::new(), Role::Admin, grant, String::new());
    let watch = Watch::new(Scope::all()).start(Start::After(after)).values(Values::Small);
    let mut watcher = Watcher::new(watch, view, Timestamp::MIN)?;
    let _opening = watcher.poll(view, &reader, Timestamp::MIN)?;
    let (mut lines, progress) = (Vec::new(), Progress::of(view, sink)?);
    for event in watcher.poll(view, &reader, Timestamp::MIN)?.unwrap_or_default() {
        let Some((origin, mut changes)) = Origin::split(event, "") else { continue };
        changes.retain(|change| concerns(sink, change));
        let Origin::Commit(commit) = &origin else { continue };
        let mut formats = Formats::default();
        for ns in formats.wanted_for(&changes) {
            let current = || view.catalog().namespace(&ns).map(|ns| ns.format);
            let format = progress.dropped_format(&ns, commit.position).map_or_else(current, Ok);
            formats.learn(ns, format)?;
        }
        lines.extend(changes::lines(&origin, &changes, &formats));
    }
    Ok(MessageBatch {
        messages: messages(sink, &lines),
        through: watcher.position(),
        is_gap: false,
    })
}

/// Of the catalog, a sink tells only that a namespace of its scope was dropped.
fn concerns(sink: &Sink, change: &Change) -> bool {
    let Change::Catalog { entry, removed } = change else { return true };
    match Entry::parse(&Table::Catalog.key(entry.as_bytes())) {
        Some(Entry::Namespace(name)) => *removed && sink.settings.scope.touches(name),
        _ => false,
    }
}

pub(super) fn gap(sink: &Sink, after: Position, through: Position) -> MessageBatch {
    let gap = json!({"event": "gap", "after": after, "position": through});
    MessageBatch { messages: messages(sink, format!("{gap}\n").as_bytes()), through, is_gap: true }
}

fn messages(sink: &Sink, lines: &[u8]) -> Vec<WebhookMessage> {
    let name = &sink.settings.name;
    let capacity = BODY_BYTES - WebhookMessage::new(name, &[], "").body.len();
    let mut lines = lines.split(|byte| *byte == b'\n').filter(|it| !it.is_empty()).peekable();
    let mut messages = Vec::new();
    while let Some(first) = lines.next() {
        let (mut changes, mut bytes) = (vec![first], first.len());
        while let Some(line) = lines.next_if(|line| bytes + 1 + line.len() <= capacity) {
            bytes += 1 + line.len();
            changes.push(line);
        }
        messages.push(WebhookMessage::new(name, &changes, &messages.len().to_string()));
    }
    messages
}
