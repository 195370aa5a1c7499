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
    /// How many foreground requests the driver waits for.
    wanted: usize,
    /// In the order in which their jobs arrived. Each keeps its job's memory from being used again.
    timeouts: VecDeque<(Instant, Timeout<S>)>,
    is_timer_idle: bool,
    is_closed: bool,
}

impl<S> Waiting<S> {
    fn counts(&self) -> (usize, usize) {
        let [light, heavy, background] = self.lanes.each_ref().map(|lane| lane.requests);
        (light + heavy, background)
    }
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
        let waiting = Waiting {
            lanes: Default::default(),
            wanted: 1,
            timeouts: VecDeque::new(),
            is_timer_idle: true,
            is_closed: false,
        };
        Self { waiting: waiting.into(), job_arrived: Notify::new(), timeout_arrived: Notify::new() }
    }

    pub fn push(&self, lane: Lane, job: Job<S>, deadline: Instant) -> Result<()> {
        let mut waiting = self.waiting.lock();
        if waiting.is_closed {
            return Err(stopping());
        }
        while waiting.timeouts.pop_front_if(|(_, oldest)| oldest.is_over()).is_some() {}
        waiting.timeouts.push_back((deadline, job.timeout()));
        let queue = &mut waiting.lanes[lane as usize];
        queue.requests += job.requests;
        queue.jobs.push_back(job);
        let wakes_driver = lane == Lane::Background || waiting.counts().0 >= waiting.wanted;
        let wakes_timer = take(&mut waiting.is_timer_idle);
        drop(waiting);
        if wakes_timer {
            self.timeout_arrived.notify_one();
        }
        if wakes_driver {
            self.job_arrived.notify_one();
        }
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
        self.waiting.lock().counts()
    }

    /// Resolves once `wanted` requests wait in the foreground, or a background job has arrived. It
    /// may also resolve sooner.
    pub async fn filled_to(&self, wanted: usize) {
        let is_filled = {
            let mut waiting = self.waiting.lock();
            waiting.wanted = wanted;
            waiting.counts().0 >= wanted
        };
        if !is_filled {
            self.job_arrived.notified().await;
        }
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
        loop {
            self.timeout_arrived.notified().await;
            while let Some(next) = self.expire_overdue() {
                sleep_until(next).await;
            }
        }
    }

    /// Returns when to look again. None if no job is left, and then the next one wakes the timer.
    fn expire_overdue(&self) -> Option<Instant> {
        // Taken out, since an answer wakes a task and drops the job's work.
        let mut timeouts = {
            let mut waiting = self.waiting.lock();
            waiting.is_timer_idle = waiting.timeouts.is_empty();
            (!waiting.is_timer_idle).then(|| take(&mut waiting.timeouts))?
        };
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
        let mut waiting = self.waiting.lock();
        timeouts.append(&mut waiting.timeouts);
        waiting.timeouts = timeouts;
        Some(next)
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use foreshore_model::ErrorKind;
    use futures::FutureExt;

    use super::*;

    fn push(
        lanes: &Lanes<()>,
        lane: Lane,
        deadline: Instant,
    ) -> impl Future<Output = Result<()>> + use<> {
        let (job, answer) = Job::new(|_| Ok(()));
        lanes.push(lane, job, deadline).unwrap();
        answer
    }

    fn later() -> Instant {
        Instant::now() + Duration::from_hours(1)
    }

    #[test]
    fn the_driver_is_woken_by_the_request_that_it_waits_for_or_by_background_work() {
        let lanes = Lanes::new();
        let mut filled = pin!(lanes.filled_to(3));
        for lane in [Lane::Light, Lane::Heavy, Lane::Light] {
            assert!(filled.as_mut().now_or_never().is_none());
            drop(push(&lanes, lane, later()));
        }
        assert!(filled.now_or_never().is_some() && lanes.filled_to(3).now_or_never().is_some());

        let mut filled = pin!(lanes.filled_to(usize::MAX));
        assert!(filled.as_mut().now_or_never().is_none());
        drop(push(&lanes, Lane::Background, later()));
        assert!(filled.now_or_never().is_some());
    }

    #[test]
    fn only_overdue_jobs_expire_and_a_finished_one_is_forgotten_when_the_next_arrives() {
        let lanes = Lanes::new();
        drop(push(&lanes, Lane::Light, later()));
        lanes.refuse_all();
        let mut patient = Box::pin(push(&lanes, Lane::Light, later()));
        assert_eq!(lanes.waiting.lock().timeouts.len(), 1);

        let overdue = push(&lanes, Lane::Light, Instant::now());
        assert!(lanes.expire_overdue().is_some());
        assert_eq!(overdue.now_or_never().unwrap().unwrap_err().kind(), ErrorKind::Unavailable);
        assert!(patient.as_mut().now_or_never().is_none());

        drop(patient);
        lanes.refuse_all();
        lanes.expire_overdue();
        assert!(lanes.expire_overdue().is_none() && lanes.waiting.lock().is_timer_idle);
    }
}
