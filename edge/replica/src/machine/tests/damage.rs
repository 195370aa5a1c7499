//! Damage to the log's files, found at a start or while the edge runs.

use std::collections::BTreeSet;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use foreshore_model::ErrorKind;

use super::*;
use crate::{DAMAGE_FOLDER, rows_after};

impl Memory {
    fn segments(&self) -> Vec<PathBuf> {
        let files = fs::read_dir(self.dir.path().join(log::FOLDER)).unwrap();
        let paths = files.map(|file| file.unwrap().path());
        Vec::from_iter(BTreeSet::from_iter(paths.filter(|path| path.extension().is_some())))
    }

    /// Flips a bit where the log has `text`.
    fn damage(&self, text: &str) {
        let mut places = self.segments().into_iter().filter_map(|path| {
            let bytes = fs::read(&path).unwrap();
            Some((path, bytes.windows(text.len()).position(|it| it == text.as_bytes())?))
        });
        let (path, offset) = places.next_back().unwrap();
        let file = fs::File::options().write(true).open(path).unwrap();
        file.write_all_at(&[text.as_bytes()[0] ^ 1], offset as u64).unwrap();
    }

    fn report(&self) -> String {
        let files = fs::read_dir(self.dir.path().join(DAMAGE_FOLDER)).into_iter().flatten();
        files.map(|file| fs::read_to_string(file.unwrap().path()).unwrap()).collect()
    }
}

fn waiting(replica: &TestReplica) -> Vec<u64> {
    let view = replica.view();
    rows_after(&view.snapshot, Table::Outbox, 0).map(|row| row.unwrap().0).collect()
}

/// Entry 1 has been rejected, entries 2 to 4 wait, and of two commits one has been flushed.
fn busy_edge(storage: &Memory) -> TestReplica {
    let mut replica = with_notes(storage);
    commit(&mut replica, "a", "flushed row");
    replica.sync().unwrap();
    replica.state.flush_now(&replica.log, Duration::ZERO).unwrap();
    for nonce in 1..=4 {
        enqueue(&mut replica, nonce).unwrap();
        if nonce == 2 {
            replica.record_decisions(vec![(1, Err(Error::denied("no")))]);
            commit(&mut replica, "b", "unflushed row");
        }
        replica.sync().unwrap();
    }
    replica
}

#[test]
fn damage_anywhere_in_the_log_is_reported_and_costs_only_what_it_touches() {
    let sound = Memory::default();
    let shown = busy_edge(&sound).replica.position;
    let [segment] = &sound.segments()[..] else { panic!("the log is small") };
    let bytes = fs::read(segment).unwrap();
    let mut seen = BTreeSet::new();
    for offset in (0..=bytes.iter().rposition(|byte| *byte != 0).unwrap()).step_by(23) {
        let (storage, mut bytes) = (sound.duplicate(), bytes.clone());
        bytes[offset] ^= 4;
        fs::write(&storage.segments()[0], bytes).unwrap();
        drop(open(&storage));
        let report = storage.report();
        assert!(report.contains(storage.dir.path().to_str().unwrap()), "{offset}: {report}");

        // The second start finds no damage.
        let mut replica = open(&storage);
        assert_eq!(storage.report(), report);
        let is_named = |entry: &u64| report.contains(&format!("lost outbox entries: {entry}\n"));
        let (lost, kept): (Vec<_>, Vec<_>) = (2..=4).partition(is_named);
        assert_eq!(waiting(&replica), kept, "{offset}: {report}");
        assert_eq!(replica.status.rejected == 0, report.contains("the rejected list"));
        for nonce in kept {
            let repeat = enqueue(&mut replica, nonce).map_err(|error| error.kind());
            assert!([Ok(nonce), Err(ErrorKind::OutcomeUnknown)].contains(&repeat), "{repeat:?}");
            seen.extend(repeat.is_err().then_some("outcome"));
        }
        let (view, is_position_lost) = (replica.view(), replica.status.is_position_lost);
        assert_eq!(view.held.is_none(), report.contains("commits were lost"));
        assert!(view.position() == shown || is_position_lost && view.held.is_none());
        if view.held.is_some() {
            assert_eq!(row(&replica, "b"), Ok("unflushed row".into()));
        }
        seen.extend(lost.first().map(|_| "entry"));
        seen.insert(view.held.map_or(if is_position_lost { "end" } else { "commit" }, |_| "other"));
    }
    assert_eq!(Vec::from_iter(seen), ["commit", "end", "entry", "other", "outcome"]);
}

#[test]
fn an_edge_that_lost_the_end_of_its_log_follows_only_from_the_cores_head() {
    let storage = Memory::default();
    drop(busy_edge(&storage));
    let segment = &storage.segments()[0];
    let bytes = fs::read(segment).unwrap();
    fs::write(segment, &bytes[..bytes.windows(7).position(|it| it == b"entry 4").unwrap()])
        .unwrap();

    drop(open(&storage));
    let mut replica = open(&storage);
    assert!(storage.report().contains("outbox entries may be lost after entry 3"));
    assert_eq!((waiting(&replica), replica.status.is_position_lost), (vec![2, 3], true));
    assert!(replica.log.meta.last_entry >= 4, "the lost entry's number is used again");
    assert_eq!(replica.view().held, None);
    let head = Position { seq: 9, ..Position::ORIGIN };
    replica.restore_position(head).unwrap();
    assert_eq!(open(&storage).end_feed(Scopes::all()).held.unwrap().0, head);
}

#[test]
fn a_missing_log_is_not_taken_for_a_new_one() {
    let storage = Memory::default();
    drop(busy_edge(&storage));
    fs::remove_dir_all(storage.dir.path().join(log::FOLDER)).unwrap();
    let replica = open(&storage);
    assert!(storage.report().contains("files are missing"));
    assert!(replica.view().held.is_none() && replica.status.is_position_lost);
}

