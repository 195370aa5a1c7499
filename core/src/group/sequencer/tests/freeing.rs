//! The chunks of large values stay while anyone may want them, and no longer.

use std::time::Duration;

use bytes::Bytes;
use foreshore_model::{Delete, DeleteRange, ErrorKind, LargeValue, Mode, Put, UploadId, Value};
use foreshore_state::Table;
use foreshore_state::conformance::seeded;
use proptest::prelude::*;

use super::Rig;

/// Longer than an upload may be left alone, and than a replaced value is kept.
const LONG_ENOUGH: Duration = Duration::from_mins(11);

fn rig(mode: Mode) -> Rig {
    let mut rig = Rig::new();
    rig.create("n", mode, &[]);
    rig
}

/// The node checks lengths and digests before it seals, so here one short chunk will do.
fn stage(rig: &mut Rig, number: u64) -> LargeValue {
    let (upload, bytes) = (UploadId(number), Bytes::from(number.to_string()));
    rig.transact(|txn| txn.put_chunk("n", "r", upload, 0, bytes.clone())).unwrap();
    LargeValue { upload, len: bytes.len() as u64, digest: bytes }
}

fn upload(rig: &mut Rig, number: u64) -> Put {
    let value = stage(rig, number);
    let ns = rig.sequencer.reader().catalog.namespace("n").unwrap().clone();
    rig.transact(|txn| txn.finish_upload(&ns, "r", value.clone())).unwrap();
    Put { value: Value::Large(value), ..Put::new("n", "r", "") }
}

fn chunks_after(rig: &mut Rig, time: Duration) -> usize {
    rig.wait(time);
    rig.compact();
    rig.rows(Table::Chunk)
}

#[test]
fn an_abandoned_upload_is_freed_and_cannot_be_used() {
    let mut rig = rig(Mode::Serial);
    stage(&mut rig, 1);
    let sealed = upload(&mut rig, 2);
    rig.restart();
    assert_eq!(chunks_after(&mut rig, Duration::from_mins(9)), 2);
    assert_eq!(chunks_after(&mut rig, Duration::from_mins(2)), 0);
    assert_eq!(rig.rows(Table::Upload), 0);
    assert_eq!(rig.write(sealed).unwrap_err().kind(), ErrorKind::Invalid);
}

#[test]
fn a_slow_upload_lasts_as_long_as_chunks_keep_coming() {
    let mut rig = rig(Mode::Serial);
    for index in 0..3 {
        rig.transact(|txn| txn.put_chunk("n", "r", UploadId(1), index, "piece".into())).unwrap();
        assert_eq!(chunks_after(&mut rig, Duration::from_mins(9)), index as usize + 1);
    }
}

#[test]
fn a_replaced_value_stays_a_while_for_those_still_reading_it() {
    let mut rig = rig(Mode::Serial);
    let put = upload(&mut rig, 1);
    rig.write(put).unwrap();
    assert_eq!(chunks_after(&mut rig, LONG_ENOUGH), 1);
    rig.write(Put::new("n", "r", "small")).unwrap();
    assert_eq!(chunks_after(&mut rig, Duration::from_mins(9)), 1);
    assert_eq!(chunks_after(&mut rig, Duration::from_mins(2)), 0);
}

#[test]
fn on_a_full_disk_a_delete_logs_no_copy_and_frees_a_large_value_at_once() {
    let mut rig = rig(Mode::Serial);
    let large = upload(&mut rig, 1);
    rig.write(large).unwrap();
    rig.write(Put::new("n", "small", vec![7; 16 << 10])).unwrap();
    rig.settle();

    rig.sequencer.set_disk_space(Err(foreshore_model::Error::unavailable("full")));
    for id in ["r", "small"] {
        rig.write(Delete::new("n", id)).unwrap();
    }
    assert!(rig.sequencer.open.weight() < 1 << 10);
    assert_eq!(chunks_after(&mut rig, Duration::from_secs(1)), 0);
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Abandon,
    Put { expires: bool, outdated: bool },
    Overwrite,
    Delete,
    DeleteRecord,
    Recreate,
    Sweep { minutes: u64 },
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        2 => Just(Step::Abandon),
        8 => any::<(bool, bool)>().prop_map(|(expires, outdated)| Step::Put { expires, outdated }),
        2 => Just(Step::Overwrite),
        2 => Just(Step::Delete),
        2 => Just(Step::DeleteRecord),
        1 => Just(Step::Recreate),
        5 => (0..12u64).prop_map(|minutes| Step::Sweep { minutes }),
    ]
}

/// Reads every large value that is visible, and says how many there are.
fn readable(rig: &Rig) -> usize {
    let reader = rig.sequencer.reader();
    let mut items = rig.items("n");
    items.retain(|item| item.large.is_some());
    for item in &mut items {
        let expected = item.large.clone().unwrap().digest;
        reader.load(reader.catalog.namespace("n").unwrap(), item).unwrap();
        assert_eq!(item.value, expected);
    }
    items.len()
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn chunks_outlast_their_item_and_then_go(
        mode in prop::sample::select(vec![Mode::Serial, Mode::Timestamp]),
        steps in prop::collection::vec((step(), "[ab]"), 1..30),
    ) {
        let mut rig = rig(mode);
        for ((step, key), number) in steps.into_iter().zip(1..) {
            match step {
                Step::Abandon => _ = stage(&mut rig, number),
                Step::Put { expires, outdated } => {
                    let mut put = upload(&mut rig, number).key(key);
                    put = if expires { put.ttl(Duration::from_secs(90)) } else { put };
                    put.timestamp = (outdated && mode == Mode::Timestamp).then_some(super::START);
                    rig.write(put).unwrap();
                }
                Step::Overwrite => _ = rig.write(Put::new("n", "r", "small").key(key)).unwrap(),
                Step::Delete => _ = rig.write(Delete::new("n", "r").key(key)).unwrap(),
                Step::DeleteRecord => _ = rig.write(DeleteRange::record("n", "r")).unwrap(),
                Step::Recreate => {
                    rig.drop_namespace("n");
                    rig.create("n", mode, &[]);
                }
                Step::Sweep { minutes } => _ = chunks_after(&mut rig, Duration::from_mins(minutes)),
            }
            readable(&rig);
        }
        // What the first sweep finds hidden or expired has its grace from then on.
        chunks_after(&mut rig, LONG_ENOUGH);
        prop_assert_eq!(chunks_after(&mut rig, LONG_ENOUGH), readable(&rig));
        prop_assert_eq!(rig.rows(Table::Upload), 0);
    }
}
