//! Opening the edge's files, and going on after damage to any of them.
//!
//! A damaged state file is replaced by a new copy. A damaged log is *salvaged*: the edge reports
//! what is lost, flushes the commits if it can still read them, and carries every readable row
//! forward, so that the damaged segments can be removed. The report is written first and never
//! replaced, so no crash can make a loss silent.

use std::collections::VecDeque;
use std::sync::Arc;

use foreshore_model::{Error, Position, Result, Timestamp};
use foreshore_state::{Replica, Snapshot, meta_key};

use super::{CLUSTER, Config, EdgeReplica, SyncStatus, Time};
use crate::damage_report::report;
use crate::floors::Floors;
use crate::log::{self, EdgeLog};
use crate::outbox::Outbox;
use crate::outcomes::OutcomeFile;
use crate::state::State;
use crate::storage::{Storage, unpack};

impl<S: Storage, R> EdgeReplica<S, R> {
    /// Opens the files and recovers from any crash or damage. `resume_clock` is given the
    /// [`Time::correction`] and [`Time::now`] of the last sync, and returns the present time.
    pub fn open(
        storage: S,
        config: Config,
        resume_clock: impl FnOnce(i64, Timestamp) -> Time,
    ) -> Result<Self> {
        let (dir, generations) = (storage.open_dir(log::FOLDER)?, storage.state_generations()?);
        let (mut log, mut losses) = EdgeLog::open(dir, config.log(), !generations.is_empty())?;
        let time = resume_clock(log.meta.clock_correction, log.meta.now);
        (log.meta.clock_correction, log.meta.now) = (time.correction, time.now);
        if log.meta.has_outcome_file && !storage.has_intact_outcomes()? {
            let cause = format!("the outcome file in {storage} is corrupt or missing");
            losses.causes.push(Error::internal(cause));
            (log.meta.has_outcome_file, losses.outcomes) = (false, true);
        }

        if log.end() == 0 && losses.causes.is_empty() {
            // So that a state file without a log is known for damage.
            log.sync()?;
        }

        let generation = log.meta.generation;
        storage.remove_state_if_corrupt(generation)?;
        let state = State::open(&storage, generation, config.state(), time.steady)?;
        let flushed = state.position();
        losses.commits = flushed != Position::ORIGIN && !log.can_replay_from(flushed);
        if losses.commits && losses.causes.is_empty() {
            let cause = format!("the log and the state file in {storage} are not of the same time");
            losses.causes.push(Error::internal(cause));
        }
        if flushed.seq > log.position().seq {
            losses.end_after_entry.get_or_insert(log.meta.last_entry);
        }
        if losses.end_after_entry.is_some() {
            (losses.commits, losses.outcomes, log.meta.is_position_lost) = (true, true, true);
        }
        if !losses.causes.is_empty() {
            report(&storage, &mut log, &losses)?;
        }
        if losses.end_after_entry.is_some() {
            log.restart(Position::ORIGIN, log.time())?;
        }
        if log.meta.is_position_lost {
            // Any of the state files may be older than what the edge has shown.
            generations.into_iter().try_for_each(|it| storage.remove_state(it))?;
            losses.commits = true;
        }

        let cluster = log.get(&meta_key(CLUSTER))?.map(|row| unpack(&row)).transpose()?;
        let mut opened = Self {
            outbox: Outbox::open(config.outbox_bytes, &log)?,
            floors: Floors::load(&log)?,
            outcomes: OutcomeFile::open(
                &storage,
                config.outcome_bytes(),
                log.meta.has_outcome_file,
            )?,
            storage,
            config,
            time,
            log,
            state,
            next: None,
            replica: Replica::default(),
            cluster: Arc::new(cluster.unwrap_or_default()),
            last_stamp: Timestamp::MIN,
            is_feed_broken: false,
            after_sync: Vec::new(),
            outputs: VecDeque::new(),
            status: SyncStatus::default(),
            published_status: SyncStatus::default(),
        };
        if losses.commits { opened.discard_state() } else { opened.replay() }?;
        if !losses.causes.is_empty() {
            opened.state.flush_now(&opened.log, time.steady)?;
            opened.remove_damage()?;
        }
        opened.complete_entries()?;
        opened.outbox.load(&opened.log, &opened.replica.catalog)?;
        opened.resume_copy()?;
        opened.publish();
        Ok(opened)
    }

