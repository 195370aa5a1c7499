//! A job: the sequencer's work for one request or one run of writes, and the place where its answer is left.
//!
//! The work, its result and the waker of whoever waits share one allocation. The sequencer and the
//! timeout race for it: a job that is given up before it runs never will, so its caller can be told
//! that nothing was written.

use std::future::poll_fn;
use std::mem::replace;
use std::sync::Arc;
use std::task::{Poll, Waker};

use foreshore_model::{Error, Result};
use parking_lot::Mutex;

use super::evaluate::Sequencer;
use crate::group::raft::not_leading;

/// If it is dropped unanswered, its caller gets an error.
pub struct Job<S> {
    work: Arc<dyn Work<S>>,
    pub(super) cost: Cost,
    /// How many it answers.
    pub(super) requests: usize,
}

/// How long a job can hold the thread that runs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cost {
    /// It reads about this many items by key, as gets do, so a thread that serves the network may
    /// run it.
    Brief(usize),
    Blocking,
}

impl Cost {
    /// Any read may have to wait for the disk, so a brief job makes no more than this.
    pub const BRIEF_READS: usize = 32;

    pub fn of_reads(reads: usize) -> Self {
        if reads <= Self::BRIEF_READS { Self::Brief(reads) } else { Self::Blocking }
    }

    /// The cost of doing both.
    pub fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Brief(own), Self::Brief(others)) => Self::of_reads(own + others),
            _ => Self::Blocking,
        }
    }
}

/// Can answer a job in the sequencer's place, wherever the job is.
pub(super) struct Timeout<S>(Arc<dyn Work<S>>);

trait Work<S>: Send + Sync {
    fn run(&self, sequencer: &mut Sequencer<S>) -> bool;
    fn answer(&self, committed: &Result<()>);
    fn give_up(&self, if_not_run: fn() -> Error);
}

struct Shared<W, T> {
    stage: Stage<W, T>,
    waker: Option<Waker>,
}

enum Stage<W, T> {
    Queued(W),
    Running,
    /// The result may not be given until all that the work read and wrote has committed.
    Decided(Result<T>),
    /// None once the caller has taken it.
    Answered(Option<Result<T>>),
}

impl<S> Job<S> {
    /// A job, and its answer.
    pub fn new<W, T>(work: W) -> (Self, impl Future<Output = Result<T>> + use<S, W, T>)
    where
        W: FnOnce(&mut Sequencer<S>) -> Result<T> + Send + 'static,
        T: Send + 'static,
    {
        let shared = Arc::new(Mutex::new(Shared { stage: Stage::Queued(work), waker: None }));
        let job = Self { work: shared.clone(), cost: Cost::Blocking, requests: 1 };
        let answer = poll_fn(move |cx| {
            let Shared { stage, waker } = &mut *shared.lock();
            if let Stage::Answered(answer) = stage {
                return Poll::Ready(answer.take().expect("a future is not polled after its end"));
            }
            waker.get_or_insert_with(|| cx.waker().clone()).clone_from(cx.waker());
            Poll::Pending
        });
        (job, answer)
    }

    pub(super) fn timeout(&self) -> Timeout<S> {
        Timeout(self.work.clone())
    }

    /// False if it has been given up.
    pub(super) fn run(&self, sequencer: &mut Sequencer<S>) -> bool {
        self.work.run(sequencer)
    }

    /// Gives the caller the work's result, or the reason why that did not commit.
    pub(super) fn answer(self, committed: &Result<()>) {
        self.work.answer(committed);
    }
}

impl<S> Drop for Job<S> {
    fn drop(&mut self) {
        self.work.give_up(not_leading);
    }
}

impl<S> Timeout<S> {
    /// Whether the job and its caller have both gone.
    pub fn is_over(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    pub fn expire(&self) {
        self.0.give_up(|| {
            Error::unavailable(
                "the core is overloaded and did not get to the request in time; nothing was \
                 written, so try again",
            )
        });
    }
}

/// Leaves the answer that `decide` makes of the present stage, unless there is one already.
fn finish<W, T>(shared: &Mutex<Shared<W, T>>, decide: impl FnOnce(Stage<W, T>) -> Result<T>) {
    let mut shared = shared.lock();
    if matches!(shared.stage, Stage::Answered(_)) {
        return;
    }
    shared.stage = Stage::Answered(Some(decide(replace(&mut shared.stage, Stage::Running))));
    let waker = shared.waker.take();
    drop(shared);
    waker.into_iter().for_each(Waker::wake);
}

fn in_doubt() -> Error {
    Error::outcome_unknown("the write was under way, and has not been seen to commit")
}

impl<S, W, T> Work<S> for Mutex<Shared<W, T>>
where
    W: FnOnce(&mut Sequencer<S>) -> Result<T> + Send,
    T: Send,
{
    fn run(&self, sequencer: &mut Sequencer<S>) -> bool {
        let work = {
            let stage = &mut self.lock().stage;
            match replace(stage, Stage::Running) {
                Stage::Queued(work) => work,
                given_up => {
                    *stage = given_up;
                    return false;
                }
            }
        };
        let result = work(sequencer);
        if let stage @ Stage::Running = &mut self.lock().stage {
            *stage = Stage::Decided(result);
        }
        true
    }

    fn answer(&self, committed: &Result<()>) {
        finish(self, |stage| match stage {
            Stage::Decided(result) => committed.clone().and(result),
            _ => Err(in_doubt()),
        });
    }

    fn give_up(&self, if_not_run: fn() -> Error) {
        finish(self, |stage| match stage {
            Stage::Queued(_) => Err(if_not_run()),
            _ => Err(in_doubt()),
        });
    }
}
