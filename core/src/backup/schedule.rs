//! The backups that a core takes by itself while it leads, and its archiving of the log.

use std::num::NonZeroUsize;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use foreshore_model::{Error, ErrorKind, Position, Result};
use foreshore_server::{in_background, lower_thread_priority};
use futures::FutureExt;
use futures::future::{join, pending, select};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::TaskTracker;

use super::location::Location;
use super::manifest::Backup;
use super::rate_limiter::RateLimiter;
use super::repository::{CreateOptions, Repository};
use super::segment::SEGMENT_BYTES;
use super::source::{LocalCore, OpenCheckpoint, Source, log_continues_from};

const RETRY: Duration = Duration::from_mins(1);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Schedule {
    url: String,
    pub options: CreateOptions,
    pub every: Duration,
    pub keep: NonZeroUsize,
    /// How often to archive the log, which is how much the loss of every core can cost.
    pub log_every: Duration,
}

impl Schedule {
    /// Daily, keeping a week. `url` is as for [`Repository::open`].
    pub fn new(url: &str, options: CreateOptions) -> Result<Self> {
        Location::parse(url).map(|_| Self {
            url: url.into(),
            options,
            every: Duration::from_hours(24),
            keep: NonZeroUsize::new(7).expect("not zero"),
            log_every: Duration::from_secs(10),
        })
    }
}

#[derive(Clone, Copy)]
enum Duty {
    Backups,
    Archiving,
    Pruning,
}

/// How a core's scheduled work is going.
#[derive(Default)]
pub struct Progress {
    failures: Mutex<[Option<Error>; 3]>,
    threads: TaskTracker,
}

impl Progress {
    /// For `status`, which any member may read. The error itself can name paths and access keys.
    pub fn problem(&self) -> Option<String> {
        let why = match self.failures.lock().iter().flatten().next()?.kind() {
            ErrorKind::NotFound => ": their place is gone, or no longer mounted",
            ErrorKind::Denied => ": the passphrase or the credentials are refused",
            _ => "",
        };
        Some(format!("backups are failing{why}; the leader's log has the cause"))
    }

    fn note(&self, duty: Duty, failure: Option<Error>) {
        let last = &mut self.failures.lock()[duty as usize];
        let last_kind = last.as_ref().map(Error::kind);
        if let Some(error) = failure.as_ref().filter(|error| Some(error.kind()) != last_kind) {
            tracing::error!("backups are failing: {error}");
        }
        *last = failure;
    }

    /// Waits until work that was dropped has let go of the store.
    pub async fn ended(&self) {
        self.threads.close();
        self.threads.wait().await;
    }
}

/// Runs until it is dropped. The work is on a thread of its own, which gives way to requests.
pub async fn run_schedule(core: &LocalCore, progress: &Arc<Progress>, schedule: Option<&Schedule>) {
    let Some(schedule) = schedule.cloned() else { return };
    core.group.activated().await;
    let (scheduler, token) = (Scheduler::new(core, progress, schedule), progress.threads.token());
    let (_running, dropped) = oneshot::channel::<()>();
    let started =
        tokio::runtime::Builder::new_current_thread().enable_all().build().and_then(|runtime| {
            std::thread::Builder::new().name("backup".into()).spawn(move || {
                lower_thread_priority();
                runtime.block_on(
                    select(pin!(join(scheduler.take_backups(), scheduler.archive())), dropped)
                        .map(drop),
                );
                *scheduler.progress.failures.lock() = Default::default();
                drop((runtime, scheduler, token));
            })
        });
    progress.note(Duty::Backups, started.err().map(|cause| Error::internal(cause.to_string())));
    pending().await
}

/// Waits until some core has put backups in the schedule's folder, and records that. Otherwise a
/// core that leads for the first time would take an unmounted folder for a new one.
pub async fn remember_folder(core: &LocalCore, schedule: Option<&Schedule>) {
    let Some(Schedule { url, log_every, .. }) = schedule else { return };
    let Ok(Some(folder)) = Location::parse(url).and_then(|location| location.folder()) else {
        return;
    };
    loop {
        let folder = folder.clone().used_by(&core.dir);
        let look = move || Ok(folder.holds_backups()?.then(|| folder.remember()));
        if let Ok(Some(())) = in_background("backup", look).await {
            return;
        }
        sleep(RETRY.min(*log_every)).await;
    }
}

/// For a core that is stopping, with no other to carry on.
pub async fn archive_rest(core: &LocalCore, progress: &Arc<Progress>, schedule: &Schedule) {
    if core.group.awaits_activation() {
        return;
    }
    let scheduler = Scheduler::new(core, progress, schedule.clone());
    let late = |_| Err(Error::unavailable("the time to stop in ran out"));
    let archived =
        timeout(SHUTDOWN_TIMEOUT, scheduler.catch_up(&mut None)).await.unwrap_or_else(late);
    if let Err(error) = archived {
        tracing::warn!("the end of the log is not archived: {error}");
    }
}

struct Scheduler {
    core: LocalCore,
    progress: Arc<Progress>,
    schedule: Schedule,
    /// The commit from which archiving goes on. None until the repository has told.
    archived: Mutex<Option<Position>>,
    /// The log no longer leads on from what the repository has.
    has_gap: Notify,
}

