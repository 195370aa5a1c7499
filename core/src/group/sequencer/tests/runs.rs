//! Writes that are decided together, as one job.

use foreshore_model::session::SessionId;
use foreshore_model::{Delete, ErrorKind};
use foreshore_server::Attempt;

use super::*;
use crate::group::requests::writes::decide_run;

/// The request with this number in a session.
fn numbered(session: u64, number: u32, write: impl Into<Write>) -> Attempt {
    let request = Some(SessionId { created: START, nonce: session << 32 }.request(number));
    Attempt { write: Write { request, ..write.into() }, heard: Some(0), is_repeat: false }
}

#[test]
fn each_write_of_a_run_is_a_commit_of_its_own_and_fails_alone() {
    let mut rig = Rig::new();
    rig.create("stock", Mode::Serial, &[]);
    let put = |id, value| Put::new("stock", id, value).if_absent();
    let run = [put("tea", "1"), put("tea", "2"), put("jam", "3")];
    let run = Vec::from_iter((0..).zip(run).map(|(number, put)| numbered(1, number, put)));
    let decided = decide_run(&mut rig.sequencer, &administrator(), run.iter());
    let [Ok(first), Err(second), Ok(third)] = &decided[..] else { panic!("{decided:?}") };
    assert_eq!(second.kind(), ErrorKind::ConditionFailed);
    assert_eq!(third.position.seq, first.position.seq + 1);
    assert_eq!(Vec::from_iter(rig.items("stock").into_iter().map(|it| it.value)), ["3", "1"]);
}

#[test]
fn sessions_that_take_turns_or_share_an_id_each_keep_their_own_outcomes() {
    let mut rig = Rig::new();
    rig.create("stock", Mode::Serial, &[]);
    let put = |n: u32| numbered((n % 3).into(), n / 3, Put::new("stock", "tea", n.to_string()));
    let run = Vec::from_iter((0..9).map(put));
    let authors = [administrator(), Member { name: "other".into(), ..administrator() }];
    let decide_all = |rig: &mut Rig| {
        let by = |author| decide_run(&mut rig.sequencer, author, run.iter());
        Vec::from_iter(authors.iter().flat_map(by).map(|it| it.unwrap().position.seq))
    };
    let first = decide_all(&mut rig);
    assert_eq!(first, Vec::from_iter(first[0]..first[0] + 18));
    for step in [|_: &mut Rig| {}, Rig::settle, Rig::restart] {
        step(&mut rig);
        assert_eq!(decide_all(&mut rig), first);
    }
}

#[test]
fn a_run_that_replaces_large_values_is_cut_short() {
    let mut rig = Rig::new();
    rig.create("stock", Mode::Serial, &[]);
    for n in 0..8 {
        rig.write(Put::new("stock", n.to_string(), vec![0; 300 << 10])).unwrap();
    }
    rig.settle();
    let run = Vec::from_iter((0..8).map(|n| numbered(1, n, Delete::new("stock", n.to_string()))));
    assert_eq!(decide_run(&mut rig.sequencer, &administrator(), run.iter()).len(), 2);
    assert_eq!(rig.items("stock").len(), 6);
}
