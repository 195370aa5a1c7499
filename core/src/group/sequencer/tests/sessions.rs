//! Requests that are numbered in sessions, and the quotas of stored outcomes.

use bytes::Bytes;
use foreshore_engine::{IdempotencyKey, forget_lost_commits};
use foreshore_model::session::{SessionId, WINDOW};
use foreshore_model::{Call, CallResult, Delete, ErrorKind, Position, RequestId, limits};
use foreshore_state::outcomes;

use super::*;

const SESSION: SessionId = SessionId { created: START, nonce: 7 << 32 };
/// From the open batch, from the stored rows, and with nothing left in memory.
const STAGES: [fn(&mut Rig); 3] = [|_| {}, Rig::settle, Rig::restart];

fn rig() -> Rig {
    let mut rig = Rig::new();
    rig.create("n", Mode::Serial, &[]);
    rig.create("stamped", Mode::Timestamp, &[]);
    rig.settle();
    rig
}

fn numbered(number: u32, write: impl Into<Write>) -> Write {
    Write { request: Some(SESSION.request(number)), ..write.into() }
}

fn put(number: u32) -> Write {
    numbered(number, Put::new("n", "a", number.to_string()))
}

fn other_member() -> Member {
    Member { name: "other".into(), ..administrator() }
}

impl Rig {
    fn attempt(&mut self, write: &Write, heard: Option<u32>) -> Result<Receipt> {
        self.sequencer.write(&administrator(), write, (heard, false))
    }

    fn call(&mut self, number: u32, heard: u32, result: &Bytes) -> Result<CallResult> {
        let call = Call { request: Some(SESSION.request(number)), ..Call::new("p", "f", "0") };
        let key = IdempotencyKey::for_call("admin", &call).unwrap().numbered(Some(heard));
        self.transact(|txn| txn.run_idempotent(Some(&key), |_| Ok(result.clone())))
    }

    fn outcome_bytes(&mut self) -> u64 {
        self.settle();
        let rows = self.view.scan(Table::Outcome.range(), Direction::Forward).map(Result::unwrap);
        rows.map(|(key, row)| (key.len() + row.len()) as u64).sum()
    }

    fn quota_used(&mut self, request: &RequestId) -> u64 {
        self.settle();
        let key = IdempotencyKey::new("admin", request, &());
        key.quota(&self.view.snapshot, self.clock).unwrap().used
    }
}

#[test]
fn a_batch_writes_its_session_once_and_the_row_keeps_only_what_is_unheard() {
    let mut rig = rig();
    for number in 0..5_000 {
        rig.attempt(&put(number), Some(number.saturating_sub(255))).unwrap();
        if number % 100 == 99 {
            rig.propose();
            let written = rig.proposed[0].effects().filter(|it| Table::Outcome.holds(it.key()));
            assert!(written.count() <= 2, "the session and its quota");
            assert!(rig.outcome_bytes() < 1_000);
        }
    }
}

#[test]
fn a_batch_is_measured_with_the_full_rows_that_its_small_requests_rewrite() {
    let (mut rig, result, last) = (rig(), Bytes::from(vec![b'1'; 64]), WINDOW as u32 - 1);
    for number in 0..last - 1 {
        rig.call(number, 0, &result).unwrap();
    }
    for (number, stage) in [(last - 1, STAGES[1]), (last, STAGES[2])] {
        stage(&mut rig);
        rig.call(number, 0, &result).unwrap();
        let measured = rig.sequencer.open_bytes();
        rig.propose();
        assert!((60_000..=measured).contains(&rig.proposed[0].to_bytes().len()), "{measured}");
    }
}

#[test]
fn a_repeat_gets_the_first_outcome_whichever_attempts_come_numbered() {
    let several = || Write::from_iter((0..50).map(|n| Put::new("n", n.to_string(), "")));
    let writes = [put(0), numbered(1, Delete::new("n", "absent")), numbered(2, several())];
    for (first_heard, then_heard) in [(Some(0), Some(0)), (Some(0), None), (None, Some(0))] {
        let mut rig = rig();
        // The session is in memory before any attempt gets a row of its own.
        rig.attempt(&put(9), Some(0)).unwrap();
        let first = writes.each_ref().map(|write| rig.attempt(write, first_heard).unwrap());
        for stage in STAGES {
            stage(&mut rig);
            assert_eq!(writes.each_ref().map(|it| rig.attempt(it, then_heard).unwrap()), first);
        }
    }
}

#[test]
fn a_stray_attempt_at_a_request_that_was_heard_is_not_run() {
    let mut rig = rig();
    rig.attempt(&put(0), Some(0)).unwrap();
    rig.attempt(&put(1), Some(1)).unwrap();
    for stage in STAGES {
        stage(&mut rig);
        for heard in [Some(0), None] {
            assert_eq!(rig.attempt(&put(0), heard).unwrap_err().kind(), ErrorKind::OutcomeUnknown);
        }
    }
    rig.wait(2 * limits::GENERATED_ID_WINDOW);
    rig.write(Put::new("n", "b", "")).unwrap();
    rig.restart();
    assert_eq!(rig.outcome_bytes(), 0);
    assert_eq!(rig.attempt(&put(1), Some(1)).unwrap_err().kind(), ErrorKind::OutcomeUnknown);
    assert_eq!(rig.items("n")[0].value, "1");
}