impl Scheduler {
    fn new(core: &LocalCore, progress: &Arc<Progress>, schedule: Schedule) -> Self {
        Self {
            core: core.clone(),
            progress: progress.clone(),
            schedule,
            archived: Mutex::default(),
            has_gap: Notify::new(),
        }
    }

    async fn take_backups(&self) {
        loop {
            let outcome = self.back_up_if_due().await;
            self.progress.note(Duty::Backups, outcome.clone().err());
            match outcome {
                Ok(wait) => _ = timeout(wait, self.has_gap.notified()).await,
                Err(_) => {
                    sleep(
                        RETRY
                            .min(self.schedule.every)
                            .min(self.schedule.log_every.saturating_mul(6)),
                    )
                    .await
                }
            }
        }
    }

    /// Returns how long it is until the next is due.
    async fn back_up_if_due(&self) -> Result<Duration> {
        let (core, Schedule { options, every, keep, .. }) = (&self.core, &self.schedule);
        let repository = self.open()?;
        let contents = repository.contents().await?;
        // A new leader has yet to apply all that the last one may have archived.
        core.cluster.sync(Instant::now() + RETRY).await?;
        let since = contents.log_wanted_after();
        let has_log = log_continues_from(&core.group.view(), self.archived.lock().unwrap_or(since));
        // A backup in plain text, or one whose key is lost, does not count.
        let last =
            contents.backups.last().filter(|it| it.is_encrypted() && !contents.keys.is_empty());
        let age = last.map(|last| core.group.now().since(last.taken));
        if let Some(wait) = age.and_then(|age| every.checked_sub(age)).filter(|_| has_log) {
            return Ok(wait);
        }

        let (opened, about) = OpenCheckpoint::take(core, since).await?;
        let saving =
            repository.save(&contents, Source::Here(opened), about, core.group.now(), options);
        let backup = saving.await?.backup;
        tracing::info!("backed up through {} as {}", backup.position, backup.name);
        self.archived.lock().get_or_insert(backup.position);
        // A run of extra backups must not push out the days that the schedule promises.
        let promised = every.saturating_mul(u32::try_from(keep.get()).unwrap_or(u32::MAX));
        let is_recent = |it: &&Backup| backup.taken.since(it.taken) < promised;
        let recent =
            NonZeroUsize::MIN.saturating_add(contents.backups.iter().filter(is_recent).count());
        self.progress.note(Duty::Pruning, repository.prune(recent.max(*keep)).await.err());
        // If the log is outrun during each backup, they must still not run back to back.
        sleep(core.group.now().since(backup.taken)).await;
        Ok(every.saturating_sub(core.group.now().since(backup.taken)))
    }

    async fn archive(&self) {
        let mut repository = None;
        // A new leader may not yet have all that the last one archived.
        self.core.cluster.sync(Instant::now() + RETRY).await.ok();
        loop {
            self.progress.note(Duty::Archiving, self.catch_up(&mut repository).await.err());
            sleep(self.schedule.log_every).await;
        }
    }

    fn open(&self) -> Result<Repository> {
        Repository::open_to_write(&self.schedule.url, &self.core.dir, false)
    }

    /// The place with its key, and the commit to go on from. None if it needs a backup first.
    async fn reopen(&self) -> Result<Option<(Repository, Position)>> {
        let repository = self.open()?;
        let contents = repository.contents().await?;
        if contents.backups.is_empty() || contents.keys.is_empty() {
            return Ok(None);
        }
        let (cluster, options) = (self.core.authority.fingerprint(), &self.schedule.options);
        let claimed =
            repository.claim(&contents, &cluster, &self.core.authority.key(), options).await?;
        let known = self.archived.lock().filter(|position| contents.holds(*position));
        Ok(Some((claimed, known.unwrap_or(contents.log_wanted_after()))))
    }

    /// `claimed` is kept from one call to the next, for as long as all goes well.
    async fn catch_up(&self, claimed: &mut Option<Repository>) -> Result<()> {
        let (head, known) = (self.core.group.view().position(), *self.archived.lock());
        let resumed = match claimed.take().zip(known) {
            Some((repository, after)) if after == head || repository.is_still_claimed().await? => {
                Some((repository, after))
            }
            _ => self.reopen().await?,
        };
        let Some((repository, mut after)) = resumed else {
            *self.archived.lock() = None;
            self.has_gap.notify_one();
            return Ok(());
        };
        let mut limiter = RateLimiter::new(self.schedule.options.rate);
        loop {
            let view = self.core.group.view();
            *self.archived.lock() = log_continues_from(&view, after).then_some(after);
            if !log_continues_from(&view, after) {
                self.has_gap.notify_one();
                return Err(Error::unavailable(
                    "the archived log has a gap, and resumes after the backup that is now due",
                ));
            }
            if after.seq >= head.seq {
                *claimed = Some(repository);
                return Ok(());
            }
            let batch = view.log_after(after, SEGMENT_BYTES)?;
            drop(view);
            repository.put_log(&batch).await?;
            limiter.after(batch.weight()).await;
            after = batch.through;
        }
    }
}
