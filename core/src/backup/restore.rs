//! Making a core's folder out of a backup and the log after it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use foreshore_model::catalog::{Cluster, Member};
use foreshore_model::units::format_size;
use foreshore_model::{Error, Position, Priority, Result, Role, Timestamp};
use foreshore_net::Authority;
use foreshore_protocol::Secret;
use foreshore_state::Entry;
use foreshore_storage::free_bytes;
use futures::{StreamExt, TryStreamExt, stream};

use super::crypto::Passphrase;
use super::history::{History, Route, Until};
use super::manifest::{Backup, chunks_of};
use super::replay::{Overlaps, Replay, fail_overdue_tasks};
use super::repository::{Contents, Repository, TRANSFERS};
use super::revocations::{KeptRevocations, Revocations};
use crate::clock::Clock;
use crate::files::failed;
use crate::group::raft::{Checkpoint, Offline};
use crate::group::sequencer::{SYSTEM, Sequencer, new_epoch};
use crate::recover::{FOUNDER, become_only_core};
use crate::start_block::StartBlock;

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RestoreOptions {
    pub passphrase: Passphrase,
    pub until: Until,
    pub skip: Vec<Position>,
    /// The start of the name of the backup to begin with, if not the newest that will do.
    pub from: Option<String>,
}

impl RestoreOptions {
    pub fn new(passphrase: Passphrase) -> Self {
        Self { passphrase, until: Until::Latest, skip: Vec::new(), from: None }
    }
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Restored {
    /// The backup that it began with. None if it replayed the log from the first commit.
    pub from: Option<String>,
    /// The last commit that was read.
    pub position: Position,
    pub time: Timestamp,
    /// Whether the repository has no later one.
    pub is_newest: bool,
    /// Who has access.
    pub members: Vec<Member>,
    pub revocations: KeptRevocations,
    /// How many tickets could still have been used.
    pub voided_tickets: u64,
    pub overlaps: Overlaps,
    /// Delayed tasks that were overdue, and have been listed as failed.
    pub held_back: u64,
}

impl Repository {
    /// Fills `dir`, which must be empty or missing, and leaves it empty if it fails. It blocks
    /// between its downloads, so it wants a thread of its own.
    pub async fn restore(&self, dir: &Path, options: &RestoreOptions) -> Result<Restored> {
        if !entries(dir)?.is_empty() {
            let dir = dir.display();
            return Err(Error::invalid(format!(
                "{dir} is not empty; a restore needs an empty or new folder"
            )));
        }
        let contents = self.contents().await?;
        let newest = contents.backups.last().ok_or_else(|| self.holds_no_backup(&contents))?;
        let unlocked = self.unlock(&contents, &options.passphrase).await?;
        let route = unlocked.plan(&contents, options).await?;
        // Every backup has the same key, and in format 1 each has a passphrase of its own.
        let key = unlocked.authority(newest, &options.passphrase).or_else(|error| {
            let older = route.base.filter(|base| base.name != newest.name);
            unlocked.authority(older.ok_or(error)?, &options.passphrase)
        })?;

        let _folder = foreshore_net::lock_folder(dir, Role::Core)?;
        if Authority::is_in(dir) {
            return Err(Error::invalid(format!("a core has just been made in {}", dir.display())));
        }
        let restored = unlocked.fill(dir, &contents, route, &key, options).await;
        if restored.is_err() {
            empty(dir).ok();
        }
        restored.map(|it| Restored { is_newest: it.position == contents.log_wanted_after(), ..it })
    }

    async fn plan<'a>(
        &self,
        contents: &'a Contents,
        options: &RestoreOptions,
    ) -> Result<Route<'a>> {
        let is_named =
            |it: &&Backup| options.from.as_ref().is_none_or(|from| it.name.starts_with(from));
        let mut bases = Vec::from_iter(contents.backups.iter().filter(is_named));
        let Some(newest) = bases.last() else {
            return Err(Error::not_found(
                "no complete backup has that name; `backup list` shows them",
            ));
        };
        // Quietly going back to an older one would lose data that the user counts on.
        let hidden = contents
            .damaged
            .iter()
            .find(|(name, _)| name.split('_').next() >= newest.name.split('_').next());
        if let Some((_, error)) = hidden.filter(|_| options.from.is_none()) {
            return Err(Error::internal(format!(
                "{error}; to begin with an older backup, name it with --from"
            )));
        }

