//! The bytes that one put leaves on disk. They are the worked example of
//! `docs/internals/formats.md`; if this test has to change, so do that page and the format's
//! version.

use foreshore_model::codec::Encode;
use foreshore_model::{Expiry, Mode, Put, Timestamp};
use foreshore_state::{Direction, Snapshot, Table};

use super::Rig;

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[test]
fn a_put_is_stored_and_logged_as_the_manual_shows() {
    let mut rig = Rig::new();
    rig.create("ns", Mode::Timestamp, &[]);
    rig.settle();
    let put = Put::new("ns", "id", "tea").key("k").expiry(Expiry::Never);
    rig.write(put.timestamp(Timestamp::from_micros(0x0102))).unwrap();
    let batch = hex(&rig.sequencer.open.to_bytes());
    rig.settle();
    let (key, cell) = rig.view.first(Table::Item.range(), Direction::Forward).unwrap().unwrap();

    let page = include_str!("../../../../../docs/internals/formats.md");
    let shown = |name: &str| {
        let line = page.lines().find_map(|line| line.strip_prefix(name)).unwrap();
        line.replace(' ', "").replace("KEY", &hex(&key)).replace("CELL", &hex(&cell))
    };
    assert_eq!(hex(&key), shown("KEY   ="));
    assert_eq!(hex(&cell), shown("CELL  ="));
    assert_eq!(batch, [shown("BATCH ="), shown("      +"), shown("     ++")].concat());
}
