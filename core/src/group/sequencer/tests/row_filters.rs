//! Queued writes by an author whose grant has a row filter.

use std::time::Duration;

use foreshore_model::catalog::Member;
use foreshore_model::{ErrorKind, Grant, Mode, Outcome, Put, Role, Scope, Timestamp, Write};

use super::{Rig, START};

#[test]
fn a_repeat_is_still_applied_after_its_item_has_left_the_filter() {
    let grant = Grant::default().write_where(Scope::new("n", ""), "owner = 'ann'");
    let ann = Member::new("ann".to_owned(), Role::Client, grant, String::new());
    let deliver = |rig: &mut Rig, stamp: Timestamp| {
        let mut write = Write::from(Put::new("n", "note", r#"{"owner":"ann"}"#));
        write.stamps = vec![stamp];
        rig.sequencer.write(&ann, &write, (None, false)).map(|receipt| receipt.outcomes)
    };
    let mut rig = Rig::new();
    rig.create("n", Mode::Timestamp, &[]);
    assert_eq!(deliver(&mut rig, START).unwrap(), [Outcome::Applied(START)]);

    rig.wait(Duration::from_hours(1));
    rig.write(Put::new("n", "note", r#"{"owner":"bob"}"#)).unwrap();
    rig.restart();
    assert_eq!(deliver(&mut rig, START).unwrap(), [Outcome::Applied(START)]);
    assert_eq!(deliver(&mut rig, START.next()).unwrap_err().kind(), ErrorKind::Denied);

    rig.drop_namespace("n");
    rig.create("n", Mode::Timestamp, &[]);
    deliver(&mut rig, START).unwrap();
    let reader = rig.sequencer.reader();
    assert!(reader.get(reader.catalog.namespace("n").unwrap(), "note", b"").unwrap().is_some());
}
