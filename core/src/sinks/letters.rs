//! Turning a stretch of the log into the messages of a sink.

use std::sync::Arc;

use bytes::Bytes;
use foreshore_engine::Watcher;
use foreshore_json::changes::{self, Formats, Origin};
use foreshore_model::catalog::Member;
use foreshore_model::{
    Grant, Position, Result, Role, Scope, Sink, Start, Timestamp, Values, Watch,
};
use foreshore_state::{Snapshot, View};
use serde_json::json;

/// A message ends with the change that takes it past this.
const BODY_BYTES: usize = 1 << 20;

/// One message.
#[derive(Clone, Debug)]
pub struct Letter {
    /// The same only for the same body.
    pub id: String,
    pub body: Bytes,
}

/// What there is to send for the commits after a position.
pub(super) struct Mail {
    pub letters: Vec<Letter>,
    pub through: Position,
    pub is_gap: bool,
}

/// The next stretch after `after`, which may have nothing for this sink.
pub(super) fn next<S: Snapshot>(view: &Arc<View<S>>, sink: &Sink, after: Position) -> Result<Mail> {
    let floor = view.replica.log_floor();
    if after.seq < floor.seq || !view.replica.has_reached(after) {
        // Not from the floor, which would move on again while this is being sent.
        return Ok(gap(sink, after, view.position()));
    }
    // As a watch of all that it may read, it outlasts its namespace being dropped and made again.
    let grant = Grant { read: vec![sink.settings.scope.clone()].into(), ..Grant::default() };
    let reader = Member {
        name: String::new(),
        role: Role::Client,
        grant,
        key: String::new(),
        lapses_after: None,
    };
    let watch = Watch::new(Scope::all()).start(Start::After(after)).values(Values::Small);
    let mut watcher = Watcher::new(watch, view)?;
    let _opening = watcher.poll(view, &reader, Timestamp::MIN)?;
    let (mut lines, mut formats) = (Vec::new(), Formats::default());
    for event in watcher.poll(view, &reader, Timestamp::MIN)?.unwrap_or_default() {
        let Some((origin, changes)) = Origin::split(event, "") else { continue };
        for ns in formats.wanted_for(&changes) {
            let format = view.catalog().namespace(&ns).map(|ns| ns.format);
            formats.learn(ns, format)?;
        }
        lines.extend(changes::lines(&origin, &changes, &formats));
    }
    Ok(Mail { letters: letters(sink, &lines), through: watcher.position(), is_gap: false })
}

pub(super) fn gap(sink: &Sink, after: Position, through: Position) -> Mail {
    let gap = json!({"event": "gap", "after": after, "position": through});
    Mail { letters: letters(sink, format!("{gap}\n").as_bytes()), through, is_gap: true }
}

fn letters(sink: &Sink, lines: &[u8]) -> Vec<Letter> {
    let (mut lines, mut letters) =
        (lines.split(|byte| *byte == b'\n').filter(|it| !it.is_empty()).peekable(), Vec::new());
    while lines.peek().is_some() {
        let mut body =
            format!(r#"{{"sink":{},"changes":["#, json!(sink.settings.name)).into_bytes();
        while body.len() < BODY_BYTES
            && let Some(line) = lines.next()
        {
            body.extend_from_slice(line);
            body.push(b',');
        }
        body.pop();
        body.extend(b"]}");
        // Counted as well, since one commit can make the very same change many times over.
        let hash =
            blake3::Hasher::new().update(&letters.len().to_le_bytes()).update(&body).finalize();
        letters.push(Letter { id: format!("msg_{}", &hash.to_hex()[..32]), body: body.into() });
    }
    letters
}
