//! Dropping old backups, and whatever only they needed.

use std::collections::HashSet;
use std::num::NonZeroUsize;
use std::time::SystemTime;

use foreshore_model::{Position, Result};

use super::folder::is_draft;
use super::layout::{CHUNKS, Job, LOG, backup_path, is_hash, path};
use super::marker::Marker;
use super::repository::Repository;

#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Pruned {
    pub backups: usize,
    /// Of chunks. While a backup is being taken none is freed, and the next pruning sees to them.
    pub bytes_freed: u64,
}

impl Repository {
    /// Keeps the newest `keep` backups, and the log from the oldest of them on.
    pub async fn prune(&self, keep: NonZeroUsize) -> Result<Pruned> {
        let mut contents = self.contents().await?;
        if contents.backups.is_empty() {
            return Err(self.holds_no_backup(&contents));
        }
        // What a damaged list of files refers to is unknown, so nothing is safe to delete.
        if let Some((_, error)) = contents.damaged.pop() {
            return Err(error.context("nothing is pruned until this is repaired or deleted"));
        }
        self.prepare().await?;
        let marker = Marker::place(self, Job::Pruning, SystemTime::now().into()).await?;
        let pruning = async {
            let is_alone = !marker.meets(Job::Backup).await?;
            self.drop_old(keep.get(), is_alone).await
        };
        // Its marker would hold up backups, so it goes even after a failure.
        marker.during(async { Ok(pruning.await) }).await?
    }

    async fn drop_old(&self, keep: usize, is_alone: bool) -> Result<Pruned> {
        let contents = self.contents().await?;
        let (old, kept) = contents.backups.split_at(contents.backups.len().saturating_sub(keep));
        // Manifests go first, so that no backup is ever listed without its parts.
        self.delete(old.iter().map(|it| backup_path(&it.name)).collect()).await?;
        let needs_origin = kept.iter().any(|it| it.log_since == Some(Position::ORIGIN));
        if let Some(oldest) = kept.iter().map(|it| it.time).min().filter(|_| !needs_origin) {
            let stale = contents.log.iter().filter(|it| it.last_time <= oldest);
            self.delete(stale.map(|it| path(LOG, &it.to_string())).collect()).await?;
        }

        let mut unused = Vec::new();
        if is_alone && contents.damaged.is_empty() {
            let used: HashSet<_> = kept.iter().flat_map(|it| it.chunks()).collect();
            let listed = self.list(CHUNKS).await?.into_iter();
            unused.extend(
                listed
                    .filter(|(name, _)| is_draft(name) || is_hash(name) && !used.contains(&**name))
                    .map(|(_, it)| it),
            );
        }
        let pruned =
            Pruned { backups: old.len(), bytes_freed: unused.iter().map(|it| it.size).sum() };
        self.delete(unused.into_iter().map(|it| it.location).collect()).await.map(|()| pruned)
    }
}
