//! Where jobs wait for the sequencer, and the one timer that they all share.

use std::collections::VecDeque;
use std::mem::take;
use std::time::Duration;

use foreshore_model::Result;
use foreshore_server::{Lane, stopping};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use super::job::{Cost, Job, Timeout};

/// How soon the timer learns of a new job. Only a job with less time than this is answered late.
const TIMER_TICK: Duration = Duration::from_millis(20);

/// The queues are unbounded in count, but admission control bounds the bytes of their requests.
pub(super) struct Lanes<S> {
    waiting: Mutex<Waiting<S>>,
    job_arrived: Notify,
    timeout_arrived: Notify,
}

struct Waiting<S> {
    lanes: [Queue<S>; 3],
    /// Those that the timer has yet to take.
    timeouts: Vec<(Instant, Timeout<S>)>,
    is_closed: bool,
}

struct Queue<S> {
    jobs: VecDeque<Job<S>>,
    requests: usize,
}

impl<S> Default for Queue<S> {
    fn default() -> Self {
        Self { jobs: VecDeque::new(), requests: 0 }
    }
}

/// The next job of a lane is too costly for the thread that asked.
pub(super) struct WouldBlock;

impl<S> Lanes<S> {
    pub fn new() -> Self {
        let waiting = Waiting { lanes: Default::default(), timeouts: Vec::new(), is_closed: false };
        Self { waiting: waiting.into(), job_arrived: Notify::new(), timeout_arrived: Notify::new() }
    }

    pub fn push(&self, lane: Lane, job: Job<S>, deadline: Instant) -> Result<()> {
        let mut waiting = self.waiting.lock();
        if waiting.is_closed {
            return Err(stopping());
        }
        let is_first = waiting.timeouts.is_empty();
        waiting.timeouts.push((deadline, job.timeout()));
        let lane = &mut waiting.lanes[lane as usize];
        lane.requests += job.requests;
        lane.jobs.push_back(job);
        drop(waiting);
        if is_first {
            self.timeout_arrived.notify_one();
        }
        self.job_arrived.notify_one();
        Ok(())
    }

    /// The next job of a lane, unless it would block and the caller may not.
    pub fn pop(&self, lane: Lane, may_block: bool) -> Result<Option<Job<S>>, WouldBlock> {
        let Queue { jobs, requests } = &mut self.waiting.lock().lanes[lane as usize];
        if !may_block && jobs.front().is_some_and(|job| job.cost == Cost::Blocking) {
            return Err(WouldBlock);
        }
        Ok(jobs.pop_front().inspect(|job| *requests -= job.requests))
    }

    /// How many requests wait in the foreground, and how many in the background.
    pub fn counts(&self) -> (usize, usize) {
        let [light, heavy, background] = self.waiting.lock().lanes.each_ref().map(|it| it.requests);
        (light + heavy, background)
    }

    /// Resolves once a job has arrived since it last did.
    pub async fn job_arrived(&self) {
        self.job_arrived.notified().await;
    }

    /// Tells the callers of all waiting jobs that this core does not lead.
    pub fn refuse_all(&self) {
        let lanes = take(&mut self.waiting.lock().lanes);
        drop(lanes);
    }

    pub fn close(&self) {
        self.waiting.lock().is_closed = true;
        self.refuse_all();
    }

    /// Answers each job that reaches its deadline, however busy or stuck the sequencer is. Never
    /// returns.
    pub async fn run_timer(&self) {
        let mut timeouts = Vec::new();
        loop {
            if timeouts.is_empty() {
                self.timeout_arrived.notified().await;
            }
            timeouts.append(&mut self.waiting.lock().timeouts);
            let now = Instant::now();
            let mut next = now + TIMER_TICK;
            timeouts.retain(|(deadline, timeout)| {
                if *deadline <= now {
                    timeout.expire();
                    return false;
                }
                next = next.min(*deadline);
                !timeout.is_over()
            });
            sleep_until(next).await;
        }
    }
}