        let target = self.find(contents, options.until).await?;
        let first_skipped = options.skip.iter().map(|it| it.seq).min();
        bases.retain(|it| first_skipped.is_none_or(|seq| it.position.seq < seq));
        let route = History::of(&contents.log).route(target, &bases, options.from.is_none()).ok_or_else(|| {
            let start = if first_skipped.is_some() { "a backup from before the skipped commits" } else { "a backup" };
            Error::not_found(format!(
                "in {} no unbroken log leads from {start} to {target}; `backup list` shows the positions \
                 that --until can restore without one",
                self.url
            ))
        })?;
        match options
            .skip
            .iter()
            .find(|commit| !route.steps.iter().any(|step| step.holds(**commit)))
        {
            Some(stray) => {
                Err(Error::not_found(format!("{stray} is not among the commits up to {target}")))
            }
            None => Ok(route),
        }
    }

    async fn fill(
        &self,
        dir: &Path,
        contents: &Contents,
        route: Route<'_>,
        key: &Secret,
        options: &RestoreOptions,
    ) -> Result<Restored> {
        StartBlock::Restoring.create(dir)?;
        let revocations = self.revocations_after(contents, self.end_of(&route).await?, dir).await?;
        if let Some(base) = route.base {
            self.download(base, &Offline::first_state(dir)?).await?;
        }
        let data = Offline::open_restored(dir)?;
        data.read_everything()?;
        let mut replay = Replay::onto(data, options.skip.clone())?;
        if replay.reached.0 != route.base.map_or(Position::ORIGIN, |base| base.position) {
            return Err(Error::internal(
                "the backup's files do not hold the position that it names",
            ));
        }
        let fetch = route
            .steps
            .iter()
            .map(async |step| Result::<_>::Ok((self.segment(step.segment).await?, step.through)));
        let mut batches = stream::iter(fetch).buffered(TRANSFERS);
        while let Some((batch, through)) = batches.try_next().await? {
            replay.apply(batch, through)?;
        }

        let ((position, time), (mut data, overlaps)) = (replay.reached, replay.finish());
        let goes_back = !matches!(options.until, Until::Latest) || !options.skip.is_empty();
        let held_back = if goes_back { fail_overdue_tasks(&mut data)? } else { 0 };
        let revocations = revoke_and_deactivate(&mut data, revocations)?;
        let members = data.view()?.catalog().members.clone();
        let members = members
            .values()
            .filter(|it| it.role != Role::Core)
            .map(|it| Member::clone(it))
            .collect();
        let profile = Authority::adopt(dir, key)?.profile_for(dir, FOUNDER, Role::Core)?;
        let voided_tickets =
            become_only_core(data, profile.member(), &Clock::open(dir)?)?.voided_tickets;
        StartBlock::Restoring.remove(dir)?;
        Ok(Restored {
            from: route.base.map(|it| it.name.clone()),
            position,
            time,
            is_newest: false,
            members,
            revocations,
            voided_tickets,
            overlaps,
            held_back,
        })
    }

    /// Writes the checkpoint's files into the folder `state`.
    pub(super) async fn download(&self, backup: &Backup, state: &Path) -> Result<()> {
        let files = self.files(backup)?;
        if free_bytes(state).is_some_and(|free| free < backup.bytes()) {
            let (size, dir) = (format_size(backup.bytes()), state.display());
            return Err(Error::invalid(format!("the backup's {size} do not fit in {dir}")));
        }
        let mut chunks = stream::iter(chunks_of(&files))
            .map(|name| self.chunk(name, backup.is_encrypted()))
            .buffered(TRANSFERS);
        for saved in &files {
            let path = Checkpoint::file_in(state, &saved.file.name)?;
            let mut file = File::create_new(&path).map_err(failed("create", &path))?;
            let mut own = chunks.by_ref().take(saved.chunks.len());
            while let Some(chunk) = own.try_next().await? {
                file.write_all(&chunk).map_err(failed("write", &path))?;
            }
            file.sync_all().map_err(failed("sync", &path))?;
        }
        Ok(())
    }
}

/// Commits the later revocations, and that the cluster awaits activation.
fn revoke_and_deactivate(data: &mut Offline, revocations: Revocations) -> Result<KeptRevocations> {
    let mut sequencer = Sequencer::begin(data.view()?, new_epoch(), SystemTime::now().into())?;
    let kept = sequencer.transact(SYSTEM, Priority::Foreground, |txn| {
        let kept = revocations.apply(txn)?;
        let cluster = Cluster { awaits_activation: true, ..Cluster::clone(&txn.catalog().cluster) };
        txn.set_entry(Entry::Cluster, &cluster).map(|()| kept)
    })?;
    sequencer.take_batch().iter().try_for_each(|batch| data.apply(batch)).map(|()| kept)
}

/// A disk of its own comes with a `lost+found`, and is empty all the same.
fn entries(dir: &Path) -> Result<Vec<PathBuf>> {
    let listed: io::Result<Vec<_>> = match fs::read_dir(dir) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        all => all.and_then(|all| all.map(|entry| Ok(entry?.path())).collect()),
    };
    let listed =
        listed.map_err(|cause| Error::invalid(format!("cannot use {}: {cause}", dir.display())))?;
    Ok(listed.into_iter().filter(|path| !path.ends_with("lost+found")).collect())
}

/// The start block goes last, so that what an interruption leaves is not taken for a core.
fn empty(dir: &Path) -> Result<()> {
    for path in entries(dir)?.iter().filter(|path| !path.ends_with(StartBlock::Restoring.file())) {
        let removed = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
        removed.map_err(failed("remove", path))?;
    }
    StartBlock::Restoring.remove(dir)
}
