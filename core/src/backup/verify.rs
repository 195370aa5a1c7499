//! Reading all of a repository, to learn of damage before the day on which it matters.

use std::collections::BTreeSet;

use foreshore_model::{Error, Position, Result};
use futures::{StreamExt, TryStreamExt, future, stream};

use super::crypto::{Passphrase, is_encrypted};
use super::history::History;
use super::layout::{KEYS, LABEL};
use super::repository::{Contents, Repository, TRANSFERS};

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Verdict {
    pub contents: Contents,
    /// The names of the backups that can be restored.
    pub whole: Vec<String>,
    pub faults: Vec<String>,
}

impl Repository {
    /// Checks every checksum, and that the log has no gap. With `passphrase`, it also decrypts everything.
    pub async fn verify(&self, passphrase: Option<&Passphrase>) -> Result<Verdict> {
        loop {
            let verdict = self.check_all(passphrase).await?;
            // What went missing may only have been pruned meanwhile.
            let oldest = |contents: &Contents| contents.backups.first().map(|it| it.name.clone());
            if verdict.faults.is_empty()
                || oldest(&self.contents().await?) == oldest(&verdict.contents)
            {
                return Ok(verdict);
            }
        }
    }

    async fn check_all(&self, passphrase: Option<&Passphrase>) -> Result<Verdict> {
        let contents = self.contents().await?;
        let newest = contents.backups.last().ok_or_else(|| self.holds_no_backup(&contents))?;
        let location = match passphrase {
            Some(passphrase) => self.unlock(&contents, passphrase).await?,
            None => self.clone(),
        };
        let is_unlocked = !location.keys.is_empty();
        if let Some(passphrase) = passphrase.filter(|_| !is_unlocked && !newest.is_encrypted()) {
            location.authority(newest, passphrase)?;
        }
        let damaged = contents.damaged.iter().map(|(_, error)| error).chain(&contents.damaged_keys);
        let mut faults = Vec::from_iter(damaged.map(Error::to_string));
        if contents.cluster() != Some(&newest.cluster) {
            faults.push(format!("{LABEL} is missing or damaged; the next backup writes it anew"));
        }
        let mut readable = Vec::new();
        for backup in &contents.backups {
            if backup.is_encrypted() && contents.keys.is_empty() {
                faults.push(format!("the key of {} is missing from {KEYS}/", backup.name));
            } else if is_unlocked && let Err(fault) = location.files(backup) {
                faults.push(fault.to_string());
            } else {
                readable.push(backup);
            }
        }

        let chunks = BTreeSet::from_iter(readable.iter().flat_map(|backup| {
            backup.chunks().into_iter().map(|name| (name, is_unlocked && backup.is_encrypted()))
        }));
        let check_chunk = async |(name, decrypt)| location.chunk(name, decrypt).await.map(drop);
        let bad_chunks = failures(chunks, check_chunk).await?;
        let check_segment = async |segment| {
            if is_unlocked {
                return location.segment(segment).await.map(drop);
            }
            let object = location.segment_object(segment).await?;
            if is_encrypted(&object) { Ok(()) } else { segment.unpack(&object).map(drop) }
        };
        let bad_log = failures(&contents.log, check_segment).await?;
        let bad = BTreeSet::from_iter(bad_chunks.iter().map(|((name, _), _)| *name));
        let whole = readable.iter().filter(|it| !it.chunks().iter().any(|name| bad.contains(name)));
        let whole = whole.map(|it| it.name.clone()).collect();
        faults.extend(bad_chunks.into_iter().map(|(_, fault)| fault));
        faults.extend(bad_log.into_iter().map(|(_, fault)| fault));
        faults.extend(
            gaps(&contents)
                .into_iter()
                .map(|before| format!("the log that leads up to {before} is missing")),
        );
        Ok(Verdict { contents, whole, faults })
    }
}

/// A store that cannot be reached says nothing about what is in it, so that ends the check.
async fn failures<T: Copy>(
    all: impl IntoIterator<Item = T>,
    check: impl AsyncFn(T) -> Result<()>,
) -> Result<Vec<(T, String)>> {
    let check = async |one| match check(one).await {
        Err(error) if error.is_transient() => Err(error),
        outcome => Ok(outcome.err().map(|fault| (one, fault.to_string()))),
    };
    let checked = stream::iter(all).map(&check).buffered(TRANSFERS);
    checked.try_filter_map(future::ok).try_collect().await
}

fn gaps(contents: &Contents) -> Vec<Position> {
    let (history, backups) = (History::of(&contents.log), &contents.backups);
    let adrift = contents.log.iter().filter(|it| {
        it.after != Position::ORIGIN
            && history.holding(it.after).is_none()
            && !backups
                .iter()
                .any(|backup| backup.position == it.after || it.holds(backup.position))
    });
    let mut gaps = Vec::from_iter(adrift.map(|it| it.after));
    for backup in backups {
        // Pruning takes the log from before the oldest backup.
        let kept =
            |since: &Position| *since == Position::ORIGIN || since.seq >= backups[0].position.seq;
        let Some(since) = backup.log_since.filter(kept) else { continue };
        let starts = history.back_from(backup.position).map(|step| step.segment.after);
        let reached = starts.last().unwrap_or(backup.position);
        let is_moored = reached == Position::ORIGIN
            || reached.seq <= backups[0].position.seq && since != Position::ORIGIN
            || reached.seq < since.seq
            || backups.iter().any(|it| it.taken < backup.taken && it.position == reached);
        if (reached.seq > since.seq || !is_moored) && !gaps.contains(&reached) {
            gaps.push(reached);
        }
    }
    gaps
}
