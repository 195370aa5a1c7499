//! When a state file is scrubbed and compacted.
//!
//! A *scrub* reads every page from the file, so that damage which nobody reads is found too. A
//! *survey* compares the file's size with that of its rows, and starts a compaction if most of it is
//! unused. All of this runs in short steps, one at a time, on a background thread if there is one.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foreshore_edge_replica::{Background, Maintained};
use foreshore_model::Result;
use parking_lot::Mutex;

use super::database::Database;
use super::shared::Shared;

/// The time between the steps of a scrub, and the least between surveys.
const INTERVAL: Duration = Duration::from_secs(2);
/// The time between whole scrubs.
const SCRUB_INTERVAL: Duration = Duration::from_hours(24);
/// A survey reads every branch, so it is followed by a further second for each this many bytes.
const SURVEYED_BYTES_PER_SECOND: u64 = 100 << 20;
/// How fast past writes stop counting as recent. Flushes are at most this far apart.
const HALF_LIFE: Duration = Duration::from_secs(10);
/// The wait after a compaction has failed, or has found no room.
const RETRY_DELAY: Duration = Duration::from_secs(60);
/// How often a running step is polled.
const POLL: Duration = Duration::from_millis(20);

pub struct Maintenance {
    file: Arc<Shared>,
    running: Option<Box<dyn Background>>,
    /// Locked by the running step. None until the first poll.
    schedule: Option<Arc<Mutex<Schedule>>>,
    /// The file that a compaction has replaced, until its last reader is done.
    replaced: Option<Arc<Database>>,
}

/// Times are by the steady clock.
struct Schedule {
    scrub_at: Duration,
    /// None before the first step.
    scrub_from: Option<Bytes>,
    /// This scrub began at the first key.
    is_whole_scrub: bool,
    survey_at: Duration,
    /// When the last survey ran, and how much had been written to the file by then.
    surveyed: Option<(Duration, u64)>,
    /// The bytes written before that survey, weighted by how recently.
    recent_bytes: u64,
    is_compacting: bool,
}

type Step = fn(&mut Schedule, &Shared, Duration) -> Result<()>;

impl Schedule {
    fn new(now: Duration) -> Self {
        Self {
            scrub_at: now + INTERVAL,
            scrub_from: None,
            is_whole_scrub: false,
            survey_at: now + INTERVAL,
            surveyed: None,
            recent_bytes: 0,
            is_compacting: false,
        }
    }

    fn next(&self, file: &Shared, may_compact: bool) -> (Duration, Step) {
        let written = file.snapshot().database().backend.written_bytes();
        let has_changed = self.surveyed.is_none_or(|(_, surveyed)| surveyed != written)
            || self.recent_bytes > file.step_bytes as u64;
        if self.is_compacting {
            (Duration::ZERO, Self::compact)
        } else if may_compact && has_changed && self.survey_at <= self.scrub_at {
            (self.survey_at, Self::survey)
        } else {
            (self.scrub_at, Self::scrub)
        }
    }

    /// The first scrub starts at random, so that an edge which never runs for long still gets round
    /// to every page. A whole one follows it at once.
    fn scrub(&mut self, file: &Shared, now: Duration) -> Result<()> {
        self.scrub_at = now + INTERVAL;
        let next = file.snapshot().with_tree(|tree| match &self.scrub_from {
            Some(from) => tree.verify(from, file.step_bytes),
            None => tree.verify(&tree.random_key(file.platform.random())?, file.step_bytes),
        })?;
        if next.is_none() && std::mem::replace(&mut self.is_whole_scrub, true) {
            self.scrub_at = now + SCRUB_INTERVAL;
        }
        self.scrub_from = Some(next.unwrap_or_default());
        Ok(())
    }

    fn survey(&mut self, file: &Shared, now: Duration) -> Result<()> {
        let (last, snapshot) = (self.surveyed.take(), file.snapshot());
        // This is what stays if anything below fails.
        self.survey_at = now + RETRY_DELAY;
        let written = snapshot.database().backend.written_bytes();
        let (then, written_then) = last.unwrap_or((now, 0));
        let weight = 0.5_f64.powf((now - then).div_duration_f64(HALF_LIFE));
        self.recent_bytes =
            (self.recent_bytes as f64 * weight) as u64 + written.saturating_sub(written_then);

        // A flush copies each page that it changes, and the old page is free only two flushes later.
        // A compacted file would soon take that room again.
        let used = snapshot.with_tree(|tree| tree.size())?;
        let needed = used + self.recent_bytes.min(used);
        if file.disk_usage()?.file > 2 * needed + file.step_bytes as u64 {
            file.begin_compaction(used)?;
            self.is_compacting = true;
            return Ok(());
        }
        self.surveyed = Some((now, written));
        self.survey_at = now + INTERVAL + Duration::from_secs(used / SURVEYED_BYTES_PER_SECOND);
        Ok(())
    }

    fn compact(&mut self, file: &Shared, now: Duration) -> Result<()> {
        (self.is_compacting, self.survey_at) = (false, now + RETRY_DELAY);
        self.is_compacting = file.continue_compaction()?;
        Ok(())
    }

    /// The new file has no unused space until it is written to.
    fn restart_surveys(&mut self, file: &Shared, now: Duration) {
        let written = file.snapshot().database().backend.written_bytes();
        (self.surveyed, self.recent_bytes) = (Some((now, written)), 0);
        self.survey_at = now + INTERVAL;
    }
}

impl Maintenance {
    pub fn new(file: Arc<Shared>) -> Self {
        Self { file, running: None, schedule: None, replaced: None }
    }

    /// Collects a finished step, and starts the next if it is due. It never waits for either.
    pub fn poll(&mut self, now: Duration) -> Result<Maintained> {
        if let Some(step) = self.running.take_if(|step| step.is_finished())
            && let Err(error) = step.join()
        {
            tracing::warn!("cannot scrub or compact the state file: {}", error.message());
        }
        let mut maintained = Maintained { next: Some(now + POLL), is_replaced: false };
        if self.running.is_some() || self.file.check_intact().is_err() {
            return Ok(maintained);
        }
        let shared = self.schedule.get_or_insert_with(|| Arc::new(Schedule::new(now).into()));
        let mut schedule = shared.lock();
        if let Some(replaced) = self.file.finish_compaction()? {
            schedule.restart_surveys(&self.file, now);
            (self.replaced, maintained.is_replaced) = (Some(replaced), true);
        }
        let (due, step) = schedule.next(&self.file, self.replaced.is_none());
        drop(schedule);

        let (file, schedule) = (self.file.clone(), shared.clone());
        if let Some(replaced) = self.replaced.take_if(|it| Arc::strong_count(it) == 1) {
            // Freeing a large file's blocks takes too long for a reader or the writer to do it.
            let close = move || {
                drop(replaced);
                Ok(())
            };
            self.running = Some(self.file.platform.spawn(Box::new(close))?);
        } else if due <= now {
            let step = move || step(&mut schedule.lock(), &file, now);
            self.running = Some(self.file.platform.spawn(Box::new(step))?);
        } else {
            maintained.next =
                Some(if self.replaced.is_some() { due.min(now + INTERVAL) } else { due });
        }
        Ok(maintained)
    }
}

impl Drop for Maintenance {
    fn drop(&mut self) {
        // The file must be closed before the folder is reopened.
        self.running.take().map(Background::join);
    }
}
