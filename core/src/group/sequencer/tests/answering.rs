//! What a request waits for, and what its repeat is told.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::mpsc;

use foreshore_model::RequestId;
use futures::FutureExt;
use futures::executor::block_on;

use super::*;
use crate::group::sequencer::{Log, ProposalPipeline, Proposed};

/// Commits everything, shows none of it, and counts the questions to the majority.
#[derive(Clone, Default)]
struct Counting(Rc<Cell<u32>>);

impl Log for Counting {
    type Snapshot = MemorySnapshot;

    fn view(&self) -> Arc<View<MemorySnapshot>> {
        Arc::new(View::new(MemorySnapshot::new(), Replica::default()))
    }

    async fn propose(&self, _: Batch) -> Result<Proposed> {
        Ok(std::future::ready(Ok(())).boxed())
    }

    async fn confirm_leader(&self) -> Result<()> {
        self.0.update(|count| count + 1);
        Ok(())
    }
}

#[test]
fn answers_that_commit_nothing_share_a_question_unless_it_may_have_been_asked() {
    let (log, (tell, told)) = (Counting::default(), mpsc::channel());
    let mut pipeline = ProposalPipeline::begin(log.clone(), Epoch(1), START).unwrap();
    block_on(pipeline.propose()).unwrap();
    block_on(pipeline.next_commit()).unwrap();
    for _ in 0..10 {
        let tell = tell.clone();
        pipeline.run(Box::new(|_| Some(Box::new(move |outcome| tell.send(outcome).unwrap()))));
        block_on(pipeline.propose()).unwrap();
    }
    for (questions, answers) in [(1, 1), (2, 9)] {
        block_on(pipeline.next_commit()).unwrap();
        assert_eq!((log.0.get(), told.try_iter().flatten().count()), (questions, answers));
    }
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
