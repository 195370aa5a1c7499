//! An edge's recovery from damage to its log, with a crash or a power cut at every step.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use foreshore_edge::EdgeOptions;
use foreshore_edge::machines::WriterHandle;
use foreshore_edge_replica::DAMAGE_FOLDER;
use foreshore_model::codec::Encode;
use foreshore_model::commit::{Batch, Commit, Effect};
use foreshore_model::feed::FeedEvent;
use foreshore_model::{Position, Priority};
use foreshore_state::{Row, Table};
use futures::FutureExt;

use crate::disk::Disk;
use crate::rng::SeededRng;
use crate::rows::rows_in;
use crate::scheduler::Time;

const UNFLUSHED_ROW: &[u8] = b"a row that only the log has";

/// What an edge has after a start.
#[derive(Debug, PartialEq)]
struct Recovered {
    position: Position,
    is_position_lost: bool,
    has_copy: bool,
    outbox: Vec<Row>,
    chunks: Vec<Row>,
}

/// Damages a commit, an outbox entry and the end of the log of the edge in `folder`, in turn. Panics
/// unless a recovery that is cut short twice, first at any step, ends as an undisturbed one does and
/// reports as much. Returns the three reports.
pub fn recover_edge(folder: &Path) -> [String; 3] {
    let (rng, options) = (SeededRng::new(1), EdgeOptions::new("edge"));
    let sound = Disk::new(rng.clone(), Time::default());
    for name in ["log.redb", "state-1.redb"] {
        sound.add_file(&options.dir.join(name), fs::read(folder.join(name)).unwrap());
    }
    add_unflushed_commit(&sound, &options);
    let (_, entry) = recover(&sound, &options).0.outbox.remove(0);

    [Some(UNFLUSHED_ROW), Some(&entry[..]), None].map(|row| {
        let damaged = sound.duplicate();
        damaged.flip_in_log(&options.dir.join("log"), |bytes| match row {
            Some(row) => bytes.windows(row.len()).rposition(|it| it == row),
            None => bytes.iter().rposition(|byte| *byte != 0),
        });
        let (expected, report) = recover(&damaged.duplicate(), &options);
        for step in 1.. {
            let disk = damaged.duplicate();
            if !cut_short(&disk, &options, step) {
                break;
            }
            disk.lose_power();
            cut_short(&disk, &options, 1 + rng.below(step));
            if rng.chance(0.5) {
                disk.lose_power();
            }

            let (found, reports) = recover(&disk, &options);
            assert_eq!(found, expected, "step {step}");
            let later = reports.strip_prefix(&report);
            let is_kept = later.is_some_and(|later| !later.contains("no outbox entry was lost"));
            assert!(is_kept, "step {step}: {report:?} has become {reports:?}");
        }
        report
    })
}

fn add_unflushed_commit(disk: &Disk, options: &EdgeOptions) {
    let (writer, mut writer_loop) = WriterHandle::open(options, Arc::new(disk.boot())).unwrap();
    let replica = writer.views.borrow().replica.clone();
    let (after, time) = (replica.position, replica.time.next());
    let (key, row) = (Table::Chunk.key(b"unflushed"), Some(Bytes::from_static(UNFLUSHED_ROW)));
    let mut batch = Batch::starting(after, time);
    batch.push(Commit {
        position: Position { seq: after.seq + 1, ..after },
        time,
        author: "admin".into(),
        priority: Priority::Foreground,
        effects: vec![Effect::Row { key, row }],
    });
    let fed = writer.feed(FeedEvent::Batch(batch.to_bytes())).now_or_never();
    fed.expect("the queue is empty").unwrap();
    writer_loop.step().unwrap();
}

/// Starts the edge, and kills it at its change number `step`. False if it makes fewer.
fn cut_short(disk: &Disk, options: &EdgeOptions, step: usize) -> bool {
    disk.fail_after(Some(step));
    drop(WriterHandle::open(options, Arc::new(disk.boot())));
    let was_cut_short = disk.has_failed();
    disk.halt();
    was_cut_short
}

/// Starts the edge. Also returns its reports of damage, the oldest first.
fn recover(disk: &Disk, options: &EdgeOptions) -> (Recovered, String) {
    let (writer, _running) = WriterHandle::open(options, Arc::new(disk.boot())).unwrap();
    let view = writer.views.borrow().clone();
    let recovered = Recovered {
        position: view.position(),
        is_position_lost: writer.status.borrow().is_position_lost,
        has_copy: view.held.is_some(),
        outbox: rows_in(&view.snapshot, Table::Outbox.range()),
        chunks: rows_in(&view.snapshot, Table::Chunk.range()),
    };
    let reports = disk.read_files(&options.dir.join(DAMAGE_FOLDER)).concat();
    (recovered, String::from_utf8(reports).unwrap())
}