#[test]
fn a_queued_write_takes_effect_though_its_client_has_heard_that_it_was_queued() {
    let mut rig = rig();
    rig.attempt(&put(1), Some(1)).unwrap();
    let queued = Write { stamps: vec![START], ..numbered(0, Put::new("stamped", "a", "1")) };
    assert!(rig.attempt(&queued, None).unwrap().version.is_some());

    // One that was also sent to the core, after a lost reply, is a repeat.
    let direct = numbered(2, Put::new("stamped", "a", "2"));
    let first = rig.attempt(&direct, Some(2)).unwrap();
    let queued = Write { stamps: vec![START + Duration::from_secs(1)], ..direct };
    assert_eq!(rig.attempt(&queued, None).unwrap(), first);
}

#[test]
fn a_refused_repeat_stays_refused() {
    let (mut rig, create) = (rig(), numbered(1, Put::new("n", "a", "1").if_absent()));
    rig.attempt(&put(0), Some(0)).unwrap();
    let refusal = rig.sequencer.write(&administrator(), &create, (Some(1), true)).unwrap_err();
    rig.write(Delete::new("n", "a")).unwrap();
    for stage in STAGES {
        stage(&mut rig);
        assert_eq!(rig.attempt(&create, Some(1)), Err(refusal.clone()));
    }
}

#[test]
fn another_member_cannot_read_or_advance_a_session() {
    let mut rig = rig();
    let first = rig.attempt(&put(0), Some(0)).unwrap();
    for number in [0, 5] {
        let theirs = rig.sequencer.write(&other_member(), &put(number), (Some(number), false));
        assert!(theirs.unwrap().position.seq > first.position.seq);
    }
    assert_eq!(rig.attempt(&put(0), Some(0)).unwrap(), first);
    assert!(rig.attempt(&put(1), Some(0)).is_ok());
}

#[test]
fn a_request_that_thousands_pass_runs_once_and_the_row_keeps_its_bound() {
    let (mut rig, passing) = (rig(), 1..3 * WINDOW as u32);
    let first = Vec::from_iter(passing.clone().map(|n| rig.attempt(&put(n), Some(0)).unwrap()));
    let late = rig.attempt(&put(0), Some(0)).unwrap();
    rig.restart();
    assert_eq!(rig.attempt(&put(0), Some(0)).unwrap(), late);
    assert!(passing.map(|n| rig.attempt(&put(n), Some(0)).unwrap()).eq(first));
    let row = rig.view.get(&outcomes::session_key("admin", SESSION)).unwrap().unwrap();
    assert!(row.len() < 5 * WINDOW, "{}", row.len());
}

#[test]
fn a_large_result_is_written_once_counted_and_freed_when_heard() {
    let (mut rig, large, small) = (rig(), Bytes::from(vec![b'1'; 1 << 20]), Bytes::from("1"));
    let first = [rig.call(0, 0, &large).unwrap(), rig.call(1, 0, &small).unwrap()];
    rig.settle();
    rig.call(2, 0, &small).unwrap();
    rig.propose();
    assert!(rig.proposed[0].weight() < 1_000);
    rig.restart();
    assert_eq!([0, 1].map(|number| rig.call(number, 0, &Bytes::new()).unwrap()), first);
    assert!(rig.outcome_bytes() <= rig.quota_used(&SESSION.request(0)));

    rig.call(3, 3, &small).unwrap();
    assert!(rig.outcome_bytes() < 200 && rig.quota_used(&SESSION.request(0)) < 200);
}

#[test]
fn a_member_at_its_quota_is_refused_until_the_next_period_and_loses_nothing() {
    let (minute, day) = (Duration::from_mins(1), Duration::from_hours(24));
    let generated: fn(Timestamp, u64) -> RequestId =
        |created, nonce| RequestId::Generated { created, nonce };
    let named: fn(Timestamp, u64) -> RequestId = |_, nonce| RequestId::Named(nonce.to_string());
    let kinds = [
        (generated, Some(0), limits::OUTCOME_BYTES_A_MINUTE, minute),
        (generated, None, limits::OUTCOME_BYTES_A_MINUTE, minute),
        (named, None, limits::OUTCOME_BYTES_A_DAY, day),
    ];
    for (id, heard, quota, period) in kinds {
        let write = |time, nonce| Write { request: Some(id(time, nonce)), ..put(0) };
        let (mut rig, key) = (rig(), outcomes::quota_key("admin", &id(START, 0), START));
        rig.transact(|txn| txn.set_row(key, Some((quota - 1).to_bytes()))).unwrap();
        let last = rig.attempt(&write(START, 0), heard).unwrap();
        for stage in STAGES {
            stage(&mut rig);
            let refusal = rig.attempt(&write(START, 1), heard).unwrap_err();
            assert_eq!(refusal.kind(), ErrorKind::Unavailable);
            assert_eq!(rig.attempt(&write(START, 0), heard).unwrap(), last);
        }
        rig.sequencer.write(&other_member(), &write(START, 1), (heard, false)).unwrap();
        rig.wait(period);
        rig.attempt(&write(START + period, 1), heard).unwrap();
    }
}

#[test]
fn a_restore_to_any_commit_of_a_batch_keeps_just_the_outcomes_of_the_commits_that_it_keeps() {
    for kept in 1..=5 {
        let mut rig = rig();
        let first = Vec::from_iter((0..5).map(|n| rig.attempt(&put(n), Some(0)).unwrap()));
        let mut batch = rig.sequencer.take_batch().unwrap();
        let is_lost = |at: Position| at.seq > first[kept - 1].position.seq;
        forget_lost_commits(&mut batch, is_lost).unwrap();
        let mut restored = Batch::starting(batch.after, batch.time);
        batch.commits.into_iter().take(kept).for_each(|commit| restored.push(commit));
        rig.proposed.push_back(restored);
        rig.restart();
        for (number, first) in (0..).zip(&first) {
            let again = rig.attempt(&put(number), Some(0)).unwrap();
            assert_eq!(again != *first, is_lost(first.position), "{number} of {kept}");
        }
    }
}
