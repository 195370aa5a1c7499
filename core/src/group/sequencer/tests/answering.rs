//! What a request waits for, and what its repeat is told.

use std::cell::Cell;
use std::rc::Rc;

use foreshore_model::{ErrorKind, RequestId};
use futures::FutureExt;
use futures::executor::block_on;
use futures::future::LocalBoxFuture;

use super::*;
use crate::group::sequencer::{Job, Log, ProposalPipeline, Proposed};

/// Commits everything, shows none of it, and counts the questions to the majority.
#[derive(Clone, Default)]
struct Counting(Rc<Cell<u32>>);

impl Log for Counting {
    type Snapshot = MemorySnapshot;
    type LeaderCheck = LocalBoxFuture<'static, Result<()>>;

    fn view(&self) -> Arc<View<MemorySnapshot>> {
        Arc::new(View::without_log(MemorySnapshot::new(), Replica::default()))
    }

    async fn propose(&self, _: Batch) -> Result<Proposed> {
        Ok(std::future::ready(Ok(())).boxed())
    }

    fn check_leader(&self) -> Self::LeaderCheck {
        let questions = self.0.clone();
        async move { questions.update(|count| count + 1) }.map(Ok).boxed_local()
    }
}

#[test]
fn answers_that_commit_nothing_share_a_question_unless_it_may_have_been_asked() {
    let (log, mut waiting) = (Counting::default(), Vec::new());
    let (mut pipeline, mut open) = ProposalPipeline::begin(log.clone(), Epoch(1), START).unwrap();
    block_on(pipeline.propose(&mut open)).unwrap();
    block_on(pipeline.next_commit()).unwrap();
    for _ in 0..10 {
        let (job, answer) = Job::new(|_| Ok(()));
        open.run(job);
        waiting.push(answer);
        block_on(pipeline.propose(&mut open)).unwrap();
    }
    for (questions, answers) in [(1, 1), (2, 9)] {
        block_on(pipeline.next_commit()).unwrap();
        let told = waiting.extract_if(.., |answer| answer.now_or_never() == Some(Ok(())));
        assert_eq!((log.0.get(), told.count()), (questions, answers));
    }
}

#[test]
fn a_job_that_runs_out_of_time_is_told_truly_whether_it_may_have_run() {
    let mut rig = Rig::new();
    let (early, unrun) = Job::new(|_| -> Result<()> { panic!("it was given up") });
    early.timeout().expire();
    assert!(!early.run(&mut rig.sequencer));
    assert_eq!(block_on(unrun).unwrap_err().kind(), ErrorKind::Unavailable);

    let (late, in_doubt) = Job::new(|_| Ok(()));
    assert!(late.run(&mut rig.sequencer));
    late.timeout().expire();
    late.answer(&Ok(()));
    assert_eq!(block_on(in_doubt).unwrap_err().kind(), ErrorKind::OutcomeUnknown);
}

#[test]
fn a_repeat_is_recognised_in_whatever_order_the_ids_were_made() {
    let mut rig = Rig::new();
    rig.create("stock", Mode::Serial, &[]);
    let writes = [5, 9, 9, 2, 7].into_iter().zip(0..).map(|(micros, nonce)| {
        let created = START + Duration::from_micros(micros);
        let request = Some(RequestId::Generated { created, nonce });
        Write { request, ..Put::new("stock", "tea", "3").into() }
    });
    let write_all = |rig: &mut Rig| Vec::from_iter(writes.clone().map(|it| rig.write(it).unwrap()));
    let first = write_all(&mut rig);
    assert!(first.is_sorted_by(|a, b| a.position.seq < b.position.seq));
    for step in [|_: &mut Rig| {}, Rig::settle, Rig::restart] {
        step(&mut rig);
        assert_eq!(write_all(&mut rig), first);
    }
}

#[test]
fn a_batch_is_measured_by_the_previous_values_that_it_keeps_alive() {
    let mut rig = Rig::new();
    rig.create("stock", Mode::Serial, &[]);
    rig.write(Put::new("stock", "photo", vec![0; 1 << 20])).unwrap();
    rig.settle();
    rig.write(foreshore_model::Delete::new("stock", "photo")).unwrap();
    assert!(rig.sequencer.open_bytes() > 1 << 20);
}