#[test]
fn a_log_that_is_older_than_the_state_file_is_known_to_have_lost_its_end() {
    let storage = Memory::default();
    let mut replica = busy_edge(&storage);
    let older = Memory { files: storage.files.clone(), ..storage.duplicate() };
    commit(&mut replica, "c", "later");
    replica.sync().unwrap();
    replica.state.flush_now(&replica.log, Duration::ZERO).unwrap();

    let replica = open(&older);
    assert!(older.report().contains("not of the same time"));
    assert_eq!((waiting(&replica), replica.status.is_position_lost), (vec![2, 3, 4], true));
}

#[test]
fn an_entry_that_is_damaged_under_a_running_edge_is_undone_and_the_rest_are_delivered() {
    let storage = Memory::default();
    let mut replica = busy_edge(&storage);
    replica.log.release_memory();
    storage.damage("entry 3");
    let mut sender = OutboxSender::default();
    assert!(sender.next_batch(&replica.view(), 1 << 20).is_err());

    replica.sync().unwrap();
    assert!(storage.report().contains("lost outbox entries: 3\n"));
    assert_eq!(sender.next_batch(&replica.view(), 1 << 20).unwrap().unwrap().entries, [2, 4]);
    assert_eq!(row(&replica, "b"), Ok("unflushed row".into()));
    replica.record_decisions(vec![(2, Err(Error::denied("no")))]);
    replica.sync().unwrap();
    let pending = replica.view().pending;
    assert_eq!((pending.span(), pending.position().undone), (Some(4..=4), 3));
    assert_eq!(waiting(&open(&storage)), [4]);
}

#[test]
fn an_entry_that_is_damaged_on_disk_and_still_in_memory_is_saved() {
    let storage = Memory::default();
    let mut replica = busy_edge(&storage);
    storage.damage("entry 3");
    let log = &replica.log.reader().synced;
    assert!(log.scan(log.start(), 1 << 10).any(|record| record.is_err()));
    replica.sync().unwrap();
    assert!(storage.report().contains("no outbox entry was lost"));
    assert_eq!(waiting(&open(&storage)), [2, 3, 4]);
}

#[test]
fn a_rejected_entry_that_is_lost_as_a_dismissed_one_comes_back_is_reported() {
    let storage = Memory::default();
    let mut replica = busy_edge(&storage);
    let start = replica.log.end();
    replica.record_decisions(vec![(2, Err(Error::denied("no")))]);
    replica.dismiss(Some(1), false, None, || 0).unwrap();
    replica.sync().unwrap();
    let end = replica.log.end();
    replica.log.sync().unwrap();
    let file = fs::File::options().write(true).open(&storage.segments()[0]).unwrap();
    let offset = start - replica.log.reader().synced.start();
    file.write_all_at(&vec![0; (end - start) as usize], offset).unwrap();

    assert_eq!(waiting(&open(&storage)), [3, 4]);
    assert!(
        storage.report().contains("the rejected list has changed: it had 1 entries, and has 1")
    );
}

#[test]
fn a_commit_that_is_damaged_before_its_flush_is_never_read_and_costs_a_copy() {
    let storage = Memory::default();
    let mut replica = busy_edge(&storage);
    let shown = replica.replica.position;
    replica.log.release_memory();
    storage.damage("unflushed row");
    assert!(row(&replica, "b").unwrap_err().message().contains(".log is corrupt"));

    replica.sync().unwrap();
    assert!(replica.status.is_damaged && storage.report().contains("commits were lost"));
    commit(&mut replica, "c", "ignored");
    assert_eq!((replica.view().held, waiting(&replica)), (None, vec![2, 3, 4]));
    assert_eq!(replica.end_feed(Scopes::all()).held, Some((shown, ReplicationFilter::default())));
}

#[test]
fn a_repeat_is_refused_once_the_outcome_file_is_lost() {
    let storage = Memory::default();
    let mut replica = with_notes(&storage);
    (1..=500).for_each(|nonce| _ = enqueue(&mut replica, nonce).unwrap());
    replica.sync().and_then(|()| replica.flush()).unwrap();
    storage.remove_outcomes().unwrap();

    let mut replica = open(&storage);
    assert!(storage.report().contains("the outcome file"));
    assert_eq!(enqueue(&mut replica, 1).unwrap_err().kind(), ErrorKind::OutcomeUnknown);
    assert_eq!(enqueue(&mut replica, 501), Ok(501));
}

#[test]
fn damage_that_stops_the_correction_of_stamps_hides_no_pending_write() {
    let storage = Memory::default();
    let mut replica = with_notes(&storage);
    let (right, ahead) = (replica.time, START + Duration::from_hours(24));
    replica.set_time(Time { now: ahead, ..right });
    for id in ["a", "b", "c"] {
        replica.enqueue(&till(), &[], &Put::new("notes", id, "pending").into(), || 0).unwrap();
    }
    replica.set_time(right);
    let notes = replica.replica.catalog.namespace("notes").unwrap();
    let key = foreshore_state::keys::item(notes, "b", b"");
    commit_row(&mut replica, key, "unreadable row");
    replica.sync().unwrap();
    replica.log.release_memory();
    storage.damage("unreadable row");

    assert!(replica.correct_stamps().unwrap_err().message().contains(".log is corrupt"));
    let pending = replica.view().pending;
    assert_eq!([1, 2, 3].map(|entry| pending.effects_of(entry).len()), [1; 3]);
    assert_eq!(replica.outbox.stamped_after(ahead.previous()), [2, 3]);
}