    /// Rebuilds the overlay from the commits that the state file has yet to receive.
    fn replay(&mut self) -> Result<()> {
        let position = self.log.position();
        if self.state.position() == Position::ORIGIN && position != Position::ORIGIN {
            // The state file was lost. The edge holds no scopes, and keeps its position.
            self.log.restart(position, self.log.time())?;
            self.state.rewrite(Vec::new(), |meta| meta.position = position)?;
        }
        self.log.replay(self.state.position(), |batch| {
            self.state.overlay(&batch);
            self.state.update_cache();
        })?;
        self.reload_replica()
    }

    /// Replaces a corrupt state file with an empty one, so that the next feed starts with a copy.
    pub fn discard_damaged_state(&mut self) -> Result<()> {
        if self.state.is_damaged() {
            self.sync()?;
        }
        let Err(damage) = self.state.check_intact() else { return Ok(()) };
        tracing::error!("{}, so the edge copies anew", damage.message());
        self.discard_state()?;
        self.outbox.load(&self.log, &self.replica.catalog)?;
        self.publish();
        Ok(())
    }

    fn discard_state(&mut self) -> Result<()> {
        self.storage.remove_state(self.log.meta.generation)?;
        self.state = self.open_state(self.log.meta.generation)?;
        self.status.is_live = false;
        self.replay()
    }

    /// Gives the edge a position again while [`SyncStatus::is_position_lost`]. `head` is the core's
    /// position at any time since the edge started, so the next copy is no older than anything that
    /// the edge has shown.
    pub fn restore_position(&mut self, head: Position) -> Result<()> {
        if std::mem::take(&mut self.log.meta.is_position_lost) {
            self.log.restart(head, self.log.time())?;
            self.replay()?;
            self.publish();
        }
        Ok(())
    }

    /// Whether a read has met damage that the next sync will salvage.
    pub(super) fn needs_salvage(&self) -> bool {
        self.log.is_damaged() || self.outcomes.check_intact().is_err()
    }

    /// Runs `step`, after salvaging any damage that is known. It is run again if it meets more.
    pub(super) fn salvaging(&mut self, step: impl Fn(&mut Self) -> Result<()>) -> Result<()> {
        if !self.needs_salvage() {
            match step(self) {
                Err(_) if self.needs_salvage() => {}
                outcome => return outcome,
            }
        }
        self.salvage()?;
        step(self)
    }

    fn salvage(&mut self) -> Result<()> {
        self.log.sync()?;
        let flushed = self.state.flush_now(&self.log, self.time.steady);
        let mut losses = self.log.remove_unreadable()?;
        losses.commits = flushed.is_err();
        losses.causes.extend(flushed.err());
        if let Err(damage) = self.outcomes.check_intact() {
            losses.causes.push(damage);
            (self.log.meta.has_outcome_file, losses.outcomes) = (false, true);
        }
        if losses.causes.is_empty() {
            let cause = format!("the commit log in {} is corrupt", self.storage);
            losses.causes.push(Error::internal(cause));
        }
        report(&self.storage, &mut self.log, &losses)?;

        if losses.commits {
            self.is_feed_broken = true;
            self.discard_state()?;
        }
        self.remove_damage()?;
        for entry in losses.entries.into_iter().flatten() {
            self.outbox.give_up(entry);
        }
        self.outbox.load(&self.log, &self.replica.catalog)?;
        self.retire()?;
        self.log.sync()?;
        self.publish();
        self.outputs.extend(self.after_sync.drain(..));
        Ok(())
    }

    /// Stores what has been salvaged, and removes the damaged files. The overlay must be flushed.
    fn remove_damage(&mut self) -> Result<()> {
        if self.log.is_damaged() {
            self.log.restart(self.log.position(), self.log.time())?;
            self.log.reclaim(self.log.position())?;
        } else {
            self.log.sync()?;
        }
        if self.log.meta.has_outcome_file { Ok(()) } else { self.outcomes.remove() }
    }
}
