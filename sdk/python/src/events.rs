//! An open watch or live query, and what it yields as the fields of the Python half's classes.

use std::future::ready;
use std::sync::Arc;

use foreshore::{Event, LiveResult, Priority, Result};
use foreshore_bindings::subscription::Subscription;
use futures::stream::{BoxStream, StreamExt, TryStreamExt};
use pyo3::prelude::*;
use tokio_util::sync::CancellationToken;

use crate::item::Item;
use crate::process::ProcessLocal;
use crate::task::Task;

#[pyclass(frozen, module = "foreshore._native")]
pub struct Events(ProcessLocal<Arc<Subscription<Step>>>);

impl Events {
    pub fn of_watch(
        ns: String,
        stream: BoxStream<'static, Result<Event>>,
        closed: CancellationToken,
    ) -> Self {
        let step = move |event: Event| ready(Ok(Fields::of(event, &ns).map(Step::Watch)));
        Self::new(stream.try_filter_map(step).boxed(), closed)
    }

    pub fn of_live_query(
        stream: BoxStream<'static, Result<LiveResult>>,
        closed: CancellationToken,
    ) -> Self {
        let step = |result: LiveResult| {
            let changes = result.changes.into_iter().map(LiveChange::of).collect();
            Step::Live(LiveFields { changes, position: result.position.to_string() })
        };
        Self::new(stream.map_ok(step).boxed(), closed)
    }

    fn new(stream: BoxStream<'static, Result<Step>>, closed: CancellationToken) -> Self {
        Self(ProcessLocal::new(Arc::new(Subscription::new(stream, closed))))
    }
}

#[pymethods]
impl Events {
    /// None once it has been closed. To cancel the task loses no event.
    fn next(&self) -> PyResult<Task> {
        let open = self.0.get()?.clone();
        Ok(Task::new(async move { open.next().await }))
    }

    /// Also ends a wait on another thread.
    fn close(&self) {
        if let Some(open) = self.0.if_local() {
            open.close();
        }
    }
}

#[derive(IntoPyObject)]
enum Step {
    Watch(Fields),
    Live(LiveFields),
}

/// Python keeps the list, so that an item which has not changed stays the same object.
#[derive(IntoPyObject)]
struct LiveFields {
    changes: Vec<LiveChange>,
    position: String,
}

#[derive(IntoPyObject)]
struct LiveChange {
    op: &'static str,
    index: usize,
    from_index: Option<usize>,
    item: Option<Item>,
}

impl LiveChange {
    fn of(change: foreshore::LiveChange) -> Self {
        use foreshore::LiveChange::{Insert, Move, Remove, Update};
        let op = change.name();
        let (index, from_index, item) = match change {
            Insert { index, item } | Update { index, item } => (index, None, Some(item)),
            Move { from, index, item } => (index, Some(from), Some(item)),
            Remove { index, .. } => (index, None, None),
        };
        Self { op, index, from_index, item: item.map(Item::from) }
    }
}

#[derive(Default, IntoPyObject)]
struct Fields {
    kind: &'static str,
    changes: Vec<Change>,
    position: Option<String>,
    time: Option<i64>,
    author: Option<String>,
    background: bool,
    entry: Option<u64>,
    cause: Option<String>,
}

#[derive(Default, IntoPyObject)]
struct Change {
    op: &'static str,
    ns: String,
    id: String,
    key: Vec<u8>,
    stop: Option<Vec<u8>>,
    timestamp: i64,
    item: Option<Item>,
    previous: Option<Item>,
}

impl Fields {
    /// None for a kind of event that a later release has added.
    fn of(event: Event, ns: &str) -> Option<Self> {
        let position = event.position().map(|position| position.to_string());
        let with = |kind, changes: Vec<_>| {
            let changes = changes.into_iter().filter_map(Change::of).collect();
            Self { kind, changes, position, ..Self::default() }
        };
        Some(match event {
            Event::State(items) => {
                let put = |item| foreshore::Change::Put { ns: ns.into(), item, previous: None };
                with("state", items.into_iter().map(put).collect())
            }
            Event::Progress(_) => with("progress", Vec::new()),
            Event::Commit(commit) => Self {
                time: Some(commit.time.as_micros()),
                author: Some(commit.author),
                background: commit.priority == Priority::Background,
                ..with("commit", commit.changes)
            },
            Event::Pending { entry, changes } => {
                Self { entry: Some(entry), ..with("pending", changes) }
            }
            Event::Undone { entry, changes, cause } => Self {
                entry: Some(entry),
                cause: Some(cause.to_string()),
                ..with("undone", changes)
            },
            _ => return None,
        })
    }
}

impl Change {
    /// None for a change to the catalog.
    fn of(change: foreshore::Change) -> Option<Self> {
        use foreshore::Change::{Delete, DeleteRange, Put};
        let at = |op, ns, id, key: &[u8], timestamp: foreshore::Timestamp| Self {
            op,
            ns,
            id,
            key: key.into(),
            timestamp: timestamp.as_micros(),
            ..Self::default()
        };
        Some(match change {
            Put { ns, item, previous } => {
                let put = at("put", ns, item.id.clone(), &item.key, item.timestamp);
                Self { item: Some(item.into()), previous: previous.map(Item::from), ..put }
            }
            Delete { ns, id, key, timestamp, previous } => {
                Self { previous: previous.map(Item::from), ..at("delete", ns, id, &key, timestamp) }
            }
            DeleteRange { ns, id, from, to, timestamp } => {
                Self { stop: to.map(Vec::from), ..at("delete_range", ns, id, &from, timestamp) }
            }
            _ => return None,
        })
    }
}
