use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io::Cursor;
use std::path::Path;
use std::rc::Rc;

use bytes::Bytes;
use foreshore::{Format, Mode, Namespace, Op, Position, Put, Timestamp, Value};
use foreshore_files::{Notify, Options, Reader, Source};

use super::*;
use crate::transfer::batches::Batching;

/// Keeps what it is sent, unless the id says otherwise.
#[derive(Default)]
struct Node {
    items: RefCell<BTreeMap<String, Bytes>>,
    writes: Cell<usize>,
    in_flight: Cell<usize>,
    most_in_flight: Cell<usize>,
}

impl Node {
    async fn write(&self, write: Write) -> Result<Receipt> {
        write.validate()?;
        self.in_flight.set(self.in_flight.get() + 1);
        self.most_in_flight.set(self.most_in_flight.get().max(self.in_flight.get()));
        // The first write is slow, so that a second would overtake it if it were sent.
        if self.writes.replace(self.writes.get() + 1) == 0 {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        self.in_flight.set(self.in_flight.get() - 1);
        let outcome = |op| match op {
            Op::Put(Put { id, value: Value::Inline(value), .. }) => match id.as_str() {
                "lost" => Err(Error::outcome_unknown("no answer")),
                "denied" => Ok(Outcome::Rejected(Error::denied("outside the grant"))),
                "busy" => Ok(Outcome::Rejected(Error::unavailable("the outbox is full"))),
                "old" => Ok(Outcome::Superseded(Timestamp::MAX)),
                _ => {
                    self.items.borrow_mut().insert(id, value);
                    Ok(Outcome::Applied(Timestamp::MAX))
                }
            },
            other => panic!("unexpected {other:?}"),
        };
        let outcomes = write.ops.into_iter().map(outcome).collect::<Result<_>>()?;
        Ok(Receipt { position: Position::ORIGIN, version: None, outcomes, entry: None })
    }

    async fn import(&self, file: impl Into<Vec<u8>>, rejects: Option<&Path>) -> Result<Stats> {
        let file = Cursor::new(file.into());
        let open = || {
            let namespace = Namespace::new("ns", Mode::Serial, Format::Json, 0);
            let options =
                Options { id: vec!["id".into()], allow_repeats: true, ..Options::default() };
            Reader::open(Source::pipe(file), &namespace, &options, &(Rc::new(drop) as Notify))
        };
        let batching = Batching { rate: None, collect_rejects: rejects.is_some() };
        let (batches, checked) = Batches::start(open, batching).await?;
        let rejects = rejects.map(|path| Rejects::create(path, checked.preamble).unwrap());
        let write = async |write| self.write(write).await;
        Load::new(None, rejects, self).run(batches, write, std::future::pending()).await
    }
}

impl Observer for Node {
    fn note(&self, _: &str) {}
    fn advanced(&self, _: &Stats, _: u64) {}
}

#[tokio::test]
async fn the_last_row_for_an_item_wins_across_batches() {
    let rows: String = (0..3_000).map(|row| format!("{},{row}\n", row % 1_000)).collect();
    let node = Node::default();
    let stats = node.import(format!("id,n\n{rows}"), None).await.unwrap();
    assert_eq!((stats.rows, stats.applied), (3_000, 3_000));
    assert_eq!(node.items.borrow()["7"], r#"{"id":"7","n":2007}"#);
    assert_eq!(node.most_in_flight.get(), 1);
}

#[tokio::test]
async fn a_bad_row_stops_the_import_with_all_before_it_written() {
    let rows: String = (0..2_500).map(|row| format!("{row},x\n")).collect();
    let node = Node::default();
    let error = node.import(format!("id,n\n{rows}a,b,c\nlater,x\n"), None).await.unwrap_err();
    assert!(error.message().starts_with("line 2502: the row has 3 cells"), "{error}");
    assert!(error.message().contains("committed: 2500 rows, up to line 2501."), "{error}");
    assert_eq!(node.items.borrow().len(), 2_500);
}

#[tokio::test]
async fn a_row_that_the_node_refuses_is_reported_with_those_written_around_it() {
    let error = Node::default().import("id\na\ndenied\nb\nc\nd,e\n", None).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Denied);
    assert!(error.message().starts_with("line 3: outside the grant"), "{error}");
    assert!(error.message().contains("1 row, up to line 2, and 2 further on"), "{error}");
}

#[tokio::test]
async fn an_unanswered_write_is_not_called_uncommitted() {
    let error = Node::default().import("id\na\nlost\n", None).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutcomeUnknown);
    assert!(error.message().contains("2 rows got no answer"), "{error}");
}

#[tokio::test]
async fn rejected_rows_can_be_corrected_and_imported() {
    let folder = tempfile::tempdir().unwrap();
    let (path, reasons) = (folder.path().join("bad.csv"), folder.path().join("bad.csv.reasons"));
    let node = Node::default();
    let file = "Stock\r\nid;n\r\na;1\r\ndenied;2\r\nb;\"3\r\nold;4\r\n;5\r\nc;6\r\n";
    let stats = node.import(file, Some(&path)).await.unwrap();
    assert_eq!(
        stats.to_string(),
        "6 rows: 2 applied, 1 superseded, 0 queued, 3 rejected; 0 repeated"
    );

    let rows = std::fs::read_to_string(&path).unwrap();
    assert_eq!(rows, "id;n\ndenied;2\nb;\"3\n;5\n");
    let causes = std::fs::read_to_string(&reasons).unwrap();
    assert_eq!(
        causes.lines().map(|line| &line[..6]).collect::<Vec<_>>(),
        ["line 4", "line 5", "line 7"]
    );

    let corrected = rows.replace("denied", "d").replace('"', "").replace("\n;", "\ne;");
    assert_eq!(node.import(corrected, Some(&path)).await.unwrap().applied, 3);
    assert_eq!(node.items.borrow()["b"], r#"{"id":"b","n":3}"#);
    assert!(std::fs::read(&path).unwrap().is_empty() && !reasons.exists());
}

#[tokio::test]
async fn a_busy_node_stops_the_import_instead_of_filling_the_rejects() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("bad.csv");
    let error = Node::default().import("id\nbusy\n", Some(&path)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(std::fs::read(&path).unwrap().is_empty());
}
