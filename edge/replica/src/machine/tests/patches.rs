//! What reads and watches show of queued patches, as the items under them change.

use foreshore_engine::Watcher;
use foreshore_model::merge::{Cell, Content};
use foreshore_model::{Change, Delete, ErrorKind, Event, Patch, Value, Version, Watch};
use foreshore_state::keys;

use super::*;

const MODES: [Mode; 2] = [Mode::Serial, Mode::Timestamp];

struct Rig {
    storage: Memory,
    replica: TestReplica,
    ns: Namespace,
    nonces: u64,
}

fn add(by: i64) -> Patch {
    Patch::new("stock", "tea").add("n", by).queued()
}

impl Rig {
    /// An edge with the item `tea`, whose `n` is 10.
    fn new(mode: Mode) -> Self {
        let (storage, ns) = (Memory::default(), Namespace::new("stock", mode, Format::Json, 1));
        let mut replica = open(&storage);
        begin(&mut replica, Scopes::all(), None);
        finish(&mut replica, vec![(Entry::Namespace("stock").key(), Entry::encode(&ns))]);
        let mut rig = Self { storage, replica, ns, nonces: 0 };
        rig.commit(Some(r#"{"n":10}"#), None);
        rig
    }

    /// Patches get the nonces 1, 2 and so on.
    fn enqueue(&mut self, write: impl Into<Write>) -> Result<()> {
        let random = || {
            self.nonces += 1;
            self.nonces
        };
        assert!(self.replica.enqueue(&till(), &[], &write.into(), random)?.is_some());
        self.replica.sync()
    }

    /// Feeds a commit that sets or deletes the item, later than anything queued.
    fn commit(&mut self, value: Option<&'static str>, nonce: Option<u64>) {
        let after = self.replica.replica.position;
        let position = Position { seq: after.seq + 1, ..after };
        let time = START + Duration::from_millis(position.seq);
        let mut cell = Cell::deleted(time, Version(position));
        if let Some(value) = value {
            let content = Content { value: Value::Inline(value.into()), vector: None };
            (cell.content, cell.expires_at) = (Some(content), Timestamp::MAX);
        }
        let (key, row) = (keys::item(&self.ns, "tea", b""), Some(cell.to_bytes()));
        let mut effects = vec![Effect::Item { key, row, previous: None }];
        let marker = nonce.map(|nonce| keys::patch_marker(&self.ns, "tea", nonce));
        effects.extend(marker.map(|key| Effect::Row { key, row: None }));
        let (author, priority) = ("admin".into(), Priority::Foreground);
        let mut batch = Batch::starting(after, time);
        batch.push(Commit { position, time, author, priority, effects });
        self.replica.feed(FeedEvent::Batch(batch.to_bytes())).unwrap();
        self.replica.sync().unwrap();
    }

    fn shown(&self) -> String {
        let item = self.replica.view().reader(START).get(&self.ns, "tea", b"").unwrap();
        item.map_or("none".into(), |item| String::from_utf8_lossy(&item.value).into())
    }

    fn restarted(self) -> Self {
        drop(self.replica);
        Self {
            replica: open(&self.storage),
            storage: self.storage,
            ns: self.ns,
            nonces: self.nonces,
        }
    }
}

#[test]
fn patches_count_once_as_the_item_changes_and_across_restarts_with_no_answer_from_the_core() {
    for mode in MODES {
        let mut rig = Rig::new(mode);
        rig.enqueue(add(1)).and_then(|()| rig.enqueue(add(2))).unwrap();
        assert_eq!(rig.shown(), r#"{"n":13}"#);
        rig.commit(Some(r#"{"n":20,"theirs":1}"#), Some(99));
        assert_eq!(rig.shown(), r#"{"n":23,"theirs":1}"#);
        rig.commit(Some(r#"{"n":21}"#), Some(1));
        assert_eq!(rig.shown(), r#"{"n":23}"#);

        let mut rig = rig.restarted();
        assert_eq!(rig.shown(), r#"{"n":23}"#);
        rig.commit(Some(r#"{"n":23}"#), Some(2));
        assert_eq!(rig.shown(), r#"{"n":23}"#);
        assert_eq!(rig.replica.view().pending.patched_bytes(), 0);
    }
}

#[test]
fn a_patch_of_an_item_that_has_since_been_deleted_does_not_bring_it_back() {
    for mode in MODES {
        let mut rig = Rig::new(mode);
        rig.enqueue(add(1)).unwrap();
        rig.commit(None, None);
        assert_eq!(rig.shown(), "none");
        // A read that goes upstream must still wait for it.
        assert!(rig.replica.view().pending.touches(keys::items(&rig.ns, "tea", b"", None)));
        rig.enqueue(add(5)).unwrap();
        assert_eq!(rig.shown(), r#"{"n":5}"#);
    }
}

#[test]
fn puts_deletes_and_patches_show_in_the_order_in_which_they_were_queued() {
    let (mut rig, put) = (Rig::new(Mode::Timestamp), Put::new("stock", "tea", r#"{"n":100}"#));
    let steps: [(Write, &str); 5] = [
        (add(1).into(), r#"{"n":11}"#),
        (put.clone().into(), r#"{"n":100}"#),
        (Write::from(add(1)).and(put).and(add(2)), r#"{"n":102}"#),
        (Delete::new("stock", "tea").into(), "none"),
        (add(3).into(), r#"{"n":3}"#),
    ];
    for (write, expected) in steps {
        rig.enqueue(write).unwrap();
        assert_eq!(rig.shown(), expected);
        rig = rig.restarted();
        assert_eq!(rig.shown(), expected);
    }
}

#[test]
fn a_patch_that_fails_on_the_edge_is_refused_and_many_keep_one_value_in_memory() {
    let mut rig = Rig::new(Mode::Serial);
    let refusal = rig.enqueue(Patch::new("stock", "tea").add("n.m", 1).queued()).unwrap_err();
    assert_eq!((refusal.kind(), rig.replica.outbox.counts()), (ErrorKind::Invalid, (0, 0)));
    rig.enqueue(Write::from_iter(vec![add(1); 50])).unwrap();
    assert_eq!(rig.shown(), r#"{"n":60}"#);
    assert_eq!(rig.replica.view().pending.patched_bytes(), rig.shown().len());
}

#[test]
fn a_watcher_is_told_the_new_result_after_a_commit_and_after_a_rejection() {
    let mut rig = Rig::new(Mode::Serial);
    let watch = Watch::new("stock".parse().unwrap());
    let mut watcher = Watcher::new(watch, &Arc::new(rig.replica.view()), START).unwrap();
    let mut told = |rig: &Rig| {
        let (view, mut told) = (Arc::new(rig.replica.view()), Vec::new());
        while let Some(events) = watcher.poll(&view, &till(), START).unwrap() {
            for event in events {
                let (kind, changes) = match event {
                    Event::Pending { entry, changes } => (format!("pending {entry}"), changes),
                    Event::Undone { entry, changes, .. } => (format!("undone {entry}"), changes),
                    Event::Commit(commit) => ("commit".to_owned(), commit.changes),
                    _ => continue,
                };
                let [Change::Put { item, .. }] = &changes[..] else { panic!("{changes:?}") };
                told.push(format!("{kind} {}", String::from_utf8_lossy(&item.value)));
            }
        }
        told
    };
    rig.enqueue(add(1)).unwrap();
    assert_eq!(told(&rig), [r#"pending 1 {"n":11}"#]);
    rig.enqueue(add(2)).unwrap();
    assert_eq!(told(&rig), [r#"pending 2 {"n":13}"#]);
    rig.commit(Some(r#"{"n":20}"#), None);
    assert_eq!(told(&rig), [r#"commit {"n":20}"#, r#"pending 2 {"n":23}"#]);
    rig.replica.record_decisions(vec![(1, Err(Error::denied("no")))]);
    rig.replica.sync().unwrap();
    assert_eq!(told(&rig), [r#"undone 1 {"n":23}"#, r#"pending 2 {"n":22}"#]);
}
